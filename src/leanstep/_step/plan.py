"""The plan: a cache of what has been checked and prepared, which keeps no tensor alive.

Every step reads weights, gradients and state anew, and takes their fingerprints. What was found
out about a parameter is kept as a `ParamKind` under its fingerprints. So a tensor that has only
moved costs a new address, and one of a new kind costs one check.
"""

import math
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
from leanstep._offload.buckets import STAGING, Buckets, Staging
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

_GRAD = attrgetter("grad")
_OBSERVER = attrgetter("observer")
_BATCHES_KEPT = 8  # with experts, a few sets of kinds keep coming back


class Extension(Protocol):
    """What an optimizer adds to the stages that follow from its rule."""

    @property
    def replicas(self) -> ProcessGroup:
        """The ranks that must take the same step."""

    @property
    def closing(self) -> Closing | None: ...

    def operands(self, indices: list[int], settings: Settings, state: AllState, check: bool) -> Any:
        """The operands of `closing`, by name.

        `check` is true if a fingerprint has changed since the last step.
        """


class Part(NamedTuple):
    """One bucket of a step in backward."""

    indices: tuple[int, ...]
    is_first: bool


class PreparedStep(NamedTuple):
    batch: Batch
    operands: Operands
    indices: list[int]
    """The indices of the parameters that take the step."""
    present: list[bool]
    """For each parameter that could have taken the step, whether it has a gradient."""
    groups: slice
    written: list[Tensor]
    """The tensors whose version counters must be advanced, so that autograd knows of the writes."""


class _LastStep(NamedTuple):
    """A step's reader, which serves again while the situation and the fingerprints are the same."""

    situation: object
    """All that decides the step, apart from the fingerprints of its tensors."""
    fingerprints: bytes
    indices: list[int]
    reader: OperandReader


