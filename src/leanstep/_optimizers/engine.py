"""What a gradient hook can learn from the autograd engine about the ``backward()`` that runs it."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Callable

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

_CUSTOM_BACKWARD_CODE = {
    method.__code__ for name, method in vars(BackwardCFunction).items() if name.startswith("apply")
}


class BackwardCall:
    """The user's call of ``backward()``. Reentrant checkpointing nests further calls inside it.

    Make it in a hook. `on_start` runs in the user's call as soon as possible, `on_end` at its end.
    """

    def __init__(self, on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
        self._task: int | None = None
        hooks: list[RemovableHandle] = []

        def end() -> None:
            on_end()

        def join(_gradients: object = None) -> None:
            for hook in hooks:
                hook.remove()
            if self._task is None:
                self._task = torch._C._current_graph_task_id()
                torch.autograd.Variable._execution_engine.queue_callback(end)
                on_start()

        # Only the engine holds `end`, and it drops its callbacks when a backward pass fails.
        self._end = weakref.ref(end)
        if (enclosing := _enclosing_node()) is None:
            join()
        else:
            following = [node for node, _ in enclosing.next_functions if node is not None]
            hooks += [node.register_prehook(join) for node in following]

    @property
    def abandoned(self) -> bool:
        """Whether an exception ended the call."""
        return self._end() is None

    @property
    def in_nested_call(self) -> bool:
        return torch._C._current_graph_task_id() != self._task


def _enclosing_node() -> Node | None:
    """The outermost custom function whose ``backward`` is running on this thread."""
    node, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code in _CUSTOM_BACKWARD_CODE:
            node = frame.f_locals["self"]
        frame = frame.f_back
    return node


def current_graph() -> list[Node]:
    """All nodes of the running backward pass, the loss's first."""
    with torch.autograd.set_multithreading_enabled(False):
        return list(torch._C._current_graph_task_execution_order())  # type: ignore[attr-defined]


def has_reentrant_checkpoint(graph: list[Node]) -> bool:
    """Goes by name, since libraries have checkpoint functions of their own."""
    custom = (node for node in graph if isinstance(node, BackwardCFunction))
    return any("checkpoint" in type(node).__name__.lower() for node in custom)


def is_under_grad_scaler(graph: list[Node]) -> bool:
    """A GradScaler leaves no mark on a loss but a product, so one that is in use is searched for."""

    def scaler_in_use() -> bool:
        scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
        return any(scaler.is_enabled() and scaler._scale is not None for scaler in scalers)

    if graph[0].name() != "MulBackward0" or not scaler_in_use():
        return False
    gc.collect()
    return scaler_in_use()
