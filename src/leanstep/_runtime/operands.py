"""Reads a batch's tensors anew at each step, from where their owners keep them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers, Operands
from leanstep._backends.fingerprint import fingerprint
from leanstep._backends.sparse import as_sparse_rows
from leanstep._compat import CAN_GUARD_CODES
from leanstep._formats.layout import scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._runtime.batch import Batch
from leanstep._runtime.rows import Route
from leanstep._runtime.settings import Settings
from leanstep._state.manager import AllState, StateManager
from leanstep._state.params import STEP
from leanstep._state.recognize import is_count, recognize

_NO_STATE: dict[str, Any] = {}


class Snapshot(NamedTuple):
    """The arrays have a row for each name of `tensors`, and a column for each parameter."""

    tensors: dict[str, list[Any]]
    fingerprints: Integers
    addresses: Integers

    @classmethod
    def of(
        cls,
        given: Mapping[str, list[Tensor]],
        params: Sequence[Tensor],
        state: AllState,
        keys: Sequence[str],
    ) -> Snapshot:
        """Of whatever the state of `params` has under `keys`, and then of the `given` tensors."""
        # Hashing a tensor is a Python call, which the usual case can do without.
        is_aligned = len(state) == len(params) and all(map(is_, state, params))
        entries = list(state.values() if is_aligned else map(state.get, params, repeat(_NO_STATE)))
        tensors = {key: list(map(dict.get, entries, repeat(key))) for key in keys} | dict(given)
        found = fingerprint(list(chain.from_iterable(tensors.values())))
        return cls(tensors, *found.reshape(2, len(tensors), len(params)))

    def digests(self) -> list[int]:
        """One number for all the fingerprints of each parameter."""
        multipliers = np.array([hash(name) | 1 for name in self.tensors], dtype=np.int64)
        return (multipliers @ self.fingerprints).tolist()  # type: ignore[no-any-return]


class OperandReader:
    """Makes a batch's operands from snapshots, and checks again whatever has moved."""

    def __init__(self, batch: Batch, manager: StateManager) -> None:
        self.batch, self._manager, rows = batch, manager, batch.distinct
        slots = dict.fromkeys(key for row in rows for key in row.spec.layout.slots)
        self.keys = (STEP, *slots, *[ROUNDING_ID] * any(row.spec.layout.stochastic for row in rows))
        """What a snapshot must have of the state."""
        sizes = [[row.written_bytes.get(name, 0) for row in rows] for name in (*self.keys, WEIGHT)]
        self._written_bytes = np.array(sizes, dtype=np.int64)[:, batch.kinds]
        self._own_versions: list[tuple[str, int]] = []
        is_sparse = [row.bucket.route in (Route.DENSIFIED, Route.ROWS) for row in rows]
        self._sparse = np.array(is_sparse, dtype=bool)[batch.kinds].nonzero()[0].tolist()
        self._addresses = np.full((len(self.keys) + 2, len(batch.rows)), -1)
        self._by_name: dict[str, Integers] = {}
        self._counters: object = None

    def has_moved(self, snapshot: Snapshot) -> bool:
        """Whether any tensor but a gradient has another address than at the last `read`."""
        return snapshot.addresses[:-1].tobytes() != self._addresses[:-1].tobytes()

    def unguarded(self, snapshot: Snapshot) -> set[int]:
        """The places of parameters with codes in plain tensors, which a fingerprint cannot tell."""
        tensors = snapshot.tensors
        return {
            place
            for key in (key for key in self.keys if scale_key(key) in tensors and CAN_GUARD_CODES)
            for place, scale in enumerate(tensors[scale_key(key)])
            if scale is not None and type(tensors[key][place]) is Tensor
        }

    def read(
        self,
        snapshot: Snapshot,
        counters: Operands,
        numbers: list[int],
        settings: Settings,
        state: AllState,
    ) -> Operands:
        """`counters` are the variables of the whole step."""
        tensors, addresses, split = dict(snapshot.tensors), snapshot.addresses, self.batch.split
        factors = self.batch.factors
        if self.has_moved(snapshot):
            refuse_shared_memory(snapshot, self._written_bytes, settings, numbers)
            self._check_counts(snapshot, numbers, settings, state)
            keys, places = self._written_bytes[:-1].nonzero()
            written = list(
                zip(map(self.keys.__getitem__, keys.tolist()), places.tolist(), strict=True)
            )
            others = self._manager.others([tensors[key][place] for key, place in written])
            self._own_versions = [written[other] for other in others]
        if addresses.tobytes() != self._addresses.tobytes() or counters is not self._counters:
            by_name = dict(zip(tensors, addresses, strict=True))
            if split:
                by_name = {name: split.extend_addresses(name, own) for name, own in by_name.items()}
            self._by_name = (
                by_name | dict(counters.addresses) | (factors.addresses if factors else {})
            )
            self._addresses, self._counters = addresses, counters
        for place in self._sparse:
            name = settings.info(numbers[place]).name
            tensors[GRAD][place] = as_sparse_rows(tensors[GRAD][place], name)
        if split:
            tensors = {name: split.extend(name, column) for name, column in tensors.items()}
        tensors |= factors.tensors if factors else {}
        return Operands(tensors | dict(counters.tensors), self._by_name)

    def written_state(self, snapshot: Snapshot) -> list[Tensor]:
        """Enough of it to advance every version counter."""
        own = [snapshot.tensors[key][place] for key, place in self._own_versions]
        return [*self._manager.counters.values(), *own]

    def _check_counts(
        self, snapshot: Snapshot, numbers: list[int], settings: Settings, state: AllState
    ) -> None:
        """A fingerprint says nothing of values, and one count cannot serve two parameters."""
        counts, addresses = snapshot.tensors[STEP], snapshot.addresses[0]
        for place in (addresses != self._addresses[0]).nonzero()[0].tolist():
            if counts[place].is_cpu and not is_count(counts[place].item()):
                info = settings.info(numbers[place])
                recognize(info, state[info.param])
        firsts = dict(zip(addresses[::-1].tolist(), reversed(range(len(counts))), strict=True))
        for place in {*range(len(counts))} - {*firsts.values()}:
            state[settings.params[numbers[place]]][STEP] = counts[place] = counts[place].clone()
            addresses[place] = counts[place].data_ptr()


def refuse_shared_memory(
    snapshot: Snapshot, written_bytes: Integers, settings: Settings, numbers: Sequence[int]
) -> None:
    """Two threads would write it at once. `written_bytes` is for all but the gradients."""
    starts, sizes = snapshot.addresses[:-1].ravel(), written_bytes.ravel()
    order = sizes.nonzero()[0]
    order = order[starts[order].argsort(kind="stable")]

    def find(item: int) -> tuple[str, torch.device]:
        row, place = divmod(item, len(numbers))
        key, info = list(snapshot.tensors)[row], settings.info(numbers[place])
        return info.name if key == WEIGHT else f"state {key!r} of {info.name}", info.param.device

    for at in (starts[order[1:]] < (starts + sizes)[order[:-1]]).nonzero()[0]:
        (first, device), (second, other) = map(find, order[at : at + 2].tolist())
        if device == other:
            raise ValueError(
                f"{first} and {second} share memory; tie weights by listing one Parameter once"
            )
