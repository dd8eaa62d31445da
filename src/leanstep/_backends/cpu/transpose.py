"""Brings a chunk of a transposed buffer into a worker's scratch, in row-major order, and back."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from leanstep._backends.base import Integers, JobTable
from leanstep._backends.cpu.assembler import Assembler, vector
from leanstep._backends.cpu.tile import PREFETCHED_AHEAD
from leanstep._backends.table import Column
from leanstep._ir.values import BLOCK, Buffer

CHUNK = 1 << 16
LARGEST_CHUNK = 1 << 19

_SQUARE = 8  # the side of what is transposed in registers
_PATCH = 32  # the side of what is transposed on the stack
_PIECES = ((_PATCH, _PATCH), (2 * _SQUARE, _SQUARE), (_SQUARE, _SQUARE), (_SQUARE, 1), (1, 1))
_SMALL = 1 << 14  # with matrices up to this size, a chunk is nearly one run of memory
_COLUMNS_AHEAD = 16
_ROWS_WANTED = 128  # so that a chunk takes several cache lines from each page that it visits


def chunk_sizes(jobs: JobTable) -> Integers:
    """About how many elements a chunk of each job has."""
    row_length = -(-jobs.matrices[:, 1] // BLOCK) * BLOCK
    rows = np.clip(CHUNK // row_length // _ROWS_WANTED, 1, None) * _ROWS_WANTED
    is_small = (jobs.matrices[:, 0] > 1) & (jobs.matrices.prod(axis=1) <= _SMALL)
    return np.where(is_small, _SMALL, np.minimum(rows * row_length, LARGEST_CHUNK))


@contextmanager
def through_scratch(
    code: Assembler,
    job: str,
    first: str,
    count: str,
    bases: Mapping[Buffer, str],
    scratch: Mapping[Buffer, str],
    written: Collection[Buffer],
) -> Iterator[tuple[dict[Buffer, str], dict[Buffer, str]]]:
    """Copies `count` segments from `first` on into scratch, and the `written` buffers back after.

    Yields the pointers to use in place of `bases`, and for each buffer in scratch how many bytes
    ahead it is worth prefetching.
    """
    length = code.load_at("i64", job, Column.ROW_LENGTH.value)
    height = code.load_at("i64", job, Column.HEIGHT.value)
    width = code.load_at("i64", job, Column.WIDTH.value)

    def element(segment: str) -> str:
        per_row = code.i64("udiv", code.i64("add", length, BLOCK - 1), BLOCK)
        row, number = code.divmod(segment, per_row)
        return code.i64("add", code.i64("mul", row, length), code.i64("mul", number, BLOCK))

    start = element(first)
    stop = element(code.i64("add", first, count))
    is_transposed = code.i64("icmp sgt", height, 1)
    is_small = code.i64("icmp sle", code.i64("mul", height, width), _SMALL)
    copiers = {}
    chosen = dict(bases)
    ahead = {}
    for buffer, memory in scratch.items():
        item = f"i{buffer.storage.bits}"
        plain = code.offset(item, memory, code.i64("sub", 0, start))
        copiers[buffer] = Copier(code, item, plain, bases[buffer], height, width)
        chosen[buffer] = code.let(f"select i1 {is_transposed}, ptr {plain}, ptr {bases[buffer]}")
        following = code.offset(item, bases[buffer], code.i64("sub", stop, start))
        following_address = code.let(f"ptrtoint ptr {following} to i64")
        plain_address = code.let(f"ptrtoint ptr {plain} to i64")
        distance = code.i64("sub", following_address, plain_address)
        in_place = PREFETCHED_AHEAD * buffer.item_bytes
        ahead[buffer] = code.select(is_transposed, code.select(is_small, distance, 0), in_place)
    with code.when(is_transposed):
        for copier in copiers.values():
            copier.span(start, stop, back=False)
    yield chosen, ahead
    with code.when(is_transposed):
        for buffer, copier in copiers.items():
            if buffer in written:
                copier.span(start, stop, back=True)


class Copier(NamedTuple):
    """Copies from `transposed` to `plain`, or back. Both point to the job's first element."""

    code: Assembler
    item: str
    plain: str
    transposed: str
    height: str
    width: str

    def span(self, start: str, stop: str, *, back: bool) -> None:
        """Copies the row-major positions from `start` to `stop`.

        It cuts them into rectangles, each of which is some whole rows or a part of one row.
        """
        code, width = self.code, self.width
        position = code.variable("i64", start)
        done = code.variable("i1", "false")
        with code.loop_until(done):
            at = code.load("i64", position)
            left = code.i64("sub", stop, at)
            rows_before, column = code.divmod(at, width)
            row = code.i64("urem", rows_before, self.height)
            columns = code.i64("min", code.i64("sub", width, column), left)
            rows = code.i64("min", code.i64("sub", self.height, row), code.i64("udiv", left, width))
            rows = code.select(code.i64("icmp eq", columns, width), rows, 1)
            matrix = code.i64("mul", code.i64("sub", rows_before, row), width)
            plain = code.offset(self.item, self.plain, at)
            matrix_start = code.offset(self.item, self.transposed, matrix)
            transposed = self._at(matrix_start, column, self.height, row)
            self._replace(plain=plain, transposed=transposed).rectangle(rows, columns, back)
            end = code.i64("add", at, code.i64("mul", rows, columns))
            code.store("i64", end, position)
            code.store("i1", code.i64("icmp sge", end, stop), done)

    def rectangle(self, rows: str, columns: str, back: bool) -> None:
        """Copies a rectangle in the largest pieces that fit.

        The last piece along each side overlaps the one before.
        """
        code = self.code
        done = "0"  # columns copied so far
        # The ninth column of a 3 x 3 convolution does not repay a piece of eight.
        has_lone_column = code.i64("icmp eq", code.i64("urem", columns, _SQUARE), 1)
        wide_columns = code.i64("sub", columns, code.let(f"zext i1 {has_lone_column} to i64"))
        for high, wide in _PIECES:
            stop = wide_columns if wide > 1 else columns
            fits_down = code.i64("icmp sge", rows, high)
            fits_across = code.i64("icmp sge", stop, wide)
            stop = code.select(code.let(f"and i1 {fits_down}, {fits_across}"), stop, done)
            with code.loop(code.i64("sub", stop, done), wide) as n, code.loop(rows, high) as row:
                row = code.i64("min", row, code.i64("sub", rows, high))
                column = code.i64("min", code.i64("add", done, n), code.i64("sub", stop, wide))
                if wide == _PATCH:
                    self._patch(row, column, back)
                else:
                    self._piece(row, column, high, wide, back)
            done = stop

    def _patch(self, row: str, column: str, back: bool) -> None:
        """Copies a large square by way of the stack, so that each cache line is visited once.

        Lines that lie a power of two apart would evict each other between the visits of pieces.
        """
        code = self.code
        line = vector(self.item, _PATCH)
        on_stack = self._replace(
            plain=code.reserve(f"[{_PATCH} x {line}]"),
            transposed=code.reserve(f"[{_PATCH} x {line}]"),
            height=str(_PATCH),
            width=str(_PATCH),
        )

        def rows() -> Iterator[tuple[str, str]]:
            """Writes a loop. Yields the address of a row, and that of its copy on the stack."""
            with code.loop(_PATCH) as number:
                in_memory = self._at(self.plain, code.i64("add", row, number), self.width, column)
                yield in_memory, code.offset(line, on_stack.plain, number)

        def columns() -> Iterator[tuple[str, str]]:
            with code.loop(_PATCH) as number:
                place = code.i64("add", column, number)
                in_memory = self._at(self.transposed, place, self.height, row)
                if not back:
                    code.prefetch(self._at(in_memory, str(_PATCH), self.height, "0"))
                yield in_memory, code.offset(line, on_stack.transposed, number)

        read, written = (rows, columns) if back else (columns, rows)
        for source, copy in read():
            code.store(line, code.load(line, source), copy)
        with code.loop(_PATCH, _SQUARE) as left, code.loop(_PATCH, 2 * _SQUARE) as top:
            on_stack._piece(top, left, 2 * _SQUARE, _SQUARE, back)
        for target, copy in written():
            code.store(line, code.load(line, copy), target)

    def _piece(self, row: str, column: str, high: int, wide: int, back: bool) -> None:
        """Copies a piece of `high` rows and `wide` columns, which it transposes in registers.

        On the transposed side a register holds one column. On the plain side it holds one row of
        each of the piece's squares.
        """
        code, item = self.code, self.item
        first_column = self._at(self.transposed, column, self.height, row)
        first_row = self._at(self.plain, row, self.width, column)
        columns = self._spaced(first_column, self.height, wide)
        rows = self._spaced(first_row, self.width, high)
        if wide == 1:
            for number, in_row in enumerate(rows):
                in_column = code.offset(item, columns[0], number)
                if back:
                    code.store(item, code.load(item, in_row), in_column)
                else:
                    code.store(item, code.load(item, in_column), in_row)
        elif back:
            self._rows_to_columns(rows, columns)
        else:
            self._columns_to_rows(columns, rows)

    def _rows_to_columns(self, rows: list[str], columns: list[str]) -> None:
        code, item = self.code, self.item
        high, wide = len(rows), len(columns)
        loaded = [code.load(vector(item, wide), pointer) for pointer in rows]
        registers = [code.join(item, wide, loaded[n::wide]) for n in range(wide)]
        for register, pointer in zip(self._transpose(registers, high), columns, strict=True):
            code.store(vector(item, high), register, pointer)

    def _columns_to_rows(self, columns: list[str], rows: list[str]) -> None:
        code, item = self.code, self.item
        high, wide = len(rows), len(columns)
        registers = [code.load(vector(item, high), pointer) for pointer in columns]
        for pointer in columns:
            code.prefetch(self._at(pointer, str(_COLUMNS_AHEAD), self.height, "0"))
        parts = [
            code.split(item, high, register, wide) if high > wide else [register]
            for register in self._transpose(registers, high)
        ]
        for number, pointer in enumerate(rows):
            code.store(vector(item, wide), parts[number % wide][number // wide], pointer)

    def _transpose(self, registers: list[str], lanes: int) -> list[str]:
        """Transposes each of the squares that lie side by side in the registers."""
        middle = len(registers) // 2
        # Each round interleaves the first half of the registers with the second.
        for _ in range(len(registers).bit_length() - 1):
            interleaved = []
            for first, second in zip(registers[:middle], registers[middle:], strict=True):
                for half in range(2):
                    picks = _interleaving(lanes, half)
                    interleaved.append(self.code.shuffle(self.item, lanes, first, picks, second))
            registers = interleaved
        return registers

    def _spaced(self, first: str, pitch: str, count: int) -> list[str]:
        """`count` pointers from `first` on, `pitch` items apart."""
        pointers = [first]
        for _ in range(count - 1):
            pointers.append(self.code.offset(self.item, pointers[-1], pitch))
        return pointers

    def _at(self, base: str, major: str, pitch: str, minor: str) -> str:
        code = self.code
        return code.offset(self.item, base, code.i64("add", code.i64("mul", major, pitch), minor))


def _interleaving(lanes: int, half: int) -> list[int]:
    """Picks that take one half of each square's lanes from two registers in turn."""
    picks = []
    for start in range(half * _SQUARE // 2, lanes, _SQUARE):
        for lane in range(start, start + _SQUARE // 2):
            picks += [lane, lanes + lane]
    return picks
