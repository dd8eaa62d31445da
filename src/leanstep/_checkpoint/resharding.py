"""Converts between the state of this rank's shard and saved state, which is the whole parameter's.

Saved tensors are DTensors in the layout that one process would have, so any number of ranks can
load them. Where no cut splits a block, they are the live tensors. Otherwise the ranks that share a
row exchange data, a slice at a time:

- A 1-D tensor's blocks are the whole tensor's (see `split_blocks`), so codes and scales only move.
- A matrix's blocks begin at its shard's first column, so they are decoded and encoded again.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._backends.slices import Slice
from leanstep._distributed.collectives import overlay
from leanstep._distributed.sharding import Sharding, is_dtensor, local_part, narrowed
from leanstep._formats.layout import Slot, StateLayout
from leanstep._formats.noise import ROUNDING_ID, SEED
from leanstep._state.allocate import zeros
from leanstep._state.codes import plain
from leanstep._state.convert import conformed
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recode import Entry, recode, recoded
from leanstep._state.recognize import StateError, recognize_saved, residual_slots
from leanstep._torch.tensors import real_view

_SLICE_ELEMENTS = 1 << 16  # bounds the scratch memory

Ranges = tuple[range, ...]


def saved_entry(info: ParamInfo, entry: Mapping[str, Any], seed: int) -> Entry:
    """The tensors to save for a parameter. Its live `entry` must have been conformed."""
    sharding = info.sharding
    entry = {key: plain(value) for key, value in entry.items()}
    if STEP in entry and (entry[STEP].dtype != torch.int64 or entry[STEP].dim()):
        # torch or the user has put this count here.
        entry[STEP] = entry[STEP].to(torch.int64).reshape(())
    if sharding is None or not entry:
        return entry
    layout = info.layout
    slots = layout.slots | residual_slots(entry)
    tensors = {key: entry[key] for key in slots}
    if info.has_split_blocks:
        for key, slot in slots.items():
            if slot.elementwise:
                tensors[key] = info.shard_elements(entry[key])
            else:
                held = _items(slot, info.state_slice)
                saved = sharding.for_slot(slot).ranges
                tensors[key] = _moved(info, slot, entry[key], held, saved)
    elif layout.state.blocked and sharding.splits_blocks:
        # Loading rounds with `seed`. Another one here keeps the two roundings independent.
        tensors |= _in_blocks_of_whole(info, sharding, entry, _noise(info, entry, seed ^ 1))
    wrapped = {key: sharding.for_slot(slot).wrap(tensors[key]) for key, slot in slots.items()}
    return {**entry, **wrapped}


def check_placement(info: ParamInfo, entry: Mapping[str, Any]) -> None:
    """Raise unless `loaded_entry` can find this rank's part of each saved tensor."""
    if info.sharding is None:
        return
    _, slots = _saved_slots(info, entry)
    for key in slots:
        if is_dtensor(entry[key]):
            if entry[key].device_mesh != info.sharding.mesh:
                raise StateError(info, key, "lies on another mesh than the parameter")
        elif info.sharding.interleaved:
            raise StateError(info, key, "must be a DTensor, since the shards are interleaved")


