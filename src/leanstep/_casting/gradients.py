"""A new dtype replaces a weight's gradient and its accumulator, which other code may hold."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from leanstep._backward.sharing import are_gradients_shared, gradient_owners, gradient_storage
from leanstep._torch.modes import outside_autograd
from leanstep._torch.private import other_gradient_references

Hook = Callable[[Tensor], Tensor | None]


def set_gradient_dtype(param: Tensor, dtype: torch.dtype) -> None:
    """Convert a parameter's gradient, and have later ones arrive in the same dtype."""
    with outside_autograd():
        grad = param.grad
        param.grad = None  # torch refuses a `grad_dtype` that the present gradient lacks
        if param.grad_dtype != dtype:
            param.grad_dtype = dtype
        if grad is not None and grad.shape == param.shape:
            param.grad = grad.to(param.device, dtype)


def follow_dtype(param: Tensor, keeps_gradient: bool) -> None:
    """Have later gradients arrive in the dtype that a parameter has just been given.

    Args:
        param: The parameter.
        keeps_gradient: Whether its present gradient must stay as it is, since other code holds it.
    """
    if not keeps_gradient:
        set_gradient_dtype(param, param.dtype)
    elif param.grad_dtype != param.dtype:
        grad = param.grad
        assert grad is not None
        values = grad.data
        param.grad = None
        param.grad_dtype = param.dtype
        grad.data = param.data  # torch checks a gradient's dtype only while it is assigned
        param.grad = grad
        grad.data = values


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
            return gradient_owners(param) > 1 or other_gradient_references([param]) > 0
        return are_gradients_shared([param])


def hook_even_if_frozen(param: Tensor, hook: Hook) -> RemovableHandle:
    was_trainable = param.requires_grad
    param.requires_grad_(True)  # torch refuses to hook a frozen parameter
    handle: RemovableHandle = param.register_hook(hook)
    param.requires_grad_(was_trainable)
    return handle


def run_hooks_in_fp32(param: Tensor) -> None:
    """Have the hooks that a parameter has already go on getting fp32 gradients."""
    with hook_even_if_frozen(param, lambda _: None) as handle:  # which leads to all the others
        hooks = handle.hooks_dict_ref()
    assert hooks is not None
    for key, hook in list(hooks.items()):
        hooks[key] = in_fp32(hook)


def in_fp32(hook: Hook) -> Hook:
    """A script's hook, for a cast weight. It may combine the gradient with its own fp32 tensors.

    leanstep's own hooks take any dtype, and are spared the copy.
    """
    function = hook.func if isinstance(hook, partial) else hook
    if str(getattr(function, "__module__", "")).startswith("leanstep."):
        return hook
    wrapped = partial(_call_in_fp32, hook)
    return torch.utils.hooks.unserializable_hook(wrapped)  # type: ignore[no-any-return]


def _call_in_fp32(hook: Hook, grad: Tensor | None) -> Tensor | None:
    if grad is None or grad.dtype != torch.bfloat16:
        return hook(grad)  # type: ignore[arg-type]
    wide = grad.float()
    result = hook(wide)
    return (wide if result is None else result).bfloat16()  # the hook may have worked in place
