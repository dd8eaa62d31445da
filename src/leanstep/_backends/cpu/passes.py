"""Writes a program's work on one tile.

Each phase runs over the whole tile before the next begins, and per-block values are computed for
the tile's blocks side by side. So no loop waits for a result that it has just asked for.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from leanstep._backends.cpu.access import Access
from leanstep._backends.cpu.arrays import KeptValues, PartialResults
from leanstep._backends.cpu.assembler import Assembler, literal, vector
from leanstep._backends.cpu.factors import product_buffer, spans
from leanstep._backends.cpu.guards import Bet, guards_quotient, is_guard
from leanstep._backends.cpu.instructions import ELEMENT, compute, is_uniform_shift, shift_in_avx2
from leanstep._backends.cpu.phases import Path, Phases
from leanstep._backends.cpu.style import Style, prefetch
from leanstep._backends.cpu.tile import SHORTEST_ROW, Tile, Vector
from leanstep._backends.shifts import Narrowing, as_joined_load, as_load, as_store
from leanstep._ir.program import Program
from leanstep._ir.values import REDUCTION_IDENTITY, Buffer, Level, Value

_BLOCKS_AHEAD = 64  # how far ahead scales are prefetched: a whole tile waits for its own


@dataclass
class JobValues:
    """What the code around a tile has computed for the current job."""

    uniform: dict[Value, str] = field(default_factory=dict)
    """The values that are the same for the whole job."""
    totals: dict[str, str] = field(default_factory=dict)
    """For each of the program's sums, the variable that holds the chunk's total so far."""
    prefetch_distances: dict[Buffer, str] = field(default_factory=dict)
    """How many bytes ahead to prefetch each transposed buffer."""


class Passes:
    def __init__(self, code: Assembler, program: Program, style: Style, job: JobValues) -> None:
        self._code = code
        self._program = program
        self._style = style
        self._job = job
        self._block_lanes = style.target.block_lanes
        self._phases = phases = Phases(program, selects_cheaply=not style.target.stops_at_avx2)
        self._kept = KeptValues(code, program, phases.carried, style)
        self._partial = PartialResults(code, program, self._block_lanes)
        self._guards = [
            node
            for node in program.nodes
            if is_guard(node) and not phases.conditions(phases.of[node])
        ]
        """The guards that vectors bet on. Those of a pass that may be skipped always stay."""

    def write(self, tile: Tile, blocks: str) -> None:
        """Writes the work on a tile of `blocks` blocks."""
        self._tile = tile
        self._blocks = blocks
        for node in self._phases.nodes(0, Level.BLOCK):
            if node.op == "load":
                self._load_blocks(node)
        self._run_phases()
        for buffer, node in self._program.stores.items():
            if buffer.per_block:
                self._store_blocks(buffer, node)

    def _run_phases(self) -> None:
        """Writes all phases, with a branch where a tile of usual blocks can skip much of them."""
        code, phases = self._code, self._phases
        for phase in range(phases.last + 1):
            shortcut = phases.shortcut(phase)
            if shortcut is None:
                self._run_phase(phase)
                continue
            is_unusual = self._run_blocks(phase, shortcut, phases.conditions(phase))
            with code.when(is_unusual):
                for later in range(phase, phases.last + 1):
                    self._run_phase(later)
            with code.when(code.negate(is_unusual)):
                for later in range(phase + 1, phases.last + 1):
                    self._run_blocks(later, shortcut)
                    self._run_pass(later, shortcut)
            return

    def _run_phase(self, phase: int) -> None:
        """Writes a phase's per-block work and its pass, in which each block does what it needs."""
        code, phases, tile = self._code, self._phases, self._tile
        whole = phases.path()
        conditions = phases.conditions(phase)
        any_holds = self._run_blocks(phase, whole, conditions)
        if conditions:
            with code.when(any_holds):
                for at in tile.vectors(self._style.lanes):
                    with code.when(self._holds_in(at, conditions)):
                        self._run_vector(phase, at, whole)
        else:
            self._run_pass(phase, whole, phases.exceptions(phase))

    def _run_pass(self, phase: int, path: Path, exceptions: Sequence[Value] = ()) -> None:
        """Writes the loops of a pass: first those that bet against guards, and then the rest."""
        code, phases, tile = self._code, self._phases, self._tile
        if not any(phases.of[node] <= phase for node in self._guards):
            for at in tile.vectors(self._style.widest):
                for chosen in self._paths(at, path, exceptions):
                    self._run_vector(phase, at, chosen)
            return

        guards = [node for node in self._guards if phases.of[node] == phase]
        if phases.has_results(phase):
            for at in tile.unguarded_vectors(self._style.widest):
                for chosen in self._paths(at, path, exceptions):
                    self._run_vector(phase, at, chosen, Bet(code, guards, self._block_lanes))
        else:  # such a pass can be repeated, so one test at its end is enough
            bet = Bet(code, guards, self._block_lanes)
            for at in tile.unguarded_vectors(self._style.widest):
                for chosen in self._paths(at, path, exceptions):
                    self._run_vector(phase, at, chosen, bet)
            with code.when(bet.is_lost(), is_rare=True):
                tile.guard_from("0")
                with code.loop(self._blocks, self._block_lanes) as first:
                    self._reset_partial_results(phase, first, path)
        for at in tile.guarded_vectors():
            self._run_vector(phase, at, path)

    def _paths(self, at: Vector, path: Path, exceptions: Sequence[Value]) -> Iterator[Path]:
        """Yields `path`, and with `exceptions` a shorter one too, each within its own branch."""
        if not exceptions:
            yield path
            return
        is_unusual = self._holds_in(at, exceptions)
        with self._code.when(is_unusual):
            yield path
        with self._code.when(self._code.negate(is_unusual)):
            yield self._phases.path(exceptions)

    def _holds_in(self, at: Vector, conditions: Sequence[Value]) -> str:
        """Whether any of the per-block `conditions` holds in a block that the vector has."""
        code = self._code
        holds = "false"
        for node, row in itertools.product(conditions, range(at.blocks)):
            of_block = self._kept.recall(node, code.i64("add", at.block, row), 1)
            holds = code.let(f"or i1 {holds}, {of_block}")
        return holds

    def _run_blocks(self, phase: int, path: Path, conditions: Sequence[Value] = ()) -> str:
        """Writes a phase's per-block work. Returns whether a block meets any of `conditions`."""
        code, lanes = self._code, self._block_lanes
        is_found = code.variable("i1", "false")
        with code.loop(self._blocks, lanes) as first:
            self._compute_blocks(phase, first, path)
            for node in conditions:
                code.raise_flag(is_found, code.any(self._kept.recall(node, first, lanes), lanes))
        return code.load("i1", is_found)

    def _load_blocks(self, node: Value) -> None:
        """Loads the tile's part of a per-block buffer."""
        buffer = node.attribute
        for block, access, lanes, pointer in self._block_items(buffer):
            self._kept.keep(node, access.load(buffer.storage, pointer), block, lanes)
            if self._style.prefetches:
                ahead = _BLOCKS_AHEAD * buffer.item_bytes
                self._code.prefetch(self._code.offset("i8", pointer, ahead))

    def _store_blocks(self, buffer: Buffer, node: Value) -> None:
        for block, access, lanes, pointer in self._block_items(buffer):
            access.store(buffer.storage, self._in_blocks(node, block, lanes), pointer)

    def _block_items(self, buffer: Buffer) -> Iterator[tuple[str, Access, int, str]]:
        """Writes a loop over the tile's items in a per-block buffer.

        Yields the first block of a turn, the `Access` to its items, their number and their address.
        """
        code, tile = self._code, self._tile
        if self._style.has_listed_rows:
            with code.loop(self._blocks) as block:
                yield block, Access(code, 1), 1, tile.block_pointer(buffer, block)
            return
        start = tile.block_pointer(buffer, "0")
        for block, access in spans(code, self._blocks, self._block_lanes):
            pointer = code.offset(f"[{buffer.item_bytes} x i8]", start, block)
            yield block, access, self._block_lanes, pointer

    def _in_blocks(self, node: Value, first: str, lanes: int | None = None) -> str:
        """A per-tensor or per-block value, for the blocks that lie side by side from `first` on."""
        lanes = lanes or self._block_lanes
        if node in self._job.uniform:
            return self._code.splat(ELEMENT[node.type], self._job.uniform[node], lanes)
        return self._kept.recall(node, first, lanes)

    def _compute_blocks(self, phase: int, first: str, path: Path) -> None:
        """Computes the phase's per-block values for the blocks side by side from `first` on.

        It also resets those blocks' partial results for the reductions that the phase feeds.
        """
        code, lanes = self._code, self._block_lanes
        for node in self._phases.nodes(phase, Level.BLOCK):
            if node not in path.needed or node.op == "load":
                continue
            if node in path.decided:
                value = self._in_blocks(node.args[2], first)
            elif node.op in REDUCTION_IDENTITY:
                value = self._partial.finish(node, first)
            else:
                args = [self._in_blocks(arg, first) for arg in node.args]
                value = compute(code, node, args, lanes)
            self._kept.keep(node, value, first, lanes)
        with code.when(code.i64("icmp sgt", code.i64("add", first, lanes), self._tile.joined)):
            self._reset_partial_results(phase, first, path)

    def _reset_partial_results(self, phase: int, first: str, path: Path) -> None:
        for node in self._phases.reductions_fed_by(phase):
            if node in path.needed:
                self._partial.reset(node, first)

    def _in_lanes(self, node: Value, at: Vector, order: list[int]) -> str:
        """Spreads a per-tensor or per-block value over a vector, each lane getting its block's."""
        code = self._code
        element = ELEMENT[node.type]
        type = vector(element, at.lanes)
        value = code.splat(element, self._in_blocks(node, at.block, 1), at.lanes)
        if node in self._job.uniform:
            return value
        mask_type = vector("i1", at.lanes)
        for row in range(1, at.blocks):
            of_block = self._kept.recall(node, code.i64("add", at.block, row), 1)
            spread = code.splat(element, of_block, at.lanes)
            in_row = literal("i1", [int(place // SHORTEST_ROW == row) for place in order])
            value = code.let(f"select {mask_type} {in_row}, {type} {spread}, {type} {value}")
        return value

    def _run_vector(self, phase: int, at: Vector, path: Path, bet: Bet | None = None) -> None:
        """Writes one phase's work on one vector: its values, stores, reductions and sums."""
        code, phases, program = self._code, self._phases, self._program
        lanes = at.lanes
        access = self._style.access(code, lanes, at.valid)
        in_tile = code.i64("mul", at.slot, self._style.lanes)
        computed = [node for node in phases.nodes(phase, Level.ELEMENT) if node in path.needed]
        reductions = [node for node in phases.reductions_fed_by(phase) if node in path.needed]
        sums = program.sums if phase == phases.last else {}
        stores = {
            buffer: node
            for buffer, node in program.stores.items()
            if phases.of_store[buffer] == phase and not buffer.per_block
        }

        if self._style.prefetches and at.valid is None:
            for buffer in phases.loads(phase):
                distance = self._job.prefetch_distances.get(buffer)
                prefetch(code, buffer, self._tile.pointer(buffer, at), lanes, distance)

        won = set() if bet is None else {n for n in self._guards if not guards_quotient(n)}
        values: dict[Value, str] = {}

        def fetch(node: Value) -> str:
            """Gets a per-tensor or per-block value, or one that an earlier phase has computed."""
            if node in values:
                return values[node]
            if node.level < Level.ELEMENT:
                values[node] = self._in_lanes(node, at, access.order)
            elif node in phases.carried:
                values[node] = self._kept.recall(node, in_tile, lanes)
            elif node in won:
                values[node] = fetch(node.args[1])  # an earlier pass has won that bet
            else:
                values[node] = compute(code, node, [fetch(arg) for arg in node.args], lanes)
            return values[node]

        args = [arg for node in computed for arg in node.args if arg in path.needed]
        terms = [node.args[0] for node in reductions]
        for node in (*args, *terms, *stores.values(), *sums.values()):
            if node.level < Level.ELEMENT or phases.of[node] < phase:
                fetch(node)
        for node in computed:
            if node in path.decided:
                values[node] = values[node.args[2]]
            elif bet is not None and node in bet:
                values[node] = bet.skip(node, values, lanes, path.needed)
            else:
                values[node] = self._evaluate(node, values, at, access)
            if node in self._kept:
                self._kept.keep(node, values[node], in_tile, lanes)

        def store(buffer: Buffer) -> None:
            source, narrowing = as_store(buffer, stores[buffer])
            if source not in values:  # it belongs to an earlier phase
                source = stores[buffer]
                narrowing = Narrowing()
            access.store(buffer.storage, values[source], self._tile.pointer(buffer, at), narrowing)

        # A guarded loop may take the vector again, so what it would load is stored after the test.
        loaded = phases.loads(phase)
        for buffer in stores:
            if buffer not in loaded:
                store(buffer)
        if bet is not None and phases.has_results(phase):
            with code.when(bet.is_lost(), is_rare=True):
                self._tile.guard_from(at.slot)
                code.leave_loop()
        for buffer in stores:
            if buffer in loaded:
                store(buffer)
        for node in reductions:
            term = access.keep_valid("i32", values[node.args[0]], REDUCTION_IDENTITY[node.op])
            is_unsigned = bet is not None and bet.is_never_negative(node.args[0])
            self._partial.add(node, term, at, access.order, is_unsigned)
        for name, node in sums.items():
            self._add_to_total(name, access.keep_valid("double", values[node], "0.0"), lanes)

    def _evaluate(self, node: Value, values: dict[Value, str], at: Vector, access: Access) -> str:
        """Loads or computes one per-element value, whose arguments are already in `values`."""
        code, tile = self._code, self._tile
        lanes = at.lanes
        if load := as_load(node):
            buffer, shift = load
            return access.load(buffer.storage, tile.pointer(buffer, at), shift)
        if joined := as_joined_load(node):
            return access.load_joined(*(tile.pointer(buffer, at) for buffer in joined))
        if node.op == "from_fp16" and node.args[0].op == "load":
            return access.load_fp16(tile.pointer(node.args[0].attribute, at))
        if node.op == "product":
            buffer = product_buffer(node)
            return access.load(buffer.storage, tile.pointer(buffer, at))
        if node.op == "index":
            first = code.splat("i32", tile.first_index(at), lanes)
            ramp = literal("i32", access.order)
            return code.let(f"add {vector('i32', lanes)} {first}, {ramp}")
        args = [values[arg] for arg in node.args]
        if self._style.target.stops_at_avx2 and is_uniform_shift(node) and at.blocks == 1:
            return shift_in_avx2(code, node, args, lanes)
        return compute(code, node, args, lanes)

    def _add_to_total(self, name: str, term: str, lanes: int) -> None:
        """Takes a vector of terms into a running sum or maximum, lane by lane."""
        code = self._code
        type = vector("double", lanes)
        pointer = self._job.totals[name]
        total = code.load(type, pointer)
        if name in self._program.maxima:
            is_larger = code.let(f"fcmp ogt {type} {term}, {total}")
            mask_type = vector("i1", lanes)
            total = code.let(f"select {mask_type} {is_larger}, {type} {term}, {type} {total}")
        else:
            total = code.let(f"fadd {type} {total}, {term}")
        code.store(type, total, pointer)
