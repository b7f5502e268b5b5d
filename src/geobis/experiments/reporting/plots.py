"""Plots a table's learning curves, and its second moments against the budget."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from geobis.experiments.reporting.tables import Table, elapsed, log_log_slope
from geobis.experiments.results import lower_is_better


def plot_table(table: Table, clock: str, path: Path) -> None:
    sweeps = table.budget_sweeps()
    panels = 3 if sweeps else 2
    figure = Figure(figsize=(4.5 * panels, 3.6), layout="constrained")
    figure.suptitle(table.name, parse_math=False)
    by_step, by_time, *rest = (figure.add_subplot(1, panels, index + 1) for index in range(panels))

    for index, row in enumerate(table.rows):
        for result in row.results:
            scores = [point.score for point in result.curve]
            color = f"C{index}"
            by_step.plot([point.step for point in result.curve], scores, color)
            by_time.plot([elapsed(point, clock) for point in result.curve], scores, color)
    scale = "log" if lower_is_better(table.metric) else "linear"
    by_step.set(xlabel="step", ylabel=table.metric, yscale=scale)
    by_time.set(xlabel=f"{clock} seconds", yscale=scale)
    _legend(by_step, [row.name for row in table.rows])

    for by_budget in rest:
        for _, budgets, moments in sweeps:
            by_budget.loglog(budgets, moments, "o-")
        by_budget.set(xlabel="budget K", ylabel="mean second moment")
        _legend(by_budget, [f"{name}: slope {log_log_slope(*line):.2f}" for name, *line in sweeps])
    figure.savefig(path, dpi=90)


def _legend(axes: Axes, labels: list[str]) -> None:
    """Labels as they were typed. Matplotlib would hide one that starts with _, and parse $…$."""
    lines = [Line2D([], [], color=f"C{index}") for index in range(len(labels))]
    legend = axes.legend(lines, ["label"] * len(labels), fontsize="x-small")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
