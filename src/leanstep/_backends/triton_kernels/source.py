"""Prints the small kernels around a sweep as Triton source.

`uniforms` computes the values that are the same for a whole job. That is float64 work, so it is
done once and not in every thread. A control program needs no other kernel. `add_chunks` adds up
each job's sums in a fixed order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from leanstep._backends.table import columns, table_width
from leanstep._backends.triton_kernels.expressions import (
    DTYPE,
    expression,
    pointer,
)
from leanstep._ir.program import Program
from leanstep._ir.values import Level, Type, Value, Variable

JOBS_PER_PROGRAM = 128

_SLOT_DTYPE = DTYPE | {Type.BOOL: "tl.int32"}

ADD_CHUNKS = """
def add_chunks(chunk_sums, bounds, places, scalars, maxima):
    job, position, width = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first, stop = tl.load(bounds + job), tl.load(bounds + job + 1)
    is_maximum = (maxima >> position) & 1 != 0
    total = tl.full((1024,), 0, tl.float64)
    while first < stop:
        chunk = first + tl.arange(0, 1024)
        terms = tl.load(chunk_sums + chunk * width + position, mask=chunk < stop, other=0.0)
        total = tl.where(is_maximum, tl.maximum(total, terms), total + terms)
        first += 1024
    place = tl.load(places + job.to(tl.int64) * width + position)
    result = tl.where(is_maximum, tl.reduce(total, 0, larger), tl.reduce(total, 0, plus))
    tl.store(scalars + place, result)
"""
"""The kernel's `maxima` has one bit for each of the sums, which is set if that one is a maximum."""


def uniform_values(program: Program) -> list[Value]:
    """The per-tensor values that `uniforms` leaves for `sweep`, each in an 8-byte slot."""
    used = [arg for node in program.nodes if node.level > Level.TENSOR for arg in node.args]
    used += program.elementwise_results
    if program.skip is not None:
        used.append(program.skip)
    return [value for value in dict.fromkeys(used) if value.level is Level.TENSOR]


def sweep_heading(program: Program) -> str:
    """The `def` line of a sweep.

    Its argument `movedN` is the number of bytes by which buffer N has moved since the table was
    written.
    """
    moves = [f"moved{number}: tl.int64" for number in range(len(program.buffers))]
    tiles = ["TILE: tl.constexpr", "SCALAR_TILE: tl.constexpr"]
    arguments = ["chunks", "jobs", "slots", "chunk_sums", *moves, *tiles]
    return f"def sweep({', '.join(arguments)}):"


def uniforms_source(program: Program) -> str:
    text = Text(program)
    with text.under("def uniforms(jobs, scalars, slots, job_count):"):
        first = f"tl.program_id(0).to(tl.int64) * {JOBS_PER_PROGRAM}"
        text.add(f"job = {first} + tl.arange(0, {JOBS_PER_PROGRAM})")
        text.add("exists = job < job_count")
        for node in program.nodes:
            if node.op in ("scalar", "variable"):
                loaded = f"tl.load({_pointer_to(program, node.attribute)}, mask=exists, other=1)"
                text.assign(node, f"{loaded}.to(tl.float64)")
            elif node.level <= Level.TENSOR:
                text.compute(node)
        values = uniform_values(program)
        for slot, node in enumerate(values):
            dtype = _SLOT_DTYPE[node.type]
            place = pointer(f"slots + job * {len(values)} + {slot}", dtype)
            text.add(f"tl.store({place}, {text.names[node]}.to({dtype}), mask=exists)")
        for key, node in program.outputs.items():
            dtype = "float64" if isinstance(key, str) else key.dtype
            value = f"{text.names[node]}.to(tl.{dtype})"
            text.add(f"tl.store({_pointer_to(program, key)}, {value}, mask=exists)")
    return str(text)


def _pointer_to(program: Program, key: str | Variable) -> str:
    field = f"jobs + job * {table_width(program)} + {columns(program)[key]}"
    entry = f"tl.load({field}, mask=exists, other=0)"
    return f"scalars + {entry}" if isinstance(key, str) else pointer(entry, f"tl.{key.dtype}")


class Text:
    """The indented lines of a kernel's source, and a name for each of the program's values."""

    def __init__(self, program: Program) -> None:
        self.names = {node: f"v{number}" for number, node in enumerate(program.nodes)}
        self._lines: list[str] = []
        self._depth = 0

    def __str__(self) -> str:
        return "\n".join([*self._lines, ""])

    def add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def under(self, heading: str) -> Iterator[None]:
        self.add(heading)
        self._depth += 1
        yield
        self._depth -= 1

    def assign(self, node: Value, value: str) -> None:
        self.add(f"{self.names[node]} = {value}")

    def compute(self, node: Value) -> None:
        self.assign(node, expression(node, [self.names[arg] for arg in node.args]))

    def read_uniforms(self, program: Program) -> None:
        """Prints the constants, and loads of the values that `uniforms` has left for `job`."""
        for node in program.nodes:
            if node.level is Level.CONSTANT:
                self.compute(node)
        values = uniform_values(program)
        self.add(f"own_slots = slots + job * {len(values)}")
        for slot, node in enumerate(values):
            loaded = f"tl.load({pointer(f'own_slots + {slot}', _SLOT_DTYPE[node.type])})"
            self.assign(node, f"{loaded} != 0" if node.type is Type.BOOL else loaded)
