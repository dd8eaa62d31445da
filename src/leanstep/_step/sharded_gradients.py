"""The gradients of DTensor parameters, as plain tensors that match the local weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._distributed.collectives import all_reduce
from leanstep._distributed.sharding import Sharding, is_dtensor, local_part
from leanstep._state.params import ParamInfo
from leanstep._torch.private import dtensor_specs, local_tensors
from leanstep._torch.tensors import real_shape

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class LocalGradients:
    """Runs at every step, so the usual case takes only loops that run in C."""

    def __init__(self) -> None:
        self._matching: object = None

    def read(
        self, specs: list[Any], grads: Sequence[Tensor], infos: Iterable[ParamInfo]
    ) -> list[Tensor]:
        """A collective if any gradient is placed otherwise than its parameter, of `specs`."""
        local, placing = local_tensors(grads), (specs, dtensor_specs(grads))
        if placing == self._matching:
            return local
        owners = list(infos)
        misplaced: dict[int, Any] = {
            place: grad for place, grad in enumerate(grads) if _is_misplaced(owners[place], grad)
        }
        self._matching = None if misplaced else placing
        for place, grad in _with_partials_summed(misplaced).items():
            moved = grad.redistribute(placements=owners[place].param.placements)  # type: ignore[attr-defined]
            local[place] = local_part(moved).to(local[place].device)
        return local


def _is_misplaced(info: ParamInfo, grad: Tensor) -> bool:
    sharding = info.sharding
    if sharding is None:
        if is_dtensor(grad):
            raise ValueError(f"the gradient of {info.name} is a DTensor, but the parameter is not")
        return False
    if not is_dtensor(grad) or grad.device_mesh != sharding.mesh:
        raise ValueError(f"the gradient of {info.name} must be a DTensor on the parameter's mesh")
    if grad.shape != info.param.shape:
        raise ValueError(f"the gradient of {info.name} has shape {tuple(grad.shape)}")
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
            all_reduce(flat, mesh.get_group(mesh_dim))
        flat /= math.prod(mesh.size(mesh_dim) for mesh_dim, op in reductions if op == "avg")
        totals = flat.split([part.numel() for part in parts])
        for number, part, total in zip(numbers, parts, totals, strict=True):
            grad, done = grads[number], dict(reductions)
            placements = (Replicate() if d in done else p for d, p in enumerate(grad.placements))
            sharding = Sharding(mesh, tuple(placements), real_shape(grad))
            summed[number] = sharding.wrap(total.view(part.shape))
    return summed
