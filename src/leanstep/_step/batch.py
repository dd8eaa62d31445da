"""The stages of a step, bound to the parameters that take it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Operands
from leanstep._distributed.agreement import Agreement
from leanstep._formats.layout import choose_layout
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._ir.program import Program
from leanstep._ir.rule import SIZES
from leanstep._ir.values import Lines, Variable
from leanstep._offload.buckets import STAGING
from leanstep._schedule.control import (
    FOUND_INF,
    GRAD_NORM,
    LOSS_SCALE,
    LR_RATIO,
    MEASURES,
    SKIP,
    SQUARES,
)
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Action, Reduce, Scope, Stage, summed_name
from leanstep._schedule.step import schedule
from leanstep._schedule.trace import KernelSpec
from leanstep._state.params import STEP
from leanstep._step.binder import BatchKey, Binder
from leanstep._step.kinds import ParamKind, Route, Site, spec_of
from leanstep._step.results import StepResult
from leanstep._step.scalars import Names, Scalars
from leanstep._step.settings import SHARED_NUMBERS, Hyperparameters, Settings
from leanstep._step.stages.lines.binding import bind_line_sums, bind_lines
from leanstep._step.stages.matrices import bind_matrices
from leanstep._step.stages.reduce import bind_reduce
from leanstep._torch.devices import CPU, control_device, upload, upload_into

_STEP_INPUTS = (LOSS_SCALE, FOUND_INF)
_SIZES = tuple(SIZES.values())
_BINDINGS: dict[Action, Callable[[Binder, Stage], None]] = {
    Action.LINES: bind_lines,
    Action.SPILL: Binder.sweep,
    Action.MATRICES: bind_matrices,
    Action.LINE_SUMS: bind_line_sums,
    Action.SWEEP: Binder.sweep,
    Action.FLAT_SWEEP: Binder.sweep,
    Action.EACH_TENSOR: Binder.each_tensor,
    Action.EACH_GROUP: Binder.each_group,
    Action.ONCE: Binder.once,
}
_CONTROL_SCOPES = {
    Action.EACH_TENSOR: Scope.TENSOR,
    Action.EACH_GROUP: Scope.GROUP,
    Action.ONCE: Scope.STEP,
}


class Batch:
    """Takes the step of some parameters, and holds none of their tensors.

    Making a batch takes no collective, so each rank can make one whenever it needs to.
    """

    def __init__(self, key: BatchKey, settings: Settings, agreement: Agreement) -> None:
        kinds = list(dict.fromkeys(key.kinds))
        self.binder = Binder(key, _control_site(kinds, settings), settings.partition, agreement)
        self.device = self.binder.control.device
        """Where the scalars are, and where decisions about the whole step are taken."""
        self.offloads = any(kind.site.offloaded for kind in kinds)

        present_specs = [kind.spec for kind in kinds]
        specs = tuple(dict.fromkeys([*present_specs, *_absent_specs(key, settings)]))
        all_rounds = [rounds_of(spec, key.config) for spec in specs]
        if any(rounds.needs_all_tensors for rounds in all_rounds):
            settings.partition.require("to sum over all tensors")
        clipping = tuple(config.transform.clips for config in key.group_configs)
        groups = tuple(dict.fromkeys(key.group_specs))
        stages = schedule(specs, key.config, clipping, key.closing, groups, key.advances_groups)

        names = {name: None for config in key.group_configs for name in config.hyperparameters}
        self._names = (*SHARED_NUMBERS, *names)
        """The names of the numbers that each group passes to the step."""
        reads_sizes = any(rounds.reads_sizes for rounds in all_rounds)
        self.binder.scalars = self._make_scalars(stages, reads_sizes)
        self.result = self._make_result()

        self._spills: list[tuple[str, int, ParamKind, torch.dtype]] = []
        """The tensors that a step allocates for values that one stage leaves for a later one."""
        if any(rounds.spills for rounds in all_rounds):
            for job, kind in enumerate(key.kinds):
                for name, dtype in rounds_of(kind.spec, key.config).spills.items():
                    self._spills.append((name, job, kind, dtype))
        self._bind(stages)
        self.scratch = Operands.of(self.binder.scratch)

    def _make_scalars(self, stages: Sequence[Stage | Reduce], reads_sizes: bool) -> Scalars:
        """Lay out the step's inputs and results, and fill in the inputs that never change."""
        binder = self.binder
        key = binder.key
        runs = [
            (Scope.TENSOR, (LR_RATIO,)),
            (Scope.TENSOR, _SIZES),
            (Scope.GROUP, self._names),
            (Scope.STEP, _STEP_INPUTS),
            *_results(stages),
        ]
        counts = len(binder.owners), len(key.group_configs), 1
        scalars = Scalars(runs, counts, self.device)
        upload_into(scalars.matrix((LR_RATIO,))[: len(key.kinds)], key.lr_ratios)
        if reads_sizes:
            sizes = np.array([_sizes(kind) for kind in binder.distinct]).reshape(-1, 3)
            upload_into(scalars.matrix(_SIZES)[: len(key.kinds)], sizes[binder.kind_of])
        return scalars

    def _make_result(self) -> StepResult:
        key = self.binder.key
        scalars = self.binder.scalars
        result = StepResult(scalars.of_step(SKIP), scalars.of_step(GRAD_NORM))
        if not key.config.measures:
            return result
        is_measured = [
            bool(kind.spec.rule) and key.config.measures_gradient(kind.spec.transform)
            for kind in key.kinds
        ]
        squares = scalars.matrix(SQUARES)[: len(key.kinds)]
        return result._replace(squares=squares, is_measured=is_measured)

    def _bind(self, stages: Sequence[Stage | Reduce]) -> None:
        binder = self.binder
        if binder.key.replicas:
            binder.meet([binder.key.replicas])
        if binder.split:
            binder.add(binder.split.gather, collectives=binder.split.collectives)
        buckets = binder.key.buckets
        first = 0
        if buckets and buckets.has_sums:
            self._bind_known_sums(stages[0], buckets.is_on_host)
            first = 1
        for phase in _phases(stages, first):
            self._bind_phase(stages, phase)
        if binder.split:
            binder.add(binder.split.write_back, writes=True)

    def _bind_phase(self, stages: Sequence[Stage | Reduce], phase: list[int]) -> None:
        """Bind the stages whose places are in `phase`.

        With offloaded gradients, stages for single tensors run a bucket at a time if they read
        gradients or compute values for rows and columns.
        """
        binder = self.binder
        programs = list(_programs(stages[place] for place in phase))
        buffers = [buffer for program in programs for buffer in program.buffers]
        outputs = [output for program in programs for output in program.outputs]
        reads_gradients = any(buffer.name == GRAD for buffer in buffers)
        has_lines = any(isinstance(output, Lines) for output in outputs)

        buckets = binder.key.buckets
        if buckets and _is_for_tensors(stages[phase[0]]) and (reads_gradients or has_lines):
            bounds = buckets.bounds
            fetches = reads_gradients
        else:
            bounds = (0, len(binder.key.kinds))
            fetches = False
        for bucket, (start, stop) in enumerate(pairwise(bounds)):
            binder.chosen = range(start, stop)
            if fetches:
                binder.add(partial(_fetch, bucket))
            for place in phase:
                self._bind_stage(stages[place], stages[place:])

    def _bind_stage(self, stage: Stage | Reduce, rest: Sequence[Stage | Reduce]) -> None:
        """Bind one stage to the chosen parameters. `rest` has the stages from this one on."""
        binder = self.binder
        if isinstance(stage, Reduce):
            bind_reduce(binder, stage)
            return
        later_reduces = [later for later in rest if isinstance(later, Reduce)]
        if later_reduces and _writes_weights(stage):
            # No weight may change before the ranks have compared their steps.
            if binder.shard_sums:
                binder.meet(binder.shard_sums.groups)
            if binder.partition.group and any(later.spans_partitions for later in later_reduces):
                binder.meet([binder.partition.group], same_parameters=False)
        _BINDINGS[stage.action](binder, stage)

    def _bind_known_sums(self, measuring: Any, is_on_host: Sequence[bool]) -> None:
        """Bind the stage that measures gradients, for a step that can reuse earlier sums.

        Gradients on the host were measured on their way there, so only the others are swept.
        """
        binder = self.binder
        binder.chosen = [place for place, is_known in enumerate(is_on_host) if not is_known]
        binder.sweep(measuring)
        known = [
            place
            for place, kind in enumerate(binder.key.kinds)
            if is_on_host[place] and kind.spec in measuring.work
        ]
        if known:
            rows = upload(known, torch.int64, self.device)
            sums = binder.scalars.matrix(MEASURES)
            scale = binder.scalars.of_step(LOSS_SCALE) if binder.key.config.loss_scale else None
            binder.add(partial(_copy_sums, sums, rows, known, scale))

    def read(
        self,
        operands: Operands,
        groups: Sequence[Hyperparameters],
        inputs: Sequence[float | Tensor],
    ) -> Operands:
        """Run the stages that change no weight and no state, and return the operands for `write`.

        `inputs`, if any, are the loss scale and whether a GradScaler has found an inf.
        """
        binder = self.binder
        names = self._names
        binder.hyperparameters = groups
        # A group passes 0.0 for a name that it lacks. `map` keeps this hot loop in C.
        binder.scalars.fill(names, [[*map(group.get, names, repeat(0.0))] for group in groups])
        if inputs:
            binder.scalars.fill(_STEP_INPUTS, [inputs])
        if self._spills:
            operands = operands.beside(self._allocate_spills())
        for run in binder.reading:
            run(operands)
        return operands

    def _allocate_spills(self) -> Operands:
        spills: dict[str, list[Any]] = {}
        for name, job, kind, dtype in self._spills:
            if name not in spills:
                spills[name] = [None] * len(self.binder.owners)
            spills[name][job] = torch.zeros(kind.local_shape, dtype=dtype, device=kind.site.device)
        return Operands.of(spills)

    def write(self, operands: Operands) -> None:
        """Run the stages that `read` has left."""
        for run in self.binder.writing:
            run(operands)


