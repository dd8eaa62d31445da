"""safetensors, which saves a tensor's memory as it is, and calls none of its computing methods."""

from itertools import islice

from leanstep._frameworks import stack

_DEPTH = 4
"""It asks for a tensor's address itself, so its frame is among the nearest."""


def is_calling() -> bool:
    return any(stack.belongs_to(f, "safetensors.torch") for f in islice(stack.frames(), _DEPTH))
