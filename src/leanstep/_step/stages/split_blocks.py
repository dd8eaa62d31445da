"""Blocks of a sharded 1-D tensor that a cut passes through.

The elements of a block share their scales, so a step must see them together to be the same on any
number of ranks. Every rank that holds part of such a block keeps the state of all of it, and takes
its whole step. The weights and gradients of all split blocks travel in one collective.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Integers, Operands
from leanstep._backends.slices import Slice
from leanstep._distributed.agreement import Agreement, Collective
from leanstep._distributed.sharding import Sharding
from leanstep._formats.weights import GRAD, WEIGHT
from leanstep._ir.values import BLOCK
from leanstep._step.kinds import ParamKind
from leanstep._torch.private import copy_all


class _Block(NamedTuple):
    owner: int
    """The place of its parameter in the batch."""
    elements: range
    scratch: dict[str, Tensor]
    """The whole block's weights and gradients."""
    in_shard: slice
    in_block: slice


class SplitBlocks:
    """Leaves each parameter's job the blocks that are wholly here, and adds one for each other."""

    def __init__(self, kinds: Sequence[ParamKind], agreement: Agreement) -> None:
        self._agreement = agreement
        self._blocks: list[_Block] = []
        self._buffers: list[tuple[Tensor, list[Any]]] = []
        vectors = {n: x.sharding for n, x in enumerate(kinds) if x.has_split_blocks and x.sharding}
        alike: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
        for owner, sharding in vectors.items():
            key = (kinds[owner].site.device, *sharding.row_groups)
            alike[key] += [(owner, start) for start in _split_starts(sharding)]
        for (device, *groups), blocks in alike.items():
            specs = [kinds[owner].spec for owner, _ in blocks]
            dtypes = [d for spec in specs for d in (spec.layout.weight.dtype, spec.grad_dtype)]
            sizes = [BLOCK * dtype.itemsize for dtype in dtypes]
            buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
            self._buffers.append((buffer, groups))
            views = map(Tensor.view, buffer.split(sizes), dtypes)
            for owner, start in blocks:
                self._add(owner, vectors[owner], start, {WEIGHT: next(views), GRAD: next(views)})

        self.collectives = [
            Collective(g, b.device, len(b), b.dtype) for b, groups in self._buffers for g in groups
        ]
        self.owners = np.array([*range(len(kinds)), *(block.owner for block in self._blocks)])
        """The place of each job's parameter in the batch."""
        self.counted = [len(kinds) + n for n, b in enumerate(self._blocks) if b.in_block.start == 0]
        """The added jobs whose sums this rank contributes."""
        self.slices = np.array([kinds[owner].slice for owner in self.owners])
        self._starts = np.zeros((2, len(self.owners)), dtype=np.int64)  # in shards, and in state
        added = {job: block.elements for job, block in enumerate(self._blocks, len(kinds))}
        for job, run in (
            {n: _unsplit(sharding) for n, sharding in vectors.items()} | added
        ).items():
            if run:
                in_shard = 0 if job in added else run.start - vectors[job].ranges[0].start
                self._starts[:, job] = (
                    in_shard,
                    run.start - kinds[self.owners[job]].slice.first_index,
                )
            self.slices[job] = Slice(1, len(run), run.start, len(run))

    def _add(self, owner: int, sharding: Sharding, start: int, scratch: dict[str, Tensor]) -> None:
        (held,), whole = sharding.ranges, range(sharding.shape[0])[start : start + BLOCK]
        low, high = max(start, held.start), min(whole.stop, held.stop)
        if low < high:
            in_shard = slice(low - held.start, high - held.start)
            self._blocks.append(
                _Block(owner, whole, scratch, in_shard, slice(low - start, high - start))
            )

    def starts(self, name: str) -> Integers:
        """The element of an operand at which each job begins."""
        return self._starts[0 if name in (WEIGHT, GRAD) else 1]  # type: ignore[no-any-return]

    def extend(self, name: str, column: list[Tensor]) -> list[Tensor]:
        """One operand of the parameters, with that of the added jobs."""
        return column + [block.scratch.get(name, column[block.owner]) for block in self._blocks]

    def extend_addresses(self, name: str, addresses: Integers) -> Integers:
        added = [
            b.scratch[name].data_ptr() if name in b.scratch else addresses[b.owner]
            for b in self._blocks
        ]
        return np.array([*addresses, *added], dtype=np.int64)

    def gather(self, operands: Operands) -> None:
        for buffer, _ in self._buffers:
            buffer.zero_()
        for name in (WEIGHT, GRAD):
            copy_all(*self._fragments(operands, name))
        for buffer, groups in self._buffers:
            for group in groups:  # the largest byte is the one that some rank wrote
                self._agreement.all_reduce(buffer, group)

    def write_back(self, operands: Operands) -> None:
        copy_all(*reversed(self._fragments(operands, WEIGHT)))

    def _fragments(self, operands: Operands, name: str) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's elements of each block: in the scratch, and in the shard."""
        shards = operands.tensors[name]
        return (
            [block.scratch[name][block.in_block] for block in self._blocks],
            [shards[block.owner].data[block.in_shard] for block in self._blocks],
        )


def _unsplit(sharding: Sharding) -> range:
    """The elements of the blocks that lie wholly on this rank."""
    (held,), (length,) = sharding.ranges, sharding.shape
    start = min(-(-held.start // BLOCK) * BLOCK, held.stop)
    return range(
        start, held.stop if held.stop == length else max(held.stop // BLOCK * BLOCK, start)
    )


def _split_starts(sharding: Sharding) -> list[int]:
    cuts = [run.start for run in sharding.runs(0) if run]
    return sorted({cut // BLOCK * BLOCK for cut in cuts if cut % BLOCK})
