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
    """Finds the local part of each gradient.

    This runs at every step, so the usual case takes only loops that run in C.
    """

    def __init__(self) -> None:
        self._matching: object = None
        """The specs of the parameters and gradients at the last step, if they matched."""

    def read(
        self, specs: list[Any], grads: Sequence[Tensor], infos: Iterable[ParamInfo]
    ) -> list[Tensor]:
        """The local part of each of `grads`. `specs` are the DTensor specs of their parameters.

        A gradient with other placements than its parameter is redistributed, by a collective.
        """
        local = local_tensors(grads)
        all_specs = specs, dtensor_specs(grads)
        if all_specs == self._matching:
            return local
        owners = list(infos)
        misplaced: dict[int, Any] = {
            place: grad for place, grad in enumerate(grads) if _is_misplaced(owners[place], grad)
        }
        self._matching = None if misplaced else all_specs
        for place, grad in _with_partials_summed(misplaced).items():
            moved = grad.redistribute(placements=owners[place].param.placements)  # type: ignore[attr-defined]
            local[place] = local_part(moved).to(local[place].device)
        return local


def _is_misplaced(info: ParamInfo, grad: Tensor) -> bool:
    """Whether `grad` has other placements than its parameter. Any other mismatch raises."""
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
    """`grads`, with the partial sums and averages among them completed over their ranks.

    Sequence parallelism leaves the gradient of every normalization layer a partial sum, so
    gradients that are alike share their collectives.
    """
    from torch.distributed.tensor import Partial, Replicate

    batches: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for place, grad in grads.items():
        reductions = tuple(
            (mesh_dim, placement.reduce_op)
            for mesh_dim, placement in enumerate(grad.placements)
            if type(placement) is Partial and placement.reduce_op in ("sum", "avg")
        )
        if reductions:
            batches[grad.device_mesh, reductions, grad.dtype, grad.device].append(place)

    summed = dict(grads)
    for (mesh, reductions, *_), places in batches.items():
        parts = [local_part(grads[place]) for place in places]
        flat = torch.cat([part.reshape(-1) for part in parts])
        for mesh_dim, _ in reductions:
            all_reduce(flat, mesh.get_group(mesh_dim))
        flat /= math.prod(mesh.size(mesh_dim) for mesh_dim, op in reductions if op == "avg")
        totals = flat.split([part.numel() for part in parts])
        for place, part, total in zip(places, parts, totals, strict=True):
            grad = grads[place]
            placements = list(grad.placements)
            for mesh_dim, _ in reductions:
                placements[mesh_dim] = Replicate()
            sharding = Sharding(mesh, tuple(placements), real_shape(grad))
            summed[place] = sharding.wrap(total.view(part.shape))
    return summed
