import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch.testing import assert_close

from geobis import water_fill

wild_scores = st.lists(
    st.sampled_from([0.0, 1.0, 2.0]) | st.floats(1e-150, 1e150) | st.floats(0.01, 10),
    min_size=1,
    max_size=40,
)


@pytest.mark.parametrize("floor", [0.0, 0.1])
@pytest.mark.parametrize("budget", [2, 4, 9])
def test_matches_a_generic_convex_solver(budget, floor):
    scores = np.exp(1.5 * np.random.default_rng(budget).standard_normal(12))
    solved = minimize(
        lambda chances: np.log((scores**2 / chances).sum()),
        np.full(12, budget / 12),
        method="SLSQP",
        bounds=[(max(floor, 1e-6), 1)] * 12,
        constraints={"type": "eq", "fun": lambda chances: chances.sum() - budget},
        options={"ftol": 1e-15, "maxiter": 2000},
    )
    np.testing.assert_allclose(water_fill(scores, budget, floor), solved.x, atol=2e-4)


@given(wild_scores, st.data())
def test_meets_the_optimality_conditions(scores, data):
    budget = data.draw(st.integers(1, len(scores)))
    floor = data.draw(st.sampled_from([0.0, 0.3, 1.0])) * budget / len(scores)
    chances, scores = water_fill(scores, budget, floor).numpy(), np.array(scores)
    assert chances.sum() == pytest.approx(budget if floor else min(budget, (scores > 0).sum()))
    assert ((chances >= floor) & (chances <= 1) & ((chances > 0) | (scores == 0))).all()
    # No block that could take more gains more from it than one that could give some up.
    gains = scores / np.maximum(chances, 1e-320)
    takers, givers = gains[chances < 1 - 1e-9], gains[chances > floor * (1 + 1e-9)]
    assert takers.max(initial=0) <= givers.min(initial=math.inf) * (1 + 1e-6)


@pytest.mark.parametrize(
    ("scores", "budget", "floor", "expected"),
    [
        ([9, 1], 1, 0.2, [0.8, 0.2]),
        ([10, 1, 1], 2, 0, [1, 0.5, 0.5]),
        ([0, 3, 0, 1e-9], 3, 0, [0, 1, 0, 1]),
        ([0, 0], 1, 0, [0, 0]),
        ([0, 5, 0], 2, 0.1, [0.5, 1, 0.5]),
        ([1e308, 1e308], 1, 0, [0.5, 0.5]),
        ([3, 1], 1.0, 0, [1, 1]),
        ([3, 1], 0.5, 0, [0.75, 0.25]),
    ],
)
def test_known_values(scores, budget, floor, expected):
    assert_close(water_fill(scores, budget, floor), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], 0), "budget=0"),
        (([1, 2], 3), "budget=3.*from 1 to 2"),
        (([1, 2], 1.5), "budget=1.5"),
        (([1, 2], True), "budget=True"),
        (([1, 2], 1, 0.6), "floor=0.6.*at most 0.5"),
        (([1, 2], 1, -0.1), "floor=-0.1"),
        (([[1, 2]], 1), "scores has shape"),
        (([], 1), "scores has shape"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        water_fill(*arguments)
