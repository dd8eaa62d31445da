"""Finds the weight that saved state belongs to: for certain, or not at all."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from leanstep._checkpoint.naming import CHECKPOINTED_MODULE
from leanstep._cli.checkpoints.files import Shape
from leanstep._cli.checkpoints.saved import SavedParameter
from leanstep._torch.tensors import real_shape

# What torch.compile, activation checkpointing and PEFT add to a name, and may leave out of a file.
_OPTIONAL_PARTS = {"_orig_mod", CHECKPOINTED_MODULE, "modules_to_save", "default"}
_BUFFERS = (".running_mean", ".running_var")  # of batch norms, in the shape of their weights


def tied_names(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """All the names of each weight, under its first."""
    names = defaultdict(list)
    for name, x in weights.items():
        names[(x.data_ptr(), x.dtype, x.shape, x.stride()) if x.numel() else name].append(name)
    return {tied[0]: tied for tied in names.values()}


def matched(
    parameters: Sequence[SavedParameter],
    weights: Mapping[str, Tensor],
    in_order: bool,
    has_order: bool,
) -> list[str]:
    """For each of one optimizer's parameters, its weight's first name.

    `has_order` is whether `weights` are in the model's order, and `in_order` whether the user says
    so of each group.
    """
    first = {name: tied[0] for tied in tied_names(weights).values() for name in tied}
    if parameters and all(parameter.info.label for parameter in parameters):
        names = _by_name(parameters, weights, first)
    else:
        floats = {
            name: x
            for name, x in weights.items()
            if first[name] == name and x.is_floating_point() and not name.endswith(_BUFFERS)
        }
        names = _by_shape(parameters, floats, in_order, has_order)
    for parameter, name in zip(parameters, names, strict=True):
        if (shape := real_shape(weights[name])) != real_shape(parameter.info.param):
            raise ValueError(f"{parameter.info.name} does not fit {name!r}, of shape {shape}")
    return names


def has_names(parameters: Sequence[SavedParameter], weights: Mapping[str, Tensor]) -> bool:
    """Whether each of these named parameters has a weight whose name ends in its own."""
    parts = (_bare(name).split(".") for name in weights)
    endings = {".".join(["", *own[start:]]) for own in parts for start in range(1, len(own))}
    return all(_bare(str(parameter.info.label)) in endings for parameter in parameters)


def _bare(name: str) -> str:
    name = re.sub(r"(\.lora_magnitude_vector)\..*", r"\1", name)  # PEFT saves DoRA's thus
    parts = (part for part in name.split(".") if part not in _OPTIONAL_PARTS)
    return "." + ".".join(parts).removeprefix("module.")  # DDP's


def _by_name(
    parameters: Sequence[SavedParameter], weights: Mapping[str, Tensor], first: Mapping[str, str]
) -> list[str]:
    """The optimizer may have been given a part of the model, whose names then lack a prefix."""
    names = list(weights)
    labels = [str(parameter.info.label) for parameter in parameters]
    exact = [list(labels)] if set(labels) <= set(names) else []
    spelt = defaultdict(list)
    for name in names:
        spelt[_bare(name)].append(name)
    labels = list(map(_bare, labels))
    prefixes = [name.removesuffix(labels[0]) for name in spelt if name.endswith(labels[0])]
    fitting = [p for p in prefixes if all(len(spelt.get(p + x, ())) == 1 for x in labels)]
    if not (fitting or exact):
        lost = next(
            parameter
            for parameter, label in zip(parameters, labels, strict=True)
            if len(spelt.get(min(prefixes, default="") + label, ())) != 1
        )
        raise ValueError(
            f"no one weight has the name of {lost.info.name}. Load the checkpoint, and use "
            "master_state_dict()"
        )
    found = exact + [[spelt[prefix + label][0] for label in labels] for prefix in fitting]
    shapes = [real_shape(parameter.info.param) for parameter in parameters]
    alike = [own for own in found if [real_shape(weights[name]) for name in own] == shapes]
    choices = list(dict.fromkeys((*map(first.__getitem__, own),) for own in alike or found[:1]))
    if len(choices) > 1:
        raise ValueError(
            f"the optimizer's names fit both {choices[0][0]!r} and {choices[1][0]!r} in the model; "
            "load the checkpoint and use master_state_dict()"
        )
    return list(choices[0])


def _by_shape(
    parameters: Sequence[SavedParameter],
    weights: Mapping[str, Tensor],
    in_order: bool,
    has_order: bool,
) -> list[str]:
    """Without names, only a shape that occurs once is certain, unless the user knows the order."""
    names: dict[Shape, list[str]] = defaultdict(list)
    alike: dict[Shape, list[SavedParameter]] = defaultdict(list)
    for name, weight in weights.items():
        names[weight.shape].append(name)
    for parameter in parameters:
        alike[parameter.info.param.shape].append(parameter)
    for shape, own in alike.items():
        problem = f"the state has no names, and {len(names[shape])} weights have the shape of "
        problem += own[0].info.name
        order_tells = len(own) == 1 or (has_order and len({p.info.group for p in own}) == 1)
        if len(own) != len(names[shape]) or not order_tells:
            raise ValueError(f"{problem}; load the checkpoint and use master_state_dict()")
        if len(own) > 1 and not in_order:
            raise ValueError(
                f"{problem}. If each group got its parameters in the model's order, as from "
                "model.parameters(), pass --in-order"
            )
    remaining = {shape: iter(found) for shape, found in names.items()}
    result = [next(remaining[parameter.info.param.shape]) for parameter in parameters]
    if in_order and has_order:
        place = {name: index for index, name in enumerate(weights)}
        places = [(p.info.group, place[name]) for p, name in zip(parameters, result, strict=True)]
        if places != sorted(places):
            raise ValueError("by their shapes, the parameters are not in the model's order")
    return result
