"""Reads products of factors, and adds up marginals."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from leanstep._backends.cpu.access import Access
from leanstep._backends.cpu.assembler import Assembler, vector
from leanstep._backends.cpu.instructions import add_lanes
from leanstep._backends.cpu.tile import TILE_ELEMENTS
from leanstep._backends.strips import Strip
from leanstep._backends.table import Column
from leanstep._ir.values import BLOCK, Buffer, Storage, Value

_NARROWEST = 8  # the fewest lanes of a vector that takes a whole row


def spans(code: Assembler, length: str, lanes: int) -> Iterator[tuple[str, Access]]:
    """Writes a loop over the whole vectors in `length` elements, and then code for the rest.

    For each of the two it yields the vector's position and its `Access`. What the caller writes
    meanwhile becomes the body.
    """
    whole = code.i64("and", length, -lanes)
    with code.loop(whole, lanes) as position:
        yield position, Access(code, lanes)
    with code.when(code.i64("icmp ne", whole, length)):
        yield whole, Access(code, lanes, code.i64("sub", length, whole))


def product_buffer(node: Value) -> Buffer:
    """The buffer as which a tile loads a product of factors, once `expand` has written it out."""
    return Buffer(node.attribute.name, Storage.F32)


def product(code: Assembler, access: Access, lanes: int, row: str, columns: str) -> str:
    """Multiplies one row's factor by the vector of column factors that `columns` points to."""
    values = code.splat("float", row, lanes), access.load(Storage.F32, columns)
    return code.let(f"fmul {vector('float', lanes)} {', '.join(values)}")


def reserve_products(code: Assembler) -> str:
    """Returns a stack array for a tile's products, with room for `expand` at both ends."""
    return code.offset("float", code.reserve(f"[{TILE_ELEMENTS + 3 * BLOCK} x float]"), BLOCK)


def _by_width(code: Assembler, width: str, lanes: int) -> Iterator[int | None]:
    """Writes a branch for each size of vector up to `lanes`, for the rows that just fit in it.

    Yields that size, and at last None for wider rows. What the caller writes becomes the body.
    """
    too_narrow = 0
    size = _NARROWEST
    while size <= lanes:
        fits = code.i64("icmp sgt", width, too_narrow), code.i64("icmp sle", width, size)
        with code.when(code.let(f"and i1 {', '.join(fits)}")):
            yield size
        too_narrow = size
        size *= 2
    with code.when(code.i64("icmp sgt", width, lanes)):
        yield None


def expand(
    code: Assembler, job: str, lanes: int, span: tuple[str, str], targets: dict[str, str]
) -> None:
    """Writes out the products of row and column factors for a span of the job's elements.

    `targets` maps the address of each set of factors to the array that receives its products. A
    tile then loads them like any buffer, wherever the matrices' rows begin.
    """
    columns_at, height, width, origin = (
        code.load_at("i64", job, n) for n in range(Column.COLUMNS_AT, Column.ORIGIN + 1)
    )
    start, stop = span
    start, stop = code.i64("add", origin, start), code.i64("add", origin, stop)
    first_row = code.i64("udiv", start, width)
    stop_row = code.i64("udiv", code.i64("add", stop, code.i64("sub", width, 1)), width)
    first_matrix_row = code.i64("sub", first_row, code.i64("urem", first_row, height))

    def write(row: str, column_at: str, access: Access, size: int, position: str) -> None:
        """Writes one vector of each product. `position` is its first element's in the matrices."""
        for source, target in targets.items():
            columns = code.offset("float", source, column_at)
            values = product(code, access, size, code.load_at("float", source, row), columns)
            pointer = code.offset("float", target, code.i64("sub", position, start))
            code.store(vector("float", size), values, pointer)

    with code.loop(stop_row, height, first_matrix_row) as matrix_row:
        matrix = code.i64("udiv", matrix_row, height)
        column_at = code.i64("add", columns_at, code.i64("mul", matrix, width))
        top = code.i64("max", first_row, matrix_row)
        bottom = code.i64("min", stop_row, code.i64("add", matrix_row, height))
        for size in _by_width(code, width, lanes):
            with code.loop(bottom, start=top) as row:
                row_start = code.i64("mul", row, width)
                if size is not None:  # the whole row, even where the span has only a part
                    write(row, column_at, Access(code, size, width), size, row_start)
                    continue
                left = code.i64("max", code.i64("sub", start, row_start), 0)
                right = code.i64("min", code.i64("sub", stop, row_start), width)
                for done, access in spans(code, code.i64("sub", right, left), lanes):
                    column = code.i64("add", left, done)
                    position = code.i64("add", row_start, column)
                    write(row, code.i64("add", column_at, column), access, lanes, position)


