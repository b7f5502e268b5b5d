"""Fewer cases than a full cross-product. Most faults need only one or two options to show."""

from itertools import combinations, product

import pytest


def _parametrised(axes, cases):
    values = list(axes.values())
    rows = [[own[index] for own, index in zip(values, case, strict=True)] for case in cases]
    ids = [
        "-".join(getattr(value, "__name__", None) or str(value) for value in row) for row in rows
    ]
    return pytest.mark.parametrize(list(axes), rows, ids=ids)


def pairs(**axes):
    """Cases in which each value of an argument meets each value of every other."""

    def met(case):
        return set(combinations(enumerate(case), 2))

    candidates = {case: met(case) for case in product(*(range(len(own)) for own in axes.values()))}
    missing, cases = set().union(*candidates.values()), []
    while missing:
        cases.append(best := max(candidates, key=lambda case: len(candidates[case] & missing)))
        missing -= candidates[best]
    return _parametrised(axes, sorted(cases))


def in_turn(**axes):
    """For slow tests: cases in which each value appears, with the shorter lists going round."""
    longest = max(map(len, axes.values()))
    return _parametrised(axes, [[at % len(own) for own in axes.values()] for at in range(longest)])
