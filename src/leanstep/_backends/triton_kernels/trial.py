"""Runs a new kernel on scratch tensors, and compares it with the torch back end on the CPU."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import ROW_IDS, Addressing, Backend, JobTable, UnavailableError
from leanstep._backends.eager import TorchBackend
from leanstep._backends.slices import FactorShape, Slice
from leanstep._backends.staging import checked_operands
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Factors, Storage, Value
from leanstep._torch.devices import CPU


class _Geometry(NamedTuple):
    """The shape of one job of the trial."""

    rows: int
    row_length: int
    misalignment: int = 0
    """By how many items each buffer is out of line."""
    matrix: tuple[int, int] = (1, 1)
    """The height and width of the matrices in transposed buffers."""


_GEOMETRIES = [
    _Geometry(5, 2000),  # vectors, over several chunks
    # In these three, several rows share a block's lanes.
    _Geometry(67, 16),
    _Geometry(67, 24),
    _Geometry(67, 64),
    _Geometry(3, 131),  # vectors would hang over the rows' ends
    _Geometry(2, 256, misalignment=1),
    _Geometry(60, 144, matrix=(16, 9)),  # channels-last
    _Geometry(70, 130, matrix=(70, 130)),
    _Geometry(1, 128),  # skipped, if the program can skip
]
# Jobs with this many rows get zeros, which take a division or a root off its fast path.
_ROWS_WITH_ZEROS = 67
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MARGIN = 16  # items after a buffer, which must stay as they are

# Sums are added in another order, and two libraries' pow may differ in the last bit.
_FLOAT64_TOLERANCE = 1e-10


def check_against_torch(
    backend: Backend, program: Program, addressing: Addressing, device: torch.device
) -> None:
    """Raise UnavailableError unless `backend` gives the right results."""
    ours = _outcome(backend, program, addressing, device)
    expected = _outcome(TorchBackend(), program, addressing, CPU)
    for name, tensor in ours.items():
        tolerance = _FLOAT64_TOLERANCE if tensor.dtype == torch.float64 else 0
        if not torch.allclose(
            tensor.double(), expected[name].double(), tolerance, tolerance, equal_nan=True
        ):
            raise UnavailableError(
                f"on scratch tensors, a Triton kernel's {name} differs from the torch back end's"
            )


def _outcome(
    backend: Backend, program: Program, addressing: Addressing, device: torch.device
) -> dict[str, Tensor]:
    """Runs the program on seeded values.

    Returns all memory in and around its operands, by their names, and the scalars as "result".
    """
    generator = torch.Generator().manual_seed(0)
    memory: dict[str, list[Tensor]] = defaultdict(list)
    operands = []
    slices = []
    shapes = []
    for geometry in _GEOMETRIES:
        factor_shape = _factor_shape(program, geometry)
        tensors, allocations = _job_operands(program, geometry, factor_shape, generator, device)
        for name, allocation in allocations.items():
            memory[name].append(allocation)
        operands.append(tensors)
        slices.append(
            Slice(geometry.rows, geometry.row_length, 2**31 - 99, geometry.row_length + 7)
        )
        shapes.append(factor_shape)

    matrices = np.array(
        [geometry.matrix if addressing.transposed else (1, 1) for geometry in _GEOMETRIES]
    )
    jobs = JobTable.of(program, slices, matrices=matrices, factor_shapes=np.array(shapes))
    jobs = replace(jobs, compact=addressing.compact, transposed=addressing.transposed)
    shape = jobs.places.shape
    scalars = torch.randint(32, 64, shape, generator=generator, device=CPU).double() / 64
    for name in _scalars_behind(program.skip):
        scalars[:-1, program.scalars.index(name)] = 0  # so that only the last job is skipped
    scalars = scalars.to(device)
    checked = checked_operands(program, jobs, operands, device)
    backend.prepare(program, jobs, device).run(checked, scalars.view(-1))
    outcome = {name: torch.cat(tensors).cpu() for name, tensors in memory.items()}
    return outcome | {"result": scalars.cpu()}


def _factor_shape(program: Program, geometry: _Geometry) -> FactorShape:
    """Two matrices, whose rows end within the job's rows unless the program sums over them."""
    rows, row_length = geometry.rows, geometry.row_length
    width = row_length if program.marginals is not None else row_length * 3 // 4
    lines = -(-rows * row_length // width) + 1
    return FactorShape(
        columns_at=lines + -lines % 4, height=lines // 2 + 1, width=width, origin=width
    )


def _job_operands(
    program: Program,
    geometry: _Geometry,
    factor_shape: FactorShape,
    generator: torch.Generator,
    device: torch.device,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Makes one job's operands. Returns them, and the allocations that they are views of."""
    rows, row_length, offset, _ = geometry
    operands = {ROW_IDS: torch.arange(rows, device=device).flip(0)}
    allocations = {}
    for number, buffer in enumerate(program.buffers):
        items = rows * buffer.width(row_length)
        whole = _tame_values(buffer, offset + items + _MARGIN, generator).to(device)
        if rows == _ROWS_WITH_ZEROS and not buffer.per_block:
            # Zeros of different buffers meet in every combination.
            whole[: items // 2] *= (torch.arange(items // 2, device=device) >> number & 1) > 0
            # This is the least number above zero, which only the slow path takes.
            whole.view(_INTEGERS[whole.itemsize])[: items // 4 : 5] = 1
        allocations[buffer.name] = whole
        operands[buffer.name] = whole[offset : offset + items]
    for variable in program.variables:
        whole = torch.full((1,), rows, dtype=getattr(torch, variable.dtype), device=device)
        allocations[variable.name] = whole
        operands[variable.name] = whole
    for factors in program.factors:
        _, items = factor_shape.items_reached(rows * row_length)
        whole = _tame_values(factors, items + _MARGIN, generator).to(device)
        allocations[factors.name] = whole
        operands[factors.name] = whole[:items]
    return operands, allocations


def _tame_values(buffer: Buffer | Factors, count: int, generator: torch.Generator) -> Tensor:
    """Random values that no format reads as inf or NaN, whose bits may differ between devices."""

    def integers(low: int, high: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, (count,), generator=generator, dtype=dtype, device=CPU)

    if buffer.storage is Storage.I16:  # positive and modest in both 16-bit floats
        return integers(0x3C00, 0x4000, torch.int16)
    if buffer.storage.bits <= 8:
        return integers(0, 256, torch.uint8)
    # From 0.5 to 2. A scale may keep a shift count in its low bits, so those stay small.
    floats = (integers(0x3F000000, 0x40000000, torch.int32) & ~16).view(torch.float32)
    return floats.double() if buffer.storage is Storage.F64 else floats


def _scalars_behind(value: Value | None) -> set[str]:
    """The names of the scalars from which `value` is computed."""
    if value is None:
        return set()
    if value.op == "scalar":
        return {value.attribute}
    return set().union(*map(_scalars_behind, value.args))
