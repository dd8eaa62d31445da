"""Checks a state dict's parameter groups, and merges them with the optimizer's."""

import copy
import reprlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from leanstep._checkpoint.identity import (
    CLASS_KEY,
    FAMILIES,
    family_of,
    family_of_class,
    rule_options,
)
from leanstep._checkpoint.saved_groups import HEADER_KEYS, PARAMETERS_KEY
from leanstep._formats.versions import check_version
from leanstep._options.plain import is_same, plain_options
from leanstep._options.shared import OPTIONS, PER_PARAMETER, TORCH_SWITCHES
from leanstep._step.settings import Group

_FROM_CONSTRUCTOR = [name for name, option in OPTIONS.items() if option.on_load == "constructor"]
_TORCH_OPTIONS = frozenset(
    {"lr", "betas", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay", "maximize"}
    | {"momentum", "dampening", "nesterov", *TORCH_SWITCHES}
    | {"ns_coefficients", "ns_steps", "adjust_lr_fn", "train_mode"}
)


def refuse_other_class(
    saved: Group, class_name: str, options: Collection[str], continues: Collection[str]
) -> None:
    """Raise if another rule saved the group. Its state may fit, but would mean something else.

    Args:
        saved: The unpacked group.
        class_name: The loading class, as a saved group would name it.
        options: The options of that class.
        continues: Other families whose runs that class can go on with.
    """
    ours = family_of_class(class_name)
    theirs = family_of(saved)
    if ours == theirs:
        return
    short_name = class_name.partition("(")[0].rpartition(".")[2]
    # A training loop may add any key to a group, so only the options of other classes are refused.
    # This class would ignore them.
    if unknown := (saved.keys() & rule_options()) - set(options):
        raise ValueError(f"{short_name} has no option {min(unknown)!r}")
    if ours in FAMILIES and CLASS_KEY in saved and theirs not in continues:
        raise ValueError(
            f"the checkpoint is that of {saved[CLASS_KEY]}, whose rule is not {short_name}'s. To "
            f"change the rule in mid-run, delete {CLASS_KEY!r} from the saved groups"
        )


def check_groups(groups: Sequence[Group], state_dict: Mapping[str, Any]) -> None:
    """Raise unless the state dict has a known version, and groups of the same sizes as `groups`."""
    saved_groups = state_dict.get("param_groups")
    if not (isinstance(state_dict.get("state"), Mapping) and isinstance(saved_groups, Sequence)):
        raise ValueError("an optimizer's state dict needs the entries 'state' and 'param_groups'")
    if len(saved_groups) != len(groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, but the optimizer has "
            f"{len(groups)}"
        )
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        if not (isinstance(saved, Mapping) and isinstance(saved.get("params"), Sequence)):
            raise ValueError(f"group {index} of the checkpoint has no list of 'params'")
        check_version(saved)
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} has {len(saved['params'])} parameters in the checkpoint, but "
                f"{len(group['params'])} in the optimizer"
            )


def merged_groups(groups: Sequence[Group], state_dict: Mapping[str, Any]) -> list[Group]:
    """Copies of the optimizer's groups, with the options that loading takes from the checkpoint."""
    merged = []
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        kept = ["params", *_FROM_CONSTRUCTOR, *HEADER_KEYS]
        if not has_average(saved):  # so that an average can be switched on in a resumed run
            kept += ["ema_decay", "ema_format"]
        elif has_average(group):
            kept.append("ema_format")
        taken = {key: value for key, value in saved.items() if key not in kept}
        merged.append(group | copy.deepcopy(plain_options(taken)))
    return merged


def has_average(group: Mapping[str, Any]) -> bool:
    return group.get("ema_decay") is not None


def in_order_of(groups: Sequence[Group], state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state dict with its parameters in the optimizer's order, if both have their names."""
    saved_groups = state_dict["param_groups"]
    our_names = _one_per_parameter(groups, "param_names")
    saved_names = _one_per_parameter(saved_groups, "param_names")
    if our_names is None or saved_names is None or our_names == saved_names:
        return state_dict
    if set(our_names) != set(saved_names):  # such as under a wrapper's prefix
        _refuse_moved(our_names, saved_names)
        return state_dict

    ids = _one_per_parameter(saved_groups, "params") or []
    # torch's distributed checkpoints use names as ids, and may have put those in order already.
    ids_are_our_names = set(ids) == set(our_names)
    id_of = dict(zip(ids if ids_are_our_names else saved_names, ids, strict=True))
    keeps_ids = not ids_are_our_names and all(isinstance(saved_id, str) for saved_id in ids)
    ordered = []
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        names = list(group["param_names"])
        if regrouped := set(names) - set(saved["param_names"]):
            name = next(iter(regrouped))
            raise ValueError(f"parameter {name!r} is in group {index}, but was saved in another")
        reordered = {**saved, "param_names": names}
        if not keeps_ids:
            reordered["params"] = [id_of.get(name) for name in names]
        for key in (*PER_PARAMETER, PARAMETERS_KEY):  # these may have an item for each parameter
            items = saved.get(key)
            if isinstance(items, list | tuple) and len(items) == len(names):
                item_of = dict(zip(saved["param_names"], items, strict=True))
                reordered[key] = [item_of.get(name) for name in names]
        ordered.append(reordered)
    return state_dict | {"param_groups": ordered}


def _refuse_moved(our_names: list[str], saved_names: list[str]) -> None:
    """Raise if a name that both lists have has moved, since loading by position is then wrong."""
    common = set(our_names) & set(saved_names)
    pairs = zip(our_names, saved_names, strict=True)
    moved = [ours for ours, saved in pairs if ours != saved and ours in common]
    if moved:
        raise ValueError(
            f"parameter {moved[0]!r} has another place in the checkpoint, whose names are not "
            f"the optimizer's: it has {sorted(set(saved_names) - common)[0]!r}. To load by "
            "position, delete its 'param_names'"
        )


def _one_per_parameter(groups: Sequence[Group], key: str) -> list[Any] | None:
    """The groups' lists under `key`, joined, or None unless each parameter has a distinct item."""
    if any(len(group.get(key, ())) != len(group["params"]) for group in groups):
        return None
    items = [item for group in groups for item in group.get(key, ())]
    return items if len(set(items)) == len(items) else None


def warn_of_overrides(
    groups: Sequence[Group], merged: Sequence[Group], options: Collection[str]
) -> None:
    """Warn if loading changes any of leanstep's own options.

    Users expect torch's options to come from the checkpoint, but ours would surprise them.
    """
    changes = {
        name: f"{name}={reprlib.repr(new[name])}, not {reprlib.repr(old[name])}"
        for old, new in zip(groups, merged, strict=True)
        for name in options
        if name not in _TORCH_OPTIONS and not is_same(old[name], new[name])
    }
    if changes:
        warnings.warn(
            f"the checkpoint overrides options of this optimizer: {'; '.join(changes.values())}. "
            "To keep yours, set them in param_groups after loading",
            stacklevel=4,
        )
