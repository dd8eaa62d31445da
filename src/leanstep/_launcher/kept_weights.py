"""Tells whether a script still has a copy of its weights as they were before it moved them.

The inner loop of MAML, Reptile or federated training descends by hand, and looks just like a script
that bypasses the optimizer. But it must keep the weights that it began with, to return to them.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FrameType, ModuleType

from torch import Tensor, nn

from leanstep._frameworks import stack

_LIBRARIES = ("torch.", "leanstep.")
_OWN_REFERENCES = 3
"""To a frame's variables: from the frame, from our variable, and from `getrefcount`."""
_DEPTH = 5
_MOST_ITEMS = 10_000
_MOST_OBJECTS = 500_000
"""The limits of the search, since a script may also hold a large data set."""


def tensors_of_script() -> Iterator[Tensor]:
    """The tensors that the running functions hold: in variables, containers and attributes."""
    level: list[object] = []
    # On a GPU, autograd calls its hooks on a thread of its own.
    for frame in stack.frames(in_all_threads=True):
        if not stack.belongs_to(frame, _LIBRARIES):
            level += [*_local_values(frame), *frame.f_globals.values()]
    seen: set[int] = set()
    for _ in range(_DEPTH):
        inner: list[object] = []
        for value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), Tensor):
                yield value  # type: ignore[misc]
            if len(inner) < _MOST_OBJECTS:
                inner += islice(_contents(value), _MOST_ITEMS)
        level = inner


def _local_values(frame: FrameType) -> list[object]:
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 a function keeps this dict, and with it every tensor that it holds now. It
    # can be emptied, unless the script has it from `locals()`.
    is_snapshot = frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict)
    if is_snapshot and sys.getrefcount(variables) <= _OWN_REFERENCES:
        variables.clear()
    return values


def _contents(value: object) -> Iterator[object]:
    """What an object holds. `isinstance` is avoided, since it would wake a lazy proxy."""
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        return
    if issubclass(kind, dict):
        yield from dict.values(value)  # type: ignore[arg-type]
    elif kind in (list, tuple):
        yield from value  # type: ignore[misc]
    elif issubclass(kind, nn.Module):
        yield from nn.Module.parameters(value)  # type: ignore[arg-type]
    yield from _attributes(value).values()


def _attributes(value: object) -> Mapping[str, object]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
