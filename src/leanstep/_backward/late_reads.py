"""Deals with weights that the backward pass still reads after their gradients have arrived.

Autograd does not wait for an operation that read a weight through ``.data`` or ``detach()``, and
the backward of that operation needs the weight as it was. If the operation has saved a tensor on
the weight's memory, that shows, and the weight keeps its values until the pass ends. A hook or a
checkpointed segment leaves no such trace, so its read can only be refused when it comes. The same
holds for FSDP, which gathers a module's weights again for each of the module's calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from leanstep._torch.private import (
    intercept_fsdp_use,
    keeping_versions,
    local_tensors,
    never_traced,
    running_node,
    tree_leaves,
)

_GIVE_NUMBERS = {"item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__complex__"}
"""The methods that read a tensor's values, and return no tensor."""

_REFUSALS: dict[int, Callable[[Tensor], NoReturn]] = {}
"""What to call when a guarded weight is read, by the weight's id."""


class PostponedWrites:
    """Updates weights in their turn, but shows the new values only when the pass has ended.

    Ranks must update their shards in the same order, and what shares a weight's memory may differ
    between them. So an optimizer with shards cannot put off the update itself.
    """

    def __init__(self) -> None:
        self._new_values: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def of(self, params: list[Tensor]) -> Iterator[None]:
        """What the block writes to these parameters is undone, until `finish` does it again."""
        shards = local_tensors(params)
        old_values = [shard.clone() for shard in shards]
        with keeping_versions([*params, *shards]):
            yield
            for param, shard, old in zip(params, shards, old_values, strict=True):
                self._new_values.append((param, shard.clone()))
                shard.data.copy_(old)

    def finish(self) -> None:
        for param, new in self._new_values:
            local_tensors([param])[0].data.copy_(new)
            torch.autograd.graph.increment_version(param)
        self._new_values.clear()


class ReadGuard:
    """Calls `refuse` if the backward pass reads a weight that it has updated.

    Until `lift`, each guarded weight is of a subclass of its own class. Other tensors, and so the
    rest of the pass, are not slowed.
    """

    def __init__(self) -> None:
        self._guarded: list[tuple[Tensor, type[Tensor]]] = []
        self._fsdp_groups: list[Any] = []

    def add(
        self,
        weights: list[Tensor],
        refuse: Callable[[Tensor], NoReturn],
        fsdp_groups: Mapping[int, Any],
    ) -> None:
        """`fsdp_groups` has the group of each weight that FSDP gathers, by the weight's id."""
        for weight in weights:
            if (group := fsdp_groups.get(id(weight))) is not None:
                self._fsdp_groups.append(group)
                intercept_fsdp_use(group, partial(refuse, weight))
            kind = type(weight)
            self._guarded.append((weight, kind))
            _REFUSALS[id(weight)] = refuse
            weight.__class__ = _guarded_class(kind)

    def lift(self) -> None:
        while self._fsdp_groups:
            intercept_fsdp_use(self._fsdp_groups.pop(), None)
        while self._guarded:
            weight, kind = self._guarded.pop()
            if type(weight) is _guarded_class(kind):  # unless other code has changed it since
                weight.__class__ = kind
            _REFUSALS.pop(id(weight), None)


@cache
def _guarded_class(kind: type[Tensor]) -> type[Tensor]:
    @never_traced
    def on_use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        types = tuple(kind if each is cls else each for each in types)
        result = kind.__torch_function__(function, types, args, kwargs or {})
        node = running_node()
        if node is not None and _has_read_values(function, result):
            for arg in tree_leaves((args, kwargs)):
                # A hook on the weight itself expects to come after the update.
                if id(arg) in _REFUSALS and getattr(node, "variable", None) is not arg:
                    _REFUSALS[id(arg)](arg)
        return result

    members = {"__slots__": (), "__torch_function__": classmethod(on_use)}
    return type(kind.__name__, (kind,), members)


def _has_read_values(function: Any, result: object) -> bool:
    """Whether a function has used a tensor's values, and not just its shape or its gradient."""
    name = getattr(function, "__name__", "")
    if name in _GIVE_NUMBERS:
        return True
    if function == Tensor.grad.__get__ or name.endswith("_like") or name.startswith("new_"):  # type: ignore[union-attr]
        return False
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
