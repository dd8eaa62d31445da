"""Moves each gradient to the host as it arrives, and leaves a stand-in in ``.grad``."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._backward.autograd import BackwardCall
from leanstep._backward.hooks import GradientHooks
from leanstep._backward.sharing import are_gradients_shared, gradient_owners, gradient_storage
from leanstep._backward.stepping import BackwardSteps
from leanstep._distributed.sharding import local_part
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
from leanstep._torch.private import autograd_engine
from leanstep._torch.releases import gradient_dtype
from leanstep._torch.tensors import why_unreadable

_SHARED = (
    "offload_gradients=True leaves a gradient on the device while other code holds it or its "
    "memory, since that code would no longer see it"
)


class Owner(Protocol):
    """What `GradientOffload` uses of the optimizer, whose class belongs to a later layer."""

    state: Any
    param_groups: list[Group]
    _in_backward: BackwardSteps | None

    def _place_of(self, param: Tensor) -> tuple[int, int] | None: ...
    def _settings(self) -> Settings: ...


class _Home(NamedTuple):
    """A parameter's host memory. Pinning is slow, so it serves one gradient after another."""

    memory: Tensor
    gradient: weakref.ref[HostGradient]
    """The latest gradient that was put there."""


class GradientOffload:
    """Offloads the gradients of the groups that have ``offload_gradients=True``.

    The optimizer owns this object, which therefore holds the optimizer weakly.
    """

    def __init__(self, optimizer: Owner) -> None:
        self._optimizer: Owner = weakref.proxy(optimizer)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._hooks = GradientHooks(self)
        self._homes: dict[Tensor, _Home] = {}
        self._outboxes: dict[torch.device, Outbox] = {}
        self._reservation: pinned.Reservation | None = None
        self._sync = SyncWatch()
        self._running: BackwardCall | None = None
        """The backward pass at whose end the waiting gradients will be sent."""
        self._refused_in: BackwardCall | None = None
        """The backward pass in which memory ran out. It offloads no more, and raises at its end."""
        self._shared: dict[int, list[Tensor]] = {}
        """The parameters whose gradients wait for other owners to let go, by storage address."""
        self._param_ids: list[int] = []
        self._has_checked_frameworks = False

    def watch(self, params: Sequence[Tensor]) -> None:
        self._hooks.watch(params)
        self._reservation = None

    def follow(self, groups: Sequence[Group]) -> None:
        """Watch exactly the parameters whose groups now ask for offloaded gradients."""
        params = [p for group in groups if group["offload_gradients"] for p in group["params"]]
        param_ids = list(map(id, params))
        if param_ids != self._param_ids:
            self._hooks.watch_only(params)
            self._homes = {p: home for p, home in self._homes.items() if p in self._hooks}
            self._sync.watch_only(params)
            self._param_ids = param_ids
            self._reservation = None

    def on_gradient(self, param: Tensor) -> None:
        optimizer = self._optimizer
        grad = param.grad
        in_backward = optimizer._in_backward
        place = optimizer._place_of(param)
        if grad is None or place is None:
            return
        if in_backward and not in_backward.is_accumulating:  # the gradient is applied instead
            return
        self._send_at_end_of_backward()
        source = source_of(grad)
        group = optimizer.param_groups[place[0]]
        # A gradient with a graph of its own is still in use, and a sparse one is small.
        if grad.requires_grad or grad.is_sparse or not group["offload_gradients"]:
            return
        if isinstance(source, HostGradient) and source.resident is None:  # it is on the host
            return
        del grad, source  # these references would be taken for the user's
        with self._lock, outside_autograd():
            if not self._has_checked_frameworks:
                checks.check_gradient_offload(list(self._hooks))
                self._has_checked_frameworks = True
            storage = gradient_storage(param)
            if storage is None:
                self._offload(param)
            else:
                params = [*self._shared.pop(storage, ()), param]
                # A flat buffer may hold thousands of gradients, so the quick count comes first.
                if gradient_owners(param) > len(params):
                    self._shared[storage] = params
                else:
                    self._offload_unless_shared(storage, params)

    def _offload_unless_shared(self, storage: int, params: list[Tensor]) -> None:
        """Offload the gradients on one storage, or let them wait if it has other owners.

        Autograd itself may be such an owner. It gives parameters that were concatenated the pieces
        of one gradient, and those leave together when the last has arrived.
        """
        params = [param for param in dict.fromkeys(params) if gradient_storage(param) == storage]
        if params and are_gradients_shared(params):
            self._shared[storage] = params
            return
        for param in params:
            self._offload(param)

    def _end_backward(self) -> None:
        """Offload the gradients that only the backward pass had shared, and send all that wait."""
        with self._lock, outside_autograd():
            for storage in list(self._shared):
                self._offload_unless_shared(storage, self._shared.pop(storage))
            for outbox in list(self._outboxes.values()):
                outbox.flush_all()
            if self._shared:
                self._shared.clear()
                warnings.warn(_SHARED, stacklevel=1)

    def _send_at_end_of_backward(self) -> None:
        """Arrange that the gradients which still wait when the backward pass ends are sent then.

        Small gradients wait for others to fill their pack, and the last pack may never be full.
        """
        with self._lock:
            is_arranged = self._running is not None and not self._running.abandoned
            if not is_arranged and autograd_engine().current_task() != -1:
                # The engine may keep its callbacks for a while, and must not keep the host memory.
                on_end = partial(_call_if_alive, weakref.WeakMethod(self._end_backward))
                self._running = BackwardCall(on_end, lambda: None)

    def _offload(self, param: Tensor) -> None:
        """Send a parameter's gradient to the host, and leave a stand-in."""
        place = self._optimizer._place_of(param)
        if place is None or not (self._refused_in is None or self._refused_in.abandoned):
            return
        backend = self._optimizer.param_groups[place[0]]["backend"]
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
        set_local_gradient(param, StandIn.of(source, source.like, values.device))
        self._homes[param] = _Home(memory, weakref.ref(source))
        await_download(values)
        source.write(values)

    def _memory(self, param: Tensor, grad: Tensor) -> Tensor:
        """Host memory for `grad`.

        The parameter's last memory is used again, unless it has the values of an earlier gradient
        that someone still holds.
        """
        home = self._homes.get(param)
        shape = torch.Size([grad.numel()])
        if home and home.memory.shape == shape and home.memory.dtype == grad.dtype:
            earlier = home.gradient()
            if earlier is None or earlier.resident is not None:
                return home.memory
        if not pinned.has_own_memory(grad.device):
            return grad.new_empty(shape)
        if self._reservation is None:
            self._reservation = self._reserve()
        with self._reservation.active():
            return pinned.pinned_zeros(shape, grad.dtype, grad.device, (grad.device, grad.dtype))

    def _reserve(self) -> pinned.Reservation:
        """Reserve pinned memory for the gradients that have none yet.

        It raises unless the host has room for them, and for any state that will follow.
        """
        gradients = [
            ((param.device, _gradient_dtype(param)), _gradient_bytes(param))
            for param in self._hooks
            if param not in self._homes and pinned.has_own_memory(param.device)
        ]
        state = self._optimizer.state
        infos = self._optimizer._settings().infos
        states = still_to_pin((info for info in infos if needs_state(info.param, state)), state)
        pinned.require_room(sum(size for _, size in (*gradients, *states)))
        return pinned.Reservation(gradients)

    def _outbox(self, device: torch.device) -> Outbox:
        if device not in self._outboxes:
            total = sum(_gradient_bytes(param) for param in self._hooks if param.device == device)
            self._outboxes[device] = Outbox(device, total)
        return self._outboxes[device]


def _call_if_alive(weak_method: weakref.WeakMethod[Callable[[], None]]) -> None:
    method = weak_method()
    if method is not None:
        method()


def _gradient_dtype(param: Tensor) -> torch.dtype:
    return gradient_dtype(param) or param.dtype


def _gradient_bytes(param: Tensor) -> int:
    """The size of this rank's part of the gradient, or 0 if the parameter gets none."""
    if is_lazy(param) or not param.requires_grad:
        return 0
    return local_part(param).numel() * _gradient_dtype(param).itemsize


def _raise(message: str) -> NoReturn:
    raise torch.OutOfMemoryError(message)
