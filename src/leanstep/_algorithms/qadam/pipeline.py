"""Averages buckets in two legs, an all-to-all and an all-gather, while backward goes on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.functional import pad

Legs: TypeAlias = Iterator["dist.Work"]
"""Starts a collective, yields it, and goes on once that has ended."""


def exact_legs(buffer: Tensor, group: dist.ProcessGroup) -> Legs:
    """As many bytes as a ring all-reduce, whose rounding would depend on the bucket's layout."""
    ranks = group.size()
    outgoing = pad(buffer.mul_(1 / ranks), (0, -len(buffer) % ranks)).view(ranks, -1)
    incoming = torch.empty_like(outgoing)
    yield dist.all_to_all_single(incoming, outgoing, group=group, async_op=True)
    total = incoming[0].to(torch.promote_types(buffer.dtype, torch.float32))
    for share in incoming[1:]:
        total += share
    yield dist.all_gather(list(outgoing), total.to(buffer.dtype), group=group, async_op=True)
    buffer.copy_(outgoing.view(-1)[: len(buffer)])


class Pipeline:
    """The buckets under way in one backward pass. Each new one moves the others on by a leg.

    Second legs are not started from callbacks: ranks would then order their collectives
    differently, and deadlock. Waiting here also lets a dead peer's error reach ``backward()``.
    """

    def __init__(self) -> None:
        self._under_way: list[tuple[dist.Work, Legs, Future[Tensor], Tensor]] = []

    def add(self, legs: Legs, buffer: Tensor) -> Future[Tensor]:
        future: Future[Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        newest = (next(legs), legs, future, buffer)  # first, so that the link never idles
        self._advance()
        self._under_way.append(newest)
        return future

    def finish(self) -> None:
        while self._under_way:
            self._advance()

    def _advance(self) -> None:
        waiting, self._under_way = self._under_way, []
        for work, legs, future, buffer in waiting:
            work.wait()
            if (following := next(legs, None)) is None:
                future.set_result(buffer)
            else:
                self._under_way.append((following, legs, future, buffer))
