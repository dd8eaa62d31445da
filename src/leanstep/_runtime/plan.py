"""The plan: a cache of what has been checked and prepared, which keeps no tensor alive.

Every step reads weights, gradients and state anew, and takes their fingerprints. What was found
out about a parameter is kept as a `Row` under its fingerprints. So a tensor that has only moved
costs a new address, and one of a new kind costs one row.
"""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Operands
from leanstep._backends.devices import is_capturing, refuse_capture
from leanstep._compat import dtensor_specs, is_flat_shard, local_tensors
from leanstep._distributed.agreement import Agreement
from leanstep._distributed.sharding import has_dtensors
from leanstep._formats.weights import GRAD, MASTER_DTYPE, WEIGHT
from leanstep._runtime.batch import Batch, BatchKey
from leanstep._runtime.gradients import LocalGradients
from leanstep._runtime.loss_scaler import LossScaler
from leanstep._runtime.operands import OperandReader, Snapshot, refuse_shared_memory
from leanstep._runtime.rows import Row, check_tensors, refuse_flat_shard
from leanstep._runtime.settings import Hyperparameters, Settings
from leanstep._state.convert import State, managed_keys, restore_widened
from leanstep._state.manager import (
    AllState,
    StateManager,
    drop_blank_orphans,
    needs_state,
    undoing_new_entries,
)
from leanstep._state.params import apply_accum_dtype

_GRAD = attrgetter("grad")
_BATCHES_KEPT = 8  # with experts, a few sets of rows keep coming back


class PreparedStep(NamedTuple):
    numbers: list[int]
    """The parameters that take it."""
    batch: Batch
    operands: Operands
    hyperparameters: list[Hyperparameters]
    written: list[Tensor]
    """What autograd must be told of."""

    def read(self, inputs: Sequence[float | Tensor]) -> None:
        self.batch.read(self.operands, self.hyperparameters, inputs)

    def write(self) -> None:
        torch.autograd.graph.increment_version(self.written)
        self.batch.write(self.operands)


class _LastStep(NamedTuple):
    situation: object
    fingerprints: bytes
    numbers: list[int]
    reader: OperandReader


