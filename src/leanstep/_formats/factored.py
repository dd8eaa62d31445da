"""A second moment as the product of a factor for each row and one for each column.

The columns' factors are the moment's means, and the rows' are its means over their own mean.
That is Adafactor's estimate (Shazeer and Stern, 2018). A step decodes it, applies the rule's
formula to each element, and takes the means again. For a moving average that is the same as
averaging the means.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from leanstep._formats.moments import MOMENT_FORMATS, Codec, Encoded
from leanstep._formats.noise import Noise
from leanstep._ir.rule import SHORTEST_SIDE
from leanstep._ir.state import FACTORED, State
from leanstep._ir.values import Storage, Value


class Estimate(Codec):
    """Keeps no codes, only `parts`: state of its own, from which it estimates each element.

    Its formulas take traced values in a step, and tensors when state is converted.
    """

    stochastic = False

    def decode(self, codes: Value, scale: Value) -> Value:
        """`codes` are the values of `expand`."""
        return codes

    def encode(self, x: Value, noise: Noise) -> Encoded:
        return Encoded(x)

    def parts(self, state: State) -> tuple[State, ...]:
        return State(f"{state.key}_row", per="row"), State(f"{state.key}_col", per="column")

    def suits(self, shape: Sequence[int], stack_dims: int) -> bool:
        sides = shape[stack_dims], math.prod(shape[stack_dims + 1 :])
        is_large = math.prod(shape) >= MOMENT_FORMATS["int8"].min_elements
        return is_large and min(sides) >= SHORTEST_SIDE

    def expand(self, rows: Any, columns: Any) -> Any:
        return rows * columns

    def reduce(self, x: Any, total: Callable[..., Any], where: Callable[..., Any]) -> list[Any]:
        """The parts for fp32 values. `total` sums in fp64, and takes what `Step.total` does."""
        x = where(abs(x) < math.inf, x, 0)  # one inf or NaN would cost a row and a column
        whole, height = total(x, "matrix"), total(1, "column")
        return [total(x, "row") / where(whole > 0, whole / height, 1), total(x, "column") / height]


FACTORS = Estimate(FACTORED, torch.float32, Storage.F32)
