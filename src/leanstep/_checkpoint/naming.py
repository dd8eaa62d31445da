"""State dicts keyed by the model's names, so that ranks with other parameters can merge theirs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from leanstep._checkpoint.groups import VERSION_KEY
from leanstep._runtime.settings import Group, Settings
from leanstep._state.params import ELSEWHERE, ParamInfo

CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"
_WRAPPED_MODULES = ("_orig_mod", CHECKPOINTED_MODULE)
_ENTRIES = ("state", "options", "common")


def parameter_names(model: nn.Module, infos: Sequence[ParamInfo]) -> list[str]:
    """Each parameter's first name in the model, without DDP, compile or checkpoint wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names: dict[int, str] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, param in module.named_parameters(recurse=False):
            names.setdefault(id(param), prefix + name)
        is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel)
        for name, child in module.named_children():
            visit(child, prefix if is_wrapper or name in _WRAPPED_MODULES else f"{prefix}{name}.")

    visit(model, "")
    for info in infos:
        if id(info.param) not in names:
            raise ValueError(
                f"{info.name} is not in the model. Build the optimizer after sharding; and since "
                "FSDP swaps parameters in forward(), call reshard() if no backward() followed"
            )
    return [names[id(info.param)] for info in infos]


def by_name(
    state_dict: Mapping[str, Any],
    settings: Settings,
    infos: Sequence[ParamInfo],
    names: Sequence[str],
    common: Collection[str],
) -> dict[str, Any]:
    """Options are tuples of pairs. Of a dict, torch restores only keys that it is asked for."""
    groups, state, options = state_dict["param_groups"], {}, {}
    for info, name in zip(infos, names, strict=True):
        if info.number in state_dict["state"]:
            state[name] = state_dict["state"][info.number]
        group = groups[info.group] | {"lr_ratio": settings.lr_ratio(info.number, info.group)}
        left_out = ("params", "param_names", *common)
        options[name] = tuple(item for item in group.items() if item[0] not in left_out)
    first = groups[0] | {VERSION_KEY: max(group[VERSION_KEY] for group in groups)}
    shared = tuple((key, first[key]) for key in common)
    return dict(zip(_ENTRIES, (state, options, shared), strict=True))


def by_group(
    named: Mapping[str, Any],
    infos: Sequence[ParamInfo],
    names: Sequence[str],
    groups: Sequence[Group],
) -> dict[str, Any]:
    """What `by_name` made, as an ordinary state dict for these groups."""
    if not (isinstance(named, Mapping) and all(key in named for key in _ENTRIES)):
        raise ValueError(
            f"a sharded state dict has the entries {_ENTRIES}; for one from state_dict(), use "
            "load_state_dict()"
        )
    common = dict(named["common"])
    saved: list[Group] = [{"moments": g["moments"], **common, "params": []} for g in groups]
    ratios: list[list[float]] = [[] for _ in groups]
    for info, name in zip(infos, names, strict=True):
        if name not in named["options"]:
            raise ValueError(f"the checkpoint has nothing for parameter {name!r}")
        options, group = dict(named["options"][name]), saved[info.group]
        ratios[info.group].append(options.pop("lr_ratio"))
        for key, value in options.items() if group["params"] else ():
            if _comparable(value) != _comparable(group.get(key)):
                raise ValueError(
                    f"{group['params'][0]!r} and {name!r} are in one group, but were saved with "
                    f"{key}={group.get(key)!r} and {value!r}"
                )
        group.update(options)
        if info.number != ELSEWHERE:
            group["params"].append(name)
    for group, found in zip(saved, ratios, strict=True):
        if found:
            group["lr_ratio"] = found if len(set(found)) > 1 else found[0]
    own = (name for group in saved for name in group["params"])
    state = {name: named["state"][name] for name in own if name in named["state"]}
    return {"state": state, "param_groups": saved}


def _comparable(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value
