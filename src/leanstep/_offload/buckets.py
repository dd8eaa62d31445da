"""Brings gradients back from the host for a step, a bucket of whole tensors at a time.

Every stage of the rule runs on one bucket before the next, so a gradient crosses the link once
however often the rule reads it.
"""

from __future__ import annotations

import math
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
from leanstep._step.settings import Settings
from leanstep._torch.devices import refuse_capture
from leanstep._torch.pinned import aligned

BUCKET_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 25}
"""How many a rank takes at once, unless one tensor is larger. A CPU gains little by more."""
STAGING = "gradient staging"
"""The operand through which the stages reach the step's `Staging`."""


def share_of_bucket(param: Tensor) -> float:
    """The same on all ranks, so that their buckets and collectives match."""
    share = param.numel() / BUCKET_ELEMENTS["cpu" if param.is_cpu else "other"]
    for dim, placement in enumerate(param.placements) if is_dtensor(param) else ():
        share /= 1 if placement.is_replicate() else param.device_mesh.size(dim)  # type: ignore[attr-defined]
    return share


class Buckets(NamedTuple):
    """What a batch must know of its `Staging`."""

    bounds: tuple[int, ...]
    """The place of each bucket's first parameter, and then the number of all."""
    is_on_host: tuple[bool, ...]
    has_sums: bool
    """Whether what was measured of those gradients on their way to the host serves this step."""


class _Fetch(NamedTuple):
    """The gradients that one bucket has on one device."""

    places: list[int]
    load: Load
    region: range
    """The bytes of the step's device memory that they go to."""
    memory: Tensor


class Staging:
    """Device memory for one step. Buckets take its two ends in turn, so the next can be on its way.

    `grads` has a plain tensor for each stand-in, with the right values once its bucket is fetched.
    """

    def __init__(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], has_sums: bool = False
    ) -> None:
        self.grads, self._sources = list(grads), dict[int, HostGradient]()
        for place, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if not isinstance(grad, StandIn):
                continue
            # The ranks exchange parts of sharded vectors before the first bucket.
            is_plain = grad.view_of or (param.dim() == 1 and is_dtensor(param))
            if (
                isinstance(grad.source, HostGradient)
                and grad.source.resident is None
                and not is_plain
            ):
                self._sources[place] = grad.source
            else:
                self.grads[place] = grad.fetched()
        is_on_host = tuple(map(self._sources.__contains__, range(len(params))))
        self.buckets = Buckets(_bounds(map(share_of_bucket, params)), is_on_host, has_sums)
        self._fetches: dict[int, list[_Fetch]] = defaultdict(list)
        self._last: dict[torch.device, tuple[range, Any]] = {}
        for device in {source.device for source in self._sources.values()}:
            refuse_capture(device, "fetch offloaded gradients")
            self._lay_out(device)

    def _places(self, bucket: int, device: torch.device) -> list[int]:
        places = range(*self.buckets.bounds[bucket : bucket + 2])
        return [n for n in places if n in self._sources and self._sources[n].device == device]

    def _lay_out(self, device: torch.device) -> None:
        buckets = range(len(self.buckets.bounds) - 1)
        members = {n: places for n in buckets if (places := self._places(n, device))}
        loads = [Load([self._sources[n].span() for n in places]) for places in members.values()]
        sizes = [aligned(load.size) for load in loads]
        pair = max(map(sum, pairwise([0, *sizes])))
        total = max(*sizes, min(pair, aligned(transfers.WAITING_GRADIENT_BYTES)))
        memory = torch.empty(total, dtype=torch.uint8, device=device)
        for turn, (bucket, places) in enumerate(members.items()):
            start, load = (total - sizes[turn]) * (turn % 2), loads[turn]
            region = range(start, start + load.size)
            self._fetches[bucket].append(_Fetch(places, load, region, memory[start : region.stop]))
            for place, offset in zip(places, load.offsets, strict=True):
                self.grads[place] = self._sources[place].view_in(memory, start + offset)

    def fetch(self, bucket: int) -> None:
        for fetch in self._fetches[bucket]:
            self._upload(fetch)
            for place in fetch.places:
                self._sources[place].complete(self.grads[place])

    def _upload(self, fetch: _Fetch) -> None:
        """It may begin while the last bucket is still in use, unless it needs that one's memory."""
        device, hosts = fetch.memory.device, [self._sources[n].memory for n in fetch.places]
        now = Transfers.of(device).now()
        in_use, free_since = self._last.get(device, (fetch.region, now))
        if overlap(fetch.region, in_use):
            free_since = now
        Transfers.of(device).upload(fetch.load, hosts.__getitem__, fetch.memory, free_since)
        self._last[device] = fetch.region, now

    def sums(self, places: Iterable[int], device: torch.device) -> Tensor:
        return torch.stack([self._sources[place].sums().to(device) for place in places])


def _bounds(shares: Iterable[float]) -> tuple[int, ...]:
    bounds, filled = [0, 0], 0.0
    for share in shares:
        if filled and filled + share > 1:
            bounds, filled = [*bounds, bounds[-1]], 0.0
        bounds[-1] += 1
        filled += share
    return tuple(bounds)


def can_reuse_sums(settings: Settings, dynamic_scale: float) -> bool:
    """Unscaling by a power of two is exact. A clamp, or another scale, changes what is summed."""
    scale = {"fixed": settings.options[0]["loss_scale"], "dynamic": dynamic_scale}.get(
        settings.step.loss_scale or "", 1
    )
    is_exact = scale >= 1 and math.frexp(scale)[0] == 0.5
    return is_exact and not any(config.transform.clamps for config in settings.configs)
