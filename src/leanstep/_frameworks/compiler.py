"""torch.compile, which hands a tensor subclass to its own code as if it were a plain tensor."""

from itertools import islice

import torch

from leanstep._frameworks import stack

_COMPILED_GRAPHS = "torch._functorch._aot_autograd"
_DEPTH = 16
"""A compiled graph's operations are called within so many frames of its wrapper."""


def is_calling() -> bool:
    """Whether the compiler or a graph that it has made is the caller. Both go by a tensor's dtype.

    torch turns a subclass's methods off while a compiled forward pass runs, but not in backward.
    """
    if torch.compiler.is_compiling():
        return True
    return any(stack.belongs_to(f, _COMPILED_GRAPHS) for f in islice(stack.frames(), _DEPTH))
