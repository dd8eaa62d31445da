"""Keeps the plan for a set of parameters current, and runs it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, MutableMapping, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._backends import select_backend
from leanstep._backends.transfer import is_capturing, refuse_capture
from leanstep._distributed.gradients import LocalGradients
from leanstep._distributed.sharding import is_dtensor
from leanstep._formats.layout import scale_key
from leanstep._kernel.member import Member, real_dtype
from leanstep._kernel.plan import Feeds, Plan
from leanstep._kernel.views import why_unwritable
from leanstep._optimizers.attendance import Attendance
from leanstep._optimizers.options import kernel_seed
from leanstep._optimizers.settings import Settings
from leanstep._state.convert import conformed

AllState = MutableMapping[Tensor, Any]

_GRAD = attrgetter("grad")


class Stepper:
    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._local: LocalGradients | None = None  # only if there are DTensors
        self._attendance: Attendance | None = None
        self._built_for: list[object] = []
        self._params: Sequence[Tensor] = ()  # held, so that no id is used again
        self._captured: set[Plan] = set()  # held, since a graph follows their tables of addresses

    def discard_plan(self) -> None:
        if self._plan in self._captured:
            warnings.warn(
                "the optimizer's state, parameters or options have changed since step() was "
                "captured in a CUDA graph; capture it again, or replays will use the old ones",
                RuntimeWarning,
                stacklevel=2,
            )
        self._plan = self._local = None

    def prepare(
        self,
        params: Sequence[Tensor],
        members: Callable[[], list[Member]],
        settings: Settings,
        state: AllState,
    ) -> tuple[Plan, Feeds]:
        """Check everything and take the gradients of `params`, whose members are made on demand."""
        all_grads = list(map(_GRAD, params))
        present = [grad is not None for grad in all_grads]
        scope = settings.groups[0]["clip_scope"]
        sizes = [len(group["params"]) for group in settings.groups]
        situation: list[object] = [
            list(map(id, params)),
            sizes,
            settings.structures,
            scope,
        ]
        local = None
        attendance = self._attendance if situation == self._built_for else None
        grads, real = attendance.gradients(params, all_grads) if attendance else ([], None)
        if self._plan is not None and attendance is not None and attendance.admits(present):
            if self._local is not None and self._local.is_current:
                local = self._local.read(grads)
            stale = self._local and not local
            feeds = None if stale else self._plan.feed(local or grads, state, real)
            if feeds is not None:
                if is_capturing(self._plan.device):
                    self._captured.add(self._plan)
                return self._plan, feeds

        for device in {param.device for param in params}:
            refuse_capture(device, "build its state and tables")
        self.discard_plan()  # frees replaced tensors before new ones are made
        everyone = members()
        attendance = Attendance.after(attendance, everyone, present)
        stepping = attendance.members(everyone)
        refuse_duplicates(everyone)
        check_weights(stepping)
        before = set(state)
        try:
            conform_state(everyone, settings, state)
            cast, real = attendance.gradients(params, list(map(_GRAD, params)))  # by accum_dtype
            if any(member.sharding for member in stepping):
                self._local = LocalGradients(stepping)
                # Reading may take a collective, and other ranks may have kept their plans.
                grads = local if local and all(map(is_, cast, grads)) else self._local.read(cast)
            else:
                grads = cast
            names = list(settings.numbers[0])
            plan = Plan(stepping, grads, state, settings.structures, names, scope, settings.peers)
            feeds = plan.feed(grads, state, real)
        except Exception:
            for param in state.keys() - before:
                del state[param]
            raise
        assert feeds is not None
        self._plan, self._built_for, self._params = plan, situation, params
        self._attendance = attendance
        return plan, feeds


def refuse_duplicates(members: Sequence[Member]) -> None:
    seen: dict[int, Member] = {}
    for member in members:
        if seen.setdefault(id(member.param), member) is not member:
            raise ValueError(f"{member.name} is a duplicate of {seen[id(member.param)].name}")


def check_weights(members: Sequence[Member]) -> None:
    for member in members:
        if reason := why_unwritable(member.local):
            raise ValueError(f"{member.name} {reason}")
        select_backend(member.structure.backend, member.param.device)


def conform_state(members: Sequence[Member], settings: Settings, state: AllState) -> None:
    """Give every trainable parameter state in its layout, on its device, keeping what it has.

    Parameters without a gradient get state too, because torch's distributed checkpoints restore
    only the entries that a fresh optimizer already has.
    """
    seed = kernel_seed(settings.groups[0]["seed"])
    for member in members:
        param = member.param
        if is_lazy(param):
            continue
        if param.requires_grad or param.grad is not None or state.get(param):
            old = _unless_meta(member, state.get(param, {}))
            if member.sharding is not None and old:
                _check_sharded_state(member, old)
            entry = conformed(member, old, seed, share=True)
            state[param].clear()
            state[param].update(entry)
        apply_accum_dtype(member)


def _check_sharded_state(member: Member, entry: dict[str, Any]) -> None:
    """Refuse what only loading can convert: that takes collectives, and a rank may be alone."""
    assert member.sharding is not None
    if any(map(is_dtensor, entry.values())):
        raise ValueError(
            f"the state of {member.name} holds DTensors, but must hold local tensors; put saved "
            "state back with load_state_dict()"
        )
    held = [moment.key for moment in member.structure.rule.moments if moment.key in entry]
    was_blocked = any(scale_key(key) in entry for key in held)
    is_split_vector = len(member.sharding.shape) == 1 and member.sharding.splits_blocks
    if held and is_split_vector and was_blocked != member.layout.blocked:
        raise ValueError(
            f"sharded {member.name} cannot change between scaled and unscaled moments in place; "
            "load the state dict into an optimizer with the new format"
        )


def _unless_meta(member: Member, entry: dict[str, Any]) -> dict[str, Any]:
    """State made for a model that was still on the meta device holds nothing to keep."""
    held = [entry[key] for key in member.layout.slots if isinstance(entry.get(key), Tensor)]
    made_on_meta = held and all(tensor.is_meta for tensor in held)
    return {} if made_on_meta and not member.param.is_meta else entry


def apply_accum_dtype(member: Member) -> None:
    param, dtype = member.param, member.structure.accum_dtype
    if dtype is None or is_lazy(param):
        return
    if not (param.is_leaf and (param.is_floating_point() or param.is_complex())):
        return
    if param.is_complex():
        dtype = torch.promote_types(dtype, torch.complex32)
    if param.grad_dtype != dtype:
        grad, param.grad = param.grad, None
        param.grad_dtype = dtype
        param.grad = None if grad is None else grad.to(dtype)


def check_trainable_dtype(member: Member) -> None:
    """Frozen parameters may be anything, such as the integers of a quantized model."""
    if member.param.requires_grad:
        real_dtype(member.param, member.name)
