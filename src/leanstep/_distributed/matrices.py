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
    """The length of each rank's part of that dimension."""


def levels_of(sharding: Sharding | None, stack_dims: int) -> list[Level]:
    """The levels over which a parameter's matrices are shared out, in the order of the exchanges.

    Replicas come first, since they need to send nothing. Mesh dimensions that cut only between the
    matrices of a stack are left out.
    """
    if sharding is None:
        return []
    mesh = sharding.mesh
    levels = []
    for mesh_dim in range(mesh.ndim):
        if mesh.size(mesh_dim) > 1 and mesh_dim not in sharding.cut_dims:
            levels.append(Level(mesh.get_group(mesh_dim)))
    for dim in range(stack_dims, len(sharding.shape)):
        batch_dim = 1 + dim - stack_dims
        for mesh_dim in reversed(sharding.cutting_order(dim)):
            levels.append(Level(mesh.get_group(mesh_dim), batch_dim, sharding.lengths(mesh_dim)))
    return levels


def on_whole_matrices(
    function: Callable[..., None],
    batch: Sequence[Tensor],
    lines: Sequence[str],
    levels: Sequence[Level],
) -> None:
    """Gather whole matrices, run `function` on them, and write the results back into `batch`.

    Dimension 0 of each tensor counts matrices, and the other dimensions are this rank's shard.
    `lines` says of each tensor whether it has one value for each "row", "column" or "matrix". It is
    "" for a tensor that has one for each element.
    """
    if not levels:
        if batch[0].numel():
            function(*(tensor.flatten(2) for tensor in batch))
        return
    (group, cut, lengths), *inner_levels = levels
    # A cut across a line leaves that line's whole value on every rank, as if they were replicas.
    replicated = ("matrix", "column" if cut == 1 else "row")
    dims = [None if line in replicated else cut for line in lines]

    # Each rank takes a share of the matrices, and gathers the other ranks' shards of that share.
    shares = [tensor.tensor_split(group.size()) for tensor in batch]
    gathered = []
    for parts, dim in zip(shares, dims, strict=True):
        share = parts[group.rank()]
        if dim is not None:
            shapes = [(*share.shape[:dim], length, *share.shape[dim + 1 :]) for length in lengths]
            share = torch.cat(all_to_all(parts, shapes, group), dim)
        gathered.append(share)

    on_whole_matrices(function, gathered, lines, inner_levels)

    # Each rank gets back its shard of every share.
    for tensor, parts, share, dim in zip(batch, shares, gathered, dims, strict=True):
        results = [share] * group.size() if dim is None else share.split(list(lengths), dim)
        torch.cat(all_to_all(results, [part.shape for part in parts], group), out=tensor)
