"""The command line."""

import sys
import tomllib
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer import Argument, Option

from geobis.experiments import replicas, running
from geobis.experiments.errors import InputError
from geobis.experiments.grids import bundled, load_runs, merged
from geobis.experiments.reporting.operations import SLIDES_SIZES, operations_table
from geobis.experiments.settings import TASKS, DataName, OptimizerName, parse_settings

app = typer.Typer(
    help="Train under orthogonality constraints, and reproduce the papers' experiments.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

DataDir = Annotated[
    Path | None, Option(help="Read the data from this folder, in place of a download.")
]
Workers = Annotated[int, Option(min=1, help="Processes that play episodes, for the task rl.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeatable.")
]


@app.command()
def train(
    task: Annotated[str, Argument(help=", ".join(TASKS))],
    data: Annotated[str | None, Option(help=", ".join(get_args(DataName)))] = None,
    data_dir: DataDir = None,
    optimizer: Annotated[str | None, Option(help=", ".join(get_args(OptimizerName)))] = None,
    design: Annotated[str | None, Option(help="How blocks are drawn.")] = None,
    budget: Annotated[str | None, Option(help="Blocks a step (16), or a share (0.05).")] = None,
    lr: Annotated[float | None, Option(help="The learning rate.")] = None,
    steps: Annotated[int | None, Option(help="The most steps to take.")] = None,
    target: Annotated[float | None, Option(help="Stop at this validation score.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights, batches and draws.")] = None,
    workers: Workers = 1,
    assignments: Assignments = None,
) -> None:
    """Train one model, and print its score, time and constraint error."""
    flags = {
        "data": data,
        "optimizer": optimizer,
        "design": design,
        "budget": None if budget is None else _parse_value(budget),
        "lr": lr,
        "steps": steps,
        "target": target,
        "seed": seed,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    settings = parse_settings(_parse_assignments(assignments) | given | {"task": task})
    console = running.open_console()
    title = f"{task} on {settings.data}" if hasattr(settings, "data") else task
    with running.open_progress(console) as progress:
        result = running.carry_out(settings, title, progress, data_dir, workers)
    console.print(f"{title}: {running.summarize(result)}")


@app.command()
def reproduce(
    name: Annotated[str, Argument(help=f"A TOML file, or one of {', '.join(bundled())}.")],
    quick: Annotated[bool, Option("--quick", help="Run the quick scale, not the full.")] = False,
    output: Annotated[Path, Option(help="The folder for records.")] = Path("runs"),
    data_dir: DataDir = None,
    workers: Workers = 1,
    jobs: Annotated[
        int | None, Option(min=1, help="Runs at a time. A long grid takes one for each core.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Run a table's grid, with a record for each run. Run it again to resume."""
    runs = load_runs(name, "quick" if quick else "full", _parse_assignments(assignments))
    console = running.open_console()
    paths = running.reproduce(runs, output, console, data_dir, workers, jobs)
    console.print(f"For tables and plots: geobis report {paths[0].parent}")


@app.command()
def report(
    folder: Annotated[Path, Argument(help="A folder with records, at any depth.")] = Path("runs"),
    clock: Annotated[Literal["wall", "cpu"], Option(help="Which seconds to report.")] = "wall",
) -> None:
    """Print the records' tables, and save them with their plots in the same folder."""
    from geobis.experiments.reporting.report import write_report  # Matplotlib is slow to import.

    console = running.open_console()
    console.print(write_report(folder, clock))
    console.print(f"Saved report.md and the plots in {folder}")


@app.command()
def operations(
    size: Annotated[
        list[int] | None,
        Option(min=4, max=2**16, help="A matrix size, in place of the slides'. Repeatable."),
    ] = None,
) -> None:
    """Print the slides' table of operations in a step, beside measured times."""
    running.open_console().print(operations_table(size or SLIDES_SIZES))


def _parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    layers = []
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as hidden=256; got {assignment!r}.")
        table, dot, inner = (part.strip() for part in key.partition("."))
        parsed = _parse_value(value.strip())
        layers.append({table: {inner: parsed} if dot else parsed})
    return merged(*layers)


def _parse_value(text: str) -> Any:
    """A TOML value. A bare word is a string, since the shell eats quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return text


def run() -> None:
    # A label may have letters that a redirected output's encoding lacks.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with replicas.joined():
        try:
            app(prog_name="geobis")
        except (InputError, OSError) as error:
            sys.exit(f"Error: {error}")
        except BrokenExecutor:
            sys.exit("Error: A process was killed, perhaps for memory. Lower --jobs or --workers.")
        except (MemoryError, RuntimeError) as error:
            # PyTorch has no class of its own for this on the CPU.
            if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
                raise
            sys.exit("Error: This run needs more memory than there is. Lower its sizes.")
