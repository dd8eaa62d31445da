"""Gives each whole matrix of a batch to one rank, and the result to all that hold part of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._distributed.collectives import all_to_all
from leanstep._distributed.sharding import Sharding


class Level(NamedTuple):
    """The ranks along one dimension of the mesh, which share out a batch among them."""

    group: dist.ProcessGroup
    dim: int | None = None
    """The dimension of the batch that they cut. None if they hold replicas."""
    lengths: Sequence[int] = ()


def levels_of(sharding: Sharding | None, stack_dims: int) -> list[Level]:
    """Replicas come first, since they need send nothing. Cuts between matrices are left out."""
    if sharding is None:
        return []
    mesh = sharding.mesh
    replicas = [d for d in range(mesh.ndim) if mesh.size(d) > 1 and d not in sharding.cut_dims]
    return [Level(mesh.get_group(mesh_dim)) for mesh_dim in replicas] + [
        Level(mesh.get_group(mesh_dim), 1 + dim - stack_dims, sharding.lengths(mesh_dim))
        for dim in range(stack_dims, len(sharding.shape))
        for mesh_dim in reversed(sharding.cutting_order(dim))
    ]


def on_whole_matrices(
    function: Callable[..., None],
    batch: Sequence[Tensor],
    lines: Sequence[str],
    levels: Sequence[Level],
) -> None:
    """In place. Dimension 0 of each tensor counts matrices, and the others are this rank's shard.

    `lines` says of each whether it has one value for each "row", "column" or "matrix".
    """
    if not levels:
        if batch[0].numel():
            function(*(tensor.flatten(2) for tensor in batch))
        return
    (group, cut, lengths), *inner = levels
    # A cut across a line leaves every rank that line's whole value, as replicas have it.
    dims = [None if line in ("matrix", "column" if cut == 1 else "row") else cut for line in lines]
    shares = [tensor.tensor_split(group.size()) for tensor in batch]
    whole = []
    for parts, dim in zip(shares, dims, strict=True):
        own = parts[group.rank()]
        if dim is not None:
            shapes = [(*own.shape[:dim], length, *own.shape[dim + 1 :]) for length in lengths]
            own = torch.cat(all_to_all(parts, shapes, group), dim)
        whole.append(own)
    on_whole_matrices(function, whole, lines, inner)
    for tensor, parts, own, dim in zip(batch, shares, whole, dims, strict=True):
        results = [own] * group.size() if dim is None else own.split(list(lengths), dim)
        torch.cat(all_to_all(results, [part.shape for part in parts], group), out=tensor)
