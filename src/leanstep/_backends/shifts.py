"""A shift by whole items, next to a widening load or a narrowing store, is a single shuffle."""

from leanstep._ir.values import Buffer, Value


def as_load(node: Value) -> tuple[Buffer, int] | None:
    """The buffer that `node` merely loads, and how far it shifts the items up."""
    if node.op == "load":
        return node.attribute, 0
    shift = _constant_shift(node, "shl")
    if shift and node.args[0].op == "load":
        buffer = node.args[0].attribute
        bits = buffer.storage.bits
        return (buffer, shift) if bits >= 8 and shift % bits == 0 else None
    return None


def as_store(buffer: Buffer, node: Value) -> tuple[Value, int]:
    """The value to store, and how far to shift it down."""
    shift, bits = _constant_shift(node, "shr", "sar"), buffer.storage.bits
    return (node.args[0], shift) if shift and bits >= 8 and shift % bits == 0 else (node, 0)


def _constant_shift(node: Value, *ops: str) -> int:
    return node.args[1].attribute if node.op in ops and node.args[1].op == "constant" else 0
