"""The schedule that `Muon(model, steps=n)` applies itself. The oracle is PyTorch's `LambdaLR`."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim import lr_scheduler
from torch.testing import assert_close

import geobis
from tests.kernels.launches import as_on_a_gpu, captured
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.support import assert_identical

STEPS = 20
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def start(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 3)).double()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return model, geobis.Muon(model, **{"steps": STEPS} | options)


def draw_gradients(model, step):
    torch.manual_seed(step)
    for parameter in model.parameters():
        parameter.grad.normal_()


def train(model, optimizer, steps=range(STEPS), after=lambda: None):
    for step in steps:
        draw_gradients(model, step)
        optimizer.step()
        after()
    return model.state_dict()


def with_lambda_lr(count=STEPS):
    model, optimizer = start(schedule=False)
    rise, fall = torch.linspace(0, 1, 3)[1:], torch.linspace(1, 0, 19, dtype=torch.float64)
    scheduler = lr_scheduler.LambdaLR(optimizer, [*rise.tolist(), *fall.tolist()].__getitem__)
    return train(model, optimizer, range(count), scheduler.step)


def test_it_warms_up_and_decays_and_leaves_the_groups_rates_alone():
    model, optimizer = start()
    rates = [group["lr"] for group in optimizer.param_groups]
    assert_close(train(model, optimizer), with_lambda_lr())
    assert [group["lr"] for group in optimizer.param_groups] == rates
    assert "rise for 2 steps, and fall to zero by step 20" in optimizer.summary()


def by_hand(change):
    def attach(optimizer):
        def write():
            for group in optimizer.param_groups:
                group["lr"] = change(group["lr"])

        write()
        return write

    return attach


def on_a_plateau(optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=8)
    return lambda: scheduler.step(1.0)


@pytest.mark.parametrize(
    "attach",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 7).step,
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 9).step,
        on_a_plateau,
        by_hand(lambda lr: lr * 0.9),
        by_hand(lambda lr: lr * 1.0),
        by_hand(lambda lr: 0.01),
    ],
)
def test_other_code_that_sets_the_rates_is_left_to_it(attach):
    runs = start(), start(schedule=False)
    assert_identical(*(train(*run, after=attach(run[1])) for run in runs))
    assert "no schedule of its own" in runs[0][1].summary()


@pytest.mark.parametrize("scheduler", [lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR])
def test_a_cycle_with_one_rate_keeps_the_roles_in_proportion(scheduler):
    def run(one_rate):
        model, optimizer = start(lr=0.04)
        # Shares are powers of √2.
        ratios = [group["lr"] / 0.04 for group in optimizer.param_groups]
        each = [0.04 * 2 ** (round(2 * math.log2(ratio)) / 2) for ratio in ratios]
        peak, base = (0.04, 0.004) if one_rate else (each, [rate / 10 for rate in each])
        if scheduler is lr_scheduler.CyclicLR:
            return train(model, optimizer, after=scheduler(optimizer, base, peak, 5).step)
        return train(model, optimizer, after=scheduler(optimizer, peak, STEPS + 1).step)

    assert_close(run(True), run(False))


@pytest.mark.parametrize("way", ["state", "pickle", "deepcopy"])
@pytest.mark.parametrize("taken", [0, 7])
def test_it_resumes_to_the_bit(way, taken):
    train(*(run := start()), range(taken))
    if way == "state":
        saved, run = saved_and_loaded([each.state_dict() for each in run]), start()
        for each, state in zip(run, saved, strict=True):
            each.load_state_dict(state)
    else:
        run = copy.deepcopy(run) if way == "deepcopy" else pickle.loads(pickle.dumps(run))
        for parameter in run[0].parameters():
            parameter.grad = torch.zeros_like(parameter)
    assert_identical(train(*run, range(taken, STEPS)), train(*start()))


def test_a_resumed_run_takes_the_length_that_it_is_now_given():
    train(*(run := start()))
    longer = start(steps=40)
    longer[1].load_state_dict(run[1].state_dict())
    train(*longer, range(20))
    with pytest.warns(RuntimeWarning, match="past steps=40"):
        train(*longer, range(1))
    train(*longer, range(1))


def test_the_step_by_which_a_distributed_checkpoint_makes_state_does_not_count():
    model, optimizer = start()
    model.zero_grad()
    get_optimizer_state_dict(model, optimizer)
    assert optimizer.state
    kept = {(g["steps_taken"], g["total_steps"], g["judged"]) for g in optimizer.param_groups}
    assert kept == {(0, STEPS, False)}


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_skipped_steps_do_not_count(monkeypatch, on_a_gpu):
    warnings.filterwarnings("ignore", "geobis skipped")
    expected = with_lambda_lr()
    if on_a_gpu:
        as_on_a_gpu(monkeypatch)
    model, optimizer = start()

    def skip():
        model[1].weight.grad[0, 0] = torch.nan
        optimizer.step()

    assert_close(train(model, optimizer, range(STEPS - 1), skip), with_lambda_lr(STEPS - 1))
    assert_close(train(model, optimizer, [STEPS - 1]), expected)


@pytest.mark.parametrize("lr", [None, torch.tensor(0.05)])
def test_replays_of_a_graph_follow_it(monkeypatch, lr):
    as_on_a_gpu(monkeypatch)

    def run(in_a_graph):
        model, optimizer = start(lr=lr)
        train(model.float(), optimizer, range(1))
        step = captured(optimizer).replay if in_a_graph else optimizer.step
        moves = []
        for count in range(1, STEPS):
            before = model[1].weight.detach().clone(), model[1].bias.detach().clone()
            draw_gradients(model, count)
            step()
            moves.append([(model[1].weight - before[0]).norm(), (model[1].bias - before[1]).norm()])
        assert optimizer.state_dict()["param_groups"][0]["steps_taken"] == STEPS
        return torch.tensor(moves)

    # Replays draw other cells, so only the steps' lengths agree.
    assert_close(run(True), run(False), rtol=0.03, atol=0)
