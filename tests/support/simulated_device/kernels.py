"""Takes the place of Triton's kernels, which the PTX emulator checks.

Like the real ones, these get only their arguments. They read the table of jobs from the device's
memory and follow its addresses, so a stale table or a freed tensor shows. leanstep's CPU back end
does the arithmetic.
"""

import ctypes

import numpy as np
import torch

from leanstep._backends.base import ROW_IDS, JobTable, Operands
from leanstep._backends.cpu.launch import CpuBackend
from leanstep._backends.slices import FactorShape
from leanstep._backends.table import Column, columns
from leanstep._backends.triton_kernels import launch, source
from leanstep._ir.values import MARGINALS
from support.simulated_device import timeline
from support.simulated_device.memory import (
    CPU,
    Region,
    below_autograd,
    find_block,
    on_cpu,
    region_of,
)
from support.simulated_device.streams import Modes, current_stream

_PADDING = 128  # no other tensor fits into a smaller gap between two operands


class SimulatedKernels(launch.Kernels):
    def __init__(self, runtime, program, addressing):
        self.runtime, self.program, self._addressing = runtime, program, addressing
        self.slot_count = len(source.uniform_values(program))
        self._scalars = {}
        """What `uniforms` has seen, by the address of the slots that it would have filled."""
        self._launches = {}

    def uniforms(self, grid, jobs, scalars, slots, job_count):
        def work(stream, jobs, scalars, slots, check):
            table, program = jobs.numpy(), self.program
            reads = [region_of(jobs), region_of(scalars), *check(self._numbers(table))]
            writes = [region_of(slots)]
            if program.outputs:
                written = [key for key in program.outputs if not isinstance(key, str)]
                writes += [region_of(scalars), *check(self._numbers(table, written))]
                self._run_on_cpu(table, scalars)
            else:
                self._scalars[slots.data_ptr()] = scalars.clone()
            timeline.record(stream, "kernel", "uniforms", reads, writes, size=0)

        _submit(work, jobs, scalars, slots)

    def sweep(self, grid, chunks, jobs, slots, chunk_sums, *moves, **tiles):
        def work(stream, chunks, jobs, slots, chunk_sums, check):
            table, program = jobs.numpy().copy(), self.program
            table[:, len(Column) : len(Column) + len(moves)] += np.array(moves, dtype=np.int64)
            loaded = [node.attribute for node in program.nodes if node.op == "load"]
            reads = check([*self._elements(table, loaded), *self._factors(table, program.factors)])
            written = [MARGINALS] if program.marginals is not None else []
            writes = check([*self._elements(table, program.stores), *self._factors(table, written)])
            size = sum(region.stop - region.start for region in (*reads, *writes))
            reads += map(region_of, (chunks, jobs, slots))
            timeline.record(stream, "sweep", "sweep", reads, [*writes, region_of(chunk_sums)], size)

            places = _places(program, table)
            scalars = self._scalars.get(slots.data_ptr()) if self.slot_count else None
            if scalars is None:
                scalars = torch.zeros(places.max(initial=0) + 1, dtype=torch.float64, device=CPU)
            self._run_on_cpu(table, scalars)
            if program.sums:  # each job's first chunk gets the whole of its sums
                owners, firsts = np.unique(chunks.numpy()[:, 0], return_index=True)
                chunk_sums.zero_()[firsts] = scalars[places[owners, len(program.scalars) :]]

        _submit(work, chunks, jobs, slots, chunk_sums)

    def add_chunks(self, grid, chunk_sums, bounds, places, scalars, maxima):
        def work(stream, chunk_sums, bounds, places, scalars, check):
            reads = map(region_of, (chunk_sums, bounds, places))
            timeline.record(stream, "kernel", "add_chunks", reads, [region_of(scalars)], size=0)
            terms, ends, results = chunk_sums.numpy(), bounds.tolist(), scalars.numpy()
            for job, position in np.ndindex(*grid):
                combine = np.max if maxima >> position & 1 else np.sum
                of_job = terms[ends[job] : ends[job + 1], position]
                results[places.numpy()[job, position]] = combine(of_job, initial=0)

        _submit(work, chunk_sums, bounds, places, scalars)

    def _run_on_cpu(self, table, scalars):
        program = self.program
        keys = (*program.buffers, *program.shared)
        addresses = {key.name: table[:, columns(program)[key]] for key in keys}
        addresses[ROW_IDS] = table[:, Column.ROW_IDS]
        geometry = (
            table[:, : Column.ROW_IDS].copy(),
            table[:, Column.HEIGHT : Column.WIDTH + 1].copy(),
            table[:, Column.COLUMNS_AT : Column.ORIGIN + 1].copy(),
            _places(program, table).copy(),
        )
        if (key := b"".join(part.tobytes() for part in geometry)) not in self._launches:
            slices, matrices, factor_shapes, places = geometry
            jobs = JobTable(
                np.ones_like(slices) if program.outputs else slices,
                np.arange(len(table)),
                places,
                matrices=matrices,
                factor_shapes=factor_shapes,
                **self._addressing._asdict(),
            )
            self._launches[key] = CpuBackend().prepare(program, jobs, CPU)
        self._launches[key].run(Operands({}, addresses), scalars)

    def _numbers(self, table, variables=None):
        """The address and the size of each job's variables."""
        for variable in self.program.variables if variables is None else variables:
            size = getattr(torch, variable.dtype).itemsize
            yield from ((x, size) for x in table[:, columns(self.program)[variable]].tolist())

    def _elements(self, table, buffers):
        """The address and the size of each job's part of these buffers."""
        compact = self._addressing.compact
        for fields in table.tolist():
            rows, length = fields[Column.ROWS], fields[Column.ROW_LENGTH]
            if compact and rows:
                yield fields[Column.ROW_IDS], 8 * rows
            for buffer in buffers:
                is_listed = compact and rows and buffer.name not in compact
                reached = _last_listed_row(fields) + 1 if is_listed else rows
                size = reached * buffer.width(length) * buffer.item_bytes
                yield fields[columns(self.program)[buffer]], size

    def _factors(self, table, operands):
        for fields in table.tolist():
            shape = FactorShape(*fields[Column.COLUMNS_AT : Column.ORIGIN + 1])
            for factors in operands:
                items = max(shape.items_reached(fields[Column.ROWS] * fields[Column.ROW_LENGTH]))
                yield fields[columns(self.program)[factors]], items * factors.storage.bits // 8


