"""One of DDP's buckets as messages: who owns which blocks, where they lie, and their sweeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._algorithms.qadam import programs
from leanstep._algorithms.qadam.feedback import shaped_like
from leanstep._algorithms.qadam.pipeline import Legs
from leanstep._algorithms.qadam.rule import EXP_AVG_SQ
from leanstep._algorithms.qadam.wire import WireFormat
from leanstep._backends.base import JobTable, Operands
from leanstep._backends.slices import Slice
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK
from leanstep._schedule.control import LOSS_SCALE
from leanstep._schedule.stages import Scope
from leanstep._state.params import ParamInfo
from leanstep._step.binder import Run, bind_program
from leanstep._step.kinds import Route, Site
from leanstep._step.operands import Snapshot
from leanstep._step.scalars import Scalars
from leanstep._torch.devices import control_device
from leanstep._torch.tensors import memory_order

_ALIGNMENT = 16  # bytes
_INPUTS = (LOSS_SCALE, programs.CHAINED)


class _Share(NamedTuple):
    """The elements of one parameter that one rank owns."""

    place: int
    """The parameter's position in the bucket."""
    elements: range
    owner: int
    start: int
    """Where the share begins in the owner's message, in elements."""


class CompressedBucket:
    """The messages and kernels with which one of DDP's buckets is averaged.

    It keeps its messages and other scratch, and is given the state anew for each exchange. `grads`
    and `pending` lie in the order of each weight's memory, as DDP's buckets do.
    """

    def __init__(
        self,
        infos: Sequence[ParamInfo],
        grads: list[Tensor],
        pending: list[Tensor],
        wire: WireFormat,
        group: dist.ProcessGroup,
    ) -> None:
        rank = group.rank()
        ranks = group.size()
        device = grads[0].device
        self._wire = wire
        self._site = Site(infos[0].config.backend, device, Route.DIRECT)
        self._scalars = Scalars([(Scope.STEP, _INPUTS)], (0, 0, 1), control_device(device))
        shares, elements = _share_out(infos, ranks)
        self._code_bytes = elements * wire.storage.bits // 8
        size = self._code_bytes + 2 * elements // BLOCK  # the codes, then a bf16 scale per block
        shape = (2 * ranks, max(size + -size % _ALIGNMENT, _ALIGNMENT))
        self._messages = torch.zeros(shape, dtype=torch.uint8, device=device)
        outgoing, incoming = self._messages.split(ranks)
        octaves = [
            shaped_like(info.param, outgoing.new_empty(info.param.numel())) for info in infos
        ]
        self._scratch = {GRAD: grads, programs.PENDING: pending, programs.OCTAVE.name: octaves}

        # Which row of the messages a share's job finds under each name. Once the first leg is
        # over, its rows are free for the second.
        peers = [peer for peer in range(ranks) if peer != rank]
        to_average = {programs.incoming(n): ranks + peer for n, peer in enumerate(peers)}
        sent = {}
        owned = {}
        for share in shares:
            if share.owner == rank:
                owned[share] = to_average | {programs.AVERAGE: rank}
            else:
                sent[share] = {programs.OUTGOING: share.owner}
        received = {share: {programs.AVERAGE: ranks + share.owner} for share in shares}
        traced = programs.trace_exchange(wire, grads[0].dtype, ranks)
        self._sweeps = [
            [*self._bind_octaves(infos), *self._bind(traced.send, sent)],
            self._bind(traced.average, owned),
            self._bind(traced.receive, received),
        ]
        self._exchanges: list[Callable[[], Any]] = [
            lambda: dist.all_to_all_single(incoming, outgoing, group=group, async_op=True),
            lambda: dist.all_gather(list(incoming), outgoing[rank], group, async_op=True),
        ]
        self._operands = Operands.of(self._scratch)

    def legs(self, state: Snapshot, loss_scale: float | Tensor, is_chained: bool) -> Legs:
        """Averages the bucket. `state` has each parameter's count, second moment and feedback."""
        self._scalars.fill(_INPUTS, [[loss_scale, float(is_chained)]])
        addresses = dict(zip(state.tensors, state.addresses, strict=True))
        operands = self._operands.beside(Operands(state.tensors, addresses))
        for sweeps, exchange in zip_longest(self._sweeps, self._exchanges):
            for run in sweeps:
                run(operands)
            if exchange is not None:
                yield exchange()  # other work goes on while it runs

    def _bind(self, program: Program, rows: dict[_Share, dict[str, int]]) -> list[Run]:
        """Prepares a run of `program` with a job for each share, or none if there is no share.

        `rows` gives for each share the row of the messages that goes under each name.
        """
        if not rows:
            return []
        firsts = np.array([share.elements.start for share in rows])
        starts = {buffer.name: firsts for buffer in program.buffers}
        for name in next(iter(rows.values())):
            row_numbers = np.array([by_name[name] for by_name in rows.values()])
            offsets = row_numbers * self._messages.shape[1]
            codes, scale = programs.message_buffers(name, self._wire)
            for buffer, at in ((codes, offsets), (scale, offsets + self._code_bytes)):
                first = at // buffer.item_bytes * buffer.elements_per_item
                starts[buffer.name] = first + [share.start for share in rows]
                self._scratch[buffer.name] = [self._messages] * len(self._scratch[GRAD])
        slices = [Slice.whole((len(share.elements),)) for share in rows]
        sources = np.array([share.place for share in rows])
        places = self._scalars.places(program.all_scalars, np.zeros((len(rows), 3), dtype=np.int64))
        jobs = JobTable(np.array(slices), sources, places, starts)
        return [bind_program(program, jobs, self._site, self._scalars)]

    def _bind_octaves(self, infos: Sequence[ParamInfo]) -> Iterator[Run]:
        """Prepares the runs that turn second moments into octaves.

        Second moments lie in rows, in any format and order, but the wire needs them in the order of
        DDP's buckets.
        """
        alike: dict[tuple[Program, Site], list[int]] = defaultdict(list)
        for place, info in enumerate(infos):
            second = info.layout.state.only([EXP_AVG_SQ])
            route = Route.DIRECT if info.order == memory_order(info.param) else Route.STRIDED
            site = self._site._replace(route=route, offloaded=info.offloaded)
            alike[programs.trace_octaves(second), site].append(place)
        for (program, site), places in alike.items():
            slices = np.array([infos[place].shard for place in places])
            jobs = JobTable(slices, np.array(places), np.zeros((len(places), 0), dtype=np.int64))
            yield bind_program(program, jobs, site, self._scalars)


def _share_out(infos: Sequence[ParamInfo], ranks: int) -> tuple[list[_Share], int]:
    """Cut each parameter among the ranks. Also returns the elements of the longest message.

    The cuts depend on the parameter alone: DDP regroups its buckets after the first step of every
    run, and a resumed run must not notice.
    """
    shares = []
    filled = [0] * ranks
    for place, info in enumerate(infos):
        elements = range(info.param.numel())
        blocks = -(-len(elements) // BLOCK)
        for part in range(ranks):
            first = blocks * part // ranks * BLOCK
            stop = blocks * (part + 1) // ranks * BLOCK
            if first < stop:
                owner = (part + info.index) % ranks  # spreads the one-block tensors
                shares.append(_Share(place, elements[first:stop], owner, filled[owner]))
                filled[owner] += stop - first
    return shares, max(filled)
