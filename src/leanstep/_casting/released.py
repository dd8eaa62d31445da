"""A weight that is no longer cast, and whose gradient had another dtype while it was.

A gradient's dtype follows its parameter's until `grad_dtype` is set, and torch has no way to unset
it. Without help, such a weight would keep the old dtype of gradient after ``model.double()``.
"""

from typing import Any

from torch import Tensor, nn

from leanstep._casting.gradients import follow_dtype, is_gradient_held
from leanstep._torch.parameters import OrdinaryParameter


class ReleasedWeight(OrdinaryParameter):
    """A parameter that sets its `grad_dtype` whenever its data gets another dtype."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        """A copy has no `grad_dtype` of its own, so it needs no help."""
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        is_converted = name == "data" and isinstance(value, Tensor) and value.dtype != self.dtype
        if is_converted and self.grad_dtype == self.dtype:
            keeps_gradient = is_gradient_held(self)
            super().__setattr__(name, value)
            follow_dtype(self, keeps_gradient)
        else:
            super().__setattr__(name, value)
