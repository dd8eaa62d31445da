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


def _dtensor_class() -> Any:
    # The module takes a second to import, and until somebody has there can be no DTensor.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return isinstance(value, _dtensor_class())


def has_dtensors(tensors: Sequence[Tensor]) -> bool:
    return any(issubclass(kind, _dtensor_class()) for kind in {*map(type, tensors)})


def local_part(tensor: Tensor) -> Tensor:
    """The plain tensor that this rank holds of any tensor, once it has arrived."""
    return local_tensors([tensor])[0] if has_wrappers([tensor]) else tensor


def narrowed(whole: Tensor, ranges: Sequence[range]) -> Tensor:
    """A complex tensor lacks the last dimension, which is never cut."""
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
        """The mesh dimensions that cut each dimension, coarsest first; and `interleaved`."""
        orders: list[list[int]] = [[] for _ in self.shape]
        interleaved = set()
        for mesh_dim, dim in reversed(self.cut_dims.items()):
            # FSDP over tensor parallelism cuts second, and says so by the number of earlier parts.
            order, earlier = orders[dim], getattr(self.placements[mesh_dim], "split_factor", 1)
            parts = [math.prod(map(self.mesh.size, order[:n])) for n in range(len(order) + 1)]
            if earlier not in parts:
                interleaved.add(dim)
            order.insert(parts.index(earlier) if earlier in parts else 0, mesh_dim)
        return orders, interleaved

    @property
    def interleaved(self) -> set[int]:
        """Dimensions of which a rank holds several runs. `ranges` then has one as long."""
        return self._cutting_order[1]

    def runs(self, dim: int) -> list[range]:
        """The parts that a dimension is cut into, in order."""
        runs = [range(self.shape[dim])]
        for count in map(self.mesh.size, self._cutting_order[0][dim]):
            runs = [_chunk(run, count, index) for run in runs for index in range(count)]
        return runs

    def lengths(self, mesh_dim: int) -> list[int]:
        """Those of the parts that a mesh dimension cuts this rank's part of coarser cuts into."""
        order = self.cutting_order(dim := self.cut_dims[mesh_dim])
        run, count = range(self.shape[dim]), self.mesh.size(mesh_dim)
        for coarser in order[: order.index(mesh_dim)]:
            run = _chunk(run, self.mesh.size(coarser), self.mesh.get_local_rank(coarser))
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
        """Where the part begins, counting along rows. Parts of a row get runs that never meet."""
        return sum(
            run.start * math.prod(self.local_shape[1:dim]) * math.prod(self.shape[dim + 1 :])
            for dim, run in enumerate(self.ranges)
        )

    @cached_property
    def row_cuts(self) -> list[int]:
        """The mesh dimensions that cut through rows."""
        return [mesh_dim for mesh_dim, dim in self.cut_dims.items() if dim or len(self.shape) == 1]

    @property
    def row_groups(self) -> list[ProcessGroup]:
        """Between them, these groups reach every rank that holds another part of our rows."""
        return [self.mesh.get_group(mesh_dim) for mesh_dim in self.row_cuts]

    @property
    def splits_blocks(self) -> bool:
        """False if rows are whole, or cut into equal runs of whole blocks. All ranks agree."""
        if not self.row_cuts:
            return False
        dim = min(1, len(self.shape) - 1)
        parts = math.prod(map(self.mesh.size, self.row_cuts))
        return bool(
            {self.cut_dims[mesh_dim] for mesh_dim in self.row_cuts} - {dim}
            or self.shape[dim] % parts
            or as_rows(self.shape)[1] // parts % BLOCK
        )

    def for_slot(self, slot: Slot) -> Sharding:
        """How a state tensor of this parameter is saved: its rows go where the weight's do."""
        if slot.elementwise:
            return self
        from torch.distributed.tensor import Replicate, Shard

        def placement(mesh_dim: int) -> Any:
            own = self.placements[mesh_dim]
            if mesh_dim not in self.cut_dims:
                return Replicate()
            if slot.averaged_dims:
                return Replicate() if self.cut_dims[mesh_dim] in slot.averaged_dims else own
            if mesh_dim not in self.row_cuts:
                return own
            if hasattr(own, "split_factor") and not self.splits_blocks:
                return type(own)(1, split_factor=own.split_factor)
            return Shard(1)

        placements = tuple(map(placement, range(self.mesh.ndim)))
        return Sharding(self.mesh, placements, slot.shape(self.shape))

    def wrap(self, local: Tensor) -> DTensor:
        if local.storage_offset():  # async_save fails on such a DTensor
            local = local.clone()
        shape = torch.Size(self.shape[:-1] if local.is_complex() else self.shape)
        return make_dtensor(local, self.mesh, self.placements, shape)  # type: ignore[no-any-return]


def _chunk(run: range, count: int, index: int) -> range:
    size = -(-len(run) // count)
    return run[index * size : (index + 1) * size]


def why_unusable(tensor: DTensor, shape: Sequence[int], local_shape: Sequence[int]) -> str | None:
    """What keeps a DTensor of these real shapes from being a weight or state, if anything."""
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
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
