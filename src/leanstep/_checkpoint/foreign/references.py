"""Reads the state of the packages whose rules leanstep follows, such as prodigyopt.

Each rule's file says how its package's state differs from leanstep's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.identity import FAMILIES, PackageState, family_of
from leanstep._state.params import STEP
from leanstep._state.recode import Entry
from leanstep._step.settings import Group


def translated(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state dict with every package's state in leanstep's form. Check its groups beforehand."""
    if not isinstance(state_dict["state"], Mapping):  # loading will say what is wrong with it
        return state_dict
    state = dict(state_dict["state"])
    groups = []
    for group in state_dict["param_groups"]:
        family = FAMILIES.get(family_of(group) or "")
        if family is None or family.package_state is None:
            groups.append(group)
            continue
        package = family.package_state
        for saved_id in group["params"]:
            if _is_from_package(state.get(saved_id)):
                state[saved_id] = _translated_entry(package, saved_id, state[saved_id], group)
        groups.append({key: x for key, x in group.items() if key not in package.stale_keys})
    return state_dict | {"state": state, "param_groups": groups}


def _is_from_package(entry: object) -> bool:
    """Whether a package saved the entry. leanstep counts steps in a tensor, and they do not."""
    return isinstance(entry, Mapping) and bool(entry) and not isinstance(entry.get(STEP), Tensor)


def _translated_entry(package: PackageState, saved_id: Any, saved: Entry, group: Group) -> Entry:
    entry = dict(saved)
    try:
        package.translate(entry, group)
        entry[STEP] = torch.tensor(entry[STEP], device="cpu")
    except (KeyError, AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"the saved state of parameter {saved_id!r} is not as its package saves it: {error!r}"
        ) from error
    return entry
