"""What a gradient hook can learn about the ``backward()`` that runs it."""

import weakref
from collections.abc import Callable

from torch.utils.hooks import RemovableHandle

from leanstep._frameworks import reentrant
from leanstep._torch.private import autograd_engine


class BackwardCall:
    """The user's call of ``backward()``. Reentrant checkpointing nests further calls inside it.

    Create the object inside a gradient hook. `on_end` runs when the user's call has computed every
    gradient. `always` runs after that, and also after a failure.
    """

    def __init__(self, on_end: Callable[[], None], always: Callable[[], None]) -> None:
        self._task: int | None = None
        self._current_task = autograd_engine().current_task
        hooks: list[RemovableHandle] = []

        # Only the engine will hold `end`, and it drops its callbacks when a backward pass ends or
        # fails. So `end` lives exactly as long as the call.
        def end() -> None:
            on_end()

        weakref.finalize(end, always)

        def queue_end(_gradients: object = None) -> None:
            for hook in hooks:
                hook.remove()
            self._task = autograd_engine().current_task()
            autograd_engine().queue_callback(end)

        self._end = weakref.ref(end)
        enclosing = reentrant.enclosing_node()
        if enclosing is None:
            queue_end()
        else:
            # A callback that is queued now would run at the end of the nested call. So it is queued
            # when the outer call reaches its next node.
            hooks += [node.register_prehook(queue_end) for node in reentrant.next_nodes(enclosing)]

    @property
    def abandoned(self) -> bool:
        """Whether an exception ended the call."""
        return self._end() is None

    def is_outermost(self) -> bool:
        """Whether the running pass is this call itself, and not a nested or a later one."""
        return self._current_task() == self._task
