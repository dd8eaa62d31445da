"""Binds the stages for rows and columns to the parameters that take a step."""

from collections.abc import Iterator

import numpy as np

from leanstep._backends import select_backend
from leanstep._backends.slices import Slice
from leanstep._distributed.agreement import Collective
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Stage
from leanstep._step.binder import Binder, ignoring_operands
from leanstep._step.kinds import ParamKind
from leanstep._step.stages.lines.by_sweeps import SweptScratch
from leanstep._step.stages.lines.by_tensors import TensorScratch
from leanstep._step.stages.lines.scratch import Scratch


def bind_lines(binder: Binder, stage: Stage) -> None:
    """Bind a stage that runs a program once for each row and column."""
    for scratch in _scratches(binder, stage):
        program = stage.work[scratch.spec]
        scratch.reserve_factors(binder, program)
        writes_state = any(map(scratch.is_state, program.outputs))
        binder.add(scratch.bind_program(binder, program), writes=writes_state)


def bind_line_sums(binder: Binder, stage: Stage) -> None:
    """Bind a sweep that sums over each row and column, and the completion of those sums."""
    scratches = list(_scratches(binder, stage))
    slices = np.zeros((len(binder.owners), len(Slice._fields)), np.int64)
    for scratch in scratches:
        slices[scratch.jobs] = scratch.slices
        binder.add(ignoring_operands(scratch.sums.zero_))
    binder.sweep(stage, slices)
    for scratch in scratches:
        complete = scratch.bind_completion(binder, stage.name)
        collectives = [
            Collective(group, scratch.control_device, len(items))
            for group, items in scratch.partial_sums.items()
        ]
        binder.add(complete, collectives=collectives)


def _scratches(binder: Binder, stage: Stage) -> Iterator[Scratch]:
    """Yield a scratch for each set of chosen parameters with the same work on lines and device.

    The first stage that needs a scratch makes it, and later stages get the same one.
    """

    def key_of(kind: ParamKind) -> object:
        lines = rounds_of(kind.spec, binder.key.config).lines
        return (lines, kind.site.device) if kind.spec in stage.work else None

    for key, jobs in binder.jobs_by(key_of).items():
        scratch_key = (key, jobs[0])  # the first job tells buckets apart
        if scratch_key not in binder.shared:
            # The choice must not divide the jobs, whose collectives have to match on all ranks.
            takes_sweeps = all(_takes_sweeps(binder.key.kinds[job]) for job in jobs)
            make = SweptScratch if takes_sweeps else TensorScratch
            binder.shared[scratch_key] = make(binder, jobs)
        yield binder.shared[scratch_key]


def _takes_sweeps(kind: ParamKind) -> bool:
    """Whether the lines of such a parameter go through compiled sweeps."""
    site = kind.site
    return kind.has_dense_lines and select_backend(site.backend, site.device).name == "cpu"
