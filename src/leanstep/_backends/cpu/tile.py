"""Where the segments of a tile lie in a job's buffers."""

from typing import NamedTuple

from leanstep._backends.cpu.assembler import Assembler
from leanstep._backends.table import Column, columns
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer

CACHE_LINE = 64
_ROWS_AHEAD, _ELEMENTS_AHEAD = 4, 64


class _Spacing(NamedTuple):
    """Buffers that agree in this hold an element at the same item."""

    elements_per_item: int
    is_compact: bool


class Segment(NamedTuple):
    number: str
    """Its place in the tile."""
    length: str
    first_index: str
    first_items: dict[_Spacing, str]


class Tile:
    """Walks `count` of a job's segments from `first` on, `size` of them at a time."""

    def __init__(
        self,
        code: Assembler,
        program: Program,
        compact: frozenset[str],
        job: str,
        first: str,
        count: str,
        *,
        size: int,
        length: int,
    ) -> None:
        self._code, self._length = code, length
        self._spacings = {
            buffer: _Spacing(buffer.elements_per_item, buffer.name in compact)
            for buffer in program.buffers
        }
        self._bases = {
            buffer: code.load_at("ptr", job, columns(program)[buffer]) for buffer in program.buffers
        }
        self._row_length, self._first_index, self._pitch = (
            code.load_at("i64", job, field.value)
            for field in (Column.ROW_LENGTH, Column.FIRST_INDEX, Column.INDEX_PITCH)
        )
        self._row_ids = code.load_at("ptr", job, Column.ROW_IDS.value) if compact else None
        per_row = self._divide_up(self._row_length, length)
        self._last_row = code.i64(
            "udiv", code.i64("add", first, code.i64("sub", count, 1)), per_row
        )
        self._row = code.variable("i64", code.i64("udiv", first, per_row))
        self._column = code.variable(
            "i64", code.i64("mul", code.i64("urem", first, per_row), length)
        )

        self._lengths, self._indices = (code.reserve(f"[{size} x i64]") for _ in range(2))
        self._items = {
            spacing: code.reserve(f"[{size} x i64]")
            for spacing in dict.fromkeys(self._spacings.values())
        }

    def take(self, number: str) -> Segment:
        """Make the job's next segment the tile's `number`."""
        code = self._code
        row, column = code.load("i64", self._row), code.load("i64", self._column)
        listed_row = row if self._row_ids is None else code.load_at("i64", self._row_ids, row)
        length = code.i64("min", code.i64("sub", self._row_length, column), self._length)
        index = code.i64("add", code.i64("mul", listed_row, self._pitch), self._first_index)
        noted = {self._lengths: length, self._indices: code.i64("add", index, column)}
        for (per_item, is_compact), items in self._items.items():
            start = self._first_item(row if is_compact else listed_row, per_item)
            noted[items] = code.i64("add", start, code.i64("udiv", column, per_item))
        for array, value in noted.items():
            code.store("i64", value, code.offset("i64", array, number))

        if self._row_ids is not None:
            self._prefetch_listed_row(self._row_ids, code.i64("add", row, _ROWS_AHEAD))
        following = code.i64("add", column, self._length)
        code.store("i64", following, self._column)
        with code.when(code.i64("icmp sge", following, self._row_length)):
            code.store("i64", 0, self._column)
            code.store("i64", code.i64("add", row, 1), self._row)
        return self.segment(number)

    def segment(self, number: str) -> Segment:
        code = self._code
        return Segment(
            number,
            code.load_at("i64", self._lengths, number),
            code.load_at("i64", self._indices, number),
            {key: code.load_at("i64", items, number) for key, items in self._items.items()},
        )

    def pointer(self, buffer: Buffer, segment: Segment, element: str = "0") -> str:
        code = self._code
        within = code.i64("udiv", element, buffer.elements_per_item)
        item = code.i64("add", segment.first_items[self._spacings[buffer]], within)
        return self._address(buffer, item)

    def _first_item(self, row: str, elements_per_item: int) -> str:
        return self._code.i64("mul", row, self._divide_up(self._row_length, elements_per_item))

    def _address(self, buffer: Buffer, item: str) -> str:
        return self._code.offset(f"[{buffer.item_bytes} x i8]", self._bases[buffer], item)

    def _prefetch_listed_row(self, row_ids: str, row: str) -> None:
        """The hardware cannot guess where a row begins, but follows it from there."""
        code = self._code
        listed_row = code.load_at("i64", row_ids, code.i64("min", row, self._last_row))
        for buffer, (per_item, is_compact) in self._spacings.items():
            if not is_compact:
                start = self._address(buffer, self._first_item(listed_row, per_item))
                for line in range(0, buffer.width(_ELEMENTS_AHEAD) * buffer.item_bytes, CACHE_LINE):
                    code.prefetch(code.offset("i8", start, line))

    def _divide_up(self, value: str, divisor: int) -> str:
        return self._code.i64("udiv", self._code.i64("add", value, divisor - 1), divisor)
