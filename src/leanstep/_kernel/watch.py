"""Notices, cheaply enough for every step, that the tensors behind a plan have changed.

A step over a thousand small tensors spends as long here as in its kernel, so each check is a loop
that runs in C.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import ge, is_
from typing import Any

from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards

from leanstep._backends.table import bytes_needed


def identical(found: Iterable[object], known: Sequence[object]) -> bool:
    """Whether these are the very same objects. `==` would compare the values of tensors."""
    end = (identical,)
    return all(map(is_, chain(found, end), chain(known, end)))


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class KindWatch:
    """Class, dtype, device, layout, shape and strides of some dense tensors; not the tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return bool(self._guards.check(*tensors))


class WeightWatch:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._kinds, self._addresses = KindWatch(weights), addresses(weights)

    def matches(self, weights: Sequence[Tensor]) -> bool:
        return self._kinds.matches(weights) and addresses(weights) == self._addresses


class GradientWatch:
    """Gradients may move, but must stay of their kind and have their memory."""

    def __init__(self, grads: Sequence[Tensor]) -> None:
        self._kinds = KindWatch(grads)
        self._bytes = list(map(bytes_needed, grads))
        self._offsets = list(map(Tensor.storage_offset, grads))
        self.addresses = addresses(grads)

    def matches(self, grads: Sequence[Tensor]) -> bool:
        if not self._kinds.matches(grads):
            return False
        now = addresses(grads)
        if now != self.addresses:
            offsets = list(map(Tensor.storage_offset, grads))
            if offsets != self._offsets:
                self._offsets, self._bytes = offsets, list(map(bytes_needed, grads))
            sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads))
            if not all(map(ge, sizes, self._bytes)):
                return False
            self.addresses = now
        return True


class StateWatch:
    """Which tensors some parameters' state holds, and where their memory is."""

    def __init__(
        self, state: Mapping[Tensor, Any], params: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> None:
        self._keys = list(params)
        self._entries = [state[param] for param in params]
        self._values = list(self._current_values())
        self._covers_most = 2 * len(params) > len(state)
        self._all = list(chain(state, state.values())) if self._covers_most else self._entries
        self._tensors, self._addresses = tensors, addresses(tensors)

    def matches(self, state: Mapping[Tensor, Any]) -> bool:
        # Hashing a tensor is a Python call, so walking the whole dict beats looking most of it up.
        found = chain(state, state.values()) if self._covers_most else map(state.get, self._keys)
        return (
            identical(found, self._all)
            and identical(self._current_values(), self._values)
            and addresses(self._tensors) == self._addresses
        )

    def _current_values(self) -> chain[Any]:
        return chain.from_iterable(map(dict.values, self._entries))
