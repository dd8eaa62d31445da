"""Schedule-free AdamW (Defazio et al., 2024). The weight is y, between z and z's average x."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._checkpoint.identity import Family, PackageState
from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.models import drop_copies
from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._frameworks import deepspeed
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
Z = State("z", first="weight", formats=("int16", "fp32"))
LARGEST_RATE, WEIGHT_SUM = State("lr_max", per="tensor"), State("weight_sum", per="tensor")
Y = State("y")
"""The master weight of training, while the model holds x. Computing it back would round."""


@dataclass(frozen=True)
class ScheduleFreeRule(Decaying):
    is_training: bool
    moments = (EXP_AVG_SQ,)

    @property
    def state(self) -> tuple[State, ...]:
        return (Z, LARGEST_RATE, WEIGHT_SUM, *[Y] * (not self.is_training))

    def update(self, step: Step) -> Value:
        state, beta2, grad, y = step.state, step["beta2"], step.grad, step.weight
        rate = step.lr * minimum(step.count / step["warmup_steps"], 1)
        largest = state[LARGEST_RATE] = maximum(state[LARGEST_RATE], rate)
        weighting = step.count ** step["r"] * largest ** step["weight_lr_power"]
        total = state[WEIGHT_SUM] = state[WEIGHT_SUM] + weighting
        share = select(total > 0, weighting / total, 0)

        v = step.moments[EXP_AVG_SQ] = beta2 * step.moments[EXP_AVG_SQ] + (1 - beta2) * grad * grad
        root_correction = sqrt(1 - beta2**step.count)
        direction = root_correction * grad / (sqrt(v) + step["eps"] * root_correction)
        direction, z = self.with_decay(step, direction), state[Z]
        state[Z] = z - rate * direction
        return y + (share * (z - y) - rate * (1 - step["beta1"] * (1 - share)) * direction)


def _from_schedulefree(entry: Entry, group: Group) -> None:
    """schedulefree counts for a whole group, and keeps no y while the model holds x."""
    entry[STEP] = group["k"]
    for state in (LARGEST_RATE, WEIGHT_SUM):
        entry[state.key] = torch.tensor(float(group[state.key]), dtype=torch.float64, device="cpu")
    if not group["train_mode"]:
        entry[Y.key] = torch.zeros_like(entry[Z.key])


# schedulefree's other classes follow other formulas, and so are not replaced.
@register(
    Family(
        signature=frozenset({"betas", "warmup_steps", "weight_lr_power"}),
        package_state=PackageState(
            _from_schedulefree, stale_keys=("k", "lr_max", "weight_sum", "scheduled_lr")
        ),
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
        own: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "r": r}
        own |= {"warmup_steps": warmup_steps, "weight_lr_power": weight_lr_power}
        super().__init__(params, own | {"train_mode": False, "maximize": maximize}, options)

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
        self._switch(True, _resume_training)

    def eval(self) -> None:
        """Give the model the average ``x``. A checkpoint of either mode resumes exactly."""
        self._switch(False, _begin_evaluating)

    @untraced
    def _switch(self, train_mode: bool, move: Callable[[ParamInfo, Entry, int], None]) -> None:
        groups = self.param_groups
        if not (changed := {n for n, x in enumerate(groups) if x["train_mode"] != train_mode}):
            return
        if self._set_aside or self._is_parked:
            raise RuntimeError("the mode cannot change inside ema_weights() or parked()")
        is_piece = (
            self._partition.whole_groups()
            or flattened_by(self._settings().params) == deepspeed.NAME
        )
        if is_piece and not train_mode:
            raise RuntimeError("under ZeRO, eval() cannot reach the whole model; use fully_shard")
        self._await_state()
        with Uninterrupted(), outside_autograd():
            # Either way the state must first have room for y, which may fail.
            evaluating = self._reader.read(
                [x | {"train_mode": False} for x in groups], self.read_rule
            )
            infos = [x for x in evaluating.infos if x.group in changed and self.state.get(x.param)]
            self._manager.lent.recall()
            self._plan.conform(evaluating, self.state, [info.index for info in infos])
            drop_copies([info.param for info in infos])
            self._damage = "a change of mode failed half-way"
            for info in infos:
                if (entry := self.state[info.param])[STEP]:
                    move(info, entry, evaluating.seed)
                if train_mode:
                    del entry[Y.key]
            for group in (*groups, *self._partition.whole_groups()):
                group["train_mode"] = train_mode
            self._damage = None

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        for first in self.param_groups[:1]:
            group.setdefault("train_mode", first["train_mode"])
        return super()._checked_group(group)

    def _step(self, settings: Settings, part: Part | None = None) -> None:
        if not all(group["train_mode"] for group in settings.groups):
            raise RuntimeError("the model holds the average; call optimizer.train() before a step")
        super()._step(settings, part)

    def _saved_entry(self, info: ParamInfo, entry: Entry) -> Entry:
        """A distributed checkpoint needs the same keys in both modes, so y is always saved."""
        if Y.key in entry:
            return entry
        dtype = torch.promote_types(info.param.dtype, torch.float32)
        blank = untouched_zeros(info.local.shape, dtype)
        if info.param.is_meta:
            blank = blank.to("meta")
        if is_dtensor(param := info.param):
            blank = make_dtensor(blank, param.device_mesh, param.placements, param.shape)
        return entry | {Y.key: blank}

    def _float_keys(self, info: ParamInfo) -> frozenset[str]:
        return super()._float_keys(info) | {Y.key}

    def _read_saved(self, state_dict: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        settings, state_dict = super()._read_saved(state_dict)
        for info, saved_id in zip(settings.infos, saved_ids(state_dict), strict=True):
            entry = state_dict["state"].get(saved_id)
            if settings.groups[info.group]["train_mode"] and isinstance(entry, dict):
                entry.pop(Y.key, None)
        return settings, state_dict


def _begin_evaluating(info: ParamInfo, entry: Entry, seed: int) -> None:
    y = info.shard_elements(entry[Y.key]).copy_(local_part(master_weight(info, entry)))
    set_master(info, entry, _moved(info, y, _z(info, entry), to_average=True), seed)


def _resume_training(info: ParamInfo, entry: Entry, seed: int) -> None:
    """A weight that is not what `_begin_evaluating` left was edited, or came without its y."""
    y, z = info.shard_elements(entry[Y.key]), _z(info, entry)
    left = split_master(info, _moved(info, y, z, to_average=True), seed)[0]
    computed = _moved(info, local_part(master_weight(info, entry)), z, to_average=False)
    is_unchanged = left.to(info.param.dtype) == info.local.to(left.device)
    set_master(info, entry, y.where(is_unchanged, computed), seed)


def _z(info: ParamInfo, entry: Entry) -> Tensor:
    return local_part(decoded(info, entry, [Z])[Z.key])


def _moved(info: ParamInfo, weight: Tensor, z: Tensor, to_average: bool) -> Tensor:
    """Without `lerp`, whose bits differ between devices."""
    beta1 = float(info.hyperparameters["beta1"])
    return (z - weight).mul_(1 - 1 / beta1 if to_average else 1 - beta1).add_(weight)
