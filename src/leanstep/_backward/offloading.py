"""Moves each gradient to the host as it arrives, and leaves a stand-in in ``.grad``."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._backward.autograd import BackwardCall
from leanstep._backward.hooks import GradientHooks
from leanstep._backward.stepping import BackwardSteps
from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._frameworks import checks
from leanstep._frameworks.fsdp import SyncWatch
from leanstep._offload.host_gradients import HostGradient
from leanstep._offload.outbox import Outbox
from leanstep._offload.stand_ins import StandIn, set_local_gradient, source_of
from leanstep._offload.transfers import await_download
from leanstep._state.allocate import still_to_pin
from leanstep._state.manager import needs_state
from leanstep._step.settings import Group, Settings
from leanstep._torch import pinned
from leanstep._torch.modes import outside_autograd
from leanstep._torch.private import autograd_engine, is_view
from leanstep._torch.tensors import why_unreadable

_SHARED = (
    "offload_gradients=True leaves a gradient on the device while other code holds it or its "
    "memory, since that code would no longer see it"
)


class Owner(Protocol):
    """The optimizer."""

    state: Any
    param_groups: list[Group]
    _in_backward: BackwardSteps | None

    def _place_of(self, param: Tensor) -> tuple[int, int] | None: ...
    def _settings(self) -> Settings: ...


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
        self._outboxes: dict[torch.device, Outbox] = {}
        self._reservation: pinned.Reservation | None = None
        self._sync = SyncWatch()
        self._running: BackwardCall | None = None
        self._refused_in: BackwardCall | None = None
        self._ids: list[int] = []
        self._has_checked_frameworks = False

    def watch(self, params: Sequence[Tensor]) -> None:
        self._hooks.watch(params)
        self._reservation = None

    def follow(self, groups: Sequence[Group]) -> None:
        """Take up what was done to the groups."""
        params = [p for group in groups if group["offload_gradients"] for p in group["params"]]
        if (ids := list(map(id, params))) != self._ids:
            self._hooks.watch_only(params)
            self._homes = {p: home for p, home in self._homes.items() if p in self._hooks}
            self._sync.watch_only(params)
            self._ids, self._reservation = ids, None

    def on_gradient(self, param: Tensor) -> None:
        optimizer, grad = self._optimizer, param.grad
        in_backward, place = optimizer._in_backward, optimizer._place_of(param)
        if grad is None or place is None or (in_backward and not in_backward.is_accumulating):
            return
        self._send_at_end_of_backward()
        source, group = source_of(grad), optimizer.param_groups[place[0]]
        # A gradient with a graph of its own is still in use, and a sparse one is small.
        stays = grad.requires_grad or grad.is_sparse or not group["offload_gradients"]
        if stays or (isinstance(source, HostGradient) and source.resident is None):
            return
        del grad
        with self._lock, outside_autograd():
            if not self._has_checked_frameworks:
                checks.check_gradient_offload(list(self._hooks))
                self._has_checked_frameworks = True
            if self._refused_in is None or self._refused_in.abandoned:
                self._offload(param, group["backend"])

    def _send_at_end_of_backward(self) -> None:
        """Small gradients wait for others to fill their pack. The last pack has no more to come."""
        with self._lock:
            is_arranged = self._running is not None and not self._running.abandoned
            if not is_arranged and autograd_engine().current_task() != -1:
                self._running = BackwardCall(partial(_send_waiting, self._outboxes), lambda: None)

    def _offload(self, param: Tensor, backend: str) -> None:
        assert param.grad is not None
        local = local_part(param.grad)
        values = (local.fetched() if isinstance(local, StandIn) else local).detach()
        if not values.numel() or why_unreadable(values):
            return
        try:
            memory = self._memory(param, values)
            source = HostGradient(memory, values, backend, self._outbox(values.device))
        except torch.OutOfMemoryError as error:
            # The pass goes on, so that no gradient is lost. The device may run out before it ends.
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
            self._refused_in = BackwardCall(partial(_raise, str(error)), lambda: None)
            return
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
        if not pinned.has_own_memory(grad.device):
            return grad.new_empty(shape)
        self._reservation = self._reservation or self._reserve()
        with self._reservation.active():
            return pinned.pinned_zeros(shape, grad.dtype, grad.device, (grad.device, grad.dtype))

    def _reserve(self) -> pinned.Reservation:
        """Raises unless the host has room for the gradients, and for any state that will follow."""
        gradients = [
            ((param.device, _gradient_dtype(param)), _gradient_bytes(param))
            for param in self._hooks
            if param not in self._homes and pinned.has_own_memory(param.device)
        ]
        state, infos = self._optimizer.state, self._optimizer._settings().infos
        states = still_to_pin((x for x in infos if needs_state(x.param, state)), state)
        pinned.require_room(sum(size for _, size in (*gradients, *states)))
        return pinned.Reservation(gradients)

    def _outbox(self, device: torch.device) -> Outbox:
        if device not in self._outboxes:
            total = sum(_gradient_bytes(param) for param in self._hooks if param.device == device)
            self._outboxes[device] = Outbox(device, total)
        return self._outboxes[device]


def _send_waiting(outboxes: dict[torch.device, Outbox]) -> None:
    with outside_autograd():
        for outbox in list(outboxes.values()):
            outbox.flush_all()


def _gradient_dtype(param: Tensor) -> torch.dtype:
    return param.grad_dtype or param.dtype


def _gradient_bytes(param: Tensor) -> int:
    """The size of this rank's part of the gradient, or 0 if the parameter gets none."""
    if is_lazy(param) or not param.requires_grad:
        return 0
    return local_part(param).numel() * _gradient_dtype(param).itemsize


def _raise(message: str) -> NoReturn:
    raise torch.OutOfMemoryError(message)
