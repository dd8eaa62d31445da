"""Finds operations that a back end can fold into a load or a store.

A shift by whole items, after a widening load or before a narrowing store, is a single shuffle.
Other work is cheaper on the narrow items, since a register holds more of those.
"""

from typing import NamedTuple

from leanstep._ir.values import Buffer, Storage, Value


def as_load(node: Value) -> tuple[Buffer, int] | None:
    """If `node` is just a load, perhaps shifted up by whole items, return its buffer and shift."""
    if node.op == "load":
        return node.attribute, 0
    shift = _constant_operand(node, "shl")
    if shift and node.args[0].op == "load":
        buffer = node.args[0].attribute
        if _is_whole_items(shift, buffer):
            return buffer, shift
    return None


def as_joined_load(node: Value) -> tuple[Buffer, Buffer] | None:
    """If `node` adds the signed byte of one buffer below the 16 bits of another, return both."""
    loads = [as_load(arg) for arg in node.args] if node.op == "add" else [None, None]
    high, low = loads
    if high is None or low is None:
        return None
    places = [(buffer.storage, shift) for buffer, shift in (high, low)]
    return (high[0], low[0]) if places == [(Storage.I16, 16), (Storage.I8, 8)] else None


class Narrowing(NamedTuple):
    """How a store gets its items from the lanes of a value."""

    shift: int = 0
    """By how many bits the lanes are shifted down first."""
    flipped: int = 0
    """The bits of a byte that are then inverted."""
    saturates: bool = False
    """Whether lanes are clamped to the range of an unsigned byte, and not cut off."""


def as_store(buffer: Buffer, node: Value) -> tuple[Value, Narrowing]:
    """Return the value to store for `node`, and how to narrow it."""
    if buffer.storage is Storage.U8 and (unclamped := _clamped_to_byte(node)) is not None:
        return unclamped, Narrowing(saturates=True)
    flipped = _constant_operand(node, "xor") & 0xFF if buffer.storage.bits == 8 else 0
    if flipped:
        node = node.args[0]
    shift = _constant_operand(node, "shr", "sar")
    if shift and _is_whole_items(shift, buffer):
        return node.args[0], Narrowing(shift, flipped)
    return node, Narrowing(0, flipped)


def _clamped_to_byte(node: Value) -> Value | None:
    """If `node` is `clamp(x, 0, 255)`, return `x`."""
    for bound, place in ((255, 0), (0, 1)):  # the bound's place in the comparison
        if node.op != "select" or node.args[0].op != "lt":
            return None
        condition, chosen, other = node.args
        compares_them = condition.args[place] is chosen and condition.args[1 - place] is other
        if not (compares_them and chosen.op == "constant" and chosen.attribute == bound):
            return None
        node = other
    return node


def _is_whole_items(shift: int, buffer: Buffer) -> bool:
    bits = buffer.storage.bits
    return bits >= 8 and shift % bits == 0


def _constant_operand(node: Value, *ops: str) -> int:
    """The second operand of `node`, if that is constant and `node` is one of `ops`, or else 0."""
    return node.args[1].attribute if node.op in ops and node.args[1].op == "constant" else 0
