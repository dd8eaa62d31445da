"""Prodigy (Mishchenko and Defazio, 2024): Adam, with a step size `d` that it estimates."""

from dataclasses import dataclass

from leanstep._rules.decay import Decaying
from leanstep._rules.sums import finite
from leanstep.rules import Moment, State, Step, Value, maximum, minimum, select, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
EXP_AVG = Moment("exp_avg", scaled_by=EXP_AVG_SQ)
GRADIENT_SUM = Moment("s", formats=("fp32", "bf16", "fp16", "int8"))  # int4 would be all noise
START = State("p0", first="weight", formats=("weight",))
NUMERATOR, STEPS = State("d_numerator", per="step"), State("k", per="step")


@dataclass(frozen=True)
class Prodigy(Decaying):
    d0: float
    has_momentum: bool
    is_l2: bool
    bias_correction: bool
    safeguards_warmup: bool
    sample_every: int = 1

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (*[EXP_AVG] * self.has_momentum, EXP_AVG_SQ, GRADIENT_SUM)

    @property
    def state(self) -> tuple[State, ...]:
        sizes = (State(key, per="step", first=self.d0) for key in ("d", "d_max"))
        return (*sizes, NUMERATOR, STEPS, START)

    def update(self, step: Step) -> Value:
        moments, d, count = step.moments, step.state[self.state[0]], step.state[STEPS] + 1
        grad = step.grad + step["weight_decay"] * step.weight if self.is_l2 else step.grad
        rate, is_on = d * step.lr, step.lr > 0
        if self.bias_correction:
            rate = rate * sqrt(1 - step["beta2"] ** count) / (1 - step["beta1"] ** count)
        # At a rate of zero, as a warm-up begins with, all averages stand still.
        beta1, beta2, beta3 = (select(is_on, step[f"beta{n}"], 1) for n in (1, 2, 3))
        m = d * grad
        v = moments[EXP_AVG_SQ] = beta2 * moments[EXP_AVG_SQ] + (1 - beta2) * m * m
        if self.has_momentum:
            m = moments[EXP_AVG] = beta1 * moments[EXP_AVG] + (1 - beta1) * m

        grad = finite(grad)
        if self.sample_every > 1:
            grad = select(step.is_sampled, grad, 0)
            step.state[START] = select(step.is_sampled, step.state[START], step.weight)
        share = d / self.d0 * (select(is_on, d, 0) if self.safeguards_warmup else rate)
        s = moments[GRADIENT_SUM] = beta3 * moments[GRADIENT_SUM] + share * grad
        progress = finite(grad * (step.state[START] - step.weight)) * (d / self.d0 * rate)
        size = abs(s) * select(is_on, 1, 0)
        # The new `d` belongs beside eps. Leaving out this step's estimate spares a second sweep.
        new_d = minimum(step.state[self.state[1]], d * step["growth_rate"])
        self._estimate(step, step.total(progress, "all"), step.total(size, "all"))
        if not self.has_momentum:  # the new `d` then scales the whole update
            new_d = step.state[self.state[0]]
            m = new_d / d * m
        update = rate * m / (sqrt(v) + new_d * step["eps"])
        return self.decayed(step, rate, update) - update

    def _estimate(self, step: Step, progress: Value, size: Value) -> None:
        keys = self.state[:4]
        d, d_max, numerator, count = before = [step.state[key] for key in keys]
        numerator = step["beta3"] * numerator + progress
        estimate = step["d_coef"] * numerator / size
        d_max = maximum(d_max, estimate)
        d = minimum(d_max, select(d == self.d0, maximum(d, estimate), d) * step["growth_rate"])
        for key, old, new in zip(keys, before, (d, d_max, numerator, count + 1), strict=True):
            step.state[key] = select(size > 0, new, old)
