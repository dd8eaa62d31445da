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


class _Exchange(NamedTuple):
    """The all-reduce on one process group. The masks have a row for each tensor."""

    group: dist.ProcessGroup
    sends: Tensor
    """Whether this rank contributes its sum."""
    keeps: Tensor
    """Whether this rank keeps its partial sum, which a later exchange will complete."""


class ShardSums:
    """Completes sums with one collective for each mesh dimension, however many tensors there are.

    A process group adds up the sums of the tensors that it shards. For a tensor that it replicates,
    which includes every plain tensor, all its ranks take the first rank's sum, so that replicas
    agree to the bit. A sum that is not finite reaches every rank, wherever it arose.
    """

    def __init__(self, shardings: Sequence[Sharding | None], device: torch.device) -> None:
        meshes = {id(x.mesh): x.mesh for x in shardings if x is not None}
        groups: dict[Ranks, dist.ProcessGroup] = {}
        ranks_along: dict[tuple[int, int], Ranks] = {}
        for mesh in meshes.values():
            for mesh_dim in reversed(range(mesh.ndim)):
                if mesh.size(mesh_dim) > 1:
                    group = mesh.get_group(mesh_dim)
                    ranks = frozenset(dist.get_process_group_ranks(group))
                    ranks_along[id(mesh), mesh_dim] = ranks
                    groups.setdefault(ranks, group)
        self.ranks = frozenset[int]().union(*groups)
        self.groups = list(groups.values())

        # For each tensor, the sets of ranks over which its sum has yet to be added up.
        pending: list[set[Ranks]] = []
        for sharding in shardings:
            if sharding is None:
                pending.append(set())
            else:
                pending.append({ranks_along[id(sharding.mesh), dim] for dim in sharding.cut_dims})

        self._exchanges = []
        for ranks, group in groups.items():
            is_first = dist.get_rank(group) == 0
            sends = [ranks in cuts or (is_first and not cuts) for cuts in pending]
            keeps = [ranks not in cuts and bool(cuts) for cuts in pending]
            masks = upload([sends, keeps], torch.bool, device)[..., None]
            self._exchanges.append(_Exchange(group, *masks))
            pending = [cuts - {ranks} for cuts in pending]

    def complete(
        self, all_sums: Tensor, rows: slice, add_up: Callable[[Tensor, dist.ProcessGroup], Tensor]
    ) -> None:
        """Complete some `rows` of `all_sums` in place. `all_sums` has a row for each tensor."""
        sums = all_sums[rows]
        for group, sends, keeps in self._exchanges:
            total = add_up(sums.where(sends[rows] | ~sums.isfinite(), 0.0), group)
            sums.copy_(torch.where(keeps[rows], sums + total, total))
