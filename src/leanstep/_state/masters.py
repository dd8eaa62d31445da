"""Converts between a master weight in one tensor, and the weight and residuals that store it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.collectives import overlay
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
    """Whether the weight was cast up from 16 bits, and `entry` still has the residuals of those."""
    marker = entry.get(MASTER_DTYPE)
    is_marked = isinstance(marker, Tensor) and marker.dtype in HALVES
    return is_marked and RESIDUAL_KEYS[0] in entry and info.weight_format.dtype not in HALVES


def master_weight(info: ParamInfo, entry: Mapping[str, Any]) -> Tensor:
    """A new tensor with the weight as the rule sees it, on the device of the state."""
    if entry:
        recognize(info, entry)  # raises if the state is malformed
    weight_format = info.weight_format
    visible = real_view(info.local).to(info.state_device)
    if is_widened(info, entry):
        weight_format = WeightFormat.choose(entry[MASTER_DTYPE].dtype, 32)
    residuals = tuple(takewhile(lambda buffer: buffer.name in entry, weight_format.residuals))
    weight_format = replace(weight_format, residuals=residuals)
    dtype = weight_format.master_dtype
    narrow = visible.to(weight_format.dtype)
    slot = Slot(Buffer(_MASTER, FLOAT_STORAGE[dtype]), dtype)
    master = zeros(info, slot, None, real_shape(info.local))
    tensors = {WEIGHT: narrow, _MASTER: master}
    for buffer in residuals:
        tensors[buffer.name] = info.shard_elements(entry[buffer.name]).to(info.state_device)
    run(info, info.shard, _decoding(weight_format), tensors, {})
    if narrow is not visible:
        # The weight was widened. Elements that were written since then keep their new value, and
        # that includes zeros.
        is_unchanged = (narrow == visible) & (visible != 0)
        master = torch.where(is_unchanged, real_view(master), visible)
        if info.param.is_complex():
            master = torch.view_as_complex(master.contiguous())
    return info.like_weight(master)


def restore_widened(info: ParamInfo, entry: Entry) -> None:
    """Give a widened weight its master value to go on training from, and drop its residuals."""
    if is_widened(info, entry):
        master = local_part(master_weight(info, entry))
        with torch.inference_mode():
            info.local.data.copy_(master)
        for key in (*RESIDUAL_KEYS, MASTER_DTYPE):
            entry.pop(key, None)


def split_master(info: ParamInfo, master: Tensor, seed: int) -> tuple[Tensor, Entry]:
    """The inverse of `master_weight`: a value to copy into the parameter, and its residuals."""
    weight = info.layout.weight
    if not weight.residuals:
        return master, {}
    slots = info.layout.slots
    shape = real_shape(info.local)
    residuals = {
        buffer.name: zeros(info, slots[buffer.name], None, shape) for buffer in weight.residuals
    }
    visible = torch.empty_like(info.local, device=info.state_device)
    tensors = {_MASTER: master.to(visible.device, torch.float32), WEIGHT: visible, **residuals}
    run(info, info.shard, _encoding(weight), tensors, {SEED: seed, ROUNDING_ID: info.index})
    return visible, residuals


def set_master(info: ParamInfo, entry: Entry, master: Tensor, seed: int) -> None:
    """Store `master`, which is this rank's shard of a master weight, in weight and residuals.

    If the parameter has split blocks, all its ranks must call it.
    """
    visible, residuals = split_master(info, master, seed)
    write_weight(info.param, visible)
    for key, residual in residuals.items():
        entry[key].copy_(_in_whole_blocks(info, residual) if info.has_split_blocks else residual)


def _in_whole_blocks(info: ParamInfo, own: Tensor) -> Tensor:
    """Add the other ranks' elements of its split blocks to this rank's part of a vector.

    Ranks that share a block must keep the same state for it.
    """
    assert info.sharding is not None
    whole = own.new_zeros(info.sharding.shape[0])
    whole.narrow(0, info.shard.first_index, len(own)).copy_(own)
    overlay(whole, info.sharding.row_groups)
    return whole.narrow(0, info.state_slice.first_index, info.state_slice.row_length)


def write_weight(param: Tensor, local: Tensor) -> None:
    """Copy `local` into this rank's shard of a parameter, and tell autograd of the change."""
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
