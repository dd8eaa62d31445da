"""Writes a program as one LLVM function, which every worker thread runs.

A worker takes a batch of chunks from a shared counter, and walks each chunk in *tiles* of a few
segments (see `Tables`). Each phase runs over the whole tile before the next begins, and per-block
values are computed for the tile's blocks side by side. So no loop waits for a reduction that it has
just fed.
"""

from enum import IntEnum

from leanstep._backends.cpu.access import Access, EvenOddAccess, as_load, as_store
from leanstep._backends.cpu.assembler import Assembler, literal, suffix, vector
from leanstep._backends.cpu.instructions import (
    ELEMENT,
    compute,
    shift_in_avx2,
    shifts_all_alike,
    spell_constant,
)
from leanstep._backends.cpu.phases import Phases
from leanstep._backends.cpu.target import Target
from leanstep._backends.cpu.tile import CACHE_LINE, Segment, Tile
from leanstep._backends.table import columns, table_width
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, REDUCTION_IDENTITY, Level, Value, Variable

FUNCTION = "run"
CHUNK = 1 << 16

_BLOCKS_PER_TILE = 8
_PREFETCH_ELEMENTS = 1024
_REDUCTIONS = {"block_max": "smax", "block_sum": "add"}
# A variable's type in memory, and the casts to and from float64.
_VARIABLES = {
    "int64": ("i64", "sitofp", "fptosi"),
    "float32": ("float", "fpext", "fptrunc"),
    "float64": ("double", "bitcast", "bitcast"),
}


class Argument(IntEnum):
    """The function's one argument points to these, as int64."""

    NEXT_BATCH = 0
    BATCH_COUNT = 8  # a cache line away from the contended counter
    CHUNKS = 9
    JOBS = 10
    SCALARS = 11
    SUMS = 12
    BATCH_BOUNDS = 13


def segment_length(program: Program) -> int:
    return BLOCK if program.blocked else CHUNK


def write_module(program: Program, compact: frozenset[str], target: Target) -> str:
    """`compact` is that of the jobs: if it is not empty, they list their rows."""
    return _Writer(program, compact, target).write()


