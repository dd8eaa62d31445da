"""Which formats a parameter gets, and the state tensors that follow from them.

A parameter is seen as rows: (dim 0, everything else), or a single row if it has fewer than two
dimensions. Blocks never cross a row, so scales shard along dim 0 exactly as the weight does.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch

from leanstep._formats.average import AVERAGE_FORMATS
from leanstep._formats.factored import FACTORED, Factored, factor_keys
from leanstep._formats.moments import FP64, MOMENT_FORMATS, Codec, Linear, MomentFormat, rough_root
from leanstep._formats.noise import NoiseSource
from leanstep._formats.weights import RESIDUAL_DTYPES, WeightFormat
from leanstep._ir.rule import Moment
from leanstep._ir.values import Buffer, Storage, Type, Value
from leanstep._rules.average import EMA_LAG


def as_rows(shape: Sequence[int]) -> tuple[int, int]:
    """The number and the length of a tensor's rows."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def scale_key(key: str) -> str:
    return f"{key}_scale"


class Formats(NamedTuple):
    """The names of the formats that a group asks for."""

    first: str
    second: str
    average: str | None = None
    """None without a weight average."""


class Slot(NamedTuple):
    """One tensor of a parameter's state."""

    buffer: Buffer
    dtype: torch.dtype
    averaged_dims: tuple[int, ...] = ()
    """For a factor, the dimensions along which it has one value."""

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


@dataclass(frozen=True)
class MomentLayout:
    """The codec of each moment of one parameter. `prefix` tells two layouts' buffers apart."""

    codecs: tuple[tuple[Moment, Codec], ...]
    prefix: str = ""

    @classmethod
    def of(cls, codecs: dict[Moment, Codec]) -> MomentLayout:
        return cls._of(tuple(codecs.items()))

    @classmethod
    @cache
    def _of(cls, items: tuple[tuple[Moment, Codec], ...]) -> MomentLayout:
        codecs = dict(items)
        # m / sqrt(v) is bounded and alike across a block, which m is not; and a lost v takes m
        # along, so the step cannot blow up.
        return cls(
            tuple(
                (moment, replace(codec, relative=True))
                if isinstance(codec, Linear) and moment.scaled_by in codecs
                else (moment, codec)
                for moment, codec in codecs.items()
            )
        )

    @classmethod
    def plain(cls, moments: Collection[Moment], dtype: torch.dtype) -> MomentLayout:
        """In float32 or float64."""
        codec = FP64 if dtype == torch.float64 else MOMENT_FORMATS["fp32"].first
        return cls(tuple((moment, codec) for moment in moments))

    @cached_property
    def slots(self) -> dict[str, Slot]:
        slots = []
        for moment, codec in self.codecs:
            codes, scale = self._buffers(moment, codec)
            if isinstance(codec, Factored):
                for key, dims in zip(
                    factor_keys(codes.name), (codec.row_dims, (codec.column_dim,)), strict=True
                ):
                    slots.append(Slot(Buffer(key, codec.storage), codec.dtype, dims))
            else:
                slots.append(Slot(codes, codec.dtype))
            if codec.scaled:
                slots.append(Slot(scale, torch.float32))
        return {slot.buffer.name: slot for slot in slots}

    @property
    def blocked(self) -> bool:
        return any(codec.scaled for _, codec in self.codecs)

    @cached_property
    def factored(self) -> tuple[Moment, Factored] | None:
        return next(((m, codec) for m, codec in self.codecs if isinstance(codec, Factored)), None)

    def without_factors(self) -> MomentLayout:
        """A first moment that is stored relative to them then decodes to that quotient."""
        return self.only([m for m, codec in self.codecs if not isinstance(codec, Factored)])

    def only(self, moments: Collection[Moment]) -> MomentLayout:
        return replace(self, codecs=tuple(item for item in self.codecs if item[0] in moments))

    def decode(self) -> dict[Moment, Value]:
        values = {
            moment: codec.decode(*(buffer.load() for buffer in self._buffers(moment, codec)))
            for moment, codec in self.codecs
        }
        for moment, codec in self.codecs:
            if divisor := self._divisor(moment, codec):
                values[moment] = values[moment] * rough_root(values[divisor].to(Type.F32))
        return values

    def encode(self, values: Mapping[Moment, Value], noise: NoiseSource) -> dict[Buffer, Value]:
        stores = {}
        kept: dict[Moment, Value] = {}
        numbered = enumerate(self.codecs, start=1)  # slot 0 is the weight's
        for slot, (moment, codec) in sorted(numbered, key=lambda item: not item[1][0].second):
            x = values[moment].to(Type.F64 if codec is FP64 else Type.F32)
            if divisor := self._divisor(moment, codec):
                x = x / rough_root(kept[divisor].to(Type.F32))
            # The lag feeds nothing back, so it can do with another moment's bits.
            encoded = codec.encode(x, noise.slot(2 if moment is EMA_LAG else slot))
            kept[moment] = x if encoded.raised is None else encoded.raised
            codes, scale = self._buffers(moment, codec)
            if not isinstance(codec, Factored):
                stores[codes] = encoded.codes
            if encoded.scale is not None:
                stores[scale] = encoded.scale
        return stores

    def _buffers(self, moment: Moment, codec: Codec) -> tuple[Buffer, Buffer]:
        key = self.prefix + moment.key
        return Buffer(key, codec.storage), Buffer(scale_key(key), Storage.F32, per_block=True)

    def _divisor(self, moment: Moment, codec: Codec) -> Moment | None:
        is_relative = isinstance(codec, Linear) and codec.relative
        return moment.scaled_by if is_relative and moment.scaled_by in dict(self.codecs) else None


