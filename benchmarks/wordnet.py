"""WordNet's mammals in the Poincaré ball of five dimensions, after Nickel and Kiela 2017."""

import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import geoopt
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import RACE_SEEDS, TUNING_SEEDS, climb
from examples.spd_tree import read_pairs

DIMENSIONS, EPOCHS, BURN_IN, BATCH, NEGATIVES = 5, 120, 10, 256, 50
#: Each side's library and rule, and where the search for its rate starts.
SIDES = {
    "geobis.SGD": (geobis.SGD, 0.1),
    "geobis.Adam": (geobis.Adam, 0.03),
    "geoopt's RiemannianSGD": (geoopt.optim.RiemannianSGD, 0.1),
}


def related(pairs: Tensor) -> Tensor:
    flags = torch.eye(int(pairs.max()) + 1, dtype=torch.bool)
    flags[*pairs.T] = True
    return flags


def scores(points: Tensor, pairs: Tensor) -> tuple[float, float]:
    """The ancestors' mean rank among the unrelated nouns, and the mean average precision."""
    lengths, flags = geobis.distance(points[:, None], points, "poincare"), related(pairs)
    nouns, ancestors = pairs.T
    nearer = lengths[nouns] <= lengths[nouns, ancestors][:, None]
    wrong, right = (nearer & ~flags[nouns]).sum(1), (nearer & flags[nouns]).sum(1) - 1
    counts = nouns.bincount()
    precision = (right / (right + wrong) / counts[nouns]).sum() / counts.count_nonzero()
    return 1 + wrong.double().mean().item(), precision.item()


def train(pairs: Tensor, kind: Any, lr: float, seed: int) -> tuple[float, ...]:
    """The two scores, the depth of the twenty largest families' heads, and the seconds."""
    torch.manual_seed(seed)
    flags, counts = related(pairs), pairs[:, 1].bincount(minlength=int(pairs.max()) + 1)
    start = torch.empty(len(flags), DIMENSIONS, dtype=torch.float64).uniform_(-1e-3, 1e-3)
    if kind.__module__.startswith("geoopt"):
        ball = geoopt.PoincareBall(torch.tensor(1.0).double())
        points, distance = geoopt.ManifoldParameter(start, manifold=ball), ball.dist
        optimizer = kind([points], lr)
    else:
        points, distance = nn.Parameter(start), partial(geobis.distance, manifold="poincare")
        optimizer = kind([points], lr, manifold="poincare")
    begin = time.perf_counter()
    for epoch in range(EPOCHS):
        early = epoch < BURN_IN
        optimizer.param_groups[0]["lr"] = lr * (0.1 if early else min(1, 3 - 3 * epoch / EPOCHS))
        # In the burn-in, ancestors are drawn the most, which spreads them out first.
        chances = counts**0.75 if early else torch.ones(len(flags))
        for batch in pairs[torch.randperm(len(pairs))].split(BATCH):
            drawn = chances.multinomial(len(batch) * NEGATIVES, True).view(len(batch), -1)
            others = torch.cat([batch[:, 1:], drawn], 1)
            lengths = distance(
                *(nn.functional.embedding(k, points) for k in (batch[:, :1], others))
            )
            skipped = flags[batch[:, :1], others].index_fill_(1, torch.tensor(0), False)
            optimizer.zero_grad()
            (-(-lengths).masked_fill(skipped, -torch.inf).log_softmax(1)[:, 0].sum()).backward()
            optimizer.step()
    seconds = time.perf_counter() - begin
    heads = points.detach()[counts.topk(20).indices]
    depth = geobis.distance(0 * heads, heads, "poincare").mean().item()
    return *scores(points.detach(), pairs), depth, seconds


def tuned(name: str, pairs: Tensor) -> float:
    kind, guess = SIDES[name]

    def rank(lr: float, _: float) -> float:
        return round(train(pairs, kind, lr, TUNING_SEEDS[0])[0], 3)

    return climb(f"WordNet's mammals: {name}", rank, guess)


@threadpool_limits.wrap(1)
def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wordnet/mammal_closure.tsv.")
    pairs, rows = read_pairs(data_dir / "wordnet" / "mammal_closure.tsv"), []
    rates = {name: tuned(name, pairs) for name in SIDES}
    races = [
        [train(pairs, SIDES[name][0], lr, seed) for name, lr in rates.items()]
        for seed in RACE_SEEDS
    ]
    for (name, lr), runs in zip(rates.items(), zip(*races, strict=True), strict=True):
        ranks, *others = zip(*runs, strict=True)
        by_seed = ", ".join(f"{rank:.2f}" for rank in ranks)
        rows.append([name, lr, by_seed, *(figure(fmean(each)) for each in others)])
    header = ["", "lr", "Mean rank, by seed", "MAP", "Depth of the heads", "Seconds"]
    publish("wordnet", table(header, rows))
