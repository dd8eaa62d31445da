"""Decodes the weight average, and turns one that is stored as an offset into a value."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import local_part
from leanstep._formats.layout import keys_of
from leanstep._state.blank import is_zero
from leanstep._state.convert import conformed, decoded
from leanstep._state.manager import StateManager
from leanstep._state.masters import master_weight
from leanstep._state.params import ParamInfo
from leanstep._state.recode import Entry
from leanstep._transforms.average import AVERAGE, AVERAGE_STEPS

AVERAGE_KEYS = frozenset({*keys_of(AVERAGE), AVERAGE_STEPS.key})


def average_weight(info: ParamInfo, entry: Mapping[str, Any]) -> Tensor:
    """A new tensor with the parameter's average, or with its master weight if `entry` has none."""
    result = master_weight(info, entry)
    if AVERAGE.key in entry:
        stored = local_part(decoded(info, entry, [AVERAGE])[AVERAGE.key])
        if _is_offset(entry):
            local_part(result).add_(stored)
        else:
            local_part(result).copy_(stored)
    return result


def _is_offset(entry: Mapping[str, Any]) -> bool:
    """Whether the average is stored as an offset from the weight, as it is until its first step."""
    return is_zero(entry.get(AVERAGE_STEPS.key))


def settle(
    info: ParamInfo, entry: Entry, seed: int, manager: StateManager, steps: float = 0
) -> None:
    """Turn an average that is stored as an offset into a value, so that it ignores weight edits.

    An average that has taken no `steps` and still equals the weight stays an offset. So does that
    of a vector with split blocks, until the next step brings the weights of each block together.
    """
    if AVERAGE.key not in entry or not _is_offset(entry):
        return
    if not steps and is_zero(entry[AVERAGE.key]):
        return
    if info.has_split_blocks:
        return

    with_value = {key: value for key, value in entry.items() if key not in AVERAGE_KEYS}
    with_value[AVERAGE.key] = local_part(average_weight(info, entry))
    with_value[AVERAGE_STEPS.key] = torch.tensor(
        float(steps or 1), dtype=torch.float64, device="cpu"
    )
    new = conformed(info, with_value, seed, share=True)
    new = {key: new[key] for key in new.keys() & AVERAGE_KEYS}
    manager.adopt(info, new, new.keys() & info.layout.slots)
    for key in entry.keys() & AVERAGE_KEYS:
        del entry[key]
    entry.update(new)
