"""Adafactor's class, and the reader of transformers' state."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._algorithms.adafactor.normalize import Normalize
from leanstep._algorithms.adafactor.rule import COLUMNS, RMS, ROWS, AdafactorRule, RateSchedule
from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import flag, is_on, is_sequence, number, read_decay, scheduled
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import Rule


def _from_transformers(entry: dict[str, Any], group: Group) -> None:
    """Converts a parameter's state from transformers' form to leanstep's, in place.

    transformers keeps the rows' plain averages, where leanstep divides them by their mean.
    """
    entry[RMS.key] = torch.as_tensor(entry[RMS.key]).double()
    if ROWS.key in entry:
        rows = entry[ROWS.key].float()
        entry[ROWS.key] = (rows / rows.mean(-1, keepdim=True)).unsqueeze(-1)
        entry[COLUMNS.key] = entry[COLUMNS.key].float().unsqueeze(-2)


# torch's Adafactor follows another formula, and so is not replaced.
@register(
    Family(
        signature=frozenset({"clip_threshold", "relative_step", "scale_parameter"}),
        from_package=_from_transformers,
    ),
    replaces=[r"transformers\.optimization\.Adafactor"],
)
class Adafactor(Optimizer):
    """The Adafactor of transformers, which is not torch's. It factors the last two dimensions::

        v = the product of g**2's averages over each row and each column, over their mean
        u = g / sqrt(v)
        w = w * (1 - a * weight_decay) - a * u / max(1, rms(u) / clip_threshold)

    Args:
        params: Parameters, named parameters or groups.
        lr: The rate ``a``, unless ``relative_step`` is on.
        eps: What is added to ``g**2``, and the least ``rms(w)`` that scales the rate.
        clip_threshold: The largest root mean square of an update.
        decay_rate: Step ``t`` renews a share ``t**decay_rate`` of the averages.
        beta1: If not None, the updates are averaged too, and a step keeps this much of that.
        weight_decay: The share of a weight that a step at ``a=1`` removes.
        scale_parameter: Multiply the rate by ``rms(w)``.
        relative_step: Take ``min(0.01, 1 / sqrt(t))`` for the rate.
        warmup_init: With ``relative_step``, take ``1e-6 * t`` in place of 0.01.
        maximize: Climb the gradient.
        options: See `Options`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("relative_step=True sets the rate itself; turn it off to give an lr")
        defaults = {
            "lr": lr,
            "eps": eps,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "maximize": maximize,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        eps = group["eps"]
        if not (is_sequence(eps) and len(eps) == 2):
            raise ValueError(f"Adafactor's eps must be a pair of numbers, not {eps!r}")
        is_relative = flag(group, "relative_step")
        warms_up = flag(group, "warmup_init")
        if warms_up and not is_relative:
            raise ValueError("warmup_init=True needs relative_step=True")
        schedule: RateSchedule = "given"
        if warms_up:
            schedule = "relative with warm-up"
        elif is_relative:
            schedule = "relative"
        numbers = read_decay(group) | {
            "eps1": number(eps[0], "eps[0]"),
            "eps2": number(eps[1], "eps[1]"),
            "clip_threshold": number(group["clip_threshold"], "clip_threshold", above=True),
            "decay_rate": number(group["decay_rate"], "decay_rate", -math.inf, 0),
            "beta1": scheduled(
                0 if group["beta1"] is None else group["beta1"], "beta1", "beta1", 0, 1
            ),
        }
        rule = AdafactorRule(
            has_momentum=group["beta1"] is not None,
            scales=flag(group, "scale_parameter"),
            schedule=schedule,
            decays=is_on(numbers["weight_decay"]),
        )
        normalize = Normalize(numbers["decay_rate"], numbers["eps1"])
        return rule, numbers | {"normalize": normalize}

    @staticmethod
    def _get_lr(group: Group, entry: dict[str, Any]) -> float:
        """The latest step's rate, which transformers' ``AdafactorSchedule`` asks for to log it."""
        rate = group["lr"]
        count = max(int(entry.get("step", 1)), 1)
        if group["relative_step"]:
            ceiling = 1e-6 * count if group["warmup_init"] else 1e-2
            rate = min(ceiling, count**-0.5)
        size = max(group["eps"][1], float(entry.get(RMS.key, 0)))
        return float(rate * (size if group["scale_parameter"] else 1))
