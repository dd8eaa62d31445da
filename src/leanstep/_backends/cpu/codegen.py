"""Writes a program as one LLVM function, which every worker thread runs.

A worker takes a batch of chunks from a shared counter, and walks each chunk in tiles (see `Tile`).
Each phase runs over the whole tile before the next begins, and per-block values are computed for
the tile's blocks side by side. So no loop waits for a result that it has just asked for.
"""

from enum import IntEnum

from leanstep._backends.base import Addressing
from leanstep._backends.cpu.access import Access, Avx2Access, VbmiAccess
from leanstep._backends.cpu.assembler import Assembler, literal, suffix, vector
from leanstep._backends.cpu.factors import add_marginals, expand, product
from leanstep._backends.cpu.instructions import (
    ELEMENT,
    combine,
    compute,
    reduce_each,
    shift_in_avx2,
    shifts_all_alike,
    spell_constant,
)
from leanstep._backends.cpu.phases import Phases
from leanstep._backends.cpu.target import Target
from leanstep._backends.cpu.tile import (
    BLOCK_LANES,
    CACHE_LINE,
    MOST_BLOCKS,
    SHORTEST_ROW,
    TILE_ELEMENTS,
    Tile,
    Vector,
    slot_count,
)
from leanstep._backends.cpu.transpose import LARGEST_CHUNK, through_scratch
from leanstep._backends.shifts import as_load, as_store
from leanstep._backends.strips import Strip
from leanstep._backends.table import Column, columns, table_width
from leanstep._formats.floats import fp16_by_integers
from leanstep._ir.program import Program
from leanstep._ir.values import (
    BLOCK,
    MARGINALS,
    REDUCTION_IDENTITY,
    Buffer,
    Factors,
    Level,
    Storage,
    Value,
    Variable,
)

FUNCTION = "run"

_BITS_THAT_MEMORY_BINDS = 128  # for each element, as in fp32 AdamW
_PARTIAL = vector("i32", BLOCK_LANES)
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
    NEXT_SCRATCH = 1
    BATCH_COUNT = 8  # a cache line away from the contended counter
    CHUNKS = 9
    JOBS = 10
    SCALARS = 11
    SUMS = 12
    BATCH_BOUNDS = 13


def scratch_bytes(program: Program, addressing: Addressing) -> int:
    """What a worker takes from `Argument.NEXT_SCRATCH`: a chunk of each transposed buffer."""
    return sum(LARGEST_CHUNK * b.item_bytes for b in addressing.transposed_buffers(program))


def write_module(program: Program, addressing: Addressing, target: Target) -> str:
    if not target.converts_fp16:
        halves = (node for node in program.nodes if node.op == "from_fp16")
        program = program.replacing({node: fp16_by_integers(*node.args) for node in halves})
    return _Writer(program, addressing, target).write()


