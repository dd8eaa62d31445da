"""Operations as LLVM instructions on any number of lanes."""

import struct
from collections.abc import Iterable

import numpy as np

from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._ir.values import Level, Type, Value

ELEMENT = {Type.BOOL: "i1", Type.I32: "i32", Type.F32: "float", Type.F64: "double"}

_INTEGER = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    "shr": "lshr",
    "sar": "ashr",
    "lt": "icmp slt",
    "eq": "icmp eq",
}
_FLOAT = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div")},
    "lt": "fcmp olt",
    "eq": "fcmp oeq",
}
_INTRINSICS = {"sqrt": "llvm.sqrt", "abs": "llvm.fabs", "pow": "llvm.pow"}
_AVX2_SHIFTS = {"shl": "pslli", "shr": "psrli", "sar": "psrai"}
_CASTS = {
    (Type.F32, Type.F64): "fpext",
    (Type.F64, Type.F32): "fptrunc",
    (Type.F32, Type.I32): "fptosi",
    (Type.F64, Type.I32): "fptosi",
    (Type.I32, Type.F32): "sitofp",
    (Type.I32, Type.F64): "sitofp",
    (Type.BOOL, Type.I32): "zext",
}


def spell_constant(node: Value) -> str:
    if node.type is Type.I32:
        return str(node.attribute)
    number = float(np.float32(node.attribute)) if node.type is Type.F32 else node.attribute
    return "0x" + struct.pack(">d", number).hex()


def compute(code: Assembler, node: Value, args: list[str], lanes: int) -> str:
    """Emit one operation that works lane by lane."""
    element, source = ELEMENT[node.type], node.args[-1].type
    result, operand = vector(element, lanes), vector(ELEMENT[source], lanes)
    if node.op == "select":
        condition, if_true, if_false = args
        mask = vector("i1", lanes)
        return code.let(f"select {mask} {condition}, {result} {if_true}, {result} {if_false}")
    if node.op == "from_fp16":
        bits, halves = vector("i16", lanes), vector("half", lanes)
        value = code.let(
            f"bitcast {bits} {code.let(f'trunc {operand} {args[0]} to {bits}')} to {halves}"
        )
        return code.let(f"fpext {halves} {value} to {result}")
    if node.op in ("cast", "bitcast"):
        op = _CASTS[source, node.type] if node.op == "cast" else "bitcast"
        value = code.let(f"{op} {operand} {args[0]} to {result}")
        return code.let(f"freeze {result} {value}") if op == "fptosi" else value
    if node.op in _INTRINSICS:
        function = f"{_INTRINSICS[node.op]}.{suffix(element, lanes)}"
        return code.call(result, function, *((result, arg) for arg in args))
    op = (_FLOAT if source in (Type.F32, Type.F64) else _INTEGER)[node.op]
    return code.let(f"{op} {operand} {args[0]}, {args[1]}")


def shifts_all_alike(node: Value) -> bool:
    """Whether it shifts by a count that is known only at run time, but the same in every lane."""
    return node.op in _AVX2_SHIFTS and node.args[1].level in (Level.TENSOR, Level.BLOCK)


def shift_in_avx2(code: Assembler, node: Value, args: list[str], lanes: int) -> str:
    """LLVM would give each lane a count of its own, which takes Zen 2 twice as long."""
    function, register = f"llvm.x86.avx2.{_AVX2_SHIFTS[node.op]}.d", vector("i32", 8)
    count = code.let(f"extractelement {vector('i32', lanes)} {args[1]}, i32 0")
    parts = [
        code.call(register, function, (register, part), ("i32", count))
        for part in code.split("i32", lanes, args[0], 8)
    ]
    return code.join("i32", 8, parts)


def combine(code: Assembler, op: str, lanes: int, pair: Iterable[str]) -> str:
    """The `smax` or the `add` of two vectors of integers."""
    type, (left, right) = vector("i32", lanes), pair
    if op != "smax":
        return code.let(f"{op} {type} {left}, {right}")
    return code.call(type, f"llvm.{op}.{suffix('i32', lanes)}", (type, left), (type, right))


def reduce_each(code: Assembler, op: str, parts: list[str]) -> str:
    """Eight vectors of eight integers, each reduced to one lane of the result."""
    # Only the last round crosses the halves of a register.
    neighbours = [0, 2, 8, 10, 4, 6, 12, 14]
    for picks, apart in ((neighbours, 1), (neighbours, 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)):
        sides = picks, [pick + apart for pick in picks]
        parts = [
            combine(code, op, 8, (code.shuffle("i32", 8, a, side, b) for side in sides))
            for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]
