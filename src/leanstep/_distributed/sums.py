"""Turns sums over this rank's shards into sums over whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._distributed.sharding import Sharding
from leanstep._torch.devices import upload

Ranks = frozenset[int]


class _Round(NamedTuple):
    group: dist.ProcessGroup
    sends: Tensor
    keeps: Tensor


class ShardSums:
    """One collective for each dimension of the mesh, however many tensors there are.

    A group of ranks adds up the tensors that it shards. Of a tensor that it replicates, as it does
    every plain one, all its ranks take the first rank's sum, so that replicas agree to the bit. A
    sum that is not finite reaches every rank, wherever it arose.
    """

    def __init__(self, shardings: Sequence[Sharding | None], device: torch.device) -> None:
        groups: dict[Ranks, dist.ProcessGroup] = {}
        ranks_along: dict[tuple[int, int], Ranks] = {}
        for mesh in {id(s.mesh): s.mesh for s in shardings if s is not None}.values():
            for mesh_dim in reversed(range(mesh.ndim)):
                if mesh.size(mesh_dim) > 1:
                    group = mesh.get_group(mesh_dim)
                    ranks = frozenset(dist.get_process_group_ranks(group))
                    ranks_along[id(mesh), mesh_dim] = ranks
                    groups.setdefault(ranks, group)
        self.ranks, self.groups = frozenset[int]().union(*groups), list(groups.values())

        pending = [
            {ranks_along[id(s.mesh), d] for d in s.cut_dims} if s else set() for s in shardings
        ]
        self._rounds = []
        for ranks, group in groups.items():
            is_first = dist.get_rank(group) == 0
            sends = [ranks in cuts or (is_first and not cuts) for cuts in pending]
            keeps = [ranks not in cuts and bool(cuts) for cuts in pending]  # for a later round
            flags = upload([sends, keeps], torch.bool, device)[..., None]
            self._rounds.append(_Round(group, *flags))
            pending = [cuts - {ranks} for cuts in pending]

    def complete(
        self, all_sums: Tensor, rows: slice, add_up: Callable[[Tensor, dist.ProcessGroup], Tensor]
    ) -> None:
        """In place, for some `rows` of `all_sums`, which has one for each tensor."""
        sums = all_sums[rows]
        for group, sends, keeps in self._rounds:
            total = add_up(sums.where(sends[rows] | ~sums.isfinite(), 0.0), group)
            sums.copy_(torch.where(keeps[rows], sums + total, total))
