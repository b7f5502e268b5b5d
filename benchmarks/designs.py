"""The designs alone: their variance on clustered blocks, and their time against the blocks."""

import math
from functools import partial
from pathlib import Path

import torch

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.timing import milliseconds

DRAWS = 600
COUNTS = (10**4, 10**5, 10**6, 10**7)


def _variance_row(blocks: int, clusters: int, budget: int) -> list[str]:
    """Blocks lie round orthogonal centres, with cosine 0.8 inside a cluster, in random order."""
    torch.manual_seed(0)
    centres = torch.eye(clusters, 64)[torch.randint(clusters, (blocks,))]
    directions = torch.nn.functional.normalize(centres + torch.randn(blocks, 64) / 16)
    scores = (0.5 * torch.randn(blocks)).exp()
    vectors = scores[:, None] * directions
    independent = geobis.analysis.variance(scores, geobis.water_fill(scores, budget))
    row = [f"{blocks} in {clusters} clusters, K = {budget}"]
    for design in ("bernoulli", "pivotal", "dpp", "sampford"):
        draws = [geobis.sample(design, scores, budget, directions=directions) for _ in range(DRAWS)]
        estimates = torch.stack([1 / chances @ vectors[indices] for indices, chances in draws])
        ratios = (estimates - vectors.sum(0)).square().sum(1) / independent
        row.append(f"{ratios.mean():.2f} ± {ratios.std() / DRAWS**0.5:.2f}")
    return row


def variance(data_dir: Path | None) -> None:
    rows = [_variance_row(*case) for case in [(64, 4, 8), (200, 8, 16), (2000, 8, 16)]]
    publish("variance", table(["Blocks", "`bernoulli`", "`pivotal`", "`dpp`", "`sampford`"], rows))


def scaling(data_dir: Path | None) -> None:
    columns = []
    for count in COUNTS:
        scores, directions = torch.randn(count).exp(), torch.randn(count, 4)
        calls = {
            "`water_fill`": partial(geobis.water_fill, scores, 0.01),
            "`bernoulli`": partial(geobis.sample, "bernoulli", scores, 0.01),
            "`pivotal`": partial(geobis.sample, "pivotal", scores, 0.01),
            "`pivotal` with directions": partial(
                geobis.sample, "pivotal", scores, 0.01, directions=directions
            ),
        }
        columns.append(milliseconds(calls, 0.2))
    rows = []
    for name in columns[0]:
        each = [1e6 * column[name] / count for column, count in zip(columns, COUNTS, strict=True)]
        slope = 1 + math.log(each[-1] / each[0], COUNTS[-1] / COUNTS[0])
        rows.append([name, *map(figure, each), f"{slope:.2f}"])
    publish(
        "scaling",
        table(
            ["ns for each block", *(f"B = {count:,}" for count in COUNTS), "Log-log slope"], rows
        ),
    )
