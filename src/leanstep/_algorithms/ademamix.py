"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): Adam, with a second, much slower momentum."""

import math
from dataclasses import dataclass, replace

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._algorithms import adam
from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import is_on, number, read_adam_numbers, scheduled
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import Decaying, Moment, Rule, Step, Value, minimum, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
EXP_AVG = replace(adam.EXP_AVG, scaled_by=EXP_AVG_SQ)
# A step moves the slow momentum by far less than one code of int8, and the noise of 10,000
# roundings adds up. So it takes only the finer formats.
SLOW = Moment("exp_avg_slow", formats=("fp16", "fp32"))


@dataclass(frozen=True)
class AdEMAMixRule(Decaying):
    warms_beta3: bool
    moments = (EXP_AVG, EXP_AVG_SQ, SLOW)

    def update(self, step: Step) -> Value:
        beta1, beta2, beta3 = step["beta1"], step["beta2"], step["beta3"]
        grad = step.grad
        alpha = step["alpha"] * minimum(step.count / step["t_alpha"], 1)
        if self.warms_beta3:  # the half-life of beta3 grows linearly from that of beta1
            done = step.count / step["t_beta3"]
            log_beta1, log_beta3 = step["log_beta1"], step["log_beta3"]
            log_beta = log_beta1 * log_beta3 / ((1 - done) * log_beta3 + done * log_beta1)
            beta3 = minimum(math.e**log_beta, beta3)
        m = step.moments[EXP_AVG] = beta1 * step.moments[EXP_AVG] + (1 - beta1) * grad
        v = step.moments[EXP_AVG_SQ] = beta2 * step.moments[EXP_AVG_SQ] + (1 - beta2) * grad * grad
        slow = step.moments[SLOW] = beta3 * step.moments[SLOW] + (1 - beta3) * grad
        root_correction = sqrt(1 - beta2**step.count)
        gain = step.lr * root_correction
        mixed = gain / (1 - beta1**step.count) * m + gain * alpha * slow
        update = mixed / (sqrt(v) + step["eps"] * root_correction)
        return self.decayed(step, step.lr, update) - update


@register(
    Family(bitsandbytes_moments=(EXP_AVG.key, SLOW.key, EXP_AVG_SQ.key)),
    replaces=[r"bitsandbytes\.optim\.\w+\.(Paged)?AdEMAMix(8bit|32bit)?"],
)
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
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "alpha": alpha,
            "t_alpha": t_alpha,
            "t_beta3": t_beta3,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group, 3) | {
            "alpha": scheduled(group["alpha"], "alpha", "alpha"),
            "t_alpha": number(group["t_alpha"] or 1, "t_alpha"),
            "t_beta3": number(group["t_beta3"] or 1, "t_beta3"),
        }
        warms_beta3 = bool(group["t_beta3"])
        if warms_beta3:
            beta1 = number(numbers["beta1"], "beta1 beside t_beta3", above=True)
            beta3 = number(numbers["beta3"], "beta3 beside t_beta3", beta1)
            numbers["log_beta1"] = math.log(beta1)
            numbers["log_beta3"] = math.log(beta3)
        return AdEMAMixRule(warms_beta3, decays=is_on(numbers["weight_decay"])), numbers
