"""Collectives for tensors on any device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._torch.private import device_types


def overlay(tensor: Tensor, groups: Iterable[dist.ProcessGroup]) -> Tensor:
    """Fill in a tensor of which each rank has written a part over zeros. Parts may overlap.

    It takes the maximum of each byte, which is the written one. So every bit of any dtype arrives
    unchanged.
    """
    for group in groups:
        all_reduce(tensor.view(-1).view(torch.uint8), group)
    return tensor


def all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Replace `tensor` by its sum over the ranks, or by the maximum if its dtype is uint8."""
    op = dist.ReduceOp.MAX if tensor.dtype == torch.uint8 else dist.ReduceOp.SUM
    if tensor.numel():
        carried = _carried(tensor, group)
        dist.all_reduce(carried, op, group)
        if carried is not tensor:
            tensor.copy_(carried)
    return tensor


def all_to_all(
    parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: dist.ProcessGroup
) -> list[Tensor]:
    """Send each rank one of `parts`, and get from each a tensor of one of `shapes`."""
    sent_sizes = [part.numel() for part in parts]
    received_sizes = list(map(math.prod, shapes))
    outgoing = _carried(torch.cat([part.reshape(-1) for part in parts]), group)
    incoming = outgoing.new_empty(sum(received_sizes))
    dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group)
    arrived = incoming.to(parts[0].device).split(received_sizes)
    return [flat.view(tuple(shape)) for flat, shape in zip(arrived, shapes, strict=True)]


def _carried(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return `tensor`, or a copy of it on a device that the group's backend can send from.

    With FSDP's offload the step runs on a CPU, but NCCL carries only GPU tensors.
    """
    types = device_types(group)
    return tensor if tensor.device.type in types else tensor.to(types[0])
