"""The operations that rules and formats are written in.

Using a `Value` computes nothing: it records a node of straight-line code, which a back end later
runs. Every operation rounds as IEEE 754 says and none is fused with another, so all back ends give
the same bits. An operation that has no meaning for its operands raises `TypeError`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, Literal, TypeAlias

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
    MATRIX = 2
    ROW = 3
    COLUMN = 4
    BLOCK = 5
    ELEMENT = 6


LINE_LEVELS = (Level.MATRIX, Level.ROW, Level.COLUMN)
"""A *line* is a row or a column. Back ends meet values of these levels only as `Factors`."""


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


@dataclass(frozen=True)
class Factors:
    """A named tensor with a value for each row, and then for each column, of some matrices."""

    name: str
    storage: Storage

    def product(self) -> Value:
        """Of those of an element's row and column."""
        return Value("product", self.storage.loads_as, (), self, Level.ELEMENT)


MARGINALS = Factors("marginals", Storage.F64)
"""What a program adds its sums by row and by column to."""


@dataclass(frozen=True)
class Lines:
    """A named tensor with a value for each row, each column or each matrix."""

    name: str
    level: Level

    def load(self, type: Type = Type.F32) -> Value:
        return Value("lines", type, (), self, self.level)


@dataclass(frozen=True)
class Variable:
    """A named tensor of one number that lasts from step to step, such as a step count."""

    name: str
    dtype: Literal["int64", "float32", "float64"]

    def load(self) -> Value:
        return Value("variable", Type.F64, (), self, Level.TENSOR)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A traced number. Computing with it records an operation for the kernel."""

    # Integers wrap, `>>` shifts in zeros, and shift counts must lie in 0..31.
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

    def __neg__(self) -> Value:
        return self * -1  # `0 - self` would lose the sign of a zero

    def __pow__(self, exponent: Operand) -> Value:
        if not isinstance(exponent, Value) and exponent == 2:
            return self * self
        return _power(self, exponent)

    def __rpow__(self, base: float) -> Value:
        return _power(base, self)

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

    def __le__(self, other: Operand) -> Value:
        return (self < other) | (self == other)

    def __ge__(self, other: Operand) -> Value:
        return (self > other) | (self == other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _binary("eq", self, other, Type.BOOL)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __invert__(self) -> Value:
        return self.to(Type.I32) == 0 if self.type is Type.BOOL else self ^ -1

    def __abs__(self) -> Value:
        return _node("abs", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use select()")

    def to(self, type: Type) -> Value:
        """Convert. A float becomes an integer by truncation, or any integer if out of range."""
        if type is self.type:
            return self
        if type is Type.BOOL:
            return self != 0
        if self.type is Type.BOOL and type is not Type.I32:
            return self.to(Type.I32).to(type)
        return _node("cast", type, self)

    def bits(self) -> Value:
        return _node("bitcast", Type.I32, _require("bits", self, Type.F32))

    def as_float(self) -> Value:
        return _node("bitcast", Type.F32, _require("as_float", self, Type.I32))

    def from_fp16(self) -> Value:
        """The fp16 number that the low 16 bits spell, as F32. A NaN's bits are the back end's."""
        return _node("from_fp16", Type.F32, _require("from_fp16", self, Type.I32))


Operand: TypeAlias = Value | float


def constant(number: float, type: Type) -> Value:
    if type is Type.BOOL or not isinstance(number, int if type is Type.I32 else int | float):
        raise TypeError(f"cannot combine {number!r} with a traced value of type {type.value}")
    if type is Type.I32:
        return Value("constant", type, (), (number - INT_MIN) % 2**32 + INT_MIN, Level.CONSTANT)
    return Value("constant", type, (), float(number), Level.CONSTANT)


def scalar(name: str) -> Value:
    """A number given at run time for each tensor. It takes the precision of what it meets."""
    return Value("scalar", Type.F64, (), name, Level.TENSOR)


def element_index() -> Value:
    """The low 32 bits of an element's row-major position in its whole, unsharded parameter."""
    return Value("index", Type.I32, (), None, Level.ELEMENT)


