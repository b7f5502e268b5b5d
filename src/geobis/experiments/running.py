"""Carries out runs behind progress bars."""

import tempfile
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from geobis.experiments import replicas
from geobis.experiments.errors import InputError
from geobis.experiments.grids import Run
from geobis.experiments.records import read_record, record_path, write_record
from geobis.experiments.reinforcement.evolution import evolve, warm_up_search
from geobis.experiments.results import Point, Result, format_score
from geobis.experiments.settings import Evolution, Settings, Supervised
from geobis.experiments.supervised.training import train, warm_up


def open_console() -> Console:
    return Console(
        quiet=replicas.rank() > 0, highlight=False, markup=False, emoji=False, soft_wrap=True
    )


def open_progress(console: Console) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def carry_out(
    settings: Settings, title: str, progress: Progress, data_dir: Path | None, workers: int
) -> Result:
    bar = progress.add_task(escape(title), total=settings.steps)

    def observer(step: int, point: Point | None) -> None:
        description = escape(f"{title}: {point.score:.4g}") if point else None
        progress.update(bar, completed=step, description=description)

    if isinstance(settings, Evolution):
        result = evolve(settings, workers, observer)
    else:
        assert isinstance(settings, Supervised)
        result = train(settings, data_dir, observer)
    progress.remove_task(bar)
    return result


def reproduce(
    runs: list[Run], folder: Path, console: Console, data_dir: Path | None, workers: int
) -> list[Path]:
    """Carry out each run that has no record yet. Return the paths of all the runs' records."""
    paths = [record_path(folder, run) for run in runs]
    if replicas.rank() == 0:
        _check_writable(paths[0].parent)
    # Only rank 0 keeps records, as other machines may not share its disk.
    done = replicas.leader(
        [replicas.rank() == 0 and p.exists() and bool(read_record(p)) for p in paths]
    )
    _rehearse([run for run, skipped in zip(runs, done, strict=True) if not skipped], data_dir)
    with open_progress(console) as progress:
        steps = progress.track(list(enumerate(runs)), description=escape(runs[0].experiment))
        for position, run in steps:
            title = ", ".join([run.label, *(f"{key}={value}" for key, value in run.varied.items())])
            path = paths[position]
            if done[position] or path in paths[:position]:
                console.print(f"{title}: already done")
                continue
            result = carry_out(run.settings, title, progress, data_dir, workers)
            if replicas.rank() == 0:
                write_record(path, run, position, result)
            console.print(f"{title}: {summarize(result)}")
    return paths


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Give another --output."
        ) from error


def _rehearse(runs: list[Run], data_dir: Path | None) -> None:
    """Start each kind of run, to find a mistake in the last row before the first one trains."""
    for settings, label in {
        r.settings.model_copy(update={"seed": 0}): r.label for r in runs
    }.items():
        try:
            if isinstance(settings, Evolution):
                warm_up_search(settings)
            else:
                assert isinstance(settings, Supervised)
                warm_up(settings, data_dir, steps=0)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error


def summarize(result: Result) -> str:
    final, score = result.final, format_score(result.metric, result.final.score)
    parts = [f"{result.metric} {score} after {final.step} steps", f"time {final.seconds:.2f} s"]
    if result.second_moment is not None:
        parts.append(f"mean second moment {result.second_moment:.3g}")
    if result.constraint_error is not None:
        parts.append(f"constraint error {result.constraint_error:.1e}")
    return ", ".join(parts)
