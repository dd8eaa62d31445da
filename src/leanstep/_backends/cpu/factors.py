"""Reads products of factors, and adds up marginals."""

from collections.abc import Callable, Iterator

from leanstep._backends.cpu.access import Access
from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._backends.strips import Strip
from leanstep._backends.table import Column
from leanstep._ir.values import Buffer, Storage, Value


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
    first_row, first_column = code.divmod(code.i64("add", origin, start), width)
    end = code.i64("add", first_column, code.i64("sub", stop, start))
    next_row = code.variable("i64", first_row)
    with code.loop(end, width) as row_start:
        row = code.load("i64", next_row)
        code.store("i64", code.i64("add", row, 1), next_row)
        column = code.select(code.i64("icmp eq", row_start, 0), first_column, 0)
        length = code.i64("sub", code.i64("min", width, code.i64("sub", end, row_start)), column)
        matrix = code.i64("udiv", row, height)
        column_at = code.i64("add", columns_at, code.i64("mul", matrix, width))
        column_at = code.i64("add", column_at, column)
        done = code.i64("sub", code.i64("add", row_start, column), first_column)
        row_factors = {source: code.load_at("float", source, row) for source in targets}
        for position, access in spans(code, length, lanes):
            for source, target in targets.items():
                columns = code.offset("float", source, code.i64("add", column_at, position))
                values = product(code, access, lanes, row_factors[source], columns)
                pointer = code.offset("float", target, code.i64("add", done, position))
                code.store(vector("float", lanes), values, pointer)


def add_marginals(
    code: Assembler,
    strip: dict[str, str],
    pitch: str,
    totals: str,
    lanes: int,
    term: Callable[[Access, str, str, str], str],
) -> None:
    """Adds the sums of a strip's rows and of its columns to `totals`.

    `strip` has the fields of a `Strip`. `term` writes the code for a vector of terms. It is given
    the vector's `Access`, the position of its first element, and the items of that element's row
    and column among the factors.
    """
    assert tuple(strip) == Strip._fields
    wide = vector("double", lanes)
    with code.loop(strip["rows"]) as row:
        start = code.i64("add", strip["offset"], code.i64("mul", row, pitch))
        row_at = code.i64("add", strip["row_at"], row)
        partial = code.variable(wide, "zeroinitializer")
        for position, access in spans(code, strip["columns"], lanes):
            column_at = code.i64("add", strip["column_at"], position)
            terms = term(access, code.i64("add", start, position), row_at, column_at)
            terms = access.keep_valid("double", terms, "0.0")
            code.store(wide, code.let(f"fadd {wide} {code.load(wide, partial)}, {terms}"), partial)
            with code.when(code.i64("icmp ne", strip["sums_columns"], 0)):
                pointer = code.offset("double", totals, column_at)
                total = code.let(f"fadd {wide} {access.load(Storage.F64, pointer)}, {terms}")
                access.store(Storage.F64, total, pointer)
        with code.when(code.i64("icmp ne", strip["sums_rows"], 0)):
            pointer = code.offset("double", totals, row_at)
            earlier = ("double", code.load("double", pointer))
            row_terms = (wide, code.load(wide, partial))
            function = f"llvm.vector.reduce.fadd.{suffix('double', lanes)}"
            total = code.call("double", function, earlier, row_terms)
            code.store("double", total, pointer)
