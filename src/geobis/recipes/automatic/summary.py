"""A table of what each parameter got, with like layers in one row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from geobis.optim.annealing import peak_of
from geobis.optim.options import Group
from geobis.optim.weights import names_in, shape_of, shares_in
from geobis.recipes.automatic.structure import numberless

MOST_ROWS = 30
MOST_FROZEN_ROWS = 4
LONGEST_PATTERN = 48


class Entry(NamedTuple):
    name: str
    shape: str
    role: str
    update: str
    start: str
    rate: float | None


def summary_of(groups: Sequence[Group]) -> list[str]:
    """The table's lines. Names lose their first parts until it fits a screen."""
    entries = [entry for pair in enumerate(groups) for entry in _entries(*pair)]
    doubts = list(_doubts({entry.role for entry in entries if entry.rate is not None}))
    longest = max((entry.name.count(".") + 1 for entry in entries), default=0)
    frozen = [entry for entry in entries if entry.rate is None]
    if len(_rows(frozen, longest)) > MOST_FROZEN_ROWS:
        entries = [entry for entry in entries if entry.rate is not None]
        entries += [entry._replace(name="all others", role="") for entry in frozen]
    for kept in range(longest, -1, -1):
        rows = _rows(entries, kept)
        patterns = (row[0] for row in rows if "*" in row[0])
        if len(rows) <= MOST_ROWS and max(map(len, patterns), default=0) <= LONGEST_PATTERN:
            break
    rows.insert(0, ("parameter", "count", "shape", "role", "update", "start", "lr"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + doubts


def _entries(position: int, group: Group) -> Iterator[Entry]:
    free = group["manifold"] == "euclidean"
    split = group.get("split")
    adam = "Adam, whitened" if group.get("whiten") else "AdamW"
    update = adam if free else f"Muon, {group['manifold']}"
    update += f", split {split}" if split and not free else ""
    lr = peak_of(group)
    role = str(group.get("role", ""))
    starts = chain(map(_start, group.get("trained", ())), repeat(""))
    listed = group["params"], names_in(group, position), shares_in(group), starts
    for parameter, name, share, start in zip(*listed, strict=False):
        shape = "×".join(map(str, shape_of(parameter) or ()))
        if parameter.requires_grad:
            yield Entry(name, shape, role, update, start, lr * share)
        else:
            yield Entry(name, shape, role, "none while frozen", "", None)


def _start(trained: float) -> str:
    return "trained" if trained == 1 else "partly trained" if trained else "fresh"


def _rows(entries: Sequence[Entry], kept: int) -> list[tuple[str, ...]]:
    alike = defaultdict(list)
    for entry in entries:
        parts = numberless(entry.name).split(".")
        pattern = ".".join(["*", *parts[len(parts) - kept :]] if len(parts) > kept else parts)
        alike[pattern.replace("*.*", "*"), entry.role, entry.update, entry.start].append(entry)
    rows: list[tuple[str, ...]] = []
    for (pattern, *got), own in alike.items():
        rates = sorted(entry.rate for entry in own if entry.rate is not None)
        span = " to ".join(dict.fromkeys(f"{rate:.2g}" for rate in rates[:1] + rates[-1:]))
        shape = own[0].shape if len({entry.shape for entry in own}) == 1 else "several"
        rows.append((pattern if own[1:] else own[0].name, str(len(own)), shape, *got, span))
    return rows


def _doubts(roles: set[str]) -> Iterator[str]:
    if "hidden" in roles and not roles & {"head", "tied"}:
        yield 'No output layer was found. To name one: overrides={pattern: {"role": "head"}}.'
    if "unknown" in roles:
        yield "What is unknown gets AdamW, which harms least. overrides can give it a role."
