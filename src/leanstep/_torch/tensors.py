"""A parameter, gradient or state tensor as kernels see it."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

Order = tuple[int, ...] | None
"""A permutation of dimensions, or None to leave them as they are."""


def real_shape(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's shape, with a last dimension of 2 added if it is complex."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def real_view(tensor: Tensor, order: Order = None) -> Tensor:
    """A plain real tensor on the same memory.

    The view keeps that memory alive, even if `tensor.data` is replaced later.
    """
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if order is None else tensor.permute(order)


def memory_order(tensor: Tensor) -> Order:
    """The order of dimensions that makes a permuted, gapless tensor contiguous.

    It is None if the tensor is contiguous already, or if no order makes it so.
    """
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    return order if tensor.permute(order).is_contiguous() else None


def may_be_channels_last(shape: Sequence[int]) -> bool:
    """Whether the channels-last format would change the order of such a tensor's elements."""
    return len(shape) in (4, 5) and min(shape[1], math.prod(shape[2:])) > 1


def transposed_matrices(tensor: Tensor) -> tuple[int, int] | None:
    """If a gapless tensor is a run of column-major matrices, return their height and width.

    A channels-last convolution has one matrix of (input channels, positions) for each output
    channel.
    """
    if tensor.is_contiguous():
        return None
    sizes = tensor.shape
    dims = range(tensor.dim())
    for first, middle in combinations(dims, 2):
        if tensor.permute(*dims[:first], *dims[middle:], *dims[first:middle]).is_contiguous():
            sides = math.prod(sizes[first:middle]), math.prod(sizes[middle:])
            return sides if max(sides) < 2**31 else None  # kernels divide by them in 32 bits
    return None


def why_unreadable(tensor: Tensor) -> str | None:
    """The reason why a kernel cannot read a tensor's memory as dense, or None if it can."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return f"has layout {tensor.layout}, where a dense tensor is needed"
    if tensor.is_meta:
        return "is on the meta device and holds no values"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, a tensor subclass that leanstep cannot look into"
    if not has_memory(tensor):
        return "has less storage than its shape needs: it was freed or shrunk"
    return None


def why_unwritable(tensor: Tensor) -> str | None:
    """The reason why a kernel cannot update a tensor in place, or None if it can."""
    if reason := why_unreadable(tensor):
        return reason
    if tensor.is_conj() or tensor.is_neg():
        return "is a conjugate or negative view; resolve it first"
    if not tensor.is_contiguous():
        reach = 0
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size > 1 and stride <= reach:
                return "has elements that share memory, as after expand(); clone it first"
            reach += (size - 1) * stride
    return None


def bytes_needed(tensor: Tensor) -> int:
    """How far into its storage a strided tensor reaches."""
    if tensor.numel() == 0:
        return 0
    if tensor.is_contiguous():
        return int(tensor.storage_offset()) * tensor.element_size() + tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


def has_memory(tensor: Tensor) -> bool:
    """Whether the storage covers the tensor. It may have been freed, shrunk or never allocated."""
    needed = bytes_needed(tensor)
    return not needed or (tensor.untyped_storage().nbytes() >= needed and address_of(tensor) != 0)


def address_of(tensor: Tensor) -> int:
    """`tensor.data_ptr()`, which Accelerate overwrites with a number while it prepares FSDP2."""
    return Tensor.data_ptr(tensor)
