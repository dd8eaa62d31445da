"""Lion (Chen et al., 2023): step along the sign of a blend of momentum and gradient."""

from dataclasses import dataclass

from leanstep._rules.decay import Decaying
from leanstep.rules import Moment, Step, Value, select

EXP_AVG = Moment("exp_avg")


@dataclass(frozen=True)
class Lion(Decaying):
    moments = (EXP_AVG,)

    def update(self, step: Step) -> Value:
        beta1, beta2, m = step["beta1"], step["beta2"], step.moments[EXP_AVG]
        blend = beta1 * m + (1 - beta1) * step.grad
        step.moments[EXP_AVG] = beta2 * m + (1 - beta2) * step.grad
        sign = select(blend > 0, 1, select(blend < 0, -1, blend))
        return self.decayed(step, step.lr, sign) - step.lr * sign
