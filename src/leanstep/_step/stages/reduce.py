"""Runs a `Reduce` stage. Every sum is added in a fixed order, on any device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from leanstep._distributed.agreement import Collective
from leanstep._schedule.stages import Reduce, Scope, summed_name
from leanstep._step.binder import Binder, ignoring_operands
from leanstep._torch.devices import upload

_FEW_GROUPS = 3  # a sum for each takes fewer launches than `_add_runs`
_ON_ONE_THREAD = 1 << 15  # the order of a longer sum could depend on torch's threads


def bind_reduce(binder: Binder, stage: Reduce) -> None:
    scalars, agreement, partition = binder.scalars, binder.agreement, binder.partition
    split_blocks, shard_sums = binder.split, binder.shard_sums
    group_sizes = np.bincount(binder.groups, minlength=len(binder.key.group_configs))

    def matrix(scope: int, names: Sequence[str] = stage.names) -> Tensor:
        return scalars.matrix(tuple(summed_name(name, Scope(scope)) for name in names))

    def indices(values: object) -> Tensor:
        return upload(values, torch.int64, scalars.values.device)

    target, count = matrix(stage.scope), int(group_sizes.sum())
    calls: list[Callable[[], object]] = []
    if stage.scope is Scope.TENSOR:
        counted = split_blocks.counted if split_blocks else []
        if added := [job for job in counted if binder.owners[job, Scope.TENSOR] in binder.chosen]:
            owners = indices(binder.owners[added, Scope.TENSOR])
            calls.append(partial(_add_rows, target, owners, indices(added)))
        if shard_sums:
            rows = slice(binder.chosen[0], binder.chosen[-1] + 1)
            calls.append(partial(shard_sums.complete, target, rows, agreement.all_reduce))
            binder.collectives += [
                Collective(g, target.device, target[rows].numel()) for g in shard_sums.groups
            ]
    elif stage.scope is Scope.GROUP:
        terms = matrix(Scope.TENSOR)[:count]
        if len(target) <= _FEW_GROUPS and terms.numel() < _ON_ONE_THREAD:
            runs = zip(terms.split(group_sizes.tolist()), target, strict=True)
            calls += [partial(torch.sum, run, 0, out=total) for run, total in runs]
        else:
            calls.append(partial(_add_runs, target, terms, indices(group_sizes)))
    else:
        calls.append(partial(torch.sum, matrix(Scope.GROUP), 0, out=target[0]))
        for names, groups in (stage.only_groups or {}).items():
            own = matrix(Scope.STEP, names), matrix(Scope.GROUP, names)
            calls.append(partial(_add_chosen, *own, indices(groups)))
    if stage.spans_partitions and partition.group is not None:
        if stage.scope is Scope.GROUP:
            calls.append(partial(partition.check_group_count, len(target), target.device))
        calls.append(partial(agreement.all_reduce, target, partition.group))
        binder.collectives.append(
            Collective(partition.group, target.device, target.numel(), same_parameters=False)
        )
    for call in calls:
        binder.add(ignoring_operands(call))


def _add_rows(sums: Tensor, targets: Tensor, sources: Tensor) -> None:
    sums.index_add_(0, targets, sums[sources])  # no target is named twice, so no order matters


def _add_runs(target: Tensor, terms: Tensor, lengths: Tensor) -> None:
    target.copy_(torch.segment_reduce(terms, "sum", lengths=lengths, unsafe=True, initial=0))


def _add_chosen(target: Tensor, terms: Tensor, chosen: Tensor) -> None:
    target.copy_(terms[chosen].sum(0))
