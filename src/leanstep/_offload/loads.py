"""A load is a set of spans of host memory that travel to the device and back together.

Spans that are neighbours in host memory are moved by one copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from leanstep._torch.pinned import ALIGNMENT, aligned, slab_of

HostOf: TypeAlias = Callable[[int], Tensor]
"""Returns the host tensor of a span, given the span's number, since a load keeps no tensor."""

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
    """Neighbouring spans of one allocation that travel in the same directions."""

    allocation: int
    """The address of the pinned slab, or else of the tensor, that holds the spans."""
    goes_up: bool
    comes_back: bool
    first_span: int
    address: int
    """Where the spans begin in host memory."""
    offset: int
    """Where the spans begin in the load's device memory."""
    size: int


class Load:
    """Lays spans out in device memory, and copies them there and back.

    `offsets` has the byte at which each span begins there, and `size` the bytes needed in all.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.offsets = [0] * len(spans)
        self.size = 0
        self._copies: list[_Copy] = []
        addresses = [span.host.data_ptr() + span.start for span in spans]
        neighbour = None  # the route and the address that a span needs to join the last copy
        for number in sorted(range(len(spans)), key=addresses.__getitem__):
            span = spans[number]
            address = addresses[number]
            if not span.size:
                continue
            slab = slab_of(span.host)
            allocation = span.host.data_ptr() if slab is None else slab.address
            route = allocation, span.goes_up, span.comes_back
            if neighbour == (route, address):
                copy = self._copies.pop()
            else:
                # A copy is aligned as on the host, so that the spans that join it stay aligned.
                offset = aligned(self.size) + address % ALIGNMENT
                copy = _Copy(*route, number, address, offset, 0)
            end = address + span.size
            copy = copy._replace(size=end - copy.address)
            self._copies.append(copy)
            self.offsets[number] = copy.offset + address - copy.address
            self.size = copy.offset + copy.size
            # A copy may include the padding between two tensors, but no unwanted part of a tensor.
            ends_tensor = span.start + span.size == span.host.nbytes
            next_address = aligned(end) if ends_tensor else end
            neighbour = route, next_address
        self.reads = _extents([copy for copy in self._copies if copy.goes_up])
        self.writes = _extents([copy for copy in self._copies if copy.comes_back])

    def upload(self, host_of: HostOf, memory: Tensor) -> None:
        """Queue the copies from the host into `memory`, which is `size` bytes on the device."""
        for copy, host, device in self._ends(host_of, memory):
            if copy.goes_up:
                device.copy_(host, non_blocking=True)

    def download(self, host_of: HostOf, memory: Tensor) -> None:
        """Queue the copies from `memory` back to the host."""
        for copy, host, device in self._ends(host_of, memory):
            if copy.comes_back:
                host.copy_(device, non_blocking=True)

    def _ends(self, host_of: HostOf, memory: Tensor) -> Iterator[tuple[_Copy, Tensor, Tensor]]:
        """Yield each copy with its bytes on the host and its bytes on the device."""
        for copy in self._copies:
            first = host_of(copy.first_span)
            slab = slab_of(first)
            if slab is not None:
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
    """The host memory that `copies` touch. They must be sorted by address."""
    extents: Extents = {}
    for copy in copies:
        end = copy.address + copy.size
        known = extents.get(copy.allocation, range(copy.address, end))
        extents[copy.allocation] = range(known.start, max(known.stop, end))
    return extents
