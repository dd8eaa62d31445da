"""A parameter, gradient or state tensor as kernels see it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from leanstep._backends.table import has_memory
from leanstep._kernel.job import Job, Region

Order = tuple[int, ...] | None
"""A permutation of dimensions, or None for the tensor's own."""


def real_shape(tensor: Tensor) -> tuple[int, ...]:
    """A complex tensor counts as pairs of reals."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def real_view(tensor: Tensor, order: Order = None) -> Tensor:
    """A plain real tensor on the same memory, which it keeps alive whatever `.data` becomes."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if order is None else tensor.permute(order)


def memory_order(tensor: Tensor) -> Order:
    """The order of dimensions that makes a permuted, gapless tensor contiguous."""
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    return order if tensor.permute(order).is_contiguous() else None


def job_for(param: Tensor, tensors: Mapping[str, Tensor]) -> Job:
    return Region(real_shape(param)).job(tensors)


def why_unreadable(tensor: Tensor) -> str | None:
    """What keeps a kernel from reading a dense tensor's memory, if anything."""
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
