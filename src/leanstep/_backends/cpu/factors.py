"""Reads products of factors, and adds up marginals."""

from collections.abc import Callable, Iterator

from leanstep._backends.cpu.access import Access
from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._backends.strips import Strip
from leanstep._backends.table import Column
from leanstep._ir.values import Storage


def spans(code: Assembler, length: str, lanes: int) -> Iterator[tuple[str, Access]]:
    """Writes a loop over a run's whole vectors, and then its rest. Gives each one's position."""
    whole = code.i64("and", length, -lanes)
    with code.loop(whole, lanes) as position:
        yield position, Access(code, lanes)
    with code.when(code.i64("icmp ne", whole, length)):
        yield whole, Access(code, lanes, code.i64("sub", length, whole))


def product(code: Assembler, access: Access, lanes: int, row: str, columns: str) -> str:
    """Of one row's value, and of the vector that `columns` points to."""
    values = code.splat("float", row, lanes), access.load(Storage.F32, columns)
    return code.let(f"fmul {vector('float', lanes)} {', '.join(values)}")


def expand(
    code: Assembler, job: str, lanes: int, span: tuple[str, str], targets: dict[str, str]
) -> None:
    """Write the products for a span of the job's elements, from each of the factors to its target.

    A tile then loads them like any buffer, wherever the matrices' rows begin.
    """
    columns_at, height, width, origin = (
        code.load_at("i64", job, n) for n in range(Column.COLUMNS_AT, Column.ORIGIN + 1)
    )
    first_row, first_column = code.divmod(code.i64("add", origin, span[0]), width)
    end = code.i64("add", first_column, code.i64("sub", span[1], span[0]))
    rows = code.variable("i64", first_row)
    with code.loop(end, width) as row_start:
        row = code.load("i64", rows)
        code.store("i64", code.i64("add", row, 1), rows)
        column = code.select(code.i64("icmp eq", row_start, 0), first_column, 0)
        length = code.i64("sub", code.i64("min", width, code.i64("sub", end, row_start)), column)
        column_at = code.i64(
            "add", columns_at, code.i64("mul", code.i64("udiv", row, height), width)
        )
        column_at = code.i64("add", column_at, column)
        done = code.i64("sub", code.i64("add", row_start, column), first_column)
        of_row = {source: code.load_at("float", source, row) for source in targets}
        for position, access in spans(code, length, lanes):
            for source, target in targets.items():
                columns = code.offset("float", source, code.i64("add", column_at, position))
                values = product(code, access, lanes, of_row[source], columns)
                code.store(
                    vector("float", lanes),
                    values,
                    code.offset("float", target, code.i64("add", done, position)),
                )


def add_marginals(
    code: Assembler,
    strip: dict[str, str],
    pitch: str,
    totals: str,
    lanes: int,
    term: Callable[[Access, str, str, str], str],
) -> None:
    """`strip` has the fields of a `Strip`. `term` gets a vector's element and its two items."""
    assert tuple(strip) == Strip._fields
    wide = vector("double", lanes)
    with code.loop(strip["rows"]) as row:
        start = code.i64("add", strip["offset"], code.i64("mul", row, pitch))
        row_at, partial = (
            code.i64("add", strip["row_at"], row),
            code.variable(wide, "zeroinitializer"),
        )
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
            arguments = ("double", code.load("double", pointer)), (wide, code.load(wide, partial))
            total = code.call(
                "double", f"llvm.vector.reduce.fadd.{suffix('double', lanes)}", *arguments
            )
            code.store("double", total, pointer)
