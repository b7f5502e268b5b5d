"""What schedulers and distributed checkpoints expect, of all four optimizers."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler

import geobis
from tests.support import Network, assert_identical, build, loss_at, train

KINDS = {
    geobis.SGD: {"lr": 0.01, "momentum": 0.9},
    geobis.Adam: {"lr": 0.01},
    geobis.Muon: {},
    geobis.LBFGS: {"max_iter": 2},
}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def start(kind):
    torch.manual_seed(0)
    model = Network()
    patterns = {"orthogonal": {"square.weight": {"gain": True}}, "sphere": "tall.weight"}
    return model, kind(
        geobis.param_groups(model, **patterns, fixed_norm="wide.weight"), **KINDS[kind]
    )


def advance(model, optimizer, steps, scheduler=None):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            (loss := loss_at(model, step)).backward()
            return loss

        optimizer.step(closure)
        if scheduler:
            scheduler.step()
    return model


def state_of(run, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return {"optimizer": get_optimizer_state_dict(*run, options=options)}, options


def resume(run, folder, flat=False, **planner):
    state, options = state_of(run, flat)
    checkpoint.load(state, checkpoint_id=folder, planner=checkpoint.DefaultLoadPlanner(**planner))
    set_optimizer_state_dict(*run, state["optimizer"], options=options)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_distributed_checkpoint_resumes_to_the_bit_after_a_reset(kind, flat, tmp_path):
    first, second = start(kind), start(kind)
    advance(*first, range(9))
    if kind is not geobis.LBFGS:
        first[1].reset(first[0].tall.weight, [1, 3])
    checkpoint.save(state_of(first, flat)[0], checkpoint_id=tmp_path)
    resume(second, tmp_path, flat)
    second[0].load_state_dict(first[0].state_dict())
    assert_identical(advance(*second, range(3)), advance(*first, range(3)))


def test_a_distributed_checkpoint_of_format_3_resumes(tmp_path):
    def deep():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 4), nn.Linear(4, 1))
        return model, geobis.Adam(geobis.param_groups(model, orthogonal="*.weight"), 0.01)

    first, second = deep(), deep()
    advance(*first, range(3))
    state, _ = state_of(first)
    for stored, group in zip(
        state["optimizer"]["param_groups"], first[1].param_groups, strict=True
    ):
        stored.update(plans=group["plans"], format_version=3)
    checkpoint.save(state, checkpoint_id=tmp_path)
    resume(second, tmp_path)
    second[0].load_state_dict(first[0].state_dict())
    assert_identical(advance(*second, range(3)), advance(*first, range(3)))


def test_a_flattened_checkpoint_grows_in_proportion_to_the_layers(tmp_path):
    def entries(layers):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(layers)))
        run = model, geobis.Adam(geobis.param_groups(model, orthogonal="*"))
        saved = checkpoint.save(state_of(run, True)[0], checkpoint_id=tmp_path / str(layers))
        return len(saved.state_dict_metadata)

    assert entries(8) == 4 * entries(2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_scheduler_takes_each(kind):
    model, optimizer = start(kind)
    before = loss_at(model, 0)
    advance(model, optimizer, [0] * 4, lr_scheduler.CosineAnnealingLR(optimizer, 4))
    assert optimizer.param_groups[0]["lr"] == 0
    assert loss_at(model, 0) < before


@pytest.mark.parametrize("name", ["OneCycleLR", "CyclicLR"])
def test_cycles_reach_muons_momentum(name):
    def scheduled(optimizer):
        options = (0.02, 8) if name == "OneCycleLR" else (0.001, 0.02, 2)
        return getattr(lr_scheduler, name)(optimizer, *options)

    run, (model, by_hand) = start(geobis.Muon), start(geobis.Muon)
    advance(*run, range(6), scheduled(run[1]))
    scheduler = scheduled(peer := torch.optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9))
    for step in range(6):
        lr, momentum = map(peer.param_groups[0].get, ("lr", "momentum"))
        for group in by_hand.param_groups:
            group.update(lr=lr, momentum=momentum, betas=(momentum, 0.999))
        peer.step()
        advance(model, by_hand, [step], scheduler)
    assert_identical(model, run[0])


def test_the_keys_of_other_muons_are_followed_or_named():
    model, expected = build(geobis.Muon)
    twin = copy.deepcopy(model)
    hidden = [twin.square.weight, twin.tall.weight, twin.wide.weight]
    rest = [each for each in twin.parameters() if each not in set(hidden)]
    groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
    assert_identical(
        train(twin, geobis.Muon(groups, 0.01), range(2)), train(model, expected, range(2))
    )
    with pytest.raises(ValueError, match="use_muon=False does not fit"):
        geobis.Muon([{"params": hidden, "use_muon": False, "manifold": "orthogonal"}])
    for key in ("ns_steps", "adjust_lr_fn"):
        with pytest.warns(UserWarning, match=f"ignores the group's key '{key}'"):
            geobis.Muon([{"params": hidden, key: 5}])


@pytest.mark.parametrize(
    ("shape", "manifold", "unfit"),
    [((5,), "orthogonal", "FSDP1"), ((4, 3, 3), "rotation", "convolution|one matrix")],
)
def test_advice_fits_the_case(shape, manifold, unfit):
    with pytest.raises(ValueError, match=rf"^(?!.*({unfit})).*shape"):
        geobis.Muon([torch.ones(shape)], manifold=manifold)
