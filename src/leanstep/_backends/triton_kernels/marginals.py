"""Prints a program with marginals as Triton source. Each GPU program takes one `Strip`."""

from leanstep._backends.strips import Strip
from leanstep._backends.table import Column, columns, table_width
from leanstep._backends.triton_kernels.expressions import DTYPE, item_dtype, pointer
from leanstep._backends.triton_kernels.source import Text, sweep_heading
from leanstep._ir.program import Program
from leanstep._ir.values import MARGINALS, Buffer, Factors, Level

STRIP_SIDES = 16, 128
"""The height of a strip of rows, and the width of a strip of columns.

They are also the sides of the tile that moves along a strip.
"""

_VECTOR = 8  # elements
_VECTOR_BYTES = 16


def marginals_source(program: Program) -> str:
    text = Text(program)
    height, width = STRIP_SIDES
    operands: list[Buffer | Factors] = [*program.buffers, *program.factors]
    # The kernel takes the same arguments as any sweep, though it has its own tiles and no sums.
    with text.under(sweep_heading(program)):
        text.add(f"strip = chunks + tl.program_id(0).to(tl.int64) * {len(Strip._fields)}")
        for number, name in enumerate(Strip._fields):
            text.add(f"{name} = tl.load(strip + {number})")
        text.add(f"fields = jobs + job * {table_width(program)}")
        text.add(f"pitch = tl.load(fields + {Column.ROW_LENGTH.value})")
        text.read_uniforms(program)
        for number, operand in enumerate(operands):
            first = "offset" if isinstance(operand, Buffer) else "column_at"
            text.add(f"address{number} = tl.load(fields + {columns(program)[operand]})")
            if isinstance(operand, Buffer):
                text.add(f"address{number} += moved{number}")
            text.add(f"start{number} = address{number} + {first} * {operand.storage.bits // 8}")
        text.add(f"down, across = tl.arange(0, {height})[:, None], tl.arange(0, {width})[None, :]")
        text.add(f"total = tl.full(({height}, {width}), 0, tl.float64)")
        starts = " | ".join(
            f"start{number}" for number, operand in enumerate(operands) if operand is not MARGINALS
        )
        stray = f"(({starts}) & {_VECTOR_BYTES - 1}) | ((pitch | columns) & {_VECTOR - 1})"
        with text.under(f"if ({stray}) == 0:"):
            _walk(text, program, operands, is_aligned=True)
        with text.under("else:"):
            _walk(text, program, operands, is_aligned=False)
        totals = pointer(f"address{operands.index(MARGINALS)}", "tl.float64")
        _add_to_totals(text, totals, "row", height, axis=1)
        _add_to_totals(text, totals, "column", width, axis=0)
    return str(text)


def _add_to_totals(text: Text, totals: str, side: str, size: int, axis: int) -> None:
    """Prints code that adds the sum of each row, or of each column, if the strip sums those."""
    with text.under(f"if sums_{side}s != 0:"):
        text.add(f"{side}_items = {totals} + {side}_at + tl.arange(0, {size})")
        mask = f"mask=tl.arange(0, {size}) < {side}s"
        added = f"tl.load({side}_items, {mask}, other=0.0) + tl.reduce(total, {axis}, plus)"
        text.add(f"{side}_sums = {added}")
        text.add("tl.debug_barrier()")  # several threads read an item, and one writes it
        text.add(f"tl.store({side}_items, {side}_sums, {mask})")


def _walk(text: Text, program: Program, operands: list[Buffer | Factors], is_aligned: bool) -> None:
    """Prints the loop that moves a tile along the strip, and adds its terms to `total`."""

    def hinted(value: str, multiple: int) -> str:
        """The same value, in a form from which Triton can tell that loads may be vectors."""
        return f"({value} // {multiple} * {multiple})" if is_aligned else value

    height, width = STRIP_SIDES
    (term,) = program.elementwise_results
    text.add("top, left = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)")
    with text.under("while (top < rows) & (left < columns):"):
        text.add(f"row, column = top + down, {hinted('left', _VECTOR)} + across")
        text.add(f"in_rows, in_columns = row < rows, column < {hinted('columns', _VECTOR)}")
        for node in program.nodes:
            if node.level <= Level.TENSOR:
                continue
            if node.op not in ("load", "product"):
                text.compute(node)
                continue
            number = operands.index(node.attribute)
            dtype = item_dtype(node.attribute.storage)
            start = pointer(f"start{number}", dtype)
            if is_aligned:
                start = f"tl.multiple_of({start}, {_VECTOR_BYTES})"
            if node.op == "load":
                at = f"{start} + (row * {hinted('pitch', _VECTOR)} + column)"
                loaded = f"tl.load({at}, mask=in_rows & in_columns, other=0)"
                text.assign(node, f"{loaded}.to({DTYPE[node.type]})")
            else:
                rows = pointer(f"address{number}", dtype)
                of_row = f"tl.load({rows} + row_at + row, mask=in_rows, other=0)"
                text.assign(node, f"{of_row} * tl.load({start} + column, mask=in_columns, other=0)")
        text.add(f"total += tl.where(in_rows & in_columns, {text.names[term]}, 0.0)")
        text.add(f"top, left = top + sums_columns * {height}, left + sums_rows * {width}")
