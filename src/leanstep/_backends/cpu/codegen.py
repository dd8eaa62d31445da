"""Writes a program as one LLVM function, which every worker thread runs.

A worker takes a batch of chunks from a shared counter, and walks each chunk in tiles (see `Tile`).
Each phase runs over the whole tile before the next begins, and per-block values are computed for
the tile's blocks side by side. So no loop waits for a result that it has just asked for.
"""

import itertools
from collections.abc import Sequence
from enum import IntEnum

from leanstep._backends.base import Addressing
from leanstep._backends.cpu.access import Access, Avx2Access, VbmiAccess
from leanstep._backends.cpu.assembler import Assembler, literal, suffix, vector
from leanstep._backends.cpu.factors import add_marginals, expand, product
from leanstep._backends.cpu.instructions import (
    ELEMENT,
    combine,
    compute,
    is_uniform_shift,
    reduce_each,
    shift_in_avx2,
    spell_constant,
)
from leanstep._backends.cpu.phases import Path, Phases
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

# A loop that streams this many bits for each element, as fp32 AdamW does, is limited by memory.
_MEMORY_BOUND_BITS = 128
_PARTIAL = vector("i32", BLOCK_LANES)
_REDUCTIONS = {"block_max": "smax", "block_sum": "add"}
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
        self.code = Assembler()
        self.phases = Phases(program, selects_cheaply=not target.stops_at_avx2)
        self._choose_vectors()

        self.uniform: dict[Value, str] = {}
        """The values that are the same for the whole of the current job."""
        self.totals: dict[Value, str] = {}
        """For each of the program's sums, the variable that holds the chunk's total so far."""
        self.scratch: dict[Buffer, str] = {}
        """The worker's scratch memory for each transposed buffer."""
        self.prefetch_distances: dict[Buffer, str] = {}
        """How many bytes ahead to prefetch each transposed buffer."""
        self.kept: dict[Value, str] = {}
        """Stack arrays for the values that one loop over the tile leaves for the next."""
        self.expanded: dict[Buffer, str] = {}
        """Stack arrays for the tile's products of factors, which are then loaded like buffers."""
        self.partial: dict[Value, str] = {}
        """Stack arrays for the block reductions, with a vector of partial results per block."""
        self._reserve_arrays()

    def _choose_vectors(self) -> None:
        """Chooses how to access buffers, how many lanes a vector has, and whether to prefetch."""
        program, target = self.program, self.target
        widths = [buffer.storage.bits for buffer in program.buffers if not buffer.per_block]
        fewest_bits = min(widths, default=32)
        most_bits = max(widths, default=32)
        uses_avx2_order = target.stops_at_avx2 and 4 <= fewest_bits <= 16 and most_bits <= 32
        self.access: type[Access]
        if uses_avx2_order:
            self.access = Avx2Access
            self.lanes = 256 // max(8, fewest_bits)
        else:
            self.access = VbmiAccess if target.permutes_bytes else Access
            self.lanes = target.lanes

        # Long chains of arithmetic overlap better with more registers' worth at once.
        is_compute_bound = self.phases.last > 0 and sum(widths) < _MEMORY_BOUND_BITS
        has_registers = target.lanes == 32 and not self.addressing.compact
        self.widest = self.lanes
        if has_registers and is_compute_bound and not program.sums:
            self.widest = 2 * self.lanes

        # A loop that waits for memory runs better with the hardware's prefetching alone.
        outruns_hardware_prefetch = is_compute_bound or (uses_avx2_order and most_bits <= 16)
        self.prefetches = outruns_hardware_prefetch and not self.addressing.compact

    def _reserve_arrays(self) -> None:
        code = self.code
        for node in self.program.nodes:
            if node in self.phases.carried:
                length = slot_count(self.lanes) * self.lanes
                self.kept[node] = code.reserve(f"[{length} x {_kept_as(node)}]")
            elif node.level is Level.BLOCK:
                self.kept[node] = code.reserve(f"[{MOST_BLOCKS} x {_kept_as(node)}]")
        for node in self.program.nodes:
            if node.op == "product":
                buffer = Buffer(node.attribute.name, Storage.F32)
                self.expanded[buffer] = code.reserve(f"[{TILE_ELEMENTS + BLOCK} x float]")
        for node in self.program.nodes:
            if node.op in REDUCTION_IDENTITY:
                self.partial[node] = code.reserve(f"[{MOST_BLOCKS} x {_PARTIAL}]")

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
            first = code.load_at("i64", bounds, 0)
            stop = code.load_at("i64", bounds, 1)
            with code.loop(code.i64("sub", stop, first)) as done:
                number = code.i64("add", first, done)
                if self.program.marginals is None:
                    self._run_chunk(number)
                else:
                    self._run_strip(number)
        # Without these LLVM would halve the vectors on Intel's AVX-512 processors.
        attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return code.module(f"void @{FUNCTION}(ptr %arguments)", attributes)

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
        wide = vector("double", self.lanes)
        self.totals = {
            node: code.variable(wide, "zeroinitializer") for node in program.sums.values()
        }
        skip = "false" if program.skip is None else self.uniform[program.skip]
        with code.when(code.let(f"xor i1 {skip}, true")):
            self._walk(job, first, count)
        self._store_chunk_sums(chunk)

    def _store_chunk_sums(self, chunk: str) -> None:
        """Reduces the lanes of each total to one number, and stores it in the chunk's row."""
        code, program = self.code, self.program
        wide = vector("double", self.lanes)
        kind = suffix("double", self.lanes)
        for position, node in enumerate(program.sums.values()):
            lanes = (wide, code.load(wide, self.totals[node]))
            if program.is_maximum(node):
                total = code.call("double", f"llvm.vector.reduce.fmax.{kind}", lanes)
            else:
                function = f"llvm.vector.reduce.fadd.{kind}"
                total = code.call("double", function, ("double", "0.0"), lanes)
            index = code.i64("add", code.i64("mul", chunk, len(program.sums)), position)
            sums = self._argument(Argument.SUMS, "ptr")
            code.store("double", total, code.offset("double", sums, index))

    def _run_strip(self, number: str) -> None:
        code, program = self.code, self.program
        lanes = self.target.lanes
        entry = code.offset(
            f"[{len(Strip._fields)} x i64]", self._argument(Argument.CHUNKS, "ptr"), number
        )
        strip = {name: code.load_at("i64", entry, n) for n, name in enumerate(Strip._fields)}
        job = self._begin_job(strip["job"])
        operands: list[Buffer | Factors] = [*program.buffers, *program.factors]
        bases = {key: code.load_at("ptr", job, columns(program)[key]) for key in operands}

        def term(access: Access, element: str, row_at: str, column_at: str) -> str:
            values = {
                node: code.splat(ELEMENT[node.type], value, lanes)
                for node, value in self.uniform.items()
            }
            for node in self.phases.nodes(0, Level.ELEMENT):
                if node.op == "load":
                    pointer = code.offset(
                        f"[{node.attribute.item_bytes} x i8]", bases[node.attribute], element
                    )
                    values[node] = access.load(node.attribute.storage, pointer)
                    self._prefetch(node.attribute, pointer, lanes)
                elif node.op == "product":
                    base = bases[node.attribute]
                    row = code.load_at("float", base, row_at)
                    first_column = code.offset("float", base, column_at)
                    values[node] = product(code, access, lanes, row, first_column)
                else:
                    values[node] = compute(code, node, [values[arg] for arg in node.args], lanes)
            return values[program.elementwise_results[0]]

        pitch = code.load_at("i64", job, Column.ROW_LENGTH.value)
        add_marginals(code, strip, pitch, bases[MARGINALS], lanes, term)

    def _begin_job(self, number: str) -> str:
        """Computes the job's per-tensor values, and returns a pointer to its row of the table."""
        code = self.code
        jobs = self._argument(Argument.JOBS, "ptr")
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
            bases, self.prefetch_distances = moved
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
                    sources = [
                        code.load_at("ptr", job, columns(program)[factors])
                        for factors in program.factors
                    ]
                    targets = dict(zip(sources, self.expanded.values(), strict=True))
                    expand(code, job, self.target.lanes, tile.span, targets)
                self._run_tile(tile, blocks)

    def _run_tile(self, tile: Tile, blocks: str) -> None:
        for node in self.phases.nodes(0, Level.BLOCK):
            if node.op == "load":
                self._move_blocks(tile, blocks, node.attribute, node, is_store=False)
        self._run_phases(tile, blocks)
        for buffer, node in self.program.stores.items():
            if buffer.per_block:
                self._move_blocks(tile, blocks, buffer, node, is_store=True)

    def _run_phases(self, tile: Tile, blocks: str) -> None:
        """Writes all phases, with a branch where a tile of usual blocks can skip much of them."""
        code, phases = self.code, self.phases
        for phase in range(phases.last + 1):
            shortcut = phases.shortcut(phase)
            if shortcut is None:
                self._run_phase(tile, blocks, phase)
                continue
            is_unusual = self._run_blocks(tile, blocks, phase, shortcut, phases.conditions(phase))
            with code.when(is_unusual):
                for later in range(phase, phases.last + 1):
                    self._run_phase(tile, blocks, later)
            with code.when(code.let(f"xor i1 {is_unusual}, true")):
                for later in range(phase + 1, phases.last + 1):
                    self._run_blocks(tile, blocks, later, shortcut)
                    for at in tile.vectors(self.widest):
                        self._run_vector(later, tile, at, shortcut)
            return

    def _run_phase(self, tile: Tile, blocks: str, phase: int) -> None:
        """Writes a phase's per-block work and its pass, in which each block does what it needs."""
        code, phases = self.code, self.phases
        whole = phases.path()
        conditions = phases.conditions(phase)
        exceptions = phases.exceptions(phase)
        any_holds = self._run_blocks(tile, blocks, phase, whole, conditions)
        if conditions:
            with code.when(any_holds):
                for at in tile.vectors(self.lanes):
                    with code.when(self._holds_in(at, conditions)):
                        self._run_vector(phase, tile, at, whole)
        elif exceptions:
            usual = phases.path(exceptions)
            for at in tile.vectors(self.widest):
                is_unusual = self._holds_in(at, exceptions)
                with code.when(is_unusual):
                    self._run_vector(phase, tile, at, whole)
                with code.when(code.let(f"xor i1 {is_unusual}, true")):
                    self._run_vector(phase, tile, at, usual)
        else:
            for at in tile.vectors(self.widest):
                self._run_vector(phase, tile, at, whole)

    def _holds_in(self, at: Vector, conditions: Sequence[Value]) -> str:
        """Whether any of the per-block `conditions` holds in a block that the vector has."""
        code = self.code
        holds = "false"
        for node, row in itertools.product(conditions, range(at.blocks)):
            of_block = self._recall(node, code.i64("add", at.block, row), 1)
            holds = code.let(f"or i1 {holds}, {of_block}")
        return holds

    def _run_blocks(
        self, tile: Tile, blocks: str, phase: int, path: Path, conditions: Sequence[Value] = ()
    ) -> str:
        """Writes a phase's per-block work. Returns whether a block meets any of `conditions`."""
        code = self.code
        found = code.variable("i8", 0)  # a bit for each lane
        with code.loop(blocks, BLOCK_LANES) as first:
            self._compute_blocks(tile, phase, first, path)
            for node in conditions:
                holds = self._recall(node, first, BLOCK_LANES)
                bits = code.cast(vector("i1", BLOCK_LANES), holds, "i8")
                code.store("i8", code.let(f"or i8 {code.load('i8', found)}, {bits}"), found)
        return code.let(f"icmp ne i8 {code.load('i8', found)}, 0")

    def _move_blocks(
        self, tile: Tile, blocks: str, buffer: Buffer, node: Value, *, is_store: bool
    ) -> None:
        """Loads the tile's part of a per-block buffer into the array of `node`, or stores it."""
        code = self.code
        single = Access(code, 1)
        if buffer.storage.bits >= 32 and node in self.kept and not self.addressing.compact:
            in_buffer = tile.pointer(buffer, "0")
            size = code.i64("mul", blocks, buffer.item_bytes)
            if is_store:
                code.copy(self.kept[node], in_buffer, size)
            else:
                code.copy(in_buffer, self.kept[node], size)
            return
        with code.loop(blocks) as block:
            pointer = tile.pointer(buffer, block)
            if is_store:
                single.store(buffer.storage, self._per_block(node, block), pointer)
            else:
                self._keep(node, single.load(buffer.storage, pointer), block, 1)

    def _keep(self, node: Value, value: str, position: str | int, lanes: int) -> None:
        """Stores a value in the node's stack array, from which `_recall` loads it."""
        code = self.code
        element = _kept_as(node)
        if element != ELEMENT[node.type]:
            value = code.let(f"sext {vector('i1', lanes)} {value} to {vector(element, lanes)}")
        code.store(vector(element, lanes), value, code.offset(element, self.kept[node], position))

    def _recall(self, node: Value, position: str | int, lanes: int) -> str:
        code = self.code
        element = _kept_as(node)
        value = code.load(vector(element, lanes), code.offset(element, self.kept[node], position))
        if element != ELEMENT[node.type]:
            value = code.let(f"icmp slt {vector(element, lanes)} {value}, zeroinitializer")
        return value

    def _compute_blocks(self, tile: Tile, phase: int, first: str, path: Path) -> None:
        """Computes the phase's per-block values for `BLOCK_LANES` blocks from `first` on.

        It also resets those blocks' partial results for the reductions that the phase feeds.
        """
        code = self.code
        lanes = BLOCK_LANES

        def in_lanes(node: Value) -> str:
            if node in self.uniform:
                return code.splat(ELEMENT[node.type], self.uniform[node], lanes)
            return self._recall(node, first, lanes)

        def partials(node: Value) -> list[str]:
            start = code.offset(_PARTIAL, self.partial[node], first)
            return [code.offset(_PARTIAL, start, block) for block in range(lanes)]

        for node in self.phases.nodes(phase, Level.BLOCK):
            if node not in path.needed:
                continue
            if node in path.decided:
                self._keep(node, in_lanes(node.args[2]), first, lanes)
            elif node.op in REDUCTION_IDENTITY:
                parts = [code.load(_PARTIAL, pointer) for pointer in partials(node)]
                self._keep(node, reduce_each(code, _REDUCTIONS[node.op], parts), first, lanes)
            elif node.op != "load":
                args = [in_lanes(arg) for arg in node.args]
                self._keep(node, compute(code, node, args, lanes), first, lanes)
        with code.when(code.i64("icmp sgt", code.i64("add", first, lanes), tile.joined)):
            for node in self.phases.reductions_fed_by(phase):
                if node not in path.needed:
                    continue
                identity = code.splat("i32", REDUCTION_IDENTITY[node.op], lanes)
                for pointer in partials(node):
                    code.store(_PARTIAL, identity, pointer)

    def _per_block(self, node: Value, block: str) -> str:
        return self.uniform.get(node) or self._recall(node, block, 1)

    def _in_lanes(self, node: Value, at: Vector, order: list[int]) -> str:
        """Spreads a per-tensor or per-block value over a vector, each lane getting its block's."""
        code = self.code
        element = ELEMENT[node.type]
        type = vector(element, at.lanes)
        value = code.splat(element, self._per_block(node, at.block), at.lanes)
        if node in self.uniform:
            return value
        mask_type = vector("i1", at.lanes)
        for row in range(1, at.blocks):
            of_block = self._recall(node, code.i64("add", at.block, row), 1)
            spread = code.splat(element, of_block, at.lanes)
            in_row = literal("i1", [int(place // SHORTEST_ROW == row) for place in order])
            value = code.let(f"select {mask_type} {in_row}, {type} {spread}, {type} {value}")
        return value

    def _accumulate(self, node: Value, term: str, at: Vector, order: list[int]) -> None:
        """Folds a vector's terms into the partial results of its blocks."""
        code = self.code
        op = _REDUCTIONS[node.op]
        for block in range(at.blocks):
            lanes = at.lanes // at.blocks
            picks = [lane for lane, place in enumerate(order) if place // lanes == block]
            folded = code.shuffle("i32", at.lanes, term, picks)
            while lanes >= 2 * BLOCK_LANES:
                lanes //= 2
                folded = combine(code, op, lanes, code.split("i32", 2 * lanes, folded, lanes))
            pointer = code.offset(_PARTIAL, self.partial[node], code.i64("add", at.block, block))
            if at.blocks == 1:
                folded = combine(code, op, BLOCK_LANES, (folded, code.load(_PARTIAL, pointer)))
            code.store(_PARTIAL, folded, pointer)

    def _run_vector(self, phase: int, tile: Tile, at: Vector, path: Path) -> None:
        """Writes one phase's work on one vector: its values, stores, reductions and sums."""
        code, phases = self.code, self.phases
        lanes = at.lanes
        access = self.access(code, lanes, at.valid)
        in_tile = code.i64("mul", at.slot, self.lanes)
        computed = [node for node in phases.nodes(phase, Level.ELEMENT) if node in path.needed]
        reductions = [node for node in phases.reductions_fed_by(phase) if node in path.needed]
        totals = self.totals if phase == phases.last else {}
        stores = {
            buffer: node
            for buffer, node in self.program.stores.items()
            if phases.of_store[buffer] == phase and not buffer.per_block
        }

        values: dict[Value, str] = {}

        def fetch(node: Value) -> str:
            """Gets a per-tensor or per-block value, or one that an earlier phase has computed."""
            if node in values:
                return values[node]
            if node.level < Level.ELEMENT:
                values[node] = self._in_lanes(node, at, access.order)
            elif node in phases.carried:
                values[node] = self._recall(node, in_tile, lanes)
            else:
                values[node] = compute(code, node, [fetch(arg) for arg in node.args], lanes)
            return values[node]

        args = [arg for node in computed for arg in node.args if arg in path.needed]
        terms = [node.args[0] for node in reductions]
        for node in (*args, *terms, *stores.values(), *totals):
            if node.level < Level.ELEMENT or phases.of[node] < phase:
                fetch(node)
        for node in computed:
            if node in path.decided:
                values[node] = values[node.args[2]]
            else:
                values[node] = self._evaluate(node, values, tile, at, access)
            if node in self.kept:
                self._keep(node, values[node], in_tile, lanes)

        for buffer, node in stores.items():
            source, shift = as_store(buffer, node)
            if source not in values:  # it belongs to an earlier phase
                source = node
                shift = 0
            access.store(buffer.storage, values[source], tile.pointer(buffer, at.slot), shift)
        for node in reductions:
            term = access.keep_valid("i32", values[node.args[0]], REDUCTION_IDENTITY[node.op])
            self._accumulate(node, term, at, access.order)
        for node, pointer in totals.items():
            term = access.keep_valid("double", values[node], "0.0")
            self._add_to_total(node, term, pointer, lanes)

    def _evaluate(
        self, node: Value, values: dict[Value, str], tile: Tile, at: Vector, access: Access
    ) -> str:
        """Loads or computes one per-element value, whose arguments are already in `values`."""
        code = self.code
        lanes = at.lanes
        if load := as_load(node):
            buffer, shift = load
            pointer = tile.pointer(buffer, at.slot)
            value = access.load(buffer.storage, pointer, shift)
            if self.prefetches and node.op == "load" and at.valid is None:
                self._prefetch(buffer, pointer, lanes)
            return value
        if node.op == "from_fp16" and node.args[0].op == "load":
            return access.load_fp16(tile.pointer(node.args[0].attribute, at.slot))
        if node.op == "product":
            buffer = Buffer(node.attribute.name, Storage.F32)
            return access.load(buffer.storage, tile.pointer(buffer, at.slot))
        if node.op == "index":
            first = code.splat("i32", tile.first_index(at.slot), lanes)
            ramp = literal("i32", access.order)
            return code.let(f"add {vector('i32', lanes)} {first}, {ramp}")
        args = [values[arg] for arg in node.args]
        if self.target.stops_at_avx2 and is_uniform_shift(node) and at.blocks == 1:
            return shift_in_avx2(code, node, args, lanes)
        return compute(code, node, args, lanes)

    def _add_to_total(self, node: Value, term: str, pointer: str, lanes: int) -> None:
        """Takes a vector of terms into the running sum or maximum at `pointer`, lane by lane."""
        code = self.code
        type = vector("double", lanes)
        total = code.load(type, pointer)
        if self.program.is_maximum(node):
            is_larger = code.let(f"fcmp ogt {type} {term}, {total}")
            mask_type = vector("i1", lanes)
            total = code.let(f"select {mask_type} {is_larger}, {type} {term}, {type} {total}")
        else:
            total = code.let(f"fadd {type} {total}, {term}")
        code.store(type, total, pointer)

    def _prefetch(self, buffer: Buffer, pointer: str, lanes: int) -> None:
        """Prefetches the same place in the next tile, or in a transposed buffer's next chunk."""
        tile_bytes = TILE_ELEMENTS * buffer.storage.bits // 8
        size = lanes * buffer.storage.bits // 8
        pointer = self.code.offset("i8", pointer, self.prefetch_distances.get(buffer, tile_bytes))
        for line in range(0, size, CACHE_LINE):
            self.code.prefetch(self.code.offset("i8", pointer, line))


def _kept_as(node: Value) -> str:
    """The element type of the node's stack array.

    Memory cannot address single bits, so conditions are kept as masks of 32 bits.
    """
    return "i32" if ELEMENT[node.type] == "i1" else ELEMENT[node.type]