class Plan:
    def __init__(self, manager: StateManager, agreement: Agreement) -> None:
        self._manager, self._agreement = manager, agreement
        self._rows: dict[Hashable, Row] = {}
        self._conforming: set[Hashable] = set()
        self._readers: dict[tuple[range, BatchKey], OperandReader] = {}
        self._last: dict[range, _LastStep] = {}
        self._grouping: object = None
        self._local_gradients = LocalGradients()
        # The one exception: a CUDA graph follows addresses, so what it captured must outlast it.
        self._captured: dict[OperandReader, Operands] = {}

    def prepare(
        self, settings: Settings, state: AllState, scaler: LossScaler, only: int | None = None
    ) -> PreparedStep:
        """Check all that a step will touch: each parameter with a gradient, or that of `only`."""
        prepare = partial(self._prepare, settings, state, scaler)
        with undoing_new_entries(state):
            if only is not None:
                group = settings.group_of(only)
                return prepare(range(only, only + 1), slice(group, group + 1))
            grouping, everything = (settings.bounds, settings.configs), range(len(settings.params))
            if is_new := grouping != self._grouping or not state:
                settings.refuse_duplicates()
                settings.apply_accum_dtype()
            step = prepare(everything, slice(0, len(settings.groups)))
            if is_new and len(step.numbers) < len(everything):
                self.conform(settings, state, everything)
            self._grouping = grouping
            return step

    def conform(
        self, settings: Settings, state: AllState, numbers: Iterable[int], *, loaded: bool = False
    ) -> None:
        """Give those of these parameters that need state the state that their groups ask for.

        Entries that were just `loaded` have been checked, so one that fits speaks for its kind.
        """
        numbers = [number for number in numbers if needs_state(settings.params[number], state)]
        keys = _keys(settings, state, numbers)
        stale = {
            n: key for n, key in zip(numbers, keys, strict=True) if key not in self._conforming
        }
        if stale or len(state) > len(numbers):
            drop_blank_orphans(state, settings.params)
        blanks: dict[Hashable, State] = {}
        fits: dict[Hashable, bool] = {}
        for number, key in stale.items():
            if fits.get(key):
                continue
            info = settings.info(number)
            if (is_new := not state.get(info.param)) and key in blanks:
                state.setdefault(info.param, {}).update(self._manager.blank_like(info, blanks[key]))
            else:
                self._manager.conform(info, state, settings.seed)
                blanks |= {key: state[info.param]} if is_new and not info.offloaded else {}
                if loaded and key not in fits:
                    fits[key] = _keys(settings, state, [number]) == [key]
        self._conforming.update(_keys(settings, state, list(stale)))

    def check(self, settings: Settings, state: AllState, numbers: list[int]) -> None:
        """Find what a step on these parameters would refuse, before they have gradients."""
        params = [settings.params[number] for number in numbers]
        weights = local_tensors(params)  # they stand in for the gradients
        with undoing_new_entries(state):
            rows = self._find_rows(settings, state, numbers, weights)
            snapshot = Snapshot.of({WEIGHT: weights, GRAD: weights}, params, state, ())
            refuse_shared_memory(
                snapshot, np.array([[r.written_bytes[WEIGHT] for r in rows]]), settings, numbers
            )

    def forget(self) -> None:
        """After the state was replaced as a whole."""
        self._grouping = None
        while self._last:
            self._warn_if_captured(self._last.popitem()[1].reader)

    def _prepare(
        self, settings: Settings, state: AllState, scaler: LossScaler, chosen: range, groups: slice
    ) -> PreparedStep:
        params = settings.params[chosen.start : chosen.stop]
        grads = list(map(_GRAD, params))
        present = list(map(is_not, grads, repeat(None)))
        if not all(present):
            params, grads = list(compress(params, present)), list(compress(grads, present))
        weights, specs = params, None
        if has_dtensors(params):
            weights, specs = local_tensors(params), dtensor_specs(params)
            infos = map(settings.info, compress(chosen, present))
            grads = self._local_gradients.read(specs, grads, infos)

        take = partial(Snapshot.of, {WEIGHT: weights, GRAD: grads}, params, state)
        situation = present, specs, settings.of_groups(groups)
        last = self._last.get(chosen)
        snapshot = take(last.reader.keys) if last and last.situation == situation else None
        if not (last and snapshot and snapshot.fingerprints.tobytes() == last.fingerprints):
            for param in params[:1]:
                refuse_capture(param.device, "build its state and tables")
            if last:
                self._warn_if_captured(self._last.pop(chosen).reader)
            numbers = list(compress(chosen, present))
            for number, param in zip(numbers, params, strict=True):  # it may be a new one
                if dtype := settings.configs[settings.group_of(number)].accum_dtype:
                    apply_accum_dtype([param], dtype)
            rows = self._find_rows(settings, state, numbers, grads)
            for number in compress(numbers, map(is_flat_shard, params)):
                refuse_flat_shard(settings, number, rows)
            reader = self._find_reader(settings, chosen, groups, numbers, rows)
            snapshot = take(reader.keys)
            last = _LastStep(situation, snapshot.fingerprints.tobytes(), numbers, reader)
            self._last[chosen] = last

        reader, batch = last.reader, last.reader.batch
        if reader.has_moved(snapshot):
            self._warn_if_captured(reader)
            if unguarded := reader.unguarded(snapshot):
                for place in unguarded:
                    self._manager.conform(settings.info(last.numbers[place]), state, settings.seed)
                return self._prepare(settings, state, scaler, chosen, groups)
        counters = scaler.counters(settings, batch.device)
        operands = reader.read(snapshot, counters, last.numbers, settings, state)
        if is_capturing(batch.device):
            if any(row.bucket.offloaded for row in batch.distinct):
                raise RuntimeError("a step with offload=True cannot be part of a CUDA graph")
            self._captured[reader] = operands
        written = [*params, *reader.written_state(snapshot)]
        return PreparedStep(last.numbers, batch, operands, settings.numbers[groups], written)

    def _find_reader(
        self, settings: Settings, chosen: range, groups: slice, numbers: list[int], rows: list[Row]
    ) -> OperandReader:
        own = list(map(settings.group_of, numbers))
        ratios, places = map(settings.lr_ratio, numbers, own), (n - groups.start for n in own)
        key = BatchKey(
            settings.step, (*settings.configs[groups],), (*rows,), (*places,), (*ratios,)
        )
        reader = self._readers.pop((chosen, key), None) or OperandReader(
            Batch(key, settings, self._agreement), self._manager
        )
        self._readers[chosen, key] = reader
        if len(self._readers) > _BATCHES_KEPT:
            del self._readers[next(iter(self._readers))]
        return reader

    def _find_rows(
        self, settings: Settings, state: AllState, numbers: list[int], grads: list[Tensor]
    ) -> list[Row]:
        keys = _keys(settings, state, numbers, grads)
        if unknown := [place for place, key in enumerate(keys) if key not in self._rows]:
            for place in sorted({keys[place]: place for place in reversed(unknown)}.values()):
                check_tensors(settings.info(numbers[place]), grads[place])
            self.conform(settings, state, [numbers[place] for place in unknown])
            for place in unknown:
                if MASTER_DTYPE in (entry := state[settings.params[numbers[place]]]):
                    restore_widened(settings.info(numbers[place]), entry)
            keys = _keys(settings, state, numbers, grads)
            for key, number, grad in zip(keys, numbers, grads, strict=True):
                if key not in self._rows:
                    info = settings.info(number)
                    self._rows[key] = Row.of(info, state[info.param], grad)
        return list(map(self._rows.__getitem__, keys))

    def _warn_if_captured(self, reader: OperandReader) -> None:
        if reader in self._captured:
            warnings.warn(
                "the optimizer's state, parameters or options have changed since step() was "
                "captured in a CUDA graph; capture it again, or replays will use the old ones",
                RuntimeWarning,
                stacklevel=2,
            )


def _keys(
    settings: Settings, state: AllState, numbers: Sequence[int], grads: list[Tensor] | None = None
) -> list[Hashable]:
    """Parameters with equal keys are alike in all that is checked, and in all that a row holds."""
    params = list(map(settings.params.__getitem__, numbers))
    configs = [settings.configs[group] for group in map(settings.group_of, numbers)]
    names = frozenset[str]().union(*(managed_keys(config.rule) for config in {*configs}))
    is_sharded = has_dtensors(params)
    given = {WEIGHT: local_tensors(params) if is_sharded else params} | (
        {GRAD: grads} if grads else {}
    )
    digests = Snapshot.of(given, params, state, list(names)).digests()
    return list(
        zip(configs, digests, dtensor_specs(params) if is_sharded else repeat(None), strict=False)
    )
