"""Which formats a parameter's declared state gets, and the tensors that follow from them.

For its scales, a parameter is seen as rows: (dim 0, everything else), or a single row if it has
fewer than two dimensions. Blocks never cross a row, so scales shard along dim 0 as the weight does.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch

from leanstep._formats.factored import FACTORS, Estimate
from leanstep._formats.moments import FORMATS, FP32, FP64, WEIGHT_CODECS, Codec, Linear, rough_root
from leanstep._formats.noise import Noise
from leanstep._formats.weights import RESIDUAL_DTYPES, WeightFormat
from leanstep._ir.rule import Observer, Rule, declared
from leanstep._ir.state import FACTORED, FORMATS_BY_PRECISION, Extent, State, divisor_of, is_second
from leanstep._ir.values import Buffer, Storage, Type, Value


def as_rows(shape: Sequence[int]) -> tuple[int, int]:
    """The number and the length of a tensor's rows."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def scale_key(key: str) -> str:
    return f"{key}_scale"


@cache
def keys_of(state: State) -> tuple[str, ...]:
    """Every key under which a declaration may be stored, in any format."""
    keys = [state.key]
    if state.per == "element":
        keys.append(scale_key(state.key))
    if FACTORED in state.formats and is_second(state):
        keys += [part.key for part in FACTORS.parts(state)]
    return tuple(keys)


class Slot(NamedTuple):
    """One tensor of a parameter's state that is sharded with the parameter."""

    buffer: Buffer
    dtype: torch.dtype
    averaged_dims: tuple[int, ...] = ()
    """For state of each row or column, the dimensions along which it has one value."""

    @property
    def elementwise(self) -> bool:
        return self.buffer.elements_per_item == 1 and not self.averaged_dims

    def shape(self, parameter_shape: Sequence[int]) -> tuple[int, ...]:
        if self.elementwise:
            return tuple(parameter_shape)
        if self.averaged_dims:
            return tuple(
                1 if dim in self.averaged_dims else size for dim, size in enumerate(parameter_shape)
            )
        rows, row_length = as_rows(parameter_shape)
        return (rows, self.buffer.width(row_length))


