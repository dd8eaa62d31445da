"""Reads a batch's weights, gradients and state anew at each step, since users may replace them."""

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
from leanstep._step.kinds import ParamKind, Route
from leanstep._step.settings import Settings

_NO_STATE: dict[str, Any] = {}


class Snapshot(NamedTuple):
    """The tensors that some parameters have now, with their fingerprints and addresses.

    The arrays have a row for each name in `tensors`, and a column for each parameter.
    """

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
        """A snapshot of the state of `params`, followed by the `given` tensors.

        It takes the state under `keys`, or by default all of it.
        """
        # This runs at every step, so `map` keeps the loops in C. Looking a parameter up hashes it,
        # which is a Python call, so that is avoided if `state` is in the order of `params`.
        if len(state) == len(params) and all(map(is_, state, params)):
            entries = list(state.values())
        else:
            entries = list(map(state.get, params, repeat(_NO_STATE)))
        return cls.of_entries(given, entries, keys)

    @classmethod
    def of_entries(
        cls,
        given: Mapping[str, list[Tensor]],
        entries: list[Entry],
        keys: Iterable[str] | None = None,
    ) -> Snapshot:
        """Like `of`, from each parameter's entry in the state."""
        if keys is None:
            keys = set().union(*entries) - given.keys()
        tensors = {key: list(map(dict.get, entries, repeat(key))) for key in keys} | dict(given)
        found = fingerprint(list(chain.from_iterable(tensors.values())))
        fingerprints, addresses = found.reshape(2, len(tensors), len(entries))
        return cls(tensors, fingerprints, addresses, entries)

    def digests(self) -> list[int]:
        """For each parameter, one number that stands for all its fingerprints."""
        multipliers = np.array([hash(name) | 1 for name in self.tensors], dtype=np.int64)
        return (multipliers @ self.fingerprints).tolist()  # type: ignore[no-any-return]


