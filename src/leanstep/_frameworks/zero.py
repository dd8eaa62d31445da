"""torch's ZeroRedundancyOptimizer, which builds an optimizer over one rank's parameters.

It does not tell that optimizer so. Norms would then silently cover one rank's gradients.
"""

import weakref
from typing import Any

import torch.distributed as dist

from leanstep._distributed.partition import Partition, ranks_of
from leanstep._frameworks import stack
from leanstep._frameworks.dcp import OptimizerState

_NO_GROUP = (
    "ZeroRedundancyOptimizer shows it only this rank's parameters. Pass it optimizer_class="
    "functools.partial({}, process_group=torch.distributed.group.WORLD), or the group that it uses"
)


def find_partition(class_name: str, group: object) -> Partition:
    """The partition of the optimizer that is being built with `process_group=group`."""
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"process_group must be a process group that this rank is part of, not {group!r}"
        )
    callers = stack.arguments_of("torch.distributed.optim.zero_redundancy_optimizer")
    if not callers:
        return Partition(group)
    wrapper = callers[0]
    if group is not None and not ranks_of(wrapper.process_group) <= ranks_of(group):
        raise ValueError("process_group must hold all the ranks of ZeroRedundancyOptimizer")
    _avert_hidden_step(wrapper)
    wrapper.register_load_state_dict_post_hook(_avert_hidden_step)
    is_cut_off = group is None and wrapper.world_size > 1
    reason = _NO_GROUP.format(f"leanstep.{class_name}") if is_cut_off else None
    return Partition(group, reason, weakref.ref(wrapper))


def _avert_hidden_step(wrapper: Any) -> None:
    """The wrapper's own `state` is always empty, so a distributed checkpoint would step it."""
    wrapper.state = OptimizerState(dict, wrapper.state)
