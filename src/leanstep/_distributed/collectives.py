"""Reductions in place, for tensors on any device."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._compat import device_types


def overlay(tensor: Tensor, groups: Iterable[dist.ProcessGroup]) -> Tensor:
    """Fill in a tensor of which each rank has written a part over zeros. Parts may overlap.

    The largest byte is the written one, so every bit of any dtype arrives unchanged.
    """
    for group in groups:
        all_reduce(tensor.view(-1).view(torch.uint8), group)
    return tensor


def all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum over the ranks, or for bytes the maximum."""
    op = dist.ReduceOp.MAX if tensor.dtype == torch.uint8 else dist.ReduceOp.SUM
    if tensor.numel():
        # With FSDP's offload the step runs on a CPU, but NCCL carries only GPU tensors.
        types = device_types(group)
        carried = tensor if tensor.device.type in types else tensor.to(types[0])
        dist.all_reduce(carried, op, group)
        if carried is not tensor:
            tensor.copy_(carried)
    return tensor
