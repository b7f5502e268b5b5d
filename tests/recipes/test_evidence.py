"""Which layers `Muon(model)` takes for trained, and how far they then move."""

import copy

import pytest
import torch
from torch import nn

import geobis
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.recipes.test_muon import language_model
from tests.support import assert_identical


@torch.no_grad()
def as_if_trained(module, strength=0.5):
    """Training leaves a few directions that stand out."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        else:
            rows = parameter.view(len(parameter), -1)
            rows += strength * rows.std() * torch.randn(len(rows), 2) @ torch.randn(2, len(rows.T))
    return module


def body(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width))


def first_step(model, optimizer):
    """How surely each parameter counts as trained, and the share by which it then moved."""
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    groups = optimizer.param_groups
    trained = {n: t for g in groups for n, t in zip(g["param_names"], g["trained"], strict=True)}
    after = model.state_dict()
    return trained, {n: float((after[n] - before[n]).norm() / before[n].norm()) for n in trained}


def trained_names(model, **options):
    trained, _ = first_step(model, geobis.Muon(model, **options))
    assert set(trained.values()) <= {0, 1}
    return {name for name in trained if trained[name]}


STARTS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
    nn.init.orthogonal_,
    nn.init.eye_,
    nn.init.zeros_,
    nn.init.ones_,
    lambda weight: nn.init.trunc_normal_(weight, std=0.02),
    lambda weight: nn.init.sparse_(weight, 0.8),
    lambda weight: nn.init.normal_(weight).detach().sign_(),
    lambda weight: nn.init.normal_(weight).detach()[: len(weight) // 3].mul_(20),
    lambda weight: nn.init.normal_(weight).detach()[: len(weight) // 3].zero_(),
]


@pytest.mark.parametrize("initialise", STARTS)
def test_the_usual_starts_are_fresh(initialise):
    torch.manual_seed(0)
    shapes = [(64, 64), (700, 48), (48, 700), (600, 600), (2, 300), (300, 2), (16, 16), (1, 8)]
    model = nn.ModuleList(nn.Linear(*shape) for shape in shapes)
    for layer in model:
        initialise(layer.weight)
    assert "trained" not in geobis.Muon(model).summary()


def test_scales_that_start_at_random_are_fresh_too():
    torch.manual_seed(0)
    nn.init.normal_((model := body())[1].weight, 1, 0.02)
    assert not trained_names(model)


def test_a_new_head_learns_quickly_on_a_body_that_moves_slowly():
    torch.manual_seed(0)
    model = nn.ModuleDict({"body": as_if_trained(body()), "new": nn.Linear(64, 64)})
    model["head"] = nn.Linear(64, 5)
    trained, moved = first_step(model, geobis.Muon(model))
    assert trained == {name: float(name.startswith("body")) for name in trained}
    assert min(moved["new.weight"], moved["head.weight"]) > 5 * moved["body.0.weight"] > 0
    assert moved["new.bias"] > 5 * moved["body.0.bias"] > 0


def test_a_checkpoint_may_be_loaded_after_the_optimizer_is_built():
    def moves(late):
        torch.manual_seed(0)
        model, checkpoint = body(), as_if_trained(body()).state_dict()
        optimizer = geobis.Muon(model)
        model.load_state_dict(checkpoint)
        assert "fresh" not in optimizer.summary()
        return first_step(model, optimizer if late else geobis.Muon(model))[1]

    assert moves(True) == pytest.approx(moves(False), rel=0.2)


def test_one_rate_that_is_written_by_hand_is_the_rate():
    torch.manual_seed(0)
    optimizer = geobis.Muon(model := body())
    as_if_trained(model)
    for group in optimizer.param_groups:
        group["lr"] = 1e-3
    # A matrix that is still growing moves by a share of the norm that it will have.
    expected = 1e-3 * 8 / model[0].weight.detach().norm().item()
    assert first_step(model, optimizer)[1]["0.weight"] == pytest.approx(expected, rel=0.05)


def test_the_choice_is_stored_and_a_state_brings_it_along():
    torch.manual_seed(0)
    first_step(model := body(), optimizer := geobis.Muon(model))
    other = geobis.Muon(resumed := copy.deepcopy(as_if_trained(model)))
    assert "fresh" not in other.summary()
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for run in ((model, optimizer), (resumed, other)):
        torch.manual_seed(1)
        assert not any(first_step(*run)[0].values())
    assert_identical(resumed, model)


def test_a_frozen_teacher_has_no_say():
    def moves(*teachers):
        torch.manual_seed(0)
        model = nn.ModuleList([body(), *teachers])
        moved = first_step(model, geobis.Muon(model))[1]
        return [moved[name] for name in moved if name.startswith("0.")]

    teachers = [as_if_trained(body(256)).requires_grad_(False) for _ in range(3)]
    assert moves(*teachers) == moves()


def test_biases_follow_their_own_layer_though_it_is_frozen_or_quantised():
    torch.manual_seed(0)
    model = nn.Sequential(as_if_trained(nn.Linear(64, 64)), nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].weight.requires_grad_(False)
    model[1].weight = nn.Parameter(torch.ones(2048, 1, dtype=torch.uint8), requires_grad=False)
    optimizer = geobis.Muon(model)
    (vectors,) = (group for group in optimizer.param_groups if group["role"] == "vector")
    assert vectors["trained"] == (1, 1, 0)


@pytest.mark.parametrize(
    "layer", [nn.Conv1d(32, 48, 3), nn.Conv1d(64, 64, 1), nn.Conv2d(32, 32, 3), nn.GRU(32, 32)]
)
def test_any_kind_of_layer_can_be_trained(layer):
    torch.manual_seed(0)
    assert not trained_names(copy.deepcopy(layer))
    assert trained_names(as_if_trained(layer)) == layer.state_dict().keys()


def test_a_matrix_that_shows_nothing_counts_as_its_block_and_its_like_do():
    model = language_model("llama", num_hidden_layers=3, hidden_size=64, intermediate_size=64)
    blocks = model.model.layers
    quiet = copy.deepcopy(blocks[1].mlp.up_proj)
    as_if_trained(blocks[:2], 1.0)
    blocks[1].mlp.up_proj = quiet
    old = {f"model.layers.{name}" for name in blocks[:2].state_dict()}
    assert trained_names(model) == old


def test_the_rate_falls_smoothly_with_the_evidence():
    moves = []
    for strength in torch.linspace(0, 0.3, 61):
        torch.manual_seed(0)
        layer = as_if_trained(nn.Linear(128, 128, bias=False), strength)
        nn.utils.vector_to_parameters(2 * layer.weight.flatten(), layer.parameters())
        moves.append(first_step(layer, geobis.Muon(layer))[1]["weight"])
    ratios = torch.tensor(moves).log().diff().exp()
    assert moves[0] > 5 * moves[-1]
    assert 0.5 < ratios.min() < ratios.max() < 1.05


def test_the_users_word_counts_for_more():
    torch.manual_seed(0)
    assert trained_names(body(), pretrained=True) == body().state_dict().keys()
    assert not trained_names(as_if_trained(body()), pretrained=False)
    only = {"0.weight": {"pretrained": True}}
    assert trained_names(body(), overrides=only) == {"0.weight", "0.bias"}


def test_trained_rates_follow_the_steps_the_width_and_batch_normalisation():
    def rate(width=64, norm=nn.LayerNorm, steps=100):
        model = nn.Sequential(nn.Linear(width, width, device="meta"), norm(width))
        return geobis.Muon(model, steps=steps, pretrained=True).param_groups[0]["lr"]

    assert rate() == rate(768) == pytest.approx(0.002)
    assert rate(steps=400) == rate(3072) == pytest.approx(0.001)
    assert rate(steps=1) == rate(steps=24)
    assert rate(norm=nn.BatchNorm1d) == pytest.approx(0.018)


def test_an_adapter_changes_its_weight_by_one_share_whatever_its_rank_and_scale():
    import peft

    def share(rank, alpha, size):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256, bias=False))
        nn.init.normal_(weight := model[0].weight, std=size)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["0"])
        )
        optimizer = geobis.Muon(model, steps=100, schedule=False)
        (model(torch.eye(256)) * torch.randn(256, 256)).sum().backward()
        optimizer.step()
        return float((model(torch.eye(256)) - weight.T).norm().detach() / weight.norm())

    for sizes in [(8, 8, 0.02), (64, 8, 0.02), (8, 64, 0.02), (8, 8, 1.0)]:
        assert share(*sizes) == pytest.approx(0.004, rel=0.25)
