"""Split blocks: the blocks of a sharded 1-D tensor whose elements lie on more than one rank.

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
    """A split block of which this rank holds some elements."""

    owner: int
    """The place of the block's parameter in the batch."""
    elements: range
    """The block's elements in the whole parameter."""
    scratch: dict[str, Tensor]
    """The whole block's weights and gradients."""
    in_shard: slice
    """Where this rank's elements of the block lie in its shard."""
    in_block: slice
    """Where the same elements lie in the block."""


class SplitBlocks:
    """Adds a job to a batch for each split block of which this rank holds a part.

    The job of the block's parameter keeps only the blocks that lie wholly on this rank.
    """

    def __init__(self, kinds: Sequence[ParamKind], agreement: Agreement) -> None:
        self._agreement = agreement
        self._blocks: list[_Block] = []
        self._buffers: list[tuple[Tensor, list[Any]]] = []
        """Each buffer of blocks, with the process groups over which it is gathered."""
        vectors = {
            place: kind.sharding
            for place, kind in enumerate(kinds)
            if kind.has_split_blocks and kind.sharding
        }
        self._allocate(kinds, vectors)

        self.collectives: list[Collective] = []
        for buffer, groups in self._buffers:
            for group in groups:
                self.collectives.append(Collective(group, buffer.device, len(buffer), buffer.dtype))
        block_jobs = list(enumerate(self._blocks, len(kinds)))
        self.owners = np.array([*range(len(kinds)), *(block.owner for block in self._blocks)])
        """The place of each job's parameter in the batch."""
        self.counted = [job for job, block in block_jobs if block.in_block.start == 0]
        """The added jobs whose sums this rank contributes: it holds their first element."""

        self.slices = np.array([kinds[owner].slice for owner in self.owners])
        self._weight_starts = np.zeros(len(self.owners), dtype=np.int64)
        self._state_starts = np.zeros(len(self.owners), dtype=np.int64)
        for job, sharding in vectors.items():
            elements = _unsplit(sharding)
            self._set_elements(job, elements, kinds[job])
            if elements:
                self._weight_starts[job] = elements.start - sharding.ranges[0].start
        for job, block in block_jobs:
            self._set_elements(job, block.elements, kinds[block.owner])

    def _allocate(self, kinds: Sequence[ParamKind], vectors: dict[int, Sharding]) -> None:
        """Make a buffer for the weights and gradients of all split blocks that travel together.

        It has room for other ranks' split blocks too, so that it is laid out alike on every rank.
        """
        alike: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
        for owner, sharding in vectors.items():
            key = (kinds[owner].site.device, *sharding.row_groups)
            alike[key] += [(owner, start) for start in _split_starts(sharding)]
        for (device, *groups), blocks in alike.items():
            dtypes = []
            for owner, _ in blocks:
                spec = kinds[owner].spec
                dtypes += [spec.layout.weight.dtype, spec.grad_dtype]
            sizes = [BLOCK * dtype.itemsize for dtype in dtypes]
            buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
            self._buffers.append((buffer, groups))
            views = map(Tensor.view, buffer.split(sizes), dtypes)
            for owner, start in blocks:
                scratch = {WEIGHT: next(views), GRAD: next(views)}
                self._add_block(owner, vectors[owner], start, scratch)

    def _add_block(
        self, owner: int, sharding: Sharding, start: int, scratch: dict[str, Tensor]
    ) -> None:
        """Note the block that begins at the element `start`, if this rank holds any of it."""
        (held,) = sharding.ranges
        elements = range(start, min(start + BLOCK, sharding.shape[0]))
        low = max(start, held.start)
        high = min(elements.stop, held.stop)
        if low < high:
            in_shard = slice(low - held.start, high - held.start)
            in_block = slice(low - start, high - start)
            self._blocks.append(_Block(owner, elements, scratch, in_shard, in_block))

    def _set_elements(self, job: int, elements: range, kind: ParamKind) -> None:
        """Make a job cover `elements` of a whole parameter of this kind."""
        self.slices[job] = Slice(1, len(elements), elements.start, len(elements))
        if elements:
            self._state_starts[job] = elements.start - kind.slice.first_index

    def starts(self, name: str) -> Integers:
        """The element of the operand `name` at which each job begins."""
        return self._weight_starts if name in (WEIGHT, GRAD) else self._state_starts

    def extend(self, name: str, column: list[Tensor]) -> list[Tensor]:
        """`column`, which has each parameter's operand `name`, and then each added job's.

        An added job has its weights and gradients in the scratch, and shares all else with its
        parameter.
        """
        return column + [block.scratch.get(name, column[block.owner]) for block in self._blocks]

    def extend_addresses(self, name: str, addresses: Integers) -> Integers:
        """Like `extend`, for the addresses of the tensors."""
        added = [
            block.scratch[name].data_ptr() if name in block.scratch else addresses[block.owner]
            for block in self._blocks
        ]
        return np.array([*addresses, *added], dtype=np.int64)

    def gather(self, operands: Operands) -> None:
        """Fill the scratch with the whole blocks' weights and gradients, from all ranks."""
        for buffer, _ in self._buffers:
            buffer.zero_()
        for name in (WEIGHT, GRAD):
            in_scratch, in_shards = self._fragments(operands, name)
            copy_all(in_scratch, in_shards)
        # One rank writes each byte and the others leave it zero, so the largest is the right one.
        for buffer, groups in self._buffers:
            for group in groups:
                self._agreement.all_reduce(buffer, group)

    def write_back(self, operands: Operands) -> None:
        """Copy this rank's elements of the updated blocks into its shards of the weights."""
        in_scratch, in_shards = self._fragments(operands, WEIGHT)
        copy_all(in_shards, in_scratch)

    def _fragments(self, operands: Operands, name: str) -> tuple[list[Tensor], list[Tensor]]:
        """Views of this rank's elements of each block: in the scratch, and in the shard."""
        shards = operands.tensors[name]
        return (
            [block.scratch[name][block.in_block] for block in self._blocks],
            [shards[block.owner].data[block.in_shard] for block in self._blocks],
        )


def _unsplit(sharding: Sharding) -> range:
    """The elements of the blocks that lie wholly on this rank."""
    (held,) = sharding.ranges
    (length,) = sharding.shape
    next_boundary = held.start + -held.start % BLOCK
    start = min(next_boundary, held.stop)
    if held.stop == length:  # the tensor's last block is whole, however short it is
        return range(start, length)
    return range(start, max(held.stop // BLOCK * BLOCK, start))


def _split_starts(sharding: Sharding) -> list[int]:
    """The first element of each split block of the tensor, whichever ranks hold it."""
    cuts = [shard.start for shard in sharding.runs(0) if shard]
    return sorted({cut // BLOCK * BLOCK for cut in cuts if cut % BLOCK})
