"""One of DDP's buckets as messages: who owns which blocks, where they lie, and the launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import Launch, control_device
from leanstep._backends.transfer import upload
from leanstep._distributed import compress_passes as passes
from leanstep._formats.layout import MomentLayout
from leanstep._formats.wire import WireFormat
from leanstep._kernel.job import Job
from leanstep._kernel.member import Member
from leanstep._kernel.passes import GRAD
from leanstep._kernel.program import Program
from leanstep._kernel.staging import StagedLaunch
from leanstep._kernel.views import job_for, memory_order, real_view
from leanstep._state.recognize import recognize
from leanstep._vocabulary import BLOCK

_ALIGNMENT = 16  # bytes


class Entry(NamedTuple):
    """One parameter of a bucket. The tensors are flat, in the order of the weight's memory."""

    member: Member
    state: Mapping[str, Any]
    grad: Tensor
    feedback: Tensor
    pending: Tensor


class Kernel:
    """A program over some jobs. `entries` has the place of each job's entry in its bucket."""

    def __init__(
        self, program: Program, launch: Launch, entries: Sequence[int], device: torch.device
    ) -> None:
        self._names, self._launch = program.scalars, launch
        self._entries = upload(entries, torch.int64, control_device(device))
        shape = (len(program.scalars), len(entries))
        self._scalars = self._entries.new_empty(shape, dtype=torch.float64)

    def run(self, scalars: Mapping[str, Tensor]) -> None:
        """A scalar has one value for the bucket, or one for each entry."""
        for name, row in zip(self._names, self._scalars, strict=True):
            value = scalars[name]
            row.copy_(value[self._entries] if value.dim() else value)
        self._launch.run(self._scalars)


class _Share(NamedTuple):
    """The elements of one parameter that one rank owns."""

    entry: int
    tensors: dict[str, Tensor]
    length: int
    owner: int
    first_block: int
    """Its place in the owner's message."""


class CompressedBucket:
    """`outgoing`, `incoming` and `averages` have a row of bytes for each rank."""

    def __init__(self, entries: Sequence[Entry], wire: WireFormat, rank: int, ranks: int) -> None:
        self._wire, self._device = wire, entries[0].grad.device
        self._backend = select_backend(entries[0].member.structure.backend, self._device)
        octaves = [torch.empty_like(entry.grad, dtype=torch.uint8) for entry in entries]
        shares, blocks = _share_out(entries, octaves, ranks)

        self._code_bytes = blocks * BLOCK * wire.storage.bits // 8
        size = self._code_bytes + 2 * blocks
        shape = (ranks, max(size + -size % _ALIGNMENT, _ALIGNMENT))
        self.outgoing = torch.zeros(shape, dtype=torch.uint8, device=self._device)
        self.incoming = torch.zeros_like(self.outgoing)
        # Once the first leg is over, its buffers are free for the second.
        self.average, self.averages = self.outgoing[rank], self.incoming

        peers = [peer for peer in range(ranks) if peer != rank]
        to_average = {passes.incoming(n): self.incoming[peer] for n, peer in enumerate(peers)}
        to_average[passes.AVERAGE] = self.average
        sent = [
            self._job(share, {passes.OUTGOING: self.outgoing[share.owner]})
            for share in shares
            if share.owner != rank
        ]
        owned = [self._job(share, to_average) for share in shares if share.owner == rank]
        received = [self._job(s, {passes.AVERAGE: self.averages[s.owner]}) for s in shares]

        programs = passes.trace_exchange(wire, entries[0].grad.dtype, ranks)
        self.send = self._octave_kernels(entries, octaves) + self._kernels(programs.send, sent)
        self.reduce = self._kernels(programs.average, owned)
        self.receive = self._kernels(programs.receive, received)

    def _job(self, share: _Share, messages: Mapping[str, Tensor]) -> tuple[int, Job]:
        tensors = dict(share.tensors)
        for name, message in messages.items():
            regions = message[: self._code_bytes], message[self._code_bytes :].view(torch.int16)
            buffers = passes.message_buffers(name, self._wire)
            for buffer, region in zip(buffers, regions, strict=True):
                start = buffer.width(share.first_block * BLOCK)
                tensors[buffer.name] = region.narrow(0, start, buffer.width(share.length))
        return share.entry, Job(tensors, 1, share.length, share.length)

    def _kernels(
        self, program: Program, placed: list[tuple[int, Job]], *, direct: bool = True
    ) -> list[Kernel]:
        if not placed:
            return []
        entries, jobs = zip(*placed, strict=True)
        launch = (
            self._backend.prepare(program, jobs, self._device)
            if direct
            else StagedLaunch(self._backend, program, jobs, self._device)
        )
        return [Kernel(program, launch, entries, self._device)]

    def _octave_kernels(self, entries: Sequence[Entry], octaves: list[Tensor]) -> list[Kernel]:
        """Second moments lie in rows, in any format and order; the wire wants them as DDP's."""
        alike: dict[tuple[Program, bool], list[tuple[int, Job]]] = defaultdict(list)
        for place, (entry, flat) in enumerate(zip(entries, octaves, strict=True)):
            member, weight = entry.member, real_view(entry.member.param)
            stored = recognize(member, entry.state)
            layout = MomentLayout(tuple(item for item in stored.codecs if item[0].second))
            program = passes.trace_octaves(layout)
            tensors = {key: entry.state[key] for key in layout.slots}
            tensors[passes.OCTAVE.name] = shaped_like(weight, flat)
            if not program.blocked:
                tensors = {key: real_view(t, memory_order(weight)) for key, t in tensors.items()}
            job = job_for(weight, tensors)
            direct = all(tensor.is_contiguous() for tensor in tensors.values())
            alike[program, direct].append((place, job if program.blocked else job.flattened()))
        return [
            kernel
            for (program, direct), jobs in alike.items()
            for kernel in self._kernels(program, jobs, direct=direct)
        ]


def _share_out(
    entries: Sequence[Entry], octaves: list[Tensor], ranks: int
) -> tuple[list[_Share], int]:
    """Cut each parameter among the ranks. Also returns the blocks of the longest message.

    The cuts depend on the parameter alone: DDP regroups its buckets after the first step of every
    run, and a resumed run must not notice.
    """
    shares, filled = [], [0] * ranks
    for place, (entry, octave) in enumerate(zip(entries, octaves, strict=True)):
        whole = {
            GRAD: entry.grad,
            passes.FEEDBACK: entry.feedback,
            passes.PENDING: entry.pending,
            passes.OCTAVE.name: octave,
        }
        blocks = -(-len(octave) // BLOCK)
        for part in range(ranks):
            first, last = blocks * part // ranks, blocks * (part + 1) // ranks
            if first < last:
                owner = (part + entry.member.number) % ranks  # spreads the one-block tensors
                tensors = {name: t[first * BLOCK : last * BLOCK] for name, t in whole.items()}
                shares.append(_Share(place, tensors, len(tensors[GRAD]), owner, filled[owner]))
                filled[owner] += last - first
    return shares, max(filled)


def shaped_like(weight: Tensor, flat: Tensor) -> Tensor:
    """A flat tensor seen as DDP sees its buckets: with the weight's strides, unless it has gaps."""
    if memory_order(weight) is None:
        return flat.view(weight.shape)
    return flat.as_strided(weight.shape, weight.stride())
