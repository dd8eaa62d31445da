"""The operations that rules and formats are written in.

Using a `Value` computes nothing: it records a node of straight-line code, which a back end later
runs. Every operation rounds as IEEE 754 says and none is fused with another, so all back ends give
the same bits. An operation that has no meaning for its operands raises `TypeError`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import Any, Literal, TypeAlias

BLOCK = 128
"""The number of elements that share one scale. It is part of the stored format."""

INT_MIN = -(2**31)


class Type(Enum):
    BOOL = "bool"
    I32 = "i32"
    F32 = "f32"
    F64 = "f64"


class Level(IntEnum):
    """How finely a value varies: not at all, from tensor to tensor, and so on down to elements."""

    CONSTANT = 0
    TENSOR = 1
    MATRIX = 2
    ROW = 3
    COLUMN = 4
    BLOCK = 5
    ELEMENT = 6


LINE_LEVELS = (Level.MATRIX, Level.ROW, Level.COLUMN)
"""A *line* is a row or a column. Back ends see values of these levels only as `Factors`."""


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
        """The number of items that hold one row of `row_length` elements."""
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
        """For each element, the factor of its row times the factor of its column."""
        return Value("product", self.storage.loads_as, (), self, Level.ELEMENT)


MARGINALS = Factors("marginals", Storage.F64)
"""The tensor in which a program accumulates its sums over each row and each column."""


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
        if self.type is Type.BOOL:
            return self.to(Type.I32) == 0
        return self ^ -1

    def __abs__(self) -> Value:
        return _node("abs", self.type, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use select()")

    def to(self, type: Type) -> Value:
        """Convert to another type.

        A float becomes an integer by truncation. If it is out of range, the result is unspecified.
        """
        if type is self.type:
            return self
        if type is Type.BOOL:
            return self != 0
        if self.type is Type.BOOL and type is not Type.I32:
            return self.to(Type.I32).to(type)
        return _node("cast", type, self)

    def bits(self) -> Value:
        """Reinterpret an F32 as an I32."""
        return _node("bitcast", Type.I32, _require("bits", self, Type.F32))

    def as_float(self) -> Value:
        """Reinterpret an I32 as an F32."""
        return _node("bitcast", Type.F32, _require("as_float", self, Type.I32))

    def from_fp16(self) -> Value:
        """Read the low 16 bits as an fp16 number, and return it as F32.

        The bits of a NaN may differ between back ends.
        """
        return _node("from_fp16", Type.F32, _require("from_fp16", self, Type.I32))


Operand: TypeAlias = Value | float


def constant(number: float, type: Type) -> Value:
    accepted = int if type is Type.I32 else int | float
    if type is Type.BOOL or not isinstance(number, accepted):
        raise TypeError(f"cannot combine {number!r} with a traced value of type {type.value}")
    if type is Type.I32:
        wrapped = (number - INT_MIN) % 2**32 + INT_MIN
        return Value("constant", type, (), wrapped, Level.CONSTANT)
    return Value("constant", type, (), float(number), Level.CONSTANT)


def scalar(name: str) -> Value:
    """A number that is given at run time, one for each tensor.

    It is F64, but is narrowed when it is combined with an F32 value.
    """
    return Value("scalar", Type.F64, (), name, Level.TENSOR)


def element_index() -> Value:
    """The low 32 bits of an element's row-major position in its whole, unsharded parameter."""
    return Value("index", Type.I32, (), None, Level.ELEMENT)


def sqrt(x: Value) -> Value:
    """The correctly rounded square root."""
    _require("sqrt", x, *Type)  # that it is traced at all; `_node` checks its type
    return _node("sqrt", x.type, x)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Return `if_true` where `condition` holds, and `if_false` elsewhere. Use it for ``if``.

    If both choices are plain numbers, they take the precision of what the condition compares.
    """
    _require("the condition of select", condition, Type.BOOL)
    traced = [choice for choice in (if_true, if_false) if isinstance(choice, Value)]
    are_numbers = all(choice.type is Type.F64 and choice.level <= Level.TENSOR for choice in traced)
    if are_numbers and (condition.level > Level.TENSOR or not traced):
        compared_type = _compared_float_type(condition)
        if compared_type is not None:
            if_true = _as_type(if_true, compared_type)
            if_false = _as_type(if_false, compared_type)
    if_true, if_false = _unify(if_true, if_false)
    return _node("select", if_true.type, condition, if_true, if_false)


GUARD = "guard"
"""The attribute of a select that `guard` has made."""


def guard(is_ordinary: Value, x: Value, otherwise: Operand) -> Value:
    """A `select` whose condition holds for nearly all elements, so that a back end can bet on it.

    The condition is either `y == y` or `y < limit`, where the limit is a positive constant.
    """
    left, right = is_ordinary.args
    tests_for_nan = is_ordinary.op == "eq" and left is right and left.type is Type.F32
    tests_limit = is_ordinary.op == "lt" and right.op == "constant" and right.attribute > 0
    assert (tests_for_nan or tests_limit) and left.type is not Type.F64
    return replace(select(is_ordinary, x, otherwise), attribute=GUARD)


def _compared_float_type(condition: Value) -> Type | None:
    """The type of the first float found by following a condition's most varying operands."""
    node = condition
    while node.type not in (Type.F32, Type.F64):
        if not node.args:
            return None
        node = max(node.args, key=lambda arg: arg.level)
    return node.type


