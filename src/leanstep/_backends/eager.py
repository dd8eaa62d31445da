"""The `torch` back end: ordinary tensor operations, a slice at a time, on any device."""

import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from leanstep._backends.base import ROW_IDS, JobTable, Launch, Operands
from leanstep._backends.slices import FactorShape, Slice
from leanstep._ir.program import Program
from leanstep._ir.values import (
    BLOCK,
    MARGINALS,
    REDUCTION_IDENTITY,
    Buffer,
    Factors,
    Level,
    Storage,
    Type,
    Value,
)
from leanstep._torch.devices import control_device, slice_elements, upload
from leanstep._torch.private import copy_all

_SLICE_ELEMENTS = 1 << 16  # bounds the scratch memory

_DTYPES = {
    Type.BOOL: torch.bool,
    Type.I32: torch.int32,
    Type.F32: torch.float32,
    Type.F64: torch.float64,
}
_RAW_DTYPES = {
    Storage.F64: torch.float64,
    Storage.F32: torch.float32,
    Storage.I16: torch.int16,
    Storage.I8: torch.int8,
}


def _sqrt(x: Tensor) -> Tensor:
    if not x.is_cpu:
        return x.sqrt()
    with np.errstate(invalid="ignore"):  # torch's vector sqrt on a CPU can be an ulp off
        return torch.as_tensor(np.sqrt(x.numpy()), device="cpu")


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    # Strided operands keep torch off its vector path, whose last bit depends on the position.
    pairs = torch.stack(torch.broadcast_tensors(base, exponent), dim=-1)
    return pairs[..., 0] ** pairs[..., 1]


def _shift_in_zeros(x: Tensor, count: Tensor) -> Tensor:
    # torch's shift copies the sign into the top `count` bits, so those are masked off.
    return (x >> count) & ~((-2 << (31 - count)).to(torch.int32))


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": _pow,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "sar": operator.rshift,
    "shr": _shift_in_zeros,
    "lt": operator.lt,
    "eq": operator.eq,
    "abs": torch.abs,
    "sqrt": _sqrt,
    "select": torch.where,
    "from_fp16": lambda x: x.to(torch.int16).view(torch.float16).float(),
    "block_max": lambda x, *_: x.amax(-1, keepdim=True),
    "block_sum": lambda x, *_: x.sum(-1, keepdim=True, dtype=torch.int32),
}


def _apply(node: Value, args: list[Tensor]) -> Tensor:
    if node.op == "cast":
        if node.type is Type.F64 and args[0].is_mps:  # MPS has no float64
            return args[0].cpu().double()
        return args[0].to(_DTYPES[node.type])
    if node.op == "bitcast":
        return args[0].view(_DTYPES[node.type])
    return _OPERATIONS[node.op](*args)


def evaluate(program: Program, leaves: Mapping[Value, Tensor], owners: Tensor) -> dict[Any, Tensor]:
    """Compute the outputs of a control program for many items, such as rows and columns.

    `leaves` has the value of each node without arguments. A leaf that is the same for a whole
    tensor has one value for each job, and `owners` has the job of each item.
    """
    values = dict(leaves)
    spread: dict[Value, Tensor] = {}

    def for_items(node: Value) -> Tensor:
        """The node's value, spread from jobs to items if need be."""
        if node.level is Level.TENSOR and node not in spread:
            spread[node] = values[node].index_select(0, owners)
        return spread.get(node, values[node])

    for node in program.nodes:
        if not node.args:
            continue
        if node.level > Level.TENSOR:
            args = [for_items(arg) for arg in node.args]
        else:
            args = [values[arg] for arg in node.args]
        values[node] = _apply(node, args)
    return {key: for_items(node) for key, node in program.outputs.items()}


def constants_of(program: Program, device: torch.device) -> dict[Value, Tensor]:
    constants = {}
    for node in program.nodes:
        if node.op == "constant":
            wide = torch.full((), node.attribute, dtype=torch.float64, device=device)
            constants[node] = wide.to(_DTYPES[node.type])
    return constants


class TorchBackend:
    name = "torch"

    def prepare(self, program: Program, jobs: JobTable, device: torch.device) -> Launch:
        return _Launch(program, jobs, device)


