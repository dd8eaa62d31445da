"""Finds the weight that saved state belongs to, and raises wherever that is not certain."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from leanstep._checkpoint.naming import WRAPPED_MODULES
from leanstep._cli.checkpoints.files import Shape
from leanstep._cli.checkpoints.saved import SavedParameter
from leanstep._torch.tensors import real_shape

# What torch.compile, activation checkpointing and PEFT add to a name, and may leave out of a file.
_OPTIONAL_PARTS = {*WRAPPED_MODULES, "modules_to_save", "default"}
# The buffers of batch norms, which have the shape of their weights.
_BUFFERS = (".running_mean", ".running_var")
WHAT_WORKS = (
    "Resume in the trainer, and pass --weights a torch.save of model.state_dict(), which has the "
    "optimizer's names; or have the trainer save optimizer.master_state_dict(model) as its weights"
)
"""The advice for weights that were saved under other names, as torchtune saves all of them."""


def tied_names(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """All the names of each weight, under its first."""
    names: dict[object, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        if weight.numel():
            names[weight.data_ptr(), weight.dtype, weight.shape, weight.stride()].append(name)
        else:  # an empty weight has no memory to share
            names[name].append(name)
    return {tied[0]: tied for tied in names.values()}


def matched(
    parameters: Sequence[SavedParameter],
    weights: Mapping[str, Tensor],
    in_order: bool,
    has_order: bool,
) -> list[str]:
    """Find the weight that each of an optimizer's parameters belongs to, and return its name.

    A tied weight has several names, of which the first is returned.

    `has_order` is whether `weights` are in the model's order. `in_order` is whether the user says
    that each group's parameters are in that order too.
    """
    first_name = {name: tied[0] for tied in tied_names(weights).values() for name in tied}
    if parameters and all(parameter.info.label for parameter in parameters):
        names = _by_name(parameters, weights, first_name)
    else:
        trainable = {
            name: weight
            for name, weight in weights.items()
            if first_name[name] == name
            and weight.is_floating_point()
            and not name.endswith(_BUFFERS)
        }
        names = _by_shape(parameters, trainable, in_order, has_order)
    for parameter, name in zip(parameters, names, strict=True):
        shape = real_shape(weights[name])
        if shape != real_shape(parameter.info.param):
            raise ValueError(f"{parameter.info.name} does not fit {name!r}, of shape {shape}")
    return names


def has_names(parameters: Sequence[SavedParameter], weights: Mapping[str, Tensor]) -> bool:
    """Whether each of these named parameters has a weight whose name ends in its own."""
    endings = set()
    for name in weights:
        parts = bare(name).split(".")
        for start in range(1, len(parts)):
            endings.add("." + ".".join(parts[start:]))
    return all(bare(str(parameter.info.label)) in endings for parameter in parameters)


def bare(name: str) -> str:
    """A name without what wrappers add to it.

    It begins with a dot, so that one name can end in another only at the boundary of a part.
    """
    # PEFT saves DoRA's magnitude without the rest of its name.
    name = re.sub(r"(\.lora_magnitude_vector)\..*", r"\1", name)
    parts = (part for part in name.split(".") if part not in _OPTIONAL_PARTS)
    return "." + ".".join(parts).removeprefix("module.")  # which DDP adds


def _by_name(
    parameters: Sequence[SavedParameter],
    weights: Mapping[str, Tensor],
    first_name: Mapping[str, str],
) -> list[str]:
    """Match by names. If these fit the model in several ways, the shapes must decide."""
    matches = _name_matches(parameters, weights)
    shapes = [real_shape(parameter.info.param) for parameter in parameters]
    fitting = [
        names for names in matches if [real_shape(weights[name]) for name in names] == shapes
    ]
    if not fitting:
        fitting = matches[:1]  # `matched` will say which shape is wrong
    choices = []
    for names in fitting:
        choice = [first_name[name] for name in names]
        if choice not in choices:
            choices.append(choice)
    if len(choices) > 1:
        raise ValueError(
            f"the optimizer's names fit both {choices[0][0]!r} and {choices[1][0]!r} in the model; "
            "load the checkpoint and use master_state_dict()"
        )
    return choices[0]


def _name_matches(
    parameters: Sequence[SavedParameter], weights: Mapping[str, Tensor]
) -> list[list[str]]:
    """Each way to give all parameters a weight by name. Raises if there is none.

    The optimizer may have been given a part of the model, so all its names may lack one prefix.
    """
    labels = [str(parameter.info.label) for parameter in parameters]
    matches = [labels] if set(labels) <= set(weights) else []

    by_bare_name = defaultdict(list)
    for name in weights:
        by_bare_name[bare(name)].append(name)

    def is_unique(bare_name: str) -> bool:
        return len(by_bare_name.get(bare_name, ())) == 1

    endings = [bare(label) for label in labels]
    prefixes = [name.removesuffix(endings[0]) for name in by_bare_name if name.endswith(endings[0])]
    for prefix in prefixes:
        if all(is_unique(prefix + ending) for ending in endings):
            matches.append([by_bare_name[prefix + ending][0] for ending in endings])
    if not matches:
        prefix = min(prefixes, default="")
        lost = next(
            parameter
            for parameter, ending in zip(parameters, endings, strict=True)
            if not is_unique(prefix + ending)
        )
        raise ValueError(f"no one weight has the name of {lost.info.name}. {WHAT_WORKS}")
    return matches


def _by_shape(
    parameters: Sequence[SavedParameter],
    weights: Mapping[str, Tensor],
    in_order: bool,
    has_order: bool,
) -> list[str]:
    """Match by shapes. A shape must occur only once, unless the user vouches for the order."""
    names: dict[Shape, list[str]] = defaultdict(list)
    by_shape: dict[Shape, list[SavedParameter]] = defaultdict(list)
    for name, weight in weights.items():
        names[weight.shape].append(name)
    for parameter in parameters:
        by_shape[parameter.info.param.shape].append(parameter)
    for shape, alike in by_shape.items():
        problem = (
            f"the state has no names, and {len(names[shape])} weights have the shape of "
            f"{alike[0].info.name}"
        )
        is_one_group = len({parameter.info.group for parameter in alike}) == 1
        order_tells = len(alike) == 1 or (has_order and is_one_group)
        if len(alike) != len(names[shape]) or not order_tells:
            raise ValueError(f"{problem}; load the checkpoint and use master_state_dict()")
        if len(alike) > 1 and not in_order:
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
