"""What ``.grad`` holds once a step in backward has applied the gradient and freed it."""

from __future__ import annotations

import sys
from typing import NoReturn

import torch
from torch import Tensor

from leanstep._distributed.sharding import has_dtensors, local_part
from leanstep._frameworks.clipping import is_clipping_to_infinity
from leanstep._frameworks.recipe import USE_OFFLOAD
from leanstep._offload import transfers
from leanstep._offload.stand_ins import Scaling, Source, StandIn, set_local_gradient, source_of
from leanstep._torch.private import autograd_engine


class ScalerMark:
    """Where applied gradients note that a GradScaler has tried to unscale one of them."""

    was_scaled = False


class AppliedGradient(Source):
    """Its L2 norm can still be logged. Code that would have changed the update raises."""

    def __init__(self, sums: Tensor, row: int, mark: ScalerMark) -> None:
        """`sums` are the bucket's, from `measured`."""
        self.resident = None
        self._sums = sums
        self._row = row
        self._mark = mark

    def before_unscaling(self) -> NoReturn:
        """A GradScaler leaves no mark on the gradients until it unscales them, as it must."""
        self._mark.was_scaled = True
        raise RuntimeError(
            "step_in_backward cannot work with a GradScaler, which unscales and checks gradients "
            "after backward() has applied them. That step was wrong, so start again from a "
            f"checkpoint. {USE_OFFLOAD}"
        )

    def read(self) -> NoReturn:
        raise RuntimeError(
            "step_in_backward has applied this gradient already, and kept only its L2 norm, so it "
            "cannot be read, clipped, unscaled or averaged. To keep such code and still save the "
            "memory, use offload_gradients=True instead"
        )

    def write(self, values: Tensor) -> NoReturn:
        self.read()

    def add(self, other: Tensor) -> bool:
        """A backward pass that finds the stand-in still in place brings a new gradient."""
        if autograd_engine().current_task() != -1:
            self.resident = other
        return self.resident is not None

    def zero(self) -> bool:
        self._sums, self._row = self._sums.new_zeros(1, 1), 0
        return True

    def scale(self, scaling: Scaling) -> bool:
        """Frameworks learn the norm by clipping to infinity."""
        return is_clipping_to_infinity()

    def norm(self, order: float) -> Tensor | None:
        return self._sums[self._row, 0].sqrt() if order == 2 else None

    def converted(self) -> Source:
        return AppliedGradient(self._sums, self._row, self._mark)


class AppliedGradients:
    """Making a stand-in takes longer than a small tensor's update, so each is used again."""

    def __init__(self, mark: ScalerMark) -> None:
        self._mark = mark
        self._made: dict[int, tuple[object, ...]] = {}
        self._stand_ins: dict[int, StandIn] = {}

    def replace(self, params: list[Tensor], grads: list[Tensor], sums: Tensor) -> None:
        """`grads` are the plain tensors that this rank holds of the parameters' gradients."""
        stand_ins, are_sharded = self._stand_ins, has_dtensors(params)
        for row, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if grad.is_sparse:  # autograd could not add the next one to a dense stand-in
                param.grad = None
                continue
            key, source = id(param), AppliedGradient(sums, row, self._mark)
            kind = grad.shape, grad.dtype, grad.device
            # One that the user still holds keeps its norm.
            if self._made.get(key) == kind and sys.getrefcount(stand_ins[key]) == 2:
                stand_ins[key].source = source
            else:
                self._made[key], stand_ins[key] = kind, StandIn.of(source, grad, grad.device)
            if are_sharded:
                set_local_gradient(param, stand_ins[key])
            else:
                param.grad = stand_ins[key]

    def others(self, params: list[Tensor]) -> list[Tensor]:
        """The parameters whose gradients have not been applied."""
        own = self._stand_ins.get
        found = (x for x in params if x.grad is not None and x.grad is not own(id(x)))
        return [x for x in found if not isinstance(source_of(x.grad), AppliedGradient)]


def clear_applied(param: Tensor, is_kept: bool = True) -> None:
    """Leave in ``.grad`` only a new gradient, which the stand-in got from autograd as it was.

    Other operations may overwrite that tensor once the hook returns, so it is copied. The exception
    is a gradient that is not kept, and too large to wait: the pass goes on only after its update.
    """
    if isinstance(source := source_of(param.grad), AppliedGradient):
        new, source.resident = source.resident, None
        if new is None:
            param.grad = None
        else:
            can_wait = is_kept or new.nbytes <= transfers.WAITING_GRADIENT_BYTES
            is_usable = not can_wait and new.is_contiguous() and param.is_contiguous()
            set_local_gradient(param, new if is_usable else _like_weight(param, new))


def _like_weight(param: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(local_part(param), dtype=grad.dtype).copy_(grad)
