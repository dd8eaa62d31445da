"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): Adam, with a second, much slower momentum."""

import math
from dataclasses import dataclass, replace

from leanstep._rules import adam
from leanstep._rules.decay import Decaying
from leanstep.rules import Moment, Step, Value, minimum, sqrt

EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
EXP_AVG = replace(adam.EXP_AVG, scaled_by=EXP_AVG_SQ)
# A step moves it far less than a code of int8, and the noise of 10,000 roundings adds up.
SLOW = Moment("exp_avg_slow", formats=("fp16", "fp32"))


@dataclass(frozen=True)
class AdEMAMix(Decaying):
    warms_beta3: bool
    moments = (EXP_AVG, EXP_AVG_SQ, SLOW)

    def update(self, step: Step) -> Value:
        beta1, beta2, beta3, grad = step["beta1"], step["beta2"], step["beta3"], step.grad
        alpha = step["alpha"] * minimum(step.count / step["t_alpha"], 1)
        if self.warms_beta3:  # its half-life grows linearly from that of beta1
            done, first, last = step.count / step["t_beta3"], step["log_beta1"], step["log_beta3"]
            beta3 = minimum(math.e ** (first * last / ((1 - done) * last + done * first)), beta3)
        m = step.moments[EXP_AVG] = beta1 * step.moments[EXP_AVG] + (1 - beta1) * grad
        v = step.moments[EXP_AVG_SQ] = beta2 * step.moments[EXP_AVG_SQ] + (1 - beta2) * grad * grad
        slow = step.moments[SLOW] = beta3 * step.moments[SLOW] + (1 - beta3) * grad
        root_correction = sqrt(1 - beta2**step.count)
        gain = step.lr * root_correction
        mixed = gain / (1 - beta1**step.count) * m + gain * alpha * slow
        update = mixed / (sqrt(v) + step["eps"] * root_correction)
        return self.decayed(step, step.lr, update) - update
