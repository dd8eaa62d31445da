"""The weight average as a tensor of its own."""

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
    """Like `master_weight`, which it is wherever `entry` has no average."""
    result = master_weight(info, entry)
    if AVERAGE.key in entry:
        stored = local_part(decoded(info, entry, [AVERAGE])[AVERAGE.key])
        is_offset = is_zero(entry.get(AVERAGE_STEPS.key))
        (local_part(result).add_ if is_offset else local_part(result).copy_)(stored)
    return result


def settle(
    info: ParamInfo, entry: Entry, seed: int, manager: StateManager, steps: float = 0
) -> None:
    """Store an average that is an offset from the weight as a value, which no edit then moves.

    One that has taken no `steps` and is still the weight stays as it is. So does that of a vector
    with split blocks, until the next step brings their weights together.
    """
    is_offset = AVERAGE.key in entry and is_zero(entry.get(AVERAGE_STEPS.key))
    if is_offset and (steps or not is_zero(entry[AVERAGE.key])) and not info.has_split_blocks:
        value = {AVERAGE.key: local_part(average_weight(info, entry))}
        rest = {key: x for key, x in entry.items() if key not in AVERAGE_KEYS}
        new = conformed(
            info,
            rest
            | value
            | {
                AVERAGE_STEPS.key: torch.tensor(
                    float(steps or 1), dtype=torch.float64, device="cpu"
                )
            },
            seed,
            share=True,
        )
        new = {key: new[key] for key in new.keys() & AVERAGE_KEYS}
        manager.adopt(info, new, new.keys() & info.layout.slots)
        for key in entry.keys() & AVERAGE_KEYS:
            del entry[key]
        entry.update(new)
