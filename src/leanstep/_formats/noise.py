"""Random bits for stochastic rounding: a function of seed, step, parameter, slot and element.

Nothing is drawn from a generator, so a resumed run repeats and replicas agree. The function is
part of exact resume: changing it changes every stochastically rounded run.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias, TypeVar

from leanstep._ir.values import Type, Value, element_index, minimum, scalar

Noise: TypeAlias = Callable[[int | Value], Value]
"""Takes a number of bits, at most 24, and gives each element that many uniform random bits."""

_Key = TypeVar("_Key")

SEED = "seed"
ROUNDING_ID = "rounding_id"

_GOLDEN = 0x9E3779B1
_STRIDE = 0xB0647131
"""Its low 8, 16, 24 and 32 bits are each far from any simple fraction of their range."""
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


class NoiseSource:
    """Hands each stored quantity its own slot of one word per element.

    The word starts at a hash of seed and parameter, and moves on by fixed strides from element to
    element and from step to step. Its bits then cover their range evenly over any run of either, so
    rounding errors largely cancel, where independent draws would let them pile up. It also costs
    one addition, where a hash for each element takes a fifth of a bf16 step.

    A weight that changes only every so many steps could meet nearly the same bits each time, and
    stall. So its slot starts anew every 64 steps.
    """

    def __init__(self, step_count: Value, rounding_id: Value) -> None:
        key = _mix(scalar(SEED).to(Type.I32) + _GOLDEN)
        key = _mix(key + rounding_id.to(Type.I32))
        steps = minimum(step_count, 2**31 - 1).to(Type.I32)
        fresh = _mix(key + (steps >> 6)) & 0xFFFF
        self._start = element_index() * _GOLDEN + key
        self._advance = steps * _STRIDE + fresh

    def slot(self, number: int) -> Noise:
        return partial(self._bits, number)

    def slots(self, keys: Iterable[_Key]) -> dict[_Key, Noise]:
        """Give each of `keys` a slot. Their numbers start at 1, since slot 0 is the weight's."""
        return {key: self.slot(number) for number, key in enumerate(keys, 1)}

    def _bits(self, slot: int, count: int | Value) -> Value:
        # The first three slots share a word. They overlap only in bits that hardly decide anything.
        start = self._start if slot < 3 else _mix(self._start + slot)
        word = start + self._advance
        if slot == 0:
            return word & ((1 << count) - 1)
        if slot == 1:
            return (word & 0xFFFFFF) >> (24 - count)
        return word >> (32 - count)


def _mix(x: Value) -> Value:
    """Hash a 32-bit integer."""
    for multiplier in _MULTIPLIERS:
        x = (x ^ (x >> 16)) * multiplier
    return x ^ (x >> 16)
