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
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

import geobis
from tests.support import after, assert_identical, orthogonality_error, orthonormal


@pytest.mark.skipif(sys.platform != "linux", reason="the bytes sent are read from /proc")
def test_two_and_four_processes(tmp_path):
    command = [sys.executable, "-m", "tests.optim.test_shards", str(tmp_path)]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("checked") == 2 + 4


def cut(tensor, mesh):
    return distribute_tensor(tensor.clone(), mesh, [Shard(0)], src_data_rank=None)


def sharded(starts, gradients, mesh, optimizer=geobis.Adam, **options):
    weights = [nn.Parameter(cut(start, mesh)) for start in starts]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = cut(gradient, mesh)
    return weights, optimizer(weights, **options)


def bytes_sent(action):
    """By all processes together, as the operating system counts them."""

    def written():
        distributed.barrier()
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = written()
    action()
    distributed.all_reduce(sent := torch.tensor(written() - before))
    return int(sent)


def check_a_step_sends_under_a_quarter_of_an_all_gather(mesh):
    # A block of GPT-2.
    shapes = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
    starts, gradients = [torch.eye(*s) for s in shapes], [torch.randn(s) for s in shapes]
    for manifold, kind in (("orthogonal", geobis.Adam), ("fixed-norm", geobis.Muon)):
        weights, optimizer = sharded(starts, gradients, mesh, kind, manifold=manifold)
        for weight in weights:
            # Past the first steps, which take more probes.
            optimizer.state[weight]["step"] = 8
        gather = bytes_sent(lambda weights=weights: [each.full_tensor() for each in weights])
        assert gather >= (mesh.size() - 1) * sum(start.nbytes for start in starts)
        share = bytes_sent(optimizer.step) / gather
        assert 0 < share < 0.25
        assert all(s["momentum"].placements == (Shard(0),) for s in optimizer.state.values())
        print(f"{mesh.size()} processes, {manifold}: {share:.3f} of an all-gather")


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


def check_pieces_of_a_fixed_norm_take_their_own_signs(mesh, shape, piece, **options):
    start, gradients = torch.randn(shape).double() / 9, torch.randn(4, *shape).double()
    gradients.view(4, -1, piece * shape[-1])[:, 0] *= 3
    options = {"manifold": "fixed-norm", "cell_size": 8, "momentum": 0, "lr": 1e-7, **options}
    (weight,), optimizer = sharded([start], gradients[:1], mesh, geobis.Muon, **options)
    optimizer.step()
    ours = (weight.full_tensor().detach() - start).view(-1, piece, shape[-1])
    for moved, gradient in zip(ours, gradients[0].view_as(ours), strict=True):
        assert torch.cosine_similarity(moved.flatten(), -gradient.flatten(), 0) > 0.9
    # Only a sign of its own gives every piece an equal step, whatever its gradient's size.
    assert_close(ours.norm(dim=(1, 2)).min(), ours.norm(dim=(1, 2)).max(), atol=0, rtol=0.1)
    optimizer.param_groups[0]["lr"] = 0.3
    for gradient in gradients:
        weight.grad = cut(gradient, mesh)
        optimizer.step()
    matrices = options.get("split", 1) * (len(start) if len(shape) == 3 else 1)
    before, now = (each.reshape(matrices, -1) for each in (start, weight.full_tensor().detach()))
    assert_close(now.norm(dim=1), before.norm(dim=1))
    assert (torch.cosine_similarity(now, before) < 0.9).all()
    assert optimizer.state[weight]["shard_whitener"].placements == (Shard(0),)


def check_whole_experts_give_the_single_process_run(mesh):
    start, gradients = torch.randn(4, 32, 40).double() / 50, torch.randn(6, 4, 32, 40).double()
    gradients[:, 1] = 0
    options = {"manifold": "fixed-norm", "grow_to": 0.025, "lr": 0.3}
    (weight,), optimizer = sharded([start], gradients[:1], mesh, geobis.Muon, **options)
    for gradient in gradients:
        weight.grad = cut(gradient, mesh)
        optimizer.step()
    assert_close(weight.full_tensor(), after(start, gradients, geobis.Muon, **options))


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


def check_all(rank, size, folder):
    distributed.init_process_group(
        "gloo", f"file://{folder}/store{size}", rank=rank, world_size=size
    )
    mesh, double = distributed.init_device_mesh("cpu", (size,)), torch.float64
    torch.manual_seed(0)
    check_a_step_sends_under_a_quarter_of_an_all_gather(mesh)
    for dtype, optimizer, options in [
        (double, geobis.Adam, {"gain": True}),
        (torch.bfloat16, geobis.Adam, {}),
        (double, geobis.Muon, {"manifold": "isospectral"}),
        (double, geobis.SGD, {"manifold": "isospectral", "momentum": 0.9}),
    ]:
        check_cut_columns_give_the_single_process_run(mesh, dtype, optimizer, **options)
    check_cut_rows_are_unbiased(mesh)
    for optimizer, shape, options in [
        (geobis.Adam, (96, 96), {"lr": 5e-4, "gain": True}),
        (geobis.Muon, (96, 30), {"lr": 0.02, "momentum": 0.5}),
        (geobis.SGD, (96, 40), {"lr": 0.05, "manifold": "isospectral", "side": "both"}),
    ]:
        check_cut_rows_learn_on_their_manifold(mesh, optimizer, shape, cell_size=24, **options)
    check_the_sizes_of_cut_rows_are_the_single_processes(mesh)
    for shape in ((96, 20), (20, 96)):
        check_drift_is_removed(mesh, shape)
    check_pieces_of_a_fixed_norm_take_their_own_signs(mesh, (128, 48), 128 // size)
    check_pieces_of_a_fixed_norm_take_their_own_signs(mesh, (384, 24), 128 // size, split=3)
    check_whole_experts_give_the_single_process_run(mesh)
    check_fsdp2_resumes(mesh, f"{folder}/adam{size}", orthogonal_adam)
    check_fsdp2_resumes(mesh, f"{folder}/muon{size}", partial(geobis.Muon, cell_size=8))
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
