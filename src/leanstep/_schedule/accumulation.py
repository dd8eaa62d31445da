"""The sweep that adds a micro-batch's gradient to an offloaded sum, and measures the result."""

from enum import Enum
from functools import cache

import torch

from leanstep._formats.floats import FLOAT_STORAGE, load_float, rounded_to_nearest
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Type, select
from leanstep._schedule.control import MEASURES, sums_of_squares

SUM = "gradient sum"
"""The name of the buffer that gets the result. The new gradient is in `GRAD`."""

LARGEST = "largest magnitude"
"""The name of the scalar that gets the largest magnitude among the elements that are not NaN."""
RESULTS = (*MEASURES, LARGEST)


class Onto(Enum):
    """What the new gradient is added to."""

    NOTHING = "it replaces the sum"
    ZERO = "the sum has been zeroed, so it need not be read"
    SUM = "the sum so far"


@cache
def trace_accumulation(dtype: torch.dtype, onto: Onto) -> Program:
    """Trace the sweep, which gives the same bits as torch's `add_`.

    Some of the `RESULTS` are written only for fp64.
    """
    total = load_float(GRAD, dtype)
    if onto is Onto.SUM:
        total = load_float(SUM, dtype) + total
    elif onto is Onto.ZERO:
        total = total + 0.0  # turns -0.0 into 0.0, as adding to a zeroed sum would
    stored, total = rounded_to_nearest(total, dtype)
    magnitude = select(total == total, abs(total), 0)
    sums = sums_of_squares(total, total) | {LARGEST: magnitude.to(Type.F64)}
    return Program({Buffer(SUM, FLOAT_STORAGE[dtype]): stored}, sums, maxima=[LARGEST])
