"""The three forms in which a checkpoint may hold an optimizer's state.

- "grouped" is that of `state_dict` and of torch's `get_state_dict`.
- "named" is that of `sharded_state_dict`.
- "flat" is torch's flattened one, with keys such as "state.NAME.step" and "param_groups.NAME.lr".
"""

from collections.abc import Mapping
from typing import Any

from leanstep._checkpoint.naming import ENTRIES
from leanstep._checkpoint.saved_groups import (
    COUNTS_KEY,
    PARAMETERS_KEY,
    Described,
    described_at,
    unpacked,
)
from leanstep._step.settings import Group


def form_of(saved: Mapping[Any, Any]) -> str | None:
    """None if it is no optimizer's. A distributed checkpoint leaves out an empty state."""
    if "param_groups" in saved and ("state" in saved or len(saved) == 1):
        return "grouped"
    if isinstance(saved.get("options"), Mapping) and isinstance(saved.get("common"), tuple):
        return "named"
    return "flat" if _flat_names(saved) else None


def _flat_names(saved: Mapping[Any, Any]) -> set[str]:
    keys = (key for key in saved if isinstance(key, str) and key.endswith(".lr"))
    return {key.split(".", 1)[1][: -len(".lr")] for key in keys if key.startswith("param_groups.")}


def grouped(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """State of any form as an ordinary state dict. Parameters with equal options share a group."""
    form, state = form_of(saved), saved.get("state", {})
    if form == "grouped":
        groups = saved["param_groups"]
        is_list = isinstance(groups, list | tuple) and len(groups) > 0
        if not (is_list and all(isinstance(x, dict) and "params" in x for x in groups)):
            raise ValueError("'param_groups' is not a list of groups, each with its 'params'")
        groups = list(map(unpacked, groups))
    elif form == "named":
        groups = _by_options({k: dict((*saved["common"], *x)) for k, x in saved["options"].items()})
    else:
        names, flat = _flat_names(saved), dict[str, dict[str, Group]](state={}, param_groups={})
        for key, value in saved.items():
            kind, _, name = key.partition(".")
            while name and name not in names:
                name = name.rpartition(".")[0]
            if kind in flat and name:
                flat[kind].setdefault(name, {})[key[len(kind) + len(name) + 2 :]] = value
        state = flat["state"]
        options = {name: unpacked(saved) for name, saved in flat["param_groups"].items()}
        for group in options.values():  # each describes a whole group, in an order that is lost
            group.pop(PARAMETERS_KEY, None)
        groups = _by_options(options)
    for group in groups:
        group.pop(COUNTS_KEY, None)  # they are for what torch has read, and here all has been
    ids = {str(x): x for group in groups for x in group["params"]}  # torch makes keys strings
    if isinstance(state, Mapping):
        state = {ids.get(key, key): entry for key, entry in state.items()}
    return {"state": state, "param_groups": groups}


def _by_options(options: Mapping[str, Group]) -> list[Group]:
    groups: dict[str, Group] = {}
    for name, own in options.items():
        own.pop(COUNTS_KEY, None)
        (described,) = own.pop(PARAMETERS_KEY, (None,))
        group = groups.setdefault(repr(own), own | {"params": [], PARAMETERS_KEY: []})
        group["params"].append(name)
        group[PARAMETERS_KEY].append(described and Described.read(described))
    return list(groups.values())


def as_named(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A grouped state dict whose ids are names, with all options for each parameter."""
    options = {}
    for group in state_dict["param_groups"]:
        own = {key: x for key, x in group.items() if key not in ("params", "param_names")}
        for place, name in enumerate(group["params"]):
            if isinstance(ratios := group.get("lr_ratio"), list | tuple):
                own["lr_ratio"] = ratios[place % len(ratios)]
            if described := described_at(group, place):
                own[PARAMETERS_KEY] = (tuple(described),)
            else:
                own.pop(PARAMETERS_KEY, None)
            options[name] = tuple(own.items())
    return dict(zip(ENTRIES, (state_dict["state"], options, ()), strict=True))


def as_flat(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    state = (item for item in state_dict["state"].items() if isinstance(item[1], Mapping))
    flat = {f"state.{name}.{key}": x for name, entry in state for key, x in entry.items()}
    for group in state_dict["param_groups"]:
        for name in group["params"]:
            flat |= {f"param_groups.{name}.{k}": x for k, x in group.items() if k != "params"}
    return flat
