"""The stages of a step, bound to the parameters that take it."""

from collections.abc import Callable, Iterator, Sequence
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
from leanstep._step.stages.lines import bind_line_sums, bind_lines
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
_CONTROLS = {
    Action.EACH_TENSOR: Scope.TENSOR,
    Action.EACH_GROUP: Scope.GROUP,
    Action.ONCE: Scope.STEP,
}


class Batch:
    """Steps some parameters, and holds none of their tensors.

    Making it takes no collective, so each rank does that whenever it needs to.
    """

    def __init__(self, key: BatchKey, settings: Settings, agreement: Agreement) -> None:
        kinds = list(dict.fromkeys(key.kinds))
        self.binder = binder = Binder(
            key, _control_site(kinds, settings), settings.partition, agreement
        )
        self.device = binder.control.device
        """Where the scalars are, and where decisions about the whole step are taken."""
        self.offloads = any(kind.site.offloaded for kind in kinds)
        specs = tuple(
            dict.fromkeys([*(kind.spec for kind in kinds), *_absent_specs(key, settings)])
        )
        rounds = [rounds_of(spec, key.config) for spec in specs]
        if any(own.needs_all for own in rounds):
            settings.partition.require("to sum over all tensors")
        clipping = tuple(config.transform.clips for config in key.group_configs)
        stages = schedule(specs, key.config, clipping, key.closing)

        names = {name: None for config in key.group_configs for name in config.hyperparameters}
        self._names = (*SHARED_NUMBERS, *names)
        inputs = [(Scope.TENSOR, (LR_RATIO,)), (Scope.TENSOR, _SIZES), (Scope.GROUP, self._names)]
        runs = [*inputs, (Scope.STEP, _STEP_INPUTS), *_results(stages)]
        counts = len(binder.owners), len(key.group_configs), 1
        binder.scalars = scalars = Scalars(runs, counts, self.device)
        upload_into(scalars.matrix((LR_RATIO,))[: len(key.kinds)], key.lr_ratios)
        if any(own.reads_sizes for own in rounds):
            sizes = np.array([_sizes(kind) for kind in kinds]).reshape(-1, 3)[binder.kind_of]
            upload_into(scalars.matrix(_SIZES)[: len(key.kinds)], sizes)
        self.result = StepResult(scalars.of_step(SKIP), scalars.of_step(GRAD_NORM))
        if key.config.measures:
            specs_ = (kind.spec for kind in key.kinds)
            measured = [bool(x.rule) and key.config.measures_gradient(x.transform) for x in specs_]
            squares = scalars.matrix(SQUARES)[: len(key.kinds)]
            self.result = self.result._replace(squares=squares, is_measured=measured)

        self._spills = [
            (name, job, kind, dtype)
            for job, kind in enumerate(key.kinds if any(own.spills for own in rounds) else ())
            for name, dtype in rounds_of(kind.spec, key.config).spills.items()
        ]
        self._bind(stages)
        self.scratch = Operands.of(binder.scratch)

    def _bind(self, stages: Sequence[Stage | Reduce]) -> None:
        binder = self.binder
        binder.meet([binder.key.replicas] if binder.key.replicas else [])
        if binder.split:
            binder.add(binder.split.gather, collectives=binder.split.collectives)
        everything, buckets = binder.chosen, binder.key.buckets
        if buckets and buckets.has_sums:
            self._bind_known_sums(stages[0], buckets.is_on_host)
        first = int(bool(buckets and buckets.has_sums))
        # Stages for single tensors run a bucket at a time. Measuring ends before a rule begins.
        runs = groupby(
            range(first, len(stages)), lambda n: _is_for_tensors(stages[n]) * (1 + (n > 0))
        )
        for is_for_tensors, own in ((key, list(own)) for key, own in runs):
            work = [
                x for n in own if isinstance(stage := stages[n], Stage) for x in _programs(stage)
            ]
            fetches = any(buffer.name == GRAD for program in work for buffer in program.buffers)
            has_lines = any(isinstance(key, Lines) for program in work for key in program.outputs)
            is_divided = buckets and is_for_tensors and (fetches or has_lines)
            bounds = buckets.bounds if buckets and is_divided else (0, len(everything))
            for bucket, ends in enumerate(pairwise(bounds)):
                binder.chosen = range(*ends)
                if is_divided and fetches:
                    binder.add(partial(_fetch, bucket))
                for place in own:
                    self._bind_stage(stages[place], stages[place:])
        if binder.split:
            binder.add(binder.split.write_back, writes=True)

    def _bind_stage(self, stage: Stage | Reduce, rest: Sequence[Stage | Reduce]) -> None:
        binder, later = self.binder, [x for x in rest if isinstance(x, Reduce)]
        if isinstance(stage, Reduce):
            bind_reduce(binder, stage)
            return
        if later and any(x.name == WEIGHT for program in _programs(stage) for x in program.stores):
            # No weight may change before the ranks have compared their steps.
            binder.meet(binder.shard_sums.groups if binder.shard_sums else [])
            if binder.partition.group and any(x.spans_partitions for x in later):
                binder.meet([binder.partition.group], same_parameters=False)
        _BINDINGS[stage.action](binder, stage)

    def _bind_known_sums(self, measuring: Any, is_on_host: Sequence[bool]) -> None:
        """Gradients on the host were measured on their way there, so only the others are swept."""
        binder = self.binder
        binder.chosen = [place for place, is_known in enumerate(is_on_host) if not is_known]
        binder.sweep(measuring)
        kinds = enumerate(binder.key.kinds)
        if known := [n for n, kind in kinds if is_on_host[n] and kind.spec in measuring.work]:
            rows, sums = upload(known, torch.int64, self.device), binder.scalars.matrix(MEASURES)
            scale = binder.scalars.of_step(LOSS_SCALE) if binder.key.config.loss_scale else None
            binder.add(partial(_copy_sums, sums, rows, known, scale))

    def read(
        self,
        operands: Operands,
        groups: Sequence[Hyperparameters],
        inputs: Sequence[float | Tensor],
    ) -> Operands:
        """Run the stages that change no tensor, and give the operands for `write`.

        `inputs`, if any, are the loss scale and whether a GradScaler has found an inf.
        """
        binder, names = self.binder, self._names
        binder.hyperparameters = groups
        binder.scalars.fill(names, [[*map(group.get, names, repeat(0.0))] for group in groups])
        if inputs:
            binder.scalars.fill(_STEP_INPUTS, [inputs])
        if self._spills:
            spills: dict[str, list[Any]] = {x[0]: [None] * len(binder.owners) for x in self._spills}
            for name, job, kind, dtype in self._spills:
                spills[name][job] = torch.zeros(
                    kind.local_shape, dtype=dtype, device=kind.site.device
                )
            operands = operands.beside(Operands.of(spills))
        for run in binder.reading:
            run(operands)
        return operands

    def write(self, operands: Operands) -> None:
        """Run the other stages."""
        for run in self.binder.writing:
            run(operands)