def loaded_entry(
    info: ParamInfo, entry: Mapping[str, Any], seed: int, stored: StateLayout | None = None
) -> Entry:
    """New live state from a checked entry, whose tensors are DTensors or whole."""
    sharding = info.sharding
    layout = info.layout
    if sharding is None:
        return conformed(info, entry, seed, share=False, stored=stored)
    stored, slots = _saved_slots(info, entry)
    rest = {key: local_part(value) for key, value in entry.items() if key not in slots}
    tensors = {key: _our_part(entry[key], sharding.for_slot(slot)) for key, slot in slots.items()}
    if not (sharding.splits_blocks and (stored.blocked or info.has_split_blocks)):
        return conformed(info, rest | tensors, seed, share=False)

    noise = _noise(info, rest, seed)
    if len(sharding.shape) > 1:
        source = stored.coded
        target = layout.state.coded
        if stored.estimates or layout.state.estimates:
            target = source  # estimates need whole shards, so `conformed` converts them below
        target = target.only(dict(source.codecs))  # what was not saved starts from zero
        moments = _in_blocks_of_shard(info, sharding, source, target, tensors, noise)
        tensors = moments | {
            key: tensor.clone() for key, tensor in tensors.items() if key not in source.slots
        }
    else:
        blocks = info.blocks_touched
        for key, slot in slots.items():
            saved = sharding.for_slot(slot).ranges
            tensors[key] = _moved(info, slot, tensors[key], saved, _items(slot, blocks))
        if not info.has_split_blocks:
            moments = recoded(
                info, blocks, (blocks.row_length,), tensors, stored.coded, layout.state.coded, noise
            )
            kept = moments | {key: tensors[key] for key in residual_slots(entry)}
            tensors = {key: info.shard_elements(t, blocks).clone() for key, t in kept.items()}
    return conformed(info, copy.deepcopy(rest) | tensors, seed, share=True)


def _saved_slots(info: ParamInfo, entry: Mapping[str, Any]) -> tuple[StateLayout, dict[str, Slot]]:
    """The layout of a saved entry, and the slot of each of its tensors, master bits included."""
    stored = recognize_saved(info, entry)
    return stored, stored.slots | residual_slots(entry)


def _our_part(saved: Tensor, sharding: Sharding) -> Tensor:
    """This rank's part of a saved tensor, which is a DTensor or whole."""
    if not is_dtensor(saved):
        return narrowed(saved.detach(), sharding.ranges)
    if tuple(saved.placements) != sharding.placements:
        saved = saved.redistribute(placements=sharding.placements)
    return local_part(saved).detach()


