"""Estimates the state of the script's own optimizer, and picks formats that take no more room."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._algorithms import prodigy
from leanstep._algorithms.schedule_free import Y
from leanstep._formats.floats import HALVES
from leanstep._ir.rule import declared
from leanstep._launcher import bitsandbytes
from leanstep._offload import transfers
from leanstep._optimizer.base import Optimizer
from leanstep._options.shared import read_moments
from leanstep._state.params import ParamInfo
from leanstep._torch.tensors import real_shape

_BY_ACCURACY = (("fp32", 32), ("bf16", 32), ("int8", 24), ("fp32", 16), ("bf16", 16), ("int8", 16))
"""Values for ``moments`` and ``master_bits``, with the most accurate pair first."""
_SMALLEST_QUANTIZED = 4096
"""bitsandbytes, torchao and leanstep keep the state of a tensor with fewer elements in fp32."""
_SMALLEST_PAGED = 100_000
"""bitsandbytes leaves the state of a tensor with fewer elements on the device."""
_NEARLY_ALL = 0.9
_SCALE_BYTES = 4 / 256
"""The bytes that each element adds for scales: one fp32 number for a block of 256."""
_SAMPLED = (prodigy.GRADIENT_SUM, prodigy.START)
"""The state that Prodigy keeps for only one in every `sample_every` elements."""


class Stock(NamedTuple):
    """The optimizer that a script asked for."""

    name: str
    bits: int | None = None
    """The bits of each value of its state, or None if the state has the weight's dtype."""
    is_paged: bool = False
    is_bitsandbytes: bool = False
    smallest_quantized: int = _SMALLEST_QUANTIZED
    bits_by_param: Mapping[int, int] = {}
    """The exceptions to `bits`, by the parameters' ids."""

    @classmethod
    def named(cls, name: str, arguments: Mapping[str, Any], is_bitsandbytes: bool) -> "Stock":
        """Describe an optimizer. A name such as "paged_adamw_8bit" overrules its arguments."""
        lowered = name.lower()
        bits = arguments.get("optim_bits")
        found = re.search(r"(\d+)bit|fp(8)", lowered)  # as in "AdamW8bit" or "AdamWFp8"
        if found:
            bits = int(found[1] or found[2])
        elif "adafactor" in lowered or (is_bitsandbytes and not bits):
            bits = 32
        is_paged = bool(arguments.get("is_paged")) or "paged" in lowered
        smallest = arguments.get("min_8bit_size", _SMALLEST_QUANTIZED)
        return cls(name, bits, is_paged, is_bitsandbytes, smallest)

    def with_overrides(self) -> "Stock":
        """The same, with what the script has registered for single parameters by now."""
        if not self.is_bitsandbytes:
            return self
        return self._replace(bits_by_param={**self.bits_by_param, **bitsandbytes.overridden_bits()})

    def bits_of(self, param: Tensor) -> int:
        """The bits of each value of this parameter's state."""
        bits = self.bits_by_param.get(id(param), self.bits)
        if not bits:
            return 8 * param.itemsize
        return bits if bits < 16 and param.numel() >= self.smallest_quantized else 32

    def state_bytes(self, info: ParamInfo) -> float:
        """The bytes that this optimizer would keep for a whole parameter, over all its shards."""
        bits = self.bits_of(info.param)
        bytes_per_value = bits / 8 + (_SCALE_BYTES if bits < 16 else 0)
        sizes = []
        for state in declared(info.rule):
            if state.per == "element" and state != Y:
                stride = info.rule.sample_every if state in _SAMPLED else 1
                sizes.append(info.param.numel() * bytes_per_value / stride)
        return sum(sizes) + _line_bytes(info)


def _line_bytes(info: ParamInfo) -> int:
    """The state that the rule keeps for each row or column, which no format makes smaller."""
    lines = [state.key for state in declared(info.rule) if state.per in ("row", "column")]
    return _bytes_of(info, lines)


def _bytes_of(info: ParamInfo, keys: Iterable[str]) -> int:
    shape = real_shape(info.param)
    slots = [info.layout.slots[key] for key in keys]
    return sum(math.prod(slot.shape(shape)) * slot.dtype.itemsize for slot in slots)


def trained_params(optimizer: Optimizer) -> list[ParamInfo]:
    """The parameters that require a gradient, less the lazy ones, which have no shape yet."""
    infos = optimizer._settings().infos
    return [info for info in infos if info.param.requires_grad and not is_lazy(info.param)]


