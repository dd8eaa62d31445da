"""Which of a model's parameters are hidden matrices, and so are Muon's. In doubt, none is.

Only what a module is and where it sits count, so no outer name changes the result.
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
from leanstep._optimizer.groups import LISTS_OF_A_GROUP, is_matrix
from leanstep._step.settings import Group
from leanstep._torch.private import whole_shapes

_UNSURE = "may be an input or output of the model"
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # of transformers, and of timm


class Route(NamedTuple):
    name: str
    algorithm: str
    reason: str
    stacked: bool | None = None

    @property
    def options(self) -> dict[str, Any]:
        own = {"algorithm": self.algorithm, "stacked": self.stacked}
        return {key: value for key, value in own.items() if value is not None}


def find_routes(model: nn.Module) -> dict[nn.Parameter, Route]:
    """A tied weight is Muon's only if it is so in all its places."""
    structure, shapes = Structure(model), whole_shapes(model)
    places = {inner: x for module, x in _places(model, structure) for inner in module.modules()}
    routes: dict[nn.Parameter, Route] = {}
    for path, param in model.named_parameters(remove_duplicate=False):
        prefix, _, name = path.rpartition(".")
        prefix, _, parametrized = f".{prefix}".partition(".parametrizations.")
        owner, name, shape = model.get_submodule(prefix[1:]), parametrized or name, shapes[param]
        is_stack = len(shape) == 3 and holds_experts(prefix.rpartition(".")[2], owner)
        algorithm, reason = places.get(owner, ("muon", "a stack of experts"))
        if not is_matrix(name, shape, owner) or sum(size > 1 for size in shape) < 2:
            algorithm, reason = "adamw", "a bias, gain or other vector"
        elif "num_embeddings" in vars(owner):
            algorithm, reason = "adamw", "an embedding"
        elif not (is_stack or (widths(owner) and is_weight(name))):
            algorithm, reason = "adamw", "not the weight of a linear map"
        elif is_convolution(owner) and vars(owner).get("groups") == owner.in_channels != 1:
            algorithm, reason = "adamw", "a separate filter for each channel"
        stacked = is_stack and not widths(owner) if algorithm == "muon" and len(shape) > 2 else None
        if param not in routes or algorithm != routes[param].algorithm == "muon":
            first_name = routes[param].name if param in routes else path
            routes[param] = Route(first_name, algorithm, reason, stacked)
    return routes


def rerouted(groups: list[Group], saved: list[Group], lists: list[list[Any]]) -> list[Group]:
    """`groups` divided like `saved`, which have the parameters in `lists`, if any route differs."""
    places = {id(p): (group, n) for group in groups for n, p in enumerate(group["params"])}
    if not all(lists) or sorted(places) != sorted(id(p) for own in lists for p in own):
        return groups
    is_other = (
        group.get(key, places[id(param)][0][key]) != places[id(param)][0][key]
        for group, own in zip(saved, lists, strict=True)
        for param in own
        for key in ("algorithm", "stacked")
    )
    if not any(is_other) or [{*x} for x in lists] == [{*group["params"]} for group in groups]:
        return groups
    result = []
    for own in ([places[id(param)] for param in listed] for listed in lists):
        keys = [key for key in LISTS_OF_A_GROUP if isinstance(own[0][0].get(key), list)]
        result.append(own[0][0] | {key: [group[key][n] for group, n in own] for key in keys})
    return result


def _places(model: nn.Module, structure: Structure) -> Iterator[tuple[nn.Module, tuple[str, str]]]:
    """The algorithm and the reason for all within a module. Later ones overrule earlier ones."""
    blocks = list(structure.blocks(structure.network))
    for map_ in structure.maps[model]:
        yield map_.module, ("adamw", _UNSURE)
    for module in _between_maps(model, structure, blocks):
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
        for getter in (getattr(module, name, None) for name in _HEAD_GETTERS):
            if callable(getter) and isinstance(head := getter(), nn.Module):
                yield head, ("adamw", "the head that the model declares")
        children = dict(module.named_children())
        # A gate is a router only beside experts: in a feed-forward layer it is a hidden matrix.
        if any(holds_experts(*child) for child in children.items()):
            for name, child in children.items():
                is_small = len(structure.maps.get(child, ())) <= 2
                if is_small and name.endswith(("gate", "gating", "router")):
                    yield child, ("adamw", "a router of experts")


def _between_maps(
    model: nn.Module, structure: Structure, blocks: list[nn.Module]
) -> Iterator[nn.Module]:
    """Those that are known to feed another. Before a model's first block lie its inputs."""
    maps = structure.maps[model]
    start = maps.index(structure.maps[blocks[0]][0]) if blocks else 0
    activated, numbered = set(), set()
    for parent in model.modules():
        numbered |= {child for name, child in parent.named_children() if name[-1].isdigit()}
        activated |= {
            child
            for child, following in pairwise(parent.children())
            if "activation" in type(following).__module__ and not widths(following)
        }
    for map_, following in pairwise(maps[start:]):
        # A square map may equally be a head beside the next one, on the same input.
        is_plain = not blocks and (map_.takes != map_.gives or map_.module in numbered)
        is_inner = map_.may_feed(following) and (is_plain or map_.module in activated)
        if is_inner or map_.module in structure.chained:
            yield map_.module


def _dead_ends(block: nn.Module, structure: Structure) -> Iterator[nn.Module]:
    """Heads and whole networks may be repeated too. They end in widths that nothing takes."""
    inner = {x.module for part in structure.blocks(block) for x in structure.maps[part]}
    if _is_flat(block, structure) or structure.has_stack(block):
        for map_ in reversed(structure.maps[block]):
            is_taken = map_.gives in structure.widths_taken or map_.module in structure.chained
            if is_taken or (map_.module in inner and not _is_flat(block, structure)):
                return
            yield map_.module


def _may_be_head(block: nn.Module, structure: Structure) -> bool:
    is_short = isinstance(block, nn.Sequential) or len(structure.maps[block]) <= 2
    return is_short and _is_flat(block, structure)


def _is_flat(module: nn.Module, structure: Structure) -> bool:
    """Whether it holds its maps itself, or in Sequentials."""
    return not structure.is_map(module) and all(
        structure.is_map(part) or (isinstance(part, nn.Sequential) and _is_flat(part, structure))
        for part in structure.parts(module)
    )
