"""Plots a table's learning curves, and its second moments against the budget."""

from pathlib import Path

from matplotlib.figure import Figure

from geobis.experiments.reporting.tables import Table, elapsed, log_log_slope
from geobis.experiments.results import lower_is_better


def plot_table(table: Table, clock: str, path: Path) -> None:
    sweeps = table.budget_sweeps()
    panels = 3 if sweeps else 2
    figure = Figure(figsize=(4.5 * panels, 3.6), layout="constrained")
    figure.suptitle(table.name)
    by_step, by_time, *rest = (figure.add_subplot(1, panels, index + 1) for index in range(panels))

    for index, row in enumerate(table.rows):
        for seed, result in enumerate(row.results):
            scores = [point.score for point in result.curve]
            color, label = f"C{index}", None if seed else row.name
            by_step.plot([point.step for point in result.curve], scores, color, label=label)
            by_time.plot([elapsed(point, clock) for point in result.curve], scores, color)
    scale = "log" if lower_is_better(table.metric) else "linear"
    by_step.set(xlabel="step", ylabel=table.metric, yscale=scale)
    by_time.set(xlabel=f"{clock} seconds", yscale=scale)
    by_step.legend(fontsize="x-small")

    for by_budget in rest:
        for label, budgets, moments in sweeps:
            slope = log_log_slope(budgets, moments)
            by_budget.loglog(budgets, moments, "o-", label=f"{label}: slope {slope:.2f}")
        by_budget.set(xlabel="budget K", ylabel="mean second moment")
        by_budget.legend(fontsize="x-small")
    figure.savefig(path, dpi=90)
