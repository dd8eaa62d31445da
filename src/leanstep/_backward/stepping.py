"""Updates weights during the backward pass, a bucket at a time, and frees their gradients."""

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

from leanstep._backward import autograd
from leanstep._backward.applied_gradients import (
    AppliedGradients,
    ScalerMark,
    clear_applied,
    has_unapplied_gradient,
)
from leanstep._backward.hooks import GradientHooks
from leanstep._backward.late_edits import TakenStep
from leanstep._backward.parameter_lists import listen_to_groups
from leanstep._distributed.sharding import has_dtensors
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
from leanstep._torch.private import autograd_engine, local_tensors, mark_stepped, storage_owners

_NEEDS_ALL = (
    "step_in_backward cannot work with a rule that needs all gradients for its step. Use "
    "offload_gradients=True"
)
_HALF_STEP = "backward() has updated some weights and not the others"
_HELD_BACK = (
    "step_in_backward keeps a gradient until backward() ends if another tensor shares its weight's "
    "memory, as those of a model.state_dict() do. Drop or clone such tensors to save the memory"
)


class Steppable(Protocol):
    """What this module uses of the optimizer, whose class belongs to a later layer."""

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
        self.filled = 0.0
        """The fraction of the bucket that the gradients fill."""
        self.has_streams = device.type == "cuda"
        self.streams: set[Any] = set()
        """The streams on which the gradients arrived. FSDP uses two."""


class _Pass:
    """The step that one ``backward()`` takes."""

    call: autograd.BackwardCall

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.indices = {id(param): index for index, param in enumerate(settings.params)}
        """Each parameter's index, by its id."""
        self.arrivals: Counter[int] = Counter()
        """How often each parameter's hook has run, by its id."""
        self.waiting: dict[torch.device, _Bucket] = {}
        self.applied: set[int] = set()
        """The indices of the parameters that have been updated."""
        self.results: dict[tuple[int, ...], StepResult] = {}
        """The result of each bucket's update, by the indices in the bucket."""
        self.expected: dict[int, tuple[int, float]] = {}
        """The index and the share of a bucket, by id, of parameters whose gradients come whole."""
        self.may_hold_back = False
        """Whether an update can still be put off to the end of the pass."""
        self.held_back_bytes = 0
        """The size of the gradients whose updates were put off in that way."""


class StepInBackward:
    """What `Optimizer.step_in_backward` returns. In a ``with`` block, it is removed at the end."""

    def __init__(self, optimizer: Steppable) -> None:
        steps = optimizer._in_backward
        if not (steps and steps.is_from_option):
            steps = BackwardSteps(optimizer, is_from_option=False)
            optimizer._in_backward = steps
        self._optimizer = optimizer
        self._steps = steps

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
        was_accumulating = self._steps.is_accumulating
        self._steps.is_accumulating = was_accumulating or enabled
        self._steps.knows_micro_batches = True
        try:
            yield
        finally:
            self._steps.is_accumulating = was_accumulating


_ACTIVE: weakref.WeakSet[BackwardSteps] = weakref.WeakSet()


