"""What a run measures, and the loop that measures it."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field

from geobis.experiments.checkpoints import Checkpoint
from geobis.experiments.settings import Settings


class Measured(BaseModel):
    # A run that diverges has scores that plain JSON has no numbers for.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Point(Measured):
    """One evaluation. The clocks count the training so far, without evaluation."""

    step: int
    seconds: float
    cpu_seconds: float
    score: float


class Result(Measured):
    metric: str
    curve: list[Point] = Field(min_length=1)
    constraint_error: float | None = None
    second_moment: float | None = None
    ratio_to_uniform: float | None = None
    optimizer_seconds: float | None = None
    scheduled_share: float | None = None
    gradient_norms: list[float] | None = None

    @property
    def final(self) -> Point:
        return self.curve[-1]

    @property
    def diverged(self) -> bool:
        # An accuracy stays finite even when the weights do not.
        return not math.isfinite(self.final.score + (self.constraint_error or 0))

    def reaching(self, target: float) -> Point | None:
        """The first evaluation after the start that is at least as good as `target`."""
        trained = (point for point in self.curve if point.step)
        return next((point for point in trained if meets(self.metric, point, target)), None)


Observer = Callable[[int, Point | None], None]


def lower_is_better(metric: str) -> bool:
    return metric == "mse"


def format_score(metric: str, score: float) -> str:
    return f"{score:.2%}" if metric in ("accuracy", "recall") else f"{score:.4g}"


def meets(metric: str, point: Point, target: float) -> bool:
    return point.score <= target if lower_is_better(metric) else point.score >= target


class Learner(Protocol):
    """A run's model, with all else that changes as it trains."""

    metric: str

    def advance(self, step: int) -> None: ...

    def evaluate(self) -> float: ...

    def cpu_clock(self) -> float: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def trace(
    settings: Settings, learner: Learner, checkpoint: Checkpoint, observer: Observer | None = None
) -> list[Point]:
    """Train until the last step or the target, from the checkpoint if any. Return the curve."""
    if checkpoint.stored:
        learner.load_state_dict(checkpoint.stored["learner"])
        curve = [Point(**point) for point in checkpoint.stored["curve"]]
    else:
        curve = [Point(step=0, seconds=0, cpu_seconds=0, score=learner.evaluate())]
    seconds = curve[-1].seconds
    cpu_seconds = curve[-1].cpu_seconds

    def contents() -> dict[str, Any]:
        return {"learner": learner.state_dict(), "curve": [point.model_dump() for point in curve]}

    for step in range(curve[-1].step + 1, settings.steps + 1):
        started = time.perf_counter()
        cpu_started = learner.cpu_clock()
        learner.advance(step)
        seconds += time.perf_counter() - started
        cpu_seconds += learner.cpu_clock() - cpu_started

        point = None
        if step % settings.evaluate_every == 0 or step == settings.steps:
            score = learner.evaluate()
            point = Point(step=step, seconds=seconds, cpu_seconds=cpu_seconds, score=score)
            curve.append(point)
        if observer:
            observer(step, point)
        if point and settings.target is not None and meets(learner.metric, point, settings.target):
            break
        if point:
            checkpoint.save_if_due(contents)
    return curve
