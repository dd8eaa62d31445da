"""The stages of a step, bound to the parameters that take it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from leanstep._backends.base import Integers, JobTable, Operands
from leanstep._backends.devices import CPU, control_device, upload_into
from leanstep._distributed.agreement import Agreement, Collective
from leanstep._distributed.sums import ShardSums
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._runtime.factors import BatchFactors
from leanstep._runtime.launch import Run, bind_program
from leanstep._runtime.matrices import bind_matrices
from leanstep._runtime.reduce import bind_reduce
from leanstep._runtime.results import StepResult
from leanstep._runtime.rows import Bucket, Route, Row
from leanstep._runtime.scalars import Names, Scalars
from leanstep._runtime.settings import SHARED_NUMBERS, Hyperparameters, Settings
from leanstep._runtime.split_blocks import SplitBlocks
from leanstep._schedule.control import (
    FOUND_INF,
    GRAD_NORM,
    LOSS_SCALE,
    LR_RATIO,
    SKIP,
    SQUARES,
    StepConfig,
)
from leanstep._schedule.stages import (
    Control,
    Factor,
    Matrix,
    Reduce,
    Scope,
    Stage,
    Sweep,
    summed_name,
)
from leanstep._schedule.step import schedule
from leanstep._state.params import GroupConfig

_STEP_INPUTS = (LOSS_SCALE, FOUND_INF)


class BatchKey(NamedTuple):
    """All that a batch is built from. It does not say which parameters take part."""

    config: StepConfig
    group_configs: tuple[GroupConfig, ...]
    rows: tuple[Row, ...]
    groups: tuple[int, ...]
    """The place of each row's group among `group_configs`."""
    lr_ratios: tuple[float, ...]