class BackwardSteps:
    """Takes an optimizer's steps from gradient hooks, one step in each ``backward()``.

    The optimizer owns this object, which therefore holds the optimizer weakly.
    """

    def __init__(self, optimizer: Steppable, is_from_option: bool) -> None:
        self._optimizer: Steppable = weakref.proxy(optimizer)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self.hooks = GradientHooks(self, _warn_of_dropped_optimizer)
        self._pass: _Pass | None = None
        self._passes_since_step = 0
        self._taken: TakenStep | None = None
        """The step of the latest pass, until ``step()`` has checked it or another pass begins."""
        self._ceded: set[Tensor] = set()
        """The parameters that a later optimizer has taken over."""
        self._has_shards = False
        self._checked: list[object] = []
        """The ids of the trainable parameters, then the groups' configs, as last checked."""
        self._places: dict[int, tuple[int, float]] = {}
        """A cache of `_Pass.expected` for all parameters."""
        self._scaler_mark = ScalerMark()
        self._applied = AppliedGradients(self._scaler_mark)
        self._wrappers_checked: int | None = None
        """How many DDP wrappers there had been when the frameworks were last checked."""
        self._reentrant = False
        """Whether reentrant checkpointing was seen, under which gradients may come in parts."""
        self._arrives_whole: dict[int, bool] = {}
        """By a parameter's id, whether its gradient has come in one part in every such pass."""
        self._has_stand_ins = False
        """Whether an earlier pass may have left stand-ins in ``.grad``."""
        self._transfers: set[Transfers] = set()
        self.is_from_option = is_from_option
        self.is_accumulating = False
        self.knows_micro_batches = False
        """Whether the training loop has used `accumulate`."""

        autograd_engine()  # raises if this release of torch lacks what is needed
        settings = optimizer._settings()
        refuse_whole_step_needs(settings)
        checks.refuse_late_averaging(settings)
        if not is_from_option:
            _refuse_second_handle(settings)
        self.take_over(settings.params)
        listen_to_groups(optimizer.param_groups, self)
        _ACTIVE.add(self)

    def take_over(self, params: list[Tensor]) -> None:
        """Hook the parameters, in place of any other optimizer that steps them in backward."""
        for other in list(_ACTIVE):
            if other is not self:
                other._cede([param for param in params if param in other.hooks])
        self._ceded.difference_update(params)
        self.hooks.watch(params)

    def watch(self, params: list[Tensor]) -> None:
        """Hook the parameters, except those that another optimizer has taken over."""
        self.hooks.watch(self._not_ceded(params))

    def on_new_parameters(self, params: Iterable[object] | None) -> None:
        """Hook the parameters that have entered a group or, given None, those of all groups."""
        if self not in _ACTIVE:
            return
        if params is None:
            try:
                groups = self._optimizer.param_groups
            except ReferenceError:  # the lists are being freed with the optimizer
                return
            params = [param for group in groups for param in group.get("params", ())]
        self.watch([param for param in params if isinstance(param, Tensor)])

    def _cede(self, params: list[Tensor]) -> None:
        if not params:
            return
        _finish(self._transfers)
        self._taken = None
        self._ceded.update(params)
        self.hooks.unwatch(params)
        for param in params:
            clear_applied(param)

    def _not_ceded(self, params: list[Tensor]) -> list[Tensor]:
        if not self._ceded:
            return params
        return [param for param in params if param not in self._ceded]

    def remove(self) -> None:
        self._end_failed_pass()
        self._clear_stand_ins()
        self.hooks.watch_only(())
        _ACTIVE.discard(self)

    def finish_updates(self) -> None:
        """Wait for the updates that run beside the backward pass, and notice a failed pass."""
        _finish(self._transfers)
        self._end_failed_pass()

    def refuse_half_step(self) -> None:
        """Raise if a running ``backward()`` has updated some weights.

        A signal's handler may try to save at such a moment.
        """
        if self._pass and self._pass.results:
            raise RuntimeError(f"{_HALF_STEP}, so the optimizer's state is not whole")

    def forget_pass(self) -> None:
        self._pass = None
        self._taken = None
        self._has_stand_ins = True
        self._scaler_mark.was_scaled = False

    def step(self, settings: Settings) -> None:
        """Do what is left for ``step()``: apply any gradients that no ``backward()`` applied."""
        passes = self._passes_since_step
        self._passes_since_step = 0
        self._optimizer._await_state()
        changed = self._applied.changed(settings.params)
        if self._taken is not None and (passes <= 1 or any(map(has_unapplied_gradient, changed))):
            if passes == 1:
                self._taken.refuse_edited_options(settings)
            self._taken.refuse_edited_gradients(settings, changed)
        self._taken = None
        unapplied = list(filter(has_unapplied_gradient, changed))
        if unapplied:
            refuse_whole_step_needs(settings)
            self._clear_stand_ins()
            self.watch(unapplied)  # a wrapper may have swapped them in
            self._optimizer._step(settings)
            for param in unapplied:
                param.grad = None
        elif passes > 1:
            raise RuntimeError(
                f"backward() ran {passes} times before this step(), and under step_in_backward "
                "each took a step. Run all but the last inside `with handle.accumulate():`, or "
                "use offload_gradients=True instead"
            )

    def on_gradient(self, param: Tensor) -> None:
        """Queue a parameter's update, and begin a pass if this is its first gradient."""
        with self._lock:
            current = self._pass
            key = id(param)
            # The usual case comes first, since a small tensor's backward takes only microseconds.
            if (
                current is not None
                and key in current.expected
                and key not in current.arrivals
                and current.call.is_outermost()
                and (grad := param.grad) is not None
            ):
                current.arrivals[key] = 1
                _unshare_gradient(param, grad)
                self._enqueue(current, param.device, *current.expected[key])
                return
            if self._has_stand_ins or self._pass is None or self._pass.call.abandoned:
                self._end_failed_pass()
                self._taken = None
                clear_applied(param, is_kept=self.is_accumulating or self._reentrant)
                self._clear_stand_ins()
                if self.is_accumulating or param.grad is None:
                    return
                self._pass = self._begin()
            current = self._pass
            index = current.indices.get(key)
            if index is None:  # the parameter was taken out of its group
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
                self._reentrant = True
                current.expected = {}
            if param.grad is None:
                return
            _unshare_gradient(param, param.grad)
            if self._arrives_whole.get(key, not self._reentrant):
                self._enqueue(current, param.device, index, share_of_bucket(param))

    def _end_failed_pass(self) -> None:
        """Forget a pass that an exception has ended, and note any damage that was done."""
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
        if not self._has_stand_ins:
            return
        for param in self.hooks:
            if param.grad is not None:
                clear_applied(param)
        self._has_stand_ins = False

    def _begin(self) -> _Pass:
        """Check whatever has changed since the last pass, and return a new one."""
        settings = self._optimizer._settings()
        refuse_whole_step_needs(settings)
        self._check_parameters(settings)
        listen_to_groups(settings.groups, self)
        if self._wrappers_checked != self._optimizer._ddp.wrappers_seen:
            checks.check_step_in_backward(settings, self.knows_micro_batches)
            self._reentrant |= reentrant.is_in_running_graph()
            self._wrappers_checked = self._optimizer._ddp.wrappers_seen
        current = _Pass(settings)
        # Ranks must fill their buckets alike, and what holds a weight may differ between them.
        current.may_hold_back = not self._has_shards
        if not self._reentrant:
            if not self._places:
                self._places = {
                    id(param): (index, share_of_bucket(param))
                    for index, param in enumerate(settings.params)
                }
            current.expected = self._places
        current.call = autograd.BackwardCall(self._end, partial(_finish, self._transfers))
        return current

    def _check_parameters(self, settings: Settings) -> None:
        """If the parameters, their configs or which are trainable have changed, check them anew."""
        indices = [index for index, param in enumerate(settings.params) if param.requires_grad]
        situation = [*map(id, settings.params), *indices, *settings.configs]
        if situation == self._checked:
            return
        with outside_autograd():
            kinds = self._optimizer._plan.check(settings, self._optimizer.state, indices)
        if any(rounds_of(kind.spec, settings.step).needs_all_tensors for kind in set(kinds)):
            raise ValueError(_NEEDS_ALL)
        self.hooks.watch_only(self._not_ceded(settings.params))
        self._has_shards = has_dtensors(settings.params)
        self._checked = situation
        self._places = {}
        self._applied = AppliedGradients(self._scaler_mark)

    def _enqueue(self, current: _Pass, device: torch.device, index: int, share: float) -> None:
        """Add a parameter to its device's bucket, and update any bucket that has no more room."""
        bucket = current.waiting.get(device)
        if bucket is not None and bucket.filled + share > 1 and bucket.indices - {index}:
            self._update(current, device)
            bucket = None
        if bucket is None:
            bucket = current.waiting[device] = _Bucket(device)
        bucket.indices.add(index)
        bucket.filled += share
        if bucket.has_streams:
            bucket.streams.add(torch.cuda.current_stream(device))
        if bucket.filled >= 1:
            self._update(current, device)

    def _update(self, current: _Pass, device: torch.device) -> None:
        """Update the parameters in a device's bucket, and replace their gradients by stand-ins."""
        bucket = current.waiting.pop(device)
        settings = current.settings
        if current.may_hold_back:
            current.held_back_bytes += _hold_back_shared_weights(bucket, settings.params)
            if not bucket.indices:
                return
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
                device_transfers = Transfers.of(device)
                self._transfers.add(device_transfers)
                size = sum(map(transfers.gradient_bytes, grads))
                device_transfers.side.run(update, size, grads, bucket.streams)
            else:
                with transfers.in_turn_with(bucket.streams, device):
                    update()
            current.results[part.indices] = self._optimizer._result
            current.applied.update(part.indices)
            self._applied.replace(params, grads, sums[0])

    def _end(self) -> None:
        """Complete the step, once ``backward()`` has computed every gradient."""
        current = self._pass
        if current is None:
            return
        current.may_hold_back = False
        queued = current.applied.union(*(bucket.indices for bucket in current.waiting.values()))
        others = sorted(set(range(len(current.settings.params))) - queued)
        if self._ceded:
            params = current.settings.params
            others = [index for index in others if params[index] not in self._ceded]
        self._update_remaining(current, others)
        observed = self._observe_idle(current, others)
        self.forget_pass()
        self._taken = TakenStep(current.settings, current.indices, current.applied)
        if self._reentrant:
            for key, count in current.arrivals.items():
                self._arrives_whole[key] = self._arrives_whole.get(key, True) and count == 1
        self._passes_since_step += 1
        self.finish_updates()
        self._optimizer._plan.keep_only([*current.results, observed])
        self._optimizer._result = StepResult.combined(current.results.values())
        mark_stepped(self._optimizer)
        if current.held_back_bytes > transfers.WAITING_GRADIENT_BYTES:
            warnings.warn(_HELD_BACK, stacklevel=1)

    def _update_remaining(self, current: _Pass, indices: list[int]) -> None:
        """Update the waiting buckets, and those of these parameters that have a gradient.

        Such a gradient was held back, or came only from earlier micro-batches.
        """
        for index in indices:
            param = current.settings.params[index]
            if param.grad is not None:
                self._enqueue(current, param.device, index, share_of_bucket(param))
        for device in list(current.waiting):
            self._update(current, device)

    def _observe_idle(self, current: _Pass, indices: list[int]) -> tuple[int, ...]:
        """Run the observers of those of these parameters that got no update.

        It returns the indices of the parameters that were observed.
        """
        settings = current.settings
        state = self._optimizer.state
        observed = tuple(
            index
            for index in indices
            if index not in current.applied and is_observed(settings, state, index)
        )
        if observed:
            with outside_autograd():
                self._optimizer._step(settings, Part(observed, is_first=False))
        return observed


