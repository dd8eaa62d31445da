"""A gradient that lies in host memory, and what is known of it on the device.

The gradient is measured on its way to the host, so that norms and checks for inf need no transfer.
Multiplications are only noted, and are applied when the gradient is next fetched.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from leanstep._offload.loads import Load, Span
from leanstep._offload.outbox import GradientPart, Outbox, Shipment
from leanstep._offload.stand_ins import Scaling, Source, scaled
from leanstep._schedule.accumulation import LARGEST, RESULTS, Onto
from leanstep._schedule.control import MEASURES
from leanstep._torch.devices import refuse_capture
from leanstep._torch.modes import outside_autograd
from leanstep._torch.tensors import memory_order, why_unreadable

_MOST_SCALINGS = 8
"""How many multiplications may wait. Each is repeated whenever the gradient is read or measured."""


class HostGradient(Source):
    """The values behind the stand-in of an offloaded gradient.

    `memory` is a flat host tensor. It holds the elements in the memory order of `like`.
    """

    def __init__(self, memory: Tensor, like: Tensor, backend: str, outbox: Outbox) -> None:
        super().__init__()
        self.memory = memory
        self.device = like.device
        self.like = torch.empty_like(like, device="meta")
        self._backend = backend
        self._outbox = outbox
        self._scalings: list[Scaling] = []
        """The multiplications that have yet to be applied to the values in `memory`."""
        self._sent: tuple[Shipment, slice] | None = None
        """The shipment that last wrote `memory`, and this gradient's rows in its results.

        None means that the gradient is zero, whatever `memory` holds.
        """

    def span(self) -> Span:
        """The bytes to upload to read the gradient. Pass the device's copy to `complete` next."""
        self._flush()
        has_values = self._sent is not None
        return Span(self.memory, 0, self.memory.nbytes, goes_up=has_values, comes_back=False)

    def view_in(self, memory: Tensor, offset: int) -> Tensor:
        """A view, shaped like the gradient, of the device's `memory` from the byte `offset` on."""
        flat = memory.narrow(0, offset, self.like.nbytes).view(self.like.dtype)
        return flat.as_strided(self.like.shape, self.like.stride())

    def complete(self, values: Tensor) -> Tensor:
        """Apply the pending zeroing and multiplications to the device's copy, in place."""
        if self._sent is None:
            values.zero_()
        return scaled(self._scalings, values)

    def read(self) -> Tensor:
        load = Load([self.span()])
        memory = torch.empty(load.size, dtype=torch.uint8, device=self.device)
        self._outbox.transfers.upload(load, lambda _: self.memory, memory)
        return self.complete(self.view_in(memory, load.offsets[0]))

    def write(self, values: Tensor) -> None:
        self._put(values, Onto.NOTHING)

    def add(self, other: Tensor) -> bool:
        if other.dtype != self.like.dtype:
            return False
        if reason := why_unreadable(other):
            raise RuntimeError(f"cannot add to an offloaded gradient a tensor that {reason}")
        if self._sent is None and self._scalings:
            # Zero times inf is NaN, so a zeroed gradient that was multiplied may not be zero.
            self.write(self.read())
        self._put(other, Onto.ZERO if self._sent is None else Onto.SUM)
        return True

    def zero(self) -> bool:
        self._sent = None
        self._scalings = []
        return True

    def scale(self, scaling: Scaling) -> bool:
        if len(self._scalings) >= _MOST_SCALINGS:
            self.write(self.read())
        self._scalings.append(scaling)
        return True

    def extremes(self) -> Tensor:
        results = self._results()
        # `LARGEST` leaves NaNs out, but they show in the sum of squares, which is column 0.
        largest = results[:, RESULTS.index(LARGEST)].where(~results[:, 0].isnan(), math.nan)
        return scaled(self._scalings, largest.to(self.like.dtype.to_real()))

    def sums(self) -> Tensor:
        """The `MEASURES` of the gradient, as if the pending multiplications did not round it."""
        part_sums = self._results()[:, : len(MEASURES)]
        sums = part_sums[0] if len(part_sums) == 1 else part_sums.sum(0)
        if not self._scalings:
            return sums
        sums = sums * scaled(self._scalings, sums.new_ones(1)) ** 2
        # The multiplications may overflow the gradient's dtype, although the fp64 sums are finite.
        overflows = self.extremes().isinf().any()
        return sums.where(~overflows | sums.isnan(), math.inf)

    def norm(self, order: float) -> Tensor | None:
        if order == math.inf and not self.like.is_complex():
            return self.extremes().abs().max()
        if order == 2:
            return self.sums()[0].sqrt()
        return None

    def _flush(self) -> None:
        with outside_autograd():
            self._outbox.flush(self.memory)

    def _results(self) -> Tensor:
        """A row of `RESULTS` for each part in which the gradient travelled to the host."""
        if self._sent is None:
            return torch.zeros(1, len(RESULTS), dtype=torch.float64, device=self.device)
        self._flush()
        shipment, rows = self._sent
        return shipment.results()[rows]

    def _put(self, values: Tensor, onto: Onto) -> None:
        """Hand `values` to the outbox, to be added to the gradient or to replace it."""
        refuse_capture(self.device, "offload a gradient")
        with outside_autograd():
            values = values.detach().resolve_conj().resolve_neg()
            order = memory_order(self.like)
            if order is not None:
                values = values.permute(order)
            scalings = self._scalings if onto is Onto.SUM else []
            part = GradientPart(self.memory, 0, values.contiguous().view(-1), scalings)
            self._sent = self._outbox.put(part, onto, self._backend)
            self._scalings = []
