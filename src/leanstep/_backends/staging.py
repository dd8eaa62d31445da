"""Launches for tensors that a back end cannot take as they are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import starmap
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from leanstep._backends.base import ROW_IDS, Backend, JobTable, Launch, Operands
from leanstep._backends.slices import FactorShape, Slice, views_of_span
from leanstep._backends.sparse import dense_span
from leanstep._ir.program import Program
from leanstep._ir.values import MARGINALS
from leanstep._torch.devices import control_device, slice_elements, upload
from leanstep._torch.tensors import Order, has_memory, real_view

_STAGED_ELEMENTS = 1 << 18  # bounds the scratch memory

_Batch: TypeAlias = tuple[list[int], JobTable, list[dict[str, Tensor]]]
"""Some parts of a launch's jobs: the job that each belongs to, their table, and their tensors."""


class _BatchTables(NamedTuple):
    """What stays the same about a `_Batch` from run to run."""

    owners: list[int]
    """For each part, the number of the job that it belongs to."""
    in_originals: JobTable
    """Where the parts lie in the original tensors."""
    in_copies: JobTable
    """The parts as jobs on their contiguous copies."""


def checked_operands(
    program: Program, jobs: JobTable, tensors: Sequence[Mapping[str, Tensor]], device: torch.device
) -> Operands:
    """Check that a kernel can safely take each job's tensors, and return them as `Operands`.

    This is the last line of defence. Callers have already refused bad tensors, naming them.
    """
    slices = jobs.slices.tolist()
    for job, ((rows, row_length, *_), job_tensors) in enumerate(zip(slices, tensors, strict=True)):
        rows_reached = rows
        if jobs.compact and rows:
            row_ids = job_tensors[ROW_IDS]
            low, high = (int(bound) for bound in row_ids.aminmax())
            if low < 0 or row_ids.dtype != torch.int64:
                raise ValueError("row ids must be int64 and not negative")
            _check(row_ids, 8, rows, device)
            rows_reached = high + 1
        for buffer in program.buffers:
            buffer_rows = rows if buffer.name in jobs.compact else rows_reached
            items = buffer_rows * buffer.width(row_length)
            _check(job_tensors[buffer.name], buffer.item_bytes, items, device)
        for factors in program.factors:
            ends = FactorShape(*jobs.factor_shapes[job].tolist()).items_reached(rows * row_length)
            factor_device = control_device(device) if factors is MARGINALS else device
            _check(job_tensors[factors.name], factors.storage.bits // 8, max(ends), factor_device)
    names = [operand.name for operand in (*program.buffers, *program.shared)]
    if jobs.compact:
        names.append(ROW_IDS)
    return Operands.of({name: [job_tensors[name] for job_tensors in tensors] for name in names})


def _check(tensor: Tensor, item_bytes: int, items: int, device: torch.device) -> None:
    fits = tensor.element_size() == item_bytes and tensor.numel() >= items
    if not (fits and tensor.device == device and tensor.is_contiguous() and has_memory(tensor)):
        raise RuntimeError(
            f"a kernel needs {items} contiguous items of {item_bytes} bytes on {device}, but got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


class StagedLaunch:
    """A launch that passes strided and sparse tensors through small contiguous copies.

    It works a slice at a time. `orders` has, for each job, the order of dimensions in which to walk
    its tensors.
    """

    def __init__(
        self,
        backend: Backend,
        program: Program,
        jobs: JobTable,
        device: torch.device,
        orders: Sequence[Order] = (),
    ) -> None:
        self._backend = backend
        self._program = program
        self._jobs = jobs
        self._device = device
        self._orders = orders or [None] * len(jobs.sources)
        self._places = upload(jobs.places, torch.int64, control_device(device))
        self._last: tuple[object, Launch] | None = None
        """The shapes of the last batch and its launch, which a batch of equal shapes can reuse."""
        # Compile now, so that a failure comes before any weight has changed.
        empty = JobTable.of(program, [Slice(0, 0, 0, 0)], compact=jobs.compact)
        backend.prepare(program, empty, device)

    def run(self, operands: Operands, scalars: Tensor) -> None:
        program = self._program
        device = self._device
        first_sum = len(program.scalars)  # a job's scalars are its inputs, and then its sums
        job_scalars = scalars[self._places]
        if program.sums:
            job_scalars[:, first_sum:] = 0
        for owners, jobs, tensors in self._batches(operands):
            checked = checked_operands(program, jobs, tensors, device)
            shapes = jobs.compact, jobs.slices.tobytes(), jobs.factor_shapes.tobytes()
            # Only a CPU reuses a launch: a CUDA graph needs tables that no later step frees.
            if self._last is None or self._last[0] != shapes or device.type != "cpu":
                self._last = shapes, self._backend.prepare(program, jobs, device)
            part_scalars = torch.stack([job_scalars[owner] for owner in owners])
            self._last[1].run(checked, part_scalars.view(-1))
            if program.sums:
                for owner, of_part in zip(owners, part_scalars, strict=True):
                    job_scalars[owner, first_sum:] += of_part[first_sum:]
        if program.sums:
            scalars[self._places[:, first_sum:]] = job_scalars[:, first_sum:]

    def _sources(self, operands: Operands) -> Iterator[tuple[int, Slice, dict[str, Tensor]]]:
        """Yield the number, the slice and the original tensors of each job."""
        program = self._program
        for owner, source in enumerate(self._jobs.sources.tolist()):
            tensors = {x.name: operands.tensors[x.name][source] for x in program.shared}
            for buffer in program.buffers:
                tensor = operands.tensors[buffer.name][source]
                if not tensor.is_sparse:
                    tensor = real_view(tensor.data, self._orders[owner])
                tensors[buffer.name] = tensor
            yield owner, Slice(*self._jobs.slices[owner].tolist()), tensors

    def _batches(self, operands: Operands) -> Iterator[_Batch]:
        """Yield the batches to run. Copies are written back when the next batch is asked for."""
        program = self._program
        originals = {owner: tensors for owner, _, tensors in self._sources(operands)}
        for owners, in_originals, in_copies in self._tables:
            tensors = [dict(originals[owner]) for owner in owners]
            write_back = []
            for buffer in program.buffers:
                name = buffer.name
                starts = (in_originals.starts[name] // buffer.elements_per_item).tolist()
                slices = in_originals.slices.tolist()
                for of_part, start, (rows, length, *_) in zip(tensors, starts, slices, strict=True):
                    stop = start + rows * buffer.width(length)
                    of_part[name], copies = _contiguous_span(of_part[name], start, stop)
                    if buffer in program.stores:
                        write_back += copies
            yield owners, in_copies, tensors
            for original, copy in write_back:
                original.copy_(copy)

    @cached_property
    def _tables(self) -> list[_BatchTables]:
        """Split the jobs into parts, and gather the parts into batches that fit the scratch."""
        program = self._program
        limit = slice_elements(self._device, _STAGED_ELEMENTS)
        batches: list[list[tuple[int, Slice]]] = []
        elements = limit  # so that the first part starts a batch
        for owner, whole in enumerate(starmap(Slice, self._jobs.slices.tolist())):
            for part in whole.split(limit):
                # Two parts of one job in a batch would add to the same marginals at once.
                would_race = program.marginals is not None and part.first_index != 0
                if elements >= limit or would_race:
                    batches.append([])
                    elements = 0
                batches[-1].append((owner, part))
                elements += part.elements
        tables = []
        for batch in batches:
            owners = [owner for owner, _ in batch]
            parts = self._jobs.parts(program, batch)
            in_copies = JobTable.of(program, parts.slices, factor_shapes=parts.factor_shapes)
            tables.append(_BatchTables(owners, parts, in_copies))
        return tables


def _contiguous_span(
    source: Tensor, start: int, stop: int
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Return the elements from row-major position `start` to `stop` as a contiguous vector.

    If they had to be copied, the second result pairs each view of `source` with its copy.
    """
    if source.is_sparse:
        return dense_span(source, start, stop), []
    if source.is_contiguous() and not source.is_neg():
        return source.view(-1)[start:stop], []
    views = list(views_of_span(source, start, stop))
    flat = source.new_empty(stop - start)
    parts = flat.split([view.numel() for view in views])
    copies = [
        (view, part.view(view.shape).copy_(view)) for view, part in zip(views, parts, strict=True)
    ]
    return flat, copies


class RowLaunch(StagedLaunch):
    """A launch that visits only the rows which each job's sparse tensor holds.

    The table's `compact` names that tensor.
    """

    def _batches(self, operands: Operands) -> Iterator[_Batch]:
        (sparse_name,) = self._jobs.compact
        written = {buffer.name for buffer in self._program.stores}
        for owner, whole, tensors in self._sources(operands):
            sparse = operands.tensors[sparse_name][self._jobs.sources[owner]]
            ids = sparse.indices()[0]
            width = math.prod(sparse.shape[1:])
            tensors[sparse_name] = sparse.values().contiguous()
            # Where the kernel cannot address a tensor's rows in place, it gets a copy of them.
            gathered = {}
            for buffer in self._program.buffers:
                tensor = tensors[buffer.name]
                if not tensor.is_contiguous() or tensor.device != self._device:
                    gathered[buffer.name] = (
                        tensor[ids.to(tensor.device)].to(self._device).contiguous()
                    )
            rows = Slice(len(ids), width, whole.first_index, width)
            jobs = JobTable.of(self._program, [rows], compact=frozenset({sparse_name, *gathered}))
            yield [owner], jobs, [{**tensors, **gathered, ROW_IDS: ids}]
            for name in gathered.keys() & written:
                device = tensors[name].device
                tensors[name][ids.to(device)] = gathered[name].to(device)
