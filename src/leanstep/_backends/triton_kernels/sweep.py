"""Prints a sweep as Triton source.

Each chunk (see `Tables`) goes to one GPU program, which takes `TILE * BLOCK` lanes at a time.
The walk is printed twice, and a chunk takes the vector form if its addresses allow. Deciding in the
kernel keeps a bucket to one launch, and stays right when gradients move.
"""

from leanstep._backends.base import Addressing
from leanstep._backends.shifts import as_load, as_store
from leanstep._backends.triton_kernels import ptx
from leanstep._backends.triton_kernels.expressions import COMBINER, DTYPE, expression, item_dtype
from leanstep._backends.triton_kernels.source import Text, sweep_heading
from leanstep._backends.triton_kernels.walk import SPANS, VECTOR_BITS, Form, Walk, log2, read_tables
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, REDUCTION_IDENTITY, Buffer, Level, Type, Value

_PAIRWISE = {"block_max": "tl.maximum", "block_sum": "add"}


def parts(program: Program) -> int:
    """Into how many parts a segment is cut (see `Form.parts`).

    With two, a thread computes a block's values once for twice as many elements.
    """
    return 2 if any(program.phases.values()) and not program.sums else 1


def sweep_source(program: Program, addressing: Addressing, takes_ptx: bool) -> str:
    text = Text(program)
    vector_form, scalar_form = _forms(program, takes_ptx)
    vector_walk = Walk(text, program, addressing, vector_form)
    scalar_walk = Walk(text, program, addressing, scalar_form)
    distinct_sums = dict.fromkeys(program.sums.values())

    with text.under(sweep_heading(program)):
        read_tables(text, program)
        text.read_uniforms(program)
        if program.skip is not None:
            text.add(f"count = tl.where({text.names[program.skip]}, 0, count)")
        for node in distinct_sums:
            dtype = DTYPE[_kept_terms(program, node).type]
            shape = f"({vector_form.pieces}, {vector_form.piece})"
            text.add(f"sum_{text.names[node]} = tl.full({shape}, 0, {dtype})")
        with text.under(f"if {vector_walk.is_aligned()}:"), vector_walk.tiles():
            _Tile(text, program, vector_walk).print()
        with text.under("else:"), scalar_walk.tiles():
            _Tile(text, program, scalar_walk).print()
        for node in distinct_sums:
            name = text.names[node]
            combiner = "larger" if program.is_maximum(node) else "plus"
            of_rows = f"tl.reduce(tl.reshape(sum_{name}, (TILE, {BLOCK})), 1, {combiner})"
            text.add(f"total_{name} = tl.reduce({of_rows}, 0, {combiner}).to(tl.float64)")
        for position, node in enumerate(program.sums.values()):
            place = f"chunk_sums + chunk * {len(program.sums)} + {position}"
            text.add(f"tl.store({place}, total_{text.names[node]})")
    return str(text)


