"""The optimizers that step in backward, each of which is told of every ``backward()``.

A loop may never call its optimizer. If it replaces all parameters, no hook of ours runs either.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from leanstep._torch.private import plain_tensors, surround_backward


class Member(Protocol):
    def before_backward(self, is_alone: bool) -> None:
        """`is_alone` says that no other thread is in a ``backward()``, or can begin one now."""

    def after_backward(self) -> None: ...

    def explain(self, error: RuntimeError) -> None:
        """Raise a clearer error than that of a failed ``backward()``, if there is one."""


_M = TypeVar("_M", bound=Member)


class Active(Generic[_M]):
    """Holds its members weakly. It begins to follow ``backward()`` when it gets the first."""

    def __init__(self) -> None:
        self._members: weakref.WeakSet[_M] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._is_following = False
        self._running = 0
        """How many threads are in a ``backward()``."""

    def add(self, member: _M) -> None:
        with self._lock:
            if not self._is_following:
                surround_backward(self._around_backward)
                self._is_following = True
            self._members.add(member)

    def discard(self, member: _M) -> None:
        with self._lock:
            self._members.discard(member)

    def members(self) -> list[_M]:
        with self._lock:
            return list(self._members)

    @contextmanager
    def _around_backward(self) -> Iterator[None]:
        try:
            with self._lock, plain_tensors():
                self._running += 1
                for member in self.members():
                    member.before_backward(is_alone=self._running == 1)
            yield
        except RuntimeError as error:
            for member in self.members():
                member.explain(error)
            raise
        finally:
            with self._lock, plain_tensors():
                self._running -= 1
                if not self._running:
                    for member in self.members():
                        member.after_backward()