def _as_type(operand: Operand, type: Type) -> Value:
    return operand.to(type) if isinstance(operand, Value) else constant(operand, type)


def minimum(x: Value, bound: Operand) -> Value:
    """The smaller of `x` and `bound`. If `x` is NaN, so is the result."""
    x, bound = _unify(x, bound)
    return select(bound < x, bound, x)


def maximum(x: Value, bound: Operand) -> Value:
    """The larger of `x` and `bound`. If `x` is NaN, so is the result."""
    x, bound = _unify(x, bound)
    return select(bound > x, bound, x)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """Limit `x` to the range from `low` to `high`. If `x` is NaN, so is the result."""
    return minimum(maximum(x, low), high)


REDUCTION_IDENTITY = {"block_max": INT_MIN, "block_sum": 0}
"""The operations that reduce a block's integers, each with the value that pads a short block."""


def block_max(x: Value, only_if: Value | None = None) -> Value:
    """The largest integer of each block.

    In a block where `only_if` is false the result is unspecified, so a back end can skip the pass.
    """
    return _reduction("block_max", x, only_if)


def block_sum(x: Value, only_if: Value | None = None) -> Value:
    """The sum of each block's integers. `only_if` works as in `block_max`."""
    return _reduction("block_sum", x, only_if)


def _reduction(op: str, x: Value, only_if: Value | None) -> Value:
    assert only_if is None or (only_if.type, only_if.level) == (Type.BOOL, Level.BLOCK)
    _require(op, x, Type.I32)
    args = (x,) if only_if is None else (x, only_if)
    return Value(op, x.type, args, None, Level.BLOCK)


_OPERAND_TYPES = {
    **dict.fromkeys(("add", "sub", "mul", "lt"), (Type.I32, Type.F32, Type.F64)),
    **dict.fromkeys(("div", "pow", "abs", "sqrt"), (Type.F32, Type.F64)),
    **dict.fromkeys(("and", "or", "xor"), (Type.BOOL, Type.I32)),
    **dict.fromkeys(("shl", "shr", "sar"), (Type.I32,)),
}


def _require(what: str, value: Value, *types: Type) -> Value:
    """Return `value` if it is traced and has one of `types`, and raise otherwise."""
    if not (isinstance(value, Value) and value.type in types):
        expected = " or ".join(type.value for type in types)
        found = value.type.value if isinstance(value, Value) else repr(value)
        raise TypeError(f"{what} needs a traced {expected}, not {found}")
    return value


def _node(op: str, type: Type, *args: Value) -> Value:
    _require(op, args[-1], *_OPERAND_TYPES.get(op, Type))
    levels = {arg.level for arg in args}
    mixes_rows_and_columns = {Level.ROW, Level.COLUMN} <= levels
    level = Level.ELEMENT if mixes_rows_and_columns else max(levels)
    return Value(op, type, args, None, level)


def _power(base: Operand, exponent: Operand) -> Value:
    result = _binary("pow", base, exponent)
    if result.level > Level.TENSOR:
        raise TypeError("an element can only be squared: other powers differ between back ends")
    return result


def _binary(op: str, left: Operand, right: Operand, type: Type | None = None) -> Value:
    left, right = _unify(left, right)
    return _node(op, type or left.type, left, right)


def _unify(left: Operand, right: Operand) -> tuple[Value, Value]:
    """Return both operands as traced values of one type.

    A Python number takes the other operand's type. An F64 value that is the same for a whole tensor
    is narrowed to match an F32 one. Any other mix of types raises.
    """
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
