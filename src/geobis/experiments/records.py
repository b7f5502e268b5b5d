"""The stored record of a finished run."""

import hashlib
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError

from geobis.experiments import replicas
from geobis.experiments.checkpoints import checkpoint_path, write_whole
from geobis.experiments.errors import InputError
from geobis.experiments.grids import Run
from geobis.experiments.results import Measured, Result
from geobis.experiments.settings import Evolution, explain


class Record(Measured):
    version: Literal[1]
    experiment: str
    scale: str
    label: str
    position: int
    settings: dict[str, Any]
    versions: dict[str, str]
    machine: dict[str, str | int]
    result: Result


def record_path(folder: Path, run: Run) -> Path:
    """A name that follows from the run's settings, so an edited config never resumes stale runs."""
    identity = json.dumps([run.label, run.settings.model_dump(exclude_none=True)], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return folder / f"{run.experiment}-{run.scale}" / f"{digest}.json"


def write_record(path: Path, run: Run, position: int, result: Result, jobs: int) -> None:
    """The record takes the place of the run's checkpoint."""
    packages = ["geobis", "torch", "numpy", "numba"]
    if isinstance(run.settings, Evolution):
        packages.append("gymnasium")
        packages += [package.name for package in metadata.distributions(name="mujoco")]
    record = Record(
        version=1,
        experiment=run.experiment,
        scale=run.scale,
        label=run.label,
        position=position,
        settings=run.settings.model_dump(),
        versions={"python": platform.python_version()}
        | {package: metadata.version(package) for package in packages},
        machine={
            "system": f"{platform.system()} {platform.machine()}",
            "threads": torch.get_num_threads() if jobs == 1 else 1,
            "jobs": jobs,
            "replicas": replicas.count(),
        },
        result=result,
    )
    write_whole(path, lambda file: file.write(record.model_dump_json(indent=1).encode()))
    checkpoint_path(path).unlink(missing_ok=True)


def read_record(path: Path) -> Record:
    try:
        return Record.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{path} is not a run record of version 1. {explain(error, Record)} "
            "Move it away or delete it, and `geobis reproduce` will redo its run."
        ) from error


def read_records(folder: Path) -> list[Record]:
    paths = sorted(folder.rglob("*.json"))
    if not paths:
        raise InputError(f"{folder} holds no records. `geobis reproduce NAME` writes them.")
    return [read_record(path) for path in paths]
