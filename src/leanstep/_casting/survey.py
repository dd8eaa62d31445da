"""Finds out which fp32 weights autocast rounds to bf16, by looking at their gradients.

Autocast rounds such a weight before a product, so its gradient is computed in bf16 and only then
widened: the low 16 bits of every element are zero. A single use in fp32, as of a table that is tied
to the head, sets some of them. That holds in any module, and in compiled and recomputed code.
"""

import weakref
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._casting.gradients import hook_even_if_frozen
from leanstep._torch.modes import outside_autograd
from leanstep._torch.parameters import is_ordinary_parameter
from leanstep._torch.private import never_traced
from leanstep._torch.tensors import why_unreadable

_FEWEST_ELEMENTS = 16
"""With fewer, a gradient's bits could mislead by chance."""
_MOST_LOOKS = 64
"""A weight is given up after so many gradients that tell nothing, such as zeros."""


class Verdict(IntEnum):
    """What is known of a weight. Of several verdicts, the largest holds."""

    UNKNOWN = 0
    ROUNDED = 1
    STAYS_FP32 = 2


def can_be_cast(param: Tensor) -> bool:
    """Whether it is an ordinary fp32 matrix or kernel. Vectors are too small to matter."""
    if not is_ordinary_parameter(param) or param.is_inference():
        return False
    return param.dtype == torch.float32 and param.dim() > 1 and param.numel() >= _FEWEST_ELEMENTS


def judge(grad: Tensor) -> Verdict:
    if type(grad) is not Tensor or grad.dtype != torch.float32 or why_unreadable(grad):
        return Verdict.STAYS_FP32
    halves = grad.detach().contiguous().view(-1).view(torch.int16)
    low_bits, high_bits = halves.view(-1, 2).unbind(1)
    if low_bits.any():
        return Verdict.STAYS_FP32
    # Zeros, ones and infinities fit into bf16 wherever they came from. They leave its last bit 0.
    return Verdict.ROUNDED if (high_bits & 1).any() else Verdict.UNKNOWN


class Survey:
    """Watches the gradients of weights, and changes nothing.

    Args:
        on_gradient: A bound method to call after each look at a gradient. It is held weakly.
    """

    def __init__(self, on_gradient: Callable[[], None] | None = None) -> None:
        self.verdicts: dict[Tensor, Verdict] = {}
        self._looks: dict[Tensor, int] = {}
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._on_gradient = weakref.WeakMethod(on_gradient) if on_gradient else None

    def watch(self, params: Iterable[Tensor]) -> None:
        """Watch those that could be cast, even frozen ones, since they may be unfrozen."""
        for param in params:
            if param not in self.verdicts and can_be_cast(param):
                self.verdicts[param] = Verdict.UNKNOWN
                self._looks[param] = 0
                self._hooks[param] = hook_gradient(param, self._look)

    def unwatch(self, params: Iterable[Tensor]) -> None:
        for param in list(params):
            if param in self.verdicts:
                del self.verdicts[param], self._looks[param]
                self._hooks.pop(param).remove()

    def _look(self, param: Tensor, grad: Tensor) -> None:
        if self.verdicts[param] is not Verdict.STAYS_FP32:
            self._looks[param] += 1
            with outside_autograd():
                verdict = max(self.verdicts[param], judge(grad))
            if verdict is Verdict.UNKNOWN and self._looks[param] >= _MOST_LOOKS:
                verdict = Verdict.STAYS_FP32
            self.verdicts[param] = verdict
        if self._on_gradient and (on_gradient := self._on_gradient()):
            on_gradient()


def hook_gradient(param: Tensor, method: Callable[[Tensor, Tensor], None]) -> RemovableHandle:
    """Call a bound method with the parameter and each new gradient, before that is accumulated.

    The hook holds both weakly, since the garbage collector cannot see through it.
    """
    hook = partial(_call_if_alive, weakref.WeakMethod(method), weakref.ref(param))
    torch.utils.hooks.unserializable_hook(hook)  # or saving the parameter would warn of it
    return hook_even_if_frozen(param, hook)


@never_traced
def _call_if_alive(
    weak_method: "weakref.WeakMethod[Callable[[Tensor, Tensor], None]]",
    weak_param: "weakref.ref[Tensor]",
    grad: Tensor | None,
) -> None:
    method, param = weak_method(), weak_param()
    if method is not None and param is not None and grad is not None:
        method(param, grad)