Term = Callable[[Access, str, str, str], str]
"""Writes the code for a vector of terms. It is given the vector's `Access`, the position of its
first element, and the items of that element's row and column among the factors."""


def add_marginals(
    code: Assembler, strip: dict[str, str], pitch: str, totals: str, lanes: int, term: Term
) -> None:
    """Adds the sums of a strip's rows and of its columns to `totals`.

    `strip` has the fields of a `Strip`.
    """
    assert tuple(strip) == Strip._fields
    marginals = _Marginals(code, strip, pitch, totals, term)
    for size in _by_width(code, strip["columns"], lanes):
        if size is None:
            marginals.add_wide(lanes)
            continue
        is_full = code.i64("icmp eq", strip["columns"], size)
        with code.when(is_full):
            marginals.add_narrow(Access(code, size))
        with code.when(code.negate(is_full)):
            marginals.add_narrow(Access(code, size, strip["columns"]))


class _Marginals(NamedTuple):
    code: Assembler
    strip: dict[str, str]
    pitch: str
    totals: str
    term: Term

    def add_narrow(self, access: Access) -> None:
        """For rows that fit one vector. The columns' sums stay in registers."""
        code, strip = self.code, self.strip
        wide = vector("double", access.lanes)
        pointer = code.offset("double", self.totals, strip["column_at"])
        sums = code.variable(wide, "zeroinitializer")
        with self._if_it_sums("columns"):
            code.store(wide, access.load(Storage.F64, pointer), sums)
        with code.loop(strip["rows"]) as row:
            terms = self._terms(access, row, "0")
            code.store(wide, code.let(f"fadd {wide} {code.load(wide, sums)}, {terms}"), sums)
            self._add_to_row(row, terms, access.lanes)
        with self._if_it_sums("columns"):
            access.store(Storage.F64, code.load(wide, sums), pointer)

    def add_wide(self, lanes: int) -> None:
        code, strip = self.code, self.strip
        wide = vector("double", lanes)
        with code.loop(strip["rows"]) as row:
            sums = code.variable(wide, "zeroinitializer")
            for column, access in spans(code, strip["columns"], lanes):
                terms = self._terms(access, row, column)
                code.store(wide, code.let(f"fadd {wide} {code.load(wide, sums)}, {terms}"), sums)
                with self._if_it_sums("columns"):
                    item = code.i64("add", strip["column_at"], column)
                    pointer = code.offset("double", self.totals, item)
                    total = code.let(f"fadd {wide} {access.load(Storage.F64, pointer)}, {terms}")
                    access.store(Storage.F64, total, pointer)
            self._add_to_row(row, code.load(wide, sums), lanes)

    def _if_it_sums(self, side: str) -> AbstractContextManager[None]:
        return self.code.when(self.code.i64("icmp ne", self.strip[f"sums_{side}"], 0))

    def _terms(self, access: Access, row: str, column: str) -> str:
        code, strip = self.code, self.strip
        start = code.i64("add", strip["offset"], code.i64("mul", row, self.pitch))
        items = code.i64("add", strip["row_at"], row), code.i64("add", strip["column_at"], column)
        terms = self.term(access, code.i64("add", start, column), *items)
        return access.keep_valid("double", terms, "0.0")

    def _add_to_row(self, row: str, terms: str, lanes: int) -> None:
        code = self.code
        with self._if_it_sums("rows"):
            pointer = code.offset("double", self.totals, code.i64("add", self.strip["row_at"], row))
            total = add_lanes(code, terms, lanes)
            code.store(
                "double", code.let(f"fadd double {code.load('double', pointer)}, {total}"), pointer
            )
