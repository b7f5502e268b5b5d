"""Two real processes on gloo. The test starts this same file under torchrun."""

import copy
import math
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as distributed
from torch.testing import assert_close

import geobis
from tests.support import DESIGNS, PATTERNS, Network, assert_identical, batch, loss_at, train

VARIANTS = [
    *({"design": design} for design in DESIGNS),
    {"share_budget": True},
    {"scores": "proxy"},
]
FIXED_NORM = {"shape": (1, -1), "radius": "start"}
FIXED_NORMS = [
    {"sphere": dict.fromkeys(PATTERNS, FIXED_NORM), "cell_size": 4},
    {"sphere": {"tall.weight": {**FIXED_NORM, "split": [4, 2, 1]}}},
]


def test_ddp_fsdp2_and_distributed_checkpoints(tmp_path):
    launch = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [
        sys.executable,
        "-m",
        *launch,
        "-m",
        "tests.optim.stacks.test_distributed",
        str(tmp_path),
    ]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("checked") == 2


def start(wrap, options, dtype=torch.float64, optimizer=geobis.Adam):
    torch.manual_seed(0)
    model = wrap(Network().to(dtype))
    momentum = {"momentum": 0.9} if optimizer is geobis.SGD else {}
    options = dict(options)
    patterns = (
        {"sphere": options.pop("sphere")} if "sphere" in options else {"orthogonal": PATTERNS}
    )
    return model, optimizer(geobis.param_groups(model, **patterns), 0.01, **momentum, **options)


def shard(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=distributed.init_device_mesh("cpu", (2,)))


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def train_on_own_half(model, optimizer, steps):
    for step in steps:
        inputs, targets = (
            part.chunk(2)[distributed.get_rank()]
            for part in batch(step, next(model.parameters()).dtype)
        )
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()


def check_replicas_agree_without_traffic(options, kind=geobis.Adam):
    model, optimizer = start(
        torch.nn.parallel.DistributedDataParallel, options, torch.float32, kind
    )
    torch.manual_seed(distributed.get_rank())
    train_on_own_half(model, optimizer, range(4))
    group = distributed.group.WORLD
    collectives = group._get_sequence_number_for_group()
    optimizer.step()
    assert group._get_sequence_number_for_group() == collectives
    states = [None, None]
    distributed.all_gather_object(states, [model.state_dict(), optimizer.state_dict()])
    assert group._get_sequence_number_for_group() > collectives
    assert_identical(*states)


def check_shards_give_the_single_process_result(options, optimizer):
    model, stepper = start(shard, options, optimizer=optimizer)
    train_on_own_half(model, stepper, range(4))
    expected = train(*start(lambda model: model, options, optimizer=optimizer), range(4))
    assert_close(whole(model), dict(expected.state_dict()))
    assert (
        "sphere" in options
        or geobis.constraint_error(model.wide.weight, gain=options.get("gain", False)) < 1e-12
    )


def check_a_distributed_checkpoint_resumes(options, dtype, folder, kind=geobis.Adam):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(run):
        return dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True))

    original, resumed = (start(shard, options, dtype, kind) for _ in "12")
    train_on_own_half(*original, range(3))
    checkpoint.save(state_of(original), checkpoint_id=folder)
    state = state_of(resumed)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for run in (original, resumed):
        train_on_own_half(*run, range(3, 6))
    assert_identical(whole(resumed[0]), whole(original[0]))


def check_a_full_checkpoint_resumes(options, broadcast, kind=geobis.Adam):
    from torch.distributed.checkpoint import state_dict as checkpoints

    original, resumed = (start(shard, options, optimizer=kind) for _ in "12")
    train_on_own_half(*original, range(3))
    full = checkpoints.StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
    weights, state = copy.deepcopy(checkpoints.get_state_dict(*original, options=full))
    full.broadcast_from_rank0 = broadcast
    checkpoints.set_model_state_dict(resumed[0], weights, options=full)
    checkpoints.set_optimizer_state_dict(*resumed, state, options=full)
    for run in (original, resumed):
        train_on_own_half(*run, range(3, 6))
    assert_identical(whole(resumed[0]), whole(original[0]))


