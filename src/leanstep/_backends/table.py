"""The tables of addresses and chunks through which compiled kernels see many tensors."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._kernel.job import Job
from leanstep._kernel.program import Program
from leanstep._vocabulary import Buffer


class Column(IntEnum):
    """The start of a job's row in the table. One address for each buffer follows."""

    ROW_LENGTH = 0
    FIRST_INDEX = 1
    INDEX_PITCH = 2
    ROW_IDS = 3


class Tables:
    """Checked raw addresses of some jobs, and their work in chunks.

    Each row of a job is cut into *segments* of `segment` elements, numbered through all its rows.
    A chunk is (job, first segment, number of segments), about `chunk` elements in all. Chunks
    depend on shapes alone, so sums taken over them do not depend on how many workers there are.
    """

    def __init__(
        self, program: Program, jobs: Sequence[Job], device: torch.device, segment: int, chunk: int
    ) -> None:
        self._held = jobs  # keeps every address valid
        self.jobs: NDArray[np.int64] = np.array(
            [_table_row(program, job, device) for job in jobs], dtype=np.int64
        )
        fed = [i for i, buffer in enumerate(program.buffers) if buffer.name not in jobs[0].tensors]
        assert len(fed) <= 1, "only one buffer can be fed"
        self.fed_column = len(Column) + fed[0] if fed else None
        self.elements = sum(job.elements for job in jobs)

        lengths = self.jobs[:, Column.ROW_LENGTH]
        segments = np.array([job.rows for job in jobs], dtype=np.int64) * -(-lengths // segment)
        per_chunk = np.maximum(1, chunk // np.clip(lengths, 1, segment))
        self.chunk_counts: NDArray[np.int64] = -(-segments // per_chunk)
        owner = np.repeat(np.arange(len(jobs)), self.chunk_counts)
        first_chunk = np.cumsum(self.chunk_counts) - self.chunk_counts
        first = (np.arange(len(owner)) - first_chunk[owner]) * per_chunk[owner]
        count = np.minimum(per_chunk[owner], segments[owner] - first)
        self.chunks: NDArray[np.int64] = np.stack([owner, first, count], axis=1).astype(np.int64)


def _table_row(program: Program, job: Job, device: torch.device) -> list[int]:
    row_ids, rows_reached = 0, job.rows
    if job.row_ids is not None and job.rows:
        low, high = (int(bound) for bound in job.row_ids.aminmax())
        if low < 0 or job.row_ids.dtype != torch.int64:
            raise ValueError("row ids must be int64 and not negative")
        row_ids, rows_reached = _address(job.row_ids, 8, job.rows, device), high + 1

    def address(buffer: Buffer) -> int:
        if buffer.name not in job.tensors:
            return 0
        rows = job.rows if buffer.name in job.compact else rows_reached
        items = rows * buffer.width(job.row_length)
        return _address(job.tensors[buffer.name], buffer.item_bytes, items, device)

    geometry = [job.row_length, job.first_index, job.index_pitch, row_ids]
    return geometry + [address(buffer) for buffer in program.buffers]


def _address(tensor: Tensor, item_bytes: int, items: int, device: torch.device) -> int:
    """The last line of defence: callers have already refused bad tensors by name."""
    fits = tensor.element_size() == item_bytes and tensor.numel() >= items
    if not (fits and tensor.device == device and tensor.is_contiguous() and has_memory(tensor)):
        raise RuntimeError(
            f"a kernel needs {items} contiguous items of {item_bytes} bytes on {device}, but got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


def bytes_needed(tensor: Tensor) -> int:
    """How far into its storage a strided tensor reaches."""
    if tensor.numel() == 0:
        return 0
    if tensor.is_contiguous():
        return int(tensor.storage_offset()) * tensor.element_size() + tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


def has_memory(tensor: Tensor) -> bool:
    """False for a tensor whose storage was freed or shrunk under it, or that never had any."""
    needed = bytes_needed(tensor)
    return not needed or (tensor.untyped_storage().nbytes() >= needed and tensor.data_ptr() != 0)
