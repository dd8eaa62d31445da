"""Prints a program as Triton source.

`uniforms` computes what is the same for a whole job: that is float64 work, done once and not in
every thread. It is all of a control program. `sweep` gives each chunk (see `Tables`) to one GPU
program, which walks it in *tiles* of `TILE * BLOCK` lanes. `add_chunks` adds up each job's
sums in a fixed order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from leanstep._backends.base import Addressing
from leanstep._backends.table import Column, columns, table_width
from leanstep._backends.triton_kernels.expressions import (
    COMBINER,
    DTYPE,
    expression,
    item_dtype,
    pointer,
)
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, REDUCTION_IDENTITY, Buffer, Level, Type, Value, Variable

JOBS_PER_PROGRAM = 128
SPANS = (16, 32, 64, BLOCK)
"""A segment takes the lanes of the first of these that holds its row, or of the last."""

_MOST_SEGMENTS = 1 << 14  # more than any chunk has
_VECTOR_BITS = 128
_SLOT_DTYPE = DTYPE | {Type.BOOL: "tl.int32"}

ADD_CHUNKS = """
def add_chunks(chunk_sums, bounds, places, scalars):
    job, position, width = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first, stop = tl.load(bounds + job), tl.load(bounds + job + 1)
    total = tl.full((1024,), 0, tl.float64)
    while first < stop:
        chunk = first + tl.arange(0, 1024)
        total += tl.load(chunk_sums + chunk * width + position, mask=chunk < stop, other=0.0)
        first += 1024
    place = tl.load(places + job.to(tl.int64) * width + position)
    tl.store(scalars + place, tl.reduce(total, 0, plus))
"""


def uniform_values(program: Program) -> list[Value]:
    """The per-tensor values that `uniforms` leaves for `sweep`, each in an 8-byte slot."""
    used = [arg for node in program.nodes if node.level > Level.TENSOR for arg in node.args]
    used += program.elementwise_results
    if program.skip is not None:
        used.append(program.skip)
    return [value for value in dict.fromkeys(used) if value.level is Level.TENSOR]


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
            value = f"{text.names[node]}.to(tl.{'float64' if isinstance(key, str) else key.dtype})"
            text.add(f"tl.store({_pointer_to(program, key)}, {value}, mask=exists)")
    return str(text)


def _pointer_to(program: Program, key: str | Variable) -> str:
    field = f"jobs + job * {table_width(program)} + {columns(program)[key]}"
    entry = f"tl.load({field}, mask=exists, other=0)"
    return f"scalars + {entry}" if isinstance(key, str) else pointer(entry, f"tl.{key.dtype}")


def sweep_source(program: Program, addressing: Addressing) -> str:
    return str(_Sweep(program, addressing))


class _Form(NamedTuple):
    """The shape of a walk's tiles."""

    pieces: str
    piece: int
    is_aligned: bool
    """Whether each piece is one vector, which lies in its row as a whole or not at all."""


class Text:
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
        """Constants, and what `uniforms` has left for `job`."""
        for node in program.nodes:
            if node.level is Level.CONSTANT:
                self.compute(node)
        values = uniform_values(program)
        self.add(f"own_slots = slots + job * {len(values)}")
        for slot, node in enumerate(values):
            loaded = f"tl.load({pointer(f'own_slots + {slot}', _SLOT_DTYPE[node.type])})"
            self.assign(node, f"{loaded} != 0" if node.type is Type.BOOL else loaded)


