"""Lion (Chen et al., 2023): step along the sign of a blend of momentum and gradient."""

from dataclasses import dataclass

from leanstep.rules import Moment, Rule, Step, Value, select

EXP_AVG = Moment("exp_avg")


@dataclass(frozen=True)
class Lion(Rule):
    decays: bool
    moments = (EXP_AVG,)

    def update(self, step: Step) -> Value:
        beta1, beta2, m = step["beta1"], step["beta2"], step.moments[EXP_AVG]
        blend = beta1 * m + (1 - beta1) * step.grad
        step.moments[EXP_AVG] = beta2 * m + (1 - beta2) * step.grad
        sign = select(blend > 0, 1, select(blend < 0, -1, blend))
        weight = step.weight * (1 - step.lr * step["weight_decay"]) if self.decays else step.weight
        return weight - step.lr * sign
