"""Updates weights during the backward pass, a bucket at a time, and frees their gradients."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from leanstep._backward import autograd
from leanstep._backward.applied_gradients import AppliedGradients, ScalerMark, clear_applied
from leanstep._backward.hooks import GradientHooks
from leanstep._frameworks import checks, reentrant
from leanstep._frameworks.ddp import DdpWatch
from leanstep._offload import transfers
from leanstep._offload.buckets import share_of_bucket
from leanstep._offload.transfers import Transfers
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Scope
from leanstep._step.measuring import measured
from leanstep._step.plan import Part, Plan, is_observed
from leanstep._step.results import StepResult
from leanstep._step.settings import Group, Settings
from leanstep._torch import pinned
from leanstep._torch.modes import Uninterrupted, outside_autograd
from leanstep._torch.private import autograd_engine, local_tensors, mark_stepped

_NEEDS_ALL = (
    "step_in_backward cannot work with a rule that needs all gradients for its step. Use "
    "offload_gradients=True"
)
_HALF_STEP = "backward() has updated some weights and not the others"


class Steppable(Protocol):
    """The optimizer."""

    state: Any
    param_groups: list[Group]
    _plan: Plan
    _ddp: DdpWatch
    _result: StepResult
    _damage: str | None
    _in_backward: BackwardSteps | None

    def _settings(self) -> Settings: ...
    def _await_state(self) -> None: ...
    def _step(self, settings: Settings, part: Part | None = None) -> None: ...


class _Bucket:
    """Gradients of one device that wait for their update."""

    def __init__(self, device: torch.device) -> None:
        self.indices: set[int] = set()
        self.filled, self.has_streams = 0.0, device.type == "cuda"
        self.streams: set[Any] = set()
        """Those on which they arrived. FSDP has two."""


class _Pass:
    """The step that one ``backward()`` takes."""

    call: autograd.BackwardCall

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.indices = {id(param): index for index, param in enumerate(settings.params)}
        self.arrivals: Counter[int] = Counter()
        self.waiting: dict[torch.device, _Bucket] = {}
        self.applied: set[int] = set()
        self.results: dict[tuple[int, ...], StepResult] = {}
        self.expected: dict[int, tuple[int, float]] = {}
        """The index, and the share of a bucket, of each gradient that will come whole."""


class StepInBackward:
    """What `Optimizer.step_in_backward` returns. In a ``with`` block, it is removed at the end."""

    def __init__(self, optimizer: Steppable) -> None:
        steps = optimizer._in_backward
        if not (steps and steps.is_from_option):
            steps = optimizer._in_backward = BackwardSteps(optimizer, is_from_option=False)
        self._optimizer, self._steps = optimizer, steps

    def remove(self) -> None:
        """Go back to ordinary steps."""
        self._steps.remove()
        if self._optimizer._in_backward is self._steps:
            self._optimizer._in_backward = None
            for group in self._optimizer.param_groups:
                group["step_in_backward"] = False

    def __enter__(self) -> StepInBackward:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """Inside, ``backward()`` only adds to ``.grad``. The next one outside applies the sum."""
        before = self._steps.is_accumulating
        self._steps.is_accumulating, self._steps.knows_micro_batches = before or enabled, True
        try:
            yield
        finally:
            self._steps.is_accumulating = before


_ACTIVE: weakref.WeakSet[BackwardSteps] = weakref.WeakSet()


class BackwardSteps:
    """The optimizer owns it, so it holds the optimizer weakly."""

    def __init__(self, optimizer: Steppable, is_from_option: bool) -> None:
        self._optimizer: Steppable = weakref.proxy(optimizer)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self.hooks = GradientHooks(self, _warn_of_dropped_optimizer)
        self._pass: _Pass | None = None
        self._passes_since_step = 0
        self._checked: list[object] = []
        self._places: dict[int, tuple[int, float]] = {}
        self._scaler_mark = ScalerMark()
        self._applied = AppliedGradients(self._scaler_mark)
        self._wrappers_checked: int | None = None
        """How many DDP wrappers there had been when the frameworks were last checked."""
        self._reentrant = self._has_stand_ins = False
        self._arrives_whole: dict[int, bool] = {}
        self._transfers: set[Transfers] = set()
        self.is_from_option = is_from_option
        self.is_accumulating = self.knows_micro_batches = False

        autograd_engine()
        refuse_whole_step_needs(settings := optimizer._settings())
        checks.refuse_late_averaging(settings)
        for info in settings.infos:
            if any(info.param in other.hooks for other in _ACTIVE):
                raise RuntimeError(
                    f"step_in_backward is already on for {info.name}; call remove() on the "
                    "handle that it returned"
                )
        self.hooks.watch(settings.params)
        _ACTIVE.add(self)

    def remove(self) -> None:
        self._end_failed_pass()
        self._clear_stand_ins()
        self.hooks.watch_only(())

    def finish_updates(self) -> None:
        """Wait for those that run beside the backward pass, and notice one that has failed."""
        _finish(self._transfers)
        self._end_failed_pass()

    def refuse_half_step(self) -> None:
        """A signal's handler may try to save while ``backward()`` is still running."""
        if self._pass and self._pass.results:
            raise RuntimeError(f"{_HALF_STEP}, so the optimizer's state is not whole")

    def forget_pass(self) -> None:
        self._pass, self._has_stand_ins = None, True
        self._scaler_mark.was_scaled = False

    def step(self, settings: Settings) -> None:
        """Stands in for ``step()``: only gradients that no ``backward()`` applied are left."""
        passes, self._passes_since_step = self._passes_since_step, 0
        self._optimizer._await_state()
        if left := self._applied.others(settings.params):
            refuse_whole_step_needs(settings)
            self._clear_stand_ins()
            self.hooks.watch(left)  # a wrapper may have swapped them in
            self._optimizer._step(settings)
            for param in left:
                param.grad = None
        elif passes > 1:
            raise RuntimeError(
                f"backward() ran {passes} times before this step(), and under step_in_backward "
                "each took a step. Run all but the last inside `with handle.accumulate():`, or "
                "use offload_gradients=True instead"
            )

    def on_gradient(self, param: Tensor) -> None:
        with self._lock:
            # The short way, since a small tensor's backward pass takes only microseconds.
            current, key = self._pass, id(param)
            is_expected = current and key in current.expected and key not in current.arrivals
            if current and is_expected and current.call.is_outermost() and param.grad is not None:
                current.arrivals[key] = 1
                self._enqueue(current, param.device, *current.expected[key])
                return
            if self._has_stand_ins or self._pass is None or self._pass.call.abandoned:
                self._end_failed_pass()
                clear_applied(param, is_kept=self.is_accumulating or self._reentrant)
                self._clear_stand_ins()
                if self.is_accumulating or param.grad is None:
                    return
                self._pass = self._begin()
            current = self._pass
            if (index := current.indices.get(key)) is None:  # taken out of its group
                return
            if index in current.applied:
                self._arrives_whole[key] = False
                raise RuntimeError(
                    f"{current.settings.info(index).name} got more gradient after "
                    "step_in_backward had updated it, so this step is wrong. Reentrant "
                    "checkpointing does that to a shared weight; pass use_reentrant=False"
                )
            # Under reentrant checkpointing a shared weight's gradient comes in parts, and only
            # counting them over a whole pass tells which weights those are.
            current.arrivals[key] += 1
            if not current.call.is_outermost():
                self._reentrant, current.expected = True, {}
            if self._arrives_whole.get(key, not self._reentrant) and param.grad is not None:
                self._enqueue(current, param.device, index, share_of_bucket(param))

    def _end_failed_pass(self) -> None:
        if self._scaler_mark.was_scaled:
            self._scaler_mark.was_scaled = False
            self._optimizer._damage = (
                "backward() has applied gradients that a GradScaler had scaled"
            )
        if self._pass and self._pass.call.abandoned:
            if self._pass.results:
                self._optimizer._damage = f"a failed {_HALF_STEP}"
            self.forget_pass()

    def _clear_stand_ins(self) -> None:
        for param in self.hooks if self._has_stand_ins else ():
            if param.grad is not None:
                clear_applied(param)
        self._has_stand_ins = False

    def _begin(self) -> _Pass:
        refuse_whole_step_needs(settings := self._optimizer._settings())
        indices = [index for index, param in enumerate(settings.params) if param.requires_grad]
        trainable = [*(id(settings.params[index]) for index in indices), *settings.configs]
        if trainable != self._checked:
            with outside_autograd():
                kinds = self._optimizer._plan.check(settings, self._optimizer.state, indices)
            if any(rounds_of(kind.spec, settings.step).needs_all_tensors for kind in {*kinds}):
                raise ValueError(_NEEDS_ALL)
            self.hooks.watch_only(settings.params)
            self._checked, self._places, self._applied = (
                trainable,
                {},
                AppliedGradients(self._scaler_mark),
            )
        if self._wrappers_checked != self._optimizer._ddp.wrappers_seen:
            checks.check_step_in_backward(settings, self.knows_micro_batches)
            self._reentrant |= reentrant.is_in_running_graph()
            self._wrappers_checked = self._optimizer._ddp.wrappers_seen
        current = _Pass(settings)
        if not self._reentrant:
            self._places = self._places or {
                id(p): (n, share_of_bucket(p)) for n, p in enumerate(settings.params)
            }
            current.expected = self._places
        current.call = autograd.BackwardCall(self._end, partial(_finish, self._transfers))
        return current

    def _enqueue(self, current: _Pass, device: torch.device, index: int, share: float) -> None:
        bucket = current.waiting.get(device)
        if bucket is None or (bucket.filled + share > 1 and bucket.indices - {index}):
            if bucket:
                self._update(current, device)
            bucket = current.waiting[device] = _Bucket(device)
        bucket.indices.add(index)
        bucket.filled += share
        if bucket.has_streams:
            bucket.streams.add(torch.cuda.current_stream(device))
        if bucket.filled >= 1:
            self._update(current, device)

    def _update(self, current: _Pass, device: torch.device) -> None:
        bucket, settings = current.waiting.pop(device), current.settings
        part = Part(tuple(sorted(bucket.indices)), is_first=not current.results)
        params = [settings.params[index] for index in part.indices]
        grads = local_tensors([param.grad for param in params])  # type: ignore[misc]
        sums: list[Tensor] = []

        def update() -> None:
            self._optimizer._step(settings, part)
            sums.append(measured(grads, settings.configs[0].backend))

        with Uninterrupted(), outside_autograd():
            transfers.await_download(grads[0])
            if any(config.offload for config in settings.configs) and pinned.has_own_memory(device):
                self._transfers.add(own := Transfers.of(device))
                own.side.run(
                    update, sum(map(transfers.gradient_bytes, grads)), grads, bucket.streams
                )
            else:
                with transfers.in_turn_with(bucket.streams, device):
                    update()
            current.results[part.indices] = self._optimizer._result
            current.applied.update(part.indices)
            self._applied.replace(params, grads, sums[0])

    def _end(self) -> None:
        """Apply what was held back, or came only from earlier micro-batches."""
        if (current := self._pass) is None:
            return
        settings, state = current.settings, self._optimizer.state
        queued = current.applied.union(*(bucket.indices for bucket in current.waiting.values()))
        others = sorted({*range(len(settings.params))} - queued)
        for index in others:
            if (param := settings.params[index]).grad is not None:
                self._enqueue(current, param.device, index, share_of_bucket(param))
        for device in list(current.waiting):
            self._update(current, device)
        idle = (index for index in others if index not in current.applied)
        if observed := tuple(index for index in idle if is_observed(settings, state, index)):
            with outside_autograd():
                self._optimizer._step(settings, Part(observed, is_first=False))
        self.forget_pass()
        if self._reentrant:
            for key, count in current.arrivals.items():
                self._arrives_whole[key] = self._arrives_whole.get(key, True) and count == 1
        self._passes_since_step += 1
        self.finish_updates()
        self._optimizer._plan.keep_only([*current.results, observed])
        self._optimizer._result = StepResult.combined(current.results.values())
        mark_stepped(self._optimizer)


