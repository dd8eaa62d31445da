"""Notices a parameter that enters a group, in a loop that never calls the optimizer.

Such a parameter has no gradient hook. If it has replaced every hooked one, nothing else would run
any of the optimizer's code again.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex

from leanstep._step.settings import Group


class Listener(Protocol):
    def on_new_parameters(self, params: Iterable[object] | None) -> None:
        """`params` have entered a group. None means that a group may have another list."""


class ParameterList(list[Any]):
    """A group's ``params``, which tells its listener of new items, and of being dropped.

    Copies and pickles of it are plain lists.
    """

    listener: weakref.ref[Listener] | None = None

    def _report(self, params: Iterable[object] | None) -> None:
        listener = None if self.listener is None else self.listener()
        if listener is not None:
            listener.on_new_parameters(params)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self._report(self if isinstance(index, slice) else [value])

    def append(self, value: Any) -> None:
        super().append(value)
        self._report([value])

    def insert(self, index: SupportsIndex, value: Any) -> None:
        super().insert(index, value)
        self._report([value])

    def extend(self, values: Iterable[Any]) -> None:
        super().extend(values)
        self._report(self)

    def __iadd__(self, values: Iterable[Any]) -> ParameterList:  # type: ignore[misc]
        self.extend(values)
        return self

    def __del__(self) -> None:
        # After `group["params"] = [...]`, the group has its new list by now.
        self._report(None)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def listen_to_groups(groups: Iterable[Group], listener: Listener) -> None:
    """Give each group a `ParameterList`, unless other code holds its list and may edit that."""
    reference = weakref.ref(listener)
    for group in groups:
        # Nobody does if the only references are the group's and the argument of `getrefcount`.
        if type(group["params"]) is list and sys.getrefcount(group["params"]) == 2:
            group["params"] = ParameterList(group["params"])
        if isinstance(group["params"], ParameterList):
            group["params"].listener = reference