def check_zero_resumes(options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(groups, lr, **keywords):
        return ZeroRedundancyOptimizer(groups, geobis.Adam, lr=lr, **keywords)

    replicated = torch.nn.parallel.DistributedDataParallel
    original, resumed = (start(replicated, options, optimizer=zero) for _ in "12")
    train_on_own_half(*original, range(3))
    original[1].consolidate_state_dict()
    saved = [original[1].state_dict() if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(saved)
    resumed[0].load_state_dict(original[0].state_dict())
    resumed[1].load_state_dict(copy.deepcopy(saved[0]))
    for run in (original, resumed):
        train_on_own_half(*run, range(3, 6))
    assert_identical(resumed[0], original[0])
    if options["design"] == "dense":
        expected = train(*start(lambda model: model, options), range(6))
        assert_close(resumed[0].module.state_dict(), expected.state_dict())


def check_partial_gradients_are_added_up(optimizer):
    from torch.distributed.tensor import Shard, distribute_tensor, parallel

    def run(mesh):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.LayerNorm(9), torch.nn.Linear(9, 9)).double()
        for layer in model if mesh else ():
            parallel.parallelize_module(layer, mesh, parallel.SequenceParallel(sequence_dim=0))
        stepper = optimizer(geobis.param_groups(model, orthogonal="1.weight"), 0.01)
        for step in range(3):
            inputs = batch(step, torch.float64)[0]
            stepper.zero_grad()
            outputs = model(distribute_tensor(inputs, mesh, [Shard(0)]) if mesh else inputs)
            outputs.tanh().sum().backward()
            assert not mesh or model[0].weight.grad.placements[0].is_partial()
            stepper.step()
        return [part.to_local() if mesh else part for part in model.parameters()]

    assert_close(run(distributed.init_device_mesh("cpu", (2,))), run(None))


def check_a_reset_reaches_every_shard():
    runs = [start(wrap, {"sphere": "tall.weight"}) for wrap in (shard, lambda model: model)]
    for (model, optimizer), advance in zip(runs, (train_on_own_half, train), strict=True):
        advance(model, optimizer, range(3))
        for parameter in model.tall.parameters():
            optimizer.reset(parameter, [1, 12])
        optimizer.reset(model.head.weight)
        advance(model, optimizer, range(3, 5))
    assert_close(whole(runs[0][0]), dict(runs[1][0].state_dict()))


def check_an_offload_that_the_group_cannot_reach_is_refused():
    model, optimizer = start(shard, {})
    loss_at(model, 0).backward()
    mesh = type(model.square.weight.device_mesh)
    with (
        patch.object(mesh, "device_type", "cuda", create=True),
        patch.object(distributed, "get_backend_config", lambda _: "cuda:nccl"),
        pytest.raises(ValueError, match=r"square.weight: it is offloaded.*cpu:gloo,cuda:nccl"),
    ):
        optimizer.step()


def check_one_bad_shard_stops_every_process():
    model, optimizer = start(shard, {})
    loss_at(model, 0).backward()
    before = copy.deepcopy(whole(model))
    if distributed.get_rank() == 1:
        model.tall.weight.grad.to_local()[0, 0] = math.nan
    with pytest.warns(RuntimeWarning, match="gradient of tall.weight is"):
        optimizer.step()
    assert_identical(whole(model), before)


def check_convolutions_stay_orthogonal(wrap):
    torch.manual_seed(0)
    alone = torch.nn.Sequential(geobis.nn.OrthogonalConv2d(2, 12, 3, 2).double())
    wrapped, inputs = wrap(copy.deepcopy(alone)), torch.randn(4, 2, 4, 4).double()
    for model, share in ((alone, inputs), (wrapped, inputs.chunk(2)[distributed.get_rank()])):
        optimizer = geobis.SGD(geobis.param_groups(model), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(share).relu().mean().backward()
            optimizer.step()
    with torch.no_grad():
        assert_close(wrapped.eval()(inputs), alone.eval()(inputs))


def check_a_sharded_convolution_starts_as_a_whole_one():
    torch.manual_seed(0)
    expected, layer = (geobis.nn.OrthogonalConv2d(4, 4, 3) for _ in "12")
    torch.manual_seed(distributed.get_rank())
    shard(layer).reset_parameters()
    assert_close(whole(layer), dict(expected.state_dict()))


def check_zero_leaves_muons_free_rate():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    groups = geobis.param_groups(Network(), orthogonal=PATTERNS, euclidean={"head.*": {"lr": 0.5}})
    zero = ZeroRedundancyOptimizer(groups, geobis.Muon, lr=0.02)
    assert [group["lr"] for group in zero.param_groups] == [0.02, 3e-3, 0.5]


def check_replicas_search_together():
    def solved(wrap, share):
        torch.manual_seed(0)
        model = wrap(Network().double())
        optimizer = geobis.LBFGS(geobis.param_groups(model, orthogonal=PATTERNS), 15, max_time=99)
        inputs, targets = (part[share] for part in batch(0, torch.float64))
        optimizer.step(lambda: backward((model(inputs) - targets).square().mean()))
        return list(model.parameters())

    def backward(loss):
        loss.backward()
        return loss

    own = slice(distributed.get_rank(), None, 2)
    found = solved(torch.nn.parallel.DistributedDataParallel, own)
    # The other process takes no part in this one.
    if distributed.get_rank():
        assert_close(found, solved(lambda model: model, slice(None)))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for variant in VARIANTS:
        check_replicas_agree_without_traffic(variant)
        check_shards_give_the_single_process_result(variant, geobis.Adam)
    for index, variant in enumerate([{"design": "dense"}, {"design": "partition"}, *VARIANTS[-2:]]):
        folder = Path(sys.argv[1], str(index))
        check_a_distributed_checkpoint_resumes(variant, torch.float32, folder)
    check_shards_give_the_single_process_result({"design": "partition"}, geobis.SGD)
    scheduled = {"budget": "scheduled", "costs": (3.0, 1.0)}
    check_a_distributed_checkpoint_resumes(scheduled, torch.bfloat16, Path(sys.argv[1], "half"))
    for design, from_the_first in (("dense", False), ("partition", True), ("bernoulli", False)):
        check_zero_resumes({"design": design})
        check_a_full_checkpoint_resumes({"design": design}, from_the_first)
    for kind in (geobis.SGD, geobis.Adam):
        check_partial_gradients_are_added_up(kind)
    for index, variant in enumerate([{"gain": True, "cell_size": 4}, *FIXED_NORMS]):
        check_replicas_agree_without_traffic(variant, geobis.Muon)
        check_shards_give_the_single_process_result(variant, geobis.Muon)
        check_a_full_checkpoint_resumes(variant, True, geobis.Muon)
        folder = Path(sys.argv[1], f"muon{index}")
        check_a_distributed_checkpoint_resumes(variant, torch.bfloat16, folder, geobis.Muon)
    for wrap in (torch.nn.parallel.DistributedDataParallel, shard):
        check_convolutions_stay_orthogonal(wrap)
    check_a_sharded_convolution_starts_as_a_whole_one()
    check_zero_leaves_muons_free_rate()
    check_replicas_search_together()
    check_a_reset_reaches_every_shard()
    check_an_offload_that_the_group_cannot_reach_is_refused()
    check_one_bad_shard_stops_every_process()
    distributed.destroy_process_group()
    print("checked")
