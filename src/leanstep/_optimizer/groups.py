"""Sort a model's parameters into groups: which decay, and how deep each one lies."""

import enum
import fnmatch
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from leanstep._checkpoint.identity import class_name, family_of_class
from leanstep._frameworks.checks import whole_shapes
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import OptimizerName, find_optimizer, implied_options
from leanstep._options.shared import PER_PARAMETER

# Modules are recognised by what they declare, since every model library has classes of its own.
_LINEAR_MAP_ATTRIBUTES = ("in_features", "in1_features", "in_channels", "num_embeddings")
_NORM_ATTRIBUTES = ("normalized_shape", "eps", "epsilon", "variance_epsilon")
LISTS_OF_A_GROUP = ("params", "param_names", *PER_PARAMETER)
"""The keys of a group whose value may be a list with an item for each parameter."""


class _Kind(enum.Enum):
    """How a parameter is treated. The values are the names of the groups."""

    DECAY = "decay"
    NO_DECAY = "no_decay"
    BIAS = "bias"


@dataclass
class _Entry:
    """One parameter of the model.

    A tied parameter has several names. Its `owner` is the first module that has it.
    """

    parameter: nn.Parameter
    shape: Sequence[int]
    owner: nn.Module
    names: list[str]


def param_groups(
    model: nn.Module,
    weight_decay: float,
    *,
    no_decay: Iterable[str] = (),
    layer_decay: float | None = None,
) -> list[dict[str, Any]]:
    """Split a model's parameters into a group that decays and one that does not.

    Biases, normalization weights and other vectors do not decay. Frozen parameters and empty
    groups are left out, and a tied parameter appears once. Each group has a ``name`` and lists
    its ``param_names``.

    Args:
        model: The model, with its parameters already frozen as they will be in training.
        weight_decay: Decay of the matrices, kernels and embeddings.
        no_decay: Further parameters to exempt. A pattern matches any part of a name and may hold
            the wildcards ``*``, ``?`` and ``[0-9]``. One that matches nothing raises.
        layer_decay: Gives each layer this multiple of the learning rate of the layer above it,
            through ``lr_ratio``, which only leanstep's optimizers read.

    Examples:
        >>> import torch, leanstep
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        >>> [(group["name"], group["param_names"]) for group in leanstep.param_groups(model, 0.1)]
        [('decay', ['0.weight']), ('no_decay', ['0.bias', '1.weight', '1.bias'])]
    """
    return _make_groups(model, weight_decay, no_decay, layer_decay, separate_biases=False)


def create_optimizer(
    model: nn.Module,
    name: OptimizerName = "adamw",
    *,
    no_decay: Iterable[str] = (),
    layer_decay: float | None = None,
    **options: Any,
) -> Optimizer:
    """Build an optimizer over the groups of `param_groups`.

    LAMB gets a third group: biases go without the trust ratio, which would hold a bias that
    starts at zero near zero. Muon gets the hidden matrices, and AdamW groups for the rest.

    Args:
        model: The model to train.
        name: That of a class, such as ``"adamw"``, ``"muon"`` or ``"sgd"``, in any case. A
            subclass of `Optimizer` is given as it is, or as ``"package.module.Class"``.
        no_decay: As in `param_groups`.
        layer_decay: As in `param_groups`. It multiplies ``lr_ratio``.
        **options: The optimizer's own, with its own defaults, ``weight_decay`` included.

    Examples:
        >>> import torch, leanstep
        >>> opt = leanstep.create_optimizer(torch.nn.Linear(4, 4), "lamb", lr=2e-3, moments="int8")
    """
    optimizer_class = find_optimizer(name)
    groups = _make_groups(
        model,
        options.get("weight_decay", _default_decay(optimizer_class)),
        no_decay,
        layer_decay,
        separate_biases=_has_trust_ratio(optimizer_class),
    )
    if "lr_ratio" in options:
        _fold_lr_ratio(groups, options.pop("lr_ratio"))
    return built(name, groups, options, model)


def _default_decay(optimizer_class: Callable[..., Optimizer]) -> Any:
    """The default of the class's `weight_decay`, or 0 if it has none."""
    argument = inspect.signature(optimizer_class).parameters.get("weight_decay")
    if argument is None or argument.default is argument.empty:
        return 0.0
    return argument.default


def _has_trust_ratio(optimizer_class: Any) -> bool:
    """Whether the class is LAMB or a subclass of it."""
    return family_of_class(class_name(optimizer_class)) == "lamb"


