"""Finds which of a model's parameters are hidden matrices, and so go to Muon.

A parameter that is in doubt goes to AdamW. Only what a module is and where it sits count, so the
names of the modules around it do not change the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

from leanstep._algorithms.muon.maps import (
    Structure,
    holds_experts,
    is_convolution,
    is_weight,
    widths,
)
from leanstep._frameworks.checks import whole_shapes
from leanstep._optimizer.groups import LISTS_OF_A_GROUP, is_matrix
from leanstep._step.settings import Group

_UNSURE = "may be an input or output of the model"
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # of transformers, and of timm


class Route(NamedTuple):
    """The algorithm that a parameter gets, and the reason to show to the user."""

    name: str
    algorithm: str
    reason: str
    stacked: bool | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The options that the parameter's group needs."""
        options: dict[str, Any] = {"algorithm": self.algorithm}
        if self.stacked is not None:
            options["stacked"] = self.stacked
        return options


def find_routes(model: nn.Module) -> dict[nn.Parameter, Route]:
    """The route of each parameter.

    A tied weight has its first name, and goes to Muon only if it would do so under all its names.
    """
    structure = Structure(model)
    shapes = whole_shapes(model)
    choices = {}
    for module, choice in _choices_by_position(model, structure):
        for inner in module.modules():
            choices[inner] = choice
    routes: dict[nn.Parameter, Route] = {}
    for path, param in model.named_parameters(remove_duplicate=False):
        route = _route_at(model, path, tuple(shapes[param]), choices)
        earlier = routes.get(param)
        if earlier is None:
            routes[param] = route
        elif earlier.algorithm == "muon" and route.algorithm != "muon":
            routes[param] = route._replace(name=earlier.name)
    return routes


def _route_at(
    model: nn.Module, path: str, shape: tuple[int, ...], choices: dict[nn.Module, tuple[str, str]]
) -> Route:
    """The route of the parameter at `path`, given the choice for each module by its position."""
    owner_path, name = _owner_and_name(path)
    owner = model.get_submodule(owner_path)
    is_stack = len(shape) == 3 and holds_experts(owner_path.rpartition(".")[2], owner)
    if not is_matrix(name, shape, owner) or sum(size > 1 for size in shape) < 2:
        return Route(path, "adamw", "a bias, gain or other vector")
    if "num_embeddings" in vars(owner):
        return Route(path, "adamw", "an embedding")
    if not (is_stack or (widths(owner) and is_weight(name))):
        return Route(path, "adamw", "not the weight of a linear map")
    if is_convolution(owner) and vars(owner).get("groups") == owner.in_channels != 1:
        return Route(path, "adamw", "a separate filter for each channel")
    # Every linear map has a choice, so a parameter without one is a stack.
    algorithm, reason = choices.get(owner, ("muon", "a stack of experts"))
    stacked = None
    if algorithm == "muon" and len(shape) > 2:
        stacked = is_stack and not widths(owner)
    return Route(path, algorithm, reason, stacked)


def _owner_and_name(path: str) -> tuple[str, str]:
    """The path of the module that uses a parameter, and that module's name for it.

    For "fc.parametrizations.weight.original", those are "fc" and "weight".
    """
    owner_path, _, name = path.rpartition(".")
    # The leading dot lets this find a parametrization of the model itself.
    dotted_path, _, parametrized_name = f".{owner_path}".partition(".parametrizations.")
    return dotted_path[1:], parametrized_name or name


def rerouted(groups: list[Group], saved: list[Group], lists: list[list[Any]]) -> list[Group]:
    """The parameters of `groups`, regrouped as in the `saved` groups if any route differs there.

    `lists` has the parameters of each saved group. If they are not just those of `groups`, or if
    they are grouped alike already, the result is `groups` itself.
    """
    places: dict[int, tuple[Group, int]] = {}
    for group in groups:
        for position, param in enumerate(group["params"]):
            places[id(param)] = group, position
    saved_ids = [id(param) for params in lists for param in params]
    if not all(lists) or sorted(places) != sorted(saved_ids):
        return groups
    if not _any_route_differs(saved, lists, places):
        return groups
    if [set(params) for params in lists] == [set(group["params"]) for group in groups]:
        return groups
    return [_group_of([places[id(param)] for param in params]) for params in lists]


def _any_route_differs(
    saved: list[Group], lists: list[list[Any]], places: dict[int, tuple[Group, int]]
) -> bool:
    for saved_group, params in zip(saved, lists, strict=True):
        for param in params:
            group, _ = places[id(param)]
            for key in ("algorithm", "stacked"):
                if saved_group.get(key, group[key]) != group[key]:
                    return True
    return False


