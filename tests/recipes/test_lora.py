"""`lora_optimizer`, on PEFT's own layers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import assert_identical


class Network(nn.Module):
    def __init__(self):
        from transformers.pytorch_utils import Conv1D

        super().__init__()
        self.table = nn.Embedding(7, 12)
        self.convolution = nn.Conv1d(12, 10, 3, padding=1)
        self.grouped = nn.Conv1d(10, 10, 1, groups=2)
        self.transposed = Conv1D(14, 10)
        self.dense = nn.Linear(14, 3)
        self.narrow = nn.Linear(3, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, tokens):
        hidden = self.grouped(self.convolution(self.table(tokens).mT)).mT.contiguous()
        return self.head(self.narrow(self.dense(self.transposed(hidden)).tanh()))


LAYERS = ["convolution", "transposed", "dense", "narrow"]
TOKENS = torch.arange(21).view(3, 7) % 5
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(layers=LAYERS, dtype=torch.float64, **config):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=layers, **{"r": 4, **config})
    return peft.get_peft_model(Network(), config).to(dtype)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := (model(TOKENS).float() - TOKENS[..., None] / 4).square().mean()).backward()
        optimizer.step()
    return loss.item()


def update(layer):
    down, up = (each["default"].weight.flatten(1) for each in (layer.lora_A, layer.lora_B))
    return layer.scaling["default"] * up @ down


@pytest.mark.parametrize("scale", [1e-3, 50.0])
@pytest.mark.parametrize("config", [{}, {"r": 2, "lora_alpha": 64}, {"use_rslora": True}])
@pytest.mark.parametrize("name", LAYERS[:3])
def test_the_rate_is_the_relative_change_of_the_weight(name, config, scale):
    model = adapted(**config)
    layer = getattr(model, name)
    layer.base_layer.weight.data *= scale
    optimizer = geobis.lora_optimizer(model, 40, 0.003)
    up = layer.lora_B["default"].weight
    up.grad = torch.randn_like(up)
    optimizer.step()
    assert (update(layer).norm() / layer.weight.norm()).item() == pytest.approx(0.003, rel=1e-4)


def test_alpha_makes_no_difference_to_a_run():
    models = [adapted(lora_alpha=alpha) for alpha in (1, 32)]
    for model in models:
        train(model, geobis.lora_optimizer(model, 5), 5)
    assert_close(*(model(TOKENS) for model in models))


@pytest.mark.parametrize(
    ("layers", "config"),
    [
        (LAYERS, {}),
        (LAYERS, {"init_lora_weights": False, "rank_pattern": {"dense": 2}}),
        (["dense"], {"init_lora_weights": "pissa", "r": 2}),
        (["dense", "narrow"], {"use_dora": True, "init_lora_weights": False}),
        (["table", "grouped", "dense"], {"init_lora_weights": False, "modules_to_save": ["head"]}),
    ],
)
def test_outputs_are_kept_and_every_trained_parameter_learns(layers, config):
    model = adapted(layers, **config)
    before = model(TOKENS)
    optimizer = geobis.lora_optimizer(model, 40)
    assert_close(model(TOKENS), before)
    start = copy.deepcopy(model)
    assert train(model, optimizer, 1) > train(model, optimizer, 20)
    for (name, now), then in zip(model.named_parameters(), start.parameters(), strict=True):
        assert torch.equal(now, then) != now.requires_grad, name
    rows = model.dense.lora_A["default"].weight.detach()
    length = start.dense.lora_A["default"].weight[0].norm().item()
    assert_close(torch.linalg.svdvals(rows), rows.new_full([len(rows)], length))


@pytest.mark.parametrize(
    ("steps", "config", "lr", "decay"),
    [
        (1, {}, 0.01, 7.5),
        (4000, {}, 0.001, 0.75),
        (4000, {"init_lora_weights": False}, 0.001, 0.0),
    ],
)
def test_the_defaults_follow_the_length_and_only_a_new_update_decays(steps, config, lr, decay):
    model = adapted(modules_to_save=["head"], **config)
    groups = geobis.lora_optimizer(model, steps).param_groups
    assert [group["lr"] for group in groups] == pytest.approx([10 * lr, lr, 1e-3])
    assert [group["weight_decay"] for group in groups[1:]] == pytest.approx([decay, 0])


@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_resumes_exactly(dtype, weights_first):
    first, second = (adapted(dtype=dtype) for _ in range(2))
    optimizer = geobis.lora_optimizer(first, 40)
    train(first, optimizer, 3)
    if weights_first:
        second.load_state_dict(first.state_dict())
    resumed = geobis.lora_optimizer(second, 40)
    if not weights_first:
        second.load_state_dict(first.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(first, optimizer, 3)
    train(second, resumed, 3)
    assert_identical(second, first)


def test_the_adapter_is_saved_and_merged_as_any_other(tmp_path):
    import peft

    model = adapted(dtype=torch.float32)
    train(model, geobis.lora_optimizer(model, 5), 5)
    model.save_pretrained(tmp_path)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(Network(), tmp_path)
    with pytest.raises(ValueError, match="is_trainable=True"):
        geobis.lora_optimizer(loaded, 5)
    assert_close(loaded.merge_and_unload()(TOKENS), model(TOKENS))


def replace_weight(values):
    def spoil(layer):
        layer.base_layer.weight = nn.Parameter(values, requires_grad=False)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (replace_weight(torch.zeros(6, 3).double()), "weight of zeros"),
        (replace_weight(torch.ones(6, 3, device="meta")), "meta device"),
        (lambda layer: layer.lora_B["default"].weight.data.fill_(math.nan), "NaN"),
        (lambda layer: layer.lora_A["default"].weight.data.zero_(), "all zeros"),
        (lambda layer: layer.scaling.update(default=0), "lora_alpha"),
    ],
)
def test_an_unfit_layer_is_named_and_the_others_are_untouched(spoil, message):
    model = adapted()
    spoil(model.narrow)
    before = copy.deepcopy(model.dense)
    with pytest.raises(ValueError, match=rf"narrow\.lora_A\.default\.weight: .*{message}"):
        geobis.lora_optimizer(model, 40)
    assert_identical(model.dense, before)


@pytest.mark.parametrize(
    "bad",
    [
        {"steps": 1e-3},
        {"steps": -1},
        {"lr": math.nan},
        {"weight_decay": -1},
        {"euclidean_lr": "high"},
    ],
)
def test_a_bad_argument_is_named_and_the_model_is_untouched(bad):
    model = adapted()
    with pytest.raises(ValueError, match=f"^{next(iter(bad))}="):
        geobis.lora_optimizer(model, **{"steps": 40, **bad})
    assert_identical(model, adapted())


@pytest.mark.parametrize("kind", ["LoraConfig", "AdaLoraConfig"])
def test_a_model_with_no_adapter_that_fits_is_refused(kind):
    import peft

    options = {"target_modules": ["dense"], "total_step": 9} if "Ada" in kind else {}
    config = getattr(peft, kind)(**{"target_modules": ["table"], **options})
    with pytest.raises(ValueError, match="no LoRA on a dense layer"):
        geobis.lora_optimizer(peft.get_peft_model(Network(), config), 40)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_step_follows_replaced_parameters_and_warns_of_disabled_ones():
    model = adapted(modules_to_save=["head"])
    optimizer = geobis.lora_optimizer(model, 40)
    train(model, optimizer, 1)
    factors = {name: each for name, each in model.state_dict().items() if "lora_" in name}
    model.load_state_dict(copy.deepcopy(factors), strict=False, assign=True)
    train(model, optimizer, 1)
    assert optimizer.state[model.dense.lora_A["default"].weight]["step"] == 2
    optimizer.zero_grad()
    with pytest.warns(RuntimeWarning, match="trained nothing"):
        optimizer.step()


@pytest.mark.parametrize("resets", [True, False])
def test_adapters_may_be_merged_and_drawn_anew(resets):
    model = adapted(["dense", "transposed"])
    optimizer = geobis.lora_optimizer(model, 30)
    losses = []
    for _ in range(3):
        losses.append(train(model, optimizer, 10))
        outputs = model(TOKENS)
        for layer in (model.dense, model.transposed):
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            assert geobis.constraint_error(down, radius="start") < 1e-10
            layer.base_layer.weight.data += layer.get_delta_weight("default")
            nn.init.kaiming_uniform_(down.data if resets else down, a=5**0.5)
            nn.init.zeros_(up)
            for factor in (down, up) if resets else ():
                optimizer.reset(factor)
        assert_close(model(TOKENS), outputs)
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.filterwarnings("error:geobis")
def test_half_precision_adapters_go_on_when_peft_loads_others_in_their_place(tmp_path):
    whole, resumed = (adapted(["dense", "transposed"], torch.bfloat16) for _ in "12")
    first, second = (geobis.lora_optimizer(model, 10) for model in (whole, resumed))
    train(whole, first, 5)
    whole.save_pretrained(tmp_path)
    # The Trainer resumes in this way.
    resumed.load_adapter(tmp_path, "default", is_trainable=True)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(whole, first, 5)
    train(resumed, second, 5)
    assert_identical(resumed, whole)
