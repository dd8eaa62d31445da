"""AdEMAMix."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._ir.rule import Rule
from leanstep._optimizers.base import Optimizer
from leanstep._optimizers.options import (
    Options,
    is_on,
    number,
    read_adam_numbers,
    scheduled,
)
from leanstep._optimizers.registry import register
from leanstep._rules import ademamix
from leanstep._runtime.settings import Group, Hyperparameters


@register
class AdEMAMix(Optimizer):
    """AdamW with a second, much slower momentum::

        m2 = beta3 * m2 + (1 - beta3) * g
        w = w * (1 - lr * weight_decay) - lr * (m_hat + alpha * m2) / (sqrt(v_hat) + eps)

    Args:
        betas: How much of ``m``, ``v`` and ``m2`` a step keeps.
        alpha: The weight of ``m2``.
        t_alpha: The steps over which ``alpha`` rises from 0.
        t_beta3: The steps over which ``beta3`` rises from ``beta1``.

    The other arguments are those of `AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own |= {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3, "maximize": maximize}
        super().__init__(params, own, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group, 3) | {
            "alpha": scheduled(group["alpha"], "alpha", "alpha")
        }
        numbers |= {name: number(group[name] or 1, name) for name in ("t_alpha", "t_beta3")}
        if warms := bool(group["t_beta3"]):
            first = number(numbers["beta1"], "beta1 beside t_beta3", above=True)
            last = number(numbers["beta3"], "beta3 beside t_beta3", first)
            numbers |= {"log_beta1": math.log(first), "log_beta3": math.log(last)}
        return ademamix.AdEMAMix(warms, decays=is_on(numbers["weight_decay"])), numbers
