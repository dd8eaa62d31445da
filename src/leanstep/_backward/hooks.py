"""Tells a part of the optimizer when the gradient of one of its parameters has arrived."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from torch import Tensor

from leanstep._torch.private import never_traced, plain_tensors


class Receiver(Protocol):
    def on_gradient(self, param: Tensor) -> None: ...


class GradientHooks:
    """The garbage collector cannot see through a hook, so a strong one would leak the model.

    Once the owner is gone, each hook calls `on_orphan` and leaves.
    """

    def __init__(
        self,
        owner: Receiver,
        on_orphan: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        self._callbacks = weakref.ref(owner), on_orphan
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
        owner: weakref.ref[Receiver],
        on_orphan: Callable[[Tensor], None],
    ) -> None:
        self._owner, self._on_orphan = owner, on_orphan
        self.remove = param.register_post_accumulate_grad_hook(self).remove

    @never_traced
    def __call__(self, param: Tensor) -> None:
        if (owner := self._owner()) is not None:
            owner.on_gradient(param)
        else:
            self.remove()
            self._on_orphan(param)