def _noise(info: ParamInfo, entry: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The numbers from which stochastic rounding draws its noise for this entry."""
    number = entry.get(ROUNDING_ID, info.index)
    return {SEED: seed, STEP: int(entry.get(STEP, 1)), ROUNDING_ID: int(number)}


def _items(slot: Slot, blocks: Slice) -> Ranges:
    """The ranges that a run of blocks takes up in one saved tensor of a 1-D parameter."""
    start = slot.buffer.width(blocks.first_index)
    *rows, width = slot.shape((blocks.row_length,))
    return (*map(range, rows), range(start, start + width))


def _moved(info: ParamInfo, slot: Slot, held: Tensor, source: Ranges, target: Ranges) -> Tensor:
    """Gather the `target` items of one state tensor of a 1-D parameter. All its ranks must call it.

    Each rank contributes `held`, which has its `source` items.
    """
    assert info.sharding is not None
    result = torch.empty(tuple(map(len, target)), dtype=slot.dtype, device=info.state_device)
    length = slot.buffer.width(info.sharding.shape[0])
    for start in range(0, length, _SLICE_ELEMENTS):
        part = result.new_zeros(min(_SLICE_ELEMENTS, length - start))
        _paste(part, start, held.reshape(-1), source[-1].start)
        overlay(part, info.sharding.row_groups)
        _paste(result.view(-1), target[-1].start, part, start)
    return result


def _paste(target: Tensor, target_start: int, source: Tensor, source_start: int) -> None:
    """Copy the overlap of two runs of one sequence, which begin at the given indices in it."""
    start = max(target_start, source_start)
    length = min(target_start + len(target), source_start + len(source)) - start
    if length > 0:
        common = source.narrow(0, start - source_start, length)
        target.narrow(0, start - target_start, length).copy_(common)


class _Rows:
    """A run of this rank's rows of a matrix, as `ours` (our columns) and `whole` (all columns)."""

    def __init__(self, info: ParamInfo, sharding: Sharding, start: int, count: int) -> None:
        self._device = info.state_device
        self._groups = sharding.row_groups
        self._span = slice(start, start + count)
        self.our_shape = (count, *sharding.local_shape[1:])
        self.whole_shape = (count, *sharding.shape[1:])
        row_length = math.prod(sharding.shape[1:])
        first_row = sharding.ranges[0].start + start
        self.ours = info.slice_at(sharding.first_index + start * row_length, self.our_shape)
        self.whole = info.slice_at(first_row * row_length, self.whole_shape)

    @classmethod
    def of(cls, info: ParamInfo, sharding: Sharding) -> Iterator[_Rows]:
        """All of this rank's rows, in runs that are short enough to bound the scratch memory."""
        rows = sharding.local_shape[0]
        rows_per_run = max(1, _SLICE_ELEMENTS // math.prod(sharding.shape[1:]))
        for start in range(0, rows, rows_per_run):
            yield cls(info, sharding, start, min(rows_per_run, rows - start))

    def take(self, local: Tensor) -> Tensor:
        """A view of these rows in one of this rank's tensors."""
        return real_view(local)[self._span]

    def our_columns(self, whole: Tensor, sharding: Sharding) -> Tensor:
        return narrowed(real_view(whole), (range(len(whole)), *sharding.ranges[1:]))

    def joined(self, ours: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> Entry:
        """Gather all columns of these rows for several tensors, which travel in one buffer."""
        # With the widest dtypes first, each tensor is aligned in the buffer.
        keys = sorted(ours, key=lambda key: -real_view(ours[key]).itemsize)
        parts = [real_view(ours[key]) for key in keys]
        shapes = [(self.whole.rows, *shardings[key].shape[1:]) for key in keys]
        sizes = [math.prod(s) * part.itemsize for s, part in zip(shapes, parts, strict=True)]
        buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device)
        whole = {}
        for key, part, shape, raw in zip(keys, parts, shapes, buffer.split(sizes), strict=True):
            whole[key] = raw.view(part.dtype).view(shape)
            self.our_columns(whole[key], shardings[key]).copy_(part)
        overlay(buffer, self._groups)
        return whole


def _in_blocks_of_whole(
    info: ParamInfo, sharding: Sharding, live: Mapping[str, Any], noise: Mapping[str, int]
) -> Entry:
    """Encode a shard's live state again for saving, in the blocks of the whole matrix."""
    layout = info.layout.state.coded
    wide = layout.plain(info.layout.weight.master_dtype)
    shardings = {key: sharding.for_slot(slot) for key, slot in layout.slots.items()}
    saved = {}
    for key, slot in layout.slots.items():
        shape = live[key].shape if slot.elementwise else shardings[key].local_shape
        saved[key] = live[key].new_zeros(shape)
    for rows in _Rows.of(info, sharding):
        codes = {key: rows.take(live[key]) for key in layout.slots}
        values = recoded(info, rows.ours, rows.our_shape, codes, layout, wide, noise)
        values = rows.joined(values, dict.fromkeys(values, sharding))
        codes = recoded(info, rows.whole, rows.whole_shape, values, wide, layout, noise)
        for key, whole in codes.items():
            rows.take(saved[key]).copy_(rows.our_columns(whole, shardings[key]))
    return saved


def _in_blocks_of_shard(
    info: ParamInfo,
    sharding: Sharding,
    stored: StateLayout,
    layout: StateLayout,
    saved: Mapping[str, Tensor],
    noise: Mapping[str, int],
) -> Entry:
    """Encode saved state again in `layout`, in blocks that begin at this shard's first column."""
    wide = layout.plain(info.layout.weight.master_dtype)
    shardings = {key: sharding.for_slot(slot) for key, slot in stored.slots.items()}
    live = {key: zeros(info, slot, info.order) for key, slot in layout.slots.items()}
    for rows in _Rows.of(info, sharding):
        codes = rows.joined({key: rows.take(saved[key]) for key in stored.slots}, shardings)
        values = recoded(info, rows.whole, rows.whole_shape, codes, stored, wide, noise)
        values = {key: rows.our_columns(value, sharding) for key, value in values.items()}
        targets = {key: rows.take(tensor) for key, tensor in live.items()}
        recode(info, rows.ours, values, wide, targets, layout, noise)
    return live
