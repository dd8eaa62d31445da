"""The vocabulary, and access to buffers, as LLVM instructions on any number of lanes."""

from __future__ import annotations

import struct

import numpy as np

from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._vocabulary import Buffer, Storage, Type, Value

ELEMENT = {Type.BOOL: "i1", Type.I32: "i32", Type.F32: "float", Type.F64: "double"}

_INTEGER = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    "shr": "lshr",
    "sar": "ashr",
    "lt": "icmp slt",
    "eq": "icmp eq",
}
_FLOAT = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div")},
    "lt": "fcmp olt",
    "eq": "fcmp oeq",
}
_INTRINSICS = {"sqrt": "llvm.sqrt", "abs": "llvm.fabs", "pow": "llvm.pow"}
_CASTS = {
    (Type.F32, Type.F64): "fpext",
    (Type.F64, Type.F32): "fptrunc",
    (Type.F32, Type.I32): "fptosi",
    (Type.F64, Type.I32): "fptosi",
    (Type.I32, Type.F32): "sitofp",
    (Type.I32, Type.F64): "sitofp",
    (Type.BOOL, Type.I32): "zext",
}


def spell_constant(node: Value) -> str:
    if node.type is Type.I32:
        return str(node.attribute)
    number = float(np.float32(node.attribute)) if node.type is Type.F32 else node.attribute
    return "0x" + struct.pack(">d", number).hex()


def compute(code: Assembler, node: Value, args: list[str], lanes: int) -> str:
    """Emit one operation that works lane by lane."""
    element, source = ELEMENT[node.type], node.args[-1].type
    result, operand = vector(element, lanes), vector(ELEMENT[source], lanes)
    if node.op == "select":
        condition, if_true, if_false = args
        mask = vector("i1", lanes)
        return code.let(f"select {mask} {condition}, {result} {if_true}, {result} {if_false}")
    if node.op in ("cast", "bitcast"):
        op = _CASTS[source, node.type] if node.op == "cast" else "bitcast"
        value = code.let(f"{op} {operand} {args[0]} to {result}")
        return code.let(f"freeze {result} {value}") if op == "fptosi" else value
    if node.op in _INTRINSICS:
        function = f"{_INTRINSICS[node.op]}.{suffix(element, lanes)}"
        return code.call(result, function, *((result, arg) for arg in args))
    op = (_FLOAT if source in (Type.F32, Type.F64) else _INTEGER)[node.op]
    return code.let(f"{op} {operand} {args[0]}, {args[1]}")


# A shift by whole bytes next to a widening load or a narrowing store is a single shuffle.


def as_load(node: Value) -> tuple[Buffer, int] | None:
    """The buffer that `node` merely loads, and the shift to give `Access.load`."""
    if node.op == "load":
        return node.attribute, 0
    shift = _constant_shift(node, "shl")
    if shift in (16, 24) and node.args[0].op == "load":
        buffer = node.args[0].attribute
        return (buffer, shift) if shift + buffer.storage.bits == 32 else None
    return None


def as_store(buffer: Buffer, node: Value) -> tuple[Value, int]:
    """The value and the shift to give `Access.store`."""
    shift, bits = _constant_shift(node, "shr", "sar"), buffer.storage.bits
    return (node.args[0], shift) if shift and bits >= 8 and shift % bits == 0 else (node, 0)


def _constant_shift(node: Value, *ops: str) -> int:
    return node.args[1].attribute if node.op in ops and node.args[1].op == "constant" else 0


