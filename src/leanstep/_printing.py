"""What the commands print: refusals, sizes and tables."""

from collections.abc import Sequence


class Refusal(Exception):
    """A command cannot go on. The message is one line for the user."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error means that the host's memory ran out.

    It reads the message too, since torch's allocator and its mmap raise plain RuntimeErrors.
    """
    return (
        isinstance(error, MemoryError)
        or "allocate memory" in str(error)
        or "bad_alloc" in str(error)
    )


def first_sentence(error: BaseException) -> str:
    """The start of an error's message. In torch's errors, the rest is advice for programmers."""
    if is_out_of_memory(error):
        return "there is not enough memory"
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0] or type(error).__name__


def printable(text: str) -> str:
    """The text with its unprintable characters escaped.

    A name that comes from a file must not be able to start a new line or control the terminal.
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def size(count: float) -> str:
    """A number of bytes in decimal units, such as "1.5 GB"."""
    for unit, power in (("GB", 9), ("MB", 6), ("kB", 3)):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Lay out rows in columns.

    The first `text_columns` columns are aligned left. The rest hold numbers, and are aligned right.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(cell.ljust(width) if index < text_columns else cell.rjust(width))
        lines.append("  ".join(cells))
    return "\n".join(lines)