def built(
    name: OptimizerName,
    groups: list[dict[str, Any]],
    options: dict[str, Any],
    model: nn.Module | None,
    instance: Optimizer | None = None,
    needs_routes: bool = True,
) -> Optimizer:
    """Build the optimizer `name` over `groups`, or initialize `instance` as one.

    A class that treats a model's parts differently, as Muon does, has a method `_routed`, which
    divides the groups first if that `needs_routes`.
    """
    optimizer_class: Any = find_optimizer(name)
    options = implied_options(name) | options
    routes = None
    if needs_routes and hasattr(optimizer_class, "_routed"):
        groups, routes = optimizer_class._routed(model, groups, options)
    if instance is None:
        optimizer = optimizer_class(groups, **options)
    else:
        optimizer = instance
        optimizer_class.__init__(optimizer, groups, **options)
    if routes is not None:
        optimizer._routes = routes
    return cast(Optimizer, optimizer)


def divided(
    groups: list[dict[str, Any]], options_by_param: Mapping[Any, dict[str, Any]]
) -> list[dict[str, Any]]:
    """Split each group into parts whose parameters need the same options, and set those."""
    parts: dict[tuple[object, ...], dict[str, Any]] = {}
    for index, group in enumerate(groups):
        list_keys = [key for key in LISTS_OF_A_GROUP if isinstance(group.get(key), list)]
        for position, param in enumerate(group["params"]):
            options = options_by_param[param]
            part_id = (index, *options.items())
            if part_id not in parts:
                empty_lists: dict[str, Any] = {key: [] for key in list_keys}
                parts[part_id] = {**group, **options, **empty_lists}
            for key in list_keys:
                parts[part_id][key].append(group[key][position])
    return list(parts.values())


def _fold_lr_ratio(groups: list[dict[str, Any]], lr_ratio: object) -> None:
    """Multiply the user's `lr_ratio` into each group's, which would otherwise override it."""
    for group in groups:
        layer_ratio = group.get("lr_ratio", 1.0)
        if callable(lr_ratio):
            group["lr_ratio"] = [layer_ratio * lr_ratio(weight) for weight in group["params"]]
        elif isinstance(lr_ratio, int | float):
            group["lr_ratio"] = layer_ratio * lr_ratio
        else:
            raise TypeError(
                "create_optimizer regroups the parameters, so lr_ratio must be a number or a "
                f"function of the parameter, not {type(lr_ratio).__name__}"
            )


