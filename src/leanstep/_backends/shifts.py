"""Finds shifts that a back end can fold into a load or a store.

A shift by whole items, after a widening load or before a narrowing store, is a single shuffle.
"""

from leanstep._ir.values import Buffer, Value


def as_load(node: Value) -> tuple[Buffer, int] | None:
    """If `node` is just a load, perhaps shifted up by whole items, return its buffer and shift."""
    if node.op == "load":
        return node.attribute, 0
    shift = _constant_shift(node, "shl")
    if shift and node.args[0].op == "load":
        buffer = node.args[0].attribute
        if _is_whole_items(shift, buffer):
            return buffer, shift
    return None


def as_store(buffer: Buffer, node: Value) -> tuple[Value, int]:
    """Return the value to store for `node`, and by how many bits to shift it down first."""
    shift = _constant_shift(node, "shr", "sar")
    if shift and _is_whole_items(shift, buffer):
        return node.args[0], shift
    return node, 0


def _is_whole_items(shift: int, buffer: Buffer) -> bool:
    bits = buffer.storage.bits
    return bits >= 8 and shift % bits == 0


def _constant_shift(node: Value, *ops: str) -> int:
    """The shift count if `node` is one of `ops` with a constant count, and otherwise 0."""
    return node.args[1].attribute if node.op in ops and node.args[1].op == "constant" else 0