class _Launch:
    def __init__(self, program: Program, jobs: JobTable, device: torch.device) -> None:
        self._program = program
        self._jobs = jobs
        self._device = device
        self._places = upload(jobs.places, torch.int64, control_device(device))
        self._constants = constants_of(program, control_device(device))

    def run(self, operands: Operands, scalars: Tensor) -> None:
        program = self._program
        sources = self._jobs.sources.tolist()
        scalars_by_name = dict(zip(program.all_scalars, scalars[self._places].T, strict=True))
        variables = {
            variable: [operands.tensors[variable.name][source].data.view(()) for source in sources]
            for variable in program.variables
        }
        # The values that are the same for a whole tensor are computed for all jobs at once.
        uniform = dict(self._constants)
        for node in program.nodes:
            if node.op == "scalar":
                uniform[node] = scalars_by_name[node.attribute]
            elif node.op == "variable":
                uniform[node] = torch.stack(variables[node.attribute]).double()
            elif node.level <= Level.TENSOR and node.args:
                uniform[node] = _apply(node, [uniform[arg] for arg in node.args])

        places = self._places[:, len(program.scalars) :]
        if not program.outputs:
            scalars[places] = self._sweep(operands, uniform, scalars.new_zeros(places.shape))
        for key, node in program.outputs.items():
            values = uniform[node].expand(len(sources))
            if isinstance(key, str):
                scalars[places[:, program.results.index(key)]] = values
            else:
                copy_all(variables[key], list(values))

    def _sweep(self, operands: Operands, uniform: dict[Value, Tensor], sums: Tensor) -> Tensor:
        """Run each job a slice at a time, and return `sums`, which has a row for each job."""
        program = self._program
        jobs = self._jobs
        needed, _ = _schedule(program)
        on_device = {}
        for node in needed:
            if node.type is Type.F64 and self._device.type == "mps":  # MPS has no float64
                on_device[node] = uniform[node]
            else:
                on_device[node] = uniform[node].to(self._device)

        for number, source in enumerate(jobs.sources.tolist()):
            job = Slice(*jobs.slices[number].tolist())
            given = {node: x[number] if x.dim() else x for node, x in on_device.items()}
            row_ids = operands.tensors[ROW_IDS][source] if jobs.compact else None
            factors = {x: operands.tensors[x.name][source] for x in program.factors}
            flat = {}
            for buffer in program.buffers:
                items = _raw(buffer, operands.tensors[buffer.name][source])
                if buffer.name in jobs.starts:
                    start = buffer.width(int(jobs.starts[buffer.name][number]))
                    items = items.narrow(0, start, job.rows * buffer.width(job.row_length))
                flat[buffer] = items
            for part in job.split(slice_elements(self._device, _SLICE_ELEMENTS)):
                run = _SliceRun(program, jobs, number, part, flat, factors, row_ids, self._device)
                run.run(dict(given), sums[number])
        return sums


@cache
def _schedule(program: Program) -> tuple[set[Value], list[tuple[Value, list[Value]]]]:
    """Return the per-tensor values that a slice needs, and the nodes that a slice computes.

    Each of those nodes comes with the values that it is the last to use, which can then be freed.
    """
    results = {*program.elementwise_results}
    if program.skip is not None:
        results.add(program.skip)
    varying = [node for node in program.nodes if node.level > Level.TENSOR]
    last_user = {arg: node for node in varying for arg in node.args}
    freed: dict[Value, list[Value]] = {node: [] for node in varying}
    for value, user in last_user.items():
        if value not in results:
            freed[user].append(value)
    needed = {value for value in (*last_user, *results) if value.level <= Level.TENSOR}
    return needed, list(freed.items())


def _raw(buffer: Buffer, tensor: Tensor) -> Tensor:
    """A dense tensor's items in memory order."""
    tensor = tensor.data
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(_RAW_DTYPES.get(buffer.storage, torch.uint8))


