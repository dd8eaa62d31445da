"""Finds out whether other code can see the memory of a gradient."""

import weakref
from itertools import pairwise

from torch import Tensor

from leanstep._backward.applied_gradients import AppliedGradient
from leanstep._distributed.sharding import is_dtensor
from leanstep._offload.stand_ins import StandIn
from leanstep._torch.private import storage_owners
from leanstep._torch.tensors import bytes_needed, why_unreadable


def gradient_storage(param: Tensor) -> int | None:
    """The address of the storage of a parameter's gradient, or None if sharing is no concern.

    FSDP's gradients lie in a common buffer, but it does not read that again. What autograd has
    added to an applied gradient is only lent, and has to be copied in any case.
    """
    grad = param.grad
    if isinstance(grad, StandIn):
        if isinstance(grad.source, AppliedGradient):
            return None
        grad = grad.source.resident
    if grad is None or is_dtensor(grad) or not grad.numel() or why_unreadable(grad):
        return None
    return grad.untyped_storage().data_ptr()


def gradient_owners(param: Tensor) -> int:
    """How many tensors lie on the storage that `gradient_storage` has found."""
    grad = param.grad
    if isinstance(grad, StandIn):
        grad = grad.source.resident
    assert grad is not None
    return storage_owners(grad)


def are_gradients_shared(params: list[Tensor]) -> bool:
    """Whether anything but these parameters' ``.grad`` can see their gradients' memory.

    The gradients must lie on one storage, and the caller must hold none of them.
    """
    aliases = [_alias(param.grad) for param in params]
    if aliases[0].is_cpu and not aliases[0].untyped_storage().resizable():
        return True  # torch does not own the memory, which may be numpy's or another process's
    # A storage counts a tensor once, however many hold that. So the parameters let go of their
    # gradients for a moment, and only those that other code holds remain.
    survivors = [weakref.ref(param.grad) for param in params]
    try:
        for param in params:
            param.grad = None
        return storage_owners(aliases[0]) > len(aliases) or _overlap(aliases)
    finally:
        for param, alias, survivor in zip(params, aliases, survivors, strict=True):
            grad = survivor()
            param.grad = alias if grad is None else grad


def _alias(grad: Tensor | None) -> Tensor:
    """A new, plain tensor on a gradient's memory."""
    assert grad is not None
    return (grad.fetched() if isinstance(grad, StandIn) else grad).detach()


def _overlap(tensors: list[Tensor]) -> bool:
    """Whether any two tensors on one storage reach into the same range of bytes."""
    if len(tensors) == 1:
        return False
    ranges = sorted((x.storage_offset() * x.element_size(), bytes_needed(x)) for x in tensors)
    return any(start < end for (_, end), (start, _) in pairwise(ranges))
