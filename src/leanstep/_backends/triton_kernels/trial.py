"""Runs a new kernel on scratch tensors, and compares it with the torch back end on the CPU."""

from collections import defaultdict
from dataclasses import replace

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

# Rows, row length, items by which each buffer is out of line, and the matrices of transposed ones.
_GEOMETRIES = [
    (5, 2000, 0, (1, 1)),  # vectors, over several chunks
    *((67, length, 0, (1, 1)) for length in (16, 24, 64)),  # several rows to a block's lanes
    (3, 131, 0, (1, 1)),  # vectors would hang over the rows' ends
    (2, 256, 1, (1, 1)),
    (60, 144, 0, (16, 9)),  # channels-last
    (70, 130, 0, (70, 130)),
    (1, 128, 0, (1, 1)),  # skipped, if the program can skip
]
_ROWS_WITH_ZEROS = 67  # which take a division or a root off its short path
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
    """All memory in and around the buffers after a run on seeded values, and the scalars."""
    generator = torch.Generator().manual_seed(0)
    memory: dict[str, list[Tensor]] = defaultdict(list)
    operands, slices, shapes = [], [], []
    for rows, row_length, offset, _ in _GEOMETRIES:
        tensors = {ROW_IDS: torch.arange(rows, device=device).flip(0)}
        for number, buffer in enumerate(program.buffers):
            items = rows * buffer.width(row_length)
            whole = _tame_values(buffer, offset + items + _MARGIN, generator).to(device)
            if rows == _ROWS_WITH_ZEROS and not buffer.per_block:
                # Zeros of different buffers meet in every combination.
                whole[: items // 2] *= (torch.arange(items // 2, device=device) >> number & 1) > 0
                # The least number above zero, which only the long path takes.
                whole.view(_INTEGERS[whole.itemsize])[: items // 4 : 5] = 1
            memory[buffer.name].append(whole)
            tensors[buffer.name] = whole[offset : offset + items]
        for variable in program.variables:
            dtype = getattr(torch, variable.dtype)
            tensors[variable.name] = torch.full((1,), rows, dtype=dtype, device=device)
            memory[variable.name].append(tensors[variable.name])
        # Two matrices, whose rows end within the job's unless it sums them.
        width = row_length if program.marginals is not None else row_length * 3 // 4
        lines = -(-rows * row_length // width) + 1
        factor_shape = FactorShape(lines + -lines % 4, lines // 2 + 1, width, width)
        for factors in program.factors:
            items = factor_shape.items_reached(rows * row_length)[1]
            memory[factors.name].append(
                _tame_values(factors, items + _MARGIN, generator).to(device)
            )
            tensors[factors.name] = memory[factors.name][-1][:items]
        operands.append(tensors)
        slices.append(Slice(rows, row_length, 2**31 - 99, row_length + 7))
        shapes.append(factor_shape)

    matrices = np.array([matrix if addressing.transposed else (1, 1) for *_, matrix in _GEOMETRIES])
    jobs = JobTable.of(program, slices, matrices=matrices, factor_shapes=np.array(shapes))
    jobs = replace(jobs, compact=addressing.compact, transposed=addressing.transposed)
    shape = jobs.places.shape
    scalars = torch.randint(32, 64, shape, generator=generator, device=CPU).double() / 64
    for name in _scalars_behind(program.skip):
        scalars[:-1, program.scalars.index(name)] = 0
    scalars, checked = scalars.to(device), checked_operands(program, jobs, operands, device)
    backend.prepare(program, jobs, device).run(checked, scalars.view(-1))
    outcome = {name: torch.cat(tensors).cpu() for name, tensors in memory.items()}
    return outcome | {"result": scalars.cpu()}


def _tame_values(buffer: Buffer | Factors, count: int, generator: torch.Generator) -> Tensor:
    """Values that no format reads as an infinity or a NaN, whose bits may differ by device."""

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
    if value is None:
        return set()
    if value.op == "scalar":
        return {value.attribute}
    return set().union(*map(_scalars_behind, value.args))
