"""Runs a `Reduce` stage. Every sum is added in a fixed order, on any device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from leanstep._distributed.agreement import Collective
from leanstep._schedule.stages import Reduce, Scope, summed_name
from leanstep._step.binder import Binder, ignoring_operands
from leanstep._torch.devices import upload

_FEW_GROUPS = 3  # up to this many, a sum for each group takes fewer launches than `_add_segments`
_ON_ONE_THREAD = 1 << 15  # the order of a longer sum could depend on torch's threads

_Calls: TypeAlias = list[Callable[[], object]]


def bind_reduce(binder: Binder, stage: Reduce) -> None:
    """Bind the additions and collectives that complete the sums of the stage's scope."""
    target = _sums(binder, stage.names, stage.scope)
    if stage.scope is Scope.TENSOR:
        calls = _sum_each_tensor(binder, target)
    elif stage.scope is Scope.GROUP:
        calls = _sum_each_group(binder, stage, target)
    else:
        calls = _sum_whole_step(binder, stage, target)
    partition = binder.partition
    if stage.spans_partitions and partition.group is not None:
        if stage.scope is Scope.GROUP:
            calls.append(partial(partition.check_group_count, len(target), target.device))
        calls.append(partial(binder.agreement.all_reduce, target, partition.group))
        binder.collectives.append(
            Collective(partition.group, target.device, target.numel(), same_parameters=False)
        )
    for call in calls:
        binder.add(ignoring_operands(call))


def _sum_each_tensor(binder: Binder, target: Tensor) -> _Calls:
    """The calls that add the sums of its split blocks and other shards to each chosen tensor's.

    Their collectives are noted in `binder`.
    """
    calls: _Calls = []
    if binder.split:
        tensor_of = binder.owners[:, Scope.TENSOR]
        blocks = [job for job in binder.split.counted if tensor_of[job] in binder.chosen]
        if blocks:
            owners = _indices(binder, tensor_of[blocks])
            calls.append(partial(_add_rows, target, owners, _indices(binder, blocks)))
    if binder.shard_sums:
        rows = slice(binder.chosen[0], binder.chosen[-1] + 1)
        calls.append(partial(binder.shard_sums.complete, target, rows, binder.agreement.all_reduce))
        for group in binder.shard_sums.groups:
            binder.collectives.append(Collective(group, target.device, target[rows].numel()))
    return calls


def _sum_each_group(binder: Binder, stage: Reduce, target: Tensor) -> _Calls:
    """The calls that add up the sums of each group's tensors."""
    group_sizes = np.bincount(binder.groups, minlength=len(binder.key.group_configs))
    terms = _sums(binder, stage.names, Scope.TENSOR)[: int(group_sizes.sum())]
    if len(target) <= _FEW_GROUPS and terms.numel() < _ON_ONE_THREAD:
        groups = zip(terms.split(group_sizes.tolist()), target, strict=True)
        return [partial(torch.sum, group_terms, 0, out=total) for group_terms, total in groups]
    return [partial(_add_segments, target, terms, _indices(binder, group_sizes))]


def _sum_whole_step(binder: Binder, stage: Reduce, target: Tensor) -> _Calls:
    """The calls that add up the groups' sums, and then redo those that only some groups are in."""
    calls: _Calls = [partial(torch.sum, _sums(binder, stage.names, Scope.GROUP), 0, out=target[0])]
    if stage.only_groups:
        for names, groups in stage.only_groups.items():
            totals = _sums(binder, names, Scope.STEP)
            terms = _sums(binder, names, Scope.GROUP)
            calls.append(partial(_add_chosen, totals, terms, _indices(binder, groups)))
    return calls


def _sums(binder: Binder, names: Sequence[str], scope: Scope) -> Tensor:
    """A view of the scalars that hold the sums `names` over `scope`, with a column for each."""
    return binder.scalars.matrix(tuple(summed_name(name, scope) for name in names))


def _indices(binder: Binder, values: object) -> Tensor:
    return upload(values, torch.int64, binder.scalars.values.device)


def _add_rows(sums: Tensor, targets: Tensor, sources: Tensor) -> None:
    sums.index_add_(0, targets, sums[sources])  # no target is named twice, so no order matters


def _add_segments(target: Tensor, terms: Tensor, lengths: Tensor) -> None:
    target.copy_(torch.segment_reduce(terms, "sum", lengths=lengths, unsafe=True, initial=0))


def _add_chosen(target: Tensor, terms: Tensor, chosen: Tensor) -> None:
    target.copy_(terms[chosen].sum(0))
