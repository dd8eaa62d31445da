"""Binds programs to the parameters that take a step, and keeps the runs that result in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from leanstep._backends import select_backend
from leanstep._backends.base import Integers, JobTable, Launch, Operands
from leanstep._backends.slices import FactorShape
from leanstep._backends.staging import RowLaunch, StagedLaunch
from leanstep._distributed.agreement import Agreement, Collective
from leanstep._distributed.partition import Partition
from leanstep._distributed.sums import ShardSums
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._ir.program import Program
from leanstep._offload.buckets import Buckets
from leanstep._offload.sweep import OffloadedSweep
from leanstep._schedule.control import StepConfig
from leanstep._schedule.stages import Action, Scope, Stage
from leanstep._schedule.step import Closing
from leanstep._state.params import GroupConfig
from leanstep._step.kinds import ParamKind, Route, Site
from leanstep._step.scalars import Scalars
from leanstep._step.settings import Hyperparameters
from leanstep._step.stages.split_blocks import SplitBlocks
from leanstep._torch.devices import control_device, upload
from leanstep._torch.tensors import Order

Run: TypeAlias = Callable[[Operands], object]


class BatchKey(NamedTuple):
    """All that a batch is built from. It does not say which parameters take part."""

    config: StepConfig
    group_configs: tuple[GroupConfig, ...]
    alike_groups: tuple[int, ...]
    """For each group, the first that has the same functions of matrices."""
    kinds: tuple[ParamKind, ...]
    groups: tuple[int, ...]
    """The place of each parameter's group among `group_configs`."""
    lr_ratios: tuple[float, ...]
    closing: Closing | None
    replicas: ProcessGroup | None
    """Ranks that must take the same step, although they share no DTensor."""
    buckets: Buckets | None
    """How gradients come back from the host, if they are offloaded."""


class Binder:
    """Each parameter has a job, in order. After those come the jobs of split blocks, if any."""

    scalars: Scalars

    def __init__(
        self, key: BatchKey, control: Site, partition: Partition, agreement: Agreement
    ) -> None:
        self.key, self.control, self.partition, self.agreement = key, control, partition, agreement
        places = {kind: place for place, kind in enumerate(dict.fromkeys(key.kinds))}
        self.distinct = list(places)
        self.kind_of = np.fromiter(map(places.__getitem__, key.kinds), np.int64, len(key.kinds))
        """For each parameter, the place of its kind in `distinct`."""
        is_split = any(kind.has_split_blocks for kind in places)
        self.split = SplitBlocks(key.kinds, agreement) if is_split else None
        self.groups = np.array(key.groups, dtype=np.int64)
        tensors = self.split.owners if self.split else np.arange(len(key.kinds))
        self.owners: Integers = np.array([tensors, self.groups[tensors], tensors * 0]).T
        """For each job and each `Scope`, which of the scalars' values is the job's."""

        self.chosen: Sequence[int] = range(len(key.kinds))
        """The parameters, in order, that stages are now being bound to."""
        self.has_waited = False
        """Whether a run waits until the ranks have compared their steps."""
        self.hyperparameters: Sequence[Hyperparameters] = ()
        """Those of each group, in the running step."""
        self.scratch: dict[str, list[Any]] = defaultdict(lambda: [None] * len(tensors))
        """Operands that stages own, for each job."""
        self.shared: dict[object, Any] = {}
        """What one stage leaves for the binding of a later one."""
        self.reading: list[Run] = []
        self.writing: list[Run] = []
        self.collectives: list[Collective] = []
        self.shard_sums: ShardSums | None = None
        if any(kind.sharding for kind in self.distinct):
            self.shard_sums = ShardSums([kind.sharding for kind in key.kinds], control.device)
            partition.refuse_overlap(self.shard_sums.ranks)

    @cached_property
    def factor_shapes(self) -> Integers:
        return np.array([FactorShape()] * len(self.owners))

    def add(self, run: Run, writes: bool = False, collectives: Iterable[Collective] = ()) -> None:
        """Runs keep their order, so all from the first that writes belong to `writing`."""
        (self.writing if writes or self.writing else self.reading).append(run)
        self.collectives += collectives

    def meet(self, groups: Iterable[ProcessGroup], same_parameters: bool = True) -> None:
        """Have ranks compare their steps by now, unless an earlier collective has done that."""
        for group in groups:
            if all(collective.group is not group for collective in self.collectives):
                call = partial(self.agreement.all_reduce, self.scalars.values.new_empty(0), group)
                meeting = Collective(group, self.control.device, same_parameters=same_parameters)
                self.add(ignoring_operands(call), collectives=[meeting])

    def jobs_by(
        self, key: Callable[[ParamKind], Any], of_all_jobs: bool = False
    ) -> dict[Any, Integers]:
        """The chosen jobs whose kinds have each key. Those with None are left out."""
        keys = list(map(key, self.distinct))
        tensors = self.owners[: None if of_all_jobs else len(self.kind_of), Scope.TENSOR]
        kinds, is_chosen = self.kind_of[tensors], np.ones(len(tensors), dtype=bool)
        if len(self.chosen) < len(self.kind_of):
            is_chosen = np.isin(tensors, self.chosen)
        found = (
            (own, (np.array([x == own for x in keys])[kinds] & is_chosen).nonzero()[0])
            for own in dict.fromkeys(keys)
            if own is not None
        )
        return {own: jobs for own, jobs in found if len(jobs)}

    def table(self, program: Program, jobs: Integers, slices: Integers | None = None) -> JobTable:
        """For a sweep over the whole of these jobs, or over their elements as `slices`."""
        places, starts = self.scalars.places(program.all_scalars, self.owners[jobs]), {}
        if slices is None and self.split:  # a split block reads its parameter's scalars
            slices = self.split.slices[jobs]
            starts = {b.name: self.split.starts(b.name)[jobs] for b in program.buffers}
            places[:, len(program.scalars) :] = self.scalars.places(program.results, jobs[:, None])
        elif slices is None:
            slices = np.array([kind.slice for kind in self.distinct])[self.kind_of[jobs]]
        table = JobTable(slices, jobs, places, starts)
        return replace(table, factor_shapes=self.factor_shapes[jobs]) if program.factors else table

    def sweep(self, stage: Stage, slices: Integers | None = None) -> None:
        """Parameters that have a program and a site in common share a launch."""

        def launch_of(kind: ParamKind) -> tuple[Program, Site] | None:
            site = kind.site.whole if slices is None else kind.site
            if stage.action is Action.FLAT_SWEEP:
                site = site._replace(route=Route.DIRECT)
            return (stage.work[kind.spec], site) if kind.spec in stage.work else None

        for (program, site), jobs in self.jobs_by(launch_of, of_all_jobs=True).items():
            table = self.table(program, jobs, None if slices is None else slices[jobs])
            kinds, orders = self.kind_of[self.owners[jobs, Scope.TENSOR]], []
            if site.route is Route.STRIDED:
                orders = [self.distinct[kind].order for kind in kinds]
            elif site.route is Route.DIRECT and stage.action is not Action.FLAT_SWEEP:
                matrices = np.array([kind.matrices for kind in self.distinct])[kinds]
                table = table.transposing(program, frozenset({WEIGHT, GRAD}), matrices)
            writes = bool(program.stores) and stage.action is not Action.SPILL
            self.add(bind_program(program, table, site, self.scalars, orders), writes)

    def each_tensor(self, stage: Stage) -> None:
        def launch_of(kind: ParamKind) -> tuple[Program, Site] | None:
            return (stage.work[kind.spec], kind.site.control) if kind.spec in stage.work else None

        for (program, site), jobs in self.jobs_by(launch_of).items():
            self._control(program, site, jobs, self.owners[jobs])

    def each_group(self, stage: Stage) -> None:
        jobs = np.arange(len(self.key.group_configs))
        self._control(_only(stage.work), self.control, jobs, np.array([jobs, jobs, jobs * 0]).T)

    def once(self, stage: Stage) -> None:
        """State of the whole step reads the numbers of the groups whose rules keep it."""
        program, configs = _only(stage.work), self.key.group_configs
        groups = [group for group, config in enumerate(configs) if config.step_state] or [0]
        names = [name for name in program.scalars if name in configs[groups[0]].hyperparameters]
        if names and len(groups) > 1:
            self.reading.insert(0, ignoring_operands(partial(self._check_equal, names, groups)))
        self._control(program, self.control, np.zeros(1, np.int64), np.array([[0, groups[0], 0]]))

    def _check_equal(self, names: Sequence[str], groups: Sequence[int]) -> None:
        for name in names:
            values = [self.hyperparameters[group][name] for group in groups]
            if len({x for x in values if not isinstance(x, Tensor)}) > 1:
                raise ValueError(
                    f"{name} acts on the whole step, so groups cannot differ in it: {values}"
                )

    def _control(self, program: Program, site: Site, jobs: Integers, owners: Integers) -> None:
        places = self.scalars.places(program.all_scalars, owners)
        table = JobTable(np.ones((len(jobs), 4), dtype=np.int64), jobs, places)
        self.add(bind_program(program, table, site, self.scalars), not program.only_reads)


