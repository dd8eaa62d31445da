"""State dicts keyed by the model's names, so that ranks with other parameters can merge theirs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from leanstep._checkpoint.saved_groups import (
    COUNTS_KEY,
    PARAMETERS_KEY,
    UNSAVED,
    Described,
    count_state,
    unpacked,
)
from leanstep._checkpoint.saving import Saver
from leanstep._formats.versions import as_live
from leanstep._options.checks import is_sequence
from leanstep._options.plain import is_same
from leanstep._options.shared import PER_PARAMETER
from leanstep._state.bits import as_floats
from leanstep._state.params import ELSEWHERE, ParamInfo
from leanstep._step.settings import Group, Settings

CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"
WRAPPED_MODULES = ("_orig_mod", CHECKPOINTED_MODULE)
"""What ``torch.compile`` and activation checkpointing insert into the names of parameters."""
ENTRIES = ("state", "options", "common")
"""The keys of the named form."""
TEMPLATE = "template"
"""The key of an empty dict that marks a template: a state dict that a checkpoint was read into.

A distributed checkpoint never saves an empty dict, so what is read from its files lacks the key.
"""


def names_in(model: nn.Module) -> dict[int, str]:
    """Each parameter's first name by its id, less what DDP, compile and checkpoint wrappers add."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names: dict[int, str] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, param in module.named_parameters(recurse=False):
            names.setdefault(id(param), prefix + name)
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        for name, child in module.named_children():
            is_wrapped = is_ddp or name in WRAPPED_MODULES
            visit(child, prefix if is_wrapped else f"{prefix}{name}.")

    visit(model, "")
    return names


def parameter_names(model: nn.Module, infos: Sequence[ParamInfo]) -> list[str]:
    """The model's name for each of these parameters. Raises if the model lacks one."""
    names = names_in(model)
    for info in infos:
        if id(info.param) not in names:
            raise ValueError(
                f"{info.name} is not in the model. Build the optimizer after sharding; and since "
                "FSDP swaps parameters in forward(), call reshard() if no backward() followed"
            )
    return [names[id(info.param)] for info in infos]


def by_name(
    optimizer: Saver,
    state_dict: Mapping[str, Any],
    settings: Settings,
    infos: Sequence[ParamInfo],
    names: Sequence[str],
    common: Collection[str],
) -> dict[str, Any]:
    """The named form of a saved state dict. The options in `common` are saved once for all.

    Options are tuples of pairs, which a distributed checkpoint saves whole. Of a dict, it would
    restore only the keys that it is asked for. No trainer or other optimizer reads this form, so
    its state is as it is in `optimizer.state`.
    """
    groups = [unpacked(group) for group in state_dict["param_groups"]]
    state = {}
    options = {}
    left_out = ("params", "param_names", *common)
    for info, name in zip(infos, names, strict=True):
        flags = groups[info.group]["fp32_moments"]
        group = groups[info.group] | {
            "lr_ratio": settings.lr_ratio(info.index, info.group),
            "fp32_moments": flags[info.position] if is_sequence(flags) else flags,
            COUNTS_KEY: (),
            PARAMETERS_KEY: (None,),
        }
        if info.index in state_dict["state"]:
            entry = as_live(state_dict["state"][info.index])
            entry = as_floats(entry, optimizer._float_keys(info))
            state[name] = optimizer._manager.lent.lend(info, entry)
            group[COUNTS_KEY] = count_state([(info, state[name])])
            group[PARAMETERS_KEY] = (tuple(Described.of(info)),)
        options[name] = tuple(item for item in group.items() if item[0] not in left_out)
    shared = tuple((key, groups[0][key]) for key in common if key not in UNSAVED)
    return {"state": state, "options": options, "common": shared, TEMPLATE: {}}


def by_group(
    named: Mapping[str, Any],
    infos: Sequence[ParamInfo],
    names: Sequence[str],
    groups: Sequence[Group],
) -> dict[str, Any]:
    """Turn the named form, which `by_name` makes, into an ordinary state dict for these groups."""
    if not (isinstance(named, Mapping) and all(key in named for key in ENTRIES)):
        raise ValueError(
            f"a sharded state dict has the entries {ENTRIES}; for one from state_dict(), use "
            "load_state_dict()"
        )
    common = dict(named["common"])
    saved: list[Group] = [{**common, "params": []} for _ in groups]
    lists: list[dict[str, list[Any]]] = [{key: [] for key in PER_PARAMETER} for _ in groups]
    counts = [Counter[tuple[str, ...]]() for _ in groups]
    for info, name in zip(infos, names, strict=True):
        if name not in named["options"]:
            raise ValueError(f"the checkpoint has nothing for parameter {name!r}")
        options = dict(named["options"][name])
        group = saved[info.group]
        for key, values in lists[info.group].items():
            values.append(options.pop(key, None))
        param_counts = {tuple(kind): count for *kind, count in options.pop(COUNTS_KEY, ())}
        (described,) = options.pop(PARAMETERS_KEY, (None,))
        if group["params"]:
            _refuse_other_options(group, name, options)
        group.update(options)
        if info.index != ELSEWHERE:
            group["params"].append(name)
            group.setdefault(PARAMETERS_KEY, []).append(described and Described.read(described))
            counts[info.group].update(param_counts)
    for group, group_lists, group_counts in zip(saved, lists, counts, strict=True):
        group[COUNTS_KEY] = tuple((*kind, count) for kind, count in group_counts.items())
        for key, values in group_lists.items():
            if values and None not in values:
                group[key] = values if len(set(values)) > 1 else values[0]
    local_names = [name for group in saved for name in group["params"]]
    state = {name: named["state"][name] for name in local_names if name in named["state"]}
    return {"state": state, "param_groups": saved}


def _refuse_other_options(group: Group, name: str, options: Mapping[str, Any]) -> None:
    """Raise if a parameter was saved with other options than those that are in its group so far."""
    for key, value in options.items():
        if not is_same(value, group.get(key)):
            raise ValueError(
                f"{group['params'][0]!r} and {name!r} are in one group, but were saved with "
                f"{key}={group.get(key)!r} and {value!r}"
            )
