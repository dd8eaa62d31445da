"""Adam with a frozen variance: 1-bit Adam (Tang et al., 2021), 0/1 Adam (Lu et al., 2022)."""

from dataclasses import dataclass

from leanstep._ir.values import Type
from leanstep.rules import Decaying, Moment, Step, Value, maximum, minimum, select, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)

LARGEST_STEP = 2.0
"""The longest step that a weight may take, in multiples of the learning rate.

Where a step would be longer, the frozen variance is raised to shorten it.
A steady gradient gives a step of 1, and so leaves the variance frozen.
"""

_SHORTEST_INTERVAL = 4
_REFRESHES_PER_DOUBLING = 32
_LARGEST_SHARE = 1 / 16  # one gradient is too noisy to replace more of the variance


@dataclass(frozen=True)
class QAdamRule(Decaying):
    """During warm-up this does AdamW's operations in AdamW's order, so the bits are equal.

    Afterwards the variance keeps the bias correction of the last warm-up step.
    """

    moments = (EXP_AVG, EXP_AVG_SQ)

    def update(self, step: Step) -> Value:
        beta1, beta2, grad = step["beta1"], step["beta2"], step.grad
        is_frozen = step.count > step["warmup_steps"]
        correction = 1 - beta2 ** minimum(step.count, step["warmup_steps"])
        root_correction = sqrt(correction)
        momentum_correction = 1 - beta1**step.count

        before = step.moments[EXP_AVG]
        m = step.moments[EXP_AVG] = beta1 * before + (1 - beta1) * grad
        # Error feedback delivers gradients late, and momentum that lags makes training oscillate.
        lag = select(is_frozen, step["lag"], 0)
        rebias = select(is_frozen, momentum_correction / (1 - beta1 ** (step.count - 1)), 0)
        m = (1 + lag) * m - lag * rebias * before

        share = _refreshed_share(step)
        kept = select(is_frozen, 1 - share, beta2)
        added = select(is_frozen, share * correction, 1 - beta2)
        v = kept * step.moments[EXP_AVG_SQ] + added * grad * grad
        needed = m * select(is_frozen, root_correction / (momentum_correction * LARGEST_STEP), 0)
        v = step.moments[EXP_AVG_SQ] = maximum(v, needed * needed)

        gain = step.lr * root_correction / momentum_correction
        update = gain * m / (sqrt(v) + step["eps"] * root_correction)
        return self.decayed(step, step.lr, update) - update


def _refreshed_share(step: Step) -> Value:
    """The share of the frozen variance that this step's gradient replaces.

    At a refresh it is the weight that Adam would have given to all gradients since the last one,
    up to `_LARGEST_SHARE`. In other steps it is 0.
    """
    count_before = step.count - 1
    latest = maximum(_latest_refresh(step.count), step["warmup_steps"])
    previous = maximum(_latest_refresh(count_before), step["warmup_steps"])
    beta2 = step["beta2"]
    return minimum((1 - beta2 ** (latest - previous)) / (1 - beta2**latest), _LARGEST_SHARE)


def _latest_refresh(count: Value) -> Value:
    """`count` rounded down to a multiple of the interval, a power of two that grows with it."""
    count = minimum(count, 2**31 - 1)
    interval = maximum(count / _REFRESHES_PER_DOUBLING, _SHORTEST_INTERVAL)
    shift = (interval.to(Type.F32).bits() >> 23) - 127
    return ((count.to(Type.I32) >> shift) << shift).to(Type.F64)
