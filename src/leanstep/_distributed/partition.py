"""An optimizer's share of a model whose other parameters lie on other ranks."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from leanstep._distributed.collectives import all_reduce

_UNPICKLED = "its process_group was lost in pickling. Build a new optimizer and load the state dict"


@dataclass(eq=False)
class Partition:
    """How an optimizer reaches the model's other parameters, under ZeRO or in a pipeline."""

    group: dist.ProcessGroup | None = None
    """The process group of this rank and those that hold the other parameters."""
    why_unreachable: str | None = None
    """Set if other ranks hold parameters, but there is no group to reach them by."""
    _wrapper: weakref.ref[Any] | None = None
    _agreed_groups: int | None = None
    """The number of parameter groups that all ranks were last found to have."""

    @property
    def is_partial(self) -> bool:
        return self.group is not None or self.why_unreachable is not None

    def require(self, purpose: str) -> None:
        """Raise if some gradients cannot be reached. `purpose` says what they are needed for."""
        if self.why_unreachable:
            raise ValueError(
                f"{purpose}, the optimizer needs every gradient, but {self.why_unreachable}"
            )

    def refuse_by_position(self, name: str, value: object) -> None:
        """Under ZeRO, refuse the option `name` if it has a value for each parameter.

        ZeRO saves one rank's options for all, although each rank has different parameters.
        """
        if self._wrapper is not None and not isinstance(value, Real):
            raise ValueError(
                f"under ZeroRedundancyOptimizer {name} must be one number for each group; put "
                "parameters with other values into other groups"
            )

    @property
    def _zero(self) -> Any:
        """The ZeroRedundancyOptimizer around this optimizer, if there still is one."""
        return None if self._wrapper is None else self._wrapper()

    def whole_groups(self) -> list[dict[str, Any]]:
        """ZeRO's own groups, which have the parameters of all ranks."""
        wrapper = self._zero
        return [] if wrapper is None else wrapper.param_groups

    def mirror(self, groups: Sequence[dict[str, Any]], *, to_wrapper: bool) -> None:
        """Copy the options of `groups` to ZeRO's groups, or the other way.

        ZeRO has its own copy of the groups, which schedulers edit and every step applies.
        """
        wrapper = self._zero
        if wrapper is None:
            return
        sources = groups if to_wrapper else wrapper.param_groups
        targets = wrapper.param_groups if to_wrapper else groups
        for source, target in zip(sources, targets, strict=False):
            target.update({key: value for key, value in source.items() if key != "params"})

    def refuse_overlap(self, mesh_ranks: frozenset[int]) -> None:
        """Raise if `group` has more than one of the ranks that share this rank's DTensors."""
        if self.group is not None and len(ranks_of(self.group) & mesh_ranks) > 1:
            raise ValueError(
                "process_group has ranks that share this rank's DTensors, whose norms would count "
                "twice. DTensors need no process_group; it is for ranks with other parameters"
            )

    def check_group_count(self, count: int, device: torch.device) -> None:
        """Raise unless all ranks have `count` parameter groups.

        Call this before a collective with a sum for each group, whose size must be the same on all
        ranks.
        """
        if self.group is None or self._agreed_groups == count:
            return
        counts = torch.zeros(self.group.size(), dtype=torch.int64, device=device)
        counts[self.group.rank()] = count
        all_reduce(counts, self.group)
        if len(set(counts.tolist())) > 1:
            raise ValueError(
                "clip_scope='group' needs the same parameter groups on all ranks of "
                f"process_group, but they have {counts.tolist()} groups; pass empty ones too"
            )
        self._agreed_groups = count

    def __deepcopy__(self, memo: dict[int, Any]) -> Partition:
        return Partition(self.group, self.why_unreachable)

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (None, self.why_unreachable if self.group is None else _UNPICKLED)


def ranks_of(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group))
