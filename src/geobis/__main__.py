"""The `geobis` command."""

import sys


def main() -> None:
    """Run the command line, which needs the `experiments` extra."""
    try:
        from geobis.experiments.command import run
    except ModuleNotFoundError as error:
        sys.exit(f"The geobis command needs {error.name}: pip install 'geobis[experiments]'")
    run()


if __name__ == "__main__":
    main()
