"""The float dtypes as buffers hold them.

A 16-bit float is handled as an *extended code*: an integer with the float's own bits on top and 16
more bits of fraction below. Adding to the code and dropping the low half rounds the float. For
bf16 the extended code is simply the fp32 value. Only integer operations round, so the result does
not depend on what conversions the hardware has.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from leanstep._ir.values import INT_MIN, Buffer, Storage, Type, Value, guard, minimum, select

MAGNITUDE = 0x7FFFFFFF
F32_INFINITY = 0x7F800000
OCTAVE = 1 << 23
"""Adding this to the bits of an fp32 number doubles the number."""

_FP16_INFINITY = 0x7C000000
_FP16_SMALLEST_NORMAL = 0x04000000
_REBIAS = (127 - 15) << 23


@dataclass(frozen=True)
class Half:
    """The conversions of one 16-bit float dtype."""

    to_code: Callable[[Value], Value]
    """Converts an F32 value to its extended code."""
    to_float: Callable[[Value], Value]
    """Converts the float's own 16 bits to an F32 value."""
    to_master: Callable[[Value, Value], Value]
    """Converts an extended code to an F32 value, given the float that the code should round to.

    That float itself is returned if it is an infinity, or a zero that the code falls short of. In
    those cases a stale residual could turn the code into a NaN.
    """


def _bf16_code(x: Value) -> Value:
    # Rounding could carry an arbitrary NaN into the sign and leave a zero.
    return guard(x == x, x.bits(), 0x7FC00000)


def _bf16_master(code: Value, visible: Value) -> Value:
    master = code.as_float()
    return guard(master == master, master, visible)


def _fp16_code(x: Value) -> Value:
    magnitude = minimum(x.bits() & MAGNITUDE, _REBIAS + (_FP16_INFINITY >> 3))
    subnormal = (magnitude.as_float() * 2.0**40).to(Type.I32)
    is_subnormal = magnitude < _REBIAS + (_FP16_SMALLEST_NORMAL >> 3)
    code = select(is_subnormal, subnormal, (magnitude - _REBIAS) << 3)
    return guard(x == x, code | (x.bits() & INT_MIN), 0x7E000000)


def _fp16_master(code: Value, visible: Value) -> Value:
    magnitude = code & MAGNITUDE
    subnormal = (magnitude.to(Type.F32) * 2.0**-40).bits()
    bits = select(magnitude < _FP16_SMALLEST_NORMAL, subnormal, (magnitude >> 3) + _REBIAS)
    master = (bits | (code & INT_MIN)).as_float()
    return guard(magnitude < _FP16_INFINITY - 0x8000, master, visible)


BF16 = Half(_bf16_code, lambda bits: (bits << 16).as_float(), _bf16_master)
FP16 = Half(_fp16_code, Value.from_fp16, _fp16_master)
HALVES = {torch.bfloat16: BF16, torch.float16: FP16}

FLOAT_STORAGE = {
    torch.float64: Storage.F64,
    torch.float32: Storage.F32,
    torch.bfloat16: Storage.I16,
    torch.float16: Storage.I16,
}


def load_float(name: str, dtype: torch.dtype) -> Value:
    """The elements of a float tensor, as F64 if that is what they are and otherwise as F32."""
    stored = Buffer(name, FLOAT_STORAGE[dtype]).load()
    return HALVES[dtype].to_float(stored) if dtype in HALVES else stored


def rounded_to_nearest(x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """Round `x` to `dtype`, with ties to even. Returns what a buffer stores, and its value.

    In fp16, `x` must be a multiple of 2^-40, as any sum of fp16 numbers is.
    """
    if dtype not in HALVES:
        return x, x
    code = HALVES[dtype].to_code(x)
    bits = (code + 0x7FFF + ((code >> 16) & 1)) >> 16
    return bits, HALVES[dtype].to_float(bits)


def fp16_by_integers(bits: Value) -> Value:
    """`Value.from_fp16` for a processor that has no instruction for it."""
    code = bits << 16
    return _fp16_master(code, (code.shift_signed(3) | F32_INFINITY).as_float())
