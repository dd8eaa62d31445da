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
    """All under which a declaration may be stored, in any format."""
    parts = FACTORS.parts(state) if FACTORED in state.formats and is_second(state) else ()
    scale = [scale_key(state.key)] * (state.per == "element")
    return (state.key, *scale, *(part.key for part in parts))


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
            return tuple(1 if d in self.averaged_dims else n for d, n in enumerate(parameter_shape))
        rows, row_length = as_rows(parameter_shape)
        return (rows, self.buffer.width(row_length))


class Geometry(NamedTuple):
    """How a rule sees a parameter as matrices. Below two dimensions, it is a single row."""

    dims: int
    stack_dims: int

    def extent(self, state: State) -> Extent:
        of_vector: dict[Extent, Extent] = {"row": "tensor", "column": "element"}
        return of_vector.get(state.per, state.per) if self.dims < 2 else state.per

    def dims_along(self, line: str) -> tuple[int, ...]:
        """Those that a "row", a "column" or a "matrix" spans."""
        first = self.stack_dims + (line == "row")
        return (first,) if line == "column" else tuple(range(first, self.dims))

    def matrices(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Their number, height and width."""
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
        # m / sqrt(v) is bounded and alike across a block, which m is not; and a lost v takes m
        # along, so the step cannot blow up.
        relative = {
            state: replace(codec, relative=True)
            for state, codec in items
            if isinstance(codec, Linear) and divisor_of(state) in dict(items)
        }
        return StateLayout(tuple((dict(items) | relative).items()), geometry)

    def only(self, states: Collection[State]) -> StateLayout:
        return replace(self, codecs=tuple(item for item in self.codecs if item[0] in states))

    def plain(self, dtype: torch.dtype) -> StateLayout:
        """The same declarations in float32 or float64, which hold them without loss."""
        return replace(self, codecs=tuple((x, WEIGHT_CODECS[dtype]) for x, _ in self.codecs))

    @cached_property
    def elements(self) -> StateLayout:
        """The declarations for each element."""
        return self.only([x for x, _ in self.codecs if self.geometry.extent(x) == "element"])

    @cached_property
    def estimates(self) -> dict[State, Estimate]:
        return {state: codec for state, codec in self.codecs if isinstance(codec, Estimate)}

    @cached_property
    def coded(self) -> StateLayout:
        """Those of `elements` that have codes. One stored relative to an estimate is a quotient."""
        return self.only(dict(self.elements.codecs).keys() - self.estimates.keys())

    @cached_property
    def lines(self) -> tuple[State, ...]:
        """The declarations for each row or column, with the parts of estimates."""
        parts = (part for state, codec in self.estimates.items() for part in codec.parts(state))
        own = (x for x, _ in self.codecs if self.geometry.extent(x) in ("row", "column"))
        return (*own, *parts)

    @cached_property
    def numbers(self) -> tuple[State, ...]:
        """The declarations for the whole tensor. They have no slot, since no rank has a part."""
        return tuple(x for x, _ in self.codecs if self.geometry.extent(x) == "tensor")

    @cached_property
    def slots(self) -> dict[str, Slot]:
        slots = []
        for state, codec in self.coded.codecs:
            codes, scale = self._buffers(state, codec)
            slots += [Slot(codes, codec.dtype), *[Slot(scale, torch.float32)] * codec.scaled]
        for state in self.lines:
            buffer = Buffer(self.prefix + state.key, Storage.F32)
            slots.append(Slot(buffer, torch.float32, self.geometry.dims_along(state.per)))
        return {slot.buffer.name: slot for slot in slots}

    @cached_property
    def blocked(self) -> bool:
        return any(codec.scaled for _, codec in self.codecs)

    def decode(self, estimates: Mapping[State, Value] | None = None) -> dict[State, Value]:
        """The values of `elements`. An estimate that is not given is read under its key."""
        codecs = self.elements.codecs
        values = {
            state: codec.decode(*(buffer.load() for buffer in self._buffers(state, codec)))
            for state, codec in codecs
        } | dict(estimates or {})
        for state, codec in codecs:
            if divisor := self._divisor(state, codec):
                values[state] = values[state] * rough_root(values[divisor].to(Type.F32))
        return values

    def encode(
        self, values: Mapping[State, Value], noise: Mapping[State, Noise]
    ) -> dict[Buffer, Value]:
        """The stores of `coded`. For an estimate, `values` has what it will be decoded as."""
        stores, kept = {}, dict(values)
        for state, codec in sorted(self.coded.codecs, key=lambda item: not is_second(item[0])):
            x = values[state].to(Type.F64 if codec is FP64 else Type.F32)
            if divisor := self._divisor(state, codec):
                x = x / rough_root(kept[divisor].to(Type.F32))
            encoded = codec.encode(x, noise[state])
            kept[state] = x if encoded.raised is None else encoded.raised
            codes, scale = self._buffers(state, codec)
            stores[codes] = encoded.codes
            if encoded.scale is not None:
                stores[scale] = encoded.scale
        return stores

    def _buffers(self, state: State, codec: Codec) -> tuple[Buffer, Buffer]:
        key = self.prefix + state.key
        return Buffer(key, codec.storage), Buffer(scale_key(key), Storage.F32, per_block=True)

    def _divisor(self, state: State, codec: Codec) -> State | None:
        is_relative = isinstance(codec, Linear) and codec.relative
        return divisor_of(state) if is_relative and divisor_of(state) in dict(self.codecs) else None


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything stored for one parameter. Equal ones are one object."""

    weight: WeightFormat
    state: StateLayout

    @cached_property
    def slots(self) -> dict[str, Slot]:
        residuals = {b.name: Slot(b, RESIDUAL_DTYPES[b]) for b in self.weight.residuals}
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
    is_factored = len(shape) > 1 and FACTORS.suits(shape, geometry.stack_dims)
    second = moments[0] if moments[1] == FACTORED and not is_factored else moments[1]
    asked = {x: second if is_second(x) else moments[0] for x in declared(rule) if x.per != "step"}
    asked |= dict.fromkeys(observer.state, observer.format) if observer else {}
    codecs = tuple((x, _choose_codec(x, name, shape, dtype)) for x, name in asked.items())
    return _layout(WeightFormat.choose(dtype, master_bits), StateLayout.of(codecs, geometry))


def _choose_codec(state: State, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Codec:
    if name == FACTORED:
        return FACTORS
    for name in FORMATS_BY_PRECISION[FORMATS_BY_PRECISION.index(name) : -1]:  # noqa: B020
        if name == "weight" and name in state.formats:
            return WEIGHT_CODECS[dtype]
        if name in state.formats:
            wanted = FORMATS[name]
            if math.prod(shape) < wanted.min_elements:
                break
            if as_rows(shape)[1] >= (wanted.min_row if len(shape) > 1 else wanted.min_vector):
                return wanted.second if is_second(state) else wanted.first
            if "bf16" in state.formats:
                return WEIGHT_CODECS[torch.bfloat16]
    return FP64 if dtype == torch.float64 and state.per == "element" else FP32