class _Writer:
    def __init__(self, program: Program, addressing: Addressing, target: Target) -> None:
        self.program, self.addressing, self.target = program, addressing, target
        self.code = code = Assembler()
        self.phases = Phases(program, selects_cheaply=not target.stops_at_avx2)
        widths = {b.storage.bits for b in program.buffers if not b.per_block} or {32}
        is_narrow = target.stops_at_avx2 and 4 <= min(widths) <= 16 and max(widths) <= 32
        self.access = Avx2Access if is_narrow else VbmiAccess if target.permutes_bytes else Access
        self.lanes = lanes = 256 // max(8, min(widths)) if is_narrow else target.lanes
        streamed = sum(b.storage.bits for b in program.buffers if not b.per_block)
        is_long = self.phases.last > 0 and streamed < _BITS_THAT_MEMORY_BINDS
        # Long chains of arithmetic overlap better with more registers' worth at once.
        has_registers = target.lanes == 32 and not addressing.compact
        self.widest = 2 * lanes if has_registers and is_long and not program.sums else lanes
        # These outrun the hardware's prefetching. A loop that waits for memory is better without.
        self.prefetches = (is_long or (is_narrow and max(widths) <= 16)) and not addressing.compact
        self.uniform: dict[Value, str] = {}
        self.totals: dict[Value, str] = {}
        self.scratch: dict[Buffer, str] = {}
        self.ahead: dict[Buffer, str] = {}

        # What one loop over the tile leaves for the next.
        self.kept = {
            node: code.reserve(
                f"[{slot_count(lanes) * lanes if carried else MOST_BLOCKS} x {_kept_as(node)}]"
            )
            for node in program.nodes
            if (carried := node in self.phases.carried) or node.level is Level.BLOCK
        }
        self.expanded = {
            Buffer(node.attribute.name, Storage.F32): code.reserve(
                f"[{TILE_ELEMENTS + BLOCK} x float]"
            )
            for node in program.nodes
            if node.op == "product"
        }
        self.partial = {
            node: code.reserve(f"[{MOST_BLOCKS} x {_PARTIAL}]")
            for node in program.nodes
            if node.op in REDUCTION_IDENTITY
        }

    def write(self) -> str:
        code = self.code
        for node, pointer in self.kept.items():
            if node.level is Level.BLOCK and node.op == "load":  # a short tile leaves lanes unset
                code.store(vector(_kept_as(node), MOST_BLOCKS), "zeroinitializer", pointer)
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
            first, stop = (code.load_at("i64", bounds, side) for side in range(2))
            with code.loop(code.i64("sub", stop, first)) as done:
                run = self._chunk if self.program.marginals is None else self._strip
                run(code.i64("add", first, done))
        # Without these LLVM would halve the vectors on Intel's AVX-512 processors.
        attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return code.module(f"void @{FUNCTION}(ptr %arguments)", attributes)

    def _argument(self, which: Argument, type: str = "i64") -> str:
        return self.code.load(type, self.code.offset("i64", "%arguments", which.value))

    def _chunk(self, chunk: str) -> None:
        code, program = self.code, self.program
        entry = code.offset("[3 x i64]", self._argument(Argument.CHUNKS, "ptr"), chunk)
        number, first, count = (code.load_at("i64", entry, field) for field in range(3))
        job = self._begin_job(number)
        if program.outputs:
            self._store_outputs(job)
            return
        wide = vector("double", self.lanes)
        self.totals = {x: code.variable(wide, "zeroinitializer") for x in program.sums.values()}
        skip = "false" if program.skip is None else self.uniform[program.skip]
        with code.when(code.let(f"xor i1 {skip}, true")):
            self._walk(job, first, count)

        for position, node in enumerate(program.sums.values()):
            lanes, kind = (wide, code.load(wide, self.totals[node])), suffix("double", self.lanes)
            if program.is_maximum(node):
                total = code.call("double", f"llvm.vector.reduce.fmax.{kind}", lanes)
            else:
                function = f"llvm.vector.reduce.fadd.{kind}"
                total = code.call("double", function, ("double", "0.0"), lanes)
            index = code.i64("add", code.i64("mul", chunk, len(program.sums)), position)
            sums = self._argument(Argument.SUMS, "ptr")
            code.store("double", total, code.offset("double", sums, index))

    def _strip(self, number: str) -> None:
        code, program, lanes = self.code, self.program, self.target.lanes
        entry = code.offset(
            f"[{len(Strip._fields)} x i64]", self._argument(Argument.CHUNKS, "ptr"), number
        )
        strip = {name: code.load_at("i64", entry, n) for n, name in enumerate(Strip._fields)}
        job = self._begin_job(strip["job"])
        operands: list[Buffer | Factors] = [*program.buffers, *program.factors]
        bases = {x: code.load_at("ptr", job, columns(program)[x]) for x in operands}

        def term(access: Access, element: str, row_at: str, column_at: str) -> str:
            values = {n: code.splat(ELEMENT[n.type], x, lanes) for n, x in self.uniform.items()}
            for node in self.phases.nodes(0, Level.ELEMENT):
                if node.op == "load":
                    pointer = code.offset(
                        f"[{node.attribute.item_bytes} x i8]", bases[node.attribute], element
                    )
                    values[node] = access.load(node.attribute.storage, pointer)
                    self._prefetch(node.attribute, pointer, lanes)
                elif node.op == "product":
                    row = code.load_at("float", base := bases[node.attribute], row_at)
                    values[node] = product(
                        code, access, lanes, row, code.offset("float", base, column_at)
                    )
                else:
                    values[node] = compute(code, node, [values[arg] for arg in node.args], lanes)
            return values[program.elementwise_results[0]]

        pitch = code.load_at("i64", job, Column.ROW_LENGTH.value)
        add_marginals(code, strip, pitch, bases[MARGINALS], lanes, term)

    def _begin_job(self, number: str) -> str:
        """Computes what is the same for all of it, and gives its row of the table."""
        code, jobs = self.code, self._argument(Argument.JOBS, "ptr")
        job = code.offset(f"[{table_width(self.program)} x i64]", jobs, number)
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
        return job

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
        code, program = self.code, self.program
        bases = {b: code.load_at("ptr", job, columns(program)[b]) for b in program.buffers}
        with through_scratch(code, job, first, count, bases, self.scratch, program.stores) as moved:
            bases, self.ahead = moved
            tile = Tile(
                code,
                job,
                bases,
                self.expanded,
                self.addressing.compact,
                self.lanes,
                program.blocked,
            )
            with tile.walk(first, count) as blocks:
                if self.expanded:
                    sources = (
                        code.load_at("ptr", job, columns(program)[f]) for f in program.factors
                    )
                    targets = dict(zip(sources, self.expanded.values(), strict=True))
                    expand(code, job, self.target.lanes, tile.span, targets)
                self._run_tile(tile, blocks)

    def _run_tile(self, tile: Tile, blocks: str) -> None:
        code = self.code
        for node in self.phases.nodes(0, Level.BLOCK):
            if node.op == "load":
                self._move_blocks(tile, blocks, node.attribute, node, is_store=False)
        for phase in range(self.phases.last + 1):
            conditions = self.phases.conditions(phase)
            is_needed = code.variable("i8", int(not conditions))  # a bit for each lane
            with code.loop(blocks, BLOCK_LANES) as first:
                self._compute_blocks(tile, phase, first)
                for lanes in (self._recall(node, first, BLOCK_LANES) for node in conditions):
                    bits = code.cast(vector("i1", BLOCK_LANES), lanes, "i8")
                    code.store(
                        "i8", code.let(f"or i8 {code.load('i8', is_needed)}, {bits}"), is_needed
                    )
            with code.when(code.let(f"icmp ne i8 {code.load('i8', is_needed)}, 0")):
                for at in tile.vectors(self.lanes if conditions else self.widest):
                    self._run_vector(phase, tile, at)
        for buffer, node in self.program.stores.items():
            if buffer.per_block:
                self._move_blocks(tile, blocks, buffer, node, is_store=True)

    def _move_blocks(
        self, tile: Tile, blocks: str, buffer: Buffer, node: Value, *, is_store: bool
    ) -> None:
        """Between a per-block buffer and what is kept of `node`."""
        code, one = self.code, Access(self.code, 1)
        if buffer.storage.bits >= 32 and node in self.kept and not self.addressing.compact:
            ends = tile.pointer(buffer, "0"), self.kept[node]
            source, target = reversed(ends) if is_store else ends
            code.copy(source, target, code.i64("mul", blocks, buffer.item_bytes))
            return
        with code.loop(blocks) as block:
            pointer = tile.pointer(buffer, block)
            if is_store:
                one.store(buffer.storage, self._per_block(node, block), pointer)
            else:
                self._keep(node, one.load(buffer.storage, pointer), block, 1)

    def _keep(self, node: Value, value: str, position: str | int, lanes: int) -> None:
        code, element = self.code, _kept_as(node)
        if element != ELEMENT[node.type]:
            value = code.let(f"sext {vector('i1', lanes)} {value} to {vector(element, lanes)}")
        code.store(vector(element, lanes), value, code.offset(element, self.kept[node], position))

    def _recall(self, node: Value, position: str | int, lanes: int) -> str:
        code, element = self.code, _kept_as(node)
        value = code.load(vector(element, lanes), code.offset(element, self.kept[node], position))
        if element != ELEMENT[node.type]:
            value = code.let(f"icmp slt {vector(element, lanes)} {value}, zeroinitializer")
        return value

    def _compute_blocks(self, tile: Tile, phase: int, first: str) -> None:
        code, lanes = self.code, BLOCK_LANES

        def partials(node: Value) -> list[str]:
            start = code.offset(_PARTIAL, self.partial[node], first)
            return [code.offset(_PARTIAL, start, block) for block in range(lanes)]

        for node in self.phases.nodes(phase, Level.BLOCK):
            if node.op in REDUCTION_IDENTITY:
                parts = [code.load(_PARTIAL, pointer) for pointer in partials(node)]
                self._keep(node, reduce_each(code, _REDUCTIONS[node.op], parts), first, lanes)
            elif node.op != "load":
                args = [
                    code.splat(ELEMENT[arg.type], self.uniform[arg], lanes)
                    if arg in self.uniform
                    else self._recall(arg, first, lanes)
                    for arg in node.args
                ]
                self._keep(node, compute(code, node, args, lanes), first, lanes)
        with code.when(code.i64("icmp sgt", code.i64("add", first, lanes), tile.joined)):
            for node in self.phases.reductions_fed_by(phase):
                identity = code.splat("i32", REDUCTION_IDENTITY[node.op], lanes)
                for pointer in partials(node):
                    code.store(_PARTIAL, identity, pointer)

    def _per_block(self, node: Value, block: str) -> str:
        return self.uniform.get(node) or self._recall(node, block, 1)

    def _in_lanes(self, node: Value, at: Vector, order: list[int]) -> str:
        code, element = self.code, ELEMENT[node.type]
        type, value = (
            vector(element, at.lanes),
            code.splat(element, self._per_block(node, at.block), at.lanes),
        )
        for row in range(1, 1 if node in self.uniform else at.blocks):
            own = code.splat(
                element, self._recall(node, code.i64("add", at.block, row), 1), at.lanes
            )
            is_own = literal("i1", [int(place // SHORTEST_ROW == row) for place in order])
            value = code.let(
                f"select {vector('i1', at.lanes)} {is_own}, {type} {own}, {type} {value}"
            )
        return value

    def _accumulate(self, node: Value, term: str, at: Vector, order: list[int]) -> None:
        """Fold a vector's terms into the partial results of its blocks."""
        code, op = self.code, _REDUCTIONS[node.op]
        for block in range(at.blocks):
            lanes = at.lanes // at.blocks
            picks = [lane for lane, place in enumerate(order) if place // lanes == block]
            own = code.shuffle("i32", at.lanes, term, picks)
            while (lanes := lanes // 2) >= BLOCK_LANES:
                own = combine(code, op, lanes, code.split("i32", 2 * lanes, own, lanes))
            pointer = code.offset(_PARTIAL, self.partial[node], code.i64("add", at.block, block))
            if at.blocks == 1:
                own = combine(code, op, BLOCK_LANES, (own, code.load(_PARTIAL, pointer)))
            code.store(_PARTIAL, own, pointer)

    def _run_vector(self, phase: int, tile: Tile, at: Vector) -> None:
        code, lanes, phases = self.code, at.lanes, self.phases
        access = self.access(code, lanes, at.valid)
        in_tile = code.i64("mul", at.slot, self.lanes)
        own, reductions = phases.nodes(phase, Level.ELEMENT), phases.reductions_fed_by(phase)
        totals = self.totals if phase == phases.last else {}
        stores = {
            b: x
            for b, x in self.program.stores.items()
            if phases.of_store[b] == phase and not b.per_block
        }

        values: dict[Value, str] = {}

        def bring(node: Value) -> str:
            """A value that this pass does not compute for the first time."""
            if node not in values and node.level < Level.ELEMENT:
                values[node] = self._in_lanes(node, at, access.order)
            elif node not in values and node in phases.carried:
                values[node] = self._recall(node, in_tile, lanes)
            elif node not in values:
                values[node] = compute(code, node, list(map(bring, node.args)), lanes)
            return values[node]

        args = [*(arg for node in own for arg in node.args), *(x.args[0] for x in reductions)]
        for node in (*args, *stores.values(), *totals):
            if node.level < Level.ELEMENT or phases.of[node] < phase:
                bring(node)
        for node in own:
            if load := as_load(node):
                buffer, shift = load
                pointer = tile.pointer(buffer, at.slot)
                values[node] = access.load(buffer.storage, pointer, shift)
                if self.prefetches and node.op == "load" and at.valid is None:
                    self._prefetch(buffer, pointer, lanes)
            elif node.op == "from_fp16" and node.args[0].op == "load":
                values[node] = access.load_fp16(tile.pointer(node.args[0].attribute, at.slot))
            elif node.op == "product":
                buffer = Buffer(node.attribute.name, Storage.F32)
                values[node] = access.load(buffer.storage, tile.pointer(buffer, at.slot))
            elif node.op == "index":
                first = code.splat("i32", tile.first_index(at.slot), lanes)
                ramp = literal("i32", access.order)
                values[node] = code.let(f"add {vector('i32', lanes)} {first}, {ramp}")
            else:
                is_special = self.target.stops_at_avx2 and shifts_all_alike(node) and at.blocks == 1
                emit = shift_in_avx2 if is_special else compute
                values[node] = emit(code, node, [values[arg] for arg in node.args], lanes)
            if node in self.kept:
                self._keep(node, values[node], in_tile, lanes)

        for buffer, node in stores.items():
            source, shift = as_store(buffer, node)
            if source not in values:  # it belongs to an earlier phase
                source, shift = node, 0
            access.store(buffer.storage, values[source], tile.pointer(buffer, at.slot), shift)
        for node in reductions:
            term = access.keep_valid("i32", values[node.args[0]], REDUCTION_IDENTITY[node.op])
            self._accumulate(node, term, at, access.order)
        for node, pointer in totals.items():
            type, term = vector("double", lanes), access.keep_valid("double", values[node], "0.0")
            total = code.load(type, pointer)
            if self.program.is_maximum(node):
                is_larger = f"{vector('i1', lanes)} {code.let(f'fcmp ogt {type} {term}, {total}')}"
                total = code.let(f"select {is_larger}, {type} {term}, {type} {total}")
            else:
                total = code.let(f"fadd {type} {total}, {term}")
            code.store(type, total, pointer)

    def _prefetch(self, buffer: Buffer, pointer: str, lanes: int) -> None:
        """The same place in the next tile, or in the next chunk of a transposed buffer."""
        start, size = (count * buffer.storage.bits // 8 for count in (TILE_ELEMENTS, lanes))
        pointer = self.code.offset("i8", pointer, self.ahead.get(buffer, start))
        for line in range(0, size, CACHE_LINE):
            self.code.prefetch(self.code.offset("i8", pointer, line))


def _kept_as(node: Value) -> str:
    """Memory cannot address single bits, so conditions are kept as masks."""
    return "i32" if ELEMENT[node.type] == "i1" else ELEMENT[node.type]
