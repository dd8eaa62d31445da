"""What rules add up."""

import math

from leanstep.rules import Value, select


def finite(x: Value) -> Value:
    """Zero for inf and NaN. In a sum, one of those would spoil every weight that reads it."""
    return select(abs(x) < math.inf, x, 0)