class _Writer:
    def __init__(self, program: Program, compact: frozenset[str], target: Target) -> None:
        self.program, self.compact, self.target = program, compact, target
        self.lanes = target.lanes
        self.phases = Phases(program)
        self.tile = _BLOCKS_PER_TILE if program.blocked else 1
        self.code = code = Assembler()
        is_narrow = target.stops_at_avx2 and all(map(EvenOddAccess.takes, program.buffers))
        self.whole = (EvenOddAccess if is_narrow else Access)(code, self.lanes)
        # These outrun the hardware's prefetching. A loop that waits for memory is better without.
        self.prefetches = (self.phases.count > 1 or is_narrow) and not compact
        self.uniform: dict[Value, str] = {}
        self.totals: dict[Value, str] = {}

        # What one loop over the tile leaves for the next.
        self.kept = {
            node: code.reserve(f"[{self.tile * (BLOCK if carried else 1)} x {_kept_as(node)}]")
            for node in program.nodes
            if (carried := node in self.phases.carried) or node.level is Level.BLOCK
        }

    def write(self) -> str:
        code = self.code
        for node, pointer in self.kept.items():
            if node.level is Level.BLOCK:  # a short tile leaves some lanes unwritten
                code.store(vector(_kept_as(node), self.tile), "zeroinitializer", pointer)
        with code.forever():
            batch = code.let("atomicrmw add ptr %arguments, i64 1 monotonic")
            with code.when(code.i64("icmp sge", batch, self._argument(Argument.BATCH_COUNT))):
                code.do("ret void\nunreached:")
            bounds = code.offset("i64", self._argument(Argument.BATCH_BOUNDS, "ptr"), batch)
            first, stop = (code.load_at("i64", bounds, side) for side in range(2))
            with code.loop(code.i64("sub", stop, first)) as done:
                self._chunk(code.i64("add", first, done))
        # Without these LLVM would halve the vectors on Intel's AVX-512 processors.
        attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return code.module(f"void @{FUNCTION}(ptr %arguments)", attributes)

    def _argument(self, which: Argument, type: str = "i64") -> str:
        return self.code.load(type, self.code.offset("i64", "%arguments", which.value))

    def _chunk(self, chunk: str) -> None:
        code, program = self.code, self.program
        entry = code.offset("[3 x i64]", self._argument(Argument.CHUNKS, "ptr"), chunk)
        number, first, count = (code.load_at("i64", entry, field) for field in range(3))
        jobs = self._argument(Argument.JOBS, "ptr")
        job = code.offset(f"[{table_width(program)} x i64]", jobs, number)
        self._compute_uniform(job)
        if program.outputs:
            self._store_outputs(job)
            return
        wide = vector("double", self.lanes)
        self.totals = {x: code.variable(wide, "zeroinitializer") for x in program.sums.values()}
        skip = "false" if program.skip is None else self.uniform[program.skip]
        with code.when(code.let(f"xor i1 {skip}, true")):
            self._walk(job, first, count)

        for position, node in enumerate(program.sums.values()):
            function = f"llvm.vector.reduce.fadd.{suffix('double', self.lanes)}"
            lanes = (wide, code.load(wide, self.totals[node]))
            total = code.call("double", function, ("double", "0.0"), lanes)
            index = code.i64("add", code.i64("mul", chunk, len(program.sums)), position)
            sums = self._argument(Argument.SUMS, "ptr")
            code.store("double", total, code.offset("double", sums, index))

    def _compute_uniform(self, job: str) -> None:
        code = self.code
        for node in self.program.nodes:
            if node.op == "constant":
                self.uniform[node] = spell_constant(node)
            elif node.op == "scalar":
                self.uniform[node] = code.load("double", self._pointer(job, node.attribute))
            elif node.op == "variable":
                type, cast, _ = _VARIABLES[node.attribute.dtype]
                value = code.load(type, self._pointer(job, node.attribute))
                self.uniform[node] = code.let(f"{cast} {type} {value} to double")
            elif node.level <= Level.TENSOR:
                self.uniform[node] = compute(code, node, [self.uniform[a] for a in node.args], 1)

    def _store_outputs(self, job: str) -> None:
        for key, node in self.program.outputs.items():
            type, _, cast = _VARIABLES["float64" if isinstance(key, str) else key.dtype]
            value = self.code.let(f"{cast} double {self.uniform[node]} to {type}")
            self.code.store(type, value, self._pointer(job, key))

    def _pointer(self, job: str, key: str | Variable) -> str:
        code, column = self.code, columns(self.program)[key]
        if isinstance(key, Variable):
            return code.load_at("ptr", job, column)
        scalars = self._argument(Argument.SCALARS, "ptr")
        return code.offset("double", scalars, code.load_at("i64", job, column))

    def _walk(self, job: str, first: str, count: str) -> None:
        code, length = self.code, segment_length(self.program)
        tile = Tile(
            code, self.program, self.compact, job, first, count, size=self.tile, length=length
        )
        with code.loop(count, self.tile) as done:
            size = code.i64("min", code.i64("sub", count, done), self.tile)
            with code.loop(size) as number:
                segment = tile.take(number)
                for node in self.phases.nodes(0, Level.BLOCK):
                    if node.op == "load":
                        pointer = tile.pointer(node.attribute, segment)
                        value = Access(code, 1).load(node.attribute.storage, pointer)
                        self._keep(node, value, number, 1)
            for phase in range(self.phases.count):
                self._compute_blocks(phase)
                with code.loop(size) as number:
                    self._run_segment(phase, tile, tile.segment(number))

    def _keep(self, node: Value, value: str, position: str | int, lanes: int) -> None:
        code, element = self.code, _kept_as(node)
        if element != ELEMENT[node.type]:
            value = code.let(f"zext {vector('i1', lanes)} {value} to {vector(element, lanes)}")
        code.store(vector(element, lanes), value, code.offset(element, self.kept[node], position))

    def _recall(self, node: Value, position: str | int, lanes: int) -> str:
        code, element = self.code, _kept_as(node)
        value = code.load(vector(element, lanes), code.offset(element, self.kept[node], position))
        if element != ELEMENT[node.type]:
            value = code.let(f"trunc {vector(element, lanes)} {value} to {vector('i1', lanes)}")
        return value

    def _compute_blocks(self, phase: int) -> None:
        for node in self.phases.nodes(phase, Level.BLOCK):
            if node.op != "load" and node.op not in REDUCTION_IDENTITY:
                args = [
                    self.code.splat(ELEMENT[arg.type], self.uniform[arg], self.tile)
                    if arg in self.uniform
                    else self._recall(arg, 0, self.tile)
                    for arg in node.args
                ]
                self._keep(node, compute(self.code, node, args, self.tile), 0, self.tile)

    def _per_segment(self, node: Value, segment: Segment) -> str:
        return self.uniform.get(node) or self._recall(node, segment.number, 1)

    def _run_segment(self, phase: int, tile: Tile, segment: Segment) -> None:
        code, lanes = self.code, self.lanes
        width = lanes // 2  # reductions take half the registers that way
        integers = vector("i32", width)
        partial = {
            node: code.variable(integers, code.splat("i32", REDUCTION_IDENTITY[node.op], width))
            for node in self.phases.reductions_fed_by(phase)
        }
        # Whatever the phase does not use, LLVM drops.
        shared = {
            node: code.splat(ELEMENT[node.type], self._per_segment(node, segment), lanes)
            for node in self.program.nodes
            if node.level < Level.ELEMENT and self.phases.of[node] <= phase
        }
        whole = code.i64("and", segment.length, -lanes)
        with code.loop(whole, lanes) as at:
            if phase == 0 and self.prefetches:
                self._prefetch(tile, segment, at)
            self._run_vector(phase, tile, segment, at, self.whole, dict(shared), partial)
        with code.when(code.i64("icmp slt", whole, segment.length)):
            tail = Access(code, lanes, code.i64("sub", segment.length, whole))
            self._run_vector(phase, tile, segment, whole, tail, dict(shared), partial)

        for node, pointer in partial.items():
            function = f"llvm.vector.reduce.{_REDUCTIONS[node.op]}.{suffix('i32', width)}"
            reduced = code.call("i32", function, (integers, code.load(integers, pointer)))
            self._keep(node, reduced, segment.number, 1)
        for buffer, node in self.program.stores.items():
            if buffer.per_block and self.phases.of[node] == phase:
                value = self._per_segment(node, segment)
                Access(code, 1).store(buffer.storage, value, tile.pointer(buffer, segment))

    def _prefetch(self, tile: Tile, segment: Segment, at: str) -> None:
        code = self.code
        ahead = code.i64("add", at, _PREFETCH_ELEMENTS)
        for buffer in self.program.buffers:
            if not buffer.per_block:
                start = tile.pointer(buffer, segment, ahead)
                for line in range(0, self.lanes * buffer.storage.bits // 8, CACHE_LINE):
                    code.prefetch(code.offset("i8", start, line))

    def _run_vector(
        self,
        phase: int,
        tile: Tile,
        segment: Segment,
        at: str,
        access: Access,
        values: dict[Value, str],
        partial: dict[Value, str],
    ) -> None:
        code, lanes = self.code, self.lanes
        in_tile = code.i64("add", code.i64("mul", segment.number, BLOCK), at)
        for node in self.kept:
            if node.level is Level.ELEMENT and self.phases.of[node] < phase:
                values[node] = self._recall(node, in_tile, lanes)
        for node in self.phases.nodes(phase, Level.ELEMENT):
            if phase == 0 and (load := as_load(node)):
                buffer, shift = load
                pointer = tile.pointer(buffer, segment, at)
                values[node] = access.load(buffer.storage, pointer, shift)
            elif node.op == "index":
                start = code.let(f"trunc i64 {code.i64('add', segment.first_index, at)} to i32")
                first, ramp = code.splat("i32", start, lanes), literal("i32", access.order)
                values[node] = code.let(f"add {vector('i32', lanes)} {first}, {ramp}")
            else:
                is_special = self.target.stops_at_avx2 and shifts_all_alike(node)
                emit = shift_in_avx2 if is_special else compute
                values[node] = emit(code, node, [values[arg] for arg in node.args], lanes)
            if node in self.kept:
                self._keep(node, values[node], in_tile, lanes)

        for buffer, node in self.program.stores.items():
            if not buffer.per_block and self.phases.of[node] == phase:
                pointer = tile.pointer(buffer, segment, at)
                source, shift = as_store(buffer, node)
                access.store(buffer.storage, values[source], pointer, shift)
        for node, pointer in partial.items():
            term = access.keep_valid("i32", values[node.args[0]], REDUCTION_IDENTITY[node.op])
            for part in code.split("i32", lanes, term, lanes // 2):
                self._accumulate(_REDUCTIONS[node.op], "i32", lanes // 2, part, pointer)
        for node, pointer in self.totals.items():
            if self.phases.of[node] == phase:
                term = access.keep_valid("double", values[node], "0.0")
                self._accumulate("fadd", "double", lanes, term, pointer)

    def _accumulate(self, op: str, element: str, lanes: int, term: str, pointer: str) -> None:
        code, type = self.code, vector(element, lanes)
        so_far = code.load(type, pointer)
        if op == "smax":
            function = f"llvm.smax.{suffix(element, lanes)}"
            code.store(type, code.call(type, function, (type, so_far), (type, term)), pointer)
        else:
            code.store(type, code.let(f"{op} {type} {so_far}, {term}"), pointer)


def _kept_as(node: Value) -> str:
    """Memory cannot address single bits, so conditions are kept as bytes."""
    return "i8" if ELEMENT[node.type] == "i1" else ELEMENT[node.type]
