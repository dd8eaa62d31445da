"""Weights, and the residual bits that make a 16-bit weight a master weight.

The residual is a signed offset to the weight's extended code (see `floats`). Each of its bytes is
kept in a separate tensor, since not every collective carries int16. It never exceeds half the
spacing of the weight's dtype, so a weight that is overwritten from outside still rounds to what was
written.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from leanstep._formats.floats import FLOAT_STORAGE, HALVES, load_float
from leanstep._formats.noise import Noise
from leanstep._ir.values import Buffer, Storage, Value

WEIGHT = "weight"
GRAD = "grad"
RESIDUAL_HIGH = Buffer("master_residual", Storage.I8)
RESIDUAL_LOW = Buffer("master_residual_low", Storage.U8)
RESIDUAL_DTYPES = {RESIDUAL_HIGH: torch.int8, RESIDUAL_LOW: torch.uint8}
RESIDUAL_KEYS = (RESIDUAL_HIGH.name, RESIDUAL_LOW.name)
MASTER_DTYPE = "master_dtype"
"""If a weight with a residual has been widened, this key holds a tensor of its former dtype."""

MASTER_BITS = (32, 24, 16)


@dataclass(frozen=True)
class WeightFormat:
    dtype: torch.dtype
    residuals: tuple[Buffer, ...]

    @classmethod
    def choose(cls, dtype: torch.dtype, master_bits: int) -> WeightFormat:
        extra_bytes = (master_bits - 16) // 8 if dtype in HALVES else 0
        return cls(dtype, tuple(RESIDUAL_DTYPES)[:extra_bytes])

    @property
    def bits(self) -> int:
        return 8 * (self.dtype.itemsize + len(self.residuals))

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype in which rules compute."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def stochastic(self) -> bool:
        return self.bits < 32

    @property
    def _buffer(self) -> Buffer:
        return Buffer(WEIGHT, FLOAT_STORAGE[self.dtype])

    def decode(self) -> Value:
        """Load the master weight: the weight that the model sees, plus its residual."""
        visible = load_float(WEIGHT, self.dtype)
        if not self.residuals:
            return visible
        code = (self._buffer.load() << 16) + (RESIDUAL_HIGH.load() << 8)
        if RESIDUAL_LOW in self.residuals:
            code = code + RESIDUAL_LOW.load()
        return HALVES[self.dtype].to_master(code, visible)

    def is_visible(self) -> Value | None:
        """Whether the weight that the model sees is not zero. None if there is no residual."""
        if not self.residuals:
            return None
        return (self._buffer.load() & 0x7FFF) > 0

    def encode(self, weight: Value, noise: Noise) -> dict[Buffer, Value]:
        if self.dtype not in HALVES:
            return {self._buffer: weight}
        code = HALVES[self.dtype].to_code(weight)
        if not self.residuals:
            return {self._buffer: (code + noise(16)) >> 16}
        # Half a spacing is added so that the weight is the nearest one, which leaves the residual
        # with its top bit inverted.
        code = code + (noise(8) | 0x8000 if self.stochastic else 0x8000)
        residuals = dict(zip(self.residuals, ((code >> 8) ^ 0x80, code), strict=False))
        return {self._buffer: code >> 16, **residuals}

    def rounded(self, weight: Value, noise: Noise) -> Value:
        """The value that `decode` will return once `weight` has been encoded with this noise."""
        if not self.stochastic:
            return weight
        half = HALVES[self.dtype]
        dropped_bits = 32 - self.bits
        code = (half.to_code(weight) + noise(dropped_bits)) & -(1 << dropped_bits)
        return half.to_master(code, weight)
