"""Brings gradients back from the host for a step, a bucket of whole tensors at a time.

All stages of the rule run on one bucket before any runs on the next. So a gradient is uploaded only
once, however often the rule reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor
from leanstep._offload import transfers
from leanstep._offload.host_gradients import HostGradient
from leanstep._offload.loads import Load, overlap
from leanstep._offload.stand_ins import StandIn
from leanstep._offload.transfers import Transfers
from leanstep._torch.devices import refuse_capture
from leanstep._torch.pinned import aligned

BUCKET_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 25}
"""The most elements that a bucket has on one rank, unless a single tensor is larger.

A CPU gains little from larger buckets.
"""
STAGING = "gradient staging"
"""The name of the operand through which the stages reach the step's `Staging`."""


def share_of_bucket(param: Tensor) -> float:
    """The fraction of a bucket that a parameter fills.

    A sharded parameter counts as its average shard. So the result is the same on all ranks, and
    their buckets and collectives match.
    """
    share = param.numel() / BUCKET_ELEMENTS["cpu" if param.is_cpu else "other"]
    if is_dtensor(param):
        for mesh_dim, placement in enumerate(param.placements):
            if not placement.is_replicate():
                share /= param.device_mesh.size(mesh_dim)
    return share


class Buckets(NamedTuple):
    """What a batch must know of its `Staging`."""

    bounds: tuple[int, ...]
    """The place of each bucket's first parameter, and then the number of parameters."""
    is_on_host: tuple[bool, ...]
    """For each parameter, whether its gradient is fetched from the host with its bucket."""
    has_sums: bool
    """Whether the step can use the sums that were taken as those gradients went to the host."""


class _Fetch(NamedTuple):
    """The gradients that one bucket has on one device."""

    places: list[int]
    load: Load
    region: range
    """The bytes of the staging memory that the gradients are uploaded to."""
    memory: Tensor
    """A view of that region."""


class Staging:
    """The device memory into which one step fetches its offloaded gradients.

    Buckets use the two ends of the memory in turn, so that one bucket can be uploaded while the
    one before it is in use.

    `grads` has a plain tensor in place of each stand-in. That tensor has the right values once its
    bucket has been fetched.
    """

    def __init__(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], has_sums: bool = False
    ) -> None:
        self.grads = list(grads)
        self._sources: dict[int, HostGradient] = {}
        for place, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if not isinstance(grad, StandIn):
                continue
            # Sharded vectors cannot wait for their bucket, since the ranks exchange parts of them
            # before the first one.
            must_fetch_now = grad.view_of or (param.dim() == 1 and is_dtensor(param))
            source = grad.source
            if isinstance(source, HostGradient) and source.resident is None and not must_fetch_now:
                self._sources[place] = source
            else:
                self.grads[place] = grad.fetched()
        # This runs at every step, and `map` keeps the loop over the parameters in C.
        is_on_host = tuple(map(self._sources.__contains__, range(len(params))))
        self.buckets = Buckets(_bucket_bounds(map(share_of_bucket, params)), is_on_host, has_sums)
        self._fetches: dict[int, list[_Fetch]] = defaultdict(list)
        self._last_upload: dict[torch.device, tuple[range, Any]] = {}
        """For each device, the region of the latest upload and an event from just before it."""
        for device in {source.device for source in self._sources.values()}:
            refuse_capture(device, "fetch offloaded gradients")
            self._lay_out(device)

    def _places_by_bucket(self, device: torch.device) -> dict[int, list[int]]:
        """The places of the gradients to fetch to `device`, for each bucket that has any."""
        sources = self._sources
        by_bucket = {}
        for bucket, (start, stop) in enumerate(pairwise(self.buckets.bounds)):
            places = [
                place
                for place in range(start, stop)
                if place in sources and sources[place].device == device
            ]
            if places:
                by_bucket[bucket] = places
        return by_bucket

    def _lay_out(self, device: torch.device) -> None:
        """Allocate the staging memory of one device, and give each gradient its part of it."""
        by_bucket = self._places_by_bucket(device)
        loads = [
            Load([self._sources[place].span() for place in places]) for places in by_bucket.values()
        ]
        sizes = [aligned(load.size) for load in loads]
        # There must be room for any one bucket, and within the limit for any two in a row.
        largest_pair = max(map(sum, pairwise([0, *sizes])))
        total = max(*sizes, min(largest_pair, aligned(transfers.WAITING_GRADIENT_BYTES)))
        memory = torch.empty(total, dtype=torch.uint8, device=device)
        for turn, (bucket, places) in enumerate(by_bucket.items()):
            load = loads[turn]
            start = total - sizes[turn] if turn % 2 else 0
            region = range(start, start + load.size)
            self._fetches[bucket].append(_Fetch(places, load, region, memory[start : region.stop]))
            for place, offset in zip(places, load.offsets, strict=True):
                self.grads[place] = self._sources[place].view_in(memory, start + offset)

    def fetch(self, bucket: int) -> None:
        """Give the tensors in `grads` that belong to a bucket their values."""
        for fetch in self._fetches[bucket]:
            self._upload(fetch)
            for place in fetch.places:
                self._sources[place].complete(self.grads[place])

    def _upload(self, fetch: _Fetch) -> None:
        """Queue the upload of a bucket.

        It may begin while the previous bucket is still in use, unless their regions overlap.
        """
        device = fetch.memory.device
        hosts = [self._sources[place].memory for place in fetch.places]
        now = Transfers.of(device).now()
        in_use, free_since = self._last_upload.get(device, (fetch.region, now))
        if overlap(fetch.region, in_use):
            free_since = now
        Transfers.of(device).upload(fetch.load, hosts.__getitem__, fetch.memory, free_since)
        self._last_upload[device] = fetch.region, now

    def sums(self, places: Iterable[int], device: torch.device) -> Tensor:
        """A row of `MEASURES` for each of these gradients, without fetching them."""
        return torch.stack([self._sources[place].sums().to(device) for place in places])


def _bucket_bounds(shares: Iterable[float]) -> tuple[int, ...]:
    """Fill buckets with parameters of these shares, in order, and return `Buckets.bounds`."""
    bounds = [0]
    count = 0
    filled = 0.0
    for share in shares:
        if filled and filled + share > 1:
            bounds.append(count)
            filled = 0.0
        count += 1
        filled += share
    return (*bounds, count)