class _Sweep(Text):
    """The walk is printed twice, and each chunk takes the vector form if its addresses allow.

    Deciding in the kernel keeps a bucket to one launch, and stays right when gradients move.

    A tile has the shape (pieces, elements of a piece). In the vector form a piece is what one
    thread loads at once, and a segment takes only as many as its row needs, rounded up to a power
    of two. So short rows leave no thread idle.
    """

    def __init__(self, program: Program, addressing: Addressing) -> None:
        super().__init__(program)
        self._program, self._compact = program, addressing.compact
        self._transposed = addressing.transposed_buffers(program)
        self._numbers = {buffer: number for number, buffer in enumerate(program.buffers)}
        self._streamed = [buffer for buffer in program.buffers if not buffer.per_block]
        # One count of elements for all buffers, so that no value has to change threads.
        widest = max((buffer.storage.bits for buffer in self._streamed), default=32)
        packed = (buffer.elements_per_item for buffer in self._streamed)
        self._vector = vector = max(_VECTOR_BITS // max(16, widest), *packed, 1)

        heading = "chunks, jobs, slots, chunk_sums, TILE: tl.constexpr, SCALAR_TILE: tl.constexpr"
        with self.under(f"def sweep({heading}):"):
            self._read_tables()
            pieces = f"TILE * {BLOCK // vector}"
            for node in dict.fromkeys(program.sums.values()):
                self.add(f"sum_{self.names[node]} = tl.full(({pieces}, {vector}), 0, tl.float64)")
            with self.under(f"if {self._aligned()}:"):
                self._walk(_Form(pieces, vector, is_aligned=True))
            with self.under("else:"):
                # Sums keep their tile, so that their order does not depend on an address.
                shape = (pieces, vector) if program.sums else ("SCALAR_TILE", BLOCK)
                self._walk(_Form(*shape, is_aligned=False))
            for position, node in enumerate(program.sums.values()):
                terms = f"tl.reshape(sum_{self.names[node]}, (TILE, {BLOCK}))"
                place = f"chunk_sums + chunk * {len(program.sums)} + {position}"
                self.add(f"tl.store({place}, tl.reduce(tl.reduce({terms}, 1, plus), 0, plus))")

    def _read_tables(self) -> None:
        program = self._program
        self.add("chunk = tl.program_id(0).to(tl.int64)")
        self.add("entry = chunks + chunk * 3")
        self.add("job, first = tl.load(entry), tl.load(entry + 1)")
        self.add("count = tl.load(entry + 2).to(tl.int32)")
        self.add(f"fields = jobs + job * {table_width(program)}")
        for column in Column:
            self.add(f"{column.name.lower()} = tl.load(fields + {column.value})")
        for buffer, number in self._numbers.items():
            self.add(f"address{number} = tl.load(fields + {columns(program)[buffer]})")
        for number, factors in enumerate(program.factors):
            self.add(f"factors{number} = tl.load(fields + {columns(program)[factors]})")
        self.add(f"per_row = (row_length + {BLOCK - 1}) >> {_log2(BLOCK)}")
        self.add("first_row = first // per_row")
        self.add("first_segment = (first - first_row * per_row).to(tl.int32)")
        self.add(f"first_column = first_segment.to(tl.int64) * {BLOCK}")
        # A chunk meets only the end of a very long row. So a product can stand for the division.
        self.add(f"divisor = tl.minimum(per_row, {_MOST_SEGMENTS})")
        self.add("lead = first_segment - (per_row - divisor).to(tl.int32)")
        self.add(f"reciprocal = (({2**31 - 1} + divisor) // divisor).to(tl.uint32)")
        doublings = " + ".join(f"(row_length > {span}).to(tl.int32)" for span in SPANS[:-1])
        self.add(f"log_span = {_log2(SPANS[0])} + {doublings}")

        self.read_uniforms(program)
        if program.skip is not None:
            self.add(f"count = tl.where({self.names[program.skip]}, 0, count)")

    def _vector_bytes(self, buffer: Buffer) -> int:
        return min(self._vector * buffer.storage.bits, _VECTOR_BITS) // 8

    def _aligned(self) -> str:
        """Whether every vector of the chunk is aligned, and none hangs over the end of a row."""
        stray = [
            f"(address{self._numbers[buffer]} & {self._vector_bytes(buffer) - 1})"
            for buffer in self._streamed
        ]
        stray += ["(height - 1)"] * bool(self._transposed)
        if self._program.factors:  # a vector must lie in one row of the matrices, too
            stray += [f"(factors{n} & 15)" for n in range(len(self._program.factors))]
            stray += ["(columns_at & 3)", f"((factor_width | origin) & {max(4, self._vector) - 1})"]
        even_rows = f"(row_length & {self._vector - 1}) == 0"
        if self._compact:
            fits = even_rows
        else:  # so that in a long vector of odd length only the last chunk is slow
            fits = f"({even_rows}) | ((first + count) * {BLOCK} <= row_length)"
        return f"(({' | '.join(stray) or 0}) == 0) & ({fits})"

    def _walk(self, form: _Form) -> None:
        program = self._program
        self.add(f"shift = log_span - {_log2(form.piece)}" if form.piece < BLOCK else "shift = 0")
        self.add(f"last_length = (row_length - (per_row - 1) * {BLOCK}).to(tl.int32)")
        for buffer, number in self._numbers.items():
            base = pointer(f"address{number}", item_dtype(buffer.storage))
            width, column = (_in_items(x, buffer) for x in ("row_length", "first_column"))
            start = f"first_row * {width} + {column}"
            if buffer in self._transposed and not form.is_aligned:
                self._start_transposed(start)
            elif not self._is_listed(buffer):
                base = f"{base} + ({start})"
            self.add(f"base{number} = {base}")
        if program.factors:
            self._start_factors()
        self.add("done = tl.full((), 0, tl.int32)")
        with self.under("while done < (count << shift):"):
            self._locate(form)
            if program.factors:
                self._locate_factors(form)
            for node in program.nodes:
                if node.op == "load":
                    self._load(node, form)
            if program.blocked and program.stores:
                # Several threads read each scale or packed byte, and only one of them writes it.
                self.add("tl.debug_barrier()")
            for node in program.nodes:
                if node.level > Level.TENSOR and node.op != "load":
                    self._evaluate(node, form)
            for buffer, node in program.stores.items():
                self._store(buffer, self.names[node], form)
            for name in map(self.names.get, dict.fromkeys(program.sums.values())):
                self.add(f"sum_{name} += tl.where(inside1, {name}, 0.0)")
            self.add(f"done += {form.pieces}")

    def _is_listed(self, buffer: Buffer) -> bool:
        return bool(self._compact) and buffer.name not in self._compact

    def _locate(self, form: _Form) -> None:
        """Name where the tile lies: `insideN` and `at` are for items of N elements.

        Offsets count from the chunk's start, in 32 bits. Their terms may wrap, but they do not.
        """
        self.add(f"piece = done + tl.arange(0, {form.pieces})[:, None]")
        self.add("number = piece >> shift")
        self.add(f"within = (piece - (number << shift)) * {form.piece}")
        self.add("exists = number < count")
        self.add("ahead = tl.maximum(number + lead, 0).to(tl.uint32)")
        self.add("rows_on = tl.umulhi(ahead << 1, reciprocal).to(tl.int32)")
        self.add("segments_on = number - rows_on * per_row.to(tl.int32)")
        self.add("is_last = first_segment + segments_on + 1 == per_row.to(tl.int32)")
        self.add(f"left = tl.where(exists, tl.where(is_last, last_length, {BLOCK}) - within, 0)")
        self.add(f"columns_on = add(mul(segments_on, {BLOCK}), within)")
        self.add(f"inside{BLOCK} = exists")
        if self._compact:
            ids = f"{pointer('row_ids', 'tl.int64')} + first_row + rows_on"
            self.add(f"listed_row = tl.load({ids}, mask=exists, other=0)")
        for count in sorted({1, *(buffer.elements_per_item for buffer in self._streamed)}):
            self.add(f"items{count} = tl.arange(0, {form.piece // count})[None, :]")
            first = "0" if form.is_aligned else f"items{count} * {count}"
            self.add(f"inside{count} = {first} < left")
        for buffer, number in self._numbers.items():
            count, width = buffer.elements_per_item, _in_items("row_length", buffer)
            if self._is_listed(buffer):
                column = f"((first_segment + segments_on).to(tl.int64) * {BLOCK} + within)"
                offset = f"listed_row * {width} + ({column} >> {_log2(count)})"
            elif buffer.per_block:
                offset = "number"
            else:
                column = f"add(mul(segments_on, {BLOCK // count}), within >> {_log2(count)})"
                offset = f"add(mul(rows_on, {width}.to(tl.int32)), {column})"
            if buffer.per_block:
                self.add(f"at{number} = base{number} + ({offset})")
            elif form.is_aligned:
                size = self._vector_bytes(buffer)
                start = f"tl.multiple_of(base{number} + ({offset}), [{size}, {size}])"
                self.add(f"at{number} = {start} + items{count}")
            elif buffer in self._transposed:
                self.add(f"at{number} = base{number} + ({self._transpose(f'{offset} + items1')})")
            else:
                self.add(f"at{number} = base{number} + ({offset} + items{count})")

    def _start_transposed(self, start: str) -> None:
        self.add(f"first_line = ({start}) // width")
        self.add(f"first_across = ({start} - first_line * width).to(tl.uint32)")
        self.add("first_down = (first_line % height).to(tl.uint32)")

    def _transpose(self, offset: str) -> str:
        """Where an element is, from the job's start, in matrices that lie column after column."""
        self.add(f"across = first_across + ({offset}).to(tl.uint32)")
        self.add("lines_on = across // width.to(tl.uint32)")
        self.add("down = (first_down + lines_on) % height.to(tl.uint32)")
        self.add("across -= lines_on * width.to(tl.uint32)")
        return "(first_line + lines_on - down) * width + across * height + down"

    def _start_factors(self) -> None:
        self.add("position = origin + first_row * row_length + first_column")
        self.add("factor_row = position // factor_width")
        self.add("factor_column = (position - factor_row * factor_width).to(tl.uint32)")
        self.add("factor_matrix = factor_row // factor_height")
        self.add("row_in_matrix = (factor_row - factor_matrix * factor_height).to(tl.uint32)")

    def _locate_factors(self, form: _Form) -> None:
        """Name the items of each element's row and column, or of each vector's first element."""
        offset = "add(mul(rows_on, row_length.to(tl.int32)), columns_on)"
        offset += "" if form.is_aligned else " + items1"
        self.add(f"column_on = factor_column + ({offset}).to(tl.uint32)")
        self.add("row_on = column_on // factor_width.to(tl.uint32)")
        self.add("matrix_on = (row_in_matrix + row_on) // factor_height.to(tl.uint32)")
        self.add("row_item = factor_row + row_on")
        self.add("column_item = columns_at + (factor_matrix + matrix_on - row_on) * factor_width")
        self.add("column_item += column_on")

    def _product(self, node: Value, form: _Form) -> None:
        base = pointer(f"factors{self._program.factors.index(node.attribute)}", "tl.float32")
        column = f"{base} + column_item"
        if form.is_aligned:
            size = min(16, 4 * form.piece)
            column = f"tl.multiple_of({column}, [{size}, {size}]) + items1"
        loads = (f"tl.load({x}, mask=inside1, other=0)" for x in (f"{base} + row_item", column))
        self.assign(node, " * ".join(loads))

    def _load(self, node: Value, form: _Form) -> None:
        buffer: Buffer = node.attribute
        count, bits = buffer.elements_per_item, buffer.storage.bits
        loaded = f"tl.load(at{self._numbers[buffer]}, mask=inside{count}, other=0)"
        value = f"{loaded}.to({DTYPE[node.type]})"
        if count > 1 and not buffer.per_block:
            fields = f"({value}[:, :, None] >> {_shifts(buffer)}) & {(1 << bits) - 1}"
            value = f"tl.reshape({fields}, ({form.pieces}, {form.piece}))"
        self.assign(node, value)

    def _evaluate(self, node: Value, form: _Form) -> None:
        if node.op == "index":
            row = "listed_row" if self._compact else "first_row + rows_on"
            start = f"mul(({row}).to(tl.int32), index_pitch.to(tl.int32))"
            column = "add((first_index + first_column).to(tl.int32), columns_on)"
            self.assign(node, f"add(add({start}, {column}), items1)")
        elif node.op == "product":
            self._product(node, form)
        elif node.op in REDUCTION_IDENTITY:
            self._reduce(node, form)
        else:
            self.compute(node)

    def _reduce(self, node: Value, form: _Form) -> None:
        """Over each piece, and then over ever larger runs of pieces, as far as a segment goes."""
        name, terms = self.names[node], self.names[node.args[0]]
        combiner, identity = COMBINER[node.op], REDUCTION_IDENTITY[node.op]
        if form.is_aligned:
            self.assign(
                node, f"tl.where(inside1, tl.reduce({terms}, 1, {combiner})[:, None], {identity})"
            )
        else:
            self.assign(
                node, f"tl.reduce(tl.where(inside1, {terms}, {identity}), 1, {combiner})[:, None]"
            )
        for level in range(_log2(BLOCK // form.piece)):
            run = 1 << level
            shape = f"({form.pieces} // {2 * run}, 2, {run})"
            pairs = f"tl.reduce(tl.reshape({name}, {shape}), 1, {combiner})[:, None, :]"
            wider = f"tl.reshape(tl.broadcast_to({pairs}, {shape}), ({form.pieces}, 1))"
            is_certain = run * form.piece < SPANS[0]
            self.assign(
                node, wider if is_certain else f"tl.where(shift > {level}, {wider}, {name})"
            )

    def _store(self, buffer: Buffer, value: str, form: _Form) -> None:
        count, bits = buffer.elements_per_item, buffer.storage.bits
        if count > 1 and not buffer.per_block:
            fields = f"{value} & {(1 << bits) - 1}"
            fields = fields if form.is_aligned else f"tl.where(inside1, {fields}, 0)"
            grouped = f"tl.reshape({fields}, ({form.pieces}, {form.piece // count}, {count}))"
            value = f"tl.reduce({grouped} << {_shifts(buffer)}, 2, plus)"
        value = f"{value}.to({item_dtype(buffer.storage)})"
        mask = "exists & (within == 0)" if buffer.per_block else f"inside{count}"
        self.add(f"tl.store(at{self._numbers[buffer]}, {value}, mask={mask})")


def _in_items(elements: str, buffer: Buffer) -> str:
    """How many of a buffer's items hold so many elements."""
    count = buffer.elements_per_item
    return elements if count == 1 else f"(({elements} + {count - 1}) >> {_log2(count)})"


def _shifts(buffer: Buffer) -> str:
    return f"(tl.arange(0, {buffer.elements_per_item}) * {buffer.storage.bits})[None, None, :]"


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