def _unshare_gradient(param: Tensor, grad: Tensor) -> None:
    """Copy a gradient whose memory other tensors have too, since it may change before the update.

    A gradient that is too large to wait needs no copy: the pass goes on only after its update.
    """
    is_shared = type(grad) is Tensor and not grad.is_sparse and storage_owners(grad) > 1
    if is_shared and grad.nbytes <= transfers.WAITING_GRADIENT_BYTES:
        param.grad = grad.clone()


def _hold_back_shared_weights(bucket: _Bucket, params: list[Tensor]) -> int:
    """Take the weights whose memory other tensors have too out of a bucket, until the pass ends.

    Autograd does not wait for an operation that read a weight through ``.data`` or ``detach()``.
    The backward of that operation may be still to come, and needs the weight as it was. The result
    is the size in bytes of the gradients that now wait.
    """
    total = 0
    for index in [index for index in bucket.indices if storage_owners(params[index]) > 1]:
        bucket.indices.remove(index)
        grad = params[index].grad
        if type(grad) is Tensor and not grad.is_sparse:
            total += grad.nbytes
            if grad.nbytes > transfers.WAITING_GRADIENT_BYTES:
                params[index].grad = grad.clone()  # it was not expected to wait, so has no copy
    return total


def _refuse_second_handle(settings: Settings) -> None:
    """Raise if another handle has any of the parameters, since only its owner should end it."""
    with_handles = [steps for steps in _ACTIVE if not steps.is_from_option]
    for info in settings.infos:
        if any(info.param in steps.hooks for steps in with_handles):
            raise RuntimeError(
                f"step_in_backward is already on for {info.name}; call remove() on the handle "
                "that it returned, or pass step_in_backward=True to take the weights over"
            )


def _warn_of_dropped_optimizer(param: Tensor) -> None:
    clear_applied(param)
    warnings.warn(
        "backward() no longer updates the weights of an optimizer that was dropped while "
        "step_in_backward was on. Keep it or the handle, or call remove() first",
        RuntimeWarning,
        stacklevel=1,
    )


def _finish(used: set[Transfers]) -> None:
    for device_transfers in used:
        device_transfers.side.join()
        device_transfers.finish()


def refuse_whole_step_needs(settings: Settings) -> None:
    """Refuse options and rules that need every gradient, or every rank's, before any update."""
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
