"""Tells a part of the optimizer when the gradient of one of its parameters has arrived."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from leanstep._compat import plain_tensors
from leanstep._runtime.modes import untraced


class GradientHooks:
    """The garbage collector cannot see through a hook, so a strong one would leak the model.

    `on_gradient` is a method. Once its owner is gone, each hook calls `on_orphan` and leaves.
    """

    def __init__(
        self,
        on_gradient: Callable[[Tensor], None],
        on_orphan: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        self._callbacks = weakref.WeakMethod(on_gradient), on_orphan
        self._hooks: dict[Tensor, _Hook] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._hooks

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._hooks)

    def watch(self, params: Iterable[Tensor]) -> None:
        """Hook the parameters, frozen ones too: they may be thawed at any time."""
        with plain_tensors():  # a lazy parameter refuses most methods
            for param in (param for param in params if param not in self._hooks):
                trainable = param.requires_grad
                can_train = (param.is_floating_point() or param.is_complex()) and param.is_leaf
                if can_train and not param.is_inference():
                    param.requires_grad_(True)
                    self._hooks[param] = _Hook(param, *self._callbacks)
                    param.requires_grad_(trainable)

    def watch_only(self, params: Iterable[Tensor]) -> None:
        """A wrapper may have swapped the parameters, and the old ones must not live on."""
        self.watch(wanted := dict.fromkeys(params))
        for param in self._hooks.keys() - wanted.keys():
            self._hooks.pop(param).remove()


class _Hook:
    def __init__(
        self,
        param: Tensor,
        on_gradient: Callable[[], Callable[[Tensor], None] | None],
        on_orphan: Callable[[Tensor], None],
    ) -> None:
        self._on_gradient, self._on_orphan = on_gradient, on_orphan
        self.remove = param.register_post_accumulate_grad_hook(self).remove

    @untraced
    def __call__(self, param: Tensor) -> None:
        if (on_gradient := self._on_gradient()) is not None:
            on_gradient(param)
        else:
            self.remove()
            self._on_orphan(param)
