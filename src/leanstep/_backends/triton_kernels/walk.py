"""Prints where a chunk's tiles lie in a job's buffers.

A tile's values have the shape (pieces, elements of a piece). In the vector form a piece is what one
thread loads at once, and a segment takes only as many as its row needs, rounded up to a power of
two. So short rows leave no thread idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from leanstep._backends.base import Addressing
from leanstep._backends.table import Column, columns, table_width
from leanstep._backends.triton_kernels import ptx
from leanstep._backends.triton_kernels.expressions import item_dtype, pointer
from leanstep._backends.triton_kernels.source import Text
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._ir.values import BLOCK, Buffer, Factors

SPANS = (16, 32, 64, BLOCK)
"""A segment takes the lanes of the first of these that holds its row, or of the last."""
VECTOR_BITS = 128

_MOST_SEGMENTS = 1 << 14  # more than any chunk has


class Form(NamedTuple):
    """The shape of a walk's tiles."""

    parts: int
    """A segment is cut into this many equal parts, and a thread takes a piece from each."""
    pieces: str
    """An expression for the number of pieces in a tile."""
    piece: int
    """The number of elements in a piece."""
    is_aligned: bool = False
    """Whether each piece is one vector, which is either all inside its row or all outside."""
    takes_ptx: bool = False

    def start(self, part: int, elements_per_item: int = 1) -> str:
        """An expression for how many items lie between the first part and this one."""
        return f"({part * self.piece // elements_per_item} << shift)" if part else "0"

    def vector_bytes(self, buffer: Buffer) -> int:
        return min(self.piece * buffer.storage.bits, VECTOR_BITS) // 8

    def pinned(self, value: str) -> str:
        """Makes LLVM compute `value` at this point, if the form has several parts.

        Left to choose, LLVM would hold the values of all parts in registers at once.
        """
        return ptx.pinned(value) if self.takes_ptx and self.parts > 1 else value


def read_tables(text: Text, program: Program) -> None:
    """Prints code that loads the fields of the chunk and of its job into variables."""
    text.add("chunk = tl.program_id(0).to(tl.int64)")
    text.add("entry = chunks + chunk * 3")
    text.add("job, first = tl.load(entry), tl.load(entry + 1)")
    text.add("count = tl.load(entry + 2).to(tl.int32)")
    text.add(f"fields = jobs + job * {table_width(program)}")
    for column in Column:
        text.add(f"{column.name.lower()} = tl.load(fields + {column.value})")
    for number, buffer in enumerate(program.buffers):
        text.add(f"address{number} = tl.load(fields + {columns(program)[buffer]}) + moved{number}")
    for number, factors in enumerate(program.factors):
        text.add(f"factors{number} = tl.load(fields + {columns(program)[factors]})")
    text.add(f"per_row = (row_length + {BLOCK - 1}) >> {log2(BLOCK)}")
    text.add("first_row = first // per_row")
    text.add("first_segment = (first - first_row * per_row).to(tl.int32)")
    text.add(f"first_column = first_segment.to(tl.int64) * {BLOCK}")
    # A chunk reaches only the last segments of a very long row, so the divisor can be capped. A
    # multiplication by its reciprocal then replaces the division of segments into rows.
    text.add(f"divisor = tl.minimum(per_row, {_MOST_SEGMENTS})")
    text.add("lead = first_segment - (per_row - divisor).to(tl.int32)")
    text.add(f"reciprocal = (({2**31 - 1} + divisor) // divisor).to(tl.uint32)")
    doublings = " + ".join(f"(row_length > {span}).to(tl.int32)" for span in SPANS[:-1])
    text.add(f"log_span = {log2(SPANS[0])} + {doublings}")


