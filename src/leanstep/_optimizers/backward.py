"""Updates each weight during the backward pass, so that gradients never exist all at once."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from leanstep._kernel.bucket import Work
from leanstep._kernel.member import Member
from leanstep._kernel.plan import Verdict, refuse_shared_memory
from leanstep._optimizers import engine
from leanstep._optimizers.base import Optimizer, outside_autograd
from leanstep._optimizers.settings import Settings
from leanstep._optimizers.stepper import Stepper, check_weights, conform_state


class _Pass:
    """The step that one ``backward()`` takes. Parameters go by their ids."""

    call: engine.BackwardCall

    def __init__(self, settings: Settings) -> None:
        self.members = {id(member.param): member for member in settings.members()}
        # A plan's work grows with the groups that it is shown, so each is shown only its own.
        parts = zip(settings.groups, settings.structures, settings.numbers, strict=True)
        self.settings = [Settings([group], [shape], [numbers]) for group, shape, numbers in parts]
        self.arrivals: Counter[int] = Counter()
        self.verdicts: dict[int, Verdict] = {}


class _Hook:
    """The garbage collector cannot see through a hook, so a strong one would leak the model."""

    def __init__(self, owner: StepInBackward, param: Tensor) -> None:
        self.owner = weakref.ref(owner)
        self.remove = param.register_post_accumulate_grad_hook(self).remove

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, param: Tensor) -> None:
        if (owner := self.owner()) is not None:
            owner._on_gradient(param)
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

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._hooks: dict[Tensor, _Hook] = {}
        self._steppers: defaultdict[int, Stepper] = defaultdict(Stepper)
        self._pass: _Pass | None = None
        self._accumulating = False
        self._passes_since_step = 0
        self._checked: list[int] = []
        self._graph_is_checked = False
        self._reentrant = False
        self._arrives_whole: dict[int, bool] = {}

        if type(optimizer)._step is not Optimizer._step:
            raise TypeError(
                f"step_in_backward() cannot work with {type(optimizer).__name__}, whose step does "
                "more than update each parameter"
            )
        settings = optimizer._settings()
        _refuse_whole_step_needs(settings)
        for member in settings.members():
            hooks = member.param._post_accumulate_grad_hooks or {}
            if any(isinstance(hook, _Hook) and hook.owner() for hook in hooks.values()):
                raise RuntimeError(
                    f"step_in_backward() is already on for {member.name}; call remove() on the "
                    "handle that it returned"
                )
        self._watch(settings.members())
        # Plans hold the old state, which loading frees as it goes.
        self._load_hook = optimizer.register_load_state_dict_pre_hook(
            lambda *_: self._steppers.clear()
        )

    def remove(self) -> None:
        """Go back to ordinary steps."""
        for hook in self._hooks.values():
            hook.remove()
        self._load_hook.remove()
        self._hooks.clear()
        self._steppers.clear()
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None

    def __enter__(self) -> StepInBackward:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @contextlib.contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """Inside, ``backward()`` only adds to ``.grad``. The next one outside applies the sum."""
        before, self._accumulating = self._accumulating, self._accumulating or enabled
        try:
            yield
        finally:
            self._accumulating = before

    def _watch(self, members: list[Member]) -> None:
        """Hook the parameters, frozen ones too: they may be thawed at any time."""
        for member in members:
            param, trainable = member.param, member.param.requires_grad
            can_train = (param.is_floating_point() or param.is_complex()) and param.is_leaf
            if param not in self._hooks and can_train and not param.is_inference():
                param.requires_grad_(True)
                self._hooks[param] = _Hook(self, param)
                param.requires_grad_(trainable)

    def _on_gradient(self, param: Tensor) -> None:
        if self._accumulating or param.grad is None:
            return
        with self._lock:
            if self._pass is None or self._pass.call.abandoned:
                self._begin()
            assert self._pass is not None
            key, current = id(param), self._pass
            if key not in current.members:  # taken out of its group
                return
            if key in current.verdicts:
                self._pass, self._arrives_whole[key] = None, False
                raise RuntimeError(
                    f"{current.members[key].name} got more gradient after step_in_backward() had "
                    "updated it, so this step is wrong. Reentrant checkpointing does that to a "
                    "shared weight; pass use_reentrant=False"
                )
            # Under reentrant checkpointing a shared weight's gradient comes in parts, and only
            # counting them over a whole pass tells which weights those are.
            current.arrivals[key] += 1
            self._reentrant |= current.call.in_nested_call
            if self._arrives_whole.get(key, not self._reentrant):
                self._update(current, key)

    def _begin(self) -> None:
        self._pass = None
        settings = self._optimizer._settings()
        _refuse_whole_step_needs(settings)
        current = _Pass(settings)
        self._check_parameters(list(current.members.values()), settings)
        if not self._graph_is_checked:
            self._check_graph()
        current.call = engine.BackwardCall(self._end)
        self._pass = current

    def _check_parameters(self, members: list[Member], settings: Settings) -> None:
        """Find before the first update what an ordinary step would refuse as a whole."""
        trainable = [member for member in members if member.param.requires_grad]
        ids = [id(member.param) for member in trainable]
        if ids != self._checked:
            state = self._optimizer.state
            check_weights(trainable)
            with outside_autograd():
                conform_state(members, settings, state)
                refuse_shared_memory([Work.of(m, state[m.param], m.param) for m in trainable])
            self._watch(members)
            self._checked = ids

    def _check_graph(self) -> None:
        roots = engine.running_roots()
        if engine.is_under_grad_scaler(roots):
            raise RuntimeError(
                "step_in_backward() cannot work with a GradScaler, which unscales and checks "
                "gradients after backward(). Use bf16, or a fixed loss_scale with "
                "skip_nonfinite=False"
            )
        self._reentrant |= engine.has_reentrant_checkpoint(roots)
        self._graph_is_checked = True

    def _update(self, current: _Pass, key: int) -> None:
        member, optimizer = current.members[key], self._optimizer
        settings = current.settings[member.group]

        def alone() -> list[Member]:
            label = member.label or f"{member.position} of group {member.group}"
            return [replace(member, group=0, label=label)]

        with outside_autograd():
            stepper = self._steppers[key]
            plan, feeds = stepper.prepare([member.param], alone, settings, optimizer.state)
            scaling = optimizer._scaling(plan.device)
            current.verdicts[key] = plan.run(feeds, settings.numbers, scaling)
        member.param.grad = None

    def _end(self) -> None:
        """Apply what was held back, or came only from earlier micro-batches."""
        current, self._pass = self._pass, None
        if current is None:
            return
        for key, member in current.members.items():
            if member.param.grad is not None:
                self._update(current, key)
        if self._reentrant:
            for key, count in current.arrivals.items():
                self._arrives_whole[key] = self._arrives_whole.get(key, True) and count == 1
        self._passes_since_step += 1
        self._optimizer._verdict = _combined(list(current.verdicts.values()))
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers look for this

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        """Stands in for ``step()``: only gradients that no ``backward()`` applied are left."""
        passes, self._passes_since_step = self._passes_since_step, 0
        groups = self._optimizer.param_groups
        left = [param for group in groups for param in group["params"] if param.grad is not None]
        if left:
            _refuse_whole_step_needs(self._optimizer._settings())
            self._optimizer._step()
            for param in left:
                param.grad = None
        elif passes > 1:
            raise RuntimeError(
                f"backward() ran {passes} times before this step(), and under step_in_backward() "
                "each took a step. Run all but the last inside `with handle.accumulate():`"
            )


def _combined(verdicts: list[Verdict]) -> Verdict:
    norms = [verdict.grad_norm for verdict in verdicts if verdict.grad_norm is not None]
    if not norms:
        return Verdict()
    return Verdict(grad_norm=torch.stack([norm.to(norms[0].device) for norm in norms]).norm())


def _refuse_whole_step_needs(settings: Settings) -> None:
    """Whatever must see every gradient, or every rank's, before the first update."""
    first = settings.groups[0]
    clips = any(structure.treatment.clips for structure in settings.structures)
    if clips and first["clip_scope"] != "tensor":
        raise ValueError(
            f"step_in_backward() cannot clip by a {first['clip_scope']} norm, which is known only "
            "after backward(). Use max_grad_value, or clip_scope='tensor' with skip_nonfinite=False"
        )
    if first["loss_scale"] == "dynamic":
        raise ValueError(
            "step_in_backward() cannot skip a whole step, as loss_scale='dynamic' needs. Use a "
            "fixed loss_scale with skip_nonfinite=False"
        )
    if any(structure.checks for structure in settings.structures):
        raise ValueError(
            "step_in_backward() cannot skip a whole step for a gradient that is not finite. Pass "
            "skip_nonfinite=False; max_grad_norm and loss_scale turn it on otherwise"
        )
    # Wrappers leave no mark on parameters or optimizers, but all of them need a process group.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise RuntimeError(
            "step_in_backward() cannot work under torch.distributed: DDP, FSDP and ZeRO average "
            "gradients over the ranks after it would have applied them"
        )
