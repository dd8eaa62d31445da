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
"""A generator that starts a collective, yields it, and is resumed once that has ended."""


def exact_legs(buffer: Tensor, group: dist.ProcessGroup) -> Legs:
    """Averages a bucket without compression.

    This sends as many bytes as a ring all-reduce would, but the ring's rounding would depend on the
    bucket's layout.
    """
    ranks = group.size()
    buffer.mul_(1 / ranks)
    outgoing = pad(buffer, (0, -len(buffer) % ranks)).view(ranks, -1)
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
        # The new bucket starts before the wait for the others, so that the link never idles.
        newest = (next(legs), legs, future, buffer)
        self._advance()
        self._under_way.append(newest)
        return future

    def finish(self) -> None:
        while self._under_way:
            self._advance()

    def _advance(self) -> None:
        waiting = self._under_way
        self._under_way = []
        for work, legs, future, buffer in waiting:
            work.wait()
            following = next(legs, None)
            if following is None:
                future.set_result(buffer)
            else:
                self._under_way.append((following, legs, future, buffer))
