"""The plan: a cache of what has been checked and prepared, which keeps no tensor alive.

Every step reads weights, gradients and state anew, and takes their fingerprints. What was found
out about a parameter is kept as a `ParamKind` under its fingerprints. So a tensor that has only
moved costs a new address, and one of a new kind costs one check.
"""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from leanstep._backends.base import Operands
from leanstep._distributed.agreement import Agreement
from leanstep._formats.weights import GRAD, MASTER_DTYPE, WEIGHT
from leanstep._frameworks.checks import refuse_flat_pieces
from leanstep._offload.buckets import STAGING, Buckets, Staging, can_reuse_sums
from leanstep._offload.stand_ins import StandIn
from leanstep._schedule.step import Closing
from leanstep._state.allocate import still_to_pin
from leanstep._state.manager import (
    AllState,
    StateManager,
    drop_blank_orphans,
    drop_newest,
    needs_state,
)
from leanstep._state.masters import restore_widened
from leanstep._state.params import apply_accum_dtype
from leanstep._state.recode import Entry
from leanstep._step.batch import Batch
from leanstep._step.binder import BatchKey
from leanstep._step.kinds import ParamKind, check_tensors
from leanstep._step.operands import OperandReader, Snapshot, refuse_shared_memory
from leanstep._step.settings import Settings
from leanstep._step.sharded_gradients import LocalGradients
from leanstep._step.step_state import StepState
from leanstep._torch.devices import is_capturing, refuse_capture
from leanstep._torch.pinned import Reservation
from leanstep._torch.private import dtensor_specs, has_wrappers, local_tensors

_GRAD, _OBSERVER = attrgetter("grad"), attrgetter("observer")
_BATCHES_KEPT = 8  # with experts, a few sets of kinds keep coming back


class Extension(Protocol):
    """What an optimizer adds to the stages that follow from its rule."""

    @property
    def replicas(self) -> ProcessGroup:
        """Ranks that must take the same step."""

    @property
    def closing(self) -> Closing | None: ...

    def operands(self, indices: list[int], settings: Settings, state: AllState, check: bool) -> Any:
        """Those of `closing`, by name. With `check`, a fingerprint has changed since the last."""


class Part(NamedTuple):
    """One bucket of a step in backward."""

    indices: tuple[int, ...]
    is_first: bool


class PreparedStep(NamedTuple):
    batch: Batch
    operands: Operands
    indices: list[int]
    """The parameters that take it."""
    present: list[bool]
    """For each that could have, whether it has a gradient."""
    groups: slice
    written: list[Tensor]
    """What autograd must be told of."""


class _LastStep(NamedTuple):
    situation: object
    fingerprints: bytes
    indices: list[int]
    reader: OperandReader


