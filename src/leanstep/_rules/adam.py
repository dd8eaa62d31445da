"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad."""

from dataclasses import dataclass, replace

from leanstep._rules.decay import Decaying
from leanstep._rules.sums import finite
from leanstep.rules import Moment, Step, Value, clamp, maximum, minimum, select, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True, formats=(*Moment.formats, "factored"))
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)
# A maximum keeps the largest rounding error of `v` too, which in 4 bits would halve the steps.
MAX_EXP_AVG_SQ = Moment("max_exp_avg_sq", second=True, formats=("fp32", "bf16", "fp16", "int8"))
_FINE_SQ = replace(EXP_AVG_SQ, formats=(*MAX_EXP_AVG_SQ.formats, "factored"))
_OF_AMSGRAD = replace(EXP_AVG, scaled_by=_FINE_SQ), _FINE_SQ, MAX_EXP_AVG_SQ


def adam_direction(
    step: Step, grad: Value, gain: Value | float, *, bias_correction: bool, amsgrad: bool = False
) -> Value:
    """Advance the moments and return `gain * m / (sqrt(v) + eps)`."""
    beta1, beta2 = step["beta1"], step["beta2"]
    first, second = _OF_AMSGRAD[:2] if amsgrad else (EXP_AVG, EXP_AVG_SQ)
    m = step.moments[first] = beta1 * step.moments[first] + (1 - beta1) * grad
    v = step.moments[second] = beta2 * step.moments[second] + (1 - beta2) * grad * grad
    if amsgrad:
        v = step.moments[MAX_EXP_AVG_SQ] = maximum(v, step.moments[MAX_EXP_AVG_SQ])
    if step.is_estimated(second):
        v = v * _shortfall(step, grad, v)
    eps, limit = step["eps"], abs(gain * largest_step(beta1, beta2, step.count))
    if bias_correction:
        # Correcting the gain and eps, and not each m and v, saves work for every element.
        root_correction = sqrt(1 - beta2**step.count)
        gain = gain * root_correction / (1 - beta1**step.count)
        eps = eps * root_correction
    direction = gain * m / (sqrt(v) + eps)
    return clamp(direction, -limit, limit) if step.is_estimated(second) else direction


def _shortfall(step: Step, grad: Value, v: Value) -> Value:
    """By how much to raise an estimate that a spike elsewhere in its matrix has pushed down.

    This is Adafactor's clip of the update. The mean is near 1 with an exact `v`. Ordinary runs stay
    below 2, and are left alone; beyond that it is soon brought back to 1.2.
    """
    ratio = grad * grad / v
    mean = step.mean(finite(ratio), "matrix") * (1 - step["beta2"] ** step.count)
    return maximum(minimum(mean / 1.2, mean * mean / 4), 1)


def largest_step(beta1: Value, beta2: Value, count: Value) -> Value:
    """What `m / sqrt(v)` can reach with an exact `v`. Over an estimate of it there is no limit."""
    terms = select(beta1**2 < beta2, beta2 / (beta2 - beta1**2), count)
    return maximum((1 - beta1) * sqrt(terms / (1 - beta2)), 1)


class AdamFamily(Decaying):
    @property
    def moments(self) -> tuple[Moment, ...]:
        return (EXP_AVG, EXP_AVG_SQ)

    def leave_estimate(self, step: Step) -> None:
        """Keep as much of `m` as a bounded step used, since steps go on without the bound."""
        beta1, beta2, count = step["beta1"], step["beta2"], step.count
        correction = maximum((1 - beta1**count) / sqrt(1 - beta2**count), 1)
        first, second, *_ = self.moments
        limit = sqrt(step.moments[second]) * (largest_step(beta1, beta2, count) * correction)
        step.moments[first] = clamp(step.moments[first], -limit, limit)


@dataclass(frozen=True)
class Adam(AdamFamily):
    is_l2: bool
    amsgrad: bool
    bias_correction: bool

    @property
    def moments(self) -> tuple[Moment, ...]:
        return _OF_AMSGRAD if self.amsgrad else (EXP_AVG, EXP_AVG_SQ)

    def update(self, step: Step) -> Value:
        grad = step.grad + step["weight_decay"] * step.weight if self.is_l2 else step.grad
        update = adam_direction(
            step, grad, step.lr, bias_correction=self.bias_correction, amsgrad=self.amsgrad
        )
        return self.decayed(step, step.lr, update) - update


@dataclass(frozen=True)
class StableAdamW(AdamFamily):
    """Wortsman et al., 2023: a tensor's rate falls when its gradient outgrows the second moment."""

    def update(self, step: Step) -> Value:
        direction = adam_direction(step, step.grad, 1.0, bias_correction=True)
        v = step.moments[EXP_AVG_SQ] * (1 / (1 - step["beta2"] ** step.count))
        mean = step.mean(finite(step.grad**2 / maximum(v, step["eps"] ** 2)))
        rate = step.lr / maximum(sqrt(mean), 1)
        return self.decayed(step, rate, direction) - rate * direction
