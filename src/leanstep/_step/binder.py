"""Binds programs to the parameters that take a step, and keeps the resulting runs in order."""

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
from leanstep._schedule.groups import GroupSpec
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
"""A prepared piece of a step, which is called with the step's operands."""


class BatchKey(NamedTuple):
    """All that a batch is built from. It says what kinds the parameters are, not which they are."""

    config: StepConfig
    group_configs: tuple[GroupConfig, ...]
    alike_groups: tuple[int, ...]
    """For each group, the first group that has the same functions of matrices."""
    kinds: tuple[ParamKind, ...]
    groups: tuple[int, ...]
    """The place of each parameter's group among `group_configs`."""
    lr_ratios: tuple[float, ...]
    closing: Closing | None
    replicas: ProcessGroup | None
    """Ranks that must take the same step, although they share no DTensor."""
    buckets: Buckets | None
    """How gradients come back from the host, if they are offloaded."""
    advances_groups: bool
    """Whether the batch advances the groups' state. Of a step in backward, the first part does."""

    @property
    def group_specs(self) -> list[GroupSpec]:
        return [GroupSpec(config.rule, config.hyperparameters) for config in self.group_configs]


class Binder:
    """Turns the stages of a step into runs, which it collects in `reading` and `writing`.

    Each parameter has a job, in order. After those come the jobs of split blocks, if any.
    """

    scalars: Scalars

    def __init__(
        self, key: BatchKey, control: Site, partition: Partition, agreement: Agreement
    ) -> None:
        self.key = key
        self.control = control
        """Where the scalars are, and where programs for groups and for the whole step run."""
        self.partition = partition
        self.agreement = agreement
        self.distinct = list(dict.fromkeys(key.kinds))
        """The kinds of the parameters, without repeats."""
        places = {kind: place for place, kind in enumerate(self.distinct)}
        self.kind_of = np.fromiter(map(places.__getitem__, key.kinds), np.int64, len(key.kinds))
        """For each parameter, the place of its kind in `distinct`."""
        is_split = any(kind.has_split_blocks for kind in self.distinct)
        self.split = SplitBlocks(key.kinds, agreement) if is_split else None
        self.groups = np.array(key.groups, dtype=np.int64)
        tensors = self.split.owners if self.split else np.arange(len(key.kinds))
        self.owners: Integers = np.array([tensors, self.groups[tensors], np.zeros_like(tensors)]).T
        """For each job, its row of the scalars in each `Scope`: its tensor, its group, and 0."""

        self.chosen: Sequence[int] = range(len(key.kinds))
        """The parameters, in order, that stages are now being bound to."""
        self.has_waited = False
        """Whether a run has been added that waits until the ranks have compared their steps."""
        self.hyperparameters: Sequence[Hyperparameters] = ()
        """The hyperparameters of each group in the running step."""
        self.scratch: dict[str, list[Any]] = defaultdict(lambda: [None] * len(tensors))
        """The operands that belong to the stages: by name, a tensor or None for each job."""
        self.shared: dict[object, Any] = {}
        """What the binding of one stage leaves for the binding of a later one."""
        self.reading: list[Run] = []
        """The first runs of the step, which change no weight and no state."""
        self.writing: list[Run] = []
        """The remaining runs."""
        self.collectives: list[Collective] = []
        self.shard_sums: ShardSums | None = None
        if any(kind.sharding for kind in self.distinct):
            self.shard_sums = ShardSums([kind.sharding for kind in key.kinds], control.device)
            partition.refuse_overlap(self.shard_sums.ranks)

    @cached_property
    def factor_shapes(self) -> Integers:
        """The `FactorShape` of each job. The stages for rows and columns fill them in."""
        return np.array([FactorShape()] * len(self.owners))

    def add(self, run: Run, writes: bool = False, collectives: Iterable[Collective] = ()) -> None:
        """Append a run to the step, and note the collectives that it makes.

        Runs keep their order, so the first run that writes and all after it go into `writing`.
        """
        if writes or self.writing:
            self.writing.append(run)
        else:
            self.reading.append(run)
        self.collectives += collectives

    def meet(self, groups: Iterable[ProcessGroup], same_parameters: bool = True) -> None:
        """Make sure that the ranks of each group have compared their steps by this point.

        They do so in their first collective, so a group that has had none gets an empty one.
        """
        for group in groups:
            if all(collective.group is not group for collective in self.collectives):
                call = partial(self.agreement.all_reduce, self.scalars.values.new_empty(0), group)
                meeting = Collective(group, self.control.device, same_parameters=same_parameters)
                self.add(ignoring_operands(call), collectives=[meeting])

    def jobs_by(
        self, key: Callable[[ParamKind], Any], with_split_blocks: bool = False
    ) -> dict[Any, Integers]:
        """Group the chosen parameters' jobs by the `key` of their kind, unless that is None."""
        parameter_count = len(self.kind_of)
        tensors = self.owners[:, Scope.TENSOR]
        if not with_split_blocks:
            tensors = tensors[:parameter_count]
        if len(self.chosen) < parameter_count:
            is_chosen = np.isin(tensors, self.chosen)
        else:
            is_chosen = np.ones(len(tensors), dtype=bool)
        kind_of_job = self.kind_of[tensors]
        keys = [key(kind) for kind in self.distinct]
        grouped = {}
        for wanted in dict.fromkeys(keys):
            if wanted is None:
                continue
            kind_matches = np.array([found == wanted for found in keys])
            jobs = (kind_matches[kind_of_job] & is_chosen).nonzero()[0]
            if len(jobs):
                grouped[wanted] = jobs
        return grouped

    def table(self, program: Program, jobs: Integers, slices: Integers | None = None) -> JobTable:
        """The table for a sweep over all elements of `jobs`, seen as `slices` if given."""
        places = self.scalars.places(program.all_scalars, self.owners[jobs])
        starts = {}
        if slices is None and self.split:
            slices = self.split.slices[jobs]
            for buffer in program.buffers:
                starts[buffer.name] = self.split.starts(buffer.name)[jobs]
            # A split block reads its parameter's scalars, but has a row for its results.
            places[:, len(program.scalars) :] = self.scalars.places(program.results, jobs[:, None])
        elif slices is None:
            slices = np.array([kind.slice for kind in self.distinct])[self.kind_of[jobs]]
        table = JobTable(slices, jobs, places, starts)
        if program.factors:
            table = replace(table, factor_shapes=self.factor_shapes[jobs])
        return table

    def sweep(self, stage: Stage, slices: Integers | None = None) -> None:
        """Bind a stage that runs once for each element of the chosen parameters.

        Parameters that have a program and a site in common share a launch.
        """

        def launch_of(kind: ParamKind) -> tuple[Program, Site] | None:
            if kind.spec not in stage.work:
                return None
            site = kind.site.whole if slices is None else kind.site
            if stage.action is Action.FLAT_SWEEP:
                site = site._replace(route=Route.DIRECT)
            return stage.work[kind.spec], site

        for (program, site), jobs in self.jobs_by(launch_of, with_split_blocks=True).items():
            table = self.table(program, jobs, None if slices is None else slices[jobs])
            kinds = self.kind_of[self.owners[jobs, Scope.TENSOR]]
            orders = []
            if site.route is Route.STRIDED:
                orders = [self.distinct[kind].order for kind in kinds]
            elif site.route is Route.DIRECT and stage.action is not Action.FLAT_SWEEP:
                matrices = np.array([kind.matrices for kind in self.distinct])[kinds]
                table = table.transposing(program, frozenset({WEIGHT, GRAD}), matrices)
            writes = bool(program.stores) and stage.action is not Action.SPILL
            self.add(bind_program(program, table, site, self.scalars, orders), writes)

    def each_tensor(self, stage: Stage) -> None:
        """Bind a stage that runs once for each chosen parameter."""

        def launch_of(kind: ParamKind) -> tuple[Program, Site] | None:
            if kind.spec not in stage.work:
                return None
            return stage.work[kind.spec], kind.site.control

        for (program, site), jobs in self.jobs_by(launch_of).items():
            self._bind_control(program, site, jobs, self.owners[jobs])

    def each_group(self, stage: Stage) -> None:
        """Bind a stage that runs once for each group that it has work for.

        Work under the key None is for all groups.
        """
        has_work = [None in stage.work or spec in stage.work for spec in self.key.group_specs]
        jobs = np.flatnonzero(has_work)
        owners = np.array([jobs, jobs, np.zeros_like(jobs)]).T
        self._bind_control(_only_program(stage.work), self.control, jobs, owners)

    def once(self, stage: Stage) -> None:
        """Bind a stage that runs once for the whole step.

        It reads hyperparameters from the first group whose rule keeps state of the whole step.
        Every step checks that the other such groups have the same values.
        """
        program = _only_program(stage.work)
        configs = self.key.group_configs
        groups = [group for group, config in enumerate(configs) if config.step_state]
        first = groups[0] if groups else 0
        names = [name for name in program.scalars if name in configs[first].hyperparameters]
        if names and len(groups) > 1:
            self.reading.insert(0, ignoring_operands(partial(self._check_equal, names, groups)))
        self._bind_control(program, self.control, np.zeros(1, np.int64), np.array([[0, first, 0]]))

    def _check_equal(self, names: Sequence[str], groups: Sequence[int]) -> None:
        for name in names:
            values = [self.hyperparameters[group][name] for group in groups]
            if len({value for value in values if not isinstance(value, Tensor)}) > 1:
                raise ValueError(
                    f"{name} acts on the whole step, so groups cannot differ in it: {values}"
                )

    def _bind_control(self, program: Program, site: Site, jobs: Integers, owners: Integers) -> None:
        """Bind a program that computes single numbers for each job, and visits no elements."""
        places = self.scalars.places(program.all_scalars, owners)
        table = JobTable(np.ones((len(jobs), 4), dtype=np.int64), jobs, places)
        self.add(bind_program(program, table, site, self.scalars), writes=not program.only_reads)


def _only_program(work: Mapping[Any, Program]) -> Program:
    program, *others = set(work.values())
    if others:
        raise ValueError("the rules of all groups must compute state of the whole step alike")
    return program


def ignoring_operands(call: Callable[[], object]) -> Run:
    return lambda _: call()


def bind_program(
    program: Program, jobs: JobTable, site: Site, scalars: Scalars, orders: Sequence[Order] = ()
) -> Run:
    """Return the run of `program` over `jobs`.

    The program is compiled now, so that a failure comes before any weight has changed.
    """
    device = site.device
    backend = select_backend(site.backend, device)
    if not program.outputs:
        jobs = jobs.flattened(program)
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
    """Run a launch with a copy of the scalars on `device`, and bring its `results` back.

    An optimizer's parameters can lie on several devices, but its scalars are on one.
    """
    copy = scalars.to(device, non_blocking=True)
    launch.run(operands, copy)
    if results.numel():
        scalars[results] = copy.to(scalars.device)[results]
