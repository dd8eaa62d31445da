"""Means along the sides of a batch of matrices, with the same bits from tensors and from kernels.

As in a tensor, dimension 0 counts the matrices, 1 their rows and 2 their columns.
"""

from collections.abc import Collection
from typing import Any

from leanstep._ir.values import Level, Value

DIMS = {Level.MATRIX: (), Level.ROW: (1,), Level.COLUMN: (2,), Level.ELEMENT: (1, 2)}
"""The dimensions of a matrix along which a value of each level varies."""


def level_along(dims: Collection[int]) -> Level:
    return next(level for level, its_dims in DIMS.items() if set(its_dims) == set(dims))


def mean_along(x: Any, dim: int) -> Any:
    """The mean along dimension 1 or 2 of a tensor, an array of traced values, or a traced value.

    The second half of the terms is added to the first, again and again. torch's own sums would not
    do, since their order depends on the processor.
    """
    if isinstance(x, Value):
        return Value("mean", x.type, (x,), dim, level_along(set(DIMS[x.level]) - {dim}))
    x = x.swapaxes(0, dim)
    count = len(x)
    while len(x) > 1:
        half = len(x) // 2
        sums = x[:half] + x[half : 2 * half]
        if len(x) % 2:
            sums[:1] += x[-1:]
        x = sums
    return (x * (1 / count)).swapaxes(0, dim)
