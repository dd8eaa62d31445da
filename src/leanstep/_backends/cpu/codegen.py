"""Writes a program as one LLVM function, which every worker thread runs.

A worker takes a batch of chunks from a shared counter, and walks each chunk in tiles (see `Tile`).
`Passes` writes the work on a tile.
"""

from enum import IntEnum

from leanstep._backends.base import Addressing
from leanstep._backends.cpu.access import Access
from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._backends.cpu.factors import (
    add_marginals,
    expand,
    product,
    product_buffer,
    reserve_products,
)
from leanstep._backends.cpu.instructions import ELEMENT, compute, spell_constant
from leanstep._backends.cpu.passes import JobValues, Passes
from leanstep._backends.cpu.style import Style, prefetch
from leanstep._backends.cpu.target import Target
from leanstep._backends.cpu.tile import Tile
from leanstep._backends.cpu.transpose import LARGEST_CHUNK, through_scratch
from leanstep._backends.strips import Strip
from leanstep._backends.table import Column, columns, table_width
from leanstep._formats.floats import fp16_by_integers
from leanstep._ir.program import Program
from leanstep._ir.values import (
    MARGINALS,
    Buffer,
    Factors,
    Level,
    Variable,
)

FUNCTION = "run"
WIDE_VECTORS = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
"""Without these attributes LLVM would halve the vectors on Intel's AVX-512 processors."""

# A variable's type in memory, and the casts to and from float64.
_VARIABLES = {
    "int64": ("i64", "sitofp", "fptosi"),
    "float32": ("float", "fpext", "fptrunc"),
    "float64": ("double", "bitcast", "bitcast"),
}


class Argument(IntEnum):
    """Positions in the array of int64 to which the kernel's one argument points."""

    NEXT_BATCH = 0
    NEXT_SCRATCH = 1
    BATCH_COUNT = 8  # a cache line away from the contended counter
    CHUNKS = 9
    JOBS = 10
    SCALARS = 11
    SUMS = 12
    BATCH_BOUNDS = 13


def scratch_bytes(program: Program, addressing: Addressing) -> int:
    """The bytes that a worker takes from `Argument.NEXT_SCRATCH`.

    That is room for the largest chunk of each transposed buffer.
    """
    return sum(LARGEST_CHUNK * b.item_bytes for b in addressing.transposed_buffers(program))


def write_module(program: Program, addressing: Addressing, target: Target) -> str:
    if not target.converts_fp16:
        conversions = [node for node in program.nodes if node.op == "from_fp16"]
        program = program.replacing({node: fp16_by_integers(*node.args) for node in conversions})
    return _Writer(program, addressing, target).write()