@dataclass(frozen=True)
class Layout:
    """Everything stored for one parameter."""

    weight: WeightFormat
    moments: MomentLayout

    @cached_property
    def slots(self) -> dict[str, Slot]:
        residuals = {b.name: Slot(b, RESIDUAL_DTYPES[b]) for b in self.weight.residuals}
        return {**self.moments.slots, **residuals}

    @cached_property
    def offloadable(self) -> frozenset[str]:
        return frozenset(key for key, slot in self.slots.items() if not slot.averaged_dims)

    @cached_property
    def stochastic(self) -> bool:
        return self.weight.stochastic or any(codec.stochastic for _, codec in self.moments.codecs)

    @cached_property
    def blocked(self) -> bool:
        return self.moments.blocked


@lru_cache(maxsize=4096)
def choose_layout(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    moments: tuple[Moment, ...],
    formats: Formats,
    master_bits: int,
) -> Layout:
    """The layout of a real parameter whose whole, unsharded shape is `shape`."""
    names = formats.first, formats.first if formats.second == FACTORED else formats.second
    codecs = {m: _choose_codec(MOMENT_FORMATS[names[m.second]], m, shape, dtype) for m in moments}
    if formats.second == FACTORED and Factored.of(shape).suits(shape):
        codecs |= {moment: Factored.of(shape) for moment in moments if moment.second}
    if formats.average:  # last, so that the others keep their random bits
        codecs[EMA_LAG] = _choose_codec(AVERAGE_FORMATS[formats.average], EMA_LAG, shape, dtype)
    return Layout(WeightFormat.choose(dtype, master_bits), MomentLayout.of(codecs))


def _choose_codec(
    wanted: MomentFormat, moment: Moment, shape: tuple[int, ...], dtype: torch.dtype
) -> Codec:
    shortest_row = wanted.min_row if len(shape) > 1 else wanted.min_vector
    if math.prod(shape) < wanted.min_elements:
        wanted = MOMENT_FORMATS["fp32"]
    elif as_rows(shape)[1] < shortest_row:
        wanted = MOMENT_FORMATS["fp32" if moment is EMA_LAG else "bf16"]
    if wanted is MOMENT_FORMATS["fp32"] and dtype == torch.float64:
        return FP64
    return wanted.second if moment.second else wanted.first
