"""How surely each layer has been trained, from 0 to 1, as its weights tell.

A fresh matrix has independent entries. Training correlates its rows, and makes the lengths of its
rows and columns uneven. Each effect is measured by how many standard deviations it lies from what
independent entries would give.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.precision import full_precision
from geobis.layout import Layout
from geobis.recipes.automatic.structure import numberless, parent_of

# Below the first number of deviations a layer is fresh, and above the second it is trained.
FRESH = 4.0
TRAINED = 24.0
SAMPLED_ROWS = 256
# Sums of fewer squares than this are too far from normal for the test of lengths.
FEWEST = 16
# `MEDIAN_GAP` is the median of |x − y| for standard normal x and y. If it is estimated from n
# neighbours, the estimate's logarithm has the standard deviation `GAP_DEVIATION` / √n.
MEDIAN_GAP = 0.954
GAP_DEVIATION = 1.3


class Subject(NamedTuple):
    """What is known of a parameter before its values are read."""

    name: str
    is_vector: bool
    #: What the user said, if anything. It defaults to True in a layer with a quantised weight.
    pretrained: bool | None


class Verdict(NamedTuple):
    trained: float
    #: The root mean square of its entries.
    size: float


@torch.no_grad()
def verdicts_on(subjects: Mapping[Tensor, Subject]) -> dict[Tensor, Verdict]:
    """How surely each parameter is trained, and the size of its entries.

    A vector gets the verdict of its layer's matrix, or else of the nearest layers that have
    evidence.
    """
    own = {}
    differ = {}
    sizes = {}
    for parameter, subject in subjects.items():
        values = _sample(parameter, subject.is_vector)
        sizes[parameter] = float(values.square().mean().sqrt().nan_to_num(0))
        if not subject.is_vector:
            own[parameter] = _sureness(_deviations(values))
        elif parameter.numel() > 1 and subject.name.endswith("weight"):
            differ[parameter] = bool(values.numel() and values.max() > values.min())
    # A normalisation's scales start equal, so unequal ones suggest training. But a model may draw
    # all its parameters at random, so the scales count only as much as the surest matrix.
    surest = max(own.values(), default=1.0)
    own |= {scales: surest * differ[scales] for scales in differ}
    trained = _with_neighbours(subjects, own)
    nearby: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for parameter, subject in subjects.items():
        if subject.pretrained is not None:
            trained[parameter] = float(subject.pretrained)
        for scope in _scopes(parameter, subject) if parameter in trained else ():
            nearby[scope].append(trained[parameter])
    for parameter in subjects.keys() - trained.keys():
        found = (nearby[each] for each in _scopes(parameter, subjects[parameter]) if each in nearby)
        nearest = next(found, [0.0])
        trained[parameter] = sum(nearest) / len(nearest)
    return {each: Verdict(trained[each], sizes[each]) for each in subjects}


def _scopes(parameter: Tensor, subject: Subject) -> list[tuple[str, bool]]:
    """Where to look for evidence on a parameter: its layer, and then each enclosing module.

    In an enclosing module, frozen and trainable weights are not evidence for each other.
    """
    path = parent_of(subject.name)
    scopes = [(f"layer {path}", True)]
    while path:
        path = parent_of(path)
        scopes.append((path, parameter.requires_grad))
    return scopes


def _with_neighbours(
    subjects: Mapping[Tensor, Subject], own: Mapping[Tensor, float]
) -> dict[Tensor, float]:
    """Raise each matrix's sureness to what both its block and its namesakes support.

    Some matrices of a trained model show few signs. So each takes the lesser of two maxima: over
    its block, and over the matrices of the same name in all blocks.

    A new head has no namesake, and a new block holds no trained matrix, so both stay fresh.
    """
    circles = {}
    surest = defaultdict[object, float](float)
    for parameter, sureness in own.items():
        name = subjects[parameter].name
        trainable = parameter.requires_grad
        block = re.match(r".*?(?:^|[._])\d+\.(?=.*\.)", name)
        circles[parameter] = [
            ("like", numberless(name), trainable),
            ("block", block[0] if block else name, trainable),
        ]
        for circle in circles[parameter]:
            surest[circle] = max(surest[circle], sureness)
    return {each: min(surest[circle] for circle in circles[each]) for each in own}


def _sample(parameter: Tensor, is_vector: bool) -> Tensor:
    """Some nonzero rows of the parameter, or an empty matrix if it has no values yet."""
    if parameter.is_meta or not parameter.numel():
        return torch.zeros(0, 1, device="cpu")
    sizes = [size for size in parameter.shape if size > 1]
    rows = 1 if is_vector or len(sizes) < 2 else sizes[0]
    if len(sizes) == 3 and min(sizes[1:]) >= FEWEST:
        # A stack of experts.
        rows *= sizes[1]
    try:
        matrix = Layout(1, rows, parameter.numel() // rows).read(parameter)[0]
    except ValueError:
        return torch.zeros(0, 1, device="cpu")
    matrix = matrix[:: math.ceil(rows / SAMPLED_ROWS)].real.float()
    return matrix[matrix.any(1) & matrix.isfinite().all(1)]


def _sureness(deviations: float) -> float:
    return min(math.log(max(deviations / FRESH, 1), TRAINED / FRESH), 1)


def _deviations(matrix: Tensor) -> float:
    matrix = matrix[:, matrix.any(0)]
    if min(matrix.shape) < 2:
        return 0.0
    matrix = matrix / matrix.abs().max()
    # A start whose entries are all positive is fresh too.
    matrix = matrix - matrix.mean(1, keepdim=True)
    squares = matrix.square()
    found = _correlation(matrix), _unevenness(squares), _unevenness(squares.T)
    return max((each for each in found if math.isfinite(each)), default=0.0)


def _correlation(matrix: Tensor) -> float:
    """The squared cosine of two random rows that each sum to zero is 1/(columns − 1) on average."""
    rows, columns = matrix.shape
    units = torch.nn.functional.normalize(matrix)
    with full_precision(), torch.autocast(matrix.device.type, enabled=False):
        total = float((units @ units.T).triu(1).square().sum())
    pairs = rows * (rows - 1) / 2
    # A sum over few pairs has a long tail. The 4 under the root allows for that.
    return (total * (columns - 1) - pairs) / math.sqrt(2 * pairs + 4)


def _unevenness(squares: Tensor) -> float:
    """How uneven the rows' lengths are, in standard deviations.

    Only neighbours are compared, since the parts of a fused weight may start at different sizes.
    """
    rows, columns = squares.shape
    if min(rows, columns) < FEWEST:
        return 0.0
    kurtosis = squares.square().mean() / squares.mean().square()
    # Entries that all have one size would otherwise make any rounding stand out.
    expected = MEDIAN_GAP * ((kurtosis - 1).clamp(min=0.5) / columns).sqrt()
    gap = squares.sum(1).log().diff().abs().median()
    return float((gap / expected).log()) * math.sqrt(min(rows, SAMPLED_ROWS)) / GAP_DEVIATION
