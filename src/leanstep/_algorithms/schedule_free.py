"""Schedule-free AdamW (Defazio et al., 2024).

It has three sequences of weights: the iterates z, their average x, and y, which lies between the
two. The model holds y for training and x for evaluation, and the state holds z.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep import _legacy as legacy
from leanstep._checkpoint.identity import Family
from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.models import drop_copies
from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._frameworks import deepspeed, trainer
from leanstep._frameworks.checks import flattened_by
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, number, read_adam_numbers
from leanstep._options.shared import Options
from leanstep._state.convert import decoded
from leanstep._state.masters import master_weight, set_master, split_master
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recode import Entry
from leanstep._step.plan import Part
from leanstep._step.settings import Group, Hyperparameters, Settings
from leanstep._torch.modes import Uninterrupted, outside_autograd, untraced
from leanstep._torch.private import make_dtensor
from leanstep._torch.zeros import untouched_zeros
from leanstep.rules import (
    Decaying,
    Moment,
    Rule,
    State,
    Step,
    Value,
    maximum,
    minimum,
    select,
    sqrt,
)

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
# A step may move z by a millionth of a neighbour's size, so it can share no scale with a block.
Z = State("z", first="weight")
Y = State("y")
"""The master weight of training, while the model holds x. Computing it back would round."""
STEPS = State("k", per="group", first=0)
RATE = State("scheduled_lr", per="group")
LARGEST_RATE = State("lr_max", per="group", first=-1.0)
WEIGHT_SUM = State("weight_sum", per="group")


@dataclass(frozen=True)
class ScheduleFreeRule(Decaying):
    is_training: bool
    moments = (EXP_AVG_SQ,)
    counted_by = STEPS
    _kept_on_host = (Y.key,)

    @property
    def state(self) -> tuple[State, ...]:
        in_both_modes = (STEPS, RATE, LARGEST_RATE, WEIGHT_SUM, Z)
        return in_both_modes if self.is_training else (*in_both_modes, Y)

    def advance(self, step: Step) -> None:
        state = step.state
        state[STEPS] += 1
        state[RATE] = step.lr * _warm_up(step)
        state[LARGEST_RATE] = maximum(state[LARGEST_RATE], state[RATE])
        state[WEIGHT_SUM] += _weighting(step)

    def update(self, step: Step) -> Value:
        state = step.state
        beta2 = step["beta2"]
        grad = step.grad
        y = step.weight
        rate = step.lr * _warm_up(step)
        # The share that this step's z gets in the average x.
        share = select(state[WEIGHT_SUM] > 0, _weighting(step) / state[WEIGHT_SUM], 0)

        v = beta2 * step.moments[EXP_AVG_SQ] + (1 - beta2) * grad * grad
        step.moments[EXP_AVG_SQ] = v
        root_correction = sqrt(1 - beta2**step.count)
        direction = root_correction * grad / (sqrt(v) + step["eps"] * root_correction)
        direction = self.with_decay(step, direction)
        z = state[Z]
        state[Z] = z - rate * direction
        return y + (share * (z - y) - rate * (1 - step["beta1"] * (1 - share)) * direction)


def _warm_up(step: Step) -> Value:
    return minimum(step.state[STEPS] / step["warmup_steps"], 1)


def _weighting(step: Step) -> Value:
    """How much this step's z counts in the average."""
    return step.state[STEPS] ** step["r"] * step.state[LARGEST_RATE] ** step["weight_lr_power"]


def _from_schedulefree(entry: Entry, group: Group) -> None:
    """Complete, in place, a parameter's entry that the package schedulefree saved.

    That package counts only in the group, and keeps no y while the model holds x.
    """
    entry[STEP] = group[STEPS.key]
    if not group["train_mode"]:
        entry[Y.key] = torch.zeros_like(entry[Z.key], device="cpu")