def _places(program, table):
    return table[:, table.shape[1] - len(program.all_scalars) :]


def _last_listed_row(fields):
    return max((ctypes.c_int64 * fields[Column.ROWS]).from_address(fields[Column.ROW_IDS]))


def _submit(work, *tensors):
    """Triton launches on the current device, whichever its arguments are on."""
    stream = current_stream()
    assert all(x.device == stream.device for x in tensors), "an argument lies on another device"
    may_be_freed = Modes.capturing_graph is not None  # a graph keeps what its capture has freed

    def check(operands):
        return _regions(operands, stream.device_index, may_be_freed)

    with below_autograd():
        aliases = list(map(on_cpu, tensors))

    def run(stream):
        with below_autograd(), np.errstate(all="ignore"):
            work(stream, *aliases, check)

    stream.submit(run)


def _regions(operands, device, may_be_freed):
    """For pairs of an address and a size. It raises where a GPU would fault or corrupt memory."""
    regions = []
    for address, size in sorted(operand for operand in operands if operand[1]):
        start, block = find_block(address)
        assert start and block.device == device, (
            "a kernel was given memory that is not its device's"
        )
        assert block.is_live or may_be_freed, "a kernel was given memory that has been freed"
        assert address + size <= start + block.size, "a kernel reaches past an allocation"
        if regions and regions[-1].block == start and address < regions[-1].stop + _PADDING:
            regions[-1] = regions[-1]._replace(stop=max(regions[-1].stop, address + size))
        else:
            regions.append(Region(start, address, address + size))
    return regions
