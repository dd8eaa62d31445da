"""Bets that a vector needs none of a program's guards, and writes the test of that bet.

A guard costs two or three instructions for each register. The test costs about as much for a whole
vector, since it shares the maxima that block formats take anyway.
"""

from collections.abc import Container, Mapping, Sequence

from leanstep._backends.cpu.assembler import Assembler, vector
from leanstep._backends.cpu.instructions import ELEMENT, combine, fold, spell_constant
from leanstep._formats.floats import MAGNITUDE
from leanstep._ir.values import GUARD, Level, Value

_KEEPS_NAN = {"add", "sub", "mul", "div", "sqrt", "abs"}


def is_guard(node: Value) -> bool:
    return node.op == "select" and node.attribute == GUARD and node.level is Level.ELEMENT


def guards_quotient(node: Value) -> bool:
    """Whether the guard limits the size of a quotient, and so also catches a division by zero."""
    condition, value, _ = node.args
    size = condition.args[0]
    return value.op == "div" and size.op == "abs" and size.args[0] is value


class Bet:
    """Some guards that one or more vectors go without. It `is_lost` if any would have acted.

    The test keeps a register of `width` lanes for each limit, and one condition for all NaNs.
    """

    def __init__(self, code: Assembler, guards: Sequence[Value], width: int) -> None:
        self._code = code
        self._width = width
        self._guards = set(guards)
        self._largest = {
            node: code.variable(vector("i32", width), "zeroinitializer")
            for node in guards
            if node.args[0].op == "lt"
        }
        """For each guard with a limit, the largest bits so far.

        They count as unsigned, which puts NaNs and negative numbers above any limit.
        """
        self._has_nan = code.variable("i1", "false")
        self._nan_sources = {
            node: self._find_nan_sources(node.args[0].args[0])
            for node in guards
            if node not in self._largest
        }
        """For each guard against NaN, the values whose NaN its test would find too."""

    def __contains__(self, node: Value) -> bool:
        return node in self._guards

    def skip(
        self, node: Value, values: Mapping[Value, str], lanes: int, needed: Container[Value]
    ) -> str:
        """Returns what the guard gives for ordinary values, and takes the vector into the test.

        The guards among `needed` are those that this vector meets.
        """
        code, width = self._code, self._width
        floats, integers = vector("float", lanes), vector("i32", lanes)
        condition, value, otherwise = node.args
        left = condition.args[0]
        result = values[value]
        tested = values[left]
        if guards_quotient(node):
            # Unused rows are full of zeros, which are too common to lose the bet on.
            is_zero = code.let(f"fcmp oeq {floats} {values[value.args[1]]}, zeroinitializer")
            choices = f"{floats} {values[otherwise]}, {floats} {result}"
            tested = result = code.let(f"select {vector('i1', lanes)} {is_zero}, {choices}")

        if node in self._largest:
            bits = code.cast(vector(ELEMENT[left.type], lanes), tested, integers)
            if left.op == "abs":
                bits = code.with_constant("and", "i32", lanes, bits, MAGNITUDE)
            register = vector("i32", width)
            pair = fold(code, "umax", lanes, bits, width), code.load(register, self._largest[node])
            code.store(register, combine(code, "umax", width, pair), self._largest[node])
        elif not any(
            left in found for other, found in self._nan_sources.items() if other in needed
        ):
            half = lanes // 2  # one comparison tests two registers
            low, high = code.split("float", lanes, tested, half)
            is_nan = code.let(f"fcmp uno {vector('float', half)} {low}, {high}")
            code.raise_flag(self._has_nan, code.any(is_nan, half))
        return result

    def is_lost(self) -> str:
        code, width = self._code, self._width
        register = vector("i32", width)
        is_lost = code.load("i1", self._has_nan)
        for node, largest in self._largest.items():
            limit = node.args[0].args[1]
            bits = code.cast(ELEMENT[limit.type], spell_constant(limit), "i32")
            operands = f"{code.load(register, largest)}, {code.splat('i32', bits, width)}"
            is_past = code.any(code.let(f"icmp uge {register} {operands}"), width)
            is_lost = code.let(f"or i1 {is_lost}, {is_past}")
        return is_lost

    def is_never_negative(self, node: Value) -> bool:
        """Whether none of these integers is negative, if the bet is won.

        A reduction can then take their unsigned maximum, which is often the test's own.
        """
        if node.op == "and" and node.args[1].op == "constant":
            return bool(node.args[1].attribute >= 0)
        if node not in self._largest:
            return False
        condition, value, _ = node.args
        left = condition.args[0]
        return value is left or (value.op == "bitcast" and value.args[0] is left)

    def _find_nan_sources(self, node: Value) -> set[Value]:
        """The values whose NaN would make `node` a NaN too, once the guards are gone."""
        found: set[Value] = set()
        waiting = [node]
        while waiting:
            value = waiting.pop()
            args = set()
            if value.op in _KEEPS_NAN:
                args = set(value.args)
            elif value in self._guards and not guards_quotient(value):
                args = {value.args[1]}
            waiting += args - found
            found |= args
        return found
