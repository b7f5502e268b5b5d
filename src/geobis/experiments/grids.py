"""Reads a TOML config, and expands it into the runs of one table."""

import itertools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from geobis.experiments.errors import InputError
from geobis.experiments.settings import Settings, explain, parse_settings

CONFIGS = Path(__file__).parent / "configs"
SCALES = ("full", "quick")
Keys = dict[str, Any]


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: Literal[1]
    settings: Keys
    full: Keys = {}
    quick: Keys = {}
    rows: list[Keys] = Field(default=[{}], min_length=1)


@dataclass(frozen=True)
class Run:
    """One run of a table. `varied` has its place on the axes of the grid."""

    experiment: str
    scale: str
    label: str
    varied: Keys
    settings: Settings

    @property
    def title(self) -> str:
        return ", ".join([self.label, *(f"{key}={value}" for key, value in self.varied.items())])


def bundled() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.toml"))


def load_runs(name: str, scale: str, overrides: Keys | None = None) -> list[Run]:
    """The runs of a bundled config or a TOML file. A list of values is an axis of the grid."""
    path = CONFIGS / f"{name}.toml" if name in bundled() else Path(name)
    try:
        config = _Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        # Both scales are checked, so that a quick run finds the mistakes of the full one.
        runs: dict[str, list[Run]] = {other: [] for other in SCALES}
        for other, row in itertools.product(SCALES, config.rows):
            layers = config.settings, getattr(config, other), *_at_scale(row, other), overrides
            runs[other] += _expand(path.stem, other, merged(*layers))
    except OSError as error:
        raise InputError(
            f"Cannot read {name}: {error.strerror}. "
            f"Give a TOML file, or one of {', '.join(bundled())}."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error, _Config)}") from error
    except ValueError as error:  # Ours, TOML's, and Python's own about a number too long to read.
        raise InputError(f"{path}: {error}") from error
    return runs[scale]


def merged(*layers: Keys | None) -> Keys:
    """Later layers override earlier ones, and so do their options, one by one."""
    keys: Keys = {}
    for layer in filter(None, layers):
        earlier = keys.get("options")
        keys = keys | layer
        if "options" in layer:
            keys["options"] = _merged_options(earlier, layer["options"])
    return keys


def _merged_options(earlier: Any, later: Any) -> Any:
    """Each is a table, or a list of tables that is an axis."""
    if isinstance(earlier, dict) and isinstance(later, list):
        return [_merged_options(earlier, each) for each in later]
    if isinstance(earlier, list) and isinstance(later, dict):
        return [_merged_options(each, later) for each in earlier]
    return earlier | later if isinstance(earlier, dict) and isinstance(later, dict) else later


def _at_scale(row: Keys, scale: str) -> tuple[Keys, Keys]:
    scales = {name: keys for name, keys in row.items() if name in SCALES and isinstance(keys, dict)}
    return {key: row[key] for key in row if key not in scales}, scales.get(scale, {})


def _expand(experiment: str, scale: str, keys: Keys) -> list[Run]:
    label = keys.pop("label", experiment)
    if not isinstance(label, str):
        raise InputError(f"'label' is {label!r}. It should be a string.")
    axes = {key: values for key, values in keys.items() if isinstance(values, list)}
    for key, values in axes.items():
        if not values:
            raise InputError(f"'{key}' is an empty list. Give it at least one value.")
    runs = []
    for choice in itertools.product(*axes.values()):
        varied = dict(zip(axes, choice, strict=True))
        settings = parse_settings(keys | varied)
        runs.append(Run(experiment, scale, label, varied, settings))
    return runs
