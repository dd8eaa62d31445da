"""A gradient that lies in host memory, and what is known of it on the device.

It passes through the device's transfer buffers in pieces. Each piece is measured on its way, so
that norms and checks for inf need no transfer, and multiplications wait until it is next fetched.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from leanstep._backends.devices import refuse_capture
from leanstep._backends.tensors import memory_order, real_view
from leanstep._runtime import transfers
from leanstep._runtime.measuring import measured
from leanstep._runtime.stand_ins import Scaling, Source
from leanstep._runtime.transfers import Copy, Transfers
from leanstep._schedule.control import MEASURES


class HostGradient(Source):
    """`memory` is flat, and holds the elements in the order in which `like` has them in memory."""

    def __init__(self, memory: Tensor, like: Tensor, backend: str) -> None:
        super().__init__()
        self._memory, self._backend, self.device = memory, backend, like.device
        self.like = torch.empty_like(like, device="meta")
        self._transfers, self._is_zero = Transfers.of(self.device), True
        self._transfers.reserve(min(transfers.BUFFER_BYTES, memory.nbytes))
        self._scalings: list[Scaling] = []
        self._sums = self._extremes = self.like

    def read(self) -> Tensor:
        self.read_into(values := torch.empty_like(self.like, device=self.device))
        return values

    def read_into(self, target: Tensor, free_since: object = None) -> None:
        """`target` lies like the gradient. `free_since` is as in `Transfers.upload`."""
        if self._is_zero:
            target.zero_()
        else:
            self._transfers.upload(self._flat(target), self._memory, free_since)
        _apply(self._scalings, target)

    def write(self, values: Tensor) -> None:
        self._store(Tensor.copy_, values, reads=False)

    def add(self, other: Tensor) -> bool:
        self._store(Tensor.add_, other, reads=True)
        return True

    def zero(self) -> bool:
        self._is_zero, self._scalings = True, []
        self._sums = torch.zeros(len(MEASURES), dtype=torch.float64, device=self.device)
        self._extremes = self._sums.new_zeros(1, dtype=self.like.dtype.to_real())
        return True

    def scale(self, scaling: Scaling) -> bool:
        self._scalings.append(scaling)
        return True

    def extremes(self) -> Tensor:
        self._transfers.side.join()
        return _apply(self._scalings, self._extremes.clone())

    def sums(self) -> Tensor:
        """The `MEASURES` of the gradient, as if multiplications had not rounded it."""
        self._transfers.side.join()
        if not self._scalings:
            return self._sums
        sums = self._sums * _apply(self._scalings, self._sums.new_ones(1)) ** 2
        return sums.where(~self.extremes().isinf().any() | sums.isnan(), math.inf)

    def norm(self, order: float) -> Tensor | None:
        if order == math.inf and not self.like.is_complex():
            return self.extremes().abs().max()
        return self.sums()[0].sqrt() if order == 2 else None

    def _flat(self, values: Tensor) -> Tensor:
        order = memory_order(self.like)
        return (values if order is None else values.permute(order)).reshape(-1)

    def _store(
        self, combine: Callable[[Tensor, Tensor], object], values: Tensor, reads: bool
    ) -> None:
        """Beside the backward pass, which waits only when too many gradients pile up."""
        refuse_capture(self.device, "offload a gradient")
        flat, scalings = self._flat(values.detach()), self._scalings if reads else []
        work = partial(self._pass_pieces, combine, flat, scalings, reads)
        with torch.no_grad():
            self._transfers.side.run(work, flat.nbytes, (flat, scalings))
        self._is_zero, self._scalings = False, []

    def _pass_pieces(
        self,
        combine: Callable[[Tensor, Tensor], object],
        values: Tensor,
        scalings: list[Scaling],
        reads: bool,
    ) -> None:
        size, goes_up = transfers.BUFFER_BYTES // values.itemsize, reads and not self._is_zero
        sums, extremes = list[Tensor](), list[Tensor]()
        if goes_up:
            self._transfers.wait_for_writes({self._memory.untyped_storage().data_ptr()})
        for host, new in zip(self._memory.split(size), values.split(size), strict=True):
            with self._transfers.on_device(partial(_lay_out, host, goes_up)) as (copy,):
                piece = copy.device.zero_() if reads and not goes_up else copy.device
                combine(_apply(scalings, piece), new)
                sums.append(measured([real := real_view(piece).view(-1)], self._backend)[0])
                extremes += real.aminmax()
        self._sums, self._extremes = sum(sums[1:], sums[0]), torch.stack(extremes)


def _lay_out(host: Tensor, goes_up: bool, buffer: Tensor) -> list[Copy]:
    return [Copy(host, buffer[: host.nbytes].view(host.dtype), True, goes_up)]


def _apply(scalings: list[Scaling], values: Tensor) -> Tensor:
    for scaling in scalings:
        scaling(values)
    return values
