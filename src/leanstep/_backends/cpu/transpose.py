"""Brings a chunk of a transposed buffer into a worker's scratch, in row-major order, and back."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from leanstep._backends.base import Integers, JobTable
from leanstep._backends.cpu.assembler import Assembler, vector
from leanstep._backends.cpu.tile import TILE_ELEMENTS
from leanstep._backends.table import Column
from leanstep._ir.values import BLOCK, Buffer

CHUNK = 1 << 16
LARGEST_CHUNK = 1 << 18

_SQUARE = 8  # the side of what is transposed in registers
_SMALL = 1 << 14  # with matrices up to this size, a chunk is nearly one run of memory
_COLUMNS_AHEAD = 16
_ROWS_WANTED = 32  # so that a chunk uses the whole of each cache line that it fetches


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
    """Gives the bases to use for `count` segments from `first` on, in place of `bases`.

    For each buffer in scratch it also gives the bytes from there to what is worth prefetching.
    """
    fields = Column.ROW_LENGTH, Column.HEIGHT, Column.WIDTH
    length, height, width = (code.load_at("i64", job, field.value) for field in fields)

    def element(segment: str) -> str:
        per_row = code.i64("udiv", code.i64("add", length, BLOCK - 1), BLOCK)
        row, number = code.divmod(segment, per_row)
        return code.i64("add", code.i64("mul", row, length), code.i64("mul", number, BLOCK))

    start, stop = element(first), element(code.i64("add", first, count))
    is_transposed = code.i64("icmp sgt", height, 1)
    is_small = code.i64("icmp sle", code.i64("mul", height, width), _SMALL)
    copies, chosen, ahead = {}, dict(bases), {}
    for buffer, memory in scratch.items():
        item = f"i{buffer.storage.bits}"
        plain = code.offset(item, memory, code.i64("sub", 0, start))
        copies[buffer] = _Copier(code, item, plain, bases[buffer], height, width)
        chosen[buffer] = code.let(f"select i1 {is_transposed}, ptr {plain}, ptr {bases[buffer]}")
        following = code.offset(item, bases[buffer], code.i64("sub", stop, start))
        distance = code.i64(
            "sub", *(code.let(f"ptrtoint ptr {x} to i64") for x in (following, plain))
        )
        in_place = TILE_ELEMENTS * buffer.item_bytes
        ahead[buffer] = code.select(is_transposed, code.select(is_small, distance, 0), in_place)
    with code.when(is_transposed):
        for copy in copies.values():
            copy.span(start, stop, back=False)
    yield chosen, ahead
    with code.when(is_transposed):
        for buffer in (buffer for buffer in copies if buffer in written):
            copies[buffer].span(start, stop, back=True)


class _Copier(NamedTuple):
    """Copies from `transposed` to `plain`, or back. Both point to the job's first element."""

    code: Assembler
    item: str
    plain: str
    transposed: str
    height: str
    width: str

    def span(self, start: str, stop: str, *, back: bool) -> None:
        """Row-major positions `start` to `stop`, as rectangles: whole rows, or part of one."""
        code, width = self.code, self.width
        position, done = code.variable("i64", start), code.variable("i1", "false")
        with code.loop_until(done):
            left = code.i64("sub", stop, at := code.load("i64", position))
            rows_before, column = code.divmod(at, width)
            row = code.i64("urem", rows_before, self.height)
            columns = code.i64("min", code.i64("sub", width, column), left)
            rows = code.i64("min", code.i64("sub", self.height, row), code.i64("udiv", left, width))
            rows = code.select(code.i64("icmp eq", columns, width), rows, 1)
            matrix = code.i64("mul", code.i64("sub", rows_before, row), width)
            corner = self._replace(
                plain=code.offset(self.item, self.plain, at),
                transposed=self._at(
                    code.offset(self.item, self.transposed, matrix), column, self.height, row
                ),
            )
            corner._rectangle(rows, columns, back)
            code.store("i64", end := code.i64("add", at, code.i64("mul", rows, columns)), position)
            code.store("i1", code.i64("icmp sge", end, stop), done)

    def _rectangle(self, rows: str, columns: str, back: bool) -> None:
        """In the largest pieces that fit. The last piece of each side overlaps the one before."""
        code, done = self.code, "0"
        # The ninth column of a 3 x 3 convolution does not repay a piece of eight.
        most = code.i64(
            "sub",
            columns,
            code.let(
                f"zext i1 {code.i64('icmp eq', code.i64('urem', columns, _SQUARE), 1)} to i64"
            ),
        )
        for high, wide in ((2 * _SQUARE, _SQUARE), (_SQUARE, _SQUARE), (_SQUARE, 1), (1, 1)):
            stop = most if wide > 1 else columns
            sides = code.i64("icmp sge", rows, high), code.i64("icmp sge", stop, wide)
            stop = code.select(code.let(f"and i1 {', '.join(sides)}"), stop, done)
            with code.loop(code.i64("sub", stop, done), wide) as n, code.loop(rows, high) as row:
                row = code.i64("min", row, code.i64("sub", rows, high))
                column = code.i64("min", code.i64("add", done, n), code.i64("sub", stop, wide))
                self._piece(row, column, high, wide, back)
            done = stop

    def _piece(self, row: str, column: str, high: int, wide: int, back: bool) -> None:
        """A register holds one column, or else one row of each of the piece's squares."""
        code, item = self.code, self.item
        long, short = vector(item, high), vector(item, wide)
        corners = (
            self._at(self.transposed, column, self.height, row),
            self._at(self.plain, row, self.width, column),
        )
        columns, rows = (
            list(accumulate([pitch] * (count - 1), partial(code.offset, item), initial=corner))
            for corner, pitch, count in zip(
                corners, (self.height, self.width), (wide, high), strict=True
            )
        )
        if wide == 1:
            for n, in_row in enumerate(rows):
                ends = code.offset(item, columns[0], n), in_row
                source, target = reversed(ends) if back else ends
                code.store(item, code.load(item, source), target)
            return
        if back:
            loaded = [code.load(short, pointer) for pointer in rows]
            values = [code.join(item, wide, loaded[n::wide]) for n in range(wide)]
        else:
            values = [code.load(long, pointer) for pointer in columns]
            for pointer in columns:
                code.prefetch(self._at(pointer, str(_COLUMNS_AHEAD), self.height, "0"))
        for _ in range(wide.bit_length() - 1):  # each round interleaves the first and second half
            values = [
                code.shuffle(item, high, a, _interleaving(high, half), b)
                for a, b in zip(values[: wide // 2], values[wide // 2 :], strict=True)
                for half in range(2)
            ]
        if back:
            for value, pointer in zip(values, columns, strict=True):
                code.store(long, value, pointer)
            return
        parts = [code.split(item, high, x, wide) if high > wide else [x] for x in values]
        for number, pointer in enumerate(rows):
            code.store(short, parts[number % wide][number // wide], pointer)

    def _at(self, base: str, major: str, pitch: str, minor: str) -> str:
        code = self.code
        return code.offset(self.item, base, code.i64("add", code.i64("mul", major, pitch), minor))


def _interleaving(lanes: int, half: int) -> list[int]:
    """Picks that take one half of each square's lanes from two registers in turn."""
    starts = range(half * _SQUARE // 2, lanes, _SQUARE)
    return [
        start + n + side for start in starts for n in range(_SQUARE // 2) for side in (0, lanes)
    ]
