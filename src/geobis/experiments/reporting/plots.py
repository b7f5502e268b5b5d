"""Plots a table's learning curves, or its costs against the budget, and what else it measured."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from geobis.experiments.reporting.intervals import geometric_interval, mean_interval
from geobis.experiments.reporting.tables import Table, elapsed
from geobis.experiments.results import lower_is_better

UNITS = {"step": "steps", "wall": "wall seconds", "cpu": "cpu seconds"}


def plot_table(table: Table, clock: str, path: Path) -> None:
    rows = table.rows
    raced = all(row.settings.get("target") is not None for row in rows)
    budgets = {row.settings.get("budget") for row in rows} - {None, "scheduled"}
    first = _costs if raced and len(budgets) > 2 else _curves
    panels: list[Callable[[Table, Axes], None]] = [partial(first, unit) for unit in ("step", clock)]
    panels += [_moments] * bool(table.budget_sweeps())
    panels += [_gradients] * any(row.results[0].gradient_norms for row in rows)
    figure = Figure(figsize=(4.5 * len(panels), 3.6), layout="constrained")
    figure.suptitle(table.name, parse_math=False)
    for index, draw in enumerate(panels, 1):
        draw(table, figure.add_subplot(1, len(panels), index))
    figure.savefig(path, dpi=90)


def _curves(clock: str, table: Table, axes: Axes) -> None:
    """Each row's mean with its interval, or each of its runs if their lengths differ."""
    for index, row in enumerate(table.rows):
        curves = [[(elapsed(p, clock), p.score) for p in result.curve] for result in row.results]
        if len(set(map(len, curves))) > 1:
            for curve in curves:
                axes.plot(*zip(*curve, strict=True), f"C{index}")
            continue
        along, scores = np.array(curves).T
        mean, half = np.array([mean_interval(each.tolist()) for each in scores]).T
        axes.plot(along.mean(1), mean, f"C{index}")
        axes.fill_between(along.mean(1), mean - half, mean + half, fc=f"C{index}", alpha=0.12)
    scale = "log" if lower_is_better(table.metric) else "linear"
    axes.set(xlabel=UNITS[clock], ylabel=table.metric, yscale=scale)
    if clock == "step":
        _legend(axes, [row.name for row in table.rows])


def _costs(clock: str, table: Table, axes: Axes) -> None:
    """A line for each label. A row with no budget is a level, and a scheduled one a star at K*."""
    labels = list(dict.fromkeys(row.label for row in table.rows))
    for index, label in enumerate(labels):
        points = []
        for row in (row for row in table.rows if row.label == label):
            budget = row.settings.get("budget")
            cost = geometric_interval(row.costs(clock))
            if budget is None:
                axes.axhline(cost[0], color=f"C{index}", linestyle="--", linewidth=1)
            elif budget != "scheduled":
                points.append((budget, *cost))
            elif share := row.mean("scheduled_share"):
                axes.plot(share, cost[0], "*", color=f"C{index}", markersize=14)
        if points:
            budgets, mean, low, high = np.array(sorted(points)).T
            axes.errorbar(budgets, mean, (mean - low, high - mean), fmt="o-", color=f"C{index}")
    axes.set(xlabel="budget", ylabel=f"{UNITS[clock]} to the target", xscale="log", yscale="log")
    for mark in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
        mark(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "1235" else "")
    if clock == "step":
        _legend(axes, labels)


def _moments(table: Table, axes: Axes) -> None:
    sweeps = table.budget_sweeps()
    for sweep in sweeps:
        axes.loglog(sweep.budgets, sweep.moments, "o-")
    axes.set(xlabel="budget K", ylabel="mean second moment")
    _legend(axes, [f"{sweep.label}: slope {fmean(sweep.slopes):.2f}" for sweep in sweeps])


def _gradients(table: Table, axes: Axes) -> None:
    for index, row in enumerate(table.rows):
        lags = zip(*(result.gradient_norms or () for result in row.results), strict=False)
        norms = list(map(median, lags))
        axes.plot(range(1, len(norms) + 1), norms, f"C{index}")
    axes.set(xlabel="time steps back", ylabel="median gradient norm", yscale="log")


def _legend(axes: Axes, labels: list[str]) -> None:
    """Labels as they were typed. Matplotlib would hide one that starts with _, and parse $…$."""
    lines = [Line2D([], [], color=f"C{index}") for index in range(len(labels))]
    legend = axes.legend(lines, ["label"] * len(labels), fontsize="x-small")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
