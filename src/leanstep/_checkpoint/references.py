"""The state of transformers' Adafactor, prodigyopt and schedulefree, read as leanstep's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.identity import family_of
from leanstep._rules import adafactor, prodigy, schedule_free
from leanstep._runtime.settings import Group
from leanstep._state.params import STEP
from leanstep._state.recode import Entry


def _adafactor(entry: Entry, group: Group) -> None:
    entry[adafactor.RMS.key] = torch.as_tensor(entry[adafactor.RMS.key]).double()
    if adafactor.ROWS.key in entry:
        rows = entry[adafactor.ROWS.key].float()
        entry[adafactor.ROWS.key] = (rows / rows.mean(-1, keepdim=True)).unsqueeze(-1)
        entry[adafactor.COLUMNS.key] = entry[adafactor.COLUMNS.key].float().unsqueeze(-2)


def _prodigy(entry: Entry, group: Group) -> None:
    """It keeps flat samples, and a single 0 for a weight that began as zeros."""
    like = entry[prodigy.EXP_AVG_SQ.key]
    for key in (prodigy.GRADIENT_SUM.key, prodigy.START.key):
        samples, entry[key] = entry[key], like.new_zeros(like.shape)
        entry[key].view(-1)[:: group.get("slice_p", 1)] = samples
    entry[STEP] = max(entry[STEP], 1)  # it takes `p0` before it counts a step


def _schedule_free(entry: Entry, group: Group) -> None:
    """It counts for a whole group, and has no y beside x."""
    entry[STEP] = group["k"]
    for state in (schedule_free.LARGEST_RATE, schedule_free.WEIGHT_SUM):
        entry[state.key] = torch.tensor(float(group[state.key]), dtype=torch.float64, device="cpu")
    if not group["train_mode"]:
        entry[schedule_free.Y.key] = torch.zeros_like(entry[schedule_free.Z.key])


_READERS: dict[str | None, tuple[Callable[[Entry, Group], None], tuple[str, ...]]] = {
    "adafactor": (_adafactor, ()),
    "prodigy": (_prodigy, ("d_denom", "d_hat")),
    "adamwschedulefree": (_schedule_free, ("k", "lr_max", "weight_sum", "scheduled_lr")),
}
"""With the keys of a group that would stand still from now on."""


def translated(state_dict: dict[str, Any]) -> dict[str, Any]:
    """For a state dict whose groups have been checked. leanstep's own counts are tensors."""
    if not isinstance(state_dict["state"], Mapping):  # loading says what is wrong with it
        return state_dict
    state, groups = dict(state_dict["state"]), []
    for group in state_dict["param_groups"]:
        read, stale = _READERS.get(family_of(group), (None, ()))
        for key in group["params"] if read else ():
            entry = state.get(key)
            is_foreign = isinstance(entry, Mapping) and not isinstance(entry.get(STEP), Tensor)
            if read and entry and is_foreign:
                state[key] = dict(entry)
                try:
                    read(state[key], group)
                    state[key][STEP] = torch.tensor(state[key][STEP], device="cpu")
                except (KeyError, AttributeError, IndexError, RuntimeError, TypeError) as error:
                    raise ValueError(
                        f"the saved state of parameter {key!r} is not as its package saves it: "
                        f"{error!r}"
                    ) from error
        groups.append({key: x for key, x in group.items() if key not in stale})
    return state_dict | {"state": state, "param_groups": groups}