def _make_groups(
    model: nn.Module,
    weight_decay: float,
    no_decay: Iterable[str],
    layer_decay: float | None,
    *,
    separate_biases: bool,
) -> list[dict[str, Any]]:
    """One group for each depth and `_Kind` that has trainable parameters, in that order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model itself, a torch.nn.Module, not {type(model).__name__}")
    if not 0 <= weight_decay < math.inf:
        raise ValueError(f"weight_decay must be finite and at least 0, got {weight_decay}")
    if layer_decay is not None and not 0 < layer_decay <= 1:
        raise ValueError(f"layer_decay must be above 0 and at most 1, got {layer_decay}")
    entries = _list_entries(model)
    if not any(entry.parameter.requires_grad for entry in entries):
        raise ValueError("the model has no parameter with requires_grad=True")
    exempt = _matching_names(no_decay, [name for entry in entries for name in entry.names])
    layers = [] if layer_decay is None else _find_layers(model)

    groups: dict[tuple[int, _Kind], dict[str, Any]] = {}
    for entry, depth in zip(entries, _depths(entries, layers), strict=True):
        if not entry.parameter.requires_grad:
            continue
        kind = _classify(entry, exempt)
        if kind is _Kind.BIAS and not separate_biases:
            kind = _Kind.NO_DECAY
        group = groups.setdefault((depth, kind), {"params": [], "param_names": []})
        group["params"].append(entry.parameter)
        group["param_names"].append(entry.names[0])

    for (depth, kind), group in groups.items():
        group["name"] = kind.value
        group["weight_decay"] = weight_decay if kind is _Kind.DECAY else 0.0
        if kind is _Kind.BIAS:
            group["max_weight_norm"] = 0.0
        if layer_decay is not None:
            group["name"] = f"layer_{depth}_{kind.value}"
            group["lr_ratio"] = layer_decay ** (len(layers) + 1 - depth)
    order = sorted(groups, key=lambda key: (key[0], list(_Kind).index(key[1])))
    return [groups[key] for key in order]


def _list_entries(model: nn.Module) -> list[_Entry]:
    entries: dict[int, _Entry] = {}
    shapes = whole_shapes(model)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(
            prefix, recurse=False, remove_duplicate=False
        ):
            entry = _Entry(parameter, shapes[parameter], module, [])
            entries.setdefault(id(parameter), entry).names.append(name)
    return list(entries.values())


def _matching_names(patterns: Iterable[str], names: list[str]) -> set[str]:
    """The `names` that any of the `no_decay` patterns matches. Each pattern must match one."""
    if isinstance(patterns, str):
        patterns = [patterns]
    matched: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise ValueError(f"a no_decay pattern must be a non-empty string, got {pattern!r}")
        matches = [name for name in names if fnmatch.fnmatchcase(name, f"*{pattern}*")]
        if not matches:
            raise ValueError(
                f"the no_decay pattern {pattern!r} matches no parameter; "
                f"the model's names run from {names[0]!r} to {names[-1]!r}"
            )
        matched.update(matches)
    return matched


def _classify(entry: _Entry, exempt: set[str]) -> _Kind:
    if _is_bias(entry.names[0]):
        return _Kind.BIAS
    decays = is_matrix(entry.names[0], entry.shape, entry.owner)
    return _Kind.DECAY if decays and not exempt.intersection(entry.names) else _Kind.NO_DECAY


def _is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2].split("_")


def is_matrix(name: str, shape: Sequence[int], owner: nn.Module) -> bool:
    """Whether a parameter is a linear map or an embedding, and no bias, gain or other vector."""
    if _is_bias(name) or len(shape) <= 1:
        return False
    if _declares(owner, _LINEAR_MAP_ATTRIBUTES):
        return True
    # Gains are often shaped for broadcasting, as (1, C, 1, 1), or span several axes.
    is_vector = sum(size > 1 for size in shape) <= 1
    is_norm = _declares(owner, _NORM_ATTRIBUTES) and not _is_composite(owner)
    return not (is_vector or is_norm)


def _declares(module: nn.Module, attributes: tuple[str, ...]) -> bool:
    return any(hasattr(module, attribute) for attribute in attributes)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks: the composite members of its ModuleLists and Sequentials.

    This counts depth and sizes, so any parameter makes a module count. Muon's `Structure.blocks`
    asks another question, which linear maps are hidden ones, and also finds blocks outside lists.
    """
    return _in_stacks(model, _is_composite)


def _is_composite(module: nn.Module) -> bool:
    return any(map(_has_parameters, module.children()))


def _in_stacks(module: nn.Module, is_layer: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The members of the outermost ModuleLists and Sequentials whose members are all layers.

    Modules without parameters are ignored.
    """
    children = [child for child in module.children() if _has_parameters(child)]
    if isinstance(module, nn.ModuleList | nn.Sequential) and all(map(is_layer, children)):
        return children
    return [layer for child in children for layer in _in_stacks(child, is_layer)]


def _find_layers(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks or, if it is a plain chain such as an MLP, its single layers."""
    layers = find_blocks(model) or _in_stacks(model, _has_parameters)
    if not layers:
        raise ValueError(
            "layer_decay needs a model whose layers are in a torch.nn.ModuleList or Sequential; "
            "for another, pass lr_ratio a function of the parameter"
        )
    return list(dict.fromkeys(layers))


def _depths(entries: list[_Entry], layers: list[nn.Module]) -> list[int]:
    """The depth of each entry: 0 before the N layers, 1 to N in them, and N + 1 after them.

    A parameter that several layers share has the depth of the first. One that is declared between
    two layers has the depth of the earlier.
    """
    depth_by_id: dict[int, int] = {}
    for depth, layer in enumerate(layers, 1):
        for parameter in layer.parameters():
            depth_by_id.setdefault(id(parameter), depth)
    depths = []
    deepest = 0  # of the layers that were declared so far
    for entry in entries:
        if id(entry.parameter) in depth_by_id:
            depth = depth_by_id[id(entry.parameter)]
            deepest = max(deepest, depth)
        elif hasattr(entry.owner, "num_embeddings"):  # an input, wherever it was declared
            depth = 0
        elif layers and deepest == len(layers):
            depth = deepest + 1
        else:
            depth = deepest
        depths.append(depth)
    return depths
