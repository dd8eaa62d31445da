"""A moving average of the weights, for every rule.

What is kept is its lag behind the weight. That is small, so 16 bits hold it well, and at the start
it is zero like any other state.
"""

from leanstep._ir.values import scalar
from leanstep.rules import Moment, Value

EMA_LAG = Moment("ema_lag")
EMA_DECAY = "ema_decay"


def next_lag(lag: Value, old_weight: Value, new_weight: Value) -> Value:
    behind = lag + (old_weight - new_weight)
    return behind - (1 - scalar(EMA_DECAY)) * behind  # in fp32 the decay itself is too coarse
