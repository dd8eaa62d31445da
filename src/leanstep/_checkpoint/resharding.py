"""Between the state of this rank's shard and saved state, which is that of the whole parameter.

Saved tensors are DTensors in the layout that one process would have, so any number of ranks can
load them. Where no cut splits a block, they are the live tensors. Otherwise the ranks that share a
row exchange data, a piece at a time:

- A 1-D tensor's blocks are the whole tensor's (see `seams`), so codes and scales only move.
- A matrix's blocks begin at its shard's first column, so they are decoded and encoded again.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.collectives import overlay
from leanstep._distributed.sharding import Box, Sharding, is_dtensor, local_part
from leanstep._formats.layout import MomentLayout, Slot
from leanstep._formats.noise import ROUNDING_ID, SEED
from leanstep._kernel.job import Region
from leanstep._kernel.member import STEP, Member
from leanstep._kernel.views import real_view
from leanstep._state.allocate import zeros
from leanstep._state.convert import State, conformed, plain_moments, recode
from leanstep._state.recognize import StateError, recognize_saved, residual_slots

_PIECE = 1 << 16  # elements; bounds the scratch memory


def saved_entry(member: Member, entry: Mapping[str, Any], seed: int) -> State:
    """A conformed entry as it is saved."""
    sharding = member.sharding
    if sharding is None or not entry:
        return dict(entry)
    layout = member.layout
    tensors = {key: entry[key] for key in layout.slots}
    if member.has_seams:
        for key, slot in layout.slots.items():
            if slot.elementwise:
                tensors[key] = member.own_elements(entry[key])
            else:
                window, box = _window(slot, member.region), sharding.for_slot(slot).box
                tensors[key] = _moved(member, slot, entry[key], window, box)
    elif layout.blocked and sharding.splits_blocks:
        # Another seed than loading's, so that the two roundings are independent.
        tensors |= _in_blocks_of_whole(member, sharding, entry, _noise(member, entry, seed ^ 1))
    wrapped = {
        key: sharding.for_slot(slot).wrap(tensors[key]) for key, slot in layout.slots.items()
    }
    return {**entry, **wrapped}


def check_placement(member: Member, entry: Mapping[str, Any]) -> None:
    """Whether `loaded_entry` can find this rank's part of each saved tensor."""
    if member.sharding is None:
        return
    for key in _saved_slots(member, entry)[1]:
        if is_dtensor(entry[key]):
            if entry[key].device_mesh != member.sharding.mesh:
                raise StateError(member, key, "lies on another mesh than the parameter")
        elif member.sharding.interleaved:
            raise StateError(member, key, "must be a DTensor, since the shards are interleaved")


def loaded_entry(member: Member, entry: Mapping[str, Any], seed: int) -> State:
    """New live state from a checked entry, whose tensors are DTensors or whole."""
    sharding, layout = member.sharding, member.layout
    if sharding is None:
        return conformed(member, entry, seed, share=False)
    stored, slots = _saved_slots(member, entry)
    rest = {key: local_part(value) for key, value in entry.items() if key not in slots}
    tensors = {key: _own_part(entry[key], sharding.for_slot(slot)) for key, slot in slots.items()}
    if not (sharding.splits_blocks and (stored.blocked or member.has_seams)):
        return conformed(member, rest | tensors, seed, share=False)

    noise = _noise(member, rest, seed)
    if len(sharding.shape) > 1:
        moments = _in_blocks_of_shard(member, sharding, stored, tensors, noise)
        tensors = moments | {key: tensors[key].clone() for key in residual_slots(entry)}
    else:
        region = member.blocks_touched
        for key, slot in slots.items():
            box = sharding.for_slot(slot).box
            tensors[key] = _moved(member, slot, tensors[key], box, _window(slot, region))
        if not member.has_seams:
            moments = _recoded(member, region, tensors, stored, layout.moments, noise)
            kept = moments | {key: tensors[key] for key in residual_slots(entry)}
            tensors = {key: member.own_elements(t, region).clone() for key, t in kept.items()}
    return conformed(member, copy.deepcopy(rest) | tensors, seed, share=True)


def _saved_slots(member: Member, entry: Mapping[str, Any]) -> tuple[MomentLayout, dict[str, Slot]]:
    stored = recognize_saved(member, entry)
    return stored, stored.slots | residual_slots(entry)


def _own_part(saved: Tensor, sharding: Sharding) -> Tensor:
    if not is_dtensor(saved):
        return sharding.box.of(saved.detach())
    if tuple(saved.placements) != sharding.placements:
        saved = saved.redistribute(placements=sharding.placements)
    return local_part(saved).detach()


def _noise(member: Member, entry: Mapping[str, Any], seed: int) -> dict[str, Any]:
    number = entry.get(ROUNDING_ID, member.number)
    return {SEED: seed, STEP: int(entry.get(STEP, 1)), ROUNDING_ID: int(number)}


def _window(slot: Slot, region: Region) -> Box:
    """Which of a 1-D tensor's saved items a run of its blocks has."""
    shape = slot.shape(region.shape)
    return Box((0,) * (len(shape) - 1) + (slot.buffer.width(region.first_index),), shape)


