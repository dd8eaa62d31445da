"""A second moment as the product of a factor for each row and one for each column.

The columns' factors are the moment's means, and the rows' are its means over their own mean.
That is Adafactor's estimate (Shazeer and Stern, 2018). A step decodes it, applies the rule's
formula to each element, and takes the means again. For a moving average that is the same as
averaging the means.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from leanstep._formats.moments import MOMENT_FORMATS, Codec, Encoded
from leanstep._formats.noise import Noise
from leanstep._ir.values import Factors, Storage, Type, Value, is_finite, select

FACTORED = "factored"
OLD_FACTORS, NEW_FACTORS = Factors("old factors", Storage.F32), Factors("new factors", Storage.F32)

_SHORTEST_SIDE = 32  # along a shorter one, too few elements share a mean


def factor_keys(key: str) -> tuple[str, str]:
    return f"{key}_row", f"{key}_col"


@dataclass(frozen=True)
class Factored(Codec):
    """Its factors are made between two sweeps, so a program only reads them."""

    row_dims: tuple[int, ...] = ()
    """The dimensions that lie along a row."""
    column_dim: int = 0
    stochastic = False

    @classmethod
    def of(cls, shape: Sequence[int]) -> Factored:
        """Three dimensions are a stack of matrices, unless those would be narrow."""
        column_dim = int(len(shape) == 3 and min(shape[1:]) >= _SHORTEST_SIDE)
        return cls(
            FACTORED, torch.float32, Storage.F32, (*range(column_dim + 1, len(shape)),), column_dim
        )

    def suits(self, shape: Sequence[int]) -> bool:
        is_large = math.prod(shape) >= MOMENT_FORMATS["int8"].min_elements
        return is_large and len(shape) > 1 and min(self.matrices(shape)[1:]) >= _SHORTEST_SIDE

    def matrices(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Their number, height and width."""
        dim = self.column_dim
        return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])

    def decode(self, codes: Value, scale: Value) -> Value:
        return OLD_FACTORS.product()

    def encode(self, x: Value, noise: Noise) -> Encoded:
        return Encoded(x, raised=NEW_FACTORS.product())


def marginal_term(x: Value) -> Value:
    """What an element adds to its row and its column. An inf or NaN would cost them their state."""
    x = x.to(Type.F32)
    return select(is_finite(x), x, 0).to(Type.F64)
