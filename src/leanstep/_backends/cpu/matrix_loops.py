"""Compiles a formula for a batch of matrices that are too large to unroll (see `small_matrices`).

Here too each lane takes a whole matrix. But a worker first transposes its matrices into scratch,
and then loops over their elements. So one kernel serves matrices of all shapes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu.access import Access
from leanstep._backends.cpu.assembler import Assembler, vector
from leanstep._backends.cpu.codegen import FUNCTION, WIDE_VECTORS
from leanstep._backends.cpu.instructions import ELEMENT, compute, spell_constant
from leanstep._backends.cpu.jit import Kernel, compile_module
from leanstep._backends.cpu.target import Target
from leanstep._backends.cpu.threads import run_on_threads, threads_for
from leanstep._backends.cpu.tile import CACHE_LINE
from leanstep._backends.cpu.transpose import Copier
from leanstep._formats.floats import FLOAT_STORAGE, load_float, rounded_to_nearest
from leanstep._ir.matrices import DIMS, level_along
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Level, Storage, Type, Value, scalar

_BATCH_ELEMENTS = 1 << 14  # about how many a worker takes at once

_Position = dict[int, str]
"""The index along each dimension of a matrix: 1 for the row, and 2 for the column."""


class _Argument(IntEnum):
    """Positions in the array of int64 to which the kernel's one argument points."""

    NEXT_MATRIX = 0
    NEXT_SCRATCH = 1
    MATRIX_COUNT = 8  # a cache line away from the contended counter
    BATCH = 9
    HEIGHT = 10
    WIDTH = 11
    SCRATCH_BYTES = 12
    NUMBERS = 13
    TENSORS = 14  # and on from there


class _Operand(NamedTuple):
    level: Level
    dtype: torch.dtype


