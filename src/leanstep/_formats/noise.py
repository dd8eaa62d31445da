"""Random bits for stochastic rounding: a hash of seed, step, parameter, slot and element.

Nothing is drawn from a generator, so a resumed run repeats and replicas agree. The hash is part of
exact resume: changing it changes every stochastically rounded run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from leanstep._vocabulary import Type, Value, element_index, minimum, scalar

Noise: TypeAlias = Callable[[int], Value]
"""Gives each element an integer of so many uniform random bits."""

SEED = "seed"
ROUNDING_ID = "rounding_id"

_GOLDEN = 0x9E3779B1
_SLOT_MULTIPLIERS = (0x846CA68B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 0xD3A2646D, 0xB55A4F09)


class NoiseSource:
    """Hands each stored quantity its own slot of one hash per element."""

    def __init__(self, step_count: Value) -> None:
        key = _mix(scalar(SEED).to(Type.I32) + _GOLDEN)
        key = _mix(key + scalar(ROUNDING_ID).to(Type.I32))
        key = _mix(key + minimum(step_count, 2**31 - 1).to(Type.I32))
        self._hash = _half_mix(element_index() * _GOLDEN + key)

    def slot(self, number: int) -> Noise:
        return partial(self._top_bits, _SLOT_MULTIPLIERS[number])

    def _top_bits(self, multiplier: int, count: int) -> Value:
        return (self._hash * multiplier) >> (32 - count)


def _half_mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return x ^ (x >> 15)


def _mix(x: Value) -> Value:
    x = _half_mix(x) * _SLOT_MULTIPLIERS[0]
    return x ^ (x >> 16)