class Plan:
    """Prepares an optimizer's steps, and repeats only the checks whose inputs have changed."""

    def __init__(self, manager: StateManager, agreement: Agreement, step_state: StepState) -> None:
        self._manager = manager
        self._agreement = agreement
        self._step_state = step_state
        self._kinds: dict[Hashable, ParamKind] = {}
        self._conforming: set[Hashable] = set()
        """The keys, from `_keys`, of parameters whose state is known to fit their groups."""
        self._readers: dict[tuple[Sequence[int], BatchKey], OperandReader] = {}
        """The one that was used least recently comes first."""
        self._last: dict[Sequence[int], _LastStep] = {}
        """By the indices that the step was prepared for."""
        self._grouping: object = None
        """The bounds and configs of the groups at the last step on all parameters."""
        self._local_gradients = LocalGradients()
        # Only here does the plan keep tensors alive. A CUDA graph replays on fixed addresses, so
        # what it has captured must outlast it.
        self._captured: dict[OperandReader, Operands] = {}

    def prepare(
        self,
        settings: Settings,
        state: AllState,
        part: Part | None = None,
        extension: Extension | None = None,
    ) -> PreparedStep:
        """Check all that a step will touch, for every parameter or only for those of `part`.

        If the step is refused, the entries that were added to `state` are removed again.
        """
        count = len(state)
        try:
            groups = slice(0, len(settings.groups))
            if part is not None:
                only = part.indices
                if not settings.has_group_state:  # that is advanced for all groups at once
                    groups = slice(settings.group_of(only[0]), settings.group_of(only[-1]) + 1)
                params = [settings.params[index] for index in only]
                advances = part.is_first and settings.has_group_state
                return self._prepare(settings, state, only, params, groups, extension, advances)
            grouping = settings.bounds, settings.configs
            is_new = grouping != self._grouping or len(state) == 0
            if is_new:
                settings.refuse_duplicates()
                settings.apply_accum_dtype()
            everything = range(len(settings.params))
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
        """Give these parameters the state that their groups ask for, if they need state.

        Entries that were just `loaded` have been checked. So if one of them needs no change, the
        others with the same key are skipped.
        """
        indices = [index for index in indices if needs_state(settings.params[index], state)]
        keys = _keys(settings, state, indices)
        stale = {
            index: key
            for index, key in zip(indices, keys, strict=True)
            if key not in self._conforming
        }
        if stale or len(state) > len(indices):
            drop_blank_orphans(state, settings.params)
        offloaded = [index for index in stale if settings.configs[settings.group_of(index)].offload]
        with Reservation(still_to_pin(map(settings.info, offloaded), state)).active():
            self._conform_stale(settings, state, stale, loaded)
        self._conforming.update(_keys(settings, state, list(stale)))

    def _conform_stale(
        self, settings: Settings, state: AllState, stale: dict[int, Hashable], loaded: bool
    ) -> None:
        """Conform the parameters in `stale`, which maps their indices to their keys."""
        blanks: dict[Hashable, Entry] = {}  # new entries, which serve as models for further ones
        fits: dict[Hashable, bool] = {}  # whether the first loaded entry with a key was unchanged
        is_wrapped = bool(settings.partition.whole_groups())
        for index, key in stale.items():
            if fits.get(key):
                continue
            info = settings.info(index)
            is_new = not state.get(info.param)
            if is_new and key in blanks:
                state.setdefault(info.param, {}).update(self._manager.like(info, blanks[key], {}))
                continue
            self._manager.conform(info, state, settings.seed, copies=is_wrapped)
            if is_new and not info.offloaded:
                blanks[key] = state[info.param]
            if loaded and key not in fits:
                fits[key] = _keys(settings, state, [index]) == [key]

    def check(self, settings: Settings, state: AllState, indices: list[int]) -> list[ParamKind]:
        """Raise what a step on these parameters would raise, and return their kinds.

        The parameters need not have gradients yet.
        """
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
        """Forget the last steps on all sets of indices but these.

        In a mixture of experts, a step in backward has different buckets in every pass.
        """
        for chosen in self._last.keys() - set(used):
            del self._last[chosen]

    def forget(self) -> None:
        """Forget the last steps. Call this when the state is replaced as a whole."""
        self._grouping = None
        while self._last:
            _, last = self._last.popitem()
            self._warn_if_captured(last.reader)

    def _prepare(
        self,
        settings: Settings,
        state: AllState,
        chosen: Sequence[int],
        candidates: list[Tensor],
        groups: slice,
        extension: Extension | None,
        advances_groups: bool = True,
    ) -> PreparedStep:
        """Prepare a step for `candidates`, which are the parameters with the indices `chosen`.

        This runs at every step, so `map` and `compress` keep the loops over parameters in C.
        """
        # A candidate takes part if it has a gradient or an observer. Only one with a gradient is
        # stepped, and for the others the weight takes the gradient's place.
        params = stepped = candidates
        grads = list(map(_GRAD, params))
        present = taking = list(map(is_not, grads, repeat(None)))
        if not all(present):
            stepped = list(compress(params, present))
            if any(map(_OBSERVER, settings.configs)):
                taking = [
                    has_grad or is_observed(settings, state, index)
                    for has_grad, index in zip(present, chosen, strict=True)
                ]
                grads = [p if g is None else g for p, g in zip(params, grads, strict=True)]
            params = list(compress(params, taking))
            grads = list(compress(grads, taking))

        # Kernels need plain tensors, in place of DTensors and of offloaded gradients.
        weights = params
        specs = None
        if has_wrappers(params):
            weights = local_tensors(params)
            specs = dtensor_specs(params)
            infos = map(settings.info, compress(chosen, taking))
            grads = self._local_gradients.read(specs, grads, infos)
        staging = None
        if settings.offloads_gradients or StandIn in {*map(type, grads)}:
            has_sums = _can_reuse_sums(settings, self._step_state.last_loaded_scale)
            staging = Staging(params, grads, has_sums)
            grads = staging.grads
        buckets = staging.buckets if staging else None

        def take_snapshot(keys: Sequence[str], indices: list[int], check: bool) -> Snapshot:
            others = extension.operands(indices, settings, state, check) if extension else {}
            return Snapshot.of({WEIGHT: weights, GRAD: grads, **others}, params, state, keys)

        # The last step's reader serves again, unless the situation or a fingerprint has changed.
        closing = extension.closing if extension else None
        options = settings.of_groups(groups)
        stages = extension is None, closing, buckets, advances_groups
        situation = present, taking, specs, options, stages
        last = self._last.get(chosen)
        snapshot = None
        if last and last.situation == situation:
            snapshot = take_snapshot(last.reader.keys, last.indices, check=False)
        if last is None or snapshot is None or snapshot.fingerprints.tobytes() != last.fingerprints:
            del snapshot  # it must not keep alive any state that is about to be replaced
            if params:
                refuse_capture(params[0].device, "build its state and tables")
            if last:
                self._warn_if_captured(self._last.pop(chosen).reader)
            indices = list(compress(chosen, taking))
            has_grads = list(compress(present, taking))
            kinds = self._find_kinds(settings, state, indices, grads, has_grads)
            reader = self._find_reader(
                settings, chosen, groups, indices, kinds, extension, buckets, advances_groups
            )
            snapshot = take_snapshot(reader.keys, indices, check=True)
            last = _LastStep(situation, snapshot.fingerprints.tobytes(), indices, reader)
            self._last[chosen] = last

        # A tensor at a new address may be one that the user has put into the state.
        reader = last.reader
        has_moved = reader.has_moved(snapshot)
        if has_moved:
            self._warn_if_captured(reader)
            unguarded = reader.unguarded(snapshot)
            if unguarded:
                del snapshot  # for the same reason as above
                for place in unguarded:
                    self._manager.conform(settings.info(last.indices[place]), state, settings.seed)
                return self._prepare(
                    settings, state, chosen, candidates, groups, extension, advances_groups
                )

        batch = reader.batch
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
        advances_groups: bool,
    ) -> OperandReader:
        """The reader of a batch for parameters of these kinds, from the cache if it is there."""
        refuse_flat_pieces(settings, indices, kinds)
        group_numbers = list(map(settings.group_of, indices))
        key = BatchKey(
            config=settings.step,
            group_configs=tuple(settings.configs[groups]),
            alike_groups=settings.alike(groups),
            kinds=tuple(kinds),
            groups=tuple(group - groups.start for group in group_numbers),
            lr_ratios=tuple(map(settings.lr_ratio, indices, group_numbers)),
            closing=extension.closing if extension else None,
            replicas=extension.replicas if extension else None,
            buckets=buckets,
            advances_groups=advances_groups,
        )
        reader = self._readers.pop((chosen, key), None)
        if reader is None:
            reader = OperandReader(Batch(key, settings, self._agreement), self._manager)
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
        """The kind of each parameter. Those of a new kind are checked, and their state conformed.

        Where a gradient is not `present`, `grads` has the weight.
        """
        if any(config.accum_dtype for config in settings.configs):
            for index in indices:  # any of them may be a new parameter
                dtype = settings.configs[settings.group_of(index)].accum_dtype
                apply_accum_dtype([settings.params[index]], dtype)
        keys = list(zip(_keys(settings, state, indices, grads), present, strict=True))
        unknown = [place for place, key in enumerate(keys) if key not in self._kinds]
        if not unknown:
            return list(map(self._kinds.__getitem__, keys))

        checked = set()
        for place in unknown:
            if keys[place] not in checked:
                check_tensors(settings.info(indices[place]), grads[place])
                checked.add(keys[place])
        unknown_indices = [indices[place] for place in unknown]
        self.conform(settings, state, unknown_indices)
        for index in unknown_indices:
            entry = state[settings.params[index]]
            if MASTER_DTYPE in entry:
                restore_widened(settings.info(index), entry)

        # The keys depend on the state, which may just have changed.
        keys = list(zip(_keys(settings, state, indices, grads), present, strict=True))
        for key, index, grad, has_grad in zip(keys, indices, grads, present, strict=True):
            if key not in self._kinds:
                info = settings.info(index)
                self._kinds[key] = ParamKind.of(info, state[info.param], grad if has_grad else None)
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
    param = settings.params[index]
    config = settings.configs[settings.group_of(index)]
    return config.observer is not None and needs_state(param, state) and not param.is_meta


