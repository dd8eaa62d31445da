"""The three forms in which a checkpoint may hold an optimizer's state.

- "grouped" is that of `state_dict` and of torch's `get_state_dict`.
- "named" is that of `sharded_state_dict`.
- "flat" is torch's flattened one, with keys such as "state.NAME.step" and "param_groups.NAME.lr".
"""

from collections.abc import Mapping
from typing import Any

from leanstep._checkpoint.saved_groups import (
    COUNTS_KEY,
    PARAMETERS_KEY,
    Described,
    described_at,
    unpacked,
)
from leanstep._step.settings import Group


def form_of(saved: Mapping[Any, Any]) -> str | None:
    """The name of the form that `saved` has, or None if it is not an optimizer's state."""
    # A distributed checkpoint leaves "state" out if it is empty.
    if "param_groups" in saved and ("state" in saved or len(saved) == 1):
        return "grouped"
    if isinstance(saved.get("options"), Mapping) and isinstance(saved.get("common"), tuple):
        return "named"
    return "flat" if _flat_names(saved) else None


def _flat_names(saved: Mapping[Any, Any]) -> set[str]:
    """The parameters' names in the flat form, from its keys "param_groups.NAME.lr"."""
    names = set()
    for key in saved:
        if isinstance(key, str) and key.startswith("param_groups.") and key.endswith(".lr"):
            names.add(key.removeprefix("param_groups.")[: -len(".lr")])
    return names


def grouped(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """State of any form as an ordinary state dict with unpacked groups.

    The named and flat forms have no groups, so parameters with equal options are put in one.
    """
    form = form_of(saved)
    state = saved.get("state", {})
    if form == "grouped":
        groups = saved["param_groups"]
        is_list = isinstance(groups, list | tuple) and len(groups) > 0
        if not (is_list and all(isinstance(x, dict) and "params" in x for x in groups)):
            raise ValueError("'param_groups' is not a list of groups, each with its 'params'")
        groups = [unpacked(group) for group in groups]
    elif form == "named":
        options = {
            name: dict((*saved["common"], *pairs)) for name, pairs in saved["options"].items()
        }
        groups = _groups_by_options(options)
    else:
        state, options = _unflattened(saved)
        groups = _groups_by_options(options)
    for group in groups:
        # The counts show whether torch has skipped state when it read it. Here nothing is skipped.
        group.pop(COUNTS_KEY, None)
    if isinstance(state, Mapping):
        # A distributed checkpoint makes strings of the keys of `state`, but not of the groups' ids.
        ids = {str(saved_id): saved_id for group in groups for saved_id in group["params"]}
        state = {ids.get(key, key): entry for key, entry in state.items()}
    return {"state": state, "param_groups": groups}


def _unflattened(saved: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Group]]:
    """The state and the unpacked options in the flat form, both by the parameters' names."""
    names = _flat_names(saved)
    sections: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        # The key is "SECTION.NAME.FIELD", and both NAME and FIELD may have dots.
        section, _, name = key.partition(".")
        while name and name not in names:
            name = name.rpartition(".")[0]
        if section in sections and name:
            field = key[len(f"{section}.{name}.") :]
            sections[section].setdefault(name, {})[field] = value
    options = {name: unpacked(group) for name, group in sections["param_groups"].items()}
    for group in options.values():
        # This describes all parameters of the saved group, in an order that the flat form loses.
        group.pop(PARAMETERS_KEY, None)
    return sections["state"], options


def _groups_by_options(options_by_name: Mapping[str, Group]) -> list[Group]:
    """One group for each distinct set of options, with the names of the parameters that have it."""
    groups: dict[str, Group] = {}
    for name, options in options_by_name.items():
        options.pop(COUNTS_KEY, None)
        (described,) = options.pop(PARAMETERS_KEY, (None,))
        if described:
            described = Described.read(described)
        group = groups.setdefault(repr(options), options | {"params": [], PARAMETERS_KEY: []})
        group["params"].append(name)
        group[PARAMETERS_KEY].append(described)
    return list(groups.values())


def as_named(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The named form of a grouped state dict whose ids are names. No option goes under "common"."""
    options_by_name = {}
    for group in state_dict["param_groups"]:
        options = {key: x for key, x in group.items() if key not in ("params", "param_names")}
        ratios = group.get("lr_ratio")
        for position, name in enumerate(group["params"]):
            if isinstance(ratios, list | tuple):
                options["lr_ratio"] = ratios[position % len(ratios)]
            if described := described_at(group, position):
                options[PARAMETERS_KEY] = (tuple(described),)
            else:
                options.pop(PARAMETERS_KEY, None)
            options_by_name[name] = tuple(options.items())
    return {"state": state_dict["state"], "options": options_by_name, "common": ()}


def as_flat(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The flat form of a grouped state dict whose ids are names."""
    flat = {}
    for name, entry in state_dict["state"].items():
        if isinstance(entry, Mapping):
            for key, value in entry.items():
                flat[f"state.{name}.{key}"] = value
    for group in state_dict["param_groups"]:
        for name in group["params"]:
            for key, value in group.items():
                if key != "params":
                    flat[f"param_groups.{name}.{key}"] = value
    return flat
