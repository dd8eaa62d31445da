"""Operations as LLVM instructions on any number of lanes."""

import struct
from collections.abc import Iterable

import numpy as np

from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._ir.values import Level, Type, Value

ELEMENT = {Type.BOOL: "i1", Type.I32: "i32", Type.F32: "float", Type.F64: "double"}

_INTEGER = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and",
    "or": "or",
    "xor": "xor",
    "shl": "shl",
    "shr": "lshr",
    "sar": "ashr",
    "lt": "icmp slt",
    "eq": "icmp eq",
}
_FLOAT = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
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
    """A constant as an LLVM literal. LLVM spells floats of any width by the bits of a double."""
    if node.type is Type.I32:
        return str(node.attribute)
    number = float(np.float32(node.attribute)) if node.type is Type.F32 else node.attribute
    return "0x" + struct.pack(">d", number).hex()


def compute(code: Assembler, node: Value, args: list[str], lanes: int) -> str:
    """Emit one operation that works lane by lane."""
    element = ELEMENT[node.type]
    source = node.args[-1].type
    result = vector(element, lanes)
    operand = vector(ELEMENT[source], lanes)
    if node.op == "select":
        condition, if_true, if_false = args
        mask = vector("i1", lanes)
        return code.let(f"select {mask} {condition}, {result} {if_true}, {result} {if_false}")
    if node.op == "from_fp16":
        bits = vector("i16", lanes)
        halves = vector("half", lanes)
        truncated = code.let(f"trunc {operand} {args[0]} to {bits}")
        value = code.cast(bits, truncated, halves)
        return code.let(f"fpext {halves} {value} to {result}")
    if node.op in ("cast", "bitcast"):
        op = _CASTS[source, node.type] if node.op == "cast" else "bitcast"
        value = code.let(f"{op} {operand} {args[0]} to {result}")
        return code.let(f"freeze {result} {value}") if op == "fptosi" else value
    if node.op in _INTRINSICS:
        function = f"{_INTRINSICS[node.op]}.{suffix(element, lanes)}"
        return code.call(result, function, *((result, arg) for arg in args))
    instructions = _FLOAT if source in (Type.F32, Type.F64) else _INTEGER
    return code.let(f"{instructions[node.op]} {operand} {args[0]}, {args[1]}")


def is_uniform_shift(node: Value) -> bool:
    """Whether the node shifts all lanes by one count, which is known only at run time."""
    return node.op in _AVX2_SHIFTS and node.args[1].level in (Level.TENSOR, Level.BLOCK)


def shift_in_avx2(code: Assembler, node: Value, args: list[str], lanes: int) -> str:
    """Writes a uniform shift with AVX2's instruction that takes one count for all lanes.

    LLVM would give each lane a count of its own, which takes Zen 2 twice as long.
    """
    function = f"llvm.x86.avx2.{_AVX2_SHIFTS[node.op]}.d"
    register = vector("i32", 8)
    count = code.let(f"extractelement {vector('i32', lanes)} {args[1]}, i32 0")
    parts = [
        code.call(register, function, (register, part), ("i32", count))
        for part in code.split("i32", lanes, args[0], 8)
    ]
    return code.join("i32", 8, parts)


def combine(code: Assembler, op: str, lanes: int, pair: Iterable[str]) -> str:
    """The `add`, or an extreme such as `smax`, of two vectors of integers."""
    type = vector("i32", lanes)
    left, right = pair
    if op == "add":
        return code.let(f"{op} {type} {left}, {right}")
    return code.call(type, f"llvm.{op}.{suffix('i32', lanes)}", (type, left), (type, right))


def fold(code: Assembler, op: str, lanes: int, value: str, width: int) -> str:
    """Combines the halves of a vector of integers, again and again, until it has `width` lanes."""
    while lanes > width:
        lanes //= 2
        value = combine(code, op, lanes, code.split("i32", 2 * lanes, value, lanes))
    return value


def add_lanes(code: Assembler, value: str, lanes: int) -> str:
    """The sum of a vector of doubles, taken by adding its halves again and again."""
    while lanes > 2:
        lanes //= 2
        halves = code.split("double", 2 * lanes, value, lanes)
        value = code.let(f"fadd {vector('double', lanes)} {', '.join(halves)}")
    pair = [code.let(f"extractelement <2 x double> {value}, i32 {lane}") for lane in range(2)]
    return code.let(f"fadd double {', '.join(pair)}")


def reduce_each(code: Assembler, op: str, parts: list[str]) -> str:
    """Reduces each of 8 or 16 vectors, of as many integers, to one lane of the result."""
    lanes = len(parts)
    quads = range(0, lanes, 4)
    # The first two rounds stay within 128 bits, and only the later ones move such parts whole.
    neighbours = [quad + pick for quad in quads for pick in (0, 2, lanes, lanes + 2)]
    even_quads = [2 * quad + pick for quad in quads for pick in range(4)]
    rounds = [(neighbours, 1)] * 2 + [(even_quads, 4)] * (lanes // 8)
    for picks, distance in rounds:
        partners = [pick + distance for pick in picks]
        combined = []
        for first, second in zip(parts[::2], parts[1::2], strict=True):
            left = code.shuffle("i32", lanes, first, picks, second)
            right = code.shuffle("i32", lanes, first, partners, second)
            combined.append(combine(code, op, lanes, (left, right)))
        parts = combined
    return parts[0]