def _forms(program: Program, takes_ptx: bool) -> tuple[Form, Form]:
    """The form of tiles for chunks that can be read as vectors, and the form for all others."""
    streamed = [buffer for buffer in program.buffers if not buffer.per_block]
    # One count of elements for all buffers, so that no value has to change threads.
    widest = max((buffer.storage.bits for buffer in streamed), default=32)
    most_per_item = max((buffer.elements_per_item for buffer in streamed), default=1)
    piece = max(VECTOR_BITS // max(16, widest), most_per_item)
    pieces = f"TILE * {BLOCK // piece // parts(program)}"
    vector_form = Form(parts(program), pieces, piece, is_aligned=True, takes_ptx=takes_ptx)
    if program.sums:  # the same tile in both forms, so that no address changes the order of a sum
        return vector_form, Form(1, pieces, piece)
    return vector_form, Form(1, "SCALAR_TILE", BLOCK)


def _before_widening(node: Value) -> Value | None:
    """The F32 value that `node` casts to F64, if that is all that it does."""
    is_widened = node.op == "cast" and node.type is Type.F64 and node.args[0].type is Type.F32
    return node.args[0] if is_widened else None


def _kept_terms(program: Program, terms: Value) -> Value:
    """The value to accumulate for `terms`. For a maximum of widened F32s, that is the F32.

    A maximum is exact in F32 too, and consumer GPUs are slow in F64.
    """
    narrow = _before_widening(terms)
    return narrow if narrow is not None and program.is_maximum(terms) else terms


class _Tile:
    """Prints the work on one tile.

    All loads come first. Every other value is printed when it is needed, to save registers.
    """

    def __init__(self, text: Text, program: Program, walk: Walk) -> None:
        self._add = text.add
        self._names = text.names
        self._program = program
        self._walk = walk
        self._form = walk.form
        self._printed: set[tuple[Value, int]] = set()
        """The pairs of a value and a part that have been printed."""
        self._depths: dict[Value, int] = {}
        """The length of the longest chain of per-element operations that leads to each value."""
        self._from_index: set[Value] = set()
        """The values whose only per-element input is the element's index."""
        for node in program.nodes:
            if node.level is not Level.ELEMENT:
                continue
            args = [arg for arg in node.args if arg.level is Level.ELEMENT]
            self._depths[node] = 1 + max((self._depths[arg] for arg in args), default=0)
            if node.op == "index" or (args and self._from_index.issuperset(args)):
                self._from_index.add(node)

    def print(self) -> None:
        program = self._program
        all_parts = range(self._form.parts)
        for part in all_parts:
            self._print_loads(part)
        if program.blocked and program.stores:
            # Several threads read each scale or packed byte, and only one of them writes it.
            self._add("tl.debug_barrier()")
        for phase in range(max(program.phases.values()) + 1):
            if self._form.takes_ptx:  # rounding noise is cheaper to compute again than to keep
                self._printed -= {(node, part) for node in self._from_index for part in all_parts}
            for part in all_parts:
                self._print_phase(phase, part)
        for node in dict.fromkeys(program.sums.values()):
            self._accumulate(node)

    def _print_loads(self, part: int) -> None:
        for node in self._program.nodes:
            if node.op == "product":
                self._value(node, part)
            elif node.op == "load" and (part == 0 or not node.attribute.per_block):
                loaded = self._walk.load(node.attribute, part)
                self._add(f"{self._items(node.attribute, part)} = {loaded}")

    def _print_phase(self, phase: int, part: int) -> None:
        """Prints the phase's stores, and its terms of the reductions that the next phase needs."""
        program = self._program
        for buffer, node in program.stores.items():
            if program.phases[node] == phase and (part == 0 or not buffer.per_block):
                self._store(buffer, node, part)
        for node in program.nodes:
            if node.op in REDUCTION_IDENTITY and program.phases[node] == phase + 1:
                self._reduce_piece(node, part)

    def _accumulate(self, node: Value) -> None:
        """Take the tile's terms into the running sum or maximum."""
        total = f"sum_{self._names[node]}"

        def in_row(terms: Value) -> str:
            return f"tl.where(inside1_0, {self._value(terms, 0)}, 0.0)"

        is_square = node.op == "mul" and node.args[0] is node.args[1]
        root = _before_widening(node.args[0]) if is_square else None
        if self._program.is_maximum(node):
            self._add(f"{total} = tl.maximum({total}, {in_row(_kept_terms(self._program, node))})")
        elif root is not None and self._form.takes_ptx:
            self._add(f"{total} = {ptx.plus_square(total, in_row(root))}")
        else:
            self._add(f"{total} += {in_row(node)}")

    def _items(self, buffer: Buffer, part: int) -> str:
        return f"loaded{self._program.buffers.index(buffer)}_{part}"

    def _value(self, node: Value, part: int) -> str:
        """Returns the value's name, after printing it and its arguments if they are not yet."""
        name = self._names[node]
        if node.level is Level.ELEMENT:
            name += f"_{part}"
        else:
            part = 0  # all parts share the value
        if node.level > Level.TENSOR and (node, part) not in self._printed:
            self._printed.add((node, part))
            self._add(f"{name} = {self._evaluate(node, part)}")
        return name

    def _evaluate(self, node: Value, part: int) -> str:
        form = self._form
        if load := as_load(node):
            buffer, shift = load
            if self._shuffles(buffer):
                return ptx.widened(self._items(buffer, part), buffer.storage, shift)
        if node.op == "load":
            return self._widen(node.attribute, part)
        if node.op == "product":
            return self._walk.product(node.attribute, part)
        if node.op == "index":
            return self._walk.index(part)
        if node.op in REDUCTION_IDENTITY:
            return self._reduce_segment(node)
        # The deepest argument is printed first, so that fewer values wait in registers.
        for arg in sorted(node.args, key=lambda arg: -self._depths.get(arg, 0)):
            self._value(arg, part)
        args = [self._value(arg, part) for arg in node.args]
        if form.takes_ptx and node.level is Level.ELEMENT:
            if node.type is Type.F32 and node.op in ptx.ROUNDED:
                return ptx.rounded(node.op, args, form.piece)
            if node.op == "shl" and node.args[1].level is Level.BLOCK:
                # Unlike a shift, a multiplication fuses with the addition that follows.
                return f"mul({args[0]}, {form.pinned(f'1 << {args[1]}')})"
        return expression(node, args)

    def _shuffles(self, buffer: Buffer) -> bool:
        """Whether PTX widens and narrows the buffer's items."""
        is_narrow = buffer.storage.bits in (8, 16) and not buffer.per_block
        return self._form.takes_ptx and is_narrow and self._form.vector_bytes(buffer) >= 4

    def _widen(self, buffer: Buffer, part: int) -> str:
        value = f"{self._items(buffer, part)}.to({DTYPE[buffer.storage.loads_as]})"
        if buffer.elements_per_item == 1 or buffer.per_block:
            return value
        fields = f"({value}[:, :, None] >> {_shifts(buffer)}) & {(1 << buffer.storage.bits) - 1}"
        return f"tl.reshape({fields}, ({self._form.pieces}, {self._form.piece}))"

    def _store(self, buffer: Buffer, node: Value, part: int) -> None:
        form = self._form
        count = buffer.elements_per_item
        if self._shuffles(buffer) and node.level is Level.ELEMENT:
            node, narrowing = as_store(buffer, node)
            value = ptx.narrowed(self._value(node, part), buffer.storage, narrowing)
        else:
            value = self._value(node, part)
        if count > 1 and not buffer.per_block:
            fields = f"{value} & {(1 << buffer.storage.bits) - 1}"
            if not form.is_aligned:
                fields = f"tl.where(inside1_{part}, {fields}, 0)"
            grouped = f"tl.reshape({fields}, ({form.pieces}, {form.piece // count}, {count}))"
            value = f"tl.reduce({grouped} << {_shifts(buffer)}, 2, plus)"
        self._walk.store(buffer, part, f"{value}.to({item_dtype(buffer.storage)})")

    def _reduce_piece(self, node: Value, part: int) -> None:
        """Reduces each piece of a part, and combines the result with those of earlier parts."""
        name = self._names[node]
        terms = self._value(node.args[0], part)
        inside = f"inside1_{part}"
        combiner = COMBINER[node.op]
        identity = REDUCTION_IDENTITY[node.op]
        if self._form.is_aligned:
            reduced = f"tl.where({inside}, tl.reduce({terms}, 1, {combiner})[:, None], {identity})"
        else:
            reduced = f"tl.reduce(tl.where({inside}, {terms}, {identity}), 1, {combiner})[:, None]"
        reduced = self._form.pinned(reduced)
        if part == 0:
            self._add(f"{name} = {reduced}")
        else:
            self._add(f"{name} = {_PAIRWISE[node.op]}({name}, {reduced})")

    def _reduce_segment(self, node: Value) -> str:
        """Combines the pieces' results in ever longer runs, until each has its whole segment's."""
        name = self._names[node]
        part_count, pieces, piece = self._form.parts, self._form.pieces, self._form.piece
        for level in range(log2(BLOCK // (part_count * piece))):
            run = 1 << level
            shape = f"({pieces} // {2 * run}, 2, {run})"
            pairs = f"tl.reduce(tl.reshape({name}, {shape}), 1, {COMBINER[node.op]})[:, None, :]"
            wider = f"tl.reshape(tl.broadcast_to({pairs}, {shape}), ({pieces}, 1))"
            if run * part_count * piece >= SPANS[0]:
                wider = f"tl.where(shift > {level}, {wider}, {name})"
            self._add(f"{name} = {wider}")
        return name


def _shifts(buffer: Buffer) -> str:
    """An expression for the bit position of each field within one of a packed buffer's items."""
    return f"(tl.arange(0, {buffer.elements_per_item}) * {buffer.storage.bits})[None, None, :]"