def _absent_specs(key: BatchKey, settings: Settings) -> Iterator[KernelSpec]:
    """Yield the spec of a made-up parameter for each group whose rule sums over all tensors.

    A rank of a partition must join those sums even if none of its parameters has a gradient.
    """
    if not settings.partition.group:
        return
    for config in dict.fromkeys(key.group_configs):
        layout = choose_layout(
            (2, 2), torch.float32, config.rule, ("fp32", "fp32"), 32, config.observer
        )
        spec = spec_of(config, config.rule, layout, torch.float32, Variable(STEP, "int64"))
        if rounds_of(spec, key.config).needs_all_tensors:
            yield spec


def _sizes(kind: ParamKind) -> tuple[int, int, int]:
    """The number of elements in a row, in a column and in the tensor, in the order of `SIZES`."""
    count, height, width = kind.spec.layout.state.geometry.matrices(kind.shape)
    return width, height, count * height * width


def _phases(stages: Sequence[Stage | Reduce], first: int) -> list[list[int]]:
    """Divide the places of the stages, from `first` on, into phases.

    The stages of a phase are either all for single tensors, or all for groups or the whole step.
    Stage 0, which measures gradients, is a phase by itself: measuring ends before a rule begins.
    """

    def phase_key(place: int) -> tuple[bool, bool]:
        return place == 0, _is_for_tensors(stages[place])

    return [list(places) for _, places in groupby(range(first, len(stages)), phase_key)]


