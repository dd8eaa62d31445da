"""Updates each weight during the backward pass, so that gradients never exist all at once."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from leanstep._backends import pinned
from leanstep._compat import autograd_engine, backward_roots, flattened_by, mark_stepped
from leanstep._distributed.sharding import local_part
from leanstep._runtime import autograd
from leanstep._runtime.modes import outside_autograd, untraced
from leanstep._runtime.plan import Plan, is_observed
from leanstep._runtime.results import StepResult
from leanstep._runtime.settings import Settings
from leanstep._runtime.transfers import SideStream, await_download, finish_transfers
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Scope

_AVERAGES_LATER = (
    "step_in_backward() cannot work under {}, which averages gradients over the ranks after they "
    "would have been applied. Use fully_shard, or ordinary steps"
)
_NEEDS_ALL = "step_in_backward() cannot work with a rule that needs all gradients for its step"


class Steppable(Protocol):
    """The optimizer."""

    state: Any
    _plan: Plan
    _result: StepResult
    _in_backward: BackwardHooks | None

    def _settings(self) -> Settings: ...
    def _step(self, settings: Settings, only: tuple[int, ...] | None = None) -> None: ...


class _Pass:
    """The step that one ``backward()`` takes. Parameters go by their ids."""

    call: autograd.BackwardCall

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.indices = {id(param): index for index, param in enumerate(settings.params)}
        self.arrivals: Counter[int] = Counter()
        self.results: dict[int, StepResult] = {}


class _Hook:
    """The garbage collector cannot see through a hook, so a strong one would leak the model."""

    def __init__(self, owner: BackwardHooks, param: Tensor) -> None:
        self.owner = weakref.ref(owner)
        self.remove = param.register_post_accumulate_grad_hook(self).remove

    @untraced
    def __call__(self, param: Tensor) -> None:
        if (owner := self.owner()) is not None:
            owner.on_gradient(param)
        else:
            self.remove()
            warnings.warn(
                "backward() no longer updates the weights of an optimizer that was dropped while "
                "step_in_backward() was on. Keep it or the handle, or call remove() first",
                RuntimeWarning,
                stacklevel=1,
            )


class StepInBackward:
    """What `Optimizer.step_in_backward` returns. In a ``with`` block, it is removed at the end."""

    def __init__(self, optimizer: Steppable) -> None:
        self._optimizer = optimizer
        self._hooks = optimizer._in_backward = BackwardHooks(optimizer)

    def remove(self) -> None:
        """Go back to ordinary steps."""
        self._hooks.remove()
        if self._optimizer._in_backward is self._hooks:
            self._optimizer._in_backward = None

    def __enter__(self) -> StepInBackward:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """Inside, ``backward()`` only adds to ``.grad``. The next one outside applies the sum."""
        before = self._hooks.is_accumulating
        self._hooks.is_accumulating = before or enabled
        try:
            yield
        finally:
            self._hooks.is_accumulating = before


_ACTIVE: weakref.WeakSet[BackwardHooks] = weakref.WeakSet()


class BackwardHooks:
    """The optimizer owns it, so it holds the optimizer weakly."""

    def __init__(self, optimizer: Steppable) -> None:
        self._optimizer: Steppable = weakref.proxy(optimizer)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._hooks: dict[Tensor, _Hook] = {}
        self._pass: _Pass | None = None
        self._passes_since_step = 0
        self._checked: list[object] = []
        self._graph_is_checked = False
        self._reentrant = False
        self._arrives_whole: dict[int, bool] = {}
        self._side_streams: dict[torch.device, SideStream] = {}
        self.is_accumulating = False

        autograd_engine()
        settings = optimizer._settings()
        _refuse_whole_step_needs(settings)
        _refuse_ddp(settings)
        for info in settings.infos:
            if any(info.param in other._hooks for other in _ACTIVE):
                raise RuntimeError(
                    f"step_in_backward() is already on for {info.name}; call remove() on the "
                    "handle that it returned"
                )
        self.watch(settings.params)
        _ACTIVE.add(self)
        self._wrapping = register_module_module_registration_hook(_notice_ddp)
        weakref.finalize(self, self._wrapping.remove)

    def finish_updates(self) -> None:
        """Wait for those that run beside the backward pass."""
        _finish(self._side_streams)

    def remove(self) -> None:
        self._wrapping.remove()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def watch(self, params: Iterable[Tensor]) -> None:
        """Hook the parameters, frozen ones too: they may be thawed at any time."""
        for param in params:
            trainable = param.requires_grad
            can_train = (param.is_floating_point() or param.is_complex()) and param.is_leaf
            if param not in self._hooks and can_train and not param.is_inference():
                param.requires_grad_(True)
                self._hooks[param] = _Hook(self, param)
                param.requires_grad_(trainable)

    def on_gradient(self, param: Tensor) -> None:
        if self.is_accumulating or param.grad is None:
            return
        with self._lock:
            if self._pass is None or self._pass.call.abandoned:
                self._begin()
            assert self._pass is not None
            key, current = id(param), self._pass
            if key not in current.indices:  # taken out of its group
                return
            if key in current.results:
                self._pass, self._arrives_whole[key] = None, False
                raise RuntimeError(
                    f"{current.settings.info(current.indices[key]).name} got more gradient after "
                    "step_in_backward() had updated it, so this step is wrong. Reentrant "
                    "checkpointing does that to a shared weight; pass use_reentrant=False"
                )
            # Under reentrant checkpointing a shared weight's gradient comes in parts, and only
            # counting them over a whole pass tells which weights those are.
            current.arrivals[key] += 1
            self._reentrant |= current.call.in_nested_call
            if self._arrives_whole.get(key, not self._reentrant):
                self._update(current, param)

    def step(self, settings: Settings) -> None:
        """Stands in for ``step()``: only gradients that no ``backward()`` applied are left."""
        passes, self._passes_since_step = self._passes_since_step, 0
        if left := [param for param in settings.params if param.grad is not None]:
            _refuse_whole_step_needs(settings)
            self.watch(left)  # a wrapper may have swapped them in
            self._optimizer._step(settings)
            for param in left:
                param.grad = None
        elif passes > 1:
            raise RuntimeError(
                f"backward() ran {passes} times before this step(), and under step_in_backward() "
                "each took a step. Run all but the last inside `with handle.accumulate():`"
            )

    def _begin(self) -> None:
        self._pass = None
        settings = self._optimizer._settings()
        _refuse_whole_step_needs(settings)
        indices = [index for index, param in enumerate(settings.params) if param.requires_grad]
        trainable = [*(id(settings.params[index]) for index in indices), *settings.configs]
        if trainable != self._checked:
            with outside_autograd():
                kinds = self._optimizer._plan.check(settings, self._optimizer.state, indices)
            if any(rounds_of(kind.spec, settings.step).needs_all for kind in {*kinds}):
                raise ValueError(_NEEDS_ALL)
            self.watch(settings.params)
            self._checked = trainable
        if not self._graph_is_checked:
            _refuse_ddp(settings)
            self._check_graph()
        current = _Pass(settings)
        current.call = autograd.BackwardCall(self._end, partial(_finish, self._side_streams))
        self._pass = current

    def _check_graph(self) -> None:
        roots = backward_roots()
        if autograd.is_under_grad_scaler(roots):
            raise RuntimeError(
                "step_in_backward() cannot work with a GradScaler, which unscales and checks "
                "gradients after backward(). Use bf16, or a fixed loss_scale with "
                "skip_nonfinite=False"
            )
        self._reentrant |= autograd.has_reentrant_checkpoint(roots)
        self._graph_is_checked = True

    def _update(self, current: _Pass, param: Tensor) -> None:
        settings, index = current.settings, current.indices[id(param)]
        update, grad = partial(self._optimizer._step, settings, (index,)), param.grad
        is_offloaded = settings.configs[settings.group_of(index)].offload
        with outside_autograd():
            if grad is not None and not grad.is_sparse:
                await_download(local_part(grad))
            if is_offloaded and pinned.has_own_memory(param.device) and grad is not None:
                if param.device not in self._side_streams:
                    self._side_streams[param.device] = SideStream(param.device)
                self._side_streams[param.device].run(update, local_part(grad))
            else:
                update()
        current.results[id(param)], param.grad = self._optimizer._result, None

    def _end(self) -> None:
        """Apply what was held back, or came only from earlier micro-batches."""
        current, self._pass = self._pass, None
        if current is None:
            return
        for param in current.settings.params:
            if param.grad is not None:
                self._update(current, param)
        settings, state = current.settings, self._optimizer.state
        idle = (index for key, index in current.indices.items() if key not in current.results)
        if observed := tuple(index for index in idle if is_observed(settings, state, index)):
            with outside_autograd():
                self._optimizer._step(settings, observed)
        if self._reentrant:
            for key, count in current.arrivals.items():
                self._arrives_whole[key] = self._arrives_whole.get(key, True) and count == 1
        self._passes_since_step += 1
        self.finish_updates()
        self._optimizer._result = StepResult.combined(current.results.values())
        mark_stepped(self._optimizer)


def _notice_ddp(module: object, name: str, child: object) -> None:
    """The search for DDP is slow, so it is repeated only when a model has been wrapped."""
    for hooks in _ACTIVE if isinstance(module, DistributedDataParallel) else ():
        hooks._graph_is_checked = False


def _finish(side_streams: dict[torch.device, SideStream]) -> None:
    for stream in side_streams.values():
        stream.finish()
    finish_transfers()


def _refuse_whole_step_needs(settings: Settings) -> None:
    """Whatever must see every gradient, or every rank's, before the first update."""
    first = settings.groups[0]
    if settings.step.clip_scope not in (None, Scope.TENSOR):
        raise ValueError(
            f"step_in_backward() cannot clip by a {first['clip_scope']} norm, which is known only "
            "after backward(). Use max_grad_value, or clip_scope='tensor' with skip_nonfinite=False"
        )
    if first["loss_scale"] == "dynamic":
        raise ValueError(
            "step_in_backward() cannot skip a whole step, as loss_scale='dynamic' needs. Use a "
            "fixed loss_scale with skip_nonfinite=False"
        )
    if settings.step.checks:
        raise ValueError(
            "step_in_backward() cannot skip a whole step for a gradient that is not finite. Pass "
            "skip_nonfinite=False; max_grad_norm and loss_scale turn it on otherwise"
        )
    if settings.step_state:
        raise ValueError(_NEEDS_ALL)
    if settings.partition.whole_groups() or flattened_by(settings.params[:1]):
        raise RuntimeError(_AVERAGES_LATER.format("ZeRO or the first FSDP"))


def _refuse_ddp(settings: Settings) -> None:
    if autograd.is_under_ddp(settings.params):
        raise RuntimeError(_AVERAGES_LATER.format("DDP"))