class Batch:
    """Steps some parameters, and holds none of their tensors.

    Making it takes no collective, so each rank does that whenever it needs to.
    """

    def __init__(self, key: BatchKey, settings: Settings, agreement: Agreement) -> None:
        self.rows, self._group_count = rows, group_count = key.rows, len(key.group_configs)
        places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
        self.distinct = list(places)
        self.kinds = np.fromiter(map(places.__getitem__, rows), np.int64, len(rows))
        """The place of each parameter's row in `distinct`."""
        self.split = (
            SplitBlocks(rows, agreement) if any(row.has_split_blocks for row in places) else None
        )
        self._control = _control_bucket(self.distinct, settings)
        self.device = self._control.device
        """Where the scalars are, and where decisions about the whole step are taken."""

        in_groups = np.array(key.groups, dtype=np.int64)
        tensors = self.split.owners if self.split else np.arange(len(rows))
        self.owners: Integers = np.array([tensors, in_groups[tensors], tensors * 0]).T
        """Each job's row of the scalars, for each `Scope`."""

        specs = tuple(dict.fromkeys(row.spec for row in places))
        clipping = tuple(config.transform.clips for config in key.group_configs)
        stages = schedule(specs, key.config, clipping)
        self._hyperparameters = (
            *SHARED_NUMBERS,
            *{n: None for c in key.group_configs for n in c.hyperparameters},
        )
        inputs = zip(Scope, [(LR_RATIO,), self._hyperparameters, _STEP_INPUTS], strict=True)
        counts = len(tensors), group_count, 1
        self.scalars = scalars = Scalars([*inputs, *_results(stages)], counts, self.device)
        upload_into(scalars.matrix((LR_RATIO,))[: len(rows)], key.lr_ratios)
        self.result = StepResult(scalars.of_step(SKIP), scalars.of_step(GRAD_NORM))
        if key.config.measures:
            measured = [key.config.checks or row.spec.transform.clips for row in rows]
            squares = scalars.matrix(SQUARES)[: len(rows)]
            self.result = self.result._replace(squares=squares, is_measured=measured)

        shard_sums = None
        if any(row.sharding for row in places):
            shard_sums = ShardSums([row.sharding for row in rows], self.device)
            settings.partition.refuse_overlap(shard_sums.ranks)
        self.collectives = list(self.split.collectives) if self.split else []
        self._reading: list[Run] = [self.split.gather] if self.split else []
        self._writing: list[Run] = []
        self.factors = None
        if Factor() in stages:
            self.factors = BatchFactors(rows, len(tensors), self.result.skipped, agreement)
            self._reading.append(self.factors.read)
        matrix_stages = [stage for stage in stages if isinstance(stage, Matrix)]
        for stage in stages:
            if isinstance(stage, Matrix):
                if stage is matrix_stages[0]:  # together, since their matrices can share batches
                    self._bind_matrices(matrix_stages, agreement)
                continue
            if isinstance(stage, Factor):
                assert self.factors is not None
                self._add([self.factors.complete])
                self.collectives += self.factors.collectives
                continue
            if isinstance(stage, Reduce):
                sizes = np.bincount(in_groups, minlength=group_count)
                calls, collectives = bind_reduce(
                    stage, scalars, sizes, self.split, shard_sums, settings.partition, agreement
                )
                runs: list[Run] = [partial(_ignoring_operands, call) for call in calls]
                self.collectives += collectives
            else:
                runs = list(self._bind(stage))
            self._add(runs, writes=not (isinstance(stage, Reduce) or stage.program.only_reads))
        self._writing += [self.split.write_back] if self.split else []
        self._writing += [self.factors.write] if self.factors else []

    def read(
        self,
        operands: Operands,
        groups: Sequence[Hyperparameters],
        inputs: Sequence[float | Tensor],
    ) -> None:
        """Run the stages that change no tensor.

        `inputs`, if any, are the loss scale and whether a GradScaler has found an inf.
        """
        names = self._hyperparameters
        self.scalars.fill(names, [[group.get(name, 0.0) for name in names] for group in groups])
        if inputs:
            self.scalars.fill(_STEP_INPUTS, [inputs])
        for run in self._reading:
            run(operands)

    def write(self, operands: Operands) -> None:
        """Run the other stages."""
        for run in self._writing:
            run(operands)

    def _add(self, runs: Sequence[Run], writes: bool = False) -> None:
        """Stages keep their order, so all from the first that writes belong to `write`."""
        (self._writing if writes or self._writing else self._reading).extend(runs)

    def _bind_matrices(self, stages: list[Matrix], agreement: Agreement) -> None:
        batches = bind_matrices(stages, self.rows, self.owners, self.scalars)
        # Ranks that disagree would hang in an all-to-all, so they must have met before it.
        met = [collective.group for collective in self.collectives]
        shardings = dict.fromkeys(row.sharding for row in self.distinct if row.sharding)
        for group in ShardSums(list(shardings), self.device).groups:
            if group not in met:
                self.collectives.append(Collective(group, self.device))
                meet = partial(agreement.all_reduce, self.scalars.values.new_empty(0), group)
                self._add([partial(_ignoring_operands, meet)])
        self._add(batches, writes=True)

    def _bind(self, stage: Sweep | Control) -> Iterator[Run]:
        program, is_sweep = stage.program, isinstance(stage, Sweep)
        if isinstance(stage, Control) and stage.scope is not Scope.TENSOR:
            jobs = np.arange(self._group_count if stage.scope is Scope.GROUP else 1)
            places = self.scalars.places(program.all_scalars, np.array([jobs, jobs, jobs * 0]).T)
            table = JobTable(np.ones((len(jobs), 4), dtype=np.int64), jobs, places)
            yield bind_program(program, table, self._control, self.scalars)
            return

        buckets: dict[Bucket, list[bool]] = defaultdict(lambda: [False] * len(self.distinct))
        for place, row in enumerate(self.distinct):
            if row.spec in stage.specs:
                bucket = row.bucket.whole if program.marginals is None else row.bucket
                buckets[bucket if is_sweep else row.bucket.control][place] = True
        kinds = self.kinds[self.owners[:, Scope.TENSOR]] if is_sweep else self.kinds
        for bucket, chosen in buckets.items():
            jobs = np.array(chosen)[kinds].nonzero()[0]
            places = self.scalars.places(program.all_scalars, self.owners[jobs])
            starts = {}
            if not is_sweep:
                slices = np.ones((len(jobs), 4), dtype=np.int64)
            elif self.split is None:
                slices = np.array([row.slice for row in self.distinct])[kinds[jobs]]
            else:  # a split block reads its parameter's scalars, but has sums of its own
                slices = self.split.slices[jobs]
                starts = {b.name: self.split.starts(b.name)[jobs] for b in program.buffers}
                places[:, len(program.scalars) :] = self.scalars.places(
                    program.results, jobs[:, None]
                )
            is_strided = bucket.route is Route.STRIDED
            orders = [self.distinct[kind].order for kind in kinds[jobs]] if is_strided else ()
            table = JobTable(slices, jobs, places, starts)
            if self.factors and program.factors:
                slices = slices if program.marginals is None else self.factors.slices[jobs]
                table = replace(table, slices=slices, factor_shapes=self.factors.shapes[jobs])
            if is_sweep and bucket.route is Route.DIRECT:
                matrices = np.array([row.matrices for row in self.distinct])[kinds[jobs]]
                table = table.transposing(program, frozenset({WEIGHT, GRAD}), matrices)
            yield bind_program(program, table, bucket, self.scalars, orders)


def _results(stages: Sequence[Stage]) -> Iterator[tuple[Scope, Names]]:
    """The scalars that the stages write. A sweep's are those of the reduce that follows it."""
    for stage in stages:
        if isinstance(stage, Reduce):
            yield stage.scope, tuple(summed_name(name, stage.scope) for name in stage.names)
        elif isinstance(stage, Control):
            yield stage.scope, stage.program.results


def _control_bucket(rows: Sequence[Row], settings: Settings) -> Bucket:
    """The CPU if it has rows, since it would have to wait for scalars on a GPU."""
    buckets = [row.bucket.control for row in rows]
    if buckets:
        return min(buckets, key=lambda bucket: bucket.device != CPU)
    # Without a gradient, a rank must still join the reductions on the device that the others use.
    device = control_device(settings.params[0].device) if settings.params else CPU
    return Bucket("auto", device, Route.DIRECT)


def _ignoring_operands(call: Callable[[], object], operands: Operands) -> None:
    call()
