"""The building blocks of an update rule, which `leanstep.Optimizer.read_rule` returns.

A rule is traced once, and then compiled for every format and back end. It computes on `Value`
objects with ``+ - * /``, ``** 2``, ``abs``, comparisons, ``& | ~`` on conditions, and the functions
here. Values that are the same for a whole tensor also take any ``**``. Other methods of `Value` are
not public.
"""

from leanstep._ir.decay import Decaying
from leanstep._ir.rule import Rule, Step
from leanstep._ir.state import Moment, State
from leanstep._ir.values import Value, clamp, finite, maximum, minimum, select, sqrt

__all__ = [
    "Decaying",
    "Moment",
    "Rule",
    "State",
    "Step",
    "Value",
    "clamp",
    "finite",
    "maximum",
    "minimum",
    "select",
    "sqrt",
]
