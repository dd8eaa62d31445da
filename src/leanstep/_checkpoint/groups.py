"""Parameter groups on their way into and out of a state dict."""

import copy
import reprlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._formats.factored import FACTORED
from leanstep._formats.layout import Formats
from leanstep._ir.rule import Rule
from leanstep._runtime.settings import Group

FORMAT_VERSIONS = (1, 2)
VERSION_KEY = "format_version"
RULE_KEY = "user_rule"
"""In a saved group, the name of its rule's class if that is not one of ours."""
_EMA_OPTIONS = ("ema_decay", "ema_format")

FROM_CONSTRUCTOR = ("params", "moments", "master_bits", "offload", "backend", "differentiable")
TORCH_OPTIONS = frozenset(
    {"lr", "betas", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay", "maximize"}
    | {"momentum", "dampening", "nesterov", "foreach", "fused", "capturable", "differentiable"}
    | {"ns_coefficients", "ns_steps", "adjust_lr_fn"}
)


def plain_value(value: Any) -> Any:
    """A config library's or numpy's value as Python's own, which `weights_only` can load."""
    if isinstance(value, Enum):
        return plain_value(value.value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Mapping):
        return {plain_value(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return (list if isinstance(value, list) else tuple)(map(plain_value, value))
    return value


def plain_options(group: Mapping[str, Any]) -> Group:
    return {
        key: x if key == "params" or type(x) in _ATOMS else plain_value(x)
        for key, x in group.items()
    }


_ATOMS = frozenset({type(None), bool, int, float, str})


def named_dtype(value: Any) -> Any:
    """The dtype that "float32" or "torch.float32" stands for, and any other value as it is."""
    dtype = vars(torch).get(value.removeprefix("torch.")) if isinstance(value, str) else None
    return dtype if isinstance(dtype, torch.dtype) else value


def format_version(formats: Formats) -> int:
    """The oldest that can hold a group's state, so that older releases open all that they can."""
    return 2 if formats.average or formats.second == FACTORED else 1


def user_rule(rule: Rule) -> str | None:
    return None if type(rule).__module__.startswith("leanstep.") else type(rule).__name__


def saved_group(group: Group, rule: Rule, for_distributed_checkpoint: bool) -> Group:
    """torch gathers and offloads only tensors, numbers and strings, so a dtype goes by its name."""
    dtype = group["accum_dtype"]
    unsaved = ("offload", *(_EMA_OPTIONS if group["ema_decay"] is None else ()))
    saved = plain_options({key: value for key, value in group.items() if key not in unsaved})
    # A distributed checkpoint must have every key that is saved here, and older ones lack these.
    # But its flattened form looks up every key of the live group. An empty dict satisfies both.
    if for_distributed_checkpoint:
        saved |= {key: {} for key in unsaved}
    if name := user_rule(rule):
        saved[RULE_KEY] = name
    return saved | {"accum_dtype": dtype and str(dtype)}


def check_version(saved_group: Mapping[str, Any]) -> None:
    version = saved_group.get(VERSION_KEY, 1)
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this release of leanstep reads "
            f"versions up to {max(FORMAT_VERSIONS)}; a newer one needs a newer leanstep"
        )


def check_groups(groups: Sequence[Group], state_dict: Mapping[str, Any]) -> None:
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
    """New groups: the checkpoint's options over the optimizer's."""
    merged = []
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        kept = [*FROM_CONSTRUCTOR, VERSION_KEY, RULE_KEY]
        if not has_average(saved):  # so that one can be switched on in a resumed run
            kept += _EMA_OPTIONS
        elif has_average(group):
            kept.append("ema_format")
        taken = {key: value for key, value in saved.items() if key not in kept}
        merged.append(group | copy.deepcopy(plain_options(taken)))
    return merged


def has_average(group: Mapping[str, Any]) -> bool:
    decay = group.get("ema_decay")
    return not (decay is None or isinstance(decay, Mapping))  # see `saved_group`


def in_order_of(groups: Sequence[Group], state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state dict with its parameters in the optimizer's order, if both have their names."""
    ours, saved = (_listed(own, "param_names") for own in (groups, state_dict["param_groups"]))
    if ours is None or saved is None or ours == saved:
        return state_dict
    if set(ours) != set(saved):  # such as under a wrapper's prefix
        common = set(ours) & set(saved)
        moved = [a for a, b in zip(ours, saved, strict=True) if a != b and a in common]
        if moved:
            message = (
                f"parameter {moved[0]!r} has another place in the checkpoint, whose names are not "
                f"the optimizer's: it has {sorted(set(saved) - common)[0]!r}"
            )
            if [name for name in ours if name in common] != [n for n in saved if n in common]:
                raise ValueError(f"{message}. To load by position, delete its 'param_names'")
            warnings.warn(f"{message}. State is matched by position", stacklevel=5)
        return state_dict
    ids = _listed(state_dict["param_groups"], "params") or []
    # torch's distributed checkpoints use names as ids, and may have put those in order already.
    id_of = dict(zip(ids if set(ids) == set(ours) else saved, ids, strict=True))
    keeps_ids = set(ids) != set(ours) and all(isinstance(saved_id, str) for saved_id in ids)
    ordered = []
    for index, (group, other) in enumerate(zip(groups, state_dict["param_groups"], strict=True)):
        names = list(group["param_names"])
        for name in set(names) - set(other["param_names"]):
            raise ValueError(f"parameter {name!r} is in group {index}, but was saved in another")
        changes = {"param_names": names} | (
            {} if keeps_ids else {"params": [*map(id_of.get, names)]}
        )
        if isinstance(ratios := other.get("lr_ratio"), list | tuple) and len(ratios) == len(names):
            changes["lr_ratio"] = [
                *map(dict(zip(other["param_names"], ratios, strict=True)).get, names)
            ]
        ordered.append({**other, **changes})
    return state_dict | {"param_groups": ordered}


def _listed(groups: Sequence[Group], key: str) -> list[Any] | None:
    """An item for each parameter, or None unless all have one of their own."""
    if any(len(group.get(key, ())) != len(group["params"]) for group in groups):
        return None
    items = [item for group in groups for item in group.get(key, ())]
    return items if len(set(items)) == len(items) else None


def warn_of_overrides(
    groups: Sequence[Group], merged: Sequence[Group], options: Collection[str]
) -> None:
    """torch's options come from the checkpoint as users expect; ours would surprise them."""
    changes = {
        name: f"{name}={reprlib.repr(new[name])}, not {reprlib.repr(old[name])}"
        for old, new in zip(groups, merged, strict=True)
        for name in options
        if name not in TORCH_OPTIONS and not is_same(old[name], new[name])
    }
    if changes:
        warnings.warn(
            f"the checkpoint overrides options of this optimizer: {'; '.join(changes.values())}. "
            "To keep yours, set them in param_groups after loading",
            stacklevel=4,
        )


def is_same(first: Any, second: Any) -> bool:
    """Whether two values of an option mean the same."""
    return first is second or bool(_meaning(first) == _meaning(second))


def _meaning(value: Any) -> Any:
    value = value.tolist() if isinstance(value, Tensor) else plain_value(value)
    if isinstance(value, list | tuple):
        items = list(map(_meaning, value))
        return items[0] if items and all(item == items[0] for item in items) else items
    return value
