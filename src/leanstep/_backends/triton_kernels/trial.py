"""Runs a new kernel on scratch tensors, and compares it with the torch back end on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from leanstep._backends.base import Launch, UnavailableError
from leanstep._backends.eager import TorchBackend
from leanstep._kernel.job import Job
from leanstep._kernel.program import Program
from leanstep._vocabulary import Buffer, Storage, Value

_CPU = torch.device("cpu")

# Rows, row length, and items by which each buffer is out of line. The first job takes vectors over
# several chunks, the next two cannot, and the last is skipped if the program can skip.
_GEOMETRIES = [(5, 2000, 0), (3, 131, 0), (2, 256, 1), (1, 128, 0)]
_MARGIN = 16  # items after a buffer, which must stay as they are

# Sums are added in another order, and two libraries' pow may differ in the last bit.
_FLOAT64_TOLERANCE = 1e-10


def check_against_torch(
    prepare: Callable[[Sequence[Job]], Launch],
    program: Program,
    compact: frozenset[str],
    device: torch.device,
) -> None:
    """Raise UnavailableError unless the launch that `prepare` makes gives the right results."""
    ours = _outcome(prepare, program, compact, device)
    expected = _outcome(
        lambda jobs: TorchBackend().prepare(program, jobs, _CPU), program, compact, _CPU
    )
    for name, tensor in ours.items():
        tolerance = _FLOAT64_TOLERANCE if tensor.dtype == torch.float64 else 0
        if not torch.allclose(
            tensor.double(), expected[name].double(), tolerance, tolerance, equal_nan=True
        ):
            raise UnavailableError(
                f"on scratch tensors, a Triton kernel's {name} differs from the torch back end's"
            )


def _outcome(
    prepare: Callable[[Sequence[Job]], Launch],
    program: Program,
    compact: frozenset[str],
    device: torch.device,
) -> dict[str, Tensor]:
    """All memory in and around the buffers after a run on seeded values, and the sums."""
    generator = torch.Generator().manual_seed(0)
    memory: dict[str, list[Tensor]] = {buffer.name: [] for buffer in program.buffers}
    jobs = []
    for rows, row_length, offset in _GEOMETRIES:
        tensors = {}
        for buffer in program.buffers:
            items = rows * buffer.width(row_length)
            whole = _tame_values(buffer, offset + items + _MARGIN, generator).to(device)
            memory[buffer.name].append(whole)
            tensors[buffer.name] = whole[offset : offset + items]
        job = Job(tensors, rows, row_length, index_pitch=row_length + 7, first_index=2**31 - 99)
        if compact:
            job = replace(job, row_ids=torch.arange(rows, device=device).flip(0), compact=compact)
        jobs.append(job)

    shape = (len(program.scalars), len(jobs))
    scalars = torch.randint(32, 64, shape, generator=generator, device=_CPU).double() / 64
    for name in _scalars_behind(program.skip):
        scalars[program.scalars.index(name), :-1] = 0
    sums = prepare(jobs).run(scalars.to(device))
    outcome = {name: torch.cat(tensors).cpu() for name, tensors in memory.items()}
    return outcome if sums is None else {**outcome, "sum": sums.cpu()}


def _tame_values(buffer: Buffer, count: int, generator: torch.Generator) -> Tensor:
    """Values that no format reads as an infinity or a NaN, whose bits may differ by device."""

    def integers(low: int, high: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, (count,), generator=generator, dtype=dtype, device=_CPU)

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
