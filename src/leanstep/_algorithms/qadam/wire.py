"""Gradients as they travel between ranks: codes of 8 bits or 1, and a bf16 scale for each block.

Elements are coded in *units* of the root of their second moment. All ranks hold the same second
moment, so units cost no traffic, and a rounding error moves every weight about equally far.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from leanstep._formats.floats import BF16, F32_INFINITY, MAGNITUDE
from leanstep._ir.values import (
    Storage,
    Type,
    Value,
    block_max,
    block_sum,
    constant,
    maximum,
    minimum,
    select,
)

_SMALLEST = 2.0**-100  # a block below this is sent as zeros, which keeps subnormals out
_BF16_NAN = 0x7FC0


def octave_of(second_moment: Value) -> Value:
    """The exponent of a second moment as a byte, which is all that the wire needs of it.

    Only a second moment of zero gives 0.
    """
    exponent = (second_moment.to(Type.F32).bits() & MAGNITUDE) >> 23
    return select(second_moment > 0, maximum(exponent, 1), 0)


class Context(NamedTuple):
    """What sender and receiver both know."""

    octave: Value
    turn: Value
    """1.0 and -1.0 in alternate steps."""

    @property
    def dormant(self) -> Value:
        """Whether an element has never had a gradient."""
        return self.octave == 0


class Packet(NamedTuple):
    codes: Value
    scale: Value


@dataclass(frozen=True)
class WireFormat(ABC):
    """How a block of gradients is coded.

    A block with an inf or NaN arrives as NaN, which is how other ranks learn to skip the step.
    """

    storage: Storage
    lag: float
    """By how many steps, roughly, two legs of error feedback delay a gradient."""
    unit_octaves: int
    """How many octaves a unit can lie below the largest in its block.

    Without a limit, an element with a tiny unit that got an ordinary gradient would raise the
    block's scale, and with it the noise of all the other elements.
    """

    @abstractmethod
    def _quantize(self, x: Value, top: Value, context: Context) -> Packet: ...

    @abstractmethod
    def _level(self, codes: Value, context: Context) -> Value:
        """What a code stands for, in multiples of the scale."""

    def unit(self, context: Context) -> Value:
        """Each element's unit, which is 1 for a dormant element.

        It is roughly the root of the element's second moment over that of the block's largest.
        """
        below = minimum(block_max(context.octave) - context.octave, 2 * self.unit_octaves)
        return ((2 * 127 - select(context.dormant, 0, below)) << 22).as_float()

    def encode(self, x: Value, context: Context) -> Packet:
        magnitude = x.bits() & MAGNITUDE
        top = block_max(magnitude)
        is_finite = top < F32_INFINITY
        bound = maximum(select(is_finite, top, 0).as_float(), _SMALLEST)
        codes, scale = self._quantize(select(is_finite, x, 0), bound, context)
        finite_scale = select(bound > _SMALLEST, scale, 0)
        return Packet(codes, select(is_finite, finite_scale, _BF16_NAN))

    def decode(self, packet: Packet, context: Context) -> Value:
        return self._level(packet.codes, context) * BF16.to_float(packet.scale)


class Bytes(WireFormat):
    """The nearest of 255 even levels, of which one is zero."""

    def _quantize(self, x: Value, top: Value, context: Context) -> Packet:
        # The scale is rounded up to bf16, so that the largest element stays in range.
        scale = ((top * (1 / 127)).bits() + 0xFFFF) >> 16
        levels = x * (1 / BF16.to_float(scale))
        return Packet((levels + 128.5).to(Type.I32) - 128, scale)

    def _level(self, codes: Value, context: Context) -> Value:
        return codes.to(Type.F32)


class Signs(WireFormat):
    """Signs times the block's mean magnitude, which leaves the smallest squared error.

    A sign cannot say zero, so it would shake weights that are never used. A dormant element's bit
    therefore chooses between zero and this step's `turn`: a first gradient waits one step at most.
    """

    def _quantize(self, x: Value, top: Value, context: Context) -> Packet:
        codes = (select(context.dormant, x * context.turn, x) > 0).to(Type.I32)
        sent = select(context.dormant, codes, 1)
        # In fixed point, so that the sum does not depend on its order.
        total = block_sum((abs(x) * (2.0**23 / top)).to(Type.I32) * sent).to(Type.F32)
        mean = top * (total * 2.0**-23 / maximum(block_sum(sent), 1).to(Type.F32))
        return Packet(codes, minimum((mean.bits() + 0x8000) >> 16, (F32_INFINITY >> 16) - 1))

    def _level(self, codes: Value, context: Context) -> Value:
        is_set = codes > 0
        sign = select(is_set, constant(1, Type.F32), -1)
        return select(context.dormant, select(is_set, context.turn, 0), sign)


WIRE_FORMATS: dict[int, WireFormat] = {
    8: Bytes(Storage.I8, lag=0, unit_octaves=6),
    # A leg passes 2 / pi of a Gaussian at once and keeps the rest: 0.57 steps, more with tails.
    1: Signs(Storage.U1, lag=1.5, unit_octaves=2),
}