class Plan:
    def __init__(self, manager: StateManager, agreement: Agreement, step_state: StepState) -> None:
        self._manager, self._agreement, self._step_state = manager, agreement, step_state
        self._kinds: dict[Hashable, ParamKind] = {}
        self._conforming: set[Hashable] = set()
        self._readers: dict[tuple[Sequence[int], BatchKey], OperandReader] = {}
        self._last: dict[Sequence[int], _LastStep] = {}
        self._grouping: object = None
        self._local_gradients = LocalGradients()
        # The one exception: a CUDA graph follows addresses, so what it captured must outlast it.
        self._captured: dict[OperandReader, Operands] = {}

    def prepare(
        self,
        settings: Settings,
        state: AllState,
        only: tuple[int, ...] | None = None,
        extension: Extension | None = None,
    ) -> PreparedStep:
        """Check all that a step will touch, for every parameter or for those of some indices."""
        count = len(state)
        try:
            if only is not None:
                groups = slice(settings.group_of(only[0]), settings.group_of(only[-1]) + 1)
                params = [settings.params[index] for index in only]
                return self._prepare(settings, state, only, params, groups, extension)
            grouping, everything = (settings.bounds, settings.configs), range(len(settings.params))
            if is_new := grouping != self._grouping or len(state) == 0:
                settings.refuse_duplicates()
                settings.apply_accum_dtype()
            groups = slice(0, len(settings.groups))
            step = self._prepare(settings, state, everything, settings.params, groups, extension)
            if is_new and len(step.indices) < len(everything):
                self.conform(settings, state, everything)
            self._grouping = grouping
            return step
        except BaseException:
            drop_newest(state, count)
            raise

    def conform(
        self, settings: Settings, state: AllState, indices: Iterable[int], *, loaded: bool = False
    ) -> None:
        """Give those of these parameters that need state the state that their groups ask for.

        Entries that were just `loaded` have been checked, so one that fits speaks for its kind.
        """
        indices = [index for index in indices if needs_state(settings.params[index], state)]
        keys = _keys(settings, state, indices)
        stale = {n: x for n, x in zip(indices, keys, strict=True) if x not in self._conforming}
        if stale or len(state) > len(indices):
            drop_blank_orphans(state, settings.params)
        offloaded = [n for n in stale if settings.configs[settings.group_of(n)].offload]
        with Reservation(still_to_pin(map(settings.info, offloaded), state)).active():
            self._conform_stale(settings, state, stale, loaded)
        self._conforming.update(_keys(settings, state, list(stale)))

    def _conform_stale(
        self, settings: Settings, state: AllState, stale: dict[int, Hashable], loaded: bool
    ) -> None:
        blanks: dict[Hashable, Entry] = {}
        fits: dict[Hashable, bool] = {}
        is_wrapped = bool(settings.partition.whole_groups())
        for index, key in stale.items():
            if fits.get(key):
                continue
            info = settings.info(index)
            if (is_new := not state.get(info.param)) and key in blanks:
                state.setdefault(info.param, {}).update(self._manager.like(info, blanks[key], {}))
            else:
                self._manager.conform(info, state, settings.seed, copies=is_wrapped)
                blanks |= {key: state[info.param]} if is_new and not info.offloaded else {}
                if loaded and key not in fits:
                    fits[key] = _keys(settings, state, [index]) == [key]

    def check(self, settings: Settings, state: AllState, indices: list[int]) -> list[ParamKind]:
        """Find what a step on these parameters would refuse, before they have gradients."""
        params = [settings.params[index] for index in indices]
        weights = local_tensors(params)  # they stand in for the gradients
        count = len(state)
        try:
            kinds = self._find_kinds(settings, state, indices, weights, [True] * len(indices))
            snapshot = Snapshot.of({WEIGHT: weights}, params, state, ())
            written = np.array([[kind.written_bytes[WEIGHT] for kind in kinds]])
            refuse_shared_memory(snapshot, written, settings, indices)
        except BaseException:
            drop_newest(state, count)
            raise
        return kinds

    def keep_only(self, used: Sequence[Sequence[int]]) -> None:
        """With experts, the buckets of a step in backward are others in every pass."""
        for chosen in self._last.keys() - {*used}:
            del self._last[chosen]

    def forget(self) -> None:
        """After the state was replaced as a whole."""
        self._grouping = None
        while self._last:
            self._warn_if_captured(self._last.popitem()[1].reader)

    def _prepare(
        self,
        settings: Settings,
        state: AllState,
        chosen: Sequence[int],
        candidates: list[Tensor],
        groups: slice,
        extension: Extension | None,
    ) -> PreparedStep:
        params = stepped = candidates
        grads = list(map(_GRAD, params))
        present = taking = list(map(is_not, grads, repeat(None)))
        if not all(present):
            stepped = list(compress(params, present))
            if any(map(_OBSERVER, settings.configs)):
                pairs = zip(present, chosen, strict=True)
                taking = [has or is_observed(settings, state, index) for has, index in pairs]
                grads = [p if g is None else g for p, g in zip(params, grads, strict=True)]
            params, grads = list(compress(params, taking)), list(compress(grads, taking))
        weights, specs = params, None
        if has_wrappers(params):
            weights, specs = local_tensors(params), dtensor_specs(params)
            infos = map(settings.info, compress(chosen, taking))
            grads = self._local_gradients.read(specs, grads, infos)
        staging = None
        if settings.offloads_gradients or StandIn in {*map(type, grads)}:
            has_sums = can_reuse_sums(settings, self._step_state.last_loaded_scale)
            grads = (staging := Staging(params, grads, has_sums)).grads
        buckets = staging.buckets if staging else None

        def take(keys: Sequence[str], indices: list[int], check: bool) -> Snapshot:
            others = extension.operands(indices, settings, state, check) if extension else {}
            return Snapshot.of({WEIGHT: weights, GRAD: grads, **others}, params, state, keys)

        closing = extension.closing if extension else None
        options = settings.of_groups(groups)
        situation = present, taking, specs, options, extension is None, closing, buckets
        last, snapshot = self._last.get(chosen), None
        if last and last.situation == situation:
            snapshot = take(last.reader.keys, last.indices, False)
        if not (last and snapshot and snapshot.fingerprints.tobytes() == last.fingerprints):
            del snapshot  # so that only its owner holds state that may be replaced
            for param in params[:1]:
                refuse_capture(param.device, "build its state and tables")
            if last:
                self._warn_if_captured(self._last.pop(chosen).reader)
            indices = list(compress(chosen, taking))
            kinds = self._find_kinds(settings, state, indices, grads, [*compress(present, taking)])
            reader = self._find_reader(settings, chosen, groups, indices, kinds, extension, buckets)
            snapshot = take(reader.keys, indices, True)
            last = _LastStep(situation, snapshot.fingerprints.tobytes(), indices, reader)
            self._last[chosen] = last

        reader, batch = last.reader, last.reader.batch
        if has_moved := reader.has_moved(snapshot):
            self._warn_if_captured(reader)
            if unguarded := reader.unguarded(snapshot):
                del snapshot
                for index in map(last.indices.__getitem__, unguarded):
                    self._manager.conform(settings.info(index), state, settings.seed)
                return self._prepare(settings, state, chosen, candidates, groups, extension)
        step_state = self._step_state.operands(settings, batch.device)
        operands = reader.read(snapshot, has_moved, step_state, last.indices, settings, state)
        if staging:
            operands = operands._replace(tensors={**operands.tensors, STAGING: staging})  # type: ignore[dict-item]
        if is_capturing(batch.device):
            if batch.offloads:
                raise RuntimeError("a step with offload=True cannot be part of a CUDA graph")
            self._captured[reader] = operands
        written = [*stepped, *reader.written_state(snapshot)]
        return PreparedStep(batch, operands, last.indices, present, groups, written)

    def _find_reader(
        self,
        settings: Settings,
        chosen: Sequence[int],
        groups: slice,
        indices: list[int],
        kinds: list[ParamKind],
        extension: Extension | None,
        buckets: Buckets | None,
    ) -> OperandReader:
        refuse_flat_pieces(settings, indices, kinds)
        own = list(map(settings.group_of, indices))
        key = BatchKey(
            config=settings.step,
            group_configs=tuple(settings.configs[groups]),
            alike_groups=settings.alike(groups),
            kinds=tuple(kinds),
            groups=tuple(group - groups.start for group in own),
            lr_ratios=tuple(map(settings.lr_ratio, indices, own)),
            closing=extension.closing if extension else None,
            replicas=extension.replicas if extension else None,
            buckets=buckets,
        )
        reader = self._readers.pop((chosen, key), None) or OperandReader(
            Batch(key, settings, self._agreement), self._manager
        )
        self._readers[chosen, key] = reader
        if len(self._readers) > _BATCHES_KEPT:
            del self._readers[next(iter(self._readers))]
        return reader

    def _find_kinds(
        self,
        settings: Settings,
        state: AllState,
        indices: list[int],
        grads: list[Tensor],
        present: list[bool],
    ) -> list[ParamKind]:
        """Where a gradient is not `present`, `grads` has the weight."""
        for index in indices if any(config.accum_dtype for config in settings.configs) else ():
            dtype = settings.configs[settings.group_of(index)].accum_dtype
            apply_accum_dtype([settings.params[index]], dtype)  # it may be a new parameter
        keys = list(zip(_keys(settings, state, indices, grads), present, strict=True))
        if unknown := [place for place, key in enumerate(keys) if key not in self._kinds]:
            for place in sorted({keys[place]: place for place in reversed(unknown)}.values()):
                check_tensors(settings.info(indices[place]), grads[place])
            self.conform(settings, state, [indices[place] for place in unknown])
            for index in map(indices.__getitem__, unknown):
                if MASTER_DTYPE in (entry := state[settings.params[index]]):
                    restore_widened(settings.info(index), entry)
            keys = list(zip(_keys(settings, state, indices, grads), present, strict=True))
            for key, index, grad in zip(keys, indices, grads, strict=True):
                if key not in self._kinds:
                    info = settings.info(index)
                    self._kinds[key] = ParamKind.of(
                        info, state[info.param], grad if key[1] else None
                    )
        return list(map(self._kinds.__getitem__, keys))

    def _warn_if_captured(self, reader: OperandReader) -> None:
        if reader in self._captured:
            warnings.warn(
                "the optimizer's state, parameters or options have changed since step() was "
                "captured in a CUDA graph; capture it again, or replays will use the old ones",
                RuntimeWarning,
                stacklevel=2,
            )


def is_observed(settings: Settings, state: AllState, index: int) -> bool:
    """Whether a parameter takes part in a step even without a gradient."""
    param, config = settings.params[index], settings.configs[settings.group_of(index)]
    return config.observer is not None and needs_state(param, state) and not param.is_meta


def _keys(
    settings: Settings, state: AllState, indices: Sequence[int], grads: list[Tensor] | None = None
) -> list[Hashable]:
    """Parameters with equal keys are alike in all that is checked, and in all that a kind holds."""
    params = list(map(settings.params.__getitem__, indices))
    configs = map(settings.configs.__getitem__, map(settings.group_of, indices))
    is_wrapped = has_wrappers(params)
    given = {WEIGHT: local_tensors(params) if is_wrapped else params}
    digests = Snapshot.of(given | ({GRAD: grads} if grads else {}), params, state).digests()
    specs = dtensor_specs(params) if is_wrapped else repeat(None)
    return list(zip(configs, digests, specs, strict=False))
