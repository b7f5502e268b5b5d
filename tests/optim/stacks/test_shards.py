"""Sharded weights, stepped where they lie, on two and four real processes.

The test starts this same file, which forks them.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import geobis
from benchmarks.muon.sharded import bytes_sent
from geobis.layout import is_sharded
from tests.support import after, assert_identical, orthogonality_error, orthonormal


@pytest.mark.skipif(sys.platform != "linux", reason="the bytes sent are read from /proc")
def test_two_and_four_processes(tmp_path):
    command = [sys.executable, "-m", "tests.optim.stacks.test_shards", str(tmp_path)]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("checked") == 2 + 4


def placed(tensor, mesh, placements):
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def cut(tensor, mesh):
    return placed(tensor, mesh, [Shard(0)])


def sharded(starts, gradients, mesh, optimizer=geobis.Adam, **options):
    weights = [nn.Parameter(cut(start, mesh)) for start in starts]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = cut(gradient, mesh)
    return weights, optimizer(weights, **options)


def check_what_a_step_sends(mesh):
    # A block of GPT-2, and one of a third of its width.
    for manifold, kind, width in (
        ("orthogonal", geobis.Adam, 768),
        ("fixed-norm", geobis.Muon, 256),
    ):
        shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
        starts, gradients = [torch.eye(*s) for s in shapes], [torch.randn(s) for s in shapes]
        weights, optimizer = sharded(starts, gradients, mesh, kind, manifold=manifold)
        for weight in weights:
            # Past the first steps, which take more probes.
            optimizer.state[weight]["step"] = 8
        optimizer.step()
        gather = bytes_sent(lambda weights=weights: [each.full_tensor() for each in weights])
        assert gather >= (mesh.size() - 1) * sum(start.nbytes for start in starts)
        share = bytes_sent(optimizer.step) / gather
        assert 0 < share < (0.25 if manifold == "orthogonal" else 2 / mesh.size())
        assert all(s["momentum"].placements == (Shard(0),) for s in optimizer.state.values())
        print(f"{mesh.size()} processes, {manifold}: {share:.3f} of an all-gather")
    owned = sum(len(state["own_whiteners"].packed) for state in optimizer.state.values())
    assert abs(owned - 12 / mesh.size()) <= 1


def check_cut_columns_give_the_single_process_run(mesh, dtype, optimizer, **options):
    starts, options = orthonormal(2, 12, 40).to(dtype), {"cell_size": 6, **options}
    gradients = torch.randn(18, 2, 12, 40).to(dtype)
    weights, stepper = sharded(starts, gradients[0], mesh, optimizer, **options)
    twins = [nn.Parameter(start.clone()) for start in starts]
    alone = optimizer(twins, **options)
    for step, pair in enumerate(gradients):
        for weight, twin, gradient in zip(weights, twins, pair, strict=True):
            weight.grad, twin.grad = cut(gradient, mesh), gradient
        for each in (stepper, alone):
            # A warm-up starts from zero.
            each.param_groups[0]["lr"] = 0.02 * min(step, 1)
            each.step()
    for weight, twin in zip(weights, twins, strict=True):
        ours = stepper.state[weight].get("master", weight).full_tensor()
        expected = alone.state[twin].get("master", twin)
        assert_close(ours, expected, atol=1e-10 if dtype is torch.float64 else 1e-5, rtol=0)
        assert torch.equal(weight.full_tensor(), ours.to(dtype))


def check_cut_rows_are_unbiased(mesh):
    size, copies, steps, lr = 24 * mesh.size(), 32, 40, 1e-12
    # Its Riemannian gradient at the identity has ±1 in every plane.
    gradient = torch.ones(size, size).double().triu(1)
    starts, gradient = [torch.eye(size).double()] * copies, gradient - gradient.T
    weights, optimizer = sharded(starts, [gradient] * copies, mesh, geobis.SGD, lr=lr, cell_size=12)
    optimizer.step()
    largest = weights[0].full_tensor().triu(1).abs().max() / lr
    for _ in range(steps - 1):
        optimizer.step()
    mean = (starts[0] - sum(weights).full_tensor() / copies) * gradient / (steps * lr)
    mean.fill_diagonal_(1)
    assert (mean - 1).abs().max() < 6 * (largest / (copies * steps)) ** 0.5 < 1
    # Between two shards, and within one, the means are far less noisy.
    blocks = mean.view(mesh.size(), 24, mesh.size(), 24).mean((1, 3))
    assert_close(blocks, torch.ones_like(blocks), atol=0.04, rtol=0)


def check_cut_rows_learn_on_their_manifold(mesh, optimizer, shape, **options):
    start = orthonormal(*shape)
    target = geobis.project_(start + 0.03 * torch.randn(shape))
    (weight,), stepper = sharded([start], [start - target], mesh, optimizer, **options)
    for _ in range(30):
        weight.grad = weight.detach() - cut(target, mesh)
        stepper.step()
    whole = weight.full_tensor().detach()
    assert orthogonality_error(whole / whole.norm() * start.norm()) < 1e-12
    assert whole.dist(target) < 0.8 * start.dist(target)


def check_the_sizes_of_cut_rows_are_the_single_processes(mesh):
    start, gradient = orthonormal(96, 96), torch.randn(96, 96).double()
    (weight,), stepper = sharded([start], [gradient], mesh, cell_size=8)
    twin = nn.Parameter(start)
    twin.grad, alone = gradient, geobis.Adam([twin], cell_size=8)
    stepper.step()
    alone.step()
    assert_close(stepper.state[weight]["gradient_rms"], alone.state[twin]["gradient_rms"])


def check_drift_is_removed(mesh, shape):
    start = orthonormal(*shape).float() + 1e-5 * torch.randn(shape)
    (weight,), optimizer = sharded([start], [torch.randn(shape)], mesh, cell_size=8)
    optimizer.state[weight]["step"] = 63
    optimizer.step()
    assert orthogonality_error(weight.full_tensor()) < 1e-6 < orthogonality_error(start) / 10


def check_muon_takes_the_single_process_step(mesh, placements, shape, /, most_sent=None, **options):
    """`most_sent` is in all-gathers, and by default 2/P with some room for the sums."""
    start, gradients = torch.randn(shape).double() / 9, torch.randn(4, *shape).double()
    gradients[:, 1] = 0
    weight = nn.Parameter(placed(start, mesh, placements))
    twin, group = nn.Parameter(start.clone()), {"manifold": "fixed-norm", "lr": 0.2, **options}
    optimizer, alone = (geobis.Muon([{"params": [each], **group}]) for each in (weight, twin))
    for twin.grad in gradients:
        weight.grad = placed(twin.grad, mesh, placements)
        sent = bytes_sent(optimizer.step)
        alone.step()
    assert_close(weight.full_tensor(), twin)
    stored, expected = (each.state_dict()["state"][0] for each in (optimizer, alone))
    assert_close({k: v.full_tensor() if is_sharded(v) else v for k, v in stored.items()}, expected)
    shards = start.numel() / max(weight.to_local().numel(), 1)
    share = sent / bytes_sent(weight.full_tensor)
    assert share < (most_sent or 2 / round(shards) + 0.15), (shape, options, share)


def check_tiles_on_every_kind_of_shard(mesh):
    rows, columns, size = [Shard(0)], [Shard(1)], mesh.size()
    for placements, shape, options in [
        (rows, (352, 128), {"grow_to": 0.12}),
        (columns, (128, 352), {"gain": True}),
        (rows, (384, 128), {"split": 3, "tile_size": 64}),
        (rows, (128, 384), {"split": 3, "dim": -2}),
        (rows, (384, 192), {"split": (4, 1, 1)}),
        (rows, (128, 32, 3, 3), {"shape": (128, -1)}),
        (rows, (4, 192, 64), {"split": 2, "most_sent": 0.15}),
        ([Shard(2)], (3, 96, 128), {}),
        (rows, (4000, 32), {"manifold": "euclidean", "whiten": True, "most_sent": 0.3}),
        # Uneven shards, of which one may be empty, and what must be gathered.
        (rows, (3, 40, 32), {"most_sent": 9}),
        (rows, (37, 16), {"most_sent": 9}),
        (rows, (37, 15), {"most_sent": 30}),
        (columns, (40, 16), {"manifold": "euclidean", "whiten": True, "most_sent": 9}),
    ]:
        check_muon_takes_the_single_process_step(mesh, placements, shape, **options)
    if size == 4:
        grid = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        # HSDP, and FSDP2 over each kind of tensor parallelism.
        for placements in (
            [Replicate(), Shard(0)],
            [Shard(0), Shard(1)],
            [_StridedShard(0, split_factor=2), Shard(0)],
        ):
            check_muon_takes_the_single_process_step(grid, placements, (384, 128))
            head = {"manifold": "euclidean", "whiten": True, "most_sent": 9}
            check_muon_takes_the_single_process_step(grid, placements, (400, 32), **head)


def orthogonal_adam(model):
    return geobis.Adam(geobis.param_groups(model, orthogonal="*.weight"), 0.01, cell_size=8)


def check_fsdp2_resumes(mesh, folder, build):
    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 128), nn.Tanh(), nn.Linear(128, 8)).bfloat16()
        return model, build(fully_shard(model, mesh=mesh))

    def train(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step * mesh.size() + mesh.get_rank())
            optimizer.zero_grad()
            model(torch.randn(4, 20).bfloat16()).square().mean().backward()
            optimizer.step()
        return [parameter.full_tensor() for parameter in model.parameters()]

    def state_of(run):
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(*run), strict=True)
        )

    original, resumed = start(), start()
    train(*original, range(3))
    checkpoint.save(state_of(original), checkpoint_id=folder)
    checkpoint.load(state := state_of(resumed), checkpoint_id=folder)
    set_state_dict(*resumed, **state)
    assert_identical(train(*resumed, range(3, 6)), train(*original, range(3, 6)))
    # The same checkpoint opens with no shards.
    whole = nn.Sequential(nn.Linear(20, 128), nn.Tanh(), nn.Linear(128, 8)).bfloat16()
    checkpoint.load(state := state_of(run := (whole, build(whole))), checkpoint_id=folder)
    set_state_dict(*run, **state)
    assert run[1].state[whole[0].weight]["step"] == 3


def check_all(rank, size, folder):
    distributed.init_process_group(
        "gloo", f"file://{folder}/store{size}", rank=rank, world_size=size
    )
    mesh, double = distributed.init_device_mesh("cpu", (size,)), torch.float64
    torch.manual_seed(0)
    check_what_a_step_sends(mesh)
    for dtype, optimizer, options in [
        (double, geobis.Adam, {"gain": True}),
        (torch.bfloat16, geobis.Adam, {}),
        (double, geobis.Muon, {"manifold": "isospectral"}),
        (double, geobis.SGD, {"manifold": "isospectral", "momentum": 0.9}),
    ]:
        # Four processes on two cores are slow, so they take only Adam.
        if size == 2 or optimizer is geobis.Adam:
            check_cut_columns_give_the_single_process_run(mesh, dtype, optimizer, **options)
    check_cut_rows_are_unbiased(mesh)
    for optimizer, shape, options in [
        (geobis.Adam, (96, 96), {"lr": 5e-4, "gain": True}),
        (geobis.Muon, (96, 30), {"lr": 0.02, "momentum": 0.5}),
        (geobis.SGD, (96, 40), {"lr": 0.05, "manifold": "isospectral", "side": "both"}),
    ]:
        if size == 2 or optimizer is geobis.Adam:
            check_cut_rows_learn_on_their_manifold(mesh, optimizer, shape, cell_size=24, **options)
    check_the_sizes_of_cut_rows_are_the_single_processes(mesh)
    for shape in ((96, 20), (20, 96)):
        check_drift_is_removed(mesh, shape)
    check_tiles_on_every_kind_of_shard(mesh)
    check_fsdp2_resumes(mesh, f"{folder}/adam{size}", orthogonal_adam)
    check_fsdp2_resumes(mesh, f"{folder}/muon{size}", partial(geobis.Muon, steps=6, cell_size=8))
    distributed.destroy_process_group()
    print("checked", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # What is loaded now, no process has to load again.
    for kind in (torch.float32, torch.float64, torch.bfloat16):
        for sizes in ((8, 8), (4, 8)):
            ones = torch.ones(2, *sizes, dtype=kind)
            after(torch.eye(*sizes, dtype=kind), ones, geobis.Adam, cell_size=4)
            after(ones[0].tril(), ones, geobis.Muon, manifold="fixed-norm", cell_size=2)
    for processes in (2, 4):
        torch.multiprocessing.start_processes(
            check_all, (processes, sys.argv[1]), processes, start_method="fork"
        )
