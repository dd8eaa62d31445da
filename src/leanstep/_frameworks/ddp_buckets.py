"""Keeps DDP right when weights change their dtype after it has wrapped them.

DDP fixes its buckets' dtypes, and a weight with a new dtype silently loses DDP's hook. So the
wrapper gets a new reducer.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from leanstep._torch.modes import untraced
from leanstep._torch.private import ddp_comm_hooks, hook_ddp_reducer, rebuild_ddp_reducer


class BucketKeeper:
    """Rebuilds the reducers of the wrappers that it watches.

    Args:
        before_forward: A bound method to call with a wrapper before each pass that records
            gradients. It is held weakly.
        most_ranks: Over more ranks than these, bf16 gradients are summed in fp32.
    """

    def __init__(
        self, before_forward: Callable[[DistributedDataParallel], None], most_ranks: int
    ) -> None:
        self._before_forward = weakref.WeakMethod(before_forward)
        self._most_ranks = most_ranks
        self._hooks: weakref.WeakKeyDictionary[DistributedDataParallel, _ForwardHook]
        self._hooks = weakref.WeakKeyDictionary()

    @property
    def is_watching(self) -> bool:
        return bool(self._hooks)

    @property
    def lends_gradients(self) -> bool:
        """Whether a wrapper makes gradients views of its buckets."""
        return any(wrapper.gradient_as_bucket_view for wrapper in self._hooks)

    def watch(self, wrapper: DistributedDataParallel) -> None:
        if wrapper not in self._hooks:
            self._hooks[wrapper] = _ForwardHook(self._before_forward, self._most_ranks)
            wrapper.register_forward_pre_hook(self._hooks[wrapper])

    def rebuild(self, wrapper: DistributedDataParallel) -> None:
        """Call it on all ranks, and not between a forward and a backward pass."""
        self.watch(wrapper)
        self._hooks[wrapper].rebuild(wrapper)

    def mark_stale(self) -> None:
        """Have each reducer rebuilt before its next forward pass."""
        for hook in self._hooks.values():
            hook.is_stale = True


class _ForwardHook:
    """It outlives its keeper, since a reducer may be stale when the optimizer is gone."""

    def __init__(self, before_forward: "weakref.WeakMethod[Any]", most_ranks: int) -> None:
        self.is_stale = False
        self._is_first = True
        self._before_forward = before_forward
        self._most_ranks = most_ranks

    @untraced
    def __call__(self, wrapper: DistributedDataParallel, _inputs: object) -> None:
        if not torch.is_grad_enabled():
            return
        if before_forward := self._before_forward():
            before_forward(wrapper)
        if self.is_stale or (self._is_first and self._needs_wide_sums(wrapper)):
            self.rebuild(wrapper)
        self._is_first = False

    def rebuild(self, wrapper: DistributedDataParallel) -> None:
        rebuild_ddp_reducer(wrapper)
        if self._needs_wide_sums(wrapper):
            hook_ddp_reducer(wrapper, wrapper.process_group, _average_in_fp32)
        self.is_stale = False

    def _needs_wide_sums(self, wrapper: DistributedDataParallel) -> bool:
        return wrapper.process_group.size() > self._most_ranks and not ddp_comm_hooks(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the wrapper gets ``{}.get``, which as a hook passes the inputs on."""
        return getattr, ({}, "get")


def _average_in_fp32(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    gradients = bucket.buffer()
    wide = gradients.to(torch.promote_types(gradients.dtype, torch.float32)).div_(group.size())
    done = dist.all_reduce(wide, group=group, async_op=True).get_future()
    return done.then(lambda _: gradients.copy_(wide))  # type: ignore[no-any-return]


def largest_over_ranks(wrapper: DistributedDataParallel, numbers: Sequence[int]) -> list[int]:
    tensor = torch.tensor(numbers, device=wrapper.device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, wrapper.process_group)
    return tensor.tolist()
