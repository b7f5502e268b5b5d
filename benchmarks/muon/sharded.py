"""`geobis.Muon(model)` under FSDP2, on CPU processes: its result, its work and its traffic."""

import copy
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import geobis
from benchmarks.muon.jobs import MODELS, Job
from benchmarks.page import publish, table
from geobis.optim.tiled.whiteners import OwnWhiteners

JOB, STEPS = Job("Llama", width=256, layers=4), 5


def bytes_sent(action: Callable[[], object]) -> int:
    """By all processes together, as the operating system counts them."""

    def written() -> int:
        distributed.barrier()
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = written()
    action()
    distributed.all_reduce(sent := torch.tensor(written() - before))
    return int(sent)


def _measure(rank: int, size: int, folder: str, results: Any) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/{size}", rank=rank, world_size=size)
    mesh = distributed.init_device_mesh("cpu", (size,))
    torch.manual_seed(0)
    start = MODELS[JOB.model](JOB)
    whole, sharded = copy.deepcopy(start), fully_shard(copy.deepcopy(start), mesh=mesh)
    alone, optimizer = geobis.Muon(whole), geobis.Muon(sharded)
    for _ in range(STEPS):
        for twin, weight in zip(whole.parameters(), sharded.parameters(), strict=True):
            twin.grad = torch.randn_like(twin)
            weight.grad = distribute_tensor(twin.grad, mesh, weight.placements)
        alone.step()
        sent = bytes_sent(optimizer.step)
    gathered: list[torch.Tensor] = []
    gather = bytes_sent(lambda: gathered.extend(w.full_tensor() for w in sharded.parameters()))
    first, expected, found = (
        torch.nn.utils.parameters_to_vector(each).detach()
        for each in (start.parameters(), whole.parameters(), gathered)
    )
    held = (part for state in optimizer.state.values() for part in state.values())
    owned: list[Any] = [None] * size
    count = sum(len(part.packed) for part in held if isinstance(part, OwnWhiteners))
    distributed.all_gather_object(owned, count)
    if not rank:
        difference = found.dist(expected) / first.dist(expected)
        results.put([size, f"{difference:.0e}", ", ".join(map(str, owned)), f"{sent / gather:.2f}"])
    distributed.destroy_process_group()


def main(data_dir: Path | None) -> None:
    rows, results = [], torch.multiprocessing.get_context("spawn").SimpleQueue()
    with TemporaryDirectory() as folder:
        for size in (2, 4):
            torch.multiprocessing.spawn(_measure, (size, folder, results), size)
            rows.append(results.get())
    header = ["Processes", "Difference from one process", "Tiles that each whitens"]
    publish("sharded", table([*header, "A step's bytes, over one all-gather's"], rows))