def run_in_loops(
    formula: Callable[..., Sequence[Value]],
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
    target: Target,
) -> None:
    """Updates `tensors` in place. The first has the matrices, and the rest broadcast to it."""
    shape = count, height, width = tensors[0].shape
    lanes = target.block_lanes
    operands = []
    for tensor in tensors:
        dims = {dim for dim in (1, 2) if tensor.shape[dim] == shape[dim]}
        operands.append(_Operand(level_along(dims), tensor.dtype))
    kernel, levels = _compile(formula, tuple(operands), len(numbers), target)

    threads = threads_for(tensors[0].numel())
    vectors = sum(math.prod(shape[dim] for dim in DIMS[level]) for level in levels)
    scratch_bytes = vectors * lanes * 4
    scratch = np.empty(threads * scratch_bytes + CACHE_LINE, dtype=np.uint8)
    wide_numbers = np.array(numbers, dtype=np.float64)
    arguments = np.zeros(_Argument.TENSORS + len(tensors), dtype=np.int64)
    arguments[_Argument.NEXT_SCRATCH] = (scratch.ctypes.data | (CACHE_LINE - 1)) + 1
    arguments[_Argument.MATRIX_COUNT] = count
    arguments[_Argument.BATCH] = lanes * max(1, _BATCH_ELEMENTS // (lanes * height * width))
    arguments[_Argument.HEIGHT] = height
    arguments[_Argument.WIDTH] = width
    arguments[_Argument.SCRATCH_BYTES] = scratch_bytes
    arguments[_Argument.NUMBERS] = wide_numbers.ctypes.data
    arguments[_Argument.TENSORS :] = [x.data_ptr() for x in tensors]
    run_on_threads(kernel, arguments.ctypes.data, threads)


@cache
def _compile(
    formula: Callable[..., Sequence[Value]],
    operands: tuple[_Operand, ...],
    number_count: int,
    target: Target,
) -> tuple[Kernel, list[Level]]:
    """Returns the kernel, and the level of each array that a worker keeps in scratch."""
    levels = {
        Buffer(str(n), FLOAT_STORAGE[dtype]): level for n, (level, dtype) in enumerate(operands)
    }
    inputs = [
        _at_level(load_float(buffer.name, dtype), level)
        for buffer, (level, dtype) in zip(levels, operands, strict=True)
    ]
    inputs += [scalar(str(n)).to(Type.F32) for n in range(number_count)]
    stores = {}
    for buffer, operand, result in zip(levels, operands, formula(*inputs), strict=True):
        stores[buffer], _ = rounded_to_nearest(result, operand.dtype)
    writer = _Writer(Program(stores), levels, target.block_lanes)
    return compile_module(writer.write(), target), writer.array_levels


def _at_level(loaded: Value, level: Level) -> Value:
    """The same load and conversion, for a tensor that may have only a value for each line."""
    if loaded.level is not Level.ELEMENT:
        return loaded
    return replace(loaded, args=tuple(_at_level(arg, level) for arg in loaded.args), level=level)


class _Array(NamedTuple):
    """A part of the scratch. It has a vector for each position along `dims`, in that order."""

    start: str
    storage: Storage
    dims: tuple[int, ...]


class _Writer:
    def __init__(self, program: Program, levels: dict[Buffer, Level], lanes: int) -> None:
        self._program = program
        self._levels = levels
        self._lanes = lanes
        self._code = code = Assembler()
        self._access = Access(code, lanes)
        self._sizes = {1: self._argument(_Argument.HEIGHT), 2: self._argument(_Argument.WIDTH)}
        next_scratch = code.offset("i64", "%arguments", _Argument.NEXT_SCRATCH.value)
        size = self._argument(_Argument.SCRATCH_BYTES)
        address = code.let(f"atomicrmw add ptr {next_scratch}, i64 {size} monotonic")
        self._free = code.let(f"inttoptr i64 {address} to ptr")
        numbers = code.load_at("ptr", "%arguments", _Argument.NUMBERS.value)
        self._numbers = {
            node: code.splat("double", code.load_at("double", numbers, int(node.attribute)), lanes)
            for node in program.nodes
            if node.op == "scalar"
        }
        self._kept: dict[Value, _Array] = {}
        self.array_levels: list[Level] = []

    def write(self) -> str:
        code = self._code
        count = self._argument(_Argument.MATRIX_COUNT)
        batch = self._argument(_Argument.BATCH)
        with code.forever():
            first = code.let(f"atomicrmw add ptr %arguments, i64 {batch} monotonic")
            with code.when(code.i64("icmp sge", first, count)):
                code.do("ret void\nunreached:")
            stop = code.i64("min", code.i64("add", first, batch), count)
            with code.loop(stop, self._lanes, first) as matrix:
                valid = code.i64("min", code.i64("sub", stop, matrix), self._lanes)
                self._write_vector(matrix, valid)
        return code.module(f"void @{FUNCTION}(ptr %arguments)", WIDE_VECTORS)

    def _write_vector(self, matrix: str, valid: str) -> None:
        """Writes the work on `valid` matrices from `matrix` on. No other lane is stored."""
        program = self._program
        # A value of a line is computed once, and not again for each of the line's elements.
        of_lines = {
            arg
            for node in program.nodes
            for arg in node.args
            if Level.TENSOR < arg.level < node.level
        }
        for node in program.nodes:
            if node.op == "load":
                self._kept[node] = self._new_array(node.attribute.storage, DIMS[node.level])
                self._copy(node.attribute, self._kept[node], matrix, valid, to_scratch=True)
            elif node.op == "mean":
                self._kept[node] = self._mean(node)
            elif node in of_lines:
                self._kept[node] = self._computed(node, Storage.F32, DIMS[node.level])
        for buffer, node in program.stores.items():
            results = self._computed(node, buffer.storage, DIMS[self._levels[buffer]])
            self._copy(buffer, results, matrix, valid, to_scratch=False)

    def _copy(
        self, buffer: Buffer, array: _Array, matrix: str, valid: str, to_scratch: bool
    ) -> None:
        """Transposes between some matrices of a tensor and their lanes in an array."""
        code = self._code
        item = f"i{buffer.storage.bits}"
        length = self._length(array.dims)
        base = code.load_at("ptr", "%arguments", _Argument.TENSORS + int(buffer.name))
        plain = code.offset(item, base, code.i64("mul", matrix, length))
        copier = Copier(code, item, plain, array.start, str(self._lanes), length)
        copier.rectangle(valid, length, back=to_scratch)

    def _mean(self, node: Value) -> _Array:
        """Writes a mean, with its terms added in the order of `mean_along`."""
        code, access = self._code, self._access
        dim, others = node.attribute, DIMS[node.level]
        # With the mean's dimension first, each half of the terms is one run of vectors.
        terms = self._computed(node.args[0], Storage.F32, (dim, *others))
        pitch = self._length(others)
        floats = vector("float", self._lanes)

        def add_to_first(count: str, distance: str) -> None:
            with code.loop(code.i64("mul", count, pitch)) as place:
                partner = code.i64("add", place, code.i64("mul", distance, pitch))
                pair = [code.load_at(floats, terms.start, x) for x in (place, partner)]
                total = code.let(f"fadd {floats} {', '.join(pair)}")
                code.store(floats, total, code.offset(floats, terms.start, place))

        left = code.variable("i64", self._sizes[dim])
        is_done = code.variable("i1", "false")
        with code.loop_until(is_done):
            count = code.load("i64", left)
            half, odd = code.divmod(count, 2)
            add_to_first(half, half)
            add_to_first(code.i64("min", odd, half), code.i64("sub", count, 1))
            code.store("i64", half, left)
            code.store("i1", code.i64("icmp sle", half, 1), is_done)

        size = code.let(f"sitofp i64 {self._sizes[dim]} to double")
        factor = code.let(f"fptrunc double {code.let(f'fdiv double 1.0, {size}')} to float")
        factors = code.splat("float", factor, self._lanes)
        with code.loop(pitch) as place:
            pointer = code.offset(floats, terms.start, place)
            total = access.load(Storage.F32, pointer)
            access.store(Storage.F32, code.let(f"fmul {floats} {total}, {factors}"), pointer)
        return terms._replace(dims=others)

    def _computed(self, node: Value, storage: Storage, dims: tuple[int, ...]) -> _Array:
        """Writes loops that fill a new array with the node's values."""
        array = self._new_array(storage, dims)
        with self._positions(sorted(dims)) as position:
            value = self._value(node, position, dict(self._numbers))
            self._access.store(storage, value, self._pointer(array, position))
        return array

    def _value(self, node: Value, position: _Position, known: dict[Value, str]) -> str:
        code, lanes = self._code, self._lanes
        if node in known:
            return known[node]
        if node in self._kept:
            array = self._kept[node]
            known[node] = self._access.load(array.storage, self._pointer(array, position))
        elif node.op == "constant":
            known[node] = code.splat(ELEMENT[node.type], spell_constant(node), lanes)
        else:
            args = [self._value(arg, position, known) for arg in node.args]
            known[node] = compute(code, node, args, lanes)
        return known[node]

    @contextmanager
    def _positions(self, dims: Sequence[int]) -> Iterator[_Position]:
        """Writes a loop along each of `dims`, one inside the other."""
        with ExitStack() as loops:
            yield {dim: loops.enter_context(self._code.loop(self._sizes[dim])) for dim in dims}

    def _pointer(self, array: _Array, position: _Position) -> str:
        code = self._code
        place = "0"
        for dim in array.dims:
            place = code.i64("add", code.i64("mul", place, self._sizes[dim]), position[dim])
        return code.offset(vector(f"i{array.storage.bits}", self._lanes), array.start, place)

    def _new_array(self, storage: Storage, dims: tuple[int, ...]) -> _Array:
        """Takes room for 32 bits at each position and in each lane."""
        array = _Array(self._free, storage, dims)
        self._free = self._code.offset(vector("i32", self._lanes), self._free, self._length(dims))
        self.array_levels.append(level_along(dims))
        return array

    def _length(self, dims: tuple[int, ...]) -> str:
        length = "1"
        for dim in dims:
            length = self._code.i64("mul", length, self._sizes[dim])
        return length

    def _argument(self, which: _Argument) -> str:
        return self._code.load_at("i64", "%arguments", which.value)
