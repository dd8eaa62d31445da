"""Keeps a long sum of micro-batches' gradients accurate, by going on with it in fp32.

A sum of 16 gradients in bf16 is off by 0.8% at worst, which is when they are all equal. One of 32
can be off by 1.6%, and from 256 on it stalls.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._backward.applied_gradients import has_unapplied_gradient
from leanstep._casting.gradients import set_gradient_dtype
from leanstep._casting.survey import hook_gradient
from leanstep._torch.private import plain_tensors

LONGEST_BF16_SUM = 16


class GradientSums:
    """Counts the terms of each cast weight's gradient, and widens it when they are too many.

    A gradient then stays in fp32, since the next sum is likely to be as long.
    """

    def __init__(self) -> None:
        self.widened: set[Tensor] = set()
        self.reducing_ranks = 0
        """Over how many ranks DDP will reduce this pass's gradients, which must be in bf16."""
        self.is_losing_terms = False
        """Whether DDP has reduced a sum too often for bf16."""
        self._terms: Counter[Tensor] = Counter()
        self._roundings: Counter[Tensor] = Counter()
        """How often DDP's reductions have rounded each sum."""
        self._hooks: dict[Tensor, RemovableHandle] = {}

    def watch(self, param: Tensor) -> None:
        self._terms[param] = int(has_unapplied_gradient(param))
        self._hooks[param] = hook_gradient(param, self._count)

    def unwatch(self, param: Tensor) -> None:
        if param in self._hooks:
            self._hooks.pop(param).remove()
        self._terms.pop(param, None)
        self._roundings.pop(param, None)
        self.widened.discard(param)

    def restart(self) -> None:
        """Call it at a step, after which gradients may be zeroed in place."""
        self._terms.clear()
        self._roundings.clear()

    def widen(self, params: Iterable[Tensor]) -> None:
        for param in params:
            set_gradient_dtype(param, torch.float32)
            self.widened.add(param)

    def _count(self, param: Tensor, _grad: Tensor) -> None:
        with plain_tensors():
            if param.grad is None:
                self._terms[param] = 0
                self._roundings[param] = 0
            if param.grad_dtype != torch.bfloat16:
                return
        self._terms[param] += 1
        is_long = self._terms[param] > LONGEST_BF16_SUM
        if self.reducing_ranks:
            # A reduction rounds the whole sum once for each rank. A long sum can afford only one.
            cost = LONGEST_BF16_SUM if is_long else min(self.reducing_ranks, LONGEST_BF16_SUM)
            self._roundings[param] += cost
            self.is_losing_terms |= self._roundings[param] > LONGEST_BF16_SUM
        elif is_long:
            self.widen([param])