def _only(work: Mapping[Any, Program]) -> Program:
    program, *others = {*work.values()}
    if others:
        raise ValueError("the rules of all groups must compute state of the whole step alike")
    return program


def ignoring_operands(call: Callable[[], object]) -> Run:
    return lambda _: call()


def bind_program(
    program: Program, jobs: JobTable, site: Site, scalars: Scalars, orders: Sequence[Order] = ()
) -> Run:
    """Compiles now, so that a failure comes before any weight has changed."""
    backend, device = select_backend(site.backend, site.device), site.device
    jobs = jobs if program.outputs else jobs.flattened(program)
    offloaded = site.offloaded & {buffer.name for buffer in program.buffers}
    if offloaded and site.route is not Route.ROWS:
        on_device = site._replace(offloaded=frozenset())
        bind = partial(bind_program, program, site=on_device, scalars=scalars)
        return OffloadedSweep(program, jobs, offloaded, device, scalars.values, bind)
    if site.route is Route.DIRECT:
        launch = backend.prepare(program, jobs, device)
    elif site.route is Route.ROWS:
        launch = RowLaunch(backend, program, replace(jobs, compact=frozenset({GRAD})), device)
    else:
        launch = StagedLaunch(backend, program, jobs, device, orders)
    if control_device(device) == scalars.values.device:
        return partial(launch.run, scalars=scalars.values)
    results = upload(jobs.places[:, len(program.scalars) :], torch.int64, scalars.values.device)
    return partial(_run_elsewhere, launch, control_device(device), scalars.values, results)


def _run_elsewhere(
    launch: Launch, device: torch.device, scalars: Tensor, results: Tensor, operands: Operands
) -> None:
    """One optimizer can span several devices, but its scalars are on one."""
    copy = scalars.to(device, non_blocking=True)
    launch.run(operands, copy)
    if results.numel():
        scalars[results] = copy.to(scalars.device)[results]
