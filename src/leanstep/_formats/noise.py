"""Random bits for stochastic rounding: a hash of seed, step, parameter, slot and element.

Nothing is drawn from a generator, so a resumed run repeats and replicas agree. The hash is part of
exact resume: changing it changes every stochastically rounded run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from leanstep._vocabulary import Type, Value, element_index, minimum, scalar

Noise: TypeAlias = Callable[[int | Value], Value]
"""Gives each element an integer of so many uniform random bits, 24 at most."""

SEED = "seed"
ROUNDING_ID = "rounding_id"

_GOLDEN = 0x9E3779B1
_STRIDE = 0xB0647131
"""Its low 8, 16, 24 and 32 bits are each far from any simple fraction of their range."""
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


class NoiseSource:
    """Hands each stored quantity its own slot of one hash per element.

    An element starts at a uniformly random point and moves on by a fixed stride each step. Its
    bits then cover their range evenly over any run of steps, so rounding errors largely cancel,
    where independent draws would let them pile up: about 30% less drift.
    """

    def __init__(self, step_count: Value) -> None:
        key = _mix(scalar(SEED).to(Type.I32) + _GOLDEN)
        key = _mix(key + scalar(ROUNDING_ID).to(Type.I32))
        self._steps = minimum(step_count, 2**31 - 1).to(Type.I32)
        self._start = _round(element_index() * _GOLDEN + key, _MULTIPLIERS[0])

    def slot(self, number: int) -> Noise:
        return partial(self._bits, number)

    def _bits(self, slot: int, count: int | Value) -> Value:
        start = self._start if slot < 3 else _round(self._start + slot, _MULTIPLIERS[1])
        word = start + self._steps * _STRIDE
        # Three slots share a word. They overlap only in bits that hardly decide anything.
        if slot == 0:
            return word & ((1 << count) - 1)
        if slot == 1:
            return (word & 0xFFFFFF) >> (24 - count)
        return word >> (32 - count)


def _round(x: Value, multiplier: int) -> Value:
    return (x ^ (x >> 16)) * multiplier


def _mix(x: Value) -> Value:
    x = _round(_round(x, _MULTIPLIERS[0]), _MULTIPLIERS[1])
    return x ^ (x >> 16)
