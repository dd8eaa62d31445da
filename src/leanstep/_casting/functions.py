"""Which of torch's functions may get a cast weight as it is stored, in bf16.

Any other function gets the fp32 value. So one that is missing here is slower, but still right.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _named(names: str) -> frozenset[Any]:
    """All forms of these functions: torch's, the functional ones, methods and properties."""
    found = set()
    for name in names.split():
        for home in (torch, functional, Tensor):
            function = getattr(home, name, None)
            if callable(function):
                found.add(function)
            elif function is not None and hasattr(function, "__get__"):
                found.add(function.__get__)
    return frozenset(found)


PRODUCTS = _named(
    "linear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm addbmm "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "multi_head_attention_forward"
)
"""Autocast would round the weight before these."""

_REARRANGEMENTS = _named(
    "t T mT transpose permute view reshape flatten unflatten squeeze unsqueeze contiguous "
    "__getitem__ select narrow chunk split unbind"
)
CHANGES_OF_LAYOUT = _named(
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_ resize_as_ "
    "share_memory_"
)
"""These change where a tensor keeps its values, which the master bits could not follow."""

_CONVERSIONS = _named("to type type_as")

_DESCRIPTIONS = _named(
    "size dim ndimension numel nelement __len__ stride storage_offset element_size get_device "
    "is_contiguous is_floating_point is_complex is_conj is_neg is_inference is_pinned is_shared "
    "data_ptr untyped_storage storage record_stream "
    "requires_grad_ detach_ retain_grad register_hook register_post_accumulate_grad_hook"
)
"""These concern the tensor itself, and not its values."""

_PROPERTIES_WITH_VALUES = tuple(_named("data T mT H mH real __cuda_array_interface__"))
"""A tuple, since `torch.compile` cannot hash a property's getter."""

_SELF_VIEWS = _named("view_as expand_as")

SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
TO_NUMPY = _named("numpy __array__")


def is_property(function: Callable[..., Any]) -> bool:
    """Whether it gets or sets a property that has nothing to do with the tensor's values."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function not in _PROPERTIES_WITH_VALUES
    is_access = name in ("__set__", "__delete__", "__dir__")
    return is_access and function not in (SET_DATA, SET_GRAD)


def takes_bf16(function: Callable[..., Any], args: Sequence[Any], device_type: str) -> bool:
    """Whether the call has the same result with the stored weight as with its fp32 value."""
    if function in PRODUCTS:
        return _is_bf16_autocast(device_type)
    if function in _REARRANGEMENTS:
        # A compiled graph cannot go back from a view to the weight's other bits.
        return torch.compiler.is_dynamo_compiling() and _is_training_pass(device_type)
    if function in _SELF_VIEWS:  # which is how libraries find a gradient's accumulator
        return len(args) == 2 and args[0] is args[1]
    return is_property(function) or function in _DESCRIPTIONS


def rearranges_for_a_product(function: Callable[..., Any], device_type: str) -> bool:
    """Whether the call only rearranges a weight, at a time when a product is likely to follow."""
    return function in _REARRANGEMENTS and _is_training_pass(device_type)


def rounds_for_a_product(
    function: Callable[..., Any], targets: Sequence[object], device_type: str
) -> bool:
    """Whether the call converts to bf16, at a time when a product is likely to follow."""
    if function in _CONVERSIONS:
        return any(map(_is_bf16, targets)) and _is_training_pass(device_type)
    return function is Tensor.bfloat16 and _is_training_pass(device_type)


def _is_training_pass(device_type: str) -> bool:
    """Other code, such as that of a weight average, runs without gradients or without autocast."""
    is_recorded = torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling()
    return is_recorded and _is_bf16_autocast(device_type)


def _is_bf16_autocast(device_type: str) -> bool:
    is_autocast = torch.is_autocast_enabled(device_type)
    return is_autocast and torch.get_autocast_dtype(device_type) == torch.bfloat16


def _is_bf16(target: object) -> bool:
    return (target.dtype if isinstance(target, Tensor) else target) == torch.bfloat16