def _factor_items(shape: FactorShape, part: Slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each element of `part`, the index of its row's factor and of its column's factor."""
    origin = shape.of_part(part).origin
    positions = torch.arange(part.elements, device=device).view(part.rows, -1) + origin
    row = positions // shape.width
    return row, shape.columns_at + (row // shape.height) * shape.width + positions % shape.width


class _SliceRun:
    """Runs a sweep on one slice of a job.

    Values have the shape (rows, blocks, elements of a block), or broadcast to it.
    """

    def __init__(
        self,
        program: Program,
        jobs: JobTable,
        number: int,
        part: Slice,
        flat: dict[Buffer, Tensor],
        factors: dict[Factors, Tensor],
        row_ids: Tensor | None,
        device: torch.device,
    ) -> None:
        self._program = program
        self._part = part
        self._flat = flat
        self._device = device
        self._job = Slice(*jobs.slices[number].tolist())
        self._compact = jobs.compact
        self._matrix = jobs.matrices[number].tolist() if jobs.transposed else (1, 1)
        self._transposed = jobs.transposed if self._matrix[0] > 1 else frozenset()
        self._factors = factors
        if factors:
            self._factor_items = _factor_items(
                FactorShape(*jobs.factor_shapes[number].tolist()), part, device
            )
        self._row, self._column = part.corner
        self._block = min(BLOCK, part.row_length) if program.blocked else part.row_length
        self._padding = -part.row_length % self._block
        self._shape = (part.rows, (part.row_length + self._padding) // self._block, self._block)
        self._row_ids = None if row_ids is None else row_ids.narrow(0, self._row, part.rows)

    def run(self, values: dict[Value, Tensor], sums: Tensor) -> None:
        program = self._program
        _, steps = _schedule(program)
        for node, freed in steps:
            values[node] = self._evaluate(node, [values[arg] for arg in node.args])
            for value in freed:
                del values[value]
        skip = None if program.skip is None else values[program.skip]
        for position, node in enumerate(program.sums.values()):
            terms = self._unblocked(values[node]).reshape(-1)
            is_maximum = program.is_maximum(node)
            # The terms are summed as two equal rows. torch then gives each row to at most one
            # thread, which fixes the order of the additions.
            total = terms.max() if is_maximum else terms.expand(2, -1).sum(dim=1)[0]
            total = total.to(sums.device)
            if skip is not None:
                total = total.where(~skip.to(sums.device), 0.0)
            combine = torch.maximum if is_maximum else torch.add
            sums[position] = combine(sums[position], total)
        for buffer, node in program.stores.items():
            self._store(buffer, values[node], skip)
        if program.marginals is not None:
            totals = self._factors[MARGINALS]
            terms = self._unblocked(values[program.marginals])
            for items in self._factor_items:
                # Unlike index_add_, this adds in a fixed order on a GPU.
                totals.index_put_(
                    (items.to(totals.device),), terms.to(totals.device), accumulate=True
                )

    def _evaluate(self, node: Value, args: list[Tensor]) -> Tensor:
        if node.op == "load":
            return self._load(node.attribute)
        if node.op == "product":
            row, column = (self._factors[node.attribute][items] for items in self._factor_items)
            return self._blocked(row * column)
        if node.op == "index":
            return self._indices()
        if node.op in REDUCTION_IDENTITY and self._padding:
            args = [self._blocked(self._unblocked(args[0]), REDUCTION_IDENTITY[node.op])]
        return _apply(node, args)

    def _blocked(self, rows: Tensor, filler: int = 0) -> Tensor:
        """Pad rows to whole blocks, and give them the shape of values."""
        padded = pad(rows, (0, self._padding), value=filler) if self._padding else rows
        return padded.reshape(self._shape)

    def _unblocked(self, blocks: Tensor) -> Tensor:
        """Turn a value back into rows without padding."""
        return blocks.expand(self._shape).flatten(1)[:, : self._part.row_length]

    def _indices(self) -> Tensor:
        """The value of `element_index` for each element."""
        job = self._job
        part = self._part
        rows = self._row_ids
        if rows is None:
            rows = torch.arange(self._row, self._row + part.rows, device=self._device)
        starts = (rows * job.index_pitch + (job.first_index + self._column)).to(torch.int32)
        columns = torch.arange(part.row_length, dtype=torch.int32, device=self._device)
        return self._blocked(starts[:, None] + columns)

    def _items(self, buffer: Buffer) -> tuple[Tensor, Tensor | slice]:
        """Return a view of a buffer, and the index that selects the slice's items from it.

        Usually the view has the slice's columns, and the index picks its rows.
        """
        part = self._part
        if buffer.name in self._transposed:
            height, width = self._matrix
            positions = torch.arange(*part.span(buffer), device=self._device).view(part.rows, -1)
            in_matrix = positions % (height * width)
            index = (positions - in_matrix) + in_matrix % width * height + in_matrix // width
            return self._flat[buffer], index
        items = self._flat[buffer].view(-1, buffer.width(self._job.row_length))
        columns = items.narrow(1, buffer.width(self._column), buffer.width(part.row_length))
        if self._row_ids is None or buffer.name in self._compact:
            return columns, slice(self._row, self._row + part.rows)
        return columns, self._row_ids

    def _load(self, buffer: Buffer) -> Tensor:
        columns, rows = self._items(buffer)
        # Copy, so that a later store cannot change what was loaded.
        items = columns[rows].to(_DTYPES[buffer.storage.loads_as], copy=True)
        if buffer.per_block:
            return items[..., None]
        if buffer.elements_per_item > 1:
            fields = (items[..., None] >> self._shifts(buffer)) & ((1 << buffer.storage.bits) - 1)
            items = fields.flatten(1)[:, : self._part.row_length]
        return self._blocked(items)

    def _store(self, buffer: Buffer, value: Tensor, skip: Tensor | None) -> None:
        if buffer.per_block:
            items = value.expand(*self._shape[:2], 1)[..., 0]
        else:
            items = self._unblocked(value)
            count = buffer.elements_per_item
            if count > 1:
                fields = pad(items, (0, -self._part.row_length % count)).unflatten(1, (-1, count))
                fields = (fields & ((1 << buffer.storage.bits) - 1)) << self._shifts(buffer)
                items = fields.sum(-1, dtype=torch.int32)
        columns, rows = self._items(buffer)
        items = items.to(columns.dtype)
        columns[rows] = items if skip is None else torch.where(skip, columns[rows], items)

    def _shifts(self, buffer: Buffer) -> Tensor:
        """The bit position of each element within a packed byte."""
        return torch.arange(0, 8, buffer.storage.bits, dtype=torch.int32, device=self._device)
