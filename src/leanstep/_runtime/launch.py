"""Binds one program to the jobs of a bucket."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import JobTable, Launch, Operands
from leanstep._backends.devices import control_device, upload
from leanstep._backends.staging import RowLaunch, StagedLaunch
from leanstep._backends.tensors import Order
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._runtime.offload import OffloadedSweep
from leanstep._runtime.rows import Bucket, Route
from leanstep._runtime.scalars import Scalars

Run: TypeAlias = Callable[[Operands], object]


def bind_program(
    program: Program, jobs: JobTable, bucket: Bucket, scalars: Scalars, orders: Sequence[Order] = ()
) -> Run:
    """Compiles now, so that a failure comes before any weight has changed."""
    backend, device = select_backend(bucket.backend, bucket.device), bucket.device
    jobs = jobs if program.outputs else jobs.flattened(program)
    offloaded = bucket.offloaded & {buffer.name for buffer in program.buffers}
    if offloaded and bucket.route is not Route.ROWS:
        on_device = bucket._replace(offloaded=frozenset())
        bind = partial(bind_program, program, bucket=on_device, scalars=scalars)
        return OffloadedSweep(program, jobs, offloaded, device, scalars.values, bind)
    if bucket.route is Route.DIRECT:
        launch = backend.prepare(program, jobs, device)
    elif bucket.route is Route.ROWS:
        launch = RowLaunch(backend, program, replace(jobs, compact=frozenset({GRAD})), device)
    else:
        launch = StagedLaunch(backend, program, jobs, device, orders)
    if control_device(device) == scalars.values.device:
        return partial(launch.run, scalars=scalars.values)
    results = upload(jobs.places[:, len(program.scalars) :], torch.int64, scalars.values.device)
    return partial(_run_elsewhere, launch, control_device(device), scalars.values, results)


def _run_elsewhere(
    launch: Launch, device: torch.device, scalars: Tensor, results: Tensor, operands: Operands
) -> None:
    """One optimizer can span several devices, but its scalars are on one."""
    copy = scalars.to(device, non_blocking=True)
    launch.run(operands, copy)
    if results.numel():
        scalars[results] = copy.to(scalars.device)[results]