class Walk:
    """Prints the loop over a chunk's tiles in one form, and the loads and stores within it."""

    def __init__(self, text: Text, program: Program, addressing: Addressing, form: Form) -> None:
        self.form = form
        self._add = text.add
        self._under = text.under
        self._program = program
        self._compact = addressing.compact
        self._transposed = addressing.transposed_buffers(program)
        self._numbers = {buffer: number for number, buffer in enumerate(program.buffers)}
        self._streamed = [buffer for buffer in program.buffers if not buffer.per_block]

    def is_aligned(self) -> str:
        """A condition: every vector of the chunk is aligned, and none hangs over a row's end."""
        vector = self.form.piece
        stray = [
            f"(address{self._numbers[buffer]} & {self.form.vector_bytes(buffer) - 1})"
            for buffer in self._streamed
        ]
        if self._transposed:
            stray.append("(height - 1)")
        if self._program.factors:  # a vector must lie in one row of the matrices, too
            stray += [f"(factors{n} & 15)" for n in range(len(self._program.factors))]
            stray += ["(columns_at & 3)", f"((factor_width | origin) & {max(4, vector) - 1})"]
        even_rows = f"(row_length & {vector - 1}) == 0"
        if self._compact:
            fits = even_rows
        else:  # so that in a long vector of odd length only the last chunk is slow
            fits = f"({even_rows}) | ((first + count) * {BLOCK} <= row_length)"
        stray_bits = " | ".join(stray) if stray else "0"
        return f"(({stray_bits}) == 0) & ({fits})"

    @contextmanager
    def tiles(self) -> Iterator[None]:
        """Prints the loop over the tiles. What the caller prints meanwhile is the loop's body.

        In the kernel, `shift` is the base-2 logarithm of the number of pieces in a part of a
        segment.
        """
        add, form = self._add, self.form
        taken = form.parts * form.piece
        add(f"shift = log_span - {log2(taken)}" if taken < BLOCK else "shift = 0")
        add(f"last_length = (row_length - (per_row - 1) * {BLOCK}).to(tl.int32)")
        for buffer, number in self._numbers.items():
            base = pointer(f"address{number}", item_dtype(buffer.storage))
            width = _in_items("row_length", buffer)
            column = _in_items("first_column", buffer)
            start = f"first_row * {width} + {column}"
            if buffer in self._transposed and not form.is_aligned:
                self._start_transposed(start)
            elif not self._is_listed(buffer):
                base = f"{base} + ({start})"
            add(f"base{number} = {base}")
        if self._program.factors:
            self._start_factors()
        add("done = tl.full((), 0, tl.int32)")
        with self._under("while done < (count << shift):"):
            self._locate()
            yield
            add(f"done += {form.pieces}")

    def load(self, buffer: Buffer, part: int) -> str:
        mask = "exists" if buffer.per_block else f"inside{buffer.elements_per_item}_{part}"
        at = self._address(buffer, part, f"offset{self._numbers[buffer]}")
        other = 0
        if buffer.name == GRAD:
            # An ordinary gradient keeps lanes beyond a row on the fast path of division and root.
            other = 0x3C00 if buffer.storage.bits == 16 else 1
        return f"tl.load({at}, mask={mask}, other={other})"

    def store(self, buffer: Buffer, part: int, items: str) -> None:
        offset = f"offset{self._numbers[buffer]}"
        count = buffer.elements_per_item
        if not self._is_listed(buffer):  # computing an address again saves its two registers
            offset = self.form.pinned(offset)
        mask = "exists & (within == 0)" if buffer.per_block else f"inside{count}_{part}"
        self._add(f"tl.store({self._address(buffer, part, offset)}, {items}, mask={mask})")

    def index(self, part: int) -> str:
        return f"add(add({self.form.pinned('index')}, {self.form.start(part)}), items1)"

    def product(self, factors: Factors, part: int) -> str:
        """An expression for each element's row factor times its column factor.

        It first prints code that finds the row and column of each element, or of each vector's
        first.
        """
        add, form = self._add, self.form
        offset = f"add(mul(rows_on, row_length.to(tl.int32)), columns_on + {form.start(part)})"
        if not form.is_aligned:
            offset += " + items1"
        add(f"column_on = factor_column + ({offset}).to(tl.uint32)")
        add("row_on = column_on // factor_width.to(tl.uint32)")
        add("matrix_on = (row_in_matrix + row_on) // factor_height.to(tl.uint32)")
        add("row_item = factor_row + row_on")
        add("column_item = columns_at + (factor_matrix + matrix_on - row_on) * factor_width")
        add("column_item += column_on")
        base = pointer(f"factors{self._program.factors.index(factors)}", "tl.float32")
        column = f"{base} + column_item"
        if form.is_aligned:
            size = min(16, 4 * form.piece)
            column = f"tl.multiple_of({column}, [{size}, {size}]) + items1"
        places = f"{base} + row_item", column
        return " * ".join(f"tl.load({at}, mask=inside1_{part}, other=0)" for at in places)

    def _is_listed(self, buffer: Buffer) -> bool:
        """Whether the buffer holds all rows, of which the job visits those that `row_ids` lists."""
        return bool(self._compact) and buffer.name not in self._compact

    def _locate(self) -> None:
        """Prints the masks of the tile's parts, and the offsets of its first part.

        The mask `insideN_P` is for items of N elements in part P. Offsets count from the chunk's
        start, in 32 bits. The terms of an offset may overflow, but their sum fits.
        """
        add, form = self._add, self.form
        add(f"piece = {form.pinned(f'done + tl.arange(0, {form.pieces})[:, None]')}")
        add("number = piece >> shift")
        add(f"within = (piece - (number << shift)) * {form.piece}")
        add("exists = number < count")
        add("ahead = tl.maximum(number + lead, 0).to(tl.uint32)")
        add("rows_on = tl.umulhi(ahead << 1, reciprocal).to(tl.int32)")
        add("segments_on = number - rows_on * per_row.to(tl.int32)")
        add("is_last = first_segment + segments_on + 1 == per_row.to(tl.int32)")
        add(f"left = tl.where(exists, tl.where(is_last, last_length, {BLOCK}) - within, 0)")
        add(f"columns_on = add(mul(segments_on, {BLOCK}), within)")
        row = "first_row + rows_on"
        if self._compact:
            ids = pointer("row_ids", "tl.int64")
            add(f"listed_row = tl.load({ids} + {row}, mask=exists, other=0)")
            row = "listed_row"
        start = f"mul(({row}).to(tl.int32), index_pitch.to(tl.int32))"
        add(f"index = add(add({start}, (first_index + first_column).to(tl.int32)), columns_on)")
        for count in sorted({1, *(buffer.elements_per_item for buffer in self._streamed)}):
            add(f"items{count} = tl.arange(0, {form.piece // count})[None, :]")
            for part in range(form.parts):
                first = form.start(part) if form.is_aligned else f"items{count} * {count}"
                add(f"inside{count}_{part} = {first} < left")
        for buffer, number in self._numbers.items():
            add(f"offset{number} = {self._offset(buffer)}")

    def _offset(self, buffer: Buffer) -> str:
        """An expression for where the tile's first part lies in a buffer, in items."""
        count = buffer.elements_per_item
        width = _in_items("row_length", buffer)
        if self._is_listed(buffer):
            column = f"((first_segment + segments_on).to(tl.int64) * {BLOCK} + within)"
            offset = f"listed_row * {width} + ({column} >> {log2(count)})"
        elif buffer.per_block:
            offset = "number"
        else:
            column = f"add(mul(segments_on, {BLOCK // count}), within >> {log2(count)})"
            offset = f"add(mul(rows_on, {width}.to(tl.int32)), {column})"
        if buffer.per_block or self.form.is_aligned:
            return offset
        offset = f"{offset} + items{count}"
        return self._transpose(offset) if buffer in self._transposed else offset

    def _address(self, buffer: Buffer, part: int, offset: str) -> str:
        form = self.form
        base = f"base{self._numbers[buffer]}"
        count = buffer.elements_per_item
        if form.is_aligned and not self._is_listed(buffer):
            offset = f"{offset}.to(tl.uint32)"
        if buffer.per_block or not form.is_aligned:
            return f"{base} + {offset}"
        start = f"{base} + {form.start(part, count)} + {offset}"
        return f"tl.multiple_of({start}, {[form.vector_bytes(buffer)] * 2}) + items{count}"

    def _start_transposed(self, start: str) -> None:
        self._add(f"first_line = ({start}) // width")
        self._add(f"first_across = ({start} - first_line * width).to(tl.uint32)")
        self._add("first_down = (first_line % height).to(tl.uint32)")

    def _transpose(self, offset: str) -> str:
        """Turns a row-major offset from the chunk's start into a transposed one from the job's.

        A transposed buffer holds its matrices column after column.
        """
        self._add(f"across = first_across + ({offset}).to(tl.uint32)")
        self._add("lines_on = across // width.to(tl.uint32)")
        self._add("down = (first_down + lines_on) % height.to(tl.uint32)")
        self._add("across -= lines_on * width.to(tl.uint32)")
        return "(first_line + lines_on - down) * width + across * height + down"

    def _start_factors(self) -> None:
        self._add("position = origin + first_row * row_length + first_column")
        self._add("factor_row = position // factor_width")
        self._add("factor_column = (position - factor_row * factor_width).to(tl.uint32)")
        self._add("factor_matrix = factor_row // factor_height")
        self._add("row_in_matrix = (factor_row - factor_matrix * factor_height).to(tl.uint32)")


def _in_items(elements: str, buffer: Buffer) -> str:
    """An expression for how many of a buffer's items hold this many elements."""
    count = buffer.elements_per_item
    return elements if count == 1 else f"(({elements} + {count - 1}) >> {log2(count)})"


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
