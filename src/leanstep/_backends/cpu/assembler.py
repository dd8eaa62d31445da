"""A small writer of LLVM IR text: one function, its loops and its stack."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count


def vector(element: str, lanes: int) -> str:
    """The type of `lanes` elements; a single lane is a plain scalar."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """How an intrinsic's name spells a type."""
    name = {"float": "f32", "double": "f64"}.get(element, element)
    return name if lanes == 1 else f"v{lanes}{name}"


def literal(element: str, values: list[int]) -> str:
    return "<" + ", ".join(f"{element} {value}" for value in values) + ">"


class Assembler:
    """Collects instructions. Types and values are strings of IR, such as `i64` and `%v12`."""

    def __init__(self) -> None:
        self._numbers = count()
        self._declarations: set[str] = set()
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._loop_ends: list[str] = []

    def module(self, signature: str, attributes: str, result: str = "void") -> str:
        body = [*self._stack, *self._lines, f"ret {result}"]
        definition = [f"define {signature} nounwind {attributes} {{", *body, "}"]
        return "\n".join([*sorted(self._declarations), *definition])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Writes an instruction, and returns the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def i64(self, op: str, left: str | int, right: str | int) -> str:
        if op in ("min", "max"):
            return self.call("i64", f"llvm.s{op}.i64", ("i64", str(left)), ("i64", str(right)))
        return self.let(f"{op} i64 {left}, {right}")

    def divmod(self, value: str, divisor: str | int) -> tuple[str, str]:
        return self.i64("udiv", value, divisor), self.i64("urem", value, divisor)

    def select(self, condition: str, if_true: str | int, if_false: str | int) -> str:
        return self.let(f"select i1 {condition}, i64 {if_true}, i64 {if_false}")

    def negate(self, condition: str) -> str:
        return self.let(f"xor i1 {condition}, true")

    def any(self, conditions: str, lanes: int) -> str:
        """Whether any lane of a vector of conditions holds."""
        bits = self.cast(vector("i1", lanes), conditions, f"i{lanes}")
        return self.let(f"icmp ne i{lanes} {bits}, 0")

    def raise_flag(self, flag: str, condition: str) -> None:
        """Sets the i1 variable `flag` if `condition` holds."""
        self.store("i1", self.let(f"or i1 {self.load('i1', flag)}, {condition}"), flag)

    def call(self, returns: str, function: str, *args: tuple[str, str]) -> str:
        """Declares and calls a function. Each argument is a pair of a type and a value."""
        types = ", ".join(type for type, _ in args)
        arguments = ", ".join(f"{type} {value}" for type, value in args)
        self._declarations.add(f"declare {returns} @{function}({types})")
        text = f"call {returns} @{function}({arguments})"
        if returns == "void":
            self.do(text)
            return ""
        return self.let(text)

    def reserve(self, type: str) -> str:
        """Returns a pointer to new stack memory. LLVM keeps what it can of it in registers."""
        name = f"%s{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {type}, align 64")
        return name

    def variable(self, type: str, initial: str | int) -> str:
        pointer = self.reserve(type)
        self.store(type, initial, pointer)
        return pointer

    def offset(self, element: str, pointer: str, index: str | int) -> str:
        return self.let(f"getelementptr {element}, ptr {pointer}, i64 {index}")

    def load(self, type: str, pointer: str) -> str:
        return self.let(f"load {type}, ptr {pointer}, align 1")

    def load_at(self, type: str, pointer: str, index: str | int) -> str:
        return self.load(type, self.offset(type, pointer, index))

    def store(self, type: str, value: str | int, pointer: str) -> None:
        self.do(f"store {type} {value}, ptr {pointer}, align 1")

    def copy(self, source: str, target: str, size: str) -> None:
        arguments = ("ptr", target), ("ptr", source), ("i64", size), ("i1", "false")
        self.call("void", "llvm.memcpy.p0.p0.i64", *arguments)

    def prefetch(self, pointer: str) -> None:
        hints = (("i32", "0"), ("i32", "3"), ("i32", "1"))  # read, keep, data
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer), *hints)

    def splat(self, element: str, value: str | int, lanes: int) -> str:
        if lanes == 1:
            return str(value)
        type = vector(element, lanes)
        first = self.let(f"insertelement {type} poison, {element} {value}, i32 0")
        everywhere = f"{vector('i32', lanes)} zeroinitializer"
        return self.let(f"shufflevector {type} {first}, {type} poison, {everywhere}")

    def with_constant(self, op: str, element: str, lanes: int, value: str, number: int) -> str:
        """Applies `op` to each lane of `value` and to `number`."""
        constant = self.splat(element, number, lanes)
        return self.let(f"{op} {vector(element, lanes)} {value}, {constant}")

    def shuffle(
        self, element: str, lanes: int, value: str, picks: list[int], more: str = "zeroinitializer"
    ) -> str:
        """A vector of the lanes that `picks` names. The lanes of `more` follow those of `value`."""
        type = vector(element, lanes)
        mask = f"{vector('i32', len(picks))} {literal('i32', picks)}"
        return self.let(f"shufflevector {type} {value}, {type} {more}, {mask}")

    def split(self, element: str, lanes: int, value: str, width: int) -> list[str]:
        """Cuts a vector into vectors of `width` lanes."""
        starts = range(0, lanes, width)
        return [self.shuffle(element, lanes, value, list(range(s, s + width))) for s in starts]

    def join(self, element: str, width: int, parts: list[str]) -> str:
        """The inverse of `split`. The number of parts must be a power of two."""
        if len(parts) == 1:
            return parts[0]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        wider = [self.shuffle(element, width, a, list(range(2 * width)), b) for a, b in pairs]
        return self.join(element, 2 * width, wider)

    def cast(self, type: str, value: str, to: str) -> str:
        return self.let(f"bitcast {type} {value} to {to}")

    def opaque(self, type: str, register: str) -> str:
        """Returns the same value, but hides from LLVM's optimizer where it came from."""
        return self.let(
            f'call {type} asm "", "=v,0"({type} {register}) nounwind readnone willreturn'
        )

    def opaque_integer(self, value: str) -> str:
        """Like `opaque`, for an i32 on any processor."""
        return self.let(f'call i32 asm "", "=r,0"(i32 {value}) nounwind readnone willreturn')

    @contextmanager
    def when(self, condition: str, is_rare: bool = False) -> Iterator[None]:
        if is_rare:
            condition = self.call("i1", "llvm.expect.i1", ("i1", condition), ("i1", "false"))
        body = self._label()
        after = self._label()
        self.do(f"br i1 {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def forever(self) -> Iterator[None]:
        head = self._label()
        self.do(f"br label %{head}\n{head}:")
        yield
        self.do(f"br label %{head}\n{self._label()}:")

    @contextmanager
    def loop(self, stop: str | int, stride: str | int = 1, start: str | int = 0) -> Iterator[str]:
        """Count from `start` up to, but not including, `stop`."""
        counter = self.variable("i64", start)
        head = self._label()
        end = self._label()
        self.do(f"br label %{head}\n{head}:")
        position = self.load("i64", counter)
        with self.when(self.i64("icmp slt", position, stop)):
            self._loop_ends.append(end)
            yield position
            self._loop_ends.pop()
            self.store("i64", self.i64("add", position, stride), counter)
            self.do(f"br label %{head}\n{self._label()}:")
        self.do(f"br label %{end}\n{end}:")

    def leave_loop(self) -> None:
        """Jumps out of the innermost `loop`."""
        self.do(f"br label %{self._loop_ends[-1]}\n{self._label()}:")

    @contextmanager
    def loop_until(self, done: str) -> Iterator[str]:
        """Count from 0 until the body has set the i1 variable `done`."""
        counter = self.variable("i64", 0)
        head = self._label()
        after = self._label()
        self.do(f"br label %{head}\n{head}:")
        position = self.load("i64", counter)
        yield position
        self.store("i64", self.i64("add", position, 1), counter)
        self.do(f"br i1 {self.load('i1', done)}, label %{after}, label %{head}\n{after}:")

    def _label(self) -> str:
        return f"l{next(self._numbers)}"
