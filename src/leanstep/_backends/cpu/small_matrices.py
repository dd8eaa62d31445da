"""Compiles a formula for a batch of matrices that are too small to fill a vector.

Each lane takes a whole matrix, so the formula is traced once for every element of a matrix. Tensor
operations along such short dimensions would take many times as long.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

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
from leanstep._formats.floats import FLOAT_STORAGE, load_float, rounded_to_nearest
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Type, Value, scalar

Formula = Callable[..., Sequence[Any]]
"""Takes each tensor and then each number, and returns the new value of each tensor.

Here each of those is an array of traced values, with the shape of a batch of one. In
`matrix_loops` it is a single traced value.
"""

_BATCH = 2048  # the matrices that a worker takes at once


class _Argument(IntEnum):
    """Positions in the array of int64 to which the kernel's one argument points."""

    NEXT_MATRIX = 0
    MATRIX_COUNT = 8  # a cache line away from the contended counter
    NUMBERS = 9
    TENSORS = 10  # and on from there


class _Operand(NamedTuple):
    """What one of the tensors holds for each matrix."""

    position: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def buffers(self) -> list[Buffer]:
        """A buffer for each element, in the order of memory."""
        elements = range(math.prod(self.shape))
        return [Buffer(f"{self.position} {n}", FLOAT_STORAGE[self.dtype]) for n in elements]


def run_unrolled(
    formula: Formula, tensors: Sequence[Tensor], numbers: Sequence[float], target: Target
) -> None:
    """Updates `tensors` in place. Their first dimension counts the matrices."""
    count = len(tensors[0])
    operands = tuple(_Operand(n, tuple(x.shape[1:]), x.dtype) for n, x in enumerate(tensors))
    kernel = _compile(formula, operands, len(numbers), target)
    wide_numbers = np.array(numbers, dtype=np.float64)
    arguments = np.zeros(_Argument.TENSORS + len(tensors), dtype=np.int64)
    arguments[_Argument.MATRIX_COUNT] = count
    arguments[_Argument.NUMBERS] = wide_numbers.ctypes.data
    arguments[_Argument.TENSORS :] = [x.data_ptr() for x in tensors]
    run_on_threads(kernel, arguments.ctypes.data, threads_for(tensors[0].numel()))


@cache
def _compile(
    formula: Formula, operands: tuple[_Operand, ...], number_count: int, target: Target
) -> Kernel:
    program = _trace(formula, operands, number_count)
    return compile_module(_write_module(program, operands, target.block_lanes), target)


def _trace(formula: Formula, operands: Sequence[_Operand], number_count: int) -> Program:
    def as_array(values: list[Value], shape: Sequence[int]) -> Any:
        return np.fromiter(values, dtype=object).reshape(1, *shape)

    inputs = []
    for operand in operands:
        loads = [load_float(buffer.name, operand.dtype) for buffer in operand.buffers]
        inputs.append(as_array(loads, operand.shape))
    inputs += [as_array([scalar(str(n)).to(Type.F32)], (1, 1)) for n in range(number_count)]
    stores = {}
    for operand, results in zip(operands, formula(*inputs), strict=True):
        for buffer, result in zip(operand.buffers, results.flat, strict=True):
            stores[buffer], _ = rounded_to_nearest(result, operand.dtype)
    return Program(stores)


def _write_module(program: Program, operands: Sequence[_Operand], lanes: int) -> str:
    code = Assembler()
    count = code.load_at("i64", "%arguments", _Argument.MATRIX_COUNT.value)
    with code.forever():
        first = code.let(f"atomicrmw add ptr %arguments, i64 {_BATCH} monotonic")
        with code.when(code.i64("icmp sge", first, count)):
            code.do("ret void\nunreached:")
        stop = code.i64("min", code.i64("add", first, _BATCH), count)
        with code.loop(stop, lanes, first) as matrix:
            left = code.i64("sub", stop, matrix)
            is_short = code.i64("icmp slt", left, lanes)
            # The last few matrices go through a copy that has room for a whole vector.
            copies = []
            pointers = []
            for operand in operands:
                size = math.prod(operand.shape) * operand.dtype.itemsize
                base = code.load_at("ptr", "%arguments", _Argument.TENSORS + operand.position)
                in_place = code.offset(f"[{size} x i8]", base, matrix)
                padded = code.reserve(f"[{lanes * size} x i8]")
                copies.append((in_place, padded, code.i64("mul", left, size)))
                with code.when(is_short, is_rare=True):
                    code.store(vector("i8", lanes * size), "zeroinitializer", padded)
                    code.copy(*copies[-1])
                pointers.append(code.let(f"select i1 {is_short}, ptr {padded}, ptr {in_place}"))
            _write_vector(code, program, operands, pointers, lanes)
            with code.when(is_short, is_rare=True):
                for in_place, padded, used_bytes in copies:
                    code.copy(padded, in_place, used_bytes)
    return code.module(f"void @{FUNCTION}(ptr %arguments)", WIDE_VECTORS)


def _write_vector(
    code: Assembler, program: Program, operands: Sequence[_Operand], pointers: list[str], lanes: int
) -> None:
    """Writes the work on `lanes` matrices, whose elements it parts and then joins again."""
    loaded = {}
    for operand, pointer in zip(operands, pointers, strict=True):
        storage, stride = FLOAT_STORAGE[operand.dtype], len(operand.buffers)
        items = Access(code, lanes * stride).load(storage, pointer)
        for n, buffer in enumerate(operand.buffers):
            picks = list(range(n, lanes * stride, stride))
            loaded[buffer] = code.shuffle(ELEMENT[storage.loads_as], lanes * stride, items, picks)

    numbers = code.load_at("ptr", "%arguments", _Argument.NUMBERS.value)
    values: dict[Value, str] = {}
    for node in program.nodes:
        if node.op == "load":
            values[node] = loaded[node.attribute]
        elif node.op == "constant":
            values[node] = code.splat(ELEMENT[node.type], spell_constant(node), lanes)
        elif node.op == "scalar":
            number = code.load_at("double", numbers, int(node.attribute))
            values[node] = code.splat("double", number, lanes)
        else:
            values[node] = compute(code, node, [values[arg] for arg in node.args], lanes)

    for operand, pointer in zip(operands, pointers, strict=True):
        storage, stride = FLOAT_STORAGE[operand.dtype], len(operand.buffers)
        element = ELEMENT[storage.loads_as]
        parts = [values[program.stores[buffer]] for buffer in operand.buffers]
        parts += ["zeroinitializer"] * (2 ** (stride - 1).bit_length() - stride)
        picks = [n * lanes + lane for lane in range(lanes) for n in range(stride)]
        items = code.shuffle(element, lanes * len(parts), code.join(element, lanes, parts), picks)
        Access(code, lanes * stride).store(storage, items, pointer)
