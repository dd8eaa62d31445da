"""What another library's optimizer would keep, and the formats that take no more room."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from leanstep._algorithms import prodigy
from leanstep._algorithms.schedule_free import Y
from leanstep._formats.floats import HALVES
from leanstep._ir.rule import declared
from leanstep._offload import transfers
from leanstep._optimizer.base import Optimizer
from leanstep._options.shared import read_moments
from leanstep._state.params import ParamInfo
from leanstep._torch.tensors import real_shape

_BY_ACCURACY = (("fp32", 32), ("bf16", 32), ("int8", 24), ("fp32", 16), ("bf16", 16), ("int8", 16))
_LEAST_QUANTIZED = 4096  # in bitsandbytes and torchao
_SCALE_BYTES = 4 / 256
_SAMPLED = (prodigy.GRADIENT_SUM, prodigy.START)


class Stock(NamedTuple):
    """The optimizer that a script asked for."""

    name: str
    bits: int | None = None
    """Of each value of its state, unless that has the weight's dtype."""
    is_paged: bool = False

    @classmethod
    def named(cls, name: str, bits: int | None = None, is_paged: bool = False) -> "Stock":
        """A name such as "paged_adamw_8bit" or "AdamWFp8" says more than the arguments do."""
        found = re.search(r"(\d+)bit|fp(8)", name.lower())
        bits = int(found[1] or found[2]) if found else 32 if "adafactor" in name.lower() else bits
        return cls(name, bits, is_paged or "paged" in name.lower())

    def state_bytes(self, info: ParamInfo) -> float:
        """For a whole parameter. What is kept for each row, column or tensor is left out."""
        count, size = info.param.numel(), float(info.param.itemsize)
        if self.bits:
            is_quantized = self.bits < 16 and count >= _LEAST_QUANTIZED
            size = self.bits / 8 + _SCALE_BYTES if is_quantized else 4
        keys = (x for x in declared(info.rule) if x.per == "element" and x != Y)
        return sum(count * size / (info.rule.sample_every if x in _SAMPLED else 1) for x in keys)


def trained(optimizer: Optimizer) -> list[ParamInfo]:
    infos = optimizer._settings().infos
    return [info for info in infos if info.param.requires_grad and not is_lazy(info.param)]


def state_bytes(infos: Iterable[ParamInfo], moments: object, master_bits: int) -> int:
    """leanstep's, counted like `Stock.state_bytes`."""
    total, formats = 0, read_moments(moments)
    for info in infos:
        config = replace(info.config, moments=formats, master_bits=master_bits, observer=None)
        layout, shape = replace(info, config=config).layout, real_shape(info.param)
        slots = (layout.slots[key] for key in layout.offloadable - {Y.key})
        total += sum(math.prod(slot.shape(shape)) * slot.dtype.itemsize for slot in slots)
    return total


def fit_into(optimizer: Optimizer, stock: Stock, given: Collection[str]) -> None:
    """Set the options that the user has not `given`, so that the device holds no more than before.

    Moments never get fewer bits than the script asked for. If 8 are too many, they are offloaded.
    """
    infos, own = trained(optimizer), optimizer.defaults
    room = sum(map(stock.state_bytes, infos))
    chosen: dict[str, Any] = {"offload": stock.is_paged}
    if "moments" not in given:
        has_halves = any(info.param.dtype.to_real() in HALVES for info in infos)
        is_free = has_halves and "master_bits" not in given
        rungs = [*_BY_ACCURACY, *[("int4", 16)] * (stock.bits == 4)]
        if (stock.bits or 32) < 16:
            rungs = [x for x in rungs if x[0].startswith("int")]
        for moments, bits in rungs:
            bits = bits if is_free else own["master_bits"] if "master_bits" in given else 32
            if (size := state_bytes(infos, moments, bits)) <= room:
                break
        chosen |= {"moments": moments, "master_bits": bits}
        # Below that, the buffers of an offload would take as much as it saves.
        chosen["offload"] |= size - room > transfers.BUFFER_BYTES
    for group in (own, *optimizer.param_groups):
        group.update({name: value for name, value in chosen.items() if name not in given})
