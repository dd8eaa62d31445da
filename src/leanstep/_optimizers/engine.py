"""What a gradient hook can learn about the ``backward()`` that runs it.

The autograd engine tells hooks neither the graph nor the enclosing call; the Python stack has both.
"""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, _engine_run_backward
from torch.utils.hooks import RemovableHandle

_CUSTOM_BACKWARD_CODE = {
    method.__code__ for name, method in vars(BackwardCFunction).items() if name.startswith("apply")
}


class BackwardCall:
    """The user's call of ``backward()``. Reentrant checkpointing nests further calls inside it.

    Make it in a hook. `on_end` runs when the user's call has computed every gradient.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._task: int | None = None
        hooks: list[RemovableHandle] = []

        def end() -> None:
            on_end()

        def join(_gradients: object = None) -> None:
            for hook in hooks:
                hook.remove()
            self._task = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(end)

        # Only the engine holds `end`, and it drops its callbacks when a backward pass fails.
        self._end = weakref.ref(end)
        if enclosing := _first_arguments([sys._getframe()], _CUSTOM_BACKWARD_CODE):
            # A callback queued now would end with the nested call, so the next outer node does it.
            hooks += [node.register_prehook(join) for node in _following(enclosing[-1])]
        else:
            join()

    @property
    def abandoned(self) -> bool:
        """Whether an exception ended the call."""
        return self._end() is None

    @property
    def in_nested_call(self) -> bool:
        return torch._C._current_graph_task_id() != self._task


def _first_arguments(stacks: Iterable[FrameType], functions: Collection[CodeType]) -> list[Any]:
    """The first argument of each running call of `functions`, from the innermost call outwards."""
    frames = (frame for top in stacks for frame, _ in traceback.walk_stack(top))
    return [f.f_locals[f.f_code.co_varnames[0]] for f in frames if f.f_code in functions]


def _following(node: Node) -> set[Node]:
    return {following for following, _ in node.next_functions if following is not None}


def running_roots() -> set[Node]:
    """Where the running backward passes began. An accelerator's hooks run on another thread."""
    calls = _first_arguments(sys._current_frames().values(), [_engine_run_backward.__code__])
    roots = (x.grad_fn if isinstance(x, Tensor) else x.node for losses in calls for x in losses)
    return {root for root in roots if root is not None}


def has_reentrant_checkpoint(roots: set[Node]) -> bool:
    """Goes by name, since libraries have checkpoint functions of their own."""
    seen, waiting = set(roots), list(roots)
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction) and "checkpoint" in type(node).__name__.lower():
            return True
        new = _following(node) - seen
        seen |= new
        waiting += new
    return False


def is_under_grad_scaler(roots: set[Node]) -> bool:
    """A GradScaler leaves only a product on the loss, so one that is in use is searched for."""

    def scaler_in_use() -> bool:
        scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
        return any(scaler.is_enabled() and scaler._scale is not None for scaler in scalers)

    if not (any(root.name() == "MulBackward0" for root in roots) and scaler_in_use()):
        return False
    gc.collect()
    return scaler_in_use()
