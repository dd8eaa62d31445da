"""Moves each gradient to the host as it arrives, and leaves a stand-in in ``.grad``."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from leanstep._backends import pinned
from leanstep._backends.tensors import why_unreadable
from leanstep._compat import is_view
from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._runtime import hosts
from leanstep._runtime.autograd import BackwardCall
from leanstep._runtime.backward import BackwardSteps
from leanstep._runtime.hooks import GradientHooks
from leanstep._runtime.host_gradients import HostGradient
from leanstep._runtime.modes import outside_autograd
from leanstep._runtime.settings import Group
from leanstep._runtime.stand_ins import StandIn, set_local_gradient, source_of
from leanstep._runtime.transfers import Transfers, await_download

_SHARED = (
    "offload_gradients=True leaves a gradient on the device while other code holds it or its "
    "memory, since that code would no longer see it"
)


class Owner(Protocol):
    """The optimizer."""

    param_groups: list[Group]
    _in_backward: BackwardSteps | None

    def _place_of(self, param: Tensor) -> tuple[int, int] | None: ...


class _Home(NamedTuple):
    """Pinning is slow, so a parameter's host memory serves one gradient after another."""

    memory: Tensor
    tenant: weakref.ref[HostGradient]


class GradientOffload:
    """The optimizer owns it, so it holds the optimizer weakly."""

    def __init__(self, optimizer: Owner) -> None:
        self._optimizer: Owner = weakref.proxy(optimizer)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._hooks = GradientHooks(self)
        self._homes: dict[Tensor, _Home] = {}
        self._transfers: set[Transfers] = set()
        self._refused_in: BackwardCall | None = None
        self._ids: list[int] = []
        self._has_checked_hosts = False

    def watch(self, params: Sequence[Tensor]) -> None:
        self._hooks.watch(params)

    def follow(self, groups: Sequence[Group]) -> None:
        """Take up what was done to the groups."""
        params = [p for group in groups if group["offload_gradients"] for p in group["params"]]
        if (ids := list(map(id, params))) != self._ids:
            self._hooks.watch_only(params)
            self._homes = {p: home for p, home in self._homes.items() if p in self._hooks}
            self._ids = ids

    def on_gradient(self, param: Tensor) -> None:
        optimizer, grad = self._optimizer, param.grad
        in_backward, place = optimizer._in_backward, optimizer._place_of(param)
        if grad is None or place is None or (in_backward and not in_backward.is_accumulating):
            return
        source, group = source_of(grad), optimizer.param_groups[place[0]]
        # A gradient with a graph of its own is still in use, and a sparse one is small.
        stays = grad.requires_grad or grad.is_sparse or not group["offload_gradients"]
        if stays or (isinstance(source, HostGradient) and source.resident is None):
            return
        del grad
        with self._lock, outside_autograd():
            if not self._has_checked_hosts:
                hosts.check_gradient_offload(list(self._hooks))
                self._has_checked_hosts = True
            if self._refused_in is None or self._refused_in.abandoned:
                self._offload(param, group["backend"])

    def _offload(self, param: Tensor, backend: str) -> None:
        assert param.grad is not None
        local = local_part(param.grad)
        values = (local.fetched() if isinstance(local, StandIn) else local).detach()
        if not values.numel() or why_unreadable(values):
            return
        try:
            source = HostGradient(memory := self._memory(param, values), values, backend)
        except torch.OutOfMemoryError as error:
            # The pass goes on, so that no gradient is lost. The device may run out before it ends.
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
            self._refused_in = BackwardCall(partial(_raise, str(error)), lambda: None)
            return
        self._transfers.add(Transfers.of(values.device))
        # FSDP's gradients are views too, but of a buffer that it does not read again.
        may_be_shared = not (is_dtensor(param.grad) or isinstance(local, StandIn))
        view, survivor = local if is_view(local) else None, weakref.ref(local)
        del local
        set_local_gradient(param, StandIn.of(source, source.like, values.device))
        if may_be_shared and (view is not None or survivor() is not None):
            param.grad = survivor()
            warnings.warn(_SHARED, stacklevel=1)
            return
        self._homes[param] = _Home(memory, weakref.ref(source))
        await_download(values)
        source.write(values)

    def _memory(self, param: Tensor, grad: Tensor) -> Tensor:
        """An earlier gradient that someone still holds keeps its memory."""
        home, shape = self._homes.get(param), torch.Size([grad.numel()])
        if home and (home.memory.shape, home.memory.dtype) == (shape, grad.dtype):
            tenant = home.tenant()
            if tenant is None or tenant.resident is not None:
                return home.memory
        if pinned.has_own_memory(grad.device):
            return pinned.pinned_zeros(shape, grad.dtype, grad.device)
        return grad.new_empty(shape)


def _raise(message: str) -> NoReturn:
    raise torch.OutOfMemoryError(message)
