"""Reads a batch's tensors anew at each step, from where their owners keep them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers, Operands
from leanstep._backends.fingerprint import fingerprint
from leanstep._backends.sparse import as_sparse_rows
from leanstep._formats.layout import scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.versions import is_saved
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._state.manager import AllState, StateManager
from leanstep._state.params import STEP
from leanstep._state.recode import Entry
from leanstep._state.recognize import is_count, recognize
from leanstep._step.batch import Batch
from leanstep._step.kinds import Route
from leanstep._step.settings import Settings

_NO_STATE: dict[str, Any] = {}


class Snapshot(NamedTuple):
    """The arrays have a row for each name of `tensors`, and a column for each parameter."""

    tensors: dict[str, list[Any]]
    fingerprints: Integers
    addresses: Integers
    entries: list[Entry]

    @classmethod
    def of(
        cls,
        given: Mapping[str, list[Tensor]],
        params: Sequence[Tensor],
        state: AllState,
        keys: Iterable[str] | None = None,
    ) -> Snapshot:
        """Of the state of `params` under `keys`, or under all, and then of the `given` tensors."""
        # Hashing a tensor is a Python call, which the usual case can do without.
        is_aligned = len(state) == len(params) and all(map(is_, state, params))
        entries = list(state.values() if is_aligned else map(state.get, params, repeat(_NO_STATE)))
        return cls.of_entries(given, entries, keys)

    @classmethod
    def of_entries(
        cls,
        given: Mapping[str, list[Tensor]],
        entries: list[Entry],
        keys: Iterable[str] | None = None,
    ) -> Snapshot:
        keys = set().union(*entries) - given.keys() if keys is None else keys
        tensors = {key: list(map(dict.get, entries, repeat(key))) for key in keys} | dict(given)
        found = fingerprint(list(chain.from_iterable(tensors.values())))
        fingerprints, addresses = found.reshape(2, len(tensors), len(entries))
        return cls(tensors, fingerprints, addresses, entries)

    def digests(self) -> list[int]:
        """One number for all the fingerprints of each parameter."""
        multipliers = np.array([hash(name) | 1 for name in self.tensors], dtype=np.int64)
        return (multipliers @ self.fingerprints).tolist()  # type: ignore[no-any-return]


class OperandReader:
    """Makes a batch's operands from snapshots, and checks again whatever has moved.

    A snapshot has the state under `keys`, then weights and gradients, and then any other operands.
    """

    def __init__(self, batch: Batch, manager: StateManager) -> None:
        self.batch, self._manager = batch, manager
        kinds, kind_of = batch.binder.distinct, batch.binder.kind_of
        layouts = [kind.spec.layout for kind in kinds]
        slots = dict.fromkeys(key for layout in layouts for key in layout.slots)
        numbers = dict.fromkeys(x.key for layout in layouts for x in layout.state.numbers)
        self.keys = (STEP, *slots | numbers, *[ROUNDING_ID] * any(x.stochastic for x in layouts))
        sizes = [
            [kind.written_bytes.get(name, 0) for kind in kinds] for name in (*self.keys, WEIGHT)
        ]
        self._written_bytes = np.array(sizes, dtype=np.int64)[:, kind_of]
        self._own_versions: list[tuple[str, int]] = []
        is_sparse = [kind.site.route in (Route.DENSIFIED, Route.ROWS) for kind in kinds]
        self._sparse = np.array(is_sparse, dtype=bool)[kind_of].nonzero()[0].tolist()
        self._addresses = np.full(self._written_bytes.shape, -1)
        self._by_name: dict[str, Integers] = {}
        self._step_state: object = None

    def has_moved(self, snapshot: Snapshot) -> bool:
        """Whether a weight or its state has another address than at the last `read`."""
        kept = len(self._written_bytes)
        return snapshot.addresses[:kept].tobytes() != self._addresses[:kept].tobytes()

    def unguarded(self, snapshot: Snapshot) -> set[int]:
        """The places of parameters with codes in plain tensors, which a fingerprint cannot tell."""
        tensors, entries = snapshot.tensors, snapshot.entries
        return {
            place
            for key in (key for key in self.keys if scale_key(key) in tensors)
            for place, scale in enumerate(tensors[scale_key(key)])
            if scale is not None
            and (type(tensors[key][place]) is Tensor or is_saved(tuple(entries[place])))
        }

    def read(
        self,
        snapshot: Snapshot,
        has_moved: bool,
        step_state: Operands,
        indices: list[int],
        settings: Settings,
        state: AllState,
    ) -> Operands:
        tensors, addresses = dict(snapshot.tensors), snapshot.addresses
        split, scratch = self.batch.binder.split, self.batch.scratch
        if has_moved:
            refuse_shared_memory(snapshot, self._written_bytes, settings, indices)
            self._check_counts(snapshot, indices, settings, state)
            keys, places = self._written_bytes[:-1].nonzero()
            written = list(
                zip(map(self.keys.__getitem__, keys.tolist()), places.tolist(), strict=True)
            )
            others = self._manager.others([tensors[key][place] for key, place in written])
            self._own_versions = [written[other] for other in others]
        if addresses.tobytes() != self._addresses.tobytes() or step_state is not self._step_state:
            by_name = dict(zip(tensors, addresses, strict=True))
            if split:
                by_name = {name: split.extend_addresses(name, own) for name, own in by_name.items()}
            self._by_name = {**by_name, **step_state.addresses, **scratch.addresses}
            self._addresses, self._step_state = addresses, step_state
        for place in self._sparse:
            name = settings.info(indices[place]).name
            tensors[GRAD][place] = as_sparse_rows(tensors[GRAD][place], name)
        if split:
            tensors = {name: split.extend(name, column) for name, column in tensors.items()}
        return Operands({**tensors, **step_state.tensors, **scratch.tensors}, self._by_name)

    def written_state(self, snapshot: Snapshot) -> list[Tensor]:
        """Enough of it to advance every version counter."""
        own = [snapshot.tensors[key][place] for key, place in self._own_versions]
        return [*self._manager.counters.values(), *own]

    def _check_counts(
        self, snapshot: Snapshot, indices: list[int], settings: Settings, state: AllState
    ) -> None:
        """A fingerprint says nothing of values, and one count cannot serve two parameters."""
        counts, addresses = snapshot.tensors[STEP], snapshot.addresses[0]
        for place in (addresses != self._addresses[0]).nonzero()[0].tolist():
            if counts[place].is_cpu and not is_count(counts[place].item()):
                info = settings.info(indices[place])
                recognize(info, state[info.param])
        firsts = dict(zip(addresses[::-1].tolist(), reversed(range(len(counts))), strict=True))
        for place in {*range(len(counts))} - {*firsts.values()}:
            state[settings.params[indices[place]]][STEP] = counts[place] = counts[place].clone()
            addresses[place] = counts[place].data_ptr()


def refuse_shared_memory(
    snapshot: Snapshot, written_bytes: Integers, settings: Settings, indices: Sequence[int]
) -> None:
    """Two threads would write it at once. `written_bytes` is for the state and the weights."""
    starts, sizes = snapshot.addresses[: len(written_bytes)].ravel(), written_bytes.ravel()
    order = sizes.nonzero()[0]
    order = order[starts[order].argsort(kind="stable")]

    def find(item: int) -> tuple[str, torch.device]:
        row, place = divmod(item, len(indices))
        key, info = list(snapshot.tensors)[row], settings.info(indices[place])
        return info.name if key == WEIGHT else f"state {key!r} of {info.name}", info.param.device

    for at in (starts[order[1:]] < (starts + sizes)[order[:-1]]).nonzero()[0]:
        (first, device), (second, other) = map(find, order[at : at + 2].tolist())
        if device == other:
            raise ValueError(
                f"{first} and {second} share memory; tie weights by listing one Parameter once"
            )
