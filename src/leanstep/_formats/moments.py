"""The codecs of state that has a value for each element.

All lossy ones round stochastically: a second moment changes by less than half a code in a step, so
nearest rounding would freeze it. In each of them zeroed buffers decode to zero, and a non-finite
value has no say in its block's scale.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from leanstep._formats.floats import F32_INFINITY, FP16, HALVES, MAGNITUDE, OCTAVE
from leanstep._formats.noise import Noise
from leanstep._formats.outliers import LAST_LINEAR, TwoGrids
from leanstep._ir.values import (
    INT_MIN,
    Storage,
    Type,
    Value,
    block_max,
    block_sum,
    clamp,
    constant,
    guard,
    maximum,
    minimum,
    select,
    sqrt,
)

_ONE = 127 * OCTAVE  # the bits of 1.0

ROOT_UNIT = 2.0**63 * 4 / 3
"""The unit of `rough_root`'s result, chosen so that the root of 1 comes out as 1."""


class Encoded(NamedTuple):
    codes: Value
    scale: Value | None = None
    raised: Value | None = None
    """If the codec lifts small values into its range, the lifted value before it is rounded."""


@dataclass(frozen=True)
class Codec(ABC):
    name: str
    dtype: torch.dtype
    storage: Storage

    scaled = False
    stochastic = True

    @abstractmethod
    def decode(self, codes: Value, scale: Value) -> Value:
        """Return the value that `codes` stand for. A codec that is not `scaled` ignores `scale`."""

    @abstractmethod
    def encode(self, x: Value, noise: Noise) -> Encoded: ...


class Plain(Codec):
    stochastic = False

    def decode(self, codes: Value, scale: Value) -> Value:
        return codes

    def encode(self, x: Value, noise: Noise) -> Encoded:
        return Encoded(x)


class UnscaledHalf(Codec):
    def decode(self, codes: Value, scale: Value) -> Value:
        return HALVES[self.dtype].to_float(codes)

    def encode(self, x: Value, noise: Noise) -> Encoded:
        return Encoded((HALVES[self.dtype].to_code(x) + noise(16)) >> 16)


@dataclass(frozen=True)
class ScaledHalf(Codec):
    """fp16 times a power of two. A second moment is kept as its root, which doubles its range."""

    root: bool
    scaled = True

    def decode(self, codes: Value, scale: Value) -> Value:
        x = FP16.to_float(codes) * scale
        return x * x if self.root else x

    def encode(self, x: Value, noise: Noise) -> Encoded:
        if self.root:
            x = sqrt(x)
        magnitude = x.bits() & MAGNITUDE
        is_finite = magnitude < F32_INFINITY
        top = _top_without_spike(guard(is_finite, magnitude, 0), reach=20 * OCTAVE)
        # The top lands in [2^14, 2^15), so rounding up cannot overflow.
        scale = maximum((top & F32_INFINITY) - 14 * OCTAVE, OCTAVE)
        scaled = x * (2 * _ONE - scale).as_float()
        scaled = guard(is_finite, clamp(scaled, -(2.0**15), 2.0**15), x)
        if self.root:
            # If the root became zero and the first moment did not, the step would be m / eps.
            scaled = select(x > 0, maximum(scaled, 2.0**-24), scaled)
        return Encoded((FP16.to_code(scaled) + noise(16)) >> 16, scale.as_float())


