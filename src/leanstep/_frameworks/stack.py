"""Finds frameworks on the call stack, for those that leave no other mark.

Only frames of the named framework are ever read, so no variable of the user's is touched. A caller
that is not recognized counts as absent.
"""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

Modules = str | tuple[str, ...]
"""One or more beginnings of modules' names."""


def frames(in_all_threads: bool = False) -> Iterator[FrameType]:
    """The running functions, from the innermost outwards.

    Autograd runs an accelerator's hooks on a thread of its own, so a hook that wants to know who
    called ``backward()`` must look `in_all_threads`.
    """
    # No variable may hold these. This frame would then refer to itself, and keep its callers and
    # their tensors alive until the garbage collector runs.
    return _outwards(sys._current_frames().values() if in_all_threads else [sys._getframe()])


def _outwards(tops: Iterable[FrameType]) -> Iterator[FrameType]:
    for top in tops:
        for frame, _ in traceback.walk_stack(top):
            yield frame


def belongs_to(frame: FrameType, modules: Modules, function: str | None = None) -> bool:
    """Whether the frame runs code of one of `modules`, and `function` if that is given."""
    if function is not None and frame.f_code.co_name != function:
        return False
    return bool(frame.f_globals.get("__name__", "").startswith(modules))


def is_running(modules: Modules, function: str | None = None) -> bool:
    """Whether this thread is inside code of one of `modules`."""
    return any(belongs_to(frame, modules, function) for frame in frames())


def variable(frame: FrameType, name: str | None = None) -> Any:
    """A local variable of a framework's frame. By default it is the first argument."""
    code = frame.f_code
    variables = frame.f_locals
    value = variables.get(name or next(iter(code.co_varnames), ""))
    # Before Python 3.13 the frame keeps the dict that it has just made, and with it every tensor
    # that the function holds now.
    if code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
        for local in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(local, None)
    return value


def arguments_of(
    modules: Modules,
    function: str | None = None,
    name: str | None = None,
    *,
    in_all_threads: bool = False,
) -> list[Any]:
    """The `variable` of each running function of `modules`, from the innermost outwards."""
    running = frames(in_all_threads)
    return [variable(frame, name) for frame in running if belongs_to(frame, modules, function)]
