"""The operations that rules and formats are written in.

Using a `Value` computes nothing: it records a node of straight-line code, which a back end later
runs. Every operation rounds as IEEE 754 says and none is fused with another, so all back ends give
the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, TypeAlias

BLOCK = 128
"""Elements that share a scale. Part of the stored format."""

INT_MIN = -(2**31)


class Type(Enum):
    BOOL = "bool"
    I32 = "i32"
    F32 = "f32"
    F64 = "f64"


class Level(IntEnum):
    """How often a value changes."""

    CONSTANT = 0
    TENSOR = 1
    BLOCK = 2
    ELEMENT = 3


class Storage(Enum):
    """How a buffer holds its values. Integers load as I32, and a store keeps their low bits."""

    F64 = (64, Type.F64, True)
    F32 = (32, Type.F32, True)
    I16 = (16, Type.I32, True)
    I8 = (8, Type.I32, True)
    U8 = (8, Type.I32, False)
    U4 = (4, Type.I32, False)  # the first of two goes in the low half; each row starts a new byte
    U1 = (1, Type.I32, False)  # likewise: the first of eight goes in the lowest bit

    def __init__(self, bits: int, loads_as: Type, signed: bool) -> None:
        self.bits = bits
        self.loads_as = loads_as
        self.signed = signed


@dataclass(frozen=True)
class Buffer:
    """A named tensor with one value for each element, or for each block, of a parameter."""

    name: str
    storage: Storage
    per_block: bool = False

    @property
    def item_bytes(self) -> int:
        return max(1, self.storage.bits // 8)

    @property
    def elements_per_item(self) -> int:
        return BLOCK if self.per_block else max(1, 8 // self.storage.bits)

    def width(self, row_length: int) -> int:
        """Items that hold one row of `row_length` elements."""
        return -(-row_length // self.elements_per_item)

    def load(self) -> Value:
        level = Level.BLOCK if self.per_block else Level.ELEMENT
        return Value("load", self.storage.loads_as, (), self, level)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One node. Integers wrap, `>>` shifts in zeros, and shift counts must lie in 0..31."""

    op: str
    type: Type
    args: tuple[Value, ...]
    attribute: Any
    level: Level

    def __add__(self, other: Operand) -> Value:
        return _binary("add", self, other)

    def __radd__(self, other: float) -> Value:
        return _binary("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _binary("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return _binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _binary("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return _binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _binary("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _binary("div", other, self)

    def __pow__(self, other: Value) -> Value:
        assert max(self.level, other.level) <= Level.TENSOR, "pow is for per-tensor values"
        return _binary("pow", self, other)

    def __and__(self, other: Operand) -> Value:
        return _binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return _binary("shl", self, other)

    def __rlshift__(self, other: int) -> Value:
        return _binary("shl", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return _binary("shr", self, other)

    def shift_signed(self, count: Operand) -> Value:
        """Shift right, keeping the sign."""
        return _binary("sar", self, count)

    def __lt__(self, other: Operand) -> Value:
        return _binary("lt", self, other, Type.BOOL)

    def __gt__(self, other: Operand) -> Value:
        return _binary("lt", other, self, Type.BOOL)

    def equals(self, other: Operand) -> Value:
        return _binary("eq", self, other, Type.BOOL)

    def __abs__(self) -> Value:
        return _node("abs", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use select()")

    def to(self, type: Type) -> Value:
        """Convert. A float becomes an integer by truncation, and must be in range."""
        return self if type is self.type else _node("cast", type, self)

    def bits(self) -> Value:
        assert self.type is Type.F32
        return _node("bitcast", Type.I32, self)

    def as_float(self) -> Value:
        assert self.type is Type.I32
        return _node("bitcast", Type.F32, self)


Operand: TypeAlias = Value | float


def constant(number: float, type: Type) -> Value:
    if type is Type.I32:
        assert isinstance(number, int)
        return Value("constant", type, (), (number - INT_MIN) % 2**32 + INT_MIN, Level.CONSTANT)
    return Value("constant", type, (), float(number), Level.CONSTANT)


def scalar(name: str) -> Value:
    """A number given at run time for each tensor. It takes the precision of what it meets."""
    return Value("scalar", Type.F64, (), name, Level.TENSOR)


def element_index() -> Value:
    """The low 32 bits of an element's row-major position in its whole, unsharded parameter."""
    return Value("index", Type.I32, (), None, Level.ELEMENT)


def sqrt(x: Value) -> Value:
    return _node("sqrt", x.type, x)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if_true, if_false = _unify(if_true, if_false)
    return _node("select", if_true.type, condition, if_true, if_false)


def minimum(x: Value, bound: Operand) -> Value:
    """The smaller one; a NaN in `x` stays."""
    x, bound = _unify(x, bound)
    return select(bound < x, bound, x)


def maximum(x: Value, bound: Operand) -> Value:
    """The larger one; a NaN in `x` stays."""
    x, bound = _unify(x, bound)
    return select(bound > x, bound, x)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


REDUCTION_IDENTITY = {"block_max": INT_MIN, "block_sum": 0}
"""The operations that reduce a block's integers, each with the value of a missing element."""


def block_max(x: Value) -> Value:
    assert x.type is Type.I32
    return Value("block_max", x.type, (x,), None, Level.BLOCK)


def block_sum(x: Value) -> Value:
    assert x.type is Type.I32
    return Value("block_sum", x.type, (x,), None, Level.BLOCK)


def _node(op: str, type: Type, *args: Value) -> Value:
    return Value(op, type, args, None, max(arg.level for arg in args))


def _binary(op: str, left: Operand, right: Operand, type: Type | None = None) -> Value:
    left, right = _unify(left, right)
    return _node(op, type or left.type, left, right)


def _unify(left: Operand, right: Operand) -> tuple[Value, Value]:
    if not isinstance(left, Value):
        assert isinstance(right, Value), "one side must be traced"
        return constant(left, right.type), right
    if not isinstance(right, Value):
        return left, constant(right, left.type)
    if (left.type, right.type) == (Type.F64, Type.F32) and left.level <= Level.TENSOR:
        return left.to(Type.F32), right
    if (left.type, right.type) == (Type.F32, Type.F64) and right.level <= Level.TENSOR:
        return left, right.to(Type.F32)
    assert left.type is right.type, f"cannot combine {left.type} and {right.type}"
    return left, right
