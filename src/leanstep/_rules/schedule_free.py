"""Schedule-free AdamW (Defazio et al., 2024). The weight is y, between z and z's average x."""

from dataclasses import dataclass

from leanstep._rules.decay import Decaying
from leanstep.rules import Moment, State, Step, Value, maximum, minimum, select, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
Z = State("z", first="weight", formats=("int16", "fp32"))
LARGEST_RATE, WEIGHT_SUM = State("lr_max", per="tensor"), State("weight_sum", per="tensor")
Y = State("y")
"""The master weight of training, while the model holds x. Computing it back would round."""


@dataclass(frozen=True)
class ScheduleFree(Decaying):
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
