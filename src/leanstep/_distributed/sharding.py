"""Which part of a DTensor this rank holds."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from leanstep._formats.layout import Slot, as_rows
from leanstep._ir.values import BLOCK
from leanstep._torch.private import has_wrappers, local_tensors, make_dtensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _dtensor_class() -> Any:
    """The class DTensor or, if its module is not imported yet, an empty tuple that nothing matches.

    The module takes a second to import, and no DTensor can exist until somebody has imported it.
    """
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return isinstance(value, _dtensor_class())


def has_dtensors(tensors: Sequence[Tensor]) -> bool:
    kinds = {*map(type, tensors)}  # avoids a Python-level loop over what may be many tensors
    return any(issubclass(kind, _dtensor_class()) for kind in kinds)


def local_part(tensor: Tensor) -> Tensor:
    """The plain tensor that this rank holds of `tensor`, after any pending collective on it."""
    if type(tensor) in _PLAIN_TYPES or not has_wrappers([tensor]):
        return tensor
    return local_tensors([tensor])[0]


def narrowed(whole: Tensor, ranges: Sequence[range]) -> Tensor:
    """The view of `whole` that has the given range of each dimension.

    `ranges` refer to the real shape. A complex tensor lacks its last dimension, which is never cut.
    """
    return whole[tuple(slice(run.start, run.stop) for run in ranges[: whole.dim()])]


@dataclass(frozen=True)
class Sharding:
    """How a real tensor of `shape` lies on a mesh, cut as `torch.chunk` cuts."""

    mesh: DeviceMesh
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @cached_property
    def cut_dims(self) -> dict[int, int]:
        """For each mesh dimension that cuts the tensor, the dimension that it cuts."""
        return {
            mesh_dim: placement.dim
            for mesh_dim, placement in enumerate(self.placements)
            if hasattr(placement, "dim") and self.mesh.size(mesh_dim) > 1
        }

    @cached_property
    def _cutting_order(self) -> tuple[list[list[int]], set[int]]:
        """The `cutting_order` of every dimension, and the `interleaved` dimensions."""
        orders: list[list[int]] = [[] for _ in self.shape]
        interleaved = set()
        for mesh_dim, dim in reversed(self.cut_dims.items()):
            order = orders[dim]
            # FSDP over tensor parallelism makes the second cut. Its `split_factor` is the number of
            # parts that exist before it.
            earlier_parts = getattr(self.placements[mesh_dim], "split_factor", 1)
            parts_after = [math.prod(map(self.mesh.size, order[:n])) for n in range(len(order) + 1)]
            if earlier_parts in parts_after:
                order.insert(parts_after.index(earlier_parts), mesh_dim)
            else:
                interleaved.add(dim)
                order.insert(0, mesh_dim)
        return orders, interleaved

    @property
    def interleaved(self) -> set[int]:
        """The dimensions of which a rank holds several separate runs.

        For such a dimension, `ranges` has a single run of the same total length.
        """
        return self._cutting_order[1]

    def runs(self, dim: int) -> list[range]:
        """The parts that a dimension is cut into, in order."""
        runs = [range(self.shape[dim])]
        for count in map(self.mesh.size, self.cutting_order(dim)):
            runs = [_chunk(run, count, index) for run in runs for index in range(count)]
        return runs

    def lengths(self, mesh_dim: int) -> list[int]:
        """The length of each rank's part along `mesh_dim`.

        Together those parts make up the run that the coarser cuts leave to this rank.
        """
        dim = self.cut_dims[mesh_dim]
        order = self.cutting_order(dim)
        run = range(self.shape[dim])
        for coarser in order[: order.index(mesh_dim)]:
            run = _chunk(run, self.mesh.size(coarser), self.mesh.get_local_rank(coarser))
        count = self.mesh.size(mesh_dim)
        return [len(_chunk(run, count, index)) for index in range(count)]

    def cutting_order(self, dim: int) -> list[int]:
        """The mesh dimensions that cut a dimension, coarsest first."""
        return self._cutting_order[0][dim]

    @cached_property
    def ranges(self) -> tuple[range, ...]:
        """This rank's run of each dimension."""
        runs = []
        for size, order in zip(self.shape, self._cutting_order[0], strict=True):
            run = range(size)
            for mesh_dim in order:
                run = _chunk(run, self.mesh.size(mesh_dim), self.mesh.get_local_rank(mesh_dim))
            runs.append(run)
        return tuple(runs)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def first_index(self) -> int:
        """The row-major position at which this rank's part begins.

        Where a row is cut, its parts are numbered one after another, so that they never overlap.
        """
        return sum(
            run.start * math.prod(self.local_shape[1:dim]) * math.prod(self.shape[dim + 1 :])
            for dim, run in enumerate(self.ranges)
        )

    @cached_property
    def row_cuts(self) -> list[int]:
        """The mesh dimensions that cut through rows."""
        is_vector = len(self.shape) == 1
        return [mesh_dim for mesh_dim, dim in self.cut_dims.items() if dim != 0 or is_vector]

    @property
    def row_groups(self) -> list[ProcessGroup]:
        """The process groups that together reach every rank with another part of our rows."""
        return [self.mesh.get_group(mesh_dim) for mesh_dim in self.row_cuts]

    @property
    def splits_blocks(self) -> bool:
        """Whether a block of elements may lie on several ranks. All ranks give the same answer.

        It is False if rows are whole, or are cut into equal runs of whole blocks.
        """
        if not self.row_cuts:
            return False
        outermost = min(1, len(self.shape) - 1)  # of the dimensions that a row spans
        if any(self.cut_dims[mesh_dim] != outermost for mesh_dim in self.row_cuts):
            return True
        parts = math.prod(map(self.mesh.size, self.row_cuts))
        _, row_length = as_rows(self.shape)
        return self.shape[outermost] % parts != 0 or (row_length // parts) % BLOCK != 0

    def for_slot(self, slot: Slot) -> Sharding:
        """The sharding in which a state tensor is saved. Its rows go where the weight's rows do."""
        if slot.elementwise:
            return self
        from torch.distributed.tensor import Replicate, Shard

        def placement(mesh_dim: int) -> Any:
            of_weight = self.placements[mesh_dim]
            if mesh_dim not in self.cut_dims:
                return Replicate()
            if slot.averaged_dims:
                return Replicate() if self.cut_dims[mesh_dim] in slot.averaged_dims else of_weight
            if mesh_dim not in self.row_cuts:
                return of_weight
            if hasattr(of_weight, "split_factor") and not self.splits_blocks:
                return type(of_weight)(1, split_factor=of_weight.split_factor)
            return Shard(1)

        placements = tuple(map(placement, range(self.mesh.ndim)))
        return Sharding(self.mesh, placements, slot.shape(self.shape))

    def wrap(self, local: Tensor) -> DTensor:
        """Make the DTensor of which `local` is this rank's part."""
        if local.storage_offset():  # async_save fails if the local tensor has an offset
            local = local.clone()
        shape = torch.Size(self.shape[:-1] if local.is_complex() else self.shape)
        return make_dtensor(local, self.mesh, self.placements, shape)  # type: ignore[no-any-return]


def _chunk(run: range, count: int, index: int) -> range:
    """Part number `index` of a run that `torch.chunk` cuts into `count` parts."""
    size = -(-len(run) // count)
    return run[index * size : (index + 1) * size]


def why_unusable(tensor: DTensor, shape: Sequence[int], local_shape: Sequence[int]) -> str | None:
    """The reason why a DTensor of these real shapes cannot be a weight or state, or None."""
    mesh = tensor.device_mesh
    placements = tuple(tensor.placements)
    if mesh.get_coordinate() is None:
        return "lies on a mesh without this rank; give each rank only the parameters that it holds"
    if not all(placement.is_replicate() or hasattr(placement, "dim") for placement in placements):
        return f"has placements {placements}, but can only be sharded or replicated"
    expected = Sharding(mesh, placements, tuple(shape)).local_shape
    if tuple(local_shape) != expected:
        return (
            f"has a local shard of shape {tuple(local_shape)}, where {placements} give {expected}"
        )
    return None
