"""The weights of lent rows, against a count over every draw."""

from collections import Counter
from itertools import combinations, permutations

import pytest
import torch

from geobis.kernels import lending


@pytest.mark.parametrize(
    ("rows", "processes", "cells"), [(4, 2, 1), (5, 2, 2), (7, 3, 3), (6, 4, 2), (4, 5, 1)]
)
def test_every_pair_has_a_mean_weight_of_one(monkeypatch, rows, processes, cells):
    monkeypatch.setattr(lending, "LENT_ONE_IN", 4)
    places, weights = lending.seating.__wrapped__(rows, processes, cells, torch.device("cpu"))
    distances = {place: distance for distance, some in enumerate(places) for place in some}
    totals, rings = Counter(), list(permutations(range(processes)))
    for ring in rings:
        for host in range(processes):
            homes = [ring[host - distances.get(place, 0)] for place in range(rows)]
            for cell in range(cells):
                seated = homes[cell * rows // cells : (cell + 1) * rows // cells]
                for (i, one), (j, other) in combinations(enumerate(seated), 2):
                    assert weights[cell, i, j] == weights[cell, j, i]
                    totals[frozenset((one, other))] += float(weights[cell, i, j]) / len(rings)
    # Each process orders its rows uniformly, so the pairs from two homes share their total evenly.
    expected = {frozenset([home]): rows * (rows - 1) / 2 for home in range(processes)}
    expected |= dict.fromkeys(map(frozenset, combinations(range(processes), 2)), rows * rows)
    assert totals == pytest.approx(expected, rel=1e-12)
