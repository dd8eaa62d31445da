"""Master weights as tensors of their own: decoded from a weight and its residuals, and back."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import local_part
from leanstep._formats.floats import FLOAT_STORAGE, HALVES
from leanstep._formats.layout import Slot
from leanstep._formats.noise import ROUNDING_ID, SEED, NoiseSource
from leanstep._formats.weights import MASTER_DTYPE, RESIDUAL_KEYS, WEIGHT, WeightFormat
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Storage, Type, constant, scalar
from leanstep._state.allocate import zeros
from leanstep._state.params import ParamInfo
from leanstep._state.recode import Entry, run
from leanstep._state.recognize import recognize
from leanstep._torch.tensors import real_shape, real_view

_MASTER = "master"


def is_widened(info: ParamInfo, entry: Mapping[str, Any]) -> bool:
    """Whether `entry` has master bits from when the weight had 16 bits."""
    marker = entry.get(MASTER_DTYPE)
    is_marked = isinstance(marker, Tensor) and marker.dtype in HALVES
    return is_marked and RESIDUAL_KEYS[0] in entry and info.weight_format.dtype not in HALVES


def master_weight(info: ParamInfo, entry: Mapping[str, Any]) -> Tensor:
    """A new tensor with the weight as the rule sees it, where the state lies."""
    if entry:
        recognize(info, entry)
    weight, visible = info.weight_format, real_view(info.local).to(info.state_device)
    if is_widened(info, entry):
        weight = WeightFormat.choose(entry[MASTER_DTYPE].dtype, 32)
    weight = replace(weight, residuals=(*takewhile(lambda b: b.name in entry, weight.residuals),))
    dtype, narrow = weight.master_dtype, visible.to(weight.dtype)
    slot = Slot(Buffer(_MASTER, FLOAT_STORAGE[dtype]), dtype)
    master = zeros(info, slot, None, real_shape(info.local))
    tensors = {WEIGHT: narrow, _MASTER: master}
    for buffer in weight.residuals:
        tensors[buffer.name] = info.own_elements(entry[buffer.name]).to(info.state_device)
    run(info, info.shard, _decoding(weight), tensors, {})
    if narrow is not visible:  # values that were written since it was widened stand
        is_unchanged = (narrow == visible) & (visible != 0)  # zeroing is a change too
        master = torch.where(is_unchanged, real_view(master), visible)
        master = torch.view_as_complex(master.contiguous()) if info.param.is_complex() else master
    return info.like_weight(master)


def restore_widened(info: ParamInfo, entry: Entry) -> None:
    """Give a widened weight its master value, from which training then goes on."""
    if is_widened(info, entry):
        master = local_part(master_weight(info, entry))
        with torch.inference_mode():
            info.local.data.copy_(master)
        for key in (*RESIDUAL_KEYS, MASTER_DTYPE):
            entry.pop(key, None)


def split_master(info: ParamInfo, master: Tensor, seed: int) -> tuple[Tensor, Entry]:
    """The inverse of `master_weight`: a value to copy into the parameter, and its residuals."""
    weight, slots = info.layout.weight, info.layout.slots
    if not weight.residuals:
        return master, {}
    residuals = {b.name: zeros(info, slots[b.name], None) for b in weight.residuals}
    visible = torch.empty_like(info.local, device=info.state_device)
    tensors = {_MASTER: master.to(visible.device, torch.float32), WEIGHT: visible, **residuals}
    run(info, info.shard, _encoding(weight), tensors, {SEED: seed, ROUNDING_ID: info.index})
    return visible, residuals


def set_master(info: ParamInfo, entry: Entry, master: Tensor, seed: int) -> None:
    """Give the weight and its residuals the local value `master`."""
    visible, residuals = split_master(info, master, seed)
    write_weight(info.param, visible)
    # The ranks that share a block must all keep the same state for it.
    for key, residual in () if info.has_split_blocks else residuals.items():
        entry[key].copy_(residual)


def write_weight(param: Tensor, local: Tensor) -> None:
    with torch.inference_mode():
        local_part(param).data.copy_(local)
        torch.autograd.graph.increment_version(param)


@cache
def _decoding(weight: WeightFormat) -> Program:
    return Program({Buffer(_MASTER, FLOAT_STORAGE[weight.master_dtype]): weight.decode()})


@cache
def _encoding(weight: WeightFormat) -> Program:
    noise = NoiseSource(constant(-1, Type.F64), scalar(ROUNDING_ID))
    return Program(weight.encode(Buffer(_MASTER, Storage.F32).load(), noise.slot(0)))
