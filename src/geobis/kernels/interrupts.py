"""Holding Ctrl-C and warnings back until the weights and the global settings are whole again."""

import _signal  # type: ignore[import-not-found]
import threading
import warnings
from types import FrameType
from typing import Any


class _Postponed(threading.local):
    #: Inside a block: the warnings that wait for the outermost one to end.
    messages: list[str] | None = None


_postponed = _Postponed()


def warn_when_whole(message: str) -> None:
    """The user may have made warnings errors, and none may end a step halfway."""
    if _postponed.messages is None:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        _postponed.messages.append(message)


class uninterrupted:
    """Deliver a Ctrl-C when the block ends. A second one does not wait.

    It uses `_signal`, since `signal` tries to find each handler in an enumeration, and fails
    slowly. That adds 7% to the step of a 64×64 weight.
    """

    def __enter__(self) -> None:
        self._outermost = _postponed.messages is None
        if self._outermost:
            _postponed.messages = []
        self._held: list[FrameType | None] = []
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            _signal.signal(_signal.SIGINT, self._hold)
        else:
            self._handler = None

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._held:
            self._handler(number, frame)
        self._held.append(frame)

    def __exit__(self, *_: object) -> None:
        messages = None
        if self._outermost:
            messages = _postponed.messages
            _postponed.messages = None
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held:
                self._handler(_signal.SIGINT, self._held[0])
        for message in messages or ():
            warn_when_whole(message)
