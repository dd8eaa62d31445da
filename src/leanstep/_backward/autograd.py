"""What a gradient hook can learn about the ``backward()`` that runs it."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from leanstep._distributed.sharding import is_dtensor
from leanstep._torch.private import (
    autograd_engine,
    ddp_averages,
    grad_scaler_in_use,
    reachable,
    running_custom_backwards,
)


class BackwardCall:
    """The user's call of ``backward()``. Reentrant checkpointing nests further calls inside it.

    Make it in a hook. `on_end` runs when the user's call has computed every gradient, and
    `always` after that or after a failure.
    """

    def __init__(self, on_end: Callable[[], None], always: Callable[[], None]) -> None:
        self._task: int | None = None
        self._current_task = autograd_engine().current_task
        hooks: list[RemovableHandle] = []

        def end() -> None:
            on_end()

        weakref.finalize(end, always)

        def join(_gradients: object = None) -> None:
            for hook in hooks:
                hook.remove()
            self._task = autograd_engine().current_task()
            autograd_engine().queue_callback(end)

        # Only the engine holds `end`, and it drops its callbacks when a backward pass fails.
        self._end = weakref.ref(end)
        if enclosing := running_custom_backwards():
            # A callback queued now would end with the nested call, so the next outer node does it.
            hooks += [node.register_prehook(join) for node in _following(enclosing[-1])]
        else:
            join()

    @property
    def abandoned(self) -> bool:
        """Whether an exception ended the call."""
        return self._end() is None

    def is_outermost(self) -> bool:
        """Whether the running pass is this call itself, and none inside or after it."""
        return self._current_task() == self._task


def _following(node: Node) -> set[Node]:
    return {following for following, _ in node.next_functions if following is not None}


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
    return any(root.name() == "MulBackward0" for root in roots) and grad_scaler_in_use()


def is_under_ddp(params: Sequence[Tensor]) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    ids = {id(param) for param in params if not is_dtensor(param)}
    return bool(ids) and any(ddp_averages(x, ids) for x in reachable(DistributedDataParallel))
