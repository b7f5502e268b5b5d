import math

import pytest

from geobis.experiments.records import Record
from geobis.experiments.reporting.intervals import geometric_interval, mean_interval
from geobis.experiments.reporting.tables import gather_tables
from geobis.experiments.results import Point, Result


def record(label, scores, metric="accuracy", moment=None, task="mlp", **settings):
    curve = [
        Point(step=step, seconds=2 * step, cpu_seconds=step, score=score)
        for step, score in enumerate(scores)
    ]
    return Record(
        version=1,
        experiment="example",
        scale="quick",
        label=label,
        position=0,
        settings={"task": task, **settings},
        versions={},
        machine={},
        result=Result(metric=metric, curve=curve, second_moment=moment),
    )


@pytest.mark.parametrize(
    ("metric", "fast", "slow", "target"),
    [
        ("accuracy", [0.1, 0.77, 0.8, 0.7], [0.1, 0.75], 0.76),
        ("mse", [1, 0.099, 0.095, 0.2], [1, 0.11], 0.1),
        ("return", [-500, -104, -100, -200], [-500, -106], -105),
    ],
)
def test_time_to_near_the_best_score_of_any_run(metric, fast, slow, target):
    (table,) = gather_tables([record("fast", fast, metric), record("slow", slow, metric)])
    assert table.near_best() == pytest.approx(target)
    assert [row.times_to(target, "wall") for row in table.rows] == [[2], [math.inf]]
    assert table.rows[0].times_to(target, "cpu") == [1]


def test_seeds_share_a_row_and_tasks_do_not_share_a_table():
    records = [record("A", [0], seed=seed, lr=lr) for lr in (1, 2) for seed in (0, 1)]
    other, table = gather_tables([*records, record("A", [0], task="copy")])
    assert [(row.name, len(row.results)) for row in table.rows] == [("A, lr=1", 2), ("A, lr=2", 2)]
    assert [row.name for row in other.rows] == ["A"]


@pytest.mark.parametrize("rates", [lambda k: [0.1], lambda k: [k / 10], lambda k: [0.1, 0.2]])
def test_slopes_and_twins_compare_like_with_like(rates):
    """One rate for all, one for each budget, and an axis of rates."""
    (table,) = gather_tables(
        [
            record(name, [0], moment=lr / k ** (power + seed), design=name, **keys)
            for name, power in [("bernoulli", 2), ("uniform", 1)]
            for k in (2, 4)
            for lr in rates(k)
            for seed in (0, 1)
            for keys in [{"budget": k, "lr": lr, "seed": seed}]
        ]
    )
    half = len(table.rows) // 2
    assert list(map(table.uniform_twin, table.rows)) == table.rows[half:] + [None] * half
    rise = math.log2(rates(4)[0] / rates(2)[0])
    expected = {"bernoulli": [rise - 2, rise - 3], "uniform": [rise - 1, rise - 2]}
    sweeps = table.budget_sweeps()
    assert len(sweeps) == half
    for sweep in sweeps:
        assert sweep.slopes == pytest.approx(expected[sweep.label])


def test_a_twin_may_have_a_rate_of_its_own():
    rows = [("bernoulli", 4, 0.1), ("uniform", 8, 0.1), ("uniform", 4, 0.03)]
    (table,) = gather_tables([record(d, [0], design=d, budget=k, lr=lr) for d, k, lr in rows])
    assert table.uniform_twin(table.rows[0]) is table.rows[2]


def test_intervals_have_the_tabulated_widths():
    assert mean_interval([1, 2, 3]) == pytest.approx((2, 4.303 / math.sqrt(3)), rel=1e-3)
    spread = 2**12.706
    assert geometric_interval([1, 4]) == pytest.approx((2, 2 / spread, 2 * spread), rel=1e-3)


def test_rows_are_paired_by_their_seeds():
    left = [record("A", [0] * (seed + 1), seed=seed) for seed in (1, 2, 3)]
    right = [record("B", [0] * (10 * seed + 1), seed=seed) for seed in (3, 4, 1)]
    one, other = gather_tables(left + right)[0].rows
    assert one.paired(other, lambda row: row.costs("step")) == [(1, 10), (3, 30)]


def test_a_diverged_run_survives_storage_and_is_not_the_best():
    stored = Record.model_validate_json(record("A", [1, math.nan], "mse").model_dump_json())
    assert math.isnan(stored.result.final.score)
    assert gather_tables([stored])[0].near_best() == pytest.approx(1 / 0.95)
