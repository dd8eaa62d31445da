"""What all leanstep optimizers have in common."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from leanstep._backends.base import control_device
from leanstep._checkpoint import loading, naming, resharding
from leanstep._checkpoint.exporting import exported_group, exported_state
from leanstep._distributed.peers import Peers, called_for_checkpoint
from leanstep._distributed.sharding import is_dtensor
from leanstep._kernel.member import Hyperparameters, Member
from leanstep._kernel.plan import Scaling, Verdict
from leanstep._kernel.views import real_view, why_unreadable
from leanstep._optimizers import options as shared
from leanstep._optimizers.guard import INITIAL_COUNTERS, Guard, LastStep, read_counters
from leanstep._optimizers.memory import Memory, measure
from leanstep._optimizers.options import Group
from leanstep._optimizers.settings import Settings, SettingsReader
from leanstep._optimizers.stepper import (
    Stepper,
    apply_accum_dtype,
    check_trainable_dtype,
    conform_state,
    refuse_duplicates,
)
from leanstep._rules.base import Rule
from leanstep._state import convert

if TYPE_CHECKING:
    from leanstep._optimizers.backward import StepInBackward


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """State made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Optimizer(torch.optim.Optimizer):
    """The base of leanstep's optimizers; see `Options` for the keywords that they share."""

    def __init__(self, params: ParamsT, own: Group, options: Mapping[str, Any]) -> None:
        defaults = {**own, **shared.DEFAULTS}
        owner = type(self).__name__
        shared.refuse_unknown_keywords(owner, options, [*defaults, shared.PROCESS_GROUP])
        defaults |= options
        self._peers = Peers.of(owner, defaults.pop(shared.PROCESS_GROUP, None))
        shared.scheduled(defaults["lr"], "lr", "learning rate")
        self.defaults = defaults
        self._reset_runtime()
        # Checked even if every group overrides them. Ratios can only be checked against a group.
        self._reader.read([{**defaults, "params": [], "lr_ratio": 1.0}])
        super().__init__(params, defaults)

    def _read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        """Check the class's own options in a group, and part them into a rule and its numbers."""
        raise NotImplementedError

    def _reset_runtime(self) -> None:
        """Make all that is derived from the groups and the state, and so is never saved."""
        self._reader = SettingsReader(self._read_rule, list(self.defaults), self._peers)
        self._stepper = Stepper()
        self._guard = Guard()
        self._verdict = Verdict()
        self._in_backward: StepInBackward | None = None

    def __getstate__(self) -> dict[str, Any]:
        self._guard.synchronize(self.param_groups)
        return super().__getstate__() | ({"_peers": self._peers} if self._peers.exist else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_peers", Peers())
        self._reset_runtime()
        for member in self._settings().members():
            apply_accum_dtype(member)

    def _settings(self) -> Settings:
        return self._reader.read(self.param_groups, has_scaler=hasattr(self, "found_inf"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, with options of its own. A refused group leaves no trace."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        groups = self.param_groups
        count, given = len(groups), dict(param_group)
        self._refuse_stray_keys(param_group)
        if "lr" in param_group:
            shared.scheduled(param_group["lr"], "lr", "learning rate")
        common = groups[0] if groups else self.defaults | INITIAL_COUNTERS
        try:
            for name in (*shared.WHOLE_OPTIMIZER, *INITIAL_COUNTERS):
                param_group.setdefault(name, common[name])
            param_group[loading.VERSION_KEY] = loading.FORMAT_VERSION
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "optimizer contains a parameter group with dupl")
                super().add_param_group(param_group)
            added = self._settings().members(count)
            refuse_duplicates(added)
            for member in added:
                check_trainable_dtype(member)
        except Exception:
            del groups[count:]
            param_group.clear()
            param_group.update(given)
            raise
        for member in added:
            apply_accum_dtype(member)
            if member.structure.accum_dtype not in (None, member.param.dtype):
                # Distributed checkpoints give an optimizer without entries a hidden step, on
                # gradients of the weights' dtype, which such a parameter would refuse.
                self.state.setdefault(member.param, {})
        if self._in_backward is not None:
            self._in_backward._watch(added)

    def _refuse_stray_keys(self, group: Group) -> None:
        known = ("params", "param_names", loading.VERSION_KEY, *INITIAL_COUNTERS, *self.defaults)
        shared.refuse_stray_keys(type(self).__name__, group, known)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        (self._in_backward or self)._step()
        return loss

    def step_in_backward(self) -> StepInBackward:
        """From now on, ``backward()`` updates each weight as its gradient arrives, and frees that.

        The results are those of `step`, which may still be called. The handle has ``remove()``, and
        ``accumulate()`` for micro-batches. Options that need all gradients at once raise.
        """
        from leanstep._optimizers.backward import StepInBackward

        self._in_backward = StepInBackward(self)
        return self._in_backward

    # The step is compiled already. Traced, it would be compiled again for every learning rate.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        with outside_autograd():
            groups, settings = self.param_groups, self._settings()
            params = [param for group in groups for param in group["params"]]
            is_first = not self.state
            plan, feeds = self._stepper.prepare(params, settings.members, settings, self.state)
            if _only_initializes(settings, params, is_first):
                return
            self._verdict = plan.run(feeds, settings.numbers, self._scaling(plan.device))
            if self._verdict.skipped is not None:
                self._guard.record(groups, self._verdict.skipped)

    def _scaling(self, device: torch.device) -> Scaling:
        scale, found_inf = self._guard.scale(self.param_groups, device), None
        if hasattr(self, "found_inf"):  # GradScaler sets this and grad_scale around its call
            if scale is not None:
                raise ValueError("use either loss_scale or a GradScaler, not both")
            scale = getattr(self, "grad_scale", None)
            if scale is None:
                scale = torch.ones((), device=device)
            found_inf = torch.as_tensor(self.found_inf).reshape(()) != 0
        elif not self._peers.exist:  # in a pipeline, only the last stage has a loss
            self._guard.warn_if_unread(self.param_groups)
        unscale = None if scale is None else 1 / scale.reshape(()).to(device, torch.float64)
        return Scaling(unscale, found_inf)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler takes fp16 gradients no other way, but this makes Lightning refuse to clip.

        With a loss scale of our own, it is how a step learns of the scaler and can refuse it.
        """
        return self.param_groups[0]["loss_scale"] is not None or any(
            (param.grad_dtype if param.is_leaf else param.dtype) == torch.float16
            for group in self.param_groups
            for param in group["params"]
            if param.requires_grad or param.grad is not None
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, to call ``backward()`` on; with no scale, `loss` itself."""
        self._guard.was_read = True
        scale = self._guard.scale(self.param_groups, control_device(loss.device))
        if scale is None:
            return loss
        dtype = torch.promote_types(loss.dtype, torch.float32)
        return loss.to(dtype) * scale.to(dtype, copy=True)

    @property
    def loss_scale(self) -> float:
        """The number that `scale` multiplies by."""
        self._guard.was_read = True
        self._guard.synchronize(self.param_groups)
        group = self.param_groups[0]
        return float(
            group["dynamic_scale"] if group["loss_scale"] == "dynamic" else group["loss_scale"] or 1
        )

    @property
    def last_step(self) -> LastStep:
        """Whether the latest step was skipped, and its gradient norm."""
        return LastStep(self._verdict)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped for inf or NaN gradients."""
        self._guard.synchronize(self.param_groups)
        return int(self.param_groups[0]["skipped_steps"])

    def _conformed_members(self) -> list[Member]:
        settings = self._settings()
        members = settings.members()
        with outside_autograd():
            conform_state(members, settings, self.state)
        return members

    def memory(self) -> Memory:
        """The bytes of state held, by kind, group and tensor. Print it for a table."""
        return measure(self._conformed_members(), self.state)

    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of a weight at the full precision that the optimizer keeps: fp32 or wider."""
        settings = self._settings()
        member = next((m for m in settings.members() if m.param is param), None)
        if member is None:
            raise ValueError("master_weight() was given a tensor that is not in this optimizer")
        if reason := why_unreadable(real_view(member.local)):
            raise ValueError(f"{member.name} {reason}")
        with outside_autograd():
            return convert.master_weight(member, self.state.get(param, {}))

    def state_dict(self) -> dict[str, Any]:
        """The exact state, as plain tensors and numbers. As in torch, the tensors are not copies.

        The state of a DTensor comes as DTensors, and every rank of its mesh must make the call.
        """
        members = self._conformed_members()
        self._guard.synchronize(self.param_groups)
        seed = shared.kernel_seed(self.param_groups[0]["seed"])

        def as_saved(_: object, live: dict[str, Any]) -> dict[str, Any]:
            state = live["state"].copy()
            with outside_autograd():
                for member in members:
                    if member.number in state:
                        entry = state[member.number]
                        state[member.number] = resharding.saved_entry(member, entry, seed)
            groups = list(map(loading.saved_group, live["param_groups"]))
            return {"state": state, "param_groups": groups}

        # First in line, so that the user's hooks see what is saved.
        with self.register_state_dict_post_hook(as_saved, prepend=True):
            return super().state_dict()

    def sharded_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The exact state by the model's names, for ``torch.distributed.checkpoint``.

        Nothing is gathered. Every rank must make the call.
        """
        self._peers.mirror(self.param_groups, to_wrapper=False)
        members = self._settings().members_of_every_group()
        names = naming.parameter_names(model, members)
        common = (loading.VERSION_KEY, *shared.WHOLE_OPTIMIZER, *INITIAL_COUNTERS)
        return naming.by_name(self.state_dict(), members, names, common)

    def load_sharded_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Load what `sharded_state_dict` gave, as `load_state_dict` does but matching by name."""
        members = self._settings().members_of_every_group()
        names = naming.parameter_names(model, members)
        self.load_state_dict(naming.by_group(state_dict, members, names, self.param_groups))

    def export_state_dict(self) -> dict[str, Any]:
        """A decoded copy of the state, which the matching ``torch.optim`` class loads."""
        members = self._conformed_members()
        self._guard.synchronize(self.param_groups)
        with outside_autograd():
            state = exported_state(members, self.state)
        groups = [
            exported_group(group, [m.number for m in members if m.group == index])
            for index, group in enumerate(self.param_groups)
        ]
        return {"state": state, "param_groups": groups}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load leanstep's state in any format, or torch's. Nothing changes unless all of it fits.

        Hyperparameters come from the checkpoint; ``moments``, ``master_bits`` and ``backend`` stay.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = pre_hook(self, state_dict)
            state_dict = state_dict if replacement is None else replacement

        self._guard.synchronize(self.param_groups)
        groups = loading.merged_groups(self.param_groups, state_dict)
        for group in groups:
            self._refuse_stray_keys(group)
            read_counters(group)
        members = self._reader.read(groups).members()
        formats = [
            shared.read_formats(saved.get("moments")) if loading.VERSION_KEY in saved else None
            for saved in state_dict["param_groups"]
        ]
        entries = loading.saved_entries(members, state_dict, formats)

        # One parameter's old state is freed before the next one's is made.
        self._stepper.discard_plan()
        old_state, state = dict(self.state), defaultdict[Tensor, Any](dict)
        self.state, seed = state, shared.kernel_seed(groups[0]["seed"])
        with outside_autograd():
            for member, entry in zip(members, entries, strict=True):
                old_state.pop(member.param, None)
                if any(value is not None for value in entry.values()):
                    state[member.param] = resharding.loaded_entry(member, entry, seed)
                apply_accum_dtype(member)
        state.update(copy.deepcopy(loading.unowned_entries(state_dict)))
        for group, merged in zip(self.param_groups, groups, strict=True):
            group.update(merged)
        self._guard.adopt(self.param_groups)
        self._peers.mirror(self.param_groups, to_wrapper=True)

        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


def _only_initializes(settings: Settings, params: list[Tensor], is_first: bool) -> bool:
    """torch's distributed checkpoints make state appear by a step at lr 0 on zero gradients."""
    if any(isinstance(g["lr"], Tensor) or g["lr"] != 0 for g in settings.numbers):
        return False
    if settings.peers.exist or any(map(is_dtensor, params)):
        # One rank's zeros say nothing of the others', and they cannot be asked: a rank that
        # already has state is not called at all.
        return called_for_checkpoint()
    if not is_first:
        return False
    grads = [param.grad for param in params if param.grad is not None]
    return not any(grad.is_sparse or real_view(grad).any() for grad in grads)