class FixedPoint(Codec):
    """A sign and 15 bits, times a power of two: for state that is the size of a weight.

    gloo cannot send int16, so the codes lie in a bf16 tensor. They stop short of the bits that
    spell inf and NaN there, so that tools can still compare and check such a tensor.
    """

    scaled = True

    def decode(self, codes: Value, scale: Value) -> Value:
        size = (codes & 0x7FFF).to(Type.F32) * scale
        return (size.bits() | (codes & INT_MIN)).as_float()

    def encode(self, x: Value, noise: Noise) -> Encoded:
        # A value that is out of range loses its sign too, since a NaN's sign differs by device.
        bits = guard((x.bits() & MAGNITUDE) < F32_INFINITY - OCTAVE, x.bits(), 0)
        magnitude = bits & MAGNITUDE
        # The top lands below 2^15 less 1%, so rounding up stays below 0x7F80.
        top = (block_max(magnitude) + OCTAVE // 50) & F32_INFINITY
        scale = maximum(top - 14 * OCTAVE, 20 * OCTAVE)
        fine = magnitude.as_float() * (2 * _ONE + 16 * OCTAVE - scale).as_float()
        codes = (fine.to(Type.I32) + noise(16)) | (bits & INT_MIN)
        return Encoded(codes >> 16, scale.as_float())


@dataclass(frozen=True)
class Linear(Codec):
    """Signed integers times the block's scale, for first moments."""

    relative: bool = False
    """Whether the stored value is the moment divided by the `rough_root` of the second moment."""
    scaled = True

    @property
    def _has_two_grids(self) -> bool:
        """Whether a block with outliers gets `TwoGrids`. A ratio is bounded, and needs none."""
        return self.storage.bits == 8 and not self.relative

    def decode(self, codes: Value, scale: Value) -> Value:
        # Shifting a code to the top of the word gives it its sign. The scale undoes the shift.
        spare = 32 - self.storage.bits
        unit = ROOT_UNIT if self.relative else 1.0
        signed = (codes << spare).to(Type.F32)
        if not self._has_two_grids:
            return signed * (scale * unit * 2.0**-spare)
        grids = TwoGrids.stored_in(scale)
        spacing = select(grids.is_used, grids.edge * (1 / LAST_LINEAR), scale)
        return grids.decode(signed * 2.0**-spare, signed * (spacing * 2.0**-spare))

    def encode(self, x: Value, noise: Noise) -> Encoded:
        unit = ROOT_UNIT if self.relative else 1.0
        largest_code = 2 ** (self.storage.bits - 1) - 1
        # A ratio near 2^12 means that its second moment was lost, so such a ratio is dropped.
        limit = constant(2.0**12 * unit if self.relative else math.inf, Type.F32)
        x = guard(abs(x) < limit, x, 0)
        jitter = noise(24)
        if self.storage.bits > 4:
            top = maximum(block_max(x.bits() & MAGNITUDE).as_float(), 2.0**-90 * unit)
        else:
            # There is one more negative code than positive ones, which matters among so few. The
            # sign of the scale gives it to the side on which the block's values reach further.
            above = maximum(block_max(x.bits()), 0).as_float()
            below = maximum(block_max(x.bits() ^ INT_MIN), 0).as_float()
            longer = maximum(above, below) * (largest_code / (largest_code + 1))
            top = maximum(maximum(longer, minimum(above, below)), 2.0**-90 * unit)
            top = select(above > below, 0 - top, top)
            # The noise is mirrored along with the codes, so that successive errors still cancel.
            jitter = jitter ^ ((above > below).to(Type.I32) * 0xFFFFFF)
        # This is the code with 24 bits of fraction. The factor is slightly too small, so that
        # rounding cannot pass the last code.
        factor = largest_code * (2**24 - 8) / top
        scale = top * (1 / (largest_code * unit))
        grids = None
        if self._has_two_grids:
            grids = TwoGrids.choose(x.bits() & MAGNITUDE, top.bits())
            factor = select(grids.is_used, LAST_LINEAR * (2**24 - 8) / grids.edge, factor)
            scale = select(grids.is_used, grids.bits.as_float(), scale)
        fine = (x * factor).to(Type.I32)
        if not self.relative:
            # Beside a spike, a small value must not now and then be rounded up to the spike's size.
            fine = select((fine > 2**18) | (fine < -(2**18)), fine, 0)
        rounded = fine + jitter
        if grids is not None:
            rounded = grids.encode(x, rounded, noise)
        return Encoded(rounded.shift_signed(24), scale)


class Logarithmic(Codec):
    """The float's own bits, shifted: a log grid for second moments.

    Each block takes the finest spacing, 2^shift, that spans its non-zero values. Grid points are
    whole spacings from a fixed anchor, so they stay put from step to step and an unchanged value
    gains no noise. The scale is the largest code's value, with the shift in its five lowest bits.
    Code 0 is zero, and nothing else rounds to it.
    """

    scaled = True

    _FINEST_SHIFT = 8
    _COARSEST_SHIFT = 24
    _LIMIT = 252 * OCTAVE  # leaves room to round up
    # The anchor is a third of an octave, so that no grid has a point near a power of two. There
    # the spacing halves, and values would decay past such a point too quickly.
    _ANCHOR = 0x2AAA00

    @property
    def _largest_code(self) -> int:
        return (1 << self.storage.bits) - 1

    def decode(self, codes: Value, scale: Value) -> Value:
        shift = scale.bits() & 31
        base = (scale.bits() & ~31) - (self._largest_code << shift)
        last_zero = maximum((0 - base).shift_signed(shift), 0)  # a grid can reach below zero
        return select(codes > last_zero, base + (codes << shift), 0).as_float()

    def encode(self, x: Value, noise: Noise) -> Encoded:
        bits = guard(x < 2.0 ** (self._LIMIT // OCTAVE - 127), x.bits(), 0)
        gaps = self._largest_code - 1
        reach = gaps << self._COARSEST_SHIFT
        spans_all_floats = reach > self._LIMIT
        top = block_max(bits) if spans_all_floats else _top_without_spike(bits, reach * 3 // 4)
        # Subtracting from INT_MIN reverses the order and sends zeros to the bottom.
        bottom = INT_MIN - block_max(INT_MIN - bits)

        # The spacing errs low, since values that are already on a grid must get that grid again.
        spacing = maximum((top - bottom).to(Type.F32) * (0.999 / gaps), 2.0**self._FINEST_SHIFT)
        shift = ((spacing.bits() + (OCTAVE - 1)) >> 23) - 127
        fits = self._grid_above(top, shift) - (gaps << shift) < bottom + 1
        shift = minimum(select(fits, shift, shift + 1), self._COARSEST_SHIFT)
        highest = self._grid_above(top, shift)
        base = highest - (self._largest_code << shift)

        kept = bits
        if not spans_all_floats:
            kept = select(bits > 0, clamp(bits, base + (1 << shift), top), 0)
        codes = (kept + noise(shift) + (0 - base)).shift_signed(shift)
        scale = (highest | shift).as_float()
        if spans_all_floats:
            # No code is too large. But a clamp to a byte's range is free when bytes are packed.
            return Encoded(clamp(codes, 0, self._largest_code), scale)
        return Encoded(maximum(codes, 0), scale, raised=maximum(kept, bits).as_float())

    def _grid_above(self, bits: Value, shift: Value) -> Value:
        """The lowest point at or above `bits` of the grid with the spacing 2^shift."""
        below_spacing = (1 << shift) - 1
        return ((bits - self._ANCHOR + below_spacing) & (below_spacing ^ -1)) + self._ANCHOR


def _top_without_spike(magnitude: Value, reach: int) -> Value:
    """The bits of a block's largest magnitude, unless that is a spike.

    A spike is one element above 1 and further than `reach` from all the others. Letting it set the
    scale would cost the whole block its state, so the scale stops short and the spike saturates.
    """
    top = block_max(magnitude)
    is_large = top > _ONE
    is_near = magnitude > top - reach
    alone = block_sum(is_near.to(Type.I32), only_if=is_large) == 1
    runner_up = block_max(select(is_near, 0, magnitude), only_if=is_large)
    return select(is_large & alone & (runner_up > 0), runner_up + reach // 2, top)


def rough_root(x: Value) -> Value:
    """sqrt(x) / ROOT_UNIT within 9%, in one integer operation."""
    return (x.bits() >> 1).as_float()


FP64 = Plain("fp64", torch.float64, Storage.F64)
FP32 = Plain("fp32", torch.float32, Storage.F32)
_BF16 = UnscaledHalf("bf16", torch.bfloat16, Storage.I16)
TORCH_FP16 = UnscaledHalf("unscaled fp16", torch.float16, Storage.I16)
"""The format of torch's own state for fp16 weights. It has too little range for a moment."""
_INT16 = FixedPoint("int16", torch.bfloat16, Storage.I16)
WEIGHT_CODECS = {codec.dtype: codec for codec in (FP64, FP32, _BF16, TORCH_FP16)}
"""For each dtype of weights, the codec that holds its values exactly."""


class MomentFormat(NamedTuple):
    """A format's codecs for first and second moments, and the smallest tensors that get them."""

    first: Codec
    second: Codec
    min_elements: int = 0
    """Smaller tensors stay fp32: they cost little, and are the sensitive ones."""
    min_row: int = 0
    """Tensors with shorter rows get an unscaled format, since a scale would cost too much."""
    min_vector: int = 0
    """Shorter 1-D tensors get an unscaled format too, which stays exact under any sharding."""


MOMENT_FORMATS = {
    "fp32": MomentFormat(FP32, FP32),
    "bf16": MomentFormat(_BF16, _BF16),
    "fp16": MomentFormat(
        ScaledHalf("fp16", torch.float16, Storage.I16, root=False),
        ScaledHalf("fp16", torch.float16, Storage.I16, root=True),
        min_row=4,
    ),
    "int8": MomentFormat(
        Linear("int8", torch.int8, Storage.I8),
        Logarithmic("int8", torch.uint8, Storage.U8),
        min_elements=4096,
        min_row=16,
        min_vector=32768,
    ),
    "int4": MomentFormat(
        Linear("int4", torch.uint8, Storage.U4),
        Logarithmic("int4", torch.uint8, Storage.U4),
        min_elements=4096,
        min_row=16,
        min_vector=32768,
    ),
}
"""The formats that the option `moments` may name."""

FORMATS = MOMENT_FORMATS | {"int16": MomentFormat(_INT16, _INT16, min_row=4, min_vector=32768)}
