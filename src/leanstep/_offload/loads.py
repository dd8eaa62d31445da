"""A load is host memory that goes to the device together. Neighbours in it share one copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from leanstep._torch.pinned import ALIGNMENT, aligned, slab_of

HostOf: TypeAlias = Callable[[int], Tensor]
"""Gives the host tensor of a span, by the span's number. A load keeps no tensor alive."""

Extents: TypeAlias = dict[int, range]
"""For each allocation on the host, by its address, the addresses that a load may touch."""


class Span(NamedTuple):
    """Bytes of a contiguous host tensor, and the directions in which they travel."""

    host: Tensor
    start: int
    size: int
    goes_up: bool
    comes_back: bool


class _Copy(NamedTuple):
    """Neighbouring spans that travel alike."""

    allocation: int
    goes_up: bool
    comes_back: bool
    first_span: int
    address: int
    offset: int
    """Where they begin in the load's device memory."""
    size: int


class Load:
    """Lays spans out in device memory. `offsets` has the place of each, and `size` the total."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.offsets, self.size = [0] * len(spans), 0
        self._copies: list[_Copy] = []
        addresses = [span.host.data_ptr() + span.start for span in spans]
        neighbour = None
        for number in sorted(range(len(spans)), key=addresses.__getitem__):
            span, address = spans[number], addresses[number]
            if not span.size:
                continue
            slab = slab_of(span.host)
            allocation = span.host.data_ptr() if slab is None else slab.address
            route = allocation, span.goes_up, span.comes_back
            if neighbour == (route, address):
                copy = self._copies.pop()
            else:  # with the host's alignment, so that the spans that join it stay aligned
                offset = aligned(self.size) + address % ALIGNMENT
                copy = _Copy(*route, number, address, offset, 0)
            self._copies.append(copy := copy._replace(size=address + span.size - copy.address))
            self.offsets[number] = copy.offset + address - copy.address
            self.size, end = copy.offset + copy.size, address + span.size
            # A copy may take the padding after a tensor along, but no part of a tensor.
            ends_tensor = span.start + span.size == span.host.nbytes
            neighbour = route, aligned(end) if ends_tensor else end
        self.reads = _extents([copy for copy in self._copies if copy.goes_up])
        self.writes = _extents([copy for copy in self._copies if copy.comes_back])

    def upload(self, host_of: HostOf, memory: Tensor) -> None:
        """Queue the copies into `memory`, which is `size` bytes of the device."""
        for copy, host, device in self._ends(host_of, memory):
            if copy.goes_up:
                device.copy_(host, non_blocking=True)

    def download(self, host_of: HostOf, memory: Tensor) -> None:
        for copy, host, device in self._ends(host_of, memory):
            if copy.comes_back:
                host.copy_(device, non_blocking=True)

    def _ends(self, host_of: HostOf, memory: Tensor) -> Iterator[tuple[_Copy, Tensor, Tensor]]:
        for copy in self._copies:
            first = host_of(copy.first_span)
            if (slab := slab_of(first)) is not None:
                host = slab.bytes_at(copy.address, copy.size)
            else:
                whole = first.data.view(-1).view(torch.uint8)
                host = whole.narrow(0, copy.address - first.data_ptr(), copy.size)
            yield copy, host, memory.narrow(0, copy.offset, copy.size)


def room_for(size: int) -> int:
    """The most device memory that a span of this size adds to a load."""
    return aligned(size) + ALIGNMENT


def overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _extents(copies: Sequence[_Copy]) -> Extents:
    """`copies` are in the order of their addresses."""
    extents: Extents = {}
    for copy in copies:
        end = copy.address + copy.size
        known = extents.get(copy.allocation, range(copy.address, end))
        extents[copy.allocation] = range(known.start, max(known.stop, end))
    return extents
