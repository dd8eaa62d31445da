"""Where the blocks and vectors of a tile lie in a job's buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from leanstep._backends.cpu.assembler import Assembler, literal, vector
from leanstep._backends.table import Column
from leanstep._ir.values import BLOCK, Buffer

CACHE_LINE = 64
TILE_ELEMENTS = 2048
PREFETCHED_AHEAD = 2 * TILE_ELEMENTS
SHORTEST_ROW = 16
MOST_BLOCKS = 32
"""With more blocks in a tile, their own values would crowd its elements out of the cache."""

# With listed rows, the first so many elements of a row are prefetched so many rows ahead.
_ELEMENTS_AHEAD = 64
_ROWS_AHEAD = 4


class _Spacing(NamedTuple):
    """How a buffer's items are laid out. Buffers of equal spacing share their offsets."""

    elements_per_item: int
    is_compact: bool


class Vector(NamedTuple):
    """The elements that one turn of a loop over a tile takes."""

    slot: str
    """The vector's position in the tile's lists."""
    block: str
    lanes: int
    """A multiple of a slot's lanes, if the vector goes on into the next slots."""
    valid: str | None = None
    """How many of its lanes hold an element, if not all do."""
    blocks: int = 1
    """If above 1, the vector holds this many whole rows of `SHORTEST_ROW` elements."""
    is_in_run: bool = False
    """Whether the tile is one run of whole blocks, so that the slot alone gives the place."""


