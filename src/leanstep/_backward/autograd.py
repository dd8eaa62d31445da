"""What a gradient hook can learn about the ``backward()`` that runs it."""

import weakref
from collections.abc import Callable

from torch.utils.hooks import RemovableHandle

from leanstep._frameworks import reentrant
from leanstep._torch.private import (
    autograd_engine,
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
        if (enclosing := reentrant.enclosing_node()) is not None:
            # A callback queued now would end with the nested call, so the next outer node does it.
            hooks += [node.register_prehook(join) for node in reentrant.next_nodes(enclosing)]
        else:
            join()

    @property
    def abandoned(self) -> bool:
        """Whether an exception ended the call."""
        return self._end() is None

    def is_outermost(self) -> bool:
        """Whether the running pass is this call itself, and none inside or after it."""
        return self._current_task() == self._task
