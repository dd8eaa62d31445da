"""Checks a state dict's parameter groups, and merges them with the optimizer's."""

import copy
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from leanstep._checkpoint.identity import CLASS_KEY, DECLARED_KEY, RULE_KEY
from leanstep._checkpoint.templates import COUNTS_KEY
from leanstep._formats.versions import VERSION_KEY, check_version
from leanstep._options.plain import is_same, plain_options
from leanstep._state.params import ParamInfo
from leanstep._step.settings import Group
from leanstep._torch.tensors import may_be_channels_last, memory_order

UNSAVED = ("offload", "offload_gradients", "step_in_backward")
"""They say where and when the work is done, and change no result."""
FROM_CONSTRUCTOR = ("params", "moments", "master_bits", *UNSAVED, "backend", "differentiable")
ORDERS_KEY = "memory_orders"
HEADER_KEYS = (ORDERS_KEY, VERSION_KEY, CLASS_KEY, RULE_KEY, DECLARED_KEY, COUNTS_KEY)
"""They describe a saved group, and are no options."""
TORCH_OPTIONS = frozenset(
    {"lr", "betas", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay", "maximize"}
    | {"momentum", "dampening", "nesterov", "foreach", "fused", "capturable", "differentiable"}
    | {"ns_coefficients", "ns_steps", "adjust_lr_fn", "train_mode"}
)


def saved_group(group: Group) -> Group:
    """torch gathers and offloads only tensors, numbers and strings, so a dtype goes by its name."""
    saved = plain_options({key: value for key, value in group.items() if key not in UNSAVED})
    return saved | {"accum_dtype": group["accum_dtype"] and str(group["accum_dtype"])}


def memory_orders(infos: Iterable[ParamInfo]) -> Group:
    """Compact state does not lie like its weight, but must again once it is converted for torch."""
    orders = ((x, memory_order(x.local)) for x in infos if x.order is None and not x.sharding)
    noted = [(x.position, own) for x, own in orders if own or may_be_channels_last(x.param.shape)]
    return {ORDERS_KEY: tuple(noted)} if noted else {}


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
        kept = [*FROM_CONSTRUCTOR, *HEADER_KEYS]
        if not has_average(saved):  # so that one can be switched on in a resumed run
            kept += ["ema_decay", "ema_format"]
        elif has_average(group):
            kept.append("ema_format")
        taken = {key: value for key, value in saved.items() if key not in kept}
        merged.append(group | copy.deepcopy(plain_options(taken)))
    return merged


def has_average(group: Mapping[str, Any]) -> bool:
    decay = group.get("ema_decay")
    return not (decay is None or isinstance(decay, Mapping))  # see `templates.packed`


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
