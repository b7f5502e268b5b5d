"""Gathers records into the rows of tables, and derives the papers' figures from them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, linear_regression
from typing import Any

from geobis.experiments.records import Record
from geobis.experiments.results import Point, Result, lower_is_better

NEAR_BEST = 0.95


def elapsed(point: Point, clock: str) -> float:
    return {"step": point.step, "cpu": point.cpu_seconds, "wall": point.seconds}[clock]


@dataclass(frozen=True)
class Row:
    """Runs that differ only in their seed."""

    label: str
    name: str
    settings: dict[str, Any]
    results: list[Result]
    seeds: list[int]

    def mean(self, field: str) -> float | None:
        values = [getattr(result, field) for result in self.results]
        return None if None in values else fmean(values)

    def second_moments(self) -> list[float]:
        return [result.second_moment or math.nan for result in self.results]

    def times_to(self, target: float, clock: str) -> list[float]:
        """A run that never gets there, or diverges, takes forever."""
        points = [None if result.diverged else result.reaching(target) for result in self.results]
        return [elapsed(point, clock) if point else math.inf for point in points]

    def costs(self, clock: str) -> list[float]:
        """Each run's time to its own target, or its whole time if it has none."""
        if (target := self.settings.get("target")) is not None:
            return self.times_to(target, clock)
        return [elapsed(result.final, clock) for result in self.results]

    def paired(
        self, other: "Row", values: Callable[["Row"], list[float]]
    ) -> list[tuple[float, float]]:
        """This row's value and the other's, for each seed that both have."""
        theirs = dict(zip(other.seeds, values(other), strict=True))
        own = zip(self.seeds, values(self), strict=True)
        return [(value, theirs[seed]) for seed, value in own if seed in theirs]


@dataclass(frozen=True)
class Table:
    name: str
    metric: str
    rows: list[Row]

    def near_best(self) -> float:
        """The score within 0.95 of the best evaluation of any run."""
        curves = [result.curve for row in self.rows for result in row.results]
        scores = [point.score for curve in curves for point in curve if math.isfinite(point.score)]
        if lower_is_better(self.metric):
            return min(scores, default=math.nan) / NEAR_BEST
        best = max(scores, default=math.nan)
        return best - (1 - NEAR_BEST) * abs(best)

    def uniform_twin(self, row: Row) -> Row | None:
        """The row that differs only in sampling uniformly, and perhaps in its tuned rate."""
        if row.settings.get("design") == "uniform":
            return None
        wanted = row.settings | {"design": "uniform", "lr": None}
        twins = [other for other in self.rows if other.settings | {"lr": None} == wanted]
        if len(twins) > 1:
            twins = [twin for twin in twins if twin.settings["lr"] == row.settings["lr"]]
        return twins[0] if twins else None

    def budget_sweeps(self) -> list["Sweep"]:
        """Each set of rows that differ only in their budget, and perhaps in a rate for each."""
        measured = [
            row
            for row in self.rows
            if isinstance(row.settings.get("budget"), int | float)
            and 0 < (row.mean("second_moment") or 0) < math.inf
        ]
        sweeps = []
        for rows in _alike_but_for(measured, "lr"):
            has_one_rate_each = len({row.settings["budget"] for row in rows}) == len(rows)
            sweeps += [rows] if has_one_rate_each else _alike_but_for(rows)
        return [Sweep(rows) for rows in sweeps if len(rows) > 1]


def _alike_but_for(rows: list[Row], *keys: str) -> list[list[Row]]:
    """Lists of rows that differ only in their budget's value, and in these keys."""
    lists = defaultdict(list)
    for row in rows:
        ignored = dict.fromkeys(keys) | {"budget": type(row.settings["budget"])}
        lists[row.label, repr(row.settings | ignored)].append(row)
    return list(lists.values())


class Sweep:
    """The second moment against the budget."""

    def __init__(self, rows: list[Row]) -> None:
        self.label = rows[0].label
        self.budgets = [row.settings["budget"] for row in rows]
        self.moments = [fmean(row.second_moments()) for row in rows]
        by_seed = [dict(zip(row.seeds, row.second_moments(), strict=True)) for row in rows]
        seeds = [seed for seed in rows[0].seeds if all(seed in each for each in by_seed)]
        lines = [[each[seed] for each in by_seed] for seed in seeds] or [self.moments]
        #: The log-log slope on each seed that all the rows have.
        self.slopes = [log_log_slope(self.budgets, moments) for moments in lines]


def log_log_slope(budgets: list[float], moments: list[float]) -> float:
    return linear_regression(list(map(math.log, budgets)), list(map(math.log, moments))).slope


def gather_tables(records: list[Record]) -> list[Table]:
    """One table for each experiment, scale and problem, since only those scores compare."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record.position):
        problem = [record.settings.get(key) for key in ("task", "data", "environment")]
        groups[
            " ".join(map(str, filter(None, [record.experiment, record.scale, *problem])))
        ].append(record)
    return [
        Table(name, group[0].result.metric, _gather_rows(group))
        for name, group in sorted(groups.items())
    ]


def _gather_rows(records: list[Record]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    keys = dict.fromkeys(key for record in records for key in record.settings if key != "seed")
    for record in records:
        # An older record lacks the later keys, which is as if they were unset.
        settings = {key: record.settings.get(key) for key in keys}
        namesakes = [other.settings for other in records if other.label == record.label]
        differences = [
            f"{key}={value}"
            for key, value in settings.items()
            if any(other.get(key) != value for other in namesakes)
        ]
        row = Row(record.label, ", ".join([record.label, *differences]), settings, [], [])
        row = rows.setdefault((record.label, repr(settings)), row)
        row.results.append(record.result)
        row.seeds.append(record.settings.get("seed", 0))
    return list(rows.values())


def markdown_table(header: list[str], lines: list[list[str]]) -> str:
    """A table whose columns line up, so that it also reads well in a terminal."""
    rows = [[cell.replace("|", "\\|") for cell in cells] for cells in [header, *lines]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows)
