"""What ``.grad`` holds once a step in backward has applied the gradient and freed it."""

from __future__ import annotations

import math
from typing import NoReturn

import torch
from torch import Tensor

from leanstep._compat import autograd_engine, clipping_limit
from leanstep._distributed.sharding import local_part
from leanstep._runtime.stand_ins import Scaling, Source, set_local_gradient, source_of


class AppliedGradient(Source):
    """Its L2 norm can still be logged. Code that would have changed the update raises."""

    def __init__(self, norm: Tensor) -> None:
        self.resident, self._norm = None, norm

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
        self._norm = self._norm.new_zeros(())
        return True

    def scale(self, scaling: Scaling) -> bool:
        """Frameworks learn the norm by clipping to infinity."""
        return clipping_limit() == math.inf

    def norm(self, order: float) -> Tensor | None:
        return self._norm if order == 2 else None

    def converted(self) -> Source:
        return AppliedGradient(self._norm)


def clear_applied(param: Tensor, copies: bool = True) -> None:
    """Leave in ``.grad`` only a new gradient. Autograd may share that one, unless it is copied."""
    if isinstance(source := source_of(param.grad), AppliedGradient):
        if (new := source.resident) is None:
            param.grad = None
        else:
            is_usable = not copies and new.is_contiguous() and param.is_contiguous()
            set_local_gradient(param, new if is_usable else _like_weight(param, new))


def _like_weight(param: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(local_part(param), dtype=grad.dtype).copy_(grad)