def _warn_of_dropped_optimizer(param: Tensor) -> None:
    clear_applied(param)
    warnings.warn(
        "backward() no longer updates the weights of an optimizer that was dropped while "
        "step_in_backward was on. Keep it or the handle, or call remove() first",
        RuntimeWarning,
        stacklevel=1,
    )


def _finish(used: set[Transfers]) -> None:
    for own in used:
        own.side.join()
        own.finish()


def refuse_whole_step_needs(settings: Settings) -> None:
    """Whatever must see every gradient, or every rank's, before the first update."""
    first = settings.groups[0]
    if settings.step.clip_scope not in (None, Scope.TENSOR):
        raise ValueError(
            f"step_in_backward cannot clip by a {first['clip_scope']} norm, which is known only "
            "after backward(). Use offload_gradients=True instead; or max_grad_value, or "
            "clip_scope='tensor' with skip_nonfinite=False"
        )
    if first["loss_scale"] == "dynamic":
        raise ValueError(
            "step_in_backward cannot skip a whole step, as loss_scale='dynamic' needs. Use a "
            "fixed loss_scale with skip_nonfinite=False"
        )
    if settings.step.checks:
        raise ValueError(
            "step_in_backward cannot skip a whole step for a gradient that is not finite. Pass "
            "skip_nonfinite=False; max_grad_norm and loss_scale turn it on otherwise"
        )
    if settings.step_state:
        raise ValueError(_NEEDS_ALL)
