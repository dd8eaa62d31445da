"""Runs a program once, on tensors that nothing has checked yet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import ROW_IDS, Addressing, Backend, JobTable, Launch, Operands
from leanstep._backends.devices import control_device
from leanstep._backends.slices import FactorShape, Slice
from leanstep._backends.tensors import has_memory
from leanstep._ir.program import Program
from leanstep._ir.values import MARGINALS


class Job(NamedTuple):
    slice: Slice
    tensors: Mapping[str, Tensor]
    matrix: tuple[int, int] = (1, 1)
    factor_shape: FactorShape = FactorShape()


def job_table(
    program: Program, slices: Sequence[Slice], compact: frozenset[str] = frozenset()
) -> JobTable:
    """For operands in the order of `slices`, and scalars of shape (slices, `all_scalars`)."""
    count, width = len(slices), len(program.all_scalars)
    places = np.arange(count * width).reshape(count, width)
    return JobTable(np.array(slices, dtype=np.int64), np.arange(count), places, compact=compact)


def run_jobs(
    backend: Backend,
    program: Program,
    jobs: Sequence[Job],
    scalars: Tensor,
    device: torch.device,
    addressing: Addressing = Addressing(),  # noqa: B008
) -> None:
    """`scalars` has the program's `all_scalars` for each job, and receives the results."""
    operands = checked_operands(program, jobs, device, addressing.compact)
    prepare_jobs(backend, program, jobs, device, addressing).run(operands, scalars.view(-1))


def prepare_jobs(
    backend: Backend,
    program: Program,
    jobs: Sequence[Job],
    device: torch.device,
    addressing: Addressing,
) -> Launch:
    table = job_table(program, [job.slice for job in jobs], addressing.compact)
    if addressing.transposed:
        matrices = np.array([job.matrix for job in jobs], dtype=np.int64)
        table = replace(table, transposed=addressing.transposed, matrices=matrices)
    if program.factors:
        table = replace(table, factor_shapes=np.array([job.factor_shape for job in jobs]))
    return backend.prepare(program, table, device)


def checked_operands(
    program: Program,
    jobs: Sequence[Job],
    device: torch.device,
    compact: frozenset[str] = frozenset(),
) -> Operands:
    """The last line of defence: callers have already refused bad tensors by name."""
    for (rows, row_length, *_), tensors, _, factor_shape in jobs:
        rows_reached = rows
        if compact and rows:
            low, high = (int(bound) for bound in tensors[ROW_IDS].aminmax())
            if low < 0 or tensors[ROW_IDS].dtype != torch.int64:
                raise ValueError("row ids must be int64 and not negative")
            _check(tensors[ROW_IDS], 8, rows, device)
            rows_reached = high + 1
        for buffer in program.buffers:
            items = (rows if buffer.name in compact else rows_reached) * buffer.width(row_length)
            _check(tensors[buffer.name], buffer.item_bytes, items, device)
        for factors in program.factors:
            rows_end, end = factor_shape.items_reached(rows * row_length)
            home = control_device(device) if factors is MARGINALS else device
            _check(tensors[factors.name], factors.storage.bits // 8, max(rows_end, end), home)
    names = [key.name for key in (*program.buffers, *program.shared)]
    by_name = {
        name: [job.tensors[name] for job in jobs] for name in names + [ROW_IDS] * bool(compact)
    }
    addresses = {
        name: np.array([tensor.data_ptr() for tensor in column], dtype=np.int64)
        for name, column in by_name.items()
    }
    return Operands(by_name, addresses)


def _check(tensor: Tensor, item_bytes: int, items: int, device: torch.device) -> None:
    fits = tensor.element_size() == item_bytes and tensor.numel() >= items
    if not (fits and tensor.device == device and tensor.is_contiguous() and has_memory(tensor)):
        raise RuntimeError(
            f"a kernel needs {items} contiguous items of {item_bytes} bytes on {device}, but got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