def sqrt(x: Value) -> Value:
    """The correctly rounded square root."""
    return _node("sqrt", _require("sqrt", x, *Type).type, x)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """In place of ``if``. Numbers take the precision of what the condition compares."""
    _require("the condition of select", condition, Type.BOOL)
    choices = [x for x in (if_true, if_false) if isinstance(x, Value)]
    are_numbers = all(x.type is Type.F64 and x.level <= Level.TENSOR for x in choices)
    if are_numbers and (condition.level > Level.TENSOR or not choices):
        compared = condition
        while compared.type not in (Type.F32, Type.F64) and compared.args:
            compared = max(compared.args, key=lambda arg: arg.level)
        if compared.type in (Type.F32, Type.F64):
            if_true, if_false = (
                x.to(compared.type) if isinstance(x, Value) else constant(x, compared.type)
                for x in (if_true, if_false)
            )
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
    """Between the two bounds; a NaN in `x` stays."""
    return minimum(maximum(x, low), high)


REDUCTION_IDENTITY = {"block_max": INT_MIN, "block_sum": 0}
"""The operations that reduce a block's integers, each with the value of a missing element."""


def block_max(x: Value, only_if: Value | None = None) -> Value:
    """In a block where `only_if` is false the result may be anything, which can spare a pass."""
    return _reduction("block_max", x, only_if)


def block_sum(x: Value, only_if: Value | None = None) -> Value:
    return _reduction("block_sum", x, only_if)


def _reduction(op: str, x: Value, only_if: Value | None) -> Value:
    assert only_if is None or (only_if.type, only_if.level) == (Type.BOOL, Level.BLOCK)
    args = (_require(op, x, Type.I32), *([] if only_if is None else [only_if]))
    return Value(op, x.type, args, None, Level.BLOCK)


_OPERAND_TYPES = {
    **dict.fromkeys(("add", "sub", "mul", "lt"), (Type.I32, Type.F32, Type.F64)),
    **dict.fromkeys(("div", "pow", "abs", "sqrt"), (Type.F32, Type.F64)),
    **dict.fromkeys(("and", "or", "xor"), (Type.BOOL, Type.I32)),
    **dict.fromkeys(("shl", "shr", "sar"), (Type.I32,)),
}


def _require(what: str, x: Value, *types: Type) -> Value:
    if not (isinstance(x, Value) and x.type in types):
        found = x.type.value if isinstance(x, Value) else repr(x)
        raise TypeError(f"{what} needs a traced {' or '.join(t.value for t in types)}, not {found}")
    return x


def _node(op: str, type: Type, *args: Value) -> Value:
    _require(op, args[-1], *_OPERAND_TYPES.get(op, Type))
    levels = {arg.level for arg in args}
    is_both = {Level.ROW, Level.COLUMN} <= levels
    return Value(op, type, args, None, Level.ELEMENT if is_both else max(levels))


def _power(base: Operand, exponent: Operand) -> Value:
    result = _binary("pow", base, exponent)
    if result.level > Level.TENSOR:
        raise TypeError("an element can only be squared: other powers differ between back ends")
    return result


def _binary(op: str, left: Operand, right: Operand, type: Type | None = None) -> Value:
    left, right = _unify(left, right)
    return _node(op, type or left.type, left, right)


def _unify(left: Operand, right: Operand) -> tuple[Value, Value]:
    if not isinstance(left, Value):
        if not isinstance(right, Value):
            raise TypeError(f"neither {left!r} nor {right!r} is traced, so they have no type")
        return constant(left, right.type), right
    if not isinstance(right, Value):
        return left, constant(right, left.type)
    if (left.type, right.type) == (Type.F64, Type.F32) and left.level <= Level.TENSOR:
        return left.to(Type.F32), right
    if (left.type, right.type) == (Type.F32, Type.F64) and right.level <= Level.TENSOR:
        return left, right.to(Type.F32)
    if left.type is not right.type:
        remedy = "select()" if Type.BOOL in (left.type, right.type) else "to()"
        raise TypeError(f"cannot combine {left.type.value} and {right.type.value}; use {remedy}")
    return left, right


def finite(x: Value) -> Value:
    """`x`, with zero in place of inf and NaN.

    Use it inside a sum, where one such element would spoil every weight that reads the result.
    """
    return select(abs(x) < math.inf, x, 0)
