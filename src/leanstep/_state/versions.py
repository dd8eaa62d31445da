"""One version counter for all the state that an optimizer has made itself.

Kernels write behind autograd's back, so a step must advance the counter of each tensor that it
writes. With small tensors, a counter for each would take a sixth of the step.
"""

from collections.abc import Collection, MutableMapping
from itertools import compress
from operator import eq
from typing import Any

import torch
from torch import Tensor

from leanstep._compat import versions


class SharedVersion:
    def __init__(self) -> None:
        self.counters: dict[torch.device, Tensor] = {}

    def adopt(self, entry: MutableMapping[str, Any], keys: Collection[str]) -> None:
        """Only for tensors that nobody else has seen, since each is replaced by an alias."""
        for key in keys:
            tensor = entry[key]
            if tensor.device not in self.counters:
                self.counters[tensor.device] = tensor.new_empty(0)
            entry[key] = self.counters[tensor.device].detach()
            entry[key].data = tensor  # takes the memory, and keeps the counter

    def others(self, tensors: list[Tensor]) -> list[int]:
        """The places of those that have counters of their own."""
        before = versions(tensors)
        torch.autograd.graph.increment_version(list(self.counters.values()))
        return list(compress(range(len(tensors)), map(eq, before, versions(tensors))))