def as_in_script(optimizer: Optimizer) -> list[ParamInfo]:
    """The `trained_params`, with the fp32 weight of the script in place of each that was cast."""
    cast = optimizer._casting.weights
    infos = trained_params(optimizer)
    return [with_dtype(info, torch.float32) if info.param in cast else info for info in infos]


def with_dtype(info: ParamInfo, dtype: torch.dtype) -> ParamInfo:
    """A copy of `info` that describes a weight of another dtype, and allocates nothing."""
    return replace(info, param=torch.empty(info.param.shape, dtype=dtype, device="meta"))


def has_16_bit_weights(infos: Iterable[ParamInfo]) -> bool:
    return any(info.param.dtype.to_real() in HALVES for info in infos)


def planned_state_bytes(infos: Iterable[ParamInfo], moments: object, master_bits: int) -> int:
    """The bytes that leanstep would keep with these options, counted as in `Stock.state_bytes`."""
    formats = read_moments(moments)
    total = 0
    for info in infos:
        config = replace(info.config, moments=formats, master_bits=master_bits, observer=None)
        planned = replace(info, config=config)
        total += _bytes_of(planned, planned.layout.offloadable - {Y.key}) + _line_bytes(planned)
    return total


def fit_into(optimizer: Optimizer, stock: Stock, given: Collection[str]) -> None:
    """Set the options that the user has not `given`, so that the device holds no more than before.

    The most accurate formats that are no larger than the state of `stock` are chosen. Moments get
    fewer than 8 bits only if the script asked for that. If even the smallest formats are too
    large, the state is offloaded.
    """
    infos = trained_params(optimizer)
    fewest_bits = min((stock.bits_of(info.param) for info in infos), default=32)
    fewest_bits = min(fewest_bits, stock.bits or 32)
    if "fp32_moments" not in given:
        _keep_exceptions_in_fp32(optimizer, stock, infos, is_quantized=fewest_bits < 16)
    infos = as_in_script(optimizer)
    stock_bytes = sum(map(stock.state_bytes, infos))
    chosen: dict[str, Any] = {"offload": _is_worth_paging(stock, infos)}
    if "moments" not in given:
        has_masters = has_16_bit_weights(infos)
        for moments, master_bits in _candidate_formats(fewest_bits):
            if "master_bits" in given:
                master_bits = optimizer.defaults["master_bits"]
            elif not has_masters:
                master_bits = 32
            our_bytes = planned_state_bytes(infos, moments, master_bits)
            if our_bytes <= stock_bytes:
                break
        # If no candidate fits, this is the last one.
        chosen["moments"] = moments
        chosen["master_bits"] = master_bits
        # For a smaller excess, the buffers of an offload would take as much as it saves.
        chosen["offload"] |= our_bytes - stock_bytes > transfers.BUFFER_BYTES
    changes = {name: value for name, value in chosen.items() if name not in given}
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(changes)


def _keep_exceptions_in_fp32(
    optimizer: Optimizer, stock: Stock, infos: list[ParamInfo], is_quantized: bool
) -> None:
    """Give fp32 moments to the parameters that the script has exempted from quantized ones."""
    flags_by_group: dict[int, list[bool]] = {}
    for info in infos:
        is_named = id(info.param) in stock.bits_by_param
        is_exempt = (is_quantized or is_named) and stock.bits_of(info.param) == 32
        if is_exempt and info.param.numel() >= _SMALLEST_QUANTIZED:
            group = optimizer.param_groups[info.group]
            flags = group["fp32_moments"] or [False] * len(group["params"])
            flags_by_group.setdefault(info.group, list(flags))[info.position] = True
    for number, flags in flags_by_group.items():
        optimizer.param_groups[number]["fp32_moments"] = tuple(flags)


def _is_worth_paging(stock: Stock, infos: list[ParamInfo]) -> bool:
    """Whether the original pages nearly all its state, or more than an offload's buffers take."""
    if not stock.is_paged:
        return False
    paged = sum(stock.state_bytes(info) for info in infos if info.param.numel() >= _SMALLEST_PAGED)
    return paged > min(transfers.BUFFER_BYTES, _NEARLY_ALL * sum(map(stock.state_bytes, infos)))


def _candidate_formats(fewest_bits: int) -> list[tuple[str, int]]:
    """The values of ``moments`` and ``master_bits`` to try, the best first."""
    candidates = list(_BY_ACCURACY)
    if fewest_bits == 4:
        candidates.append(("int4", 16))
    if fewest_bits < 16:  # the script asked for quantized moments
        return [(moments, bits) for moments, bits in candidates if moments.startswith("int")]
    return candidates
