"""A model's linear maps and repeated blocks, read from its modules without running it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_STACKS = (nn.ModuleList, nn.Sequential)
_CONTAINERS = (*_STACKS, nn.ModuleDict)
_WIDTH_ATTRIBUTES = (
    ("in_features", "out_features"),
    ("in1_features", "out_features"),
    ("in_channels", "out_channels"),
    ("nx", "nf"),  # transformers' Conv1D
)
_WEIGHT = re.compile(r"(\w+_)?weight(_\w+)?")


class Map(NamedTuple):
    """A linear map: a module whose weights multiply its input.

    PEFT's adapters count as part of the map that they adapt.
    """

    module: nn.Module
    input_width: int
    output_width: int

    def may_feed(self, other: Map) -> bool:
        """Whether this map's output has a width that `other` could take as its input."""
        if is_convolution(self.module) and not is_convolution(other.module):
            # The convolution's positions may be flattened on the way.
            return other.input_width % max(1, self.output_width) == 0
        return other.input_width == self.output_width


def is_convolution(module: nn.Module) -> bool:
    return "kernel_size" in vars(module)


def is_weight(name: str) -> bool:
    return bool(_WEIGHT.fullmatch(name))


def holds_experts(name: str, module: nn.Module) -> bool:
    return "expert" in f"{name} {type(module).__name__}".lower()


def widths(module: nn.Module) -> tuple[int, int] | None:
    """The widths of the module's input and output, or None if it is no linear map."""
    attributes = vars(module)  # not getattr, which wrappers pass on to the module that they wrap
    base_layer = attributes["_modules"].get("base_layer")
    if isinstance(base_layer, nn.Module):
        return widths(base_layer)
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim, module.embed_dim
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        output_width = attributes.get("proj_size") or module.hidden_size
        directions = 2 if attributes.get("bidirectional") else 1
        return module.input_size, output_width * directions
    names = [
        *attributes,
        *attributes["_parameters"],
        *attributes["_buffers"],
        *attributes["_modules"].get("parametrizations", ()),
    ]
    if any(map(is_weight, names)) or "qweight" in names:
        for input_name, output_name in _WIDTH_ATTRIBUTES:
            if all(isinstance(attributes.get(name), int) for name in (input_name, output_name)):
                return attributes[input_name], attributes[output_name]
    weight = attributes["_parameters"].get("weight")
    if type(module).__name__.endswith("Linear") and weight is not None and weight.dim() == 2:
        return weight.shape[1], weight.shape[0]
    return None


class Structure:
    """Where a model's linear maps are, and which of its modules are blocks."""

    def __init__(self, model: nn.Module) -> None:
        self.maps: dict[nn.Module, list[Map]] = {}
        """The maps within each module, in the order of their declaration."""
        self.chained: set[nn.Module] = set()
        """The maps that a Sequential runs before a further map."""
        self._collect(model)
        self.input_widths = {map_.input_width for map_ in self.maps[model]}
        self.network = self._unwrapped(model)
        """The model without its wrappers."""

    def _unwrapped(self, model: nn.Module) -> nn.Module:
        """Descend while a single child holds all the maps.

        Otherwise a wrapper, whatever its kind, would make the whole network look like one block.
        """
        parts = self.parts(model)
        if len(parts) == 1 and not self._is_only_block(parts[0], model):
            return self._unwrapped(parts[0])
        return model

    def _is_only_block(self, part: nn.Module, parent: nn.Module) -> bool:
        """Whether the only part of `parent` is a block or a map, and not a wrapped network."""
        is_layer = isinstance(part, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        is_listed = isinstance(parent, nn.ModuleList) and not self.has_stack(part)
        return is_layer or is_listed or self.is_map(part)

    def _collect(self, module: nn.Module) -> list[Map]:
        """Fill in `maps` and `chained` for a module and all below it, and return its maps."""
        if module in self.maps:
            return self.maps[module]
        maps = []
        if module_widths := widths(module):
            maps.append(Map(module, *module_widths))
        else:
            for child in module.children():
                maps += self._collect(child)
        self.maps[module] = maps
        if isinstance(module, nn.Sequential):
            for part in self.parts(module)[:-1]:
                self.chained.update(map_.module for map_ in self.maps[part])
        return maps

    def is_map(self, module: nn.Module) -> bool:
        maps = self.maps[module]
        return bool(maps) and maps[0].module is module

    def parts(self, module: nn.Module) -> list[nn.Module]:
        """The module's children that are or hold a map. A map itself has no parts."""
        if self.is_map(module):
            return []
        return [child for child in module.children() if self.maps[child]]

    def blocks(self, module: nn.Module) -> Iterator[nn.Module]:
        """Yield the outermost composite modules below `module` that are repeated, or could be."""
        parts = self.parts(module)
        type_counts = Counter(map(type, parts))
        is_stack = isinstance(module, _STACKS) and not any(map(self.is_map, parts))
        for part in parts:
            if self.is_map(part):
                if isinstance(part, nn.MultiheadAttention | nn.RNNBase):  # each is a whole layer
                    yield part
                continue
            is_repeated = type_counts[type(part)] > 1
            if is_stack or (is_repeated and isinstance(module, _CONTAINERS)):
                is_block = True
            elif self.has_stack(part):
                is_block = False
            else:
                is_block = is_repeated or self._looks_residual(part, is_last=part is parts[-1])
            if is_block:
                yield part
            else:
                yield from self.blocks(part)

    def has_stack(self, module: nn.Module) -> bool:
        """Whether the module is or holds a container whose parts are all composite modules."""
        parts = self.parts(module)
        if not parts:
            return False
        if isinstance(module, _CONTAINERS) and not any(map(self.is_map, parts)):
            return True
        return any(map(self.has_stack, parts))

    def _looks_residual(self, part: nn.Module, is_last: bool) -> bool:
        """Whether `part` looks like an attention or feed-forward layer that keeps its width.

        A pair of maps that is square, or that comes last, does not count, since it may be a head.
        """
        maps = self.maps[part]
        first = maps[0]
        is_attention = len(maps) > 3 or isinstance(first.module, nn.MultiheadAttention)
        is_feed_forward = first.output_width > first.input_width and not is_last
        return (is_attention or is_feed_forward) and first.input_width == maps[-1].output_width
