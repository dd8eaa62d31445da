"""Tells autograd that a step has written to tensors, which kernels do behind its back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from leanstep._kernel.member import Member


class Versions:
    """Gives the members' state one version counter for each device.

    With small tensors, advancing a counter for each would take a tenth of the step.
    """

    def __init__(self, members: Sequence[Member], state: Mapping[Tensor, Any]) -> None:
        self._params = [member.param for member in members]
        self._counters: dict[torch.device, Tensor] = {}
        for member in members:
            entry = state[member.param]
            for key in member.layout.slots:
                entry[key] = self._counted_with_the_others(entry[key])

    def _counted_with_the_others(self, tensor: Tensor) -> Tensor:
        if tensor.device not in self._counters:
            self._counters[tensor.device] = tensor.new_empty(0)
        alias = self._counters[tensor.device].detach()
        alias.data = tensor  # takes the memory, and keeps the counter
        return alias

    def advance(self, present: Sequence[bool] | None) -> None:
        params = self._params if present is None else compress(self._params, present)
        torch.autograd.graph.increment_version([*params, *self._counters.values()])