def _moved(member: Member, slot: Slot, held: Tensor, source: Box, target: Box) -> Tensor:
    """The `target` items of a 1-D tensor's state, of which each rank has its `source` items."""
    assert member.sharding is not None
    result = torch.empty(target.shape, dtype=slot.dtype, device=member.param.device)
    length = slot.buffer.width(member.sharding.shape[0])
    for start in range(0, length, _PIECE):
        piece = result.new_zeros(min(_PIECE, length - start))
        _paste(piece, start, held.reshape(-1), source.offsets[-1])
        overlay(piece, member.sharding.row_groups)
        _paste(result.view(-1), target.offsets[-1], piece, start)
    return result


def _paste(target: Tensor, target_start: int, source: Tensor, source_start: int) -> None:
    """Copy what two runs of the same sequence have in common."""
    start = max(target_start, source_start)
    length = min(target_start + len(target), source_start + len(source)) - start
    if length > 0:
        common = source.narrow(0, start - source_start, length)
        target.narrow(0, start - target_start, length).copy_(common)


class _Rows:
    """Some of a matrix's local rows: our columns of them, and all columns."""

    def __init__(self, member: Member, sharding: Sharding, start: int, count: int) -> None:
        self._device, self._groups = member.param.device, sharding.row_groups
        self._span, pitch = slice(start, start + count), math.prod(sharding.shape[1:])
        offsets, shape = sharding.box
        self.ours = Region((count, *shape[1:]), sharding.first_index + start * pitch, pitch)
        self.whole = Region((count, *sharding.shape[1:]), (offsets[0] + start) * pitch, pitch)

    @classmethod
    def of(cls, member: Member, sharding: Sharding) -> Iterator[_Rows]:
        rows, count = sharding.box.shape[0], max(1, _PIECE // math.prod(sharding.shape[1:]))
        for start in range(0, rows, count):
            yield cls(member, sharding, start, min(count, rows - start))

    def take(self, local: Tensor) -> Tensor:
        return real_view(local)[self._span]

    def our_columns(self, whole: Tensor, sharding: Sharding) -> Tensor:
        offsets, shape = sharding.box
        return Box((0, *offsets[1:]), (len(whole), *shape[1:])).of(real_view(whole))

    def joined(self, ours: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> State:
        """All columns of several tensors, which travel together."""
        keys = sorted(ours, key=lambda key: -real_view(ours[key]).itemsize)  # keeps each aligned
        parts = [real_view(ours[key]) for key in keys]
        shapes = [(self.whole.shape[0], *shardings[key].shape[1:]) for key in keys]
        sizes = [math.prod(s) * part.itemsize for s, part in zip(shapes, parts, strict=True)]
        buffer, whole = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device), {}
        for key, part, shape, raw in zip(keys, parts, shapes, buffer.split(sizes), strict=True):
            whole[key] = raw.view(part.dtype).view(shape)
            self.our_columns(whole[key], shardings[key]).copy_(part)
        overlay(buffer, self._groups)
        return whole


def _in_blocks_of_whole(
    member: Member, sharding: Sharding, live: Mapping[str, Any], noise: Mapping[str, int]
) -> State:
    layout, plain = member.layout.moments, plain_moments(member)
    shardings = {key: sharding.for_slot(slot) for key, slot in layout.slots.items()}
    saved = {
        key: live[key].new_zeros(live[key].shape if slot.elementwise else shardings[key].box.shape)
        for key, slot in layout.slots.items()
    }
    for rows in _Rows.of(member, sharding):
        codes = {key: rows.take(live[key]) for key in layout.slots}
        values = _recoded(member, rows.ours, codes, layout, plain, noise)
        values = rows.joined(values, dict.fromkeys(values, sharding))
        for key, whole in _recoded(member, rows.whole, values, plain, layout, noise).items():
            rows.take(saved[key]).copy_(rows.our_columns(whole, shardings[key]))
    return saved


def _in_blocks_of_shard(
    member: Member,
    sharding: Sharding,
    stored: MomentLayout,
    saved: Mapping[str, Tensor],
    noise: Mapping[str, int],
) -> State:
    layout, plain = member.layout.moments, plain_moments(member)
    shardings = {key: sharding.for_slot(slot) for key, slot in stored.slots.items()}
    live = {key: zeros(member, slot, member.order) for key, slot in layout.slots.items()}
    for rows in _Rows.of(member, sharding):
        codes = rows.joined({key: rows.take(saved[key]) for key in stored.slots}, shardings)
        values = _recoded(member, rows.whole, codes, stored, plain, noise)
        values = {key: rows.our_columns(value, sharding) for key, value in values.items()}
        targets = {key: rows.take(tensor) for key, tensor in live.items()}
        recode(member, rows.ours, values, plain, targets, layout, noise)
    return live


def _recoded(
    member: Member,
    region: Region,
    source: Mapping[str, Tensor],
    source_layout: MomentLayout,
    layout: MomentLayout,
    noise: Mapping[str, int],
) -> dict[str, Tensor]:
    result = {key: zeros(member, slot, None, region) for key, slot in layout.slots.items()}
    recode(member, region, source, source_layout, result, layout, noise)
    return result
