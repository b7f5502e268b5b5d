"""Turns a folder of records into Markdown tables and plots."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

from geobis.experiments.records import read_records
from geobis.experiments.reporting.intervals import geometric_interval, mean_interval
from geobis.experiments.reporting.plots import plot_table
from geobis.experiments.reporting.tables import (
    NEAR_BEST,
    Row,
    Table,
    elapsed,
    gather_tables,
    markdown_table,
)
from geobis.experiments.results import format_score

ABSENT = "–"


def write_report(folder: Path, clock: str) -> str:
    """Save `report.md` and a plot for each table in `folder`. Return the text without the plots."""
    texts, sections = [], []
    for table in gather_tables(read_records(folder)):
        image = re.sub(r"[^\w.-]+", "-", table.name) + ".png"
        plot_table(table, clock, folder / image)
        texts.append(_describe(table, clock, _on_one_line))
        picture = f"![Curves of {_escaped(table.name)}]({image})"
        sections.append(f"{_describe(table, clock, _escaped)}\n{picture}\n")
    (folder / "report.md").write_text("\n".join(sections), encoding="utf-8")
    return "\n".join(texts)


def _on_one_line(label: str) -> str:
    return " ".join(label.split())


def _escaped(label: str) -> str:
    """Markdown that shows a label as it was typed. An underscore inside a word marks nothing."""
    return re.sub(r"[\\`*$~&#<>\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _on_one_line(label))


def _describe(table: Table, clock: str, shown: Callable[[str], str]) -> str:
    target = table.near_best()
    rows = [{"Method": shown(row.name), **_cells(table, row, target, clock)} for row in table.rows]
    header = [column for column in rows[0] if any(row[column] != ABSENT for row in rows)]
    notes = [
        f"Times are medians over seeds, in {clock} seconds of training.",
        f"{NEAR_BEST} of the best {table.metric} is {format_score(table.metric, target)}.",
    ]
    for sweep in table.budget_sweeps():
        slope, half = mean_interval(sweep.slopes)
        found = f"{slope:.2f} ± {half:.2f}" if len(sweep.slopes) > 1 else f"{slope:.2f}"
        notes.append(
            f"{shown(sweep.label)}: the second moment has a log-log slope of {found} against K."
        )
    body = markdown_table(header, [[row[column] for column in header] for row in rows])
    return f"## {shown(table.name)}\n\n{body}\n\n" + "".join(f"- {note}\n" for note in notes)


def _cells(table: Table, row: Row, target: float, clock: str) -> dict[str, str]:
    finals = [result.final for result in row.results]
    scores = [point.score for point in finals]
    mean, low, high = (format_score(table.metric, pick(scores)) for pick in (fmean, min, max))
    spent = row.mean("optimizer_seconds")
    twin = table.uniform_twin(row)
    times = row.times_to(target, clock)
    errors = [r.constraint_error for r in row.results if r.constraint_error is not None]
    return {
        "Seeds": str(len(finals)),
        "Steps": f"{median(point.step for point in finals):.0f}",
        "Time": f"{median(elapsed(point, clock) for point in finals):.1f}",
        f"Final {table.metric}": f"{mean} ({low} to {high})" if len(finals) > 1 else mean,
        **_against_first(table, row, clock),
        "Optimizer's share": _number(spent and spent / fmean(p.seconds for p in finals), ".1%"),
        "K*": _number(row.mean("scheduled_share"), ".2%"),
        "Second moment": _number(row.mean("second_moment"), ".2e"),
        "Ratio to uniform run": _ratio(row, twin, Row.second_moments),
        "Ratio on same gradients": _geometric([each.ratio_to_uniform or 0 for each in row.results]),
        f"Time to {NEAR_BEST} best": _median_time(times),
        "That over the uniform run's": _ratio(row, twin, lambda each: each.times_to(target, clock)),
        "Constraint error": _number(max(errors, default=None), ".0e"),
    }


def _against_first(table: Table, row: Row, clock: str) -> dict[str, str]:
    """The row against the first one, seed by seed, with 95% intervals."""
    first = table.rows[0]
    gain = ABSENT
    ratio = ABSENT
    scores = row.paired(first, lambda each: [result.final.score for result in each.results])
    if row is not first and len(scores) > 1:
        ratio = _ratio(row, first, lambda each: each.costs(clock))
        if row.settings.get("target") is None:
            interval = mean_interval([own - other for own, other in scores])
            gain = " ± ".join(format_score(table.metric, part) for part in interval)
    if missed := row.costs(clock).count(math.inf):
        ratio = f"{missed} missed"
    return {"Score less the first's": gain, "Time over the first's": ratio}


def _median_time(times: list[float]) -> str:
    middle = "never" if median(times) == math.inf else f"{median(times):.1f}"
    missed = times.count(math.inf)
    return f"{middle}, {missed} missed" if 0 < missed < len(times) else middle


def _ratio(row: Row, other: Row | None, values: Callable[[Row], list[float]]) -> str:
    """Over the seeds that both rows have."""
    return _geometric([own / theirs for own, theirs in row.paired(other, values)] if other else [])


def _geometric(ratios: list[float]) -> str:
    """The geometric mean, with its interval if there are several."""
    if not ratios:
        return ABSENT
    mean, low, high = geometric_interval(ratios)
    if math.isnan(mean):
        return ABSENT
    return f"{mean:.2f} ({low:.2f} to {high:.2f})" if len(ratios) > 1 else f"{mean:.2f}"


def _number(value: float | None, style: str) -> str:
    return ABSENT if value is None else format(value, style)
