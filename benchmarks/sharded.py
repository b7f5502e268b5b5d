"""`geobis.Muon(model)` under FSDP2, on CPU processes: the loss, and the bytes that a step sends."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import geobis
from benchmarks.architectures import MODELS, data_of
from benchmarks.page import publish, table
from benchmarks.racing import RACE_SEEDS
from benchmarks.rivals import STEPS, WIDTH
from examples.language_model import schedule

MODEL = "Llama"


def _bytes_sent(action: Callable[[], object]) -> int:
    def written() -> int:
        distributed.barrier()
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = written()
    action()
    return written() - before


def _train(rank: int, size: int, folder: str, data_dir: Path | None, results: Any) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/{size}", rank=rank, world_size=size)
    mesh, data, losses = distributed.init_device_mesh("cpu", (size,)), data_of(MODEL, data_dir), []
    for seed in RACE_SEEDS:
        torch.manual_seed(seed)
        model, generator = MODELS[MODEL](WIDTH), torch.Generator().manual_seed(seed)
        optimizer = geobis.Muon(fully_shard(model, mesh=mesh) if size > 1 else model, steps=STEPS)
        scheduler = schedule(optimizer, STEPS)
        for _ in range(STEPS):
            optimizer.zero_grad()
            data.loss(model, generator, slice(rank, None, size)).backward()
            sent = _bytes_sent(optimizer.step)
            scheduler.step()
        weights = list(model.parameters()) if size > 1 else []
        gather = _bytes_sent(lambda weights=weights: [each.full_tensor() for each in weights])
        with torch.no_grad():
            losses.append(data.score(model, tuning=False))
    if not rank:
        results.put((losses, f"{sent / gather:.3f}" if size > 1 else ""))
    distributed.destroy_process_group()


def main(data_dir: Path | None) -> None:
    rows, results = [], torch.multiprocessing.get_context("spawn").SimpleQueue()
    with TemporaryDirectory() as folder:
        for size in (1, 2, 4):
            torch.multiprocessing.spawn(_train, (size, folder, data_dir, results), size)
            losses, share = results.get()
            by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
            rows.append([size, by_seed, f"{fmean(losses):.3f}", share])
    header = ["Processes", "Loss, by seed", "Mean", "A step's bytes, over one all-gather's"]
    publish("sharded", table(header, rows))