def _can_reuse_sums(settings: Settings, dynamic_scale: float) -> bool:
    """Whether a step can use the sums that were taken as gradients went to the host.

    Those are sums of gradients that still have the loss scale. Dividing them by a power of two is
    exact, but any other scale, or a clamp, changes what is summed.
    """
    scale: float = 1
    if settings.step.loss_scale == "fixed":
        scale = settings.options[0]["loss_scale"]
    elif settings.step.loss_scale == "dynamic":
        scale = dynamic_scale
    is_power_of_two = scale >= 1 and math.frexp(scale)[0] == 0.5
    return is_power_of_two and not any(config.transform.clamps for config in settings.configs)


def _keys(
    settings: Settings, state: AllState, indices: Sequence[int], grads: list[Tensor] | None = None
) -> list[Hashable]:
    """A key for each parameter, from its config, its sharding and the fingerprints of its tensors.

    Parameters with equal keys are alike in all that is checked, and in all that a kind holds.
    """
    params = list(map(settings.params.__getitem__, indices))
    configs: Iterable[Hashable] = map(settings.configs.__getitem__, map(settings.group_of, indices))
    if any(config.fp32_moments for config in settings.configs):
        infos = map(settings.info, indices)
        configs = [(info.config, info.config.moments_at(info.position)) for info in infos]
    is_wrapped = has_wrappers(params)
    given = {WEIGHT: local_tensors(params) if is_wrapped else params}
    if grads:
        given[GRAD] = grads
    digests = Snapshot.of(given, params, state).digests()
    specs = dtensor_specs(params) if is_wrapped else repeat(None)
    return list(zip(configs, digests, specs, strict=False))
