"""Carries out runs behind progress bars."""

import tempfile
from collections.abc import Iterable
from concurrent.futures import as_completed
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from geobis.experiments import replicas
from geobis.experiments.checkpoints import checkpoint_path
from geobis.experiments.errors import InputError
from geobis.experiments.grids import Run
from geobis.experiments.records import read_record, record_path, write_record
from geobis.experiments.reinforcement.evolution import evolve, warm_up_search
from geobis.experiments.results import Observer, Point, Result, format_score
from geobis.experiments.settings import Evolution, Settings, Supervised
from geobis.experiments.supervised.training import train, warm_up
from geobis.experiments.workers import pool_of

# A grid of fewer steps than this would gain less from more processes than it takes to start them.
LONG = 250


def open_console() -> Console:
    return Console(
        quiet=replicas.rank() > 0, highlight=False, markup=False, emoji=False, soft_wrap=True
    )


def open_progress(console: Console) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _measure(
    settings: Settings,
    data_dir: Path | None,
    kept_at: Path | None,
    workers: int = 1,
    observer: Observer | None = None,
) -> Result:
    if isinstance(settings, Evolution):
        return evolve(settings, workers, observer, kept_at)
    assert isinstance(settings, Supervised)
    return train(settings, data_dir, observer, kept_at)


def carry_out(
    settings: Settings,
    title: str,
    progress: Progress,
    data_dir: Path | None,
    workers: int,
    kept_at: Path | None = None,
) -> Result:
    bar = progress.add_task(escape(title), total=settings.steps)

    def observer(step: int, point: Point | None) -> None:
        description = escape(f"{title}: {point.score:.4g}") if point else None
        progress.update(bar, completed=step, description=description)

    result = _measure(settings, data_dir, kept_at, workers, observer)
    progress.remove_task(bar)
    return result


def reproduce(
    runs: list[Run],
    folder: Path,
    console: Console,
    data_dir: Path | None,
    workers: int,
    jobs: int | None = None,
) -> list[Path]:
    """Carry out each run that has no record yet. Return the paths of all the runs' records."""
    paths = [record_path(folder, run) for run in runs]
    kept = [checkpoint_path(path) for path in paths]
    jobs = _count_jobs(runs, workers, jobs)
    if replicas.rank() == 0:
        _check_writable(paths[0].parent)
    # Only rank 0 keeps records, as other machines may not share its disk.
    done = replicas.leader(
        [replicas.rank() == 0 and p.exists() and bool(read_record(p)) for p in paths]
    )
    waiting = {}
    for position, run in enumerate(runs):
        if done[position] or paths[position] in paths[:position]:
            console.print(f"{run.title}: already done")
        else:
            waiting[position] = run
    # A seed's rows run close together, so that a slow spell of the machine hits them alike.
    waiting = dict(sorted(waiting.items(), key=lambda item: item[1].settings.seed))
    _rehearse(waiting.values(), data_dir)
    with open_progress(console) as progress, pool_of(jobs) as pool:
        finished: Iterable[tuple[int, Result]] = (
            (
                position,
                carry_out(run.settings, run.title, progress, data_dir, workers, kept[position]),
            )
            for position, run in waiting.items()
        )
        if pool:
            started = {
                pool.submit(_measure, r.settings, data_dir, kept[p]): p for p, r in waiting.items()
            }
            finished = ((started[each], each.result()) for each in as_completed(started))
        description = escape(runs[0].experiment)
        for position, result in progress.track(finished, len(waiting), description=description):
            if replicas.rank() == 0:
                write_record(paths[position], runs[position], position, result, jobs)
            console.print(f"{runs[position].title}: {summarize(result)}")
    return paths


def _count_jobs(runs: list[Run], workers: int, asked: int | None) -> int:
    """It follows from the whole grid, so that a resumed run is timed as the others were."""
    shared = workers > 1 or replicas.count() > 1
    if shared and asked not in (None, 1):
        raise InputError("--jobs does not go with --workers or torchrun. Leave one of them out.")
    long = sum(run.settings.steps for run in runs) >= LONG
    return asked or (min(torch.get_num_threads(), len(runs)) if long and not shared else 1)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Give another --output."
        ) from error


def _rehearse(runs: Iterable[Run], data_dir: Path | None) -> None:
    """Start each kind of run, to find a mistake in the last row before the first one trains."""
    kinds = {run.settings.model_dump_json(exclude={"seed", "lr"}): run for run in runs}
    for settings, label in ((run.settings, run.label) for run in kinds.values()):
        try:
            if isinstance(settings, Evolution):
                warm_up_search(settings)
            else:
                assert isinstance(settings, Supervised)
                warm_up(settings, data_dir, steps=0)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error


def summarize(result: Result) -> str:
    final = result.final
    score = format_score(result.metric, result.final.score)
    parts = [f"{result.metric} {score} after {final.step} steps", f"time {final.seconds:.2f} s"]
    if result.second_moment is not None:
        parts.append(f"mean second moment {result.second_moment:.3g}")
    if result.constraint_error is not None:
        parts.append(f"constraint error {result.constraint_error:.1e}")
    return ", ".join(parts)
