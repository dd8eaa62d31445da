"""Blocks of a sharded 1-D tensor that a cut passes through.

The elements of a block share their scales, so a step must see them together to be the same on any
number of ranks. Every rank that holds part of such a *seam* keeps the state of all of it, and takes
its whole step. The weights and gradients of all seams travel in one collective.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._distributed.collectives import overlay
from leanstep._distributed.sharding import Sharding
from leanstep._kernel.bucket import Part, check_gradient
from leanstep._kernel.member import Member
from leanstep._kernel.views import real_view
from leanstep._kernel.watch import watch
from leanstep._vocabulary import BLOCK


class Portion(NamedTuple):
    """Some of a parameter's elements, which take their step as if they were a tensor."""

    number: int
    """The parameter's place among the members."""
    part: Part | None
    counts: bool = True
    """Whether this rank is the one that adds them to sums."""


class Seams:
    """Parts the members with seams into the blocks that are wholly here, and their seams."""

    def __init__(self, members: Sequence[Member], grads: Sequence[Tensor]) -> None:
        self.portions = [Portion(number, None) for number in range(len(members))]
        self._numbers = [number for number, member in enumerate(members) if member.has_seams]
        self._insides: list[tuple[int, slice]] = []
        self._seam_grads: list[Tensor] = []
        self._fragments: list[tuple[int, slice]] = []
        self._weights: list[Tensor] = []
        self._carried_weights: list[Tensor] = []
        self._carried_grads: list[Tensor] = []
        self._buffers: list[tuple[Tensor, list[Any]]] = []

        alike: dict[tuple[Any, ...], list[tuple[int, Sharding]]] = defaultdict(list)
        for number in self._numbers:
            member = members[number]
            check_gradient(member, grads[number])
            assert member.sharding is not None
            key = (member.param.device, *member.sharding.row_groups)
            alike[key].append((number, member.sharding))
        self._watch = watch([grads[number] for number in self._numbers])

        for (device, *groups), vectors in alike.items():
            seams = [(n, start) for n, sharding in vectors for start in _seam_starts(sharding)]
            sizes = [
                BLOCK * t.element_size() for n, _ in seams for t in (members[n].param, grads[n])
            ]
            buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
            self._buffers.append((buffer, groups))
            blocks = buffer.split(sizes)
            for number, _ in vectors:
                self._add_inside(number, members[number])
            for (number, start), weight, grad in zip(seams, blocks[::2], blocks[1::2], strict=True):
                member = members[number]
                weight, grad = weight.view(member.param.dtype), grad.view(grads[number].dtype)
                self._add_seam(number, member, start, weight, grad)

    def _add_inside(self, number: int, member: Member) -> None:
        held, length = _held(member), len(member.param)
        start = min(-(-held.start // BLOCK) * BLOCK, held.stop)
        stop = held.stop if held.stop == length else max(held.stop // BLOCK * BLOCK, start)
        inside = slice(start - held.start, stop - held.start)
        self._insides.append((number, inside))
        offset = start - member.region.first_index if stop > start else 0
        self.portions[number] = Portion(number, Part(real_view(member.local)[inside], offset))

    def _add_seam(
        self, number: int, member: Member, start: int, weight: Tensor, grad: Tensor
    ) -> None:
        held, length = _held(member), min(BLOCK, len(member.param) - start)
        low, high = max(start, held.start), min(start + length, held.stop)
        if low < high:
            part = Part(weight[:length], start - member.region.first_index)
            self.portions.append(Portion(number, part, counts=low == start))
            self._seam_grads.append(grad[:length])
            here, in_block = (
                slice(low - held.start, high - held.start),
                slice(low - start, high - start),
            )
            self._fragments.append((number, here))
            self._weights.append(real_view(member.local)[here])
            self._carried_weights.append(weight[in_block])
            self._carried_grads.append(grad[in_block])

    def feed(self, grads: Sequence[Tensor]) -> list[Tensor] | None:
        """A gradient for each portion, or None if the gradients have changed their kind."""
        if self._watch.locate([grads[number] for number in self._numbers]) is None:
            return None
        for buffer, _ in self._buffers:
            buffer.zero_()
        _copy(self._carried_weights, self._weights)
        _copy(self._carried_grads, [grads[number][here] for number, here in self._fragments])
        portions = [*grads, *self._seam_grads]
        for number, inside in self._insides:
            portions[number] = grads[number][inside]
        return portions

    def exchange(self) -> None:
        for buffer, groups in self._buffers:
            overlay(buffer, groups)

    def write_back(self) -> None:
        _copy(self._weights, self._carried_weights)


def _held(member: Member) -> range:
    assert member.sharding is not None
    (start,), (length,) = member.sharding.box
    return range(start, start + length)


def _seam_starts(sharding: Sharding) -> list[int]:
    cuts = [run.start for run in sharding.runs(0) if run]
    return sorted({cut // BLOCK * BLOCK for cut in cuts if cut % BLOCK})


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