def _is_for_tensors(stage: Stage | Reduce) -> bool:
    """Whether the stage works on each tensor by itself, and not on groups or the whole step."""
    if isinstance(stage, Reduce):
        return stage.scope is Scope.TENSOR
    return _CONTROL_SCOPES.get(stage.action, Scope.TENSOR) is Scope.TENSOR


def _programs(stages: Iterable[Stage | Reduce]) -> Iterator[Program]:
    for stage in stages:
        if isinstance(stage, Reduce):
            continue
        for work in stage.work.values():
            if isinstance(work, Program):
                yield work
            else:
                yield work.before
                yield work.after


def _writes_weights(stage: Stage) -> bool:
    return any(buffer.name == WEIGHT for program in _programs([stage]) for buffer in program.stores)


def _fetch(bucket: int, operands: Any) -> None:
    operands.tensors[STAGING].fetch(bucket)


def _copy_sums(
    target: Tensor, rows: Tensor, places: list[int], scale: Tensor | None, operands: Any
) -> None:
    """Write the known sums of squares of offloaded gradients, unscaled, to `rows` of `target`."""
    sums = operands.tensors[STAGING].sums(places, target.device)
    target[rows] = sums if scale is None else sums / scale**2


def _results(stages: Sequence[Stage | Reduce]) -> Iterator[tuple[Scope, Names]]:
    """Yield the scope and the names of the scalars that each stage writes.

    A sweep needs no entry, since it writes the scalars of the reduce that follows it.
    """
    for stage in stages:
        if isinstance(stage, Reduce):
            yield stage.scope, tuple(summed_name(name, stage.scope) for name in stage.names)
        elif stage.action in _CONTROL_SCOPES:
            program = next(iter(stage.work.values()))
            yield _CONTROL_SCOPES[stage.action], program.results


def _control_site(kinds: Sequence[ParamKind], settings: Settings) -> Site:
    """Where the scalars are kept, and where decisions about the whole step are taken.

    That is the CPU if it has any of the parameters, since it would have to wait for scalars that
    were on a GPU. Otherwise it is the device of the first parameter.
    """
    sites = [kind.site.control for kind in kinds]
    for site in sites:
        if site.device == CPU:
            return site
    if sites:
        return sites[0]
    # Without a gradient, a rank must still join the reductions on the device that the others use.
    device = control_device(settings.params[0].device) if settings.params else CPU
    return Site("auto", device, Route.DIRECT)
