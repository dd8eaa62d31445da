"""Notices, cheaply enough for every step, that the tensors behind a plan have changed."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from leanstep._backends.base import UnavailableError
from leanstep._kernel.views import why_unreadable


def identical(found: Iterable[object], known: Sequence[object]) -> bool:
    """Whether these are the very same objects. `==` would compare the values of tensors."""
    end = (identical,)
    return all(map(is_, chain(found, end), chain(known, end)))


class TensorWatch:
    """The dtype, device, shape and strides of some dense tensors. It does not hold the tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kinds = list(map(_kind, tensors))
        self._first_addresses = list(map(Tensor.data_ptr, tensors))

    def locate(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """Where these are, if they are of the same kinds and have their memory."""
        if any(map(why_unreadable, tensors)) or list(map(_kind, tensors)) != self._kinds:
            return None
        return list(map(Tensor.data_ptr, tensors))

    def matches_in_place(self, tensors: Sequence[Tensor]) -> bool:
        addresses = self.locate(tensors)
        return addresses is self._first_addresses or addresses == self._first_addresses


def _kind(tensor: Tensor) -> tuple[object, ...]:
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), lazy


class _CompiledWatch(TensorWatch):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        from leanstep._backends.cpu.census import Census

        self._census = Census(list(tensors))
        self._first_addresses = self._census.first_addresses

    def locate(self, tensors: Sequence[Tensor]) -> list[int] | None:
        return self._census.locate(tensors if type(tensors) is list else list(tensors))


@cache
def _watch_class() -> type[TensorWatch]:
    try:
        _CompiledWatch([])
    except (ImportError, OSError):
        return TensorWatch  # without llvmlite, which the choice of a back end reports
    except UnavailableError as error:
        warnings.warn(
            f"leanstep checks tensors from Python, which slows steps on many small ones: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return TensorWatch
    return _CompiledWatch


def watch(tensors: Sequence[Tensor]) -> TensorWatch:
    return _watch_class()(tensors)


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
        self._tensors, self._watch = tensors, watch(tensors)

    def matches(self, state: Mapping[Tensor, Any]) -> bool:
        # Hashing a tensor is a Python call, so walking the whole dict beats looking most of it up.
        found = chain(state, state.values()) if self._covers_most else map(state.get, self._keys)
        return (
            self._watch.matches_in_place(self._tensors)
            and identical(found, self._all)
            and identical(self._current_values(), self._values)
        )

    def _current_values(self) -> chain[Any]:
        return chain.from_iterable(map(dict.values, self._entries))
