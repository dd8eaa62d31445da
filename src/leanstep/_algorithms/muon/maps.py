"""A model's linear maps and repeated blocks, read from its modules without running it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_STACKS = (nn.ModuleList, nn.Sequential)
_WIDTHS = (
    ("in_features", "out_features"),
    ("in1_features", "out_features"),
    ("in_channels", "out_channels"),
    ("nx", "nf"),  # transformers' Conv1D
)
_WEIGHT = re.compile(r"(\w+_)?weight(_\w+)?")


class Map(NamedTuple):
    """A module whose weights multiply its input. PEFT's adapters count as part of theirs."""

    module: nn.Module
    takes: int
    gives: int

    def may_feed(self, other: Map) -> bool:
        """A convolution's positions may be flattened on the way."""
        is_flattened = is_convolution(self.module) and not is_convolution(other.module)
        return other.takes % max(1, self.gives) == 0 if is_flattened else other.takes == self.gives


def is_convolution(module: nn.Module) -> bool:
    return "kernel_size" in vars(module)


def is_weight(name: str) -> bool:
    return bool(_WEIGHT.fullmatch(name))


def holds_experts(name: str, module: nn.Module) -> bool:
    return "expert" in f"{name} {type(module).__name__}".lower()


def widths(module: nn.Module) -> tuple[int, int] | None:
    """Those of its input and output, if it is a linear map."""
    own = vars(module)  # wrappers pass other attributes on to what they wrap
    if isinstance(base := own["_modules"].get("base_layer"), nn.Module):
        return widths(base)
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim, module.embed_dim
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        gives = own.get("proj_size") or module.hidden_size
        return module.input_size, gives * (1 + own.get("bidirectional", False))
    names = [
        *own,
        *own["_parameters"],
        *own["_buffers"],
        *own["_modules"].get("parametrizations", ()),
    ]
    for pair in _WIDTHS if any(map(is_weight, names)) or "qweight" in names else ():
        if all(isinstance(own.get(name), int) for name in pair):
            return own[pair[0]], own[pair[1]]
    weight = own["_parameters"].get("weight")
    if type(module).__name__.endswith("Linear") and weight is not None and weight.dim() == 2:
        return weight.shape[1], weight.shape[0]
    return None


class Structure:
    """`maps` has those within each module, in the order of their declaration."""

    def __init__(self, model: nn.Module) -> None:
        self.maps: dict[nn.Module, list[Map]] = {}
        self.chained: set[nn.Module] = set()
        """The maps that a Sequential runs before a further one."""
        self._collect(model)
        self.widths_taken = {map_.takes for map_ in self.maps[model]}
        # A wrapper, whatever its kind, must not make the whole network look like one block.
        while len(parts := self.parts(model)) == 1 and not self._is_only_block(parts[0], model):
            model = parts[0]
        self.network = model

    def _is_only_block(self, part: nn.Module, parent: nn.Module) -> bool:
        is_layer = isinstance(part, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        is_listed = isinstance(parent, nn.ModuleList) and not self.has_stack(part)
        return is_layer or is_listed or self.is_map(part)

    def _collect(self, module: nn.Module) -> list[Map]:
        if module not in self.maps:
            own = widths(module)
            inner = [] if own else [self._collect(child) for child in module.children()]
            self.maps[module] = [Map(module, *own)] if own else [x for maps in inner for x in maps]
            if isinstance(module, nn.Sequential):
                self.chained |= {
                    x.module for part in self.parts(module)[:-1] for x in self.maps[part]
                }
        return self.maps[module]

    def is_map(self, module: nn.Module) -> bool:
        return any(x.module is module for x in self.maps[module][:1])

    def parts(self, module: nn.Module) -> list[nn.Module]:
        """Its children that hold a map."""
        return [] if self.is_map(module) else [x for x in module.children() if self.maps[x]]

    def blocks(self, module: nn.Module) -> Iterator[nn.Module]:
        """The outermost composite modules below it that are repeated, or could be."""
        parts = self.parts(module)
        kinds = Counter(map(type, parts))
        is_stack = isinstance(module, _STACKS) and not any(map(self.is_map, parts))
        for part in parts:
            is_repeated = kinds[type(part)] > 1
            if self.is_map(part):
                yield from [part] * isinstance(part, nn.MultiheadAttention | nn.RNNBase)
            elif (
                is_stack
                or (is_repeated and isinstance(module, (*_STACKS, nn.ModuleDict)))
                or (
                    not self.has_stack(part)
                    and (is_repeated or self._keeps_width(part, part is parts[-1]))
                )
            ):
                yield part
            else:
                yield from self.blocks(part)

    def has_stack(self, module: nn.Module) -> bool:
        parts = self.parts(module)
        is_stack = isinstance(module, (*_STACKS, nn.ModuleDict)) and not any(
            map(self.is_map, parts)
        )
        return bool(parts) and (is_stack or any(map(self.has_stack, parts)))

    def _keeps_width(self, part: nn.Module, is_last: bool) -> bool:
        """As a residual layer does. A pair of maps that is square, or comes last, may be a head."""
        maps = self.maps[part]
        attends = len(maps) > 3 or isinstance(maps[0].module, nn.MultiheadAttention)
        is_layer = attends or (maps[0].gives > maps[0].takes and not is_last)
        return is_layer and maps[0].takes == maps[-1].gives
