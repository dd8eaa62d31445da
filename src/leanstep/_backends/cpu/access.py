"""Loads and stores of buffers as LLVM instructions."""

from leanstep._backends.cpu.assembler import Assembler, suffix, vector
from leanstep._backends.cpu.instructions import ELEMENT
from leanstep._ir.values import Buffer, Storage, Type, Value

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

    @property
    def order(self) -> list[int]:
        """The element that each lane holds."""
        return list(range(self._lanes))

    def keep_valid(self, element: str, value: str, filler: str | int) -> str:
        if self._valid is None:
            return value
        code, type = self._code, vector(element, self._lanes)
        mask = f"{vector('i1', self._lanes)} {self._mask(1)}"
        padding = code.splat(element, filler, self._lanes)
        return code.let(f"select {mask}, {type} {value}, {type} {padding}")

    def load(self, storage: Storage, pointer: str, shift: int = 0) -> str:
        code = self._code
        item, count = self._items(storage)
        type = vector(item, count)
        if self._valid is None:
            value = code.load(type, pointer)
        else:
            function = f"llvm.masked.load.{suffix(item, count)}.p0"
            mask = (vector("i1", count), self._mask(self._lanes // count))
            filler = (type, "zeroinitializer")
            value = code.call(type, function, ("ptr", pointer), ("i32", "1"), mask, filler)
        return self._widen(storage, value, shift) if storage.loads_as is Type.I32 else value

    def store(self, storage: Storage, value: str, pointer: str, shift: int = 0) -> None:
        code = self._code
        item, count = self._items(storage)
        type = vector(item, count)
        if storage.loads_as is Type.I32:
            value = self._narrow(storage, value, shift)
        if self._valid is None:
            code.store(type, value, pointer)
        else:
            function = f"llvm.masked.store.{suffix(item, count)}.p0"
            mask = (vector("i1", count), self._mask(self._lanes // count))
            code.call("void", function, (type, value), ("ptr", pointer), ("i32", "1"), mask)

    def _items(self, storage: Storage) -> tuple[str, int]:
        """The type of what memory holds, and how many of them fill the lanes."""
        if storage.loads_as is not Type.I32:
            return ELEMENT[storage.loads_as], self._lanes
        return f"i{max(8, storage.bits)}", self._lanes // max(1, 8 // storage.bits)

    def _mask(self, per_item: int) -> str:
        assert self._valid is not None
        code, items = self._code, self._lanes // per_item
        starts = ", ".join(f"i32 {lane}" for lane in range(0, self._lanes, per_item))
        valid = code.splat("i32", code.let(f"trunc i64 {self._valid} to i32"), items)
        return code.let(f"icmp slt {vector('i32', items)} <{starts}>, {valid}")

    def _widen(self, storage: Storage, items: str, shift: int) -> str:
        if shift:
            return self._spread(storage, items, shift)
        type = vector(*self._items(storage))
        if storage.bits < 8:
            items, type = self._unpack(storage, items)
        widen = "sext" if storage.signed else "zext"
        return self._code.let(f"{widen} {type} {items} to {vector('i32', self._lanes)}")

    def _narrow(self, storage: Storage, value: str, shift: int) -> str:
        if storage.bits < 8:
            return self._pack(storage, self.keep_valid("i32", value, 0))
        if shift:
            return self._gather(storage, value, shift)
        type = vector(*self._items(storage))
        return self._code.let(f"trunc {vector('i32', self._lanes)} {value} to {type}")

    def _spread(self, storage: Storage, items: str, shift: int) -> str:
        """Each item in its lane, `shift` bits up, among zeros."""
        code, lanes, item = self._code, self._lanes, f"i{storage.bits}"
        places = range(0, 32, storage.bits)
        picks = [at if place == shift else lanes for at in self.order for place in places]
        spread = code.shuffle(item, lanes, items, picks)
        return code.let(f"bitcast {vector(item, len(picks))} {spread} to {vector('i32', lanes)}")

    def _gather(self, storage: Storage, value: str, shift: int) -> str:
        """The inverse of `_spread`."""
        code, lanes, item = self._code, self._lanes, f"i{storage.bits}"
        count = 32 // storage.bits
        parts = code.let(f"bitcast {vector('i32', lanes)} {value} to {vector(item, count * lanes)}")
        picks = [self.order.index(at) * count + shift // storage.bits for at in range(lanes)]
        return code.shuffle(item, count * lanes, parts, picks)

    # LLVM takes vectors of i4 apart lane by lane, so a byte's halves are moved by shifts.

    def _unpack(self, storage: Storage, packed: str) -> tuple[str, str]:
        if storage is Storage.U1:
            octets, bits = vector("i8", self._lanes // 8), vector("i1", self._lanes)
            return self._code.let(f"bitcast {octets} {packed} to {bits}"), bits
        assert storage is Storage.U4
        code, half = self._code, self._lanes // 2
        pairs, fields = vector("i16", half), vector("i8", self._lanes)
        x = code.let(f"zext {vector('i8', half)} {packed} to {pairs}")
        x = code.let(f"or {pairs} {x}, {code.with_constant('shl', 'i16', half, x, 4)}")
        x = code.with_constant("and", "i16", half, x, 0x0F0F)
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
        x = code.with_constant("and", "i16", half, x, 0x0F0F)
        x = code.let(f"or {pairs} {x}, {code.with_constant('lshr', 'i16', half, x, 4)}")
        return code.let(f"trunc {pairs} {x} to {vector('i8', half)}")


class EvenOddAccess(Access):
    """Whole vectors with the even elements in their first half, and the odd ones in the second.

    Neighbours in memory then share a lane of two registers, and narrow values are parted and joined
    without crossing the register's halves, which is slow in AVX2.
    """

    def __init__(self, code: Assembler, lanes: int) -> None:
        super().__init__(code, lanes)

    @staticmethod
    def takes(buffer: Buffer) -> bool:
        return buffer.per_block or 4 <= buffer.storage.bits <= 16

    @property
    def order(self) -> list[int]:
        return [*range(0, self._lanes, 2), *range(1, self._lanes, 2)]

    def _widen(self, storage: Storage, items: str, shift: int) -> str:
        code, half = self._code, self._lanes // 2
        if storage is Storage.U4:
            pairs = code.let(f"zext {vector('i8', half)} {items} to {vector('i32', half)}")
            even = code.with_constant("and", "i32", half, pairs, 15)
            odd = code.with_constant("lshr", "i32", half, pairs, 4)
            return code.join("i32", half, [even, odd])
        if shift or not storage.signed:
            return self._spread(storage, items, shift)
        on_top = self._spread(storage, items, 32 - storage.bits)
        return code.with_constant("ashr", "i32", self._lanes, on_top, 32 - storage.bits)

    def _narrow(self, storage: Storage, value: str, shift: int) -> str:
        if storage.bits == 8:
            return self._gather(storage, value, shift)
        code, half, bits = self._code, self._lanes // 2, storage.bits
        even, odd = code.split("i32", self._lanes, value, half)
        if shift:
            even = code.with_constant("lshr", "i32", half, even, bits)
            odd = code.with_constant("and", "i32", half, odd, -(1 << bits))
        else:
            even = code.with_constant("and", "i32", half, even, (1 << bits) - 1)
            odd = code.with_constant("shl", "i32", half, odd, bits)
        type = vector("i32", half)
        pairs = code.let(f"or {type} {even}, {odd}")
        cast = "trunc" if storage is Storage.U4 else "bitcast"
        return code.let(f"{cast} {type} {pairs} to {vector(*self._items(storage))}")
