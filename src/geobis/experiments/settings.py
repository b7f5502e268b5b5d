"""The keys that describe one run, with each task's defaults."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

import geobis
from geobis.experiments.errors import InputError
from geobis.optim.options import Options

# The upper bounds are past any run that could finish, and keep the arithmetic from overflowing.
Count = Annotated[int, Field(gt=0, lt=2**63)]
Size = Annotated[int, Field(gt=0, le=2**24)]
Width = Annotated[int, Field(ge=2, le=2**16)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
DataName = Literal["digits", "mnist", "cifar10", "cifar10-first-batch"]
OptimizerName = Literal[
    "adam",
    "sgd",
    "sgd-adam",
    "muon",
    "unconstrained",
    "unconstrained-fused",
    "geoopt",
    "geoopt-qr",
    "geotorch",
    "parametrization",
    "landing",
    "pogo",
    "rsdm",
]


class Settings(BaseModel):
    """What every run has.

    A key that is added later must default to None, or stored records would change their names.
    """

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    task: str
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    steps: Count = 1000
    evaluate_every: Count = 20
    target: float | None = None
    lr: Positive = 1e-3
    #: Any other keywords for the optimizer, which checks them itself.
    options: dict[str, JsonValue] | None = None


class Supervised(Settings):
    """A run trained by backpropagation. Options left at None keep the library's defaults."""

    batch_size: Size = 128
    optimizer: OptimizerName = "adam"
    euclidean_lr: Positive | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    design: str | None = None
    budget: int | float | Literal["scheduled"] | None = None
    cell_size: Count | Literal["r*"] | None = None
    blocks: str | None = None
    retraction: str | None = None
    statistics: bool = False


class OnImages(Supervised):
    data: DataName = "digits"


class Recurrent(Supervised):
    batch_size: Size = 64
    hidden: Width = 128
    random_start: bool = False


class MLP(OnImages):
    task: str = "mlp"


class Deep(OnImages):
    task: str = "deep"
    data: DataName = "mnist"
    evaluate_every: Count = 100
    hidden: Width = 100
    depth: Annotated[int, Field(gt=0, le=2**16)] = 16
    fixed_ends: bool | None = None


class Thin(OnImages):
    task: str = "thin"
    data: DataName = "mnist"
    hidden: Width = 64


class Adapter(OnImages):
    task: str = "adapter"
    data: DataName = "cifar10"
    batch_size: Size = 64
    evaluate_every: Count = 200
    rank: Annotated[int, Field(gt=0, le=256)] = 32


class PermutedPixels(Recurrent, OnImages):
    task: str = "psmnist"
    data: DataName = "mnist"
    evaluate_every: Count = 100
    # A step of the recurrent weight acts 784 times.
    lr: Positive = 1e-4
    euclidean_lr: Positive | None = 1e-3


class Copy(Recurrent):
    task: str = "copy"
    delay: Size = 100


class Adding(Recurrent):
    task: str = "adding"
    steps: Count = 8000
    batch_size: Size = 50
    evaluate_every: Count = 100
    length: Annotated[int, Field(ge=2, le=2**24)] = 100


class Evolution(Settings):
    """A policy trained by evolution strategies."""

    task: str = "rl"
    steps: Count = 100
    evaluate_every: Count = 10
    lr: Positive = 0.01
    environment: str = "Swimmer-v5"
    policy: Literal["affine", "vanilla", "reorthogonalized", "exact", "stochastic"] = "stochastic"
    hidden: Width = 200
    recurrent_lr: Positive | None = None
    period: Count = 10
    directions: Size = 8
    noise: Positive = 0.02
    horizon: Count = 1000
    episodes: Size = 4


TASKS: dict[str, type[Settings]] = {
    kind.model_fields["task"].default: kind
    for kind in (MLP, Copy, Adding, PermutedPixels, Adapter, Deep, Thin, Evolution)
}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Check one run's keys, and fill in its task's defaults."""
    task = values.get("task")
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(f"'task' must be one of {', '.join(TASKS)}; got {task!r}.")
    try:
        settings = TASKS[task].model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, TASKS[task])) from error
    for key in (settings.options or {}).keys() & TASKS[task].model_fields.keys():
        raise InputError(f"'options.{key}' has a key of its own. Give it as '{key}'.")
    return settings


def _is_option(key: str) -> bool:
    keywords = (inspect.signature(kind).parameters for kind in (geobis.Adam, geobis.Muon))
    return any(key in known for known in (Options.__annotations__, *keywords))


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """One sentence for each key that is wrong."""
    sentences: dict[str, str] = {}
    problems = error.errors()
    for problem in problems:
        key = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            close = difflib.get_close_matches(key, model.model_fields, n=1)
            hint = f"Did you mean '{close[0]}'? " if close else ""
            if issubclass(model, Settings) and _is_option(key):
                hint = f"Did you mean 'options.{key}'? "
            sentence = f"Unknown key '{key}'. {hint}The keys are {', '.join(model.model_fields)}."
        elif problem["type"] == "missing":
            sentence = f"Add the missing key '{'.'.join(map(str, problem['loc']))}'."
        elif key:
            given = repr(problem["input"])
            # A key that takes several types has a problem for each.
            first, *others = dict.fromkeys(
                other["msg"]
                for other in problems
                if other["loc"][:1] == problem["loc"][:1] and repr(other["input"]) == given
            )
            choices = [first, *(other.removeprefix("Input should be ") for other in others)]
            sentence = f"'{key}' is {given}. {', or '.join(choices)}."
        else:
            sentence = f"{problem['msg']}."
        sentences.setdefault(key, sentence)
    return " ".join(sentences.values())