class Access:
    """Loads and stores of `lanes` elements; if `valid` is given, only so many of them exist."""

    def __init__(self, code: Assembler, lanes: int, valid: str | None = None) -> None:
        self._code, self._lanes, self._valid = code, lanes, valid

    def keep_valid(self, element: str, value: str, filler: str | int) -> str:
        if self._valid is None:
            return value
        code, type = self._code, vector(element, self._lanes)
        mask = f"{vector('i1', self._lanes)} {self._mask(1)}"
        padding = code.splat(element, filler, self._lanes)
        return code.let(f"select {mask}, {type} {value}, {type} {padding}")

    def load(self, storage: Storage, pointer: str, shift: int = 0) -> str:
        code, lanes = self._code, self._lanes
        item, per_item = _item(storage)
        type = vector(item, lanes // per_item)
        if self._valid is None:
            value = code.load(type, pointer)
        else:
            function = f"llvm.masked.load.{suffix(item, lanes // per_item)}.p0"
            mask = (vector("i1", lanes // per_item), self._mask(per_item))
            filler = (type, "zeroinitializer")
            value = code.call(type, function, ("ptr", pointer), ("i32", "1"), mask, filler)
        if storage.loads_as is not Type.I32:
            return value
        if shift:
            count = 32 // storage.bits
            picks = [
                lane if part == count - 1 else lanes
                for lane in range(lanes)
                for part in range(count)
            ]
            spread = code.shuffle(item, lanes, value, picks)
            return code.let(
                f"bitcast {vector(item, len(picks))} {spread} to {vector('i32', lanes)}"
            )
        if per_item > 1:
            value, type = self._unpack(storage, value)
        widen = "sext" if storage.signed else "zext"
        return code.let(f"{widen} {type} {value} to {vector('i32', lanes)}")

    def store(self, storage: Storage, value: str, pointer: str, shift: int = 0) -> None:
        code, lanes = self._code, self._lanes
        item, per_item = _item(storage)
        type = vector(item, lanes // per_item)
        if per_item > 1:
            value = self._pack(storage, self.keep_valid("i32", value, 0))
        elif shift:
            count = 32 // storage.bits
            parts = code.let(
                f"bitcast {vector('i32', lanes)} {value} to {vector(item, count * lanes)}"
            )
            picks = list(range(shift // storage.bits, count * lanes, count))
            value = code.shuffle(item, count * lanes, parts, picks)
        elif storage.loads_as is Type.I32:
            value = code.let(f"trunc {vector('i32', lanes)} {value} to {type}")
        if self._valid is None:
            code.store(type, value, pointer)
        else:
            function = f"llvm.masked.store.{suffix(item, lanes // per_item)}.p0"
            mask = (vector("i1", lanes // per_item), self._mask(per_item))
            code.call("void", function, (type, value), ("ptr", pointer), ("i32", "1"), mask)

    def _mask(self, per_item: int) -> str:
        assert self._valid is not None
        code, items = self._code, self._lanes // per_item
        starts = ", ".join(f"i32 {lane}" for lane in range(0, self._lanes, per_item))
        valid = code.splat("i32", code.let(f"trunc i64 {self._valid} to i32"), items)
        return code.let(f"icmp slt {vector('i32', items)} <{starts}>, {valid}")

    # LLVM takes vectors of i4 apart lane by lane, so a byte's halves are moved by shifts.

    def _unpack(self, storage: Storage, packed: str) -> tuple[str, str]:
        if storage is Storage.U1:
            octets, bits = vector("i8", self._lanes // 8), vector("i1", self._lanes)
            return self._code.let(f"bitcast {octets} {packed} to {bits}"), bits
        assert storage is Storage.U4
        code, half = self._code, self._lanes // 2
        pairs, fields = vector("i16", half), vector("i8", self._lanes)
        x = code.let(f"zext {vector('i8', half)} {packed} to {pairs}")
        high = code.let(f"shl {pairs} {x}, {code.splat('i16', 4, half)}")
        x = code.let(f"or {pairs} {x}, {high}")
        x = code.let(f"and {pairs} {x}, {code.splat('i16', 0x0F0F, half)}")
        return code.let(f"bitcast {pairs} {x} to {fields}"), fields

    def _pack(self, storage: Storage, value: str) -> str:
        if storage is Storage.U1:
            octets, bits = vector("i8", self._lanes // 8), vector("i1", self._lanes)
            x = self._code.let(f"trunc {vector('i32', self._lanes)} {value} to {bits}")
            return self._code.let(f"bitcast {bits} {x} to {octets}")
        assert storage is Storage.U4
        code, half = self._code, self._lanes // 2
        pairs, fields = vector("i16", half), vector("i8", self._lanes)
        x = code.let(f"trunc {vector('i32', self._lanes)} {value} to {fields}")
        x = code.let(f"bitcast {fields} {x} to {pairs}")
        x = code.let(f"and {pairs} {x}, {code.splat('i16', 0x0F0F, half)}")
        high = code.let(f"lshr {pairs} {x}, {code.splat('i16', 4, half)}")
        x = code.let(f"or {pairs} {x}, {high}")
        return code.let(f"trunc {pairs} {x} to {vector('i8', half)}")


def _item(storage: Storage) -> tuple[str, int]:
    """The type of what memory holds, and how many elements one of them packs."""
    if storage.loads_as is not Type.I32:
        return ELEMENT[storage.loads_as], 1
    return f"i{max(8, storage.bits)}", max(1, 8 // storage.bits)
