"""The limit that memory sets for an fp32 Adam step: the same traffic, next to no arithmetic."""

from collections.abc import Callable

import torch

from leanstep._backends import select_backend
from leanstep._backends.base import JobTable
from leanstep._backends.slices import Slice
from leanstep._backends.staging import checked_operands
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Storage


def streaming_loop(parameters: list[torch.nn.Parameter]) -> Callable[[], object]:
    """A call that reads four fp32 arrays and writes three back: 28 bytes per parameter.

    It is compiled by the CPU back end, so it has the step's vectors, prefetching and threads.
    """
    weight, first, second, grad = (Buffer(name, Storage.F32) for name in ("w", "m", "v", "g"))
    program = Program({buffer: buffer.load() + grad.load() for buffer in (weight, first, second)})

    jobs = []
    for parameter in parameters:
        tensors = {"w": parameter.detach(), "g": parameter.grad}
        tensors |= {name: torch.zeros_like(parameter) for name in ("m", "v")}
        jobs.append(tensors)
    cpu, table = (
        torch.device("cpu"),
        JobTable.of(program, [Slice.whole((x.numel(),)) for x in parameters]),
    )
    launch = select_backend("cpu", cpu).prepare(program, table, cpu)
    operands, no_scalars = (
        checked_operands(program, table, jobs, cpu),
        torch.empty(0, dtype=torch.float64),
    )

    # A loop that did less than it claims would be no limit at all.
    expected = [
        parameter.detach().flatten()[-1] + parameter.grad.flatten()[-1] for parameter in parameters
    ]
    launch.run(operands, no_scalars)
    for job, last_weight in zip(jobs, expected, strict=True):
        moments_written = all(torch.equal(job[name], job["g"]) for name in "mv")
        if not (moments_written and job["w"].flatten()[-1] == last_weight):
            raise RuntimeError("the streaming loop did not write every array")
    return lambda: launch.run(operands, no_scalars)
