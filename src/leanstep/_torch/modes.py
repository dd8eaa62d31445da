"""The modes of torch and Python in which state is read and written."""

# The functions of `signal` take ten times as long as those of `_signal`, because they make enums.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch

from leanstep._torch.private import plain_tensors

_F = TypeVar("_F", bound=Callable[..., Any])

# Ctrl-C, and the signals by which job schedulers ask for a last checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def outside_autograd() -> Iterator[None]:
    """A context in which tensors are plain and autograd records nothing.

    It also leaves inference mode, since state made in that mode could not be updated outside it.
    """
    with torch.inference_mode(False), torch.no_grad(), plain_tensors():
        yield


class Uninterrupted:
    """Delays Python's signal handlers until the block ends, so that none sees half of a change."""

    def __enter__(self) -> None:
        self._arrived: list[tuple[int, object]] = []
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # handlers run only there
            for number in _SIGNALS:
                if callable(_signal.getsignal(number)):
                    self._handlers[number] = _signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self._arrived.append((number, frame))

    def __exit__(self, *exception: object) -> None:
        for number, handler in reversed(self._handlers.items()):
            _signal.signal(number, handler)
        if self._arrived:
            with ExitStack() as handlers:  # each runs, even if an earlier one raises
                for number, frame in reversed(self._arrived):
                    handlers.callback(self._handlers[number], number, frame)


def untraced(function: _F) -> _F:
    """Hide a function from `torch.compile`.

    A step is compiled already, and `torch.compile` would compile it again for each learning rate.
    """
    return cast(_F, torch.compiler.disable(function))
