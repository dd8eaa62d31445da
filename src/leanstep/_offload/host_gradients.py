"""A gradient that lies in host memory, and what is known of it on the device.

It is measured on its way to the host, so that norms and checks for inf need no transfer.
Multiplications wait until it is next fetched.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from leanstep._offload.loads import Load, Span
from leanstep._offload.outbox import Outbox, Part, Shipment
from leanstep._offload.stand_ins import Scaling, Source, scaled
from leanstep._schedule.accumulation import LARGEST, RESULTS, Onto
from leanstep._schedule.control import MEASURES
from leanstep._torch.devices import refuse_capture
from leanstep._torch.modes import outside_autograd
from leanstep._torch.tensors import memory_order, why_unreadable


class HostGradient(Source):
    """`memory` is flat, and holds the elements in the order in which `like` has them in memory."""

    def __init__(self, memory: Tensor, like: Tensor, backend: str, outbox: Outbox) -> None:
        super().__init__()
        self.memory, self.device = memory, like.device
        self.like = torch.empty_like(like, device="meta")
        self._backend, self._outbox = backend, outbox
        self._scalings: list[Scaling] = []
        self._sent: tuple[Shipment, slice] | None = None
        """The shipment that last wrote `memory`, and this gradient's rows in it. None if zero."""

    def span(self) -> Span:
        """What to upload to read the gradient. Pass the device's copy to `complete` after that."""
        self._flush()
        return Span(self.memory, 0, self.memory.nbytes, self._sent is not None, False)

    def view_in(self, memory: Tensor, offset: int) -> Tensor:
        """The device's copy, which begins at a byte of `memory`."""
        flat = memory.narrow(0, offset, self.like.nbytes).view(self.like.dtype)
        return flat.as_strided(self.like.shape, self.like.stride())

    def complete(self, values: Tensor) -> Tensor:
        """Apply to the device's copy all that the host's has yet to undergo."""
        return scaled(self._scalings, values.zero_() if self._sent is None else values)

    def read(self) -> Tensor:
        load = Load([self.span()])
        memory = torch.empty(load.size, dtype=torch.uint8, device=self.device)
        self._outbox.transfers.upload(load, lambda _: self.memory, memory)
        return self.complete(self.view_in(memory, load.offsets[0]))

    def write(self, values: Tensor) -> None:
        self._put(values, Onto.NOTHING)

    def add(self, other: Tensor) -> bool:
        if reason := why_unreadable(other):
            raise RuntimeError(f"cannot add to an offloaded gradient a tensor that {reason}")
        if self._sent is None and self._scalings:  # a product of zero may be NaN
            self.write(self.read())
        self._put(other, Onto.ZERO if self._sent is None else Onto.SUM)
        return True

    def zero(self) -> bool:
        self._sent, self._scalings = None, []
        return True

    def scale(self, scaling: Scaling) -> bool:
        self._scalings.append(scaling)
        return True

    def extremes(self) -> Tensor:
        results = self._results()
        largest = results[:, RESULTS.index(LARGEST)].where(~results[:, 0].isnan(), math.nan)
        return scaled(self._scalings, largest.to(self.like.dtype.to_real()))

    def sums(self) -> Tensor:
        """The `MEASURES` of the gradient, as if multiplications had not rounded it."""
        of_parts = self._results()[:, : len(MEASURES)]
        sums = of_parts[0] if len(of_parts) == 1 else of_parts.sum(0)
        if not self._scalings:
            return sums
        sums = sums * scaled(self._scalings, sums.new_ones(1)) ** 2
        return sums.where(~self.extremes().isinf().any() | sums.isnan(), math.inf)

    def norm(self, order: float) -> Tensor | None:
        if order == math.inf and not self.like.is_complex():
            return self.extremes().abs().max()
        return self.sums()[0].sqrt() if order == 2 else None

    def _flush(self) -> None:
        with outside_autograd():
            self._outbox.flush(self.memory)

    def _results(self) -> Tensor:
        """A row of `RESULTS` for each part in which the gradient travelled."""
        if self._sent is None:
            return torch.zeros(1, len(RESULTS), dtype=torch.float64, device=self.device)
        self._flush()
        shipment, rows = self._sent
        return shipment.results()[rows]

    def _put(self, values: Tensor, onto: Onto) -> None:
        refuse_capture(self.device, "offload a gradient")
        with outside_autograd():
            values, order = values.detach().resolve_conj().resolve_neg(), memory_order(self.like)
            flat = (values if order is None else values.permute(order)).contiguous().view(-1)
            part = Part(self.memory, 0, flat, self._scalings if onto is Onto.SUM else [])
            self._sent, self._scalings = self._outbox.put(part, onto, self._backend), []
