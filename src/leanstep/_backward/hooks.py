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
    """Hooks on parameters, which call `owner.on_gradient` once a gradient has been accumulated.

    They hold the owner weakly. The garbage collector cannot see through a hook, so a strong
    reference would leak the model. Once the owner is gone, each hook removes itself and calls
    `on_orphan`.
    """

    def __init__(
        self,
        owner: Receiver,
        on_orphan: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        self._owner = weakref.ref(owner)
        self._on_orphan = on_orphan
        self._hooks: dict[Tensor, _Hook] = {}
        self._ids: set[int] = set()
        """The ids of the hooked parameters, which are quicker to look up than tensors."""

    def __contains__(self, param: Tensor) -> bool:
        return param in self._hooks

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._hooks)

    def has_all(self, params: Iterable[object]) -> bool:
        return self._ids.issuperset(map(id, params))

    def watch(self, params: Iterable[Tensor]) -> None:
        """Hook the parameters, even frozen ones, since they may be unfrozen at any time."""
        with plain_tensors():  # a lazy parameter refuses most methods
            for param in params:
                if param in self._hooks:
                    continue
                was_trainable = param.requires_grad
                can_train = (param.is_floating_point() or param.is_complex()) and param.is_leaf
                if can_train and not param.is_inference():
                    param.requires_grad_(True)  # torch refuses to hook a frozen parameter
                    self._hooks[param] = _Hook(param, self._owner, self._on_orphan)
                    self._ids.add(id(param))
                    param.requires_grad_(was_trainable)

    def watch_only(self, params: Iterable[Tensor]) -> None:
        """Hook these parameters, and unhook all others.

        A wrapper may have swapped the parameters, and the old ones must not be kept alive.
        """
        wanted = dict.fromkeys(params)
        self.watch(wanted)
        self.unwatch(self._hooks.keys() - wanted.keys())

    def unwatch(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self._hooks.pop(param).remove()
            self._ids.remove(id(param))


class _Hook:
    def __init__(
        self,
        param: Tensor,
        owner: weakref.ref[Receiver],
        on_orphan: Callable[[Tensor], None],
    ) -> None:
        self._owner = owner
        self._on_orphan = on_orphan
        self.remove = param.register_post_accumulate_grad_hook(self).remove

    @never_traced
    def __call__(self, param: Tensor) -> None:
        owner = self._owner()
        if owner is not None:
            owner.on_gradient(param)
        else:
            self.remove()
            self._on_orphan(param)
