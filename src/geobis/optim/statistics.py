"""Watching a step from outside, for `statistics=True`."""

from collections.abc import Sequence

from geobis.analysis.statistics import step_statistics
from geobis.optim.batch import Batch
from geobis.optim.rules.base import Rule
from geobis.optim.step import step


def step_and_report(batches: Sequence[Batch], rule: Rule) -> dict[str, float]:
    """Take the step, and return its statistics under each parameter's name."""
    found: dict[str, float] = {}
    step(batches, rule, lambda *seen: found.update(step_statistics(*seen)))
    report = {}
    for batch in batches:
        for parameter, name, *_ in batch.members:
            error = batch.this_pass.constraint.violation(parameter)
            for key, value in {**found, "constraint_error": error}.items():
                report[f"{name}/{batch.this_pass.key(key)}"] = value
    return report
