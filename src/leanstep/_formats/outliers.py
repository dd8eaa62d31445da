"""int8 codes for a block in which a few values are far larger than the rest.

On one linear grid the rest would get only the smallest codes, or none. So such a block has two
grids. Codes up to `LAST_LINEAR` are linear, and span the ordinary values. The higher codes are
logarithmic, span only the outliers, and end at the largest of them.

A negative scale marks such a block. Its other bits hold, from the top:

- 22 bits of the largest magnitude, as a float's;
- 6 bits for the *depth*: by how many half octaves the end of the linear grid lies below that;
- 3 bits for the *spread*: the logarithmic codes are 2^(16 + spread) apart in a float's bits.
"""

from typing import NamedTuple

from leanstep._formats.floats import F32_INFINITY, MAGNITUDE, OCTAVE
from leanstep._formats.noise import Noise
from leanstep._ir.values import (
    INT_MIN,
    Type,
    Value,
    block_max,
    block_sum,
    clamp,
    maximum,
    minimum,
    select,
)

LAST_LINEAR = 95
_LAST_CODE = 127
_GAPS = _LAST_CODE - LAST_LINEAR - 1
_TOP_BITS = 0x7FFFFE00
_TOP_ROUNDING = 0x100
_FINEST_SHIFT = 16
_SMALLEST_EDGE = (127 - 90) * OCTAVE
_ORDINARY_OCTAVES = 3.75
"""How far above a block's mean exponent a value is still ordinary: five standard deviations."""


class TwoGrids(NamedTuple):
    """The grids of each block. Only where `is_used` holds do they mean anything."""

    is_used: Value
    bits: Value
    """Those of the block's scale."""

    @classmethod
    def stored_in(cls, scale: Value) -> "TwoGrids":
        return cls(scale.bits() < 0, scale.bits())

    @classmethod
    def choose(cls, magnitude: Value, top: Value) -> "TwoGrids":
        """The grids for finite values with the bits `magnitude`, of which `top` is the largest."""
        # One sum counts the values that are not zero, and adds up their exponents.
        packed = block_sum(select(magnitude > 0, (magnitude >> 23) + (1 << 16), 0))
        count = packed >> 16
        exponents = packed & 0xFFFF
        # This compares without dividing, since every block has to wait for it.
        lowest_mean = (top >> 21) - int(4 * (_ORDINARY_OCTAVES + 1))
        stands_out = (lowest_mean * count > exponents * 4) & (top > _SMALLEST_EDGE + OCTAVE)
        mean_exponent = exponents.to(Type.F32) / maximum(count, 1).to(Type.F32)
        limit = (minimum(mean_exponent + _ORDINARY_OCTAVES, 254) * OCTAVE).to(Type.I32)
        limit = maximum(limit, _SMALLEST_EDGE)

        is_outlier = magnitude > limit
        outliers = block_sum(is_outlier.to(Type.I32), only_if=stands_out)
        edge = block_max(select(is_outlier, _SMALLEST_EDGE, magnitude), only_if=stands_out)
        span = block_max(select(is_outlier, top - magnitude, 0), only_if=stands_out)

        top = minimum(top + _TOP_ROUNDING, F32_INFINITY - 1) & _TOP_BITS
        depth = minimum((top - edge) >> 22, 2 * _GAPS)
        # The exponent of a float is its logarithm, here rounded up.
        gap = span.to(Type.F32) * (1 / _GAPS)
        spread = clamp(((gap.bits() + (OCTAVE - 1)) >> 23) - (127 + _FINEST_SHIFT), 0, 7)
        # A block with many large values is served better by one grid.
        is_used = stands_out & (outliers * 4 < count + 1)
        return cls(is_used, top | (depth << 3) | spread | INT_MIN)

    @property
    def edge(self) -> Value:
        """The value of the code `LAST_LINEAR`."""
        return (self._top - (((self.bits >> 3) & 63) << 22)).as_float()

    @property
    def _top(self) -> Value:
        return self.bits & _TOP_BITS

    @property
    def _shift(self) -> Value:
        return (self.bits & 7) + _FINEST_SHIFT

    def decode(self, codes: Value, linear: Value) -> Value:
        """The values of `codes`, which are floats. `linear` has them as the linear grid would."""
        size = abs(codes).to(Type.I32)
        magnitude = self._top - ((_LAST_CODE - size) << self._shift)
        outlier = (magnitude | (codes.bits() & INT_MIN)).as_float()
        return select(self.is_used, select(size > LAST_LINEAR, outlier, linear), linear)

    def encode(self, x: Value, linear: Value, noise: Noise) -> Value:
        """The codes of `x`, in the top byte. `linear` has them as the linear grid would."""
        below_top = self._top - (x.bits() & MAGNITUDE)
        size = _LAST_CODE + (noise(self._shift) - below_top).shift_signed(self._shift)
        # The largest value is rounded with the scale, which is far finer than a code.
        size = select(below_top > _TOP_ROUNDING, maximum(size, LAST_LINEAR + 1), _LAST_CODE)
        outlier = select(x < 0, 0 - size, size) << 24
        return select(self.is_used, select(abs(x) > self.edge, outlier, linear), linear)
