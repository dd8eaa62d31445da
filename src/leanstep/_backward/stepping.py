"""Updates weights during the backward pass, a bucket at a time, and frees their gradients."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from leanstep._backward import autograd
from leanstep._backward.active import Active
from leanstep._backward.applied_gradients import (
    AppliedGradients,
    ScalerMark,
    give_zero_gradient,
    has_unapplied_gradient,
    is_zeroed,
)
from leanstep._backward.hooks import GradientHooks
from leanstep._backward.late_edits import TakenStep, refuse_edits_by_hooks
from leanstep._backward.late_reads import ReadGuard
from leanstep._backward.passes import Bucket, Pass
from leanstep._backward.requirements import NEEDS_ALL, refuse_whole_step_needs
from leanstep._distributed.sharding import has_dtensors
from leanstep._frameworks import checks, reentrant
from leanstep._frameworks.ddp import DdpWatch
from leanstep._offload import transfers
from leanstep._offload.buckets import share_of_bucket
from leanstep._offload.transfers import Transfers
from leanstep._schedule.rounds import rounds_of
from leanstep._step.measuring import measured
from leanstep._step.plan import Part, Plan, is_observed
from leanstep._step.results import StepResult
from leanstep._step.settings import Group, Settings
from leanstep._torch import pinned
from leanstep._torch.modes import Uninterrupted, outside_autograd
from leanstep._torch.private import (
    autograd_engine,
    fsdp_groups_by_shard,
    is_any_storage_shared,
    local_tensors,
    mark_stepped,
    storage_owners,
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
    def _follow_options(self) -> None: ...
    def _refuse_damage(self) -> None: ...
    def _await_state(self) -> None: ...
    def _step(self, settings: Settings, part: Part | None = None) -> None: ...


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


_ACTIVE: Active[BackwardSteps] = Active()


class BackwardSteps:
    """Takes an optimizer's steps from gradient hooks, one step in each ``backward()``.

    The optimizer owns this object, which therefore holds the optimizer weakly.
    """

    def __init__(self, optimizer: Steppable, is_from_option: bool) -> None:
        self._optimizer: Steppable = weakref.proxy(optimizer)
        self._optimizer_if_alive = weakref.ref(optimizer)
        """For the calls around any ``backward()``, during which the optimizer may be collected."""
        self._lock = threading.RLock()  # autograd has a thread for each device
        self.hooks = GradientHooks(self, _warn_of_dropped_optimizer)
        self._pass: Pass | None = None
        self._passes_since_step = 0
        self._steps_taken = 0
        self._taken: TakenStep | None = None
        """The step of the latest pass, until ``step()`` has checked it or another pass begins."""
        self._ceded: set[Tensor] = set()
        """The parameters that a later optimizer has taken over."""
        self._has_shards = False
        self._gathered: Mapping[int, Any] = {}
        """FSDP's group for each shard that it gathers, by id. No operation reads those directly."""
        self._guard = ReadGuard()
        self._checked: list[object] = []
        """The ids of the trainable parameters, then the groups' configs, as last checked."""
        self._places: dict[int, tuple[int, float]] = {}
        """A cache of `Pass.expected` for all parameters."""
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
        _ACTIVE.add(self)

    def take_over(self, params: list[Tensor]) -> None:
        """Hook the parameters, in place of any other optimizer that steps them in backward."""
        for other in _ACTIVE.members():
            if other is not self:
                other._follow_groups()
                other._cede([param for param in params if param in other.hooks])
        self._ceded.difference_update(params)
        self.hooks.watch(params)

    def watch(self, params: list[Tensor]) -> None:
        """Hook the parameters, except those that another optimizer has taken over."""
        self.hooks.watch(self._not_ceded(params))

    def before_backward(self, is_alone: bool) -> None:
        """Follow what the loop has done to groups and gradients since the last ``backward()``."""
        optimizer = self._optimizer_if_alive()
        runs_in_other_thread = self._pass is not None and not self._pass.call.abandoned
        if optimizer is None or runs_in_other_thread:
            return
        params = self._follow_groups()
        with_gradients = [param for param in self._not_ceded(params) if param.grad is not None]
        if is_alone:  # otherwise autograd may be adding to these gradients
            self._applied.restore_held(with_gradients, awaits_step=self._taken is not None)
        self._applied.held.note_the_loops(with_gradients)
        if is_alone and params and self.is_from_option:
            is_still_on = optimizer.param_groups[0].get("step_in_backward", True)
            if not is_still_on:
                optimizer._follow_options()

    def after_backward(self) -> None:
        self._applied.held.after_backward()
        if self._taken is not None and self._taken.weight_versions is None:
            self._taken.note_weights(self._follow_groups(), self._steps_taken)
            self._steps_taken += 1

    def explain(self, error: RuntimeError) -> None:
        if self._passes_since_step and "modified by an inplace operation" in str(error):
            raise RuntimeError(
                f"{error}\nUnder step_in_backward, each backward() changes the weights, so a graph "
                "from before an earlier backward() cannot be used. If that is the cause, run the "
                "earlier one inside `with handle.accumulate():`, or add the losses up first"
            ) from error

    def _follow_groups(self) -> list[Tensor]:
        """Hook the parameters that the groups have now, and return them. Nothing is checked."""
        optimizer = self._optimizer_if_alive()
        groups = [] if optimizer is None else optimizer.param_groups
        members = list(chain.from_iterable(group["params"] for group in groups))
        if self.hooks.has_all(members):
            return members
        params = [member for member in members if isinstance(member, Tensor)]
        self.watch(params)
        return params

    def _cede(self, params: list[Tensor]) -> None:
        if not params:
            return
        _finish(self._transfers)
        self._taken = None
        self._ceded.update(params)
        self.hooks.unwatch(params)
        for param in params:
            self._applied.release(param)

    def _not_ceded(self, params: list[Tensor]) -> list[Tensor]:
        if not self._ceded:
            return params
        return [param for param in params if param not in self._ceded]

    def remove(self) -> None:
        self._end_failed_pass()
        for param in self.hooks:
            self._applied.release(param)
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

    def on_load(self) -> None:
        self._forget_pass()
        if self._taken is not None:
            self._taken.was_overwritten = True

    def _forget_pass(self) -> None:
        self._guard.lift()
        self._pass = None
        self._has_stand_ins = True
        self._scaler_mark.was_scaled = False

    def step(self, settings: Settings) -> None:
        """Do what is left for ``step()``: apply any gradients that no ``backward()`` applied."""
        passes = self._passes_since_step
        self._passes_since_step = 0
        self._optimizer._await_state()
        changed = self._applied.changed(settings.params)
        taken = self._taken
        has_unapplied = any(map(has_unapplied_gradient, changed))
        if taken is not None and (passes <= 1 or has_unapplied):
            if passes == 1:
                taken.refuse_edited_options(settings)
                taken.refuse_edited_weights(settings)
            taken.refuse_edited_gradients(settings, changed)
            taken.refuse_edited_memory(settings, self._applied.held.edited())
        self._taken = None
        self._applied.held.forget_values()
        if passes > 1 and (taken is not None or not has_unapplied):
            raise RuntimeError(
                f"backward() ran {passes} times before this step(), and under step_in_backward "
                "each took a step. Run all but the last inside `with handle.accumulate():`, or "
                "use offload_gradients=True instead"
            )
        due = [param for param in changed if has_unapplied_gradient(param) or is_zeroed(param)]
        if due:
            self._step_now(settings, due)

    def _step_now(self, settings: Settings, params: list[Tensor]) -> None:
        """Take an ordinary step with the gradients of these parameters, and leave stand-ins."""
        refuse_whole_step_needs(settings)
        self.watch(params)  # a wrapper may have swapped them in
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for param in params:
            self._applied.release(param)
            by_device[param.device].append(param)
        due = set(map(id, params))
        applied = [(param, param.grad) for param in settings.params if id(param) not in due]
        try:
            for param, _ in applied:
                param.grad = None
            self._optimizer._step(settings)
        finally:
            for param, stand_in in applied:
                param.grad = stand_in
        for on_device in by_device.values():
            held = self._applied.held.before_update(on_device)
            grads = local_tensors([param.grad for param in on_device])  # type: ignore[misc]
            sums = measured(grads, settings.configs[0].backend)
            self._applied.replace(on_device, grads, sums, held)
        self._applied.held.forget_values()
        self._has_stand_ins = True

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
                and param.grad is not None
            ):
                current.arrivals[key] = 1
                self._applied.held.protect(param)
                self._enqueue(current, param.device, *current.expected[key])
                return
            if self._pass is None or self._pass.call.abandoned:
                self._end_failed_pass()
                self._optimizer._refuse_damage()
                self._taken = None
                self._applied.clear(param, is_kept=self.is_accumulating or self._reentrant)
                if self.is_accumulating or param.grad is None:
                    self._clear_stand_ins()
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
            self._applied.held.protect(param)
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
            self._forget_pass()

    def _clear_stand_ins(self) -> None:
        if not self._has_stand_ins:
            return
        for param in self.hooks:
            if param.grad is not None:
                self._applied.clear(param)
        self._has_stand_ins = False

    def _begin(self) -> Pass:
        """Check whatever has changed since the last pass, and return a new one."""
        settings = self._optimizer._settings()
        refuse_whole_step_needs(settings)
        self._check_parameters(settings)
        if self._wrappers_checked != self._optimizer._ddp.wrappers_seen:
            checks.check_step_in_backward(settings, self.knows_micro_batches)
            self._reentrant |= reentrant.is_in_running_graph()
            self._wrappers_checked = self._optimizer._ddp.wrappers_seen
        current = Pass(settings)
        self._applied.held.begin_pass()
        for param in [param for param in self.hooks if param.grad is not None]:
            if is_zeroed(param):  # autograd is quicker without a stand-in to add to
                current.zeroed.add(id(param))
                param.grad = None
            else:
                self._applied.clear(param)
        self._has_stand_ins = False
        if not self._reentrant:
            if not self._places:
                self._places = {
                    id(param): (index, share_of_bucket(param))
                    for index, param in enumerate(settings.params)
                }
            current.expected = self._places
        always = partial(_clean_up, self._guard, self._transfers)
        current.call = autograd.BackwardCall(self._end, always)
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
            raise ValueError(NEEDS_ALL)
        for param in set(self.hooks).difference(settings.params):
            self._applied.release(param)
        self.hooks.watch_only(self._not_ceded(settings.params))
        self._has_shards = has_dtensors(settings.params)
        gathered = fsdp_groups_by_shard() if self._has_shards else {}
        self._gathered = weakref.WeakValueDictionary(gathered)
        self._checked = situation
        self._places = {}
        self._applied.keep_only(settings.params)

    def _enqueue(self, current: Pass, device: torch.device, index: int, share: float) -> None:
        """Add a parameter to its device's bucket, and update any bucket that has no more room."""
        bucket = current.waiting.get(device)
        if bucket is not None and bucket.filled + share > 1 and bucket.indices - {index}:
            self._update(current, device)
            bucket = None
        if bucket is None:
            bucket = current.waiting[device] = Bucket(device)
        bucket.indices.add(index)
        bucket.filled += share
        if bucket.has_streams:
            bucket.streams.add(torch.cuda.current_stream(device))
        if bucket.filled >= 1:
            self._update(current, device)

    def _update(self, current: Pass, device: torch.device) -> None:
        """Update the parameters in a device's bucket, and replace their gradients by stand-ins."""
        bucket = current.waiting.pop(device)
        settings = current.settings
        # A later hook may have dropped a gradient while it waited.
        bucket.indices = {x for x in bucket.indices if settings.params[x].grad is not None}
        if not (current.is_ending or self._has_shards):
            self._hold_back_shared_weights(current, bucket)
        if not bucket.indices:
            return
        part = Part(tuple(sorted(bucket.indices)), is_first=not current.results)
        params = [settings.params[index] for index in part.indices]
        shared = self._shared_shards(params) if self._has_shards and not current.is_ending else []
        sums: list[Tensor] = []

        def update() -> None:
            with current.postponed.of(shared) if shared else contextlib.nullcontext():
                self._optimizer._step(settings, part)
            sums.append(measured(grads, settings.configs[0].backend))

        with Uninterrupted(), outside_autograd():
            held = self._applied.held.before_update(params)
            grads = local_tensors([param.grad for param in params])  # type: ignore[misc]
            transfers.await_download(grads[0])
            if any(config.offload for config in settings.configs) and pinned.has_own_memory(device):
                device_transfers = Transfers.of(device)
                self._transfers.add(device_transfers)
                size = sum(map(transfers.gradient_bytes, grads))
                device_transfers.side.run(update, size, grads, bucket.streams)
                if shared:  # the pass must not read them while they have their new values
                    device_transfers.side.join()
            else:
                with transfers.in_turn_with(bucket.streams, device):
                    update()
            current.results[part.indices] = self._optimizer._result
            current.applied.update(part.indices)
            self._applied.replace(params, grads, sums[0], held)
            if not current.is_ending:
                unchanged = set(map(id, shared))
                changed = [param for param in params if id(param) not in unchanged]
                self._guard.add(changed, self._refuse_read, self._gathered)

    def _hold_back_shared_weights(self, current: Pass, bucket: Bucket) -> None:
        """Take the weights whose memory other tensors have too out of a bucket, until the end."""
        params = current.settings.params
        if not is_any_storage_shared(map(params.__getitem__, bucket.indices)):
            return
        for index in [index for index in bucket.indices if storage_owners(params[index]) > 1]:
            bucket.indices.remove(index)
            param = params[index]
            self._applied.held.protect(param, is_held_back=True)
            if type(param.grad) is Tensor and not param.grad.is_sparse:
                current.held_back_bytes += param.grad.nbytes

    def _shared_shards(self, params: list[Tensor]) -> list[Tensor]:
        return [
            param
            for param, shard in zip(params, local_tensors(params), strict=True)
            if id(param) not in self._gathered and storage_owners(shard) > 1
        ]

    def _refuse_read(self, param: Tensor) -> NoReturn:
        current = self._pass
        assert current is not None
        self._arrives_whole[id(param)] = False
        name = current.settings.info(current.indices[id(param)]).name
        self._guard.lift()
        if id(param) in self._gathered:
            advice = (
                "If FSDP's module is called twice, once without gradients for its weights, use "
                "offload_gradients=True instead"
            )
        else:
            advice = (
                "If a hook or a checkpointed segment reads it outside autograd, give that a "
                "weight.detach() that was made beforehand, and the update will wait"
            )
        raise RuntimeError(
            f"{name} was read after step_in_backward had updated it, so this step is wrong. If "
            "reentrant checkpoints share the weight and would give it more gradient, pass "
            f"use_reentrant=False. {advice}"
        )

    def _end(self) -> None:
        """Complete the step, once ``backward()`` has computed every gradient."""
        current = self._pass
        if current is None:
            return
        current.is_ending = True
        self._guard.lift()
        updated = [current.settings.params[index] for index in current.applied]
        refuse_edits_by_hooks(current.settings, self._applied.changed(updated))
        queued = current.applied.union(*(bucket.indices for bucket in current.waiting.values()))
        others = sorted(set(range(len(current.settings.params))) - queued)
        if self._ceded:
            params = current.settings.params
            others = [index for index in others if params[index] not in self._ceded]
        self._update_remaining(current, others)
        observed = self._observe_idle(current, others)
        with outside_autograd():
            current.postponed.finish()
        self._forget_pass()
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

    def _update_remaining(self, current: Pass, indices: list[int]) -> None:
        """Update the waiting buckets, and those of these parameters that have a gradient.

        Such a gradient was held back, came only from earlier micro-batches, or was left at zero.
        """
        for index in indices:
            param = current.settings.params[index]
            key = id(param)
            if key in current.zeroed and key not in current.arrivals and param.grad is None:
                give_zero_gradient(param)
            if param.grad is not None:
                self._enqueue(current, param.device, index, share_of_bucket(param))
        for device in list(current.waiting):
            self._update(current, device)

    def _observe_idle(self, current: Pass, indices: list[int]) -> tuple[int, ...]:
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


def _refuse_second_handle(settings: Settings) -> None:
    """Raise if another handle has any of the parameters, since only its owner should end it."""
    with_handles = [steps for steps in _ACTIVE.members() if not steps.is_from_option]
    for info in settings.infos:
        if any(info.param in steps.hooks for steps in with_handles):
            raise RuntimeError(
                f"step_in_backward is already on for {info.name}; call remove() on the handle "
                "that it returned, or pass step_in_backward=True to take the weights over"
            )


def _warn_of_dropped_optimizer(param: Tensor) -> None:
    AppliedGradients(ScalerMark()).release(param)
    warnings.warn(
        "backward() no longer updates the weights of an optimizer that was dropped while "
        "step_in_backward was on. Keep it or the handle, or call remove() first",
        RuntimeWarning,
        stacklevel=1,
    )


def _clean_up(guard: ReadGuard, used: set[Transfers]) -> None:
    guard.lift()
    _finish(used)


def _finish(used: set[Transfers]) -> None:
    for device_transfers in used:
        device_transfers.side.join()
        device_transfers.finish()