class Geometry(NamedTuple):
    """How a rule sees a parameter as matrices. Below two dimensions, it is a single row."""

    dims: int
    stack_dims: int

    def extent(self, state: State) -> Extent:
        """What `state` has one value for in a parameter of this geometry."""
        if self.dims < 2:
            if state.per == "row":
                return "tensor"
            if state.per == "column":
                return "element"
        return state.per

    def dims_along(self, line: str) -> tuple[int, ...]:
        """The dimensions that a "row", a "column" or a "matrix" spans."""
        if line == "column":
            return (self.stack_dims,)
        first = self.stack_dims + 1 if line == "row" else self.stack_dims
        return tuple(range(first, self.dims))

    def matrices(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The number, the height and the width of the matrices in a tensor of this shape."""
        if self.dims < 2:
            return 1, 1, math.prod(shape)
        dim = self.stack_dims
        return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


@dataclass(frozen=True)
class StateLayout:
    """The codec of each declaration of one parameter. `prefix` tells two layouts' buffers apart."""

    codecs: tuple[tuple[State, Codec], ...]
    geometry: Geometry
    prefix: str = ""

    @staticmethod
    @cache
    def of(items: tuple[tuple[State, Codec], ...], geometry: Geometry) -> StateLayout:
        """Make a layout in which integer first moments are stored relative to their second ones.

        m / sqrt(v) is bounded and alike across a block, which m is not. And if v is lost, m is lost
        with it, so the step cannot blow up.
        """
        codecs = dict(items)
        for state, codec in items:
            if isinstance(codec, Linear) and divisor_of(state) in codecs:
                codecs[state] = replace(codec, relative=True)
        return StateLayout(tuple(codecs.items()), geometry)

    def only(self, states: Collection[State]) -> StateLayout:
        """The part of this layout that concerns `states`."""
        codecs = tuple((state, codec) for state, codec in self.codecs if state in states)
        return replace(self, codecs=codecs)

    def plain(self, dtype: torch.dtype) -> StateLayout:
        """The same declarations in float32 or float64, which hold them without loss."""
        codecs = tuple((state, WEIGHT_CODECS[dtype]) for state, _ in self.codecs)
        return replace(self, codecs=codecs)

    def _with_extent(self, *extents: Extent) -> list[State]:
        return [state for state, _ in self.codecs if self.geometry.extent(state) in extents]

    @cached_property
    def elements(self) -> StateLayout:
        """The declarations that have a value for each element."""
        return self.only(self._with_extent("element"))

    @cached_property
    def estimates(self) -> dict[State, Estimate]:
        return {state: codec for state, codec in self.codecs if isinstance(codec, Estimate)}

    @cached_property
    def coded(self) -> StateLayout:
        """The declarations of `elements` that are stored as codes, which is all but the estimates.

        A moment that is stored relative to an estimate has no divisor in the result, so the result
        decodes it as the quotient.
        """
        return self.only(dict(self.elements.codecs).keys() - self.estimates.keys())

    @cached_property
    def lines(self) -> tuple[State, ...]:
        """The declarations that have a value for each row or column, and the estimates' parts."""
        lines = self._with_extent("row", "column")
        for state, codec in self.estimates.items():
            lines += codec.parts(state)
        return tuple(lines)

    @cached_property
    def numbers(self) -> tuple[State, ...]:
        """The declarations with one value for the tensor. They are not sharded, so have no slot."""
        return tuple(self._with_extent("tensor"))

    @cached_property
    def slots(self) -> dict[str, Slot]:
        slots = []
        for state, codec in self.coded.codecs:
            codes, scale = self._buffers(state, codec)
            slots.append(Slot(codes, codec.dtype))
            if codec.scaled:
                slots.append(Slot(scale, torch.float32))
        for state in self.lines:
            buffer = Buffer(self.prefix + state.key, Storage.F32)
            slots.append(Slot(buffer, torch.float32, self.geometry.dims_along(state.per)))
        return {slot.buffer.name: slot for slot in slots}

    @cached_property
    def blocked(self) -> bool:
        return any(codec.scaled for _, codec in self.codecs)

    def decode(self, estimates: Mapping[State, Value] | None = None) -> dict[State, Value]:
        """Load and decode the values of `elements`.

        An estimate that is missing from `estimates` is loaded from a buffer under its own key.
        """
        codecs = self.elements.codecs
        values = {}
        for state, codec in codecs:
            codes, scale = self._buffers(state, codec)
            values[state] = codec.decode(codes.load(), scale.load())
        values.update(estimates or {})
        for state, codec in codecs:
            if divisor := self._divisor(state, codec):
                values[state] = values[state] * rough_root(values[divisor].to(Type.F32))
        return values

    def encode(
        self, values: Mapping[State, Value], noise: Mapping[State, Noise]
    ) -> dict[Buffer, Value]:
        """Encode the values of `coded`, and return what to store in each buffer.

        For an estimate, `values` must hold the value that it will be decoded as.
        """
        stores = {}
        kept = dict(values)
        # Second moments come first, since first moments may be divided by what is kept of them.
        for state, codec in sorted(self.coded.codecs, key=lambda item: not is_second(item[0])):
            value = values[state].to(Type.F64 if codec is FP64 else Type.F32)
            if divisor := self._divisor(state, codec):
                value = value / rough_root(kept[divisor].to(Type.F32))
            encoded = codec.encode(value, noise[state])
            kept[state] = value if encoded.raised is None else encoded.raised
            codes, scale = self._buffers(state, codec)
            stores[codes] = encoded.codes
            if encoded.scale is not None:
                stores[scale] = encoded.scale
        return stores

    def _buffers(self, state: State, codec: Codec) -> tuple[Buffer, Buffer]:
        """The buffers of a declaration's codes and of its scales."""
        key = self.prefix + state.key
        return Buffer(key, codec.storage), Buffer(scale_key(key), Storage.F32, per_block=True)

    def _divisor(self, state: State, codec: Codec) -> State | None:
        """The second moment that `state` is stored relative to, if this layout has it."""
        is_relative = isinstance(codec, Linear) and codec.relative
        divisor = divisor_of(state)
        return divisor if is_relative and divisor in dict(self.codecs) else None


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything that is stored for one parameter. Equal layouts are one object."""

    weight: WeightFormat
    state: StateLayout

    @cached_property
    def slots(self) -> dict[str, Slot]:
        residuals = {
            buffer.name: Slot(buffer, RESIDUAL_DTYPES[buffer]) for buffer in self.weight.residuals
        }
        return {**self.state.slots, **residuals}

    @cached_property
    def offloadable(self) -> frozenset[str]:
        return frozenset(key for key, slot in self.slots.items() if not slot.averaged_dims)

    @cached_property
    def stochastic(self) -> bool:
        return self.weight.stochastic or any(codec.stochastic for _, codec in self.state.codecs)


_layout = cache(Layout)


@lru_cache(maxsize=4096)
def choose_layout(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    rule: Rule,
    moments: tuple[str, str],
    master_bits: int,
    observer: Observer | None = None,
) -> Layout:
    """The layout of a real parameter whose whole, unsharded shape is `shape`."""
    geometry = Geometry(len(shape), rule.stack_dims(shape) if len(shape) > 1 else 0)
    if len(shape) > 1 and geometry.stack_dims not in range(len(shape) - 1):
        raise ValueError(f"has too few dimensions for stack_dims={geometry.stack_dims!r}")

    first_format, second_format = moments
    can_be_factored = len(shape) > 1 and FACTORS.suits(shape, geometry.stack_dims)
    if second_format == FACTORED and not can_be_factored:
        second_format = first_format

    asked = {}
    for state in declared(rule):
        if not state.is_in_groups:
            asked[state] = second_format if is_second(state) else first_format
    if observer:
        asked |= dict.fromkeys(observer.state, observer.format)
    codecs = tuple(
        (state, _choose_codec(state, name, shape, dtype)) for state, name in asked.items()
    )
    return _layout(WeightFormat.choose(dtype, master_bits), StateLayout.of(codecs, geometry))


def _choose_codec(state: State, asked: str, shape: tuple[int, ...], dtype: torch.dtype) -> Codec:
    """The codec of format `asked`, or of the next more precise one that suits state and shape."""
    if asked == FACTORED:
        return FACTORS
    # The last format is fp32, which is the fallback below.
    for name in FORMATS_BY_PRECISION[FORMATS_BY_PRECISION.index(asked) : -1]:
        if name not in state.formats:
            continue
        if name == "weight":
            return WEIGHT_CODECS[dtype]
        candidate = FORMATS[name]
        if math.prod(shape) < candidate.min_elements:
            break
        _, row_length = as_rows(shape)
        shortest_row = candidate.min_row if len(shape) > 1 else candidate.min_vector
        if row_length >= shortest_row:
            return candidate.second if is_second(state) else candidate.first
        if "bf16" in state.formats:  # it needs no scales, so it suits rows of any length
            return WEIGHT_CODECS[torch.bfloat16]
    return FP64 if dtype == torch.float64 and state.per == "element" else FP32
