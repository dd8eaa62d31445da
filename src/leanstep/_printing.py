"""What the commands print: refusals, sizes and tables."""

from collections.abc import Sequence


class Refusal(Exception):
    """A command cannot go on. The message is one line for the user."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator and its mmap raise plain RuntimeErrors."""
    return (
        isinstance(error, MemoryError)
        or "allocate memory" in str(error)
        or "bad_alloc" in str(error)
    )


def first_sentence(error: BaseException) -> str:
    """torch's errors go on with advice for programmers."""
    if is_out_of_memory(error):
        return "there is not enough memory"
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__


def printable(text: str) -> str:
    """A name from a file must not start a line of its own, or steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def size(count: float) -> str:
    for unit, power in (("GB", 9), ("MB", 6), ("kB", 3)):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first columns are text, and go to the left; the rest are numbers."""
    rows = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [str.ljust if index < text_columns else str.rjust for index in range(len(widths))]
    return "\n".join(
        "  ".join(side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True))
        for row in rows
    )
