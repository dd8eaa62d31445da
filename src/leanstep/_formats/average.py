"""The formats of the weight average's lag."""

from dataclasses import astuple

from leanstep._formats.floats import F32_INFINITY, MAGNITUDE
from leanstep._formats.moments import MOMENT_FORMATS, OCTAVE, Encoded, ScaledHalf
from leanstep._formats.noise import Noise
from leanstep._ir.values import Value, block_max, maximum, select

_DROPPED_BITS = 13


class HalfLag(ScaledHalf):
    """The same codes from a third of the work, since a lag has no spikes to guard against.

    What is 2^28 times smaller than its block's largest is only roughly kept.
    """

    def encode(self, x: Value, noise: Noise) -> Encoded:
        magnitude = x.bits() & MAGNITUDE
        magnitude = select(magnitude < F32_INFINITY, magnitude, 0)
        # The top lands in [2^14, 2^15), so rounding up cannot overflow.
        scale = maximum((block_max(magnitude) & F32_INFINITY) - 14 * OCTAVE, 16 * OCTAVE)
        rebiased = maximum(magnitude - (scale - 15 * OCTAVE), 0)
        sign = (x.bits() >> 16) & 0x8000
        return Encoded(
            ((rebiased + noise(_DROPPED_BITS)) >> _DROPPED_BITS) | sign, scale.as_float()
        )


_HALF = MOMENT_FORMATS["fp16"]
AVERAGE_FORMATS = {
    "fp32": MOMENT_FORMATS["fp32"],
    # Short vectors stay fp32, so that the average can be switched on however they are sharded.
    "fp16": _HALF._replace(
        first=HalfLag(*astuple(_HALF.first)), min_vector=MOMENT_FORMATS["int8"].min_vector
    ),
}
