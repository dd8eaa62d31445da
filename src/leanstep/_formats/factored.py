"""A second moment as the product of a factor for each row and one for each column.

A column's factor is the moment's mean over that column. A row's factor is the mean over that row,
divided by the mean over the whole matrix.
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
    """A codec that stores no codes. It estimates each element from smaller state, its `parts`.

    Its formulas take traced values in a step, and tensors when state is converted.
    """

    stochastic = False

    def decode(self, codes: Value, scale: Value) -> Value:
        """Return `codes`, which here are the values that `expand` has computed."""
        return codes

    def encode(self, x: Value, noise: Noise) -> Encoded:
        return Encoded(x)

    def parts(self, state: State) -> tuple[State, ...]:
        return State(f"{state.key}_row", per="row"), State(f"{state.key}_col", per="column")

    def suits(self, shape: Sequence[int], stack_dims: int) -> bool:
        """Whether a parameter of this shape is large enough, on both sides, to be factored."""
        height = shape[stack_dims]
        width = math.prod(shape[stack_dims + 1 :])
        is_large = math.prod(shape) >= MOMENT_FORMATS["int8"].min_elements
        return is_large and min(height, width) >= SHORTEST_SIDE

    def expand(self, rows: Any, columns: Any) -> Any:
        return rows * columns

    def reduce(self, x: Any, total: Callable[..., Any], where: Callable[..., Any]) -> list[Any]:
        """Compute the factors of the rows and of the columns from the fp32 values `x`.

        `total` sums in fp64 and takes the arguments of `Step.total`. `where` is `select` for traced
        values, and `torch.where` for tensors.
        """
        x = where(abs(x) < math.inf, x, 0)  # one inf or NaN would spoil a whole row and column
        matrix_total = total(x, "matrix")
        height = total(1, "column")
        rows = total(x, "row") / where(matrix_total > 0, matrix_total / height, 1)
        columns = total(x, "column") / height
        return [rows, columns]


FACTORS = Estimate(FACTORED, torch.float32, Storage.F32)
