"""The gradients of DTensor parameters, as plain tensors that match the local weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._distributed.collectives import add_up
from leanstep._distributed.sharding import Sharding, is_dtensor, local_part
from leanstep._kernel.member import Member
from leanstep._kernel.views import real_shape

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _local_parts(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    return map(getattr, tensors, repeat("_local_tensor"), tensors)


class LocalGradients:
    """Runs at every step, so the usual case takes only loops that run in C."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._params = [member.param for member in members]
        self._weights = list(_local_parts(self._params))
        self._matching_specs: list[Any] | None = None

    @property
    def is_current(self) -> bool:
        """FSDP gives a parameter a new local tensor when it pads or pins it."""
        return all(map(is_, _local_parts(self._params), self._weights))

    def read(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """A collective if any gradient is placed otherwise than its parameter."""
        specs = list(map(getattr, grads, repeat("_spec"), repeat(None)))
        if specs == self._matching_specs:
            local = list(_local_parts(grads))
            return local if {*map(type, local)} == {Tensor} else list(map(local_part, grads))

        misplaced: dict[int, Any] = {}
        for number, (member, grad) in enumerate(zip(self._members, grads, strict=True)):
            if _is_misplaced(member, grad):
                misplaced[number] = grad
        self._matching_specs = None if misplaced else specs
        local = list(map(local_part, grads))
        for number, grad in _with_partials_summed(misplaced).items():
            sharding = self._members[number].sharding
            assert sharding is not None
            moved = grad.redistribute(placements=sharding.placements)
            local[number] = local_part(moved).to(local[number].device)
        return local


def _is_misplaced(member: Member, grad: Tensor) -> bool:
    sharding = member.sharding
    if sharding is None:
        if is_dtensor(grad):
            raise ValueError(
                f"the gradient of {member.name} is a DTensor, but the parameter is not"
            )
        return False
    if not is_dtensor(grad) or grad.device_mesh != sharding.mesh:
        raise ValueError(f"the gradient of {member.name} must be a DTensor on the parameter's mesh")
    if grad.shape != member.param.shape:
        raise ValueError(f"the gradient of {member.name} has shape {tuple(grad.shape)}")
    return tuple(grad.placements) != sharding.placements


def _with_partials_summed(grads: dict[int, DTensor]) -> dict[int, DTensor]:
    """Sequence parallelism leaves each norm's gradient a partial sum. All travel together."""
    from torch.distributed.tensor import Partial, Replicate

    batches: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for number, grad in grads.items():
        reductions = tuple(
            (mesh_dim, placement.reduce_op)
            for mesh_dim, placement in enumerate(grad.placements)
            if type(placement) is Partial and placement.reduce_op in ("sum", "avg")
        )
        if reductions:
            batches[grad.device_mesh, reductions, grad.dtype, grad.device].append(number)

    summed = dict(grads)
    for (mesh, reductions, *_), numbers in batches.items():
        parts = [local_part(grads[number]) for number in numbers]
        flat = torch.cat([part.reshape(-1) for part in parts])
        for mesh_dim, _ in reductions:
            add_up(flat, mesh.get_group(mesh_dim))
        flat /= math.prod(mesh.size(mesh_dim) for mesh_dim, op in reductions if op == "avg")
        totals = flat.split([part.numel() for part in parts])
        for number, part, total in zip(numbers, parts, totals, strict=True):
            grad, done = grads[number], dict(reductions)
            placements = (Replicate() if d in done else p for d, p in enumerate(grad.placements))
            sharding = Sharding(mesh, tuple(placements), real_shape(grad))
            summed[number] = sharding.wrap(total.view(part.shape))
    return summed
