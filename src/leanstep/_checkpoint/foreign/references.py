"""Reads the state of the packages whose rules leanstep follows, such as prodigyopt.

Each rule's file says how its package's state differs from leanstep's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.identity import FAMILIES, Translate, family_of
from leanstep._state.params import STEP
from leanstep._state.recode import Entry
from leanstep._step.settings import Group


def translated(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state dict with every package's state in leanstep's form. Check its groups beforehand."""
    if not isinstance(state_dict["state"], Mapping):  # loading will say what is wrong with it
        return state_dict
    state = dict(state_dict["state"])
    for group in state_dict["param_groups"]:
        family = FAMILIES.get(family_of(group) or "")
        if family is None or family.from_package is None:
            continue
        for saved_id in group["params"]:
            saved = state.get(saved_id)
            if _is_from_package(saved):
                state[saved_id] = _translated(family.from_package, saved_id, saved, group)
    return state_dict | {"state": state}


def _is_from_package(entry: object) -> bool:
    """Whether a package saved the entry. leanstep counts steps in a tensor, and they do not."""
    return isinstance(entry, Mapping) and bool(entry) and not isinstance(entry.get(STEP), Tensor)


def _translated(translate: Translate, saved_id: Any, saved: Any, group: Group) -> Entry:
    entry = dict(saved)
    try:
        translate(entry, group)
        entry[STEP] = torch.tensor(entry[STEP], device="cpu")
    except (KeyError, AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"the saved state of parameter {saved_id!r} is not as its package saves it: {error!r}"
        ) from error
    return entry