class _Writer:
    def __init__(self, program: Program, addressing: Addressing, target: Target) -> None:
        self.program = program
        self.addressing = addressing
        self.target = target
        self.code = code = Assembler()
        self.scratch: dict[Buffer, str] = {}
        """The worker's scratch memory for each transposed buffer."""
        self.expanded = {
            product_buffer(node): reserve_products(code)
            for node in program.nodes
            if node.op == "product"
        }
        """Stack arrays for the tile's products of factors, which are then loaded like buffers."""
        self.job = JobValues()
        self.style = Style.choose(program, addressing, target)
        self.passes = Passes(code, program, self.style, self.job)

    def write(self) -> str:
        code = self.code
        for buffer in self.addressing.transposed_buffers(self.program):
            free = code.offset("i64", "%arguments", Argument.NEXT_SCRATCH.value)
            size = LARGEST_CHUNK * buffer.item_bytes
            address = code.let(f"atomicrmw add ptr {free}, i64 {size} monotonic")
            self.scratch[buffer] = code.let(f"inttoptr i64 {address} to ptr")
        with code.forever():
            batch = code.let("atomicrmw add ptr %arguments, i64 1 monotonic")
            with code.when(code.i64("icmp sge", batch, self._argument(Argument.BATCH_COUNT))):
                code.do("ret void\nunreached:")
            bounds = code.offset("i64", self._argument(Argument.BATCH_BOUNDS, "ptr"), batch)
            first = code.load_at("i64", bounds, 0)
            stop = code.load_at("i64", bounds, 1)
            with code.loop(code.i64("sub", stop, first)) as done:
                number = code.i64("add", first, done)
                if self.program.marginals is None:
                    self._run_chunk(number)
                else:
                    self._run_strip(number)
        return code.module(f"void @{FUNCTION}(ptr %arguments)", WIDE_VECTORS)

    def _argument(self, which: Argument, type: str = "i64") -> str:
        return self.code.load(type, self.code.offset("i64", "%arguments", which.value))

    def _run_chunk(self, chunk: str) -> None:
        code, program = self.code, self.program
        entry = code.offset("[3 x i64]", self._argument(Argument.CHUNKS, "ptr"), chunk)
        number, first, count = (code.load_at("i64", entry, field) for field in range(3))
        job = self._begin_job(number)
        if program.outputs:
            self._store_outputs(job)
            return
        wide = vector("double", self.style.lanes)
        self.job.totals = {name: code.variable(wide, "zeroinitializer") for name in program.sums}
        skip = "false" if program.skip is None else self.job.uniform[program.skip]
        with code.when(code.negate(skip)):
            self._walk(job, first, count)
        self._store_chunk_sums(chunk)

    def _store_chunk_sums(self, chunk: str) -> None:
        """Reduces the lanes of each total to one number, and stores it in the chunk's row."""
        code, program = self.code, self.program
        wide = vector("double", self.style.lanes)
        kind = suffix("double", self.style.lanes)
        for position, name in enumerate(program.sums):
            lanes = (wide, code.load(wide, self.job.totals[name]))
            if name in program.maxima:
                total = code.call("double", f"llvm.vector.reduce.fmax.{kind}", lanes)
            else:
                function = f"llvm.vector.reduce.fadd.{kind}"
                total = code.call("double", function, ("double", "0.0"), lanes)
            index = code.i64("add", code.i64("mul", chunk, len(program.sums)), position)
            sums = self._argument(Argument.SUMS, "ptr")
            code.store("double", total, code.offset("double", sums, index))

    def _run_strip(self, number: str) -> None:
        code, program = self.code, self.program
        entry = code.offset(
            f"[{len(Strip._fields)} x i64]", self._argument(Argument.CHUNKS, "ptr"), number
        )
        strip = {name: code.load_at("i64", entry, n) for n, name in enumerate(Strip._fields)}
        job = self._begin_job(strip["job"])
        operands: list[Buffer | Factors] = [*program.buffers, *program.factors]
        bases = {key: code.load_at("ptr", job, columns(program)[key]) for key in operands}

        def term(access: Access, element: str, row_at: str, column_at: str) -> str:
            lanes = access.lanes
            values = {
                node: code.splat(ELEMENT[node.type], value, lanes)
                for node, value in self.job.uniform.items()
            }
            for node in program.nodes:
                if node.level is not Level.ELEMENT:
                    continue
                if node.op == "load":
                    pointer = code.offset(
                        f"[{node.attribute.item_bytes} x i8]", bases[node.attribute], element
                    )
                    values[node] = access.load(node.attribute.storage, pointer)
                    prefetch(code, node.attribute, pointer, lanes)
                elif node.op == "product":
                    base = bases[node.attribute]
                    row = code.load_at("float", base, row_at)
                    first_column = code.offset("float", base, column_at)
                    values[node] = product(code, access, lanes, row, first_column)
                else:
                    values[node] = compute(code, node, [values[arg] for arg in node.args], lanes)
            return values[program.elementwise_results[0]]

        pitch = code.load_at("i64", job, Column.ROW_LENGTH.value)
        add_marginals(code, strip, pitch, bases[MARGINALS], self.target.lanes, term)

    def _begin_job(self, number: str) -> str:
        """Computes the job's per-tensor values, and returns a pointer to its row of the table."""
        code = self.code
        jobs = self._argument(Argument.JOBS, "ptr")
        job = code.offset(f"[{table_width(self.program)} x i64]", jobs, number)
        for node in self.program.nodes:
            if node.op == "constant":
                self.job.uniform[node] = spell_constant(node)
            elif node.op == "scalar":
                self.job.uniform[node] = code.load("double", self._pointer(job, node.attribute))
            elif node.op == "variable":
                type, cast, _ = _VARIABLES[node.attribute.dtype]
                value = code.load(type, self._pointer(job, node.attribute))
                self.job.uniform[node] = code.let(f"{cast} {type} {value} to double")
            elif node.level <= Level.TENSOR:
                args = [self.job.uniform[arg] for arg in node.args]
                self.job.uniform[node] = compute(code, node, args, 1)
        # `x & mask | constant` is one instruction, unless LLVM sees that the `or` is an addition.
        for node in self.program.nodes:
            if node.op == "or" and node.args[0].op == "and" and node.args[1].op == "constant":
                self.job.uniform[node.args[1]] = code.opaque_integer(spell_constant(node.args[1]))
        return job

    def _store_outputs(self, job: str) -> None:
        for key, node in self.program.outputs.items():
            type, _, cast = _VARIABLES["float64" if isinstance(key, str) else key.dtype]
            value = self.code.let(f"{cast} double {self.job.uniform[node]} to {type}")
            self.code.store(type, value, self._pointer(job, key))

    def _pointer(self, job: str, key: str | Variable) -> str:
        """The address of one of the job's variables, or of the scalar with this name."""
        code = self.code
        column = columns(self.program)[key]
        if isinstance(key, Variable):
            return code.load_at("ptr", job, column)
        scalars = self._argument(Argument.SCALARS, "ptr")
        return code.offset("double", scalars, code.load_at("i64", job, column))

    def _walk(self, job: str, first: str, count: str) -> None:
        """Runs the program on `count` segments of the job from `first` on, a tile at a time."""
        code, program = self.code, self.program
        bases = {b: code.load_at("ptr", job, columns(program)[b]) for b in program.buffers}
        with through_scratch(code, job, first, count, bases, self.scratch, program.stores) as moved:
            bases, self.job.prefetch_distances = moved
            tile = Tile(
                code,
                job,
                bases,
                self.expanded,
                self.addressing.compact,
                self.style.lanes,
                self.target.block_lanes,
                program.blocked,
            )
            with tile.walk(first, count) as blocks:
                if self.expanded:
                    sources = [
                        code.load_at("ptr", job, columns(program)[factors])
                        for factors in program.factors
                    ]
                    targets = dict(zip(sources, self.expanded.values(), strict=True))
                    expand(code, job, self.target.lanes, tile.span, targets)
                self.passes.write(tile, blocks)