def _group_of(members: list[tuple[Group, int]]) -> Group:
    """A new group of `members`, each given by its group and position, with the first's options."""
    first_group, _ = members[0]
    result = dict(first_group)
    for key in LISTS_OF_A_GROUP:
        if isinstance(first_group.get(key), list):
            result[key] = [group[key][position] for group, position in members]
    return result


def _choices_by_position(
    model: nn.Module, structure: Structure
) -> Iterator[tuple[nn.Module, tuple[str, str]]]:
    """Yield modules, each with the algorithm for all within it and the reason for that.

    A later choice overrules an earlier one.
    """
    blocks = list(structure.blocks(structure.network))
    for map_ in structure.maps[model]:
        yield map_.module, ("adamw", _UNSURE)
    for module in _feeding_maps(model, structure, blocks):
        yield module, ("muon", "feeds a later linear map")
    for block in blocks:
        yield block, ("muon", "in a block")
        last = structure.maps[block][-1].module
        is_head = _may_be_head(block, structure) and not _may_be_head(blocks[0], structure)
        if is_head and last not in structure.chained:
            yield last, ("adamw", _UNSURE)
        for module in _dead_ends(block, structure):
            yield module, ("adamw", "an output, which no map takes")
    for module in model.modules():
        for head in _declared_heads(module):
            yield head, ("adamw", "the head that the model declares")
        for router in _routers(module, structure):
            yield router, ("adamw", "a router of experts")


def _declared_heads(module: nn.Module) -> Iterator[nn.Module]:
    for name in _HEAD_GETTERS:
        getter = getattr(module, name, None)
        if callable(getter):
            head = getter()
            if isinstance(head, nn.Module):
                yield head


def _routers(module: nn.Module, structure: Structure) -> Iterator[nn.Module]:
    """Yield the children of `module` that choose among its experts.

    A gate is a router only beside experts: in a feed-forward layer it is a hidden matrix.
    """
    children = list(module.named_children())
    if not any(holds_experts(name, child) for name, child in children):
        return
    for name, child in children:
        is_small = len(structure.maps.get(child, ())) <= 2
        if is_small and name.endswith(("gate", "gating", "router")):
            yield child


def _feeding_maps(
    model: nn.Module, structure: Structure, blocks: list[nn.Module]
) -> Iterator[nn.Module]:
    """Yield the maps that are known to feed another map.

    Maps before the model's first block are left out, since they are its inputs.
    """
    maps = structure.maps[model]
    start = maps.index(structure.maps[blocks[0]][0]) if blocks else 0
    numbered = set()  # modules with names such as "fc1"
    activated = set()  # modules that are declared just before an activation
    for parent in model.modules():
        for name, child in parent.named_children():
            if name[-1].isdigit():
                numbered.add(child)
        for child, sibling in pairwise(parent.children()):
            if "activation" in type(sibling).__module__ and not widths(sibling):
                activated.add(child)
    for map_, following in pairwise(maps[start:]):
        # A square map may equally be a head beside the next map, on the same input.
        is_square = map_.input_width == map_.output_width
        is_in_plain_chain = not blocks and (not is_square or map_.module in numbered)
        is_inner = map_.may_feed(following) and (is_in_plain_chain or map_.module in activated)
        if is_inner or map_.module in structure.chained:
            yield map_.module


def _dead_ends(block: nn.Module, structure: Structure) -> Iterator[nn.Module]:
    """Yield the maps at the end of `block` whose output has a width that no map takes.

    Heads and whole networks may be repeated too, and so look like blocks. They end in such maps.
    """
    is_flat = _is_flat(block, structure)
    if not (is_flat or structure.has_stack(block)):
        return
    in_inner_block: set[nn.Module] = set()
    if not is_flat:
        for inner in structure.blocks(block):
            in_inner_block.update(map_.module for map_ in structure.maps[inner])
    for map_ in reversed(structure.maps[block]):
        is_taken = map_.output_width in structure.input_widths or map_.module in structure.chained
        if is_taken or map_.module in in_inner_block:
            return
        yield map_.module


def _may_be_head(block: nn.Module, structure: Structure) -> bool:
    is_short = isinstance(block, nn.Sequential) or len(structure.maps[block]) <= 2
    return is_short and _is_flat(block, structure)


def _is_flat(module: nn.Module, structure: Structure) -> bool:
    """Whether the module holds all its maps directly, or in Sequentials. A map is not flat."""
    if structure.is_map(module):
        return False
    return all(
        structure.is_map(part) or (isinstance(part, nn.Sequential) and _is_flat(part, structure))
        for part in structure.parts(module)
    )