class OperandReader:
    """Makes a batch's operands from snapshots, and checks again whatever has moved.

    A snapshot has the state under `keys`, then weights and gradients, and then any other operands.
    """

    def __init__(self, batch: Batch, manager: StateManager) -> None:
        self.batch = batch
        self._manager = manager
        kinds = batch.binder.distinct
        kind_of = batch.binder.kind_of
        self.keys = _state_keys(kinds)
        sizes = [
            [kind.written_bytes.get(name, 0) for kind in kinds] for name in (*self.keys, WEIGHT)
        ]
        self._written_bytes = np.array(sizes, dtype=np.int64)[:, kind_of]
        """Each parameter's `written_bytes`, in a row for each of `keys` and one for the weight."""
        self._supplied: list[tuple[str, int]] = []
        """The key and place of each state tensor that does not share our version counters."""
        is_sparse = [kind.site.route in (Route.DENSIFIED, Route.ROWS) for kind in kinds]
        self._sparse = np.array(is_sparse, dtype=bool)[kind_of].nonzero()[0].tolist()
        """The places of the parameters with sparse gradients."""
        self._addresses = np.full(self._written_bytes.shape, -1)
        """The addresses in the last snapshot that was read."""
        self._by_name: dict[str, Integers] = {}
        """The operands' addresses. While this stays the same object, launches skip them."""
        self._step_state: object = None

    def has_moved(self, snapshot: Snapshot) -> bool:
        """Whether a weight or its state has another address than at the last `read`."""
        rows = len(self._written_bytes)
        return snapshot.addresses[:rows].tobytes() != self._addresses[:rows].tobytes()

    def unguarded(self, snapshot: Snapshot) -> set[int]:
        """The places of parameters whose codes are in plain tensors, or beside saved keys.

        Their state must be conformed again, although their fingerprints do not show it.
        """
        tensors = snapshot.tensors
        places = set()
        for key in self.keys:
            for place, scale in enumerate(tensors.get(scale_key(key), ())):
                if scale is None:
                    continue
                if type(tensors[key][place]) is Tensor or is_saved(tuple(snapshot.entries[place])):
                    places.add(place)
        return places

    def read(
        self,
        snapshot: Snapshot,
        has_moved: bool,
        step_state: Operands,
        indices: list[int],
        settings: Settings,
        state: AllState,
    ) -> Operands:
        """The operands for a step on the parameters of `indices`, whose tensors `snapshot` has."""
        tensors = dict(snapshot.tensors)
        addresses = snapshot.addresses
        split = self.batch.binder.split
        scratch = self.batch.scratch
        if has_moved:
            refuse_shared_memory(snapshot, self._written_bytes, settings, indices)
            self._check_counts(snapshot, indices, settings, state)
            self._supplied = self._find_supplied(snapshot)
        if addresses.tobytes() != self._addresses.tobytes() or step_state is not self._step_state:
            by_name = dict(zip(tensors, addresses, strict=True))
            if split:
                by_name = {name: split.extend_addresses(name, row) for name, row in by_name.items()}
            self._by_name = {**by_name, **step_state.addresses, **scratch.addresses}
            self._addresses = addresses
            self._step_state = step_state
        for place in self._sparse:
            name = settings.info(indices[place]).name
            tensors[GRAD][place] = as_sparse_rows(tensors[GRAD][place], name)
        if split:
            tensors = {name: split.extend(name, column) for name, column in tensors.items()}
        return Operands({**tensors, **step_state.tensors, **scratch.tensors}, self._by_name)

    def written_state(self, snapshot: Snapshot) -> list[Tensor]:
        """Tensors that between them have the version counters of all the state that is written."""
        supplied = [snapshot.tensors[key][place] for key, place in self._supplied]
        return [*self._manager.counters.values(), *supplied]

    def _find_supplied(self, snapshot: Snapshot) -> list[tuple[str, int]]:
        """The key and place of each written state tensor that the manager did not make."""
        rows, places = self._written_bytes[:-1].nonzero()
        keys = map(self.keys.__getitem__, rows.tolist())
        written = list(zip(keys, places.tolist(), strict=True))
        others = self._manager.others([snapshot.tensors[key][place] for key, place in written])
        return [written[other] for other in others]

    def _check_counts(
        self, snapshot: Snapshot, indices: list[int], settings: Settings, state: AllState
    ) -> None:
        """Check the step counts that have moved, and clone any that two parameters share.

        A fingerprint says nothing of a count's value, and one count cannot serve two parameters.
        """
        counts = snapshot.tensors[STEP]
        addresses = snapshot.addresses[0]
        for place in (addresses != self._addresses[0]).nonzero()[0].tolist():
            if counts[place].is_cpu and not is_count(counts[place].item()):
                info = settings.info(indices[place])
                recognize(info, state[info.param])  # raises, and says what is wrong
        # The dict is filled backwards, so it keeps the first place that has each address.
        places = range(len(counts))
        first_places = dict(zip(addresses[::-1].tolist(), reversed(places), strict=True))
        for place in set(places) - set(first_places.values()):
            counts[place] = counts[place].clone()
            state[settings.params[indices[place]]][STEP] = counts[place]
            addresses[place] = counts[place].data_ptr()


def _state_keys(kinds: Sequence[ParamKind]) -> tuple[str, ...]:
    """The keys of all the state that a step on these kinds reads. The step count comes first."""
    layouts = [kind.spec.layout for kind in kinds]
    slots = [key for layout in layouts for key in layout.slots]
    numbers = [number.key for layout in layouts for number in layout.state.numbers]
    keys = [STEP, *dict.fromkeys(slots + numbers)]
    if any(layout.stochastic for layout in layouts):
        keys.append(ROUNDING_ID)
    return tuple(keys)


def refuse_shared_memory(
    snapshot: Snapshot, written_bytes: Integers, settings: Settings, indices: Sequence[int]
) -> None:
    """Raise if two tensors that a step writes overlap, since two threads would write at once.

    `written_bytes` has the sizes for the snapshot's first rows: the state and the weights.
    """
    starts = snapshot.addresses[: len(written_bytes)].ravel()
    sizes = written_bytes.ravel()
    written = sizes.nonzero()[0]
    by_address = written[starts[written].argsort(kind="stable")]
    overlaps_next = starts[by_address[1:]] < (starts + sizes)[by_address[:-1]]

    def name_and_device(item: int) -> tuple[str, torch.device]:
        row, place = divmod(item, len(indices))
        key = list(snapshot.tensors)[row]
        info = settings.info(indices[place])
        name = info.name if key == WEIGHT else f"state {key!r} of {info.name}"
        return name, info.param.device

    for position in overlaps_next.nonzero()[0]:
        first, first_device = name_and_device(int(by_address[position]))
        second, second_device = name_and_device(int(by_address[position + 1]))
        if first_device == second_device:
            raise ValueError(
                f"{first} and {second} share memory; tie weights by listing one Parameter once"
            )