# schedulefree's other classes follow other formulas, and so are not replaced.
@register(
    Family(
        signature=frozenset({"betas", "warmup_steps", "weight_lr_power"}),
        from_package=_from_schedulefree,
    ),
    replaces=[r"schedulefree\.adamw_schedulefree\.AdamWScheduleFree"],
)
class AdamWScheduleFree(Optimizer):
    """AdamW that averages its iterates ``z`` into ``x``, and so needs no decay of its rate::

        z = z - lr * (g / (sqrt(v_hat) + eps) + weight_decay * y)
        x = (1 - c) * x + c * z
        y = beta1 * x + (1 - beta1) * z

    Call `train` before stepping, and `eval` before evaluating: the model then holds ``y`` or ``x``.

    Args:
        warmup_steps: The steps over which the rate rises from 0.
        r: Step ``t`` counts in the average as ``t**r``,
        weight_lr_power: times this power of the largest rate so far.

    The other arguments are those of `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "r": r,
            "warmup_steps": warmup_steps,
            "weight_lr_power": weight_lr_power,
            "train_mode": False,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group) | {
            "warmup_steps": max(number(group["warmup_steps"], "warmup_steps"), 1.0),
            "r": number(group["r"], "r", -1),
            "weight_lr_power": number(group["weight_lr_power"], "weight_lr_power"),
        }
        if not is_on(numbers["beta1"]):
            raise ValueError("betas[0] must be above 0, or the weights say nothing of the average")
        decays = is_on(numbers["weight_decay"])
        return ScheduleFreeRule(flag(group, "train_mode"), decays=decays), numbers

    def train(self) -> None:
        """Give the model ``y`` again, bit for bit. A weight that was edited keeps the edit."""
        trainer.save_the_average(self, self._is_under_zero)
        self._switch(True, _resume_training)

    def eval(self) -> None:
        """Give the model the average ``x``. A checkpoint of either mode resumes exactly."""
        self._switch(False, _begin_evaluating)

    @untraced
    def _switch(self, train_mode: bool, move: Callable[[ParamInfo, Entry, int], None]) -> None:
        """Put all groups into a mode. `move` changes one weight between y and x, given the seed."""
        groups = self.param_groups
        changed = {index for index, group in enumerate(groups) if group["train_mode"] != train_mode}
        if not changed:
            return
        if self._set_aside or self._is_parked:
            raise RuntimeError("the mode cannot change inside ema_weights() or parked()")
        if not train_mode and self._is_under_zero():
            raise RuntimeError("under ZeRO, eval() cannot reach the whole model; use fully_shard")
        self._await_state()
        self._settings()  # which makes the groups live, if a wrapper has loaded them
        with Uninterrupted(), outside_autograd():
            # Both directions use y, which only the state of evaluation has. Making room for it may
            # fail, and so comes before any weight changes.
            evaluating_groups = [group | {"train_mode": False} for group in groups]
            evaluating = self._reader.read(evaluating_groups, self.read_rule)
            infos = [
                info
                for info in evaluating.infos
                if info.group in changed and self.state.get(info.param)
            ]
            self._manager.lent.recall()
            self._plan.conform(evaluating, self.state, [info.index for info in infos])
            drop_copies([info.param for info in infos])
            self._damage = "a change of mode failed half-way"
            for info in infos:
                entry = self.state[info.param]
                if entry[STEP]:  # before the first step, x and y are the same
                    move(_computing_on_host(info), entry, evaluating.seed)
                if train_mode:
                    del entry[Y.key]
            for group in (*groups, *self._partition.whole_groups()):
                group["train_mode"] = train_mode
            self._damage = None

    def _is_under_zero(self) -> bool:
        if self._partition.whole_groups():
            return True
        return flattened_by(self._settings().params) == deepspeed.NAME

    def _upgrades(self, group: Group, entries: list[Any]) -> Group:
        if STEPS.key in group:
            return {}
        return legacy.schedule_free_numbers(group, entries)

    def _result_of_run(self, info: ParamInfo, entry: Mapping[str, Any]) -> Tensor:
        if not _holds_y(entry):
            return super()._result_of_run(info, entry)
        return _moved(info, master_weight(info, entry), _z(info, entry), to_average=True)

    def _adds_to_weight(self, entry: Mapping[str, Any]) -> bool:
        return _holds_y(entry) or super()._adds_to_weight(entry)

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        if self.param_groups:
            group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        return super()._checked_group(group)

    def _step(self, settings: Settings, part: Part | None = None) -> None:
        if not all(group["train_mode"] for group in settings.groups):
            raise RuntimeError("the model holds the average; call optimizer.train() before a step")
        super()._step(settings, part)

    def _saved_entry(self, info: ParamInfo, entry: Entry) -> Entry:
        """Add a blank y in training mode: distributed checkpoints need the same keys in both."""
        if Y.key in entry:
            return entry
        param = info.param
        dtype = torch.promote_types(param.dtype, torch.float32)
        blank = untouched_zeros(info.local.shape, dtype)
        if param.is_meta:
            blank = blank.to("meta")
        if is_dtensor(param):
            blank = make_dtensor(blank, param.device_mesh, param.placements, param.shape)
        return entry | {Y.key: blank}

    def _float_keys(self, info: ParamInfo) -> frozenset[str]:
        return super()._float_keys(info) | {Y.key}

    def _read_saved(self, state_dict: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        settings, state_dict = super()._read_saved(state_dict)
        for info, saved_id in zip(settings.infos, saved_ids(state_dict), strict=True):
            entry = state_dict["state"].get(saved_id)
            if settings.groups[info.group]["train_mode"] and isinstance(entry, dict):
                entry.pop(Y.key, None)  # the blank one that `_saved_entry` added
        return settings, state_dict


def _holds_y(entry: Mapping[str, Any]) -> bool:
    """Whether the parameter that has this state holds y, and that differs from x."""
    return Y.key not in entry and bool(entry.get(STEP))


def _computing_on_host(info: ParamInfo) -> ParamInfo:
    """`info` as if its state were offloaded, so that temporary tensors take no device memory."""
    return replace(info, config=replace(info.config, offload=True))


def _begin_evaluating(info: ParamInfo, entry: Entry, seed: int) -> None:
    """Keep y in the state, and give the model x."""
    y = local_part(master_weight(info, entry))
    info.shard_elements(entry[Y.key]).copy_(y)
    set_master(info, entry, _moved(info, y, _z(info, entry), to_average=True), seed)


def _resume_training(info: ParamInfo, entry: Entry, seed: int) -> None:
    """Give the model y again.

    An element that is not what `_begin_evaluating` left was edited, or was loaded without its y.
    For such an element, y is computed from the weight.
    """
    y = info.shard_elements(entry[Y.key]).to(info.state_device)
    z = _z(info, entry)
    expected = split_master(info, _moved(info, y, z, to_average=True), seed)[0]
    computed = _moved(info, local_part(master_weight(info, entry)), z, to_average=False)
    is_unchanged = expected.to(info.param.dtype) == info.local.to(expected.device)
    set_master(info, entry, y.where(is_unchanged, computed), seed)


def _z(info: ParamInfo, entry: Mapping[str, Any]) -> Tensor:
    return local_part(decoded(info, entry, [Z])[Z.key])


def _moved(info: ParamInfo, weight: Tensor, z: Tensor, to_average: bool) -> Tensor:
    """Compute x from y with `to_average`, and otherwise y from x.

    It does not use `lerp`, whose bits differ between devices.
    """
    beta1 = float(info.hyperparameters["beta1"])
    share_of_z = 1 - 1 / beta1 if to_average else 1 - beta1
    return (z - weight).mul_(share_of_z).add_(weight)
