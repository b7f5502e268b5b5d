"""Mistakes that the user can put right."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A bad setting or file. The command prints its message, without a traceback."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"This run needs {error.name}: pip install 'geobis[{extra}]'") from error
