"""A new dtype replaces a weight's gradient and its accumulator, which other code may hold."""

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from leanstep._backward.sharing import are_gradients_shared, gradient_owners, gradient_storage
from leanstep._torch.modes import outside_autograd


def set_gradient_dtype(param: Tensor, dtype: torch.dtype) -> None:
    """Convert a parameter's gradient, and have later ones arrive in the same dtype."""
    with outside_autograd():
        grad = param.grad
        param.grad = None  # torch refuses a `grad_dtype` that the present gradient lacks
        if param.grad_dtype != dtype:
            param.grad_dtype = dtype
        if grad is not None and grad.shape == param.shape:
            param.grad = grad.to(param.device, dtype)


def gradient_edge(param: Tensor) -> GradientEdge:
    """The way to a parameter's gradient accumulator, which autograd makes only in its own mode."""
    with torch.inference_mode(False), torch.enable_grad():
        return get_gradient_edge(param)


def is_gradient_held(param: Tensor) -> bool:
    """Whether other code sees the gradient's memory, and would lose sight of a converted one."""
    with outside_autograd():
        if gradient_storage(param) is None:
            return False
        assert param.grad is not None
        if param.grad.dtype != param.grad_dtype:  # the exact test would have to assign it again
            return gradient_owners(param) > 1
        return are_gradients_shared([param])