def slot_count(lanes: int) -> int:
    """The length of a tile's lists.

    It is the most vectors that a tile has, plus room to write all of a block's entries at once.
    """
    # Where rows share vectors, each row that is left over still takes a slot of its own.
    return max(TILE_ELEMENTS // lanes, MOST_BLOCKS) + BLOCK // lanes


class Tile:
    """Some consecutive segments of a job, which are its *blocks*, as a list of vectors.

    One flat loop then serves rows of any length. Places are counted from the tile's start, so tiles
    of the same shape share one list. Whole vectors fill the slots from the first, and those that
    end a row early from the last.
    """

    def __init__(
        self,
        code: Assembler,
        job: str,
        bases: Mapping[Buffer, str],
        tile_arrays: Mapping[Buffer, str],
        compact: frozenset[str],
        lanes: int,
        block_lanes: int,
        blocked: bool,
    ) -> None:
        """`bases` point to the job's first element, and `tile_arrays` to the tile's."""
        self._code = code
        self._bases = bases
        self._tile_arrays = tile_arrays
        self._lanes = lanes
        self._block_lanes = block_lanes
        self._spacings = {
            buffer: _Spacing(buffer.elements_per_item, buffer.name in compact)
            for buffer in (*bases, *tile_arrays)
        }
        self._row_length = code.load_at("i64", job, Column.ROW_LENGTH.value)
        self._first_index = code.load_at("i64", job, Column.FIRST_INDEX.value)
        self._pitch = code.load_at("i64", job, Column.INDEX_PITCH.value)
        self._rows = code.load_at("i64", job, Column.ROWS.value)
        self._row_ids = code.load_at("ptr", job, Column.ROW_IDS.value) if compact else None
        self._blocks_per_row = self._divide_up(self._row_length, BLOCK)
        vectors_per_block = self._divide_up(code.i64("min", self._row_length, BLOCK), lanes)
        fitting_blocks = code.i64("udiv", TILE_ELEMENTS // lanes, vectors_per_block)
        self._capacity = code.i64("and", code.i64("min", fitting_blocks, MOST_BLOCKS), -block_lanes)
        self._joins_rows = None
        """The run-time condition under which two rows share a vector, if they ever can."""
        if blocked and lanes == 2 * SHORTEST_ROW and not compact:
            is_short = code.i64("icmp eq", self._row_length, SHORTEST_ROW)
            is_gapless = code.i64("icmp eq", self._pitch, SHORTEST_ROW)
            self._joins_rows = code.let(f"and i1 {is_short}, {is_gapless}")

        def per_slot() -> str:
            return code.reserve(f"[{slot_count(lanes)} x i64]")

        # The lists have each vector's block, first index, valid lanes, and item in each spacing.
        self._blocks = per_slot()
        self._indices = per_slot()
        self._valid = per_slot()
        self._items = {spacing: per_slot() for spacing in dict.fromkeys(self._spacings.values())}
        self._whole_count = code.variable("i64", 0)
        self._short_count = code.variable("i64", 0)
        self._listed_shape = code.variable("i64", 0)
        self._unguarded_count = code.variable("i64", 0)
        """How many of the first slots have needed no guard so far."""

    @contextmanager
    def walk(self, first: str, count: str) -> Iterator[str]:
        """Loops over the tiles of `count` segments from `first` on. Yields a tile's block count."""
        code = self._code
        with code.loop(count, self._capacity) as done:
            size = code.i64("min", code.i64("sub", count, done), self._capacity)
            row, column = code.divmod(code.i64("add", first, done), self._blocks_per_row)
            column = code.i64("mul", column, BLOCK)
            self._first_items = {
                spacing: self._item(spacing, row, column) for spacing in self._items
            }
            self._starts = {
                buffer: self._address(buffer, base, self._first_items[self._spacings[buffer]])
                for buffer, base in self._bases.items()
            }
            self._starts.update(self._tile_arrays)
            self._segments = code.i64("add", first, done), size
            self._start_index = self._index(row, column)

            end = code.i64("add", column, code.i64("mul", size, BLOCK))
            in_one_row = code.i64("icmp sle", end, self._row_length)
            self._is_full = in_one_row
            self.joined = "0"
            """How many of the first blocks share their vectors."""
            if self._joins_rows:
                in_groups = code.i64("and", size, -self._block_lanes)
                self.joined = code.select(self._joins_rows, in_groups, 0)
            has_one_block_per_row = code.i64("icmp eq", self._blocks_per_row, 1)
            is_regular = code.let(f"or i1 {in_one_row}, {has_one_block_per_row}")
            # Regular tiles of one size share their lists. A shape of 0 is always listed anew.
            shape = "0" if self._row_ids else code.select(is_regular, size, 0)
            is_new = code.i64("icmp ne", shape, code.load("i64", self._listed_shape))
            with code.when(code.let(f"or i1 {is_new}, {code.i64('icmp eq', shape, 0)}")):
                self._list(row, column, size)
                code.store("i64", shape, self._listed_shape)
            code.store("i64", code.load("i64", self._whole_count), self._unguarded_count)
            yield size

    def vectors(self, widest: int, first: str = "0") -> Iterator[Vector]:
        """Writes a loop for each kind of vector from slot `first` on, and yields its vector.

        What the caller writes before it asks for the next vector becomes the loop's body.
        """
        code = self._code
        yield from self._whole_vectors(first, code.load("i64", self._whole_count), widest)
        with code.loop(code.load("i64", self._short_count)) as number:
            slot = self._short_slot(number)
            block = code.load_at("i64", self._blocks, slot)
            valid = code.load_at("i64", self._valid, slot)
            yield Vector(slot, block, self._lanes, valid)

    def unguarded_vectors(self, widest: int) -> Iterator[Vector]:
        """Like `vectors`, for the whole ones that have needed no guard in the passes so far."""
        return self._whole_vectors("0", self._code.load("i64", self._unguarded_count), widest)

    def guarded_vectors(self) -> Iterator[Vector]:
        """Like `vectors`, for all but the `unguarded_vectors`."""
        return self.vectors(self._lanes, self._code.load("i64", self._unguarded_count))

    def guard_from(self, slot: str) -> None:
        """Makes the vectors from `slot` on `guarded_vectors`, for the rest of the tile's passes."""
        self._code.store("i64", slot, self._unguarded_count)

    def _whole_vectors(self, first: str, stop: str, widest: int) -> Iterator[Vector]:
        """Writes loops over the slots from `first` to `stop`. A tile's shape decides which runs."""
        code, lanes = self._code, self._lanes
        if self._joins_rows:
            with code.loop(code.select(self._joins_rows, stop, 0), widest // lanes, first) as slot:
                block = code.i64("mul", slot, lanes // SHORTEST_ROW)
                yield Vector(slot, block, widest, blocks=widest // SHORTEST_ROW)
            stop = code.select(self._joins_rows, 0, stop)
        if widest > lanes:
            with code.loop(code.select(self._is_full, stop, 0), widest // lanes, first) as slot:
                block = code.i64("udiv", slot, BLOCK // lanes)
                yield Vector(slot, block, widest, is_in_run=True)
            stop = code.select(self._is_full, 0, stop)
        with code.loop(stop, start=first) as slot:
            yield Vector(slot, code.load_at("i64", self._blocks, slot), lanes)

    @property
    def span(self) -> tuple[str, str]:
        """The positions in the job of the tile's first element, and of the one after its last."""
        code = self._code
        first, size = self._segments

        def position(segment: str) -> str:
            row, block = code.divmod(segment, self._blocks_per_row)
            return self._item(_Spacing(1, False), row, code.i64("mul", block, BLOCK))

        end = code.i64("add", first, size)
        return position(first), position(end)

    def pointer(self, buffer: Buffer, at: Vector) -> str:
        """The address of a vector in a buffer."""
        code = self._code
        if at.is_in_run:
            item = code.i64("mul", at.slot, self._lanes // buffer.elements_per_item)
        else:
            item = code.load_at("i64", self._items[self._spacings[buffer]], at.slot)
        return self._address(buffer, self._starts[buffer], item)

    def block_pointer(self, buffer: Buffer, block: str) -> str:
        """The address of a block's item in a per-block buffer."""
        item = self._code.load_at("i64", self._items[self._spacings[buffer]], block)
        return self._address(buffer, self._starts[buffer], item)

    def first_index(self, at: Vector) -> str:
        code = self._code
        if at.is_in_run:
            in_tile = code.i64("mul", at.slot, self._lanes)
        else:
            in_tile = code.load_at("i64", self._indices, at.slot)
        return code.let(f"trunc i64 {code.i64('add', self._start_index, in_tile)} to i32")

    def _list(self, first_row: str, first_column: str, size: str) -> None:
        """Fills the lists for a tile of `size` blocks that begins at this row and column."""
        code = self._code
        next_row = code.variable("i64", first_row)
        next_column = code.variable("i64", first_column)
        for count in (self._whole_count, self._short_count):
            code.store("i64", 0, count)
        with code.loop(size) as block:
            row = code.load("i64", next_row)
            column = code.load("i64", next_column)
            listed_row = row if self._row_ids is None else code.load_at("i64", self._row_ids, row)
            index = code.i64("sub", self._index(listed_row, column), self._start_index)
            ramps = {self._blocks: (block, 0), self._indices: (index, self._lanes)}
            for spacing, items in self._items.items():
                item = self._item(spacing, row if spacing.is_compact else listed_row, column)
                item = code.i64("sub", item, self._first_items[spacing])
                if spacing.elements_per_item == BLOCK:
                    code.store("i64", item, code.offset("i64", items, block))
                else:
                    ramps[items] = item, self._lanes // spacing.elements_per_item
            length = code.i64("min", code.i64("sub", self._row_length, column), BLOCK)
            if self._joins_rows:  # the first row of a pair lists the vector for both
                paired = code.select(code.let(f"trunc i64 {block} to i1"), 0, self._lanes)
                length = code.select(code.i64("icmp slt", block, self.joined), paired, length)
            self._append(ramps, *code.divmod(length, self._lanes))

            if self._row_ids is not None:
                self._prefetch_listed_row(self._row_ids, code.i64("add", row, _ROWS_AHEAD))
            following = code.i64("add", column, BLOCK)
            code.store("i64", following, next_column)
            with code.when(code.i64("icmp sge", following, self._row_length)):
                code.store("i64", 0, next_column)
                code.store("i64", code.i64("add", row, 1), next_row)

    def _append(self, ramps: Mapping[str, tuple[str, int]], whole: str, rest: str) -> None:
        """Lists a block's `whole` vectors, and a short one if `rest` elements remain.

        `ramps` maps each list to its first entry and to the increment from one vector to the next.
        """
        code = self._code
        most = BLOCK // self._lanes
        slot = code.load("i64", self._whole_count)
        type = vector("i64", most)
        for entries, (first, increment) in ramps.items():
            ramp = literal("i64", [n * increment for n in range(most)])
            values = code.let(f"add {type} {code.splat('i64', first, most)}, {ramp}")
            code.store(type, values, code.offset("i64", entries, slot))
        code.store("i64", code.i64("add", slot, whole), self._whole_count)
        with code.when(code.i64("icmp ne", rest, 0)):
            number = code.load("i64", self._short_count)
            for entries, (first, increment) in {**ramps, self._valid: (rest, 0)}.items():
                value = code.i64("add", first, code.i64("mul", whole, increment))
                code.store("i64", value, code.offset("i64", entries, self._short_slot(number)))
            code.store("i64", code.i64("add", number, 1), self._short_count)

    def _short_slot(self, number: str) -> str:
        return self._code.i64("sub", slot_count(self._lanes) - 1, number)

    def _index(self, row: str, column: str) -> str:
        code = self._code
        start = code.i64("add", code.i64("mul", row, self._pitch), self._first_index)
        return code.i64("add", start, column)

    def _item(self, spacing: _Spacing, row: str, column: str) -> str:
        code = self._code
        per_item = spacing.elements_per_item
        start = code.i64("mul", row, self._divide_up(self._row_length, per_item))
        return code.i64("add", start, code.i64("udiv", column, per_item))

    def _address(self, buffer: Buffer, base: str, item: str) -> str:
        return self._code.offset(f"[{buffer.item_bytes} x i8]", base, item)

    def _prefetch_listed_row(self, row_ids: str, row: str) -> None:
        """Prefetches the start of a listed row.

        The hardware cannot guess where such a row begins, but follows it from there.
        """
        code = self._code
        row = code.load_at("i64", row_ids, code.i64("min", row, code.i64("sub", self._rows, 1)))
        for buffer, spacing in self._spacings.items():
            if not spacing.is_compact:
                start = self._address(buffer, self._bases[buffer], self._item(spacing, row, "0"))
                for line in range(0, buffer.width(_ELEMENTS_AHEAD) * buffer.item_bytes, CACHE_LINE):
                    code.prefetch(code.offset("i8", start, line))

    def _divide_up(self, value: str, divisor: int) -> str:
        return self._code.i64("udiv", self._code.i64("add", value, divisor - 1), divisor)