def _absent_specs(key: BatchKey, settings: Settings) -> Iterator[KernelSpec]:
    """A rank must join the sums over all tensors even if none of its own has a gradient."""
    for config in dict.fromkeys(key.group_configs) if settings.partition.group else ():
        layout = choose_layout(
            (2, 2), torch.float32, config.rule, ("fp32", "fp32"), 32, config.observer
        )
        spec = spec_of(config, config.rule, layout, torch.float32, Variable(STEP, "int64"))
        if rounds_of(spec, key.config).needs_all:
            yield spec


def _sizes(kind: ParamKind) -> tuple[int, int, int]:
    """In the order of `SIZES`."""
    count, height, width = kind.spec.layout.state.geometry.matrices(kind.shape)
    return width, height, count * height * width


def _is_for_tensors(stage: Stage | Reduce) -> bool:
    scope = stage.scope if isinstance(stage, Reduce) else _CONTROLS.get(stage.action, Scope.TENSOR)
    return scope is Scope.TENSOR


def _programs(stage: Stage) -> Iterator[Program]:
    for work in stage.work.values():
        yield from [work] if isinstance(work, Program) else (work.before, work.after)


def _fetch(bucket: int, operands: Any) -> None:
    operands.tensors[STAGING].fetch(bucket)


def _copy_sums(
    target: Tensor, rows: Tensor, places: list[int], scale: Tensor | None, operands: Any
) -> None:
    sums = operands.tensors[STAGING].sums(places, target.device)
    target[rows] = sums if scale is None else sums / scale**2


def _results(stages: Sequence[Stage | Reduce]) -> Iterator[tuple[Scope, Names]]:
    """The scalars that the stages write. A sweep's are those of the reduce that follows it."""
    for stage in stages:
        if isinstance(stage, Reduce):
            yield stage.scope, tuple(summed_name(name, stage.scope) for name in stage.names)
        elif stage.action in _CONTROLS:
            yield _CONTROLS[stage.action], next(iter(stage.work.values())).results


def _control_site(kinds: Sequence[ParamKind], settings: Settings) -> Site:
    """The CPU if it has parameters, since it would have to wait for scalars on a GPU."""
    sites = [kind.site.control for kind in kinds]
    if sites:
        return min(sites, key=lambda site: site.device != CPU)
    # Without a gradient, a rank must still join the reductions on the device that the others use.
    device = control_device(settings.params[0].device) if settings.params else CPU
    return Site("auto", device, Route.DIRECT)
