"""State in the form that torch's own optimizers load."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.loading import FROM_CONSTRUCTOR, VERSION_KEY
from leanstep._state.convert import decoded_moments
from leanstep._state.params import STEP, ParamInfo


def exported_state(infos: Sequence[ParamInfo], state: Mapping[Tensor, Any]) -> dict[int, Any]:
    exported = {}
    for info in infos:
        entry = state.get(info.param)
        # torch takes missing state to mean that a parameter has yet to take its first step.
        if entry and int(entry[STEP]):
            step = exported_step(entry[STEP])
            exported[info.number] = {STEP: step, **decoded_moments(info, entry)}
    return exported


def exported_step(count: Tensor) -> Tensor:
    """torch's multi-tensor steps take only floats."""
    return count.to("cpu", torch.float32 if count <= 2**24 else torch.float64)


def exported_group(group: Mapping[str, Any], ids: list[int]) -> dict[str, Any]:
    """torch carries the options that it does not know, so they survive a round trip."""
    dropped = (*FROM_CONSTRUCTOR, VERSION_KEY)
    options = copy.deepcopy({key: value for key, value in group.items() if key not in dropped})
    return options | {"params": ids}
