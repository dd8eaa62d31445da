"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad."""

from dataclasses import dataclass
from typing import Literal

from leanstep.rules import Moment, Rule, Step, Value, clamp, maximum, select, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True, formats=(*Moment.formats, "factored"))
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)
MAX_EXP_AVG_SQ = Moment("max_exp_avg_sq", second=True)


def adam_direction(
    step: Step, grad: Value, gain: Value | float, *, bias_correction: bool, amsgrad: bool = False
) -> Value:
    """Advance the moments and return `gain * m / (sqrt(v) + eps)`."""
    beta1, beta2 = step["beta1"], step["beta2"]
    m = step.moments[EXP_AVG] = beta1 * step.moments[EXP_AVG] + (1 - beta1) * grad
    v = step.moments[EXP_AVG_SQ] = beta2 * step.moments[EXP_AVG_SQ] + (1 - beta2) * grad * grad
    if amsgrad:
        v = step.moments[MAX_EXP_AVG_SQ] = maximum(v, step.moments[MAX_EXP_AVG_SQ])
    eps, limit = step["eps"], abs(gain * largest_step(beta1, beta2, step.count))
    if bias_correction:
        # Correcting the gain and eps, and not each m and v, saves work for every element.
        root_correction = sqrt(1 - beta2**step.count)
        gain = gain * root_correction / (1 - beta1**step.count)
        eps = eps * root_correction
    direction = gain * m / (sqrt(v) + eps)
    return clamp(direction, -limit, limit) if step.is_estimated(EXP_AVG_SQ) else direction


def largest_step(beta1: Value, beta2: Value, count: Value) -> Value:
    """What `m / sqrt(v)` can reach with an exact `v`. Over an estimate of it there is no limit."""
    terms = select(beta1**2 < beta2, beta2 / (beta2 - beta1**2), count)
    return maximum((1 - beta1) * sqrt(terms / (1 - beta2)), 1)


class AdamFamily(Rule):
    @property
    def moments(self) -> tuple[Moment, ...]:
        return (EXP_AVG, EXP_AVG_SQ)

    def leave_estimate(self, step: Step) -> None:
        """Keep as much of `m` as a bounded step used, since steps go on without the bound."""
        beta1, beta2, count = step["beta1"], step["beta2"], step.count
        correction = maximum((1 - beta1**count) / sqrt(1 - beta2**count), 1)
        limit = sqrt(step.moments[EXP_AVG_SQ]) * (largest_step(beta1, beta2, count) * correction)
        step.moments[EXP_AVG] = clamp(step.moments[EXP_AVG], -limit, limit)


@dataclass(frozen=True)
class Adam(AdamFamily):
    decay: Literal["none", "l2", "decoupled"]
    amsgrad: bool
    bias_correction: bool

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ) if self.amsgrad else (EXP_AVG, EXP_AVG_SQ)

    def update(self, step: Step) -> Value:
        weight, grad = step.weight, step.grad
        if self.decay == "l2":
            grad = grad + step["weight_decay"] * weight
        elif self.decay == "decoupled":
            weight = weight * (1 - step.lr * step["weight_decay"])
        return weight - adam_direction(
            step, grad, step.lr, bias_correction=self.bias_correction, amsgrad=self.amsgrad
        )
