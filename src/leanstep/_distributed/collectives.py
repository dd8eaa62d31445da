"""Reductions in place, for tensors on any device."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._compat import device_types


def add_up(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _all_reduce(tensor, group, dist.ReduceOp.SUM)


def overlay(tensor: Tensor, groups: Iterable[dist.ProcessGroup]) -> Tensor:
    """Fill in a tensor of which each rank has written a part over zeros. Parts may overlap.

    The largest byte is the written one, so every bit of any dtype arrives unchanged.
    """
    for group in groups:
        _all_reduce(tensor.view(-1).view(torch.uint8), group, dist.ReduceOp.MAX)
    return tensor


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup, op: dist.ReduceOp.RedOpType) -> Tensor:
    if tensor.numel():
        # With FSDP's offload the step runs on a CPU, but NCCL carries only GPU tensors.
        types = device_types(group)
        carried = tensor if tensor.device.type in types else tensor.to(types[0])
        dist.all_reduce(carried, op, group)
        if carried is not tensor:
            tensor.copy_(carried)
    return tensor
