"""Loads and stores of buffers as LLVM instructions."""

from leanstep._backends.cpu.assembler import Assembler, literal, suffix, vector
from leanstep._backends.cpu.instructions import ELEMENT
from leanstep._ir.values import Storage, Type


class Access:
    """Loads and stores vectors of `lanes` elements.

    If `valid` is given, only that many elements exist, and memory beyond them is not touched.
    """

    def __init__(self, code: Assembler, lanes: int, valid: str | None = None) -> None:
        self._code = code
        self._lanes = lanes
        self._valid = valid

    @property
    def order(self) -> list[int]:
        """The element that each lane holds."""
        return list(range(self._lanes))

    def keep_valid(self, element: str, value: str, filler: str | int) -> str:
        """Returns `value` with `filler` in the lanes that hold no element."""
        if self._valid is None:
            return value
        code = self._code
        type = vector(element, self._lanes)
        mask = f"{vector('i1', self._lanes)} {self._mask(self.order)}"
        padding = code.splat(element, filler, self._lanes)
        return code.let(f"select {mask}, {type} {value}, {type} {padding}")

    def load(self, storage: Storage, pointer: str, shift: int = 0) -> str:
        items = self._read(storage, pointer)
        if storage.bits < 8:
            items = self._unpack(storage, items)
        return self._widen(storage, items, shift)

    def load_fp16(self, pointer: str) -> str:
        code = self._code
        bits = vector("i16", self._lanes)
        halves = vector("half", self._lanes)
        items = code.cast(bits, self._read(Storage.I16, pointer), halves)
        floats = code.let(f"fpext {halves} {items} to {vector('float', self._lanes)}")
        return self._widen(Storage.F32, floats, 0)

    def store(self, storage: Storage, value: str, pointer: str, shift: int = 0) -> None:
        if storage.bits < 8:
            fields = self._narrow(Storage.U8, self.keep_valid("i32", value, 0), 0)
            items = self._pack(storage, fields)
        else:
            items = self._narrow(storage, value, shift)
        self._write(storage, items, pointer)

    def _read(self, storage: Storage, pointer: str) -> str:
        item, count = self._items(storage)
        type = vector(item, count)
        if self._valid is None:
            return self._code.load(type, pointer)
        function = f"llvm.masked.load.{suffix(item, count)}.p0"
        filler = (type, "zeroinitializer")
        return self._code.call(type, function, *self._masked(pointer, count), filler)

    def _write(self, storage: Storage, items: str, pointer: str) -> None:
        item, count = self._items(storage)
        type = vector(item, count)
        if self._valid is None:
            self._code.store(type, items, pointer)
        else:
            function = f"llvm.masked.store.{suffix(item, count)}.p0"
            self._code.call("void", function, (type, items), *self._masked(pointer, count))

    def _items(self, storage: Storage) -> tuple[str, int]:
        """The type of the items in memory, and how many of them hold one vector's elements."""
        if storage.loads_as is not Type.I32:
            return ELEMENT[storage.loads_as], self._lanes
        return f"i{max(8, storage.bits)}", self._lanes // max(1, 8 // storage.bits)

    def _masked(self, pointer: str, count: int) -> list[tuple[str, str]]:
        """The pointer, alignment and mask that a masked load or store of `count` items takes."""
        mask = self._mask(list(range(0, self._lanes, self._lanes // count)))
        return [("ptr", pointer), ("i32", "1"), (vector("i1", count), mask)]

    def _mask(self, elements: list[int]) -> str:
        """A vector that says of each of these elements whether it exists."""
        code = self._code
        count = len(elements)
        valid = code.splat("i32", code.let(f"trunc i64 {self._valid} to i32"), count)
        return code.let(f"icmp slt {vector('i32', count)} {literal('i32', elements)}, {valid}")

    def _widen(self, storage: Storage, items: str, shift: int) -> str:
        """Turns whole-byte items in the order of memory into lanes, shifted `shift` bits up."""
        if storage.loads_as is not Type.I32:
            return items
        code, lanes = self._code, self._lanes
        bits = max(8, storage.bits)
        if shift + bits == 32:
            return self._spread(bits, lanes, items, self.order, shift)
        widen = "sext" if storage.signed else "zext"
        value = code.let(f"{widen} {vector(f'i{bits}', lanes)} {items} to {vector('i32', lanes)}")
        return code.with_constant("shl", "i32", lanes, value, shift)

    def _narrow(self, storage: Storage, value: str, shift: int) -> str:
        """The inverse of `_widen`."""
        if storage.loads_as is not Type.I32:
            return value
        code, lanes = self._code, self._lanes
        item = f"i{storage.bits}"
        if not shift:
            return code.let(f"trunc {vector('i32', lanes)} {value} to {vector(item, lanes)}")
        count = 32 // storage.bits
        parts = code.cast(vector("i32", lanes), value, vector(item, count * lanes))
        picks = [at * count + shift // storage.bits for at in range(lanes)]
        return code.shuffle(item, count * lanes, parts, picks)

    def _spread(self, bits: int, count: int, items: str, chosen: list[int], shift: int) -> str:
        """Puts each of the `chosen` among `count` items into an i32 lane, `shift` bits up.

        The other bits of the lanes are zero.
        """
        code = self._code
        item = f"i{bits}"
        zero = count  # a pick beyond the last item gives zero
        picks = []
        for index in chosen:
            picks += [index if place == shift else zero for place in range(0, 32, bits)]
        spread = code.shuffle(item, count, items, picks)
        return code.cast(vector(item, len(picks)), spread, vector("i32", len(chosen)))

    # LLVM takes vectors of i4 apart lane by lane, so a byte's halves are moved by shifts.

    def _unpack(self, storage: Storage, packed: str) -> str:
        """Gives each field of 1 or 4 bits a byte of its own."""
        code = self._code
        half = self._lanes // 2
        fields = vector("i8", self._lanes)
        if storage is Storage.U1:
            bits = vector("i1", self._lanes)
            flags = code.cast(vector(*self._items(storage)), packed, bits)
            return code.let(f"zext {bits} {flags} to {fields}")
        pairs = vector("i16", half)
        words = code.let(f"zext {vector('i8', half)} {packed} to {pairs}")
        words = code.let(f"or {pairs} {words}, {code.with_constant('shl', 'i16', half, words, 4)}")
        return code.cast(pairs, code.with_constant("and", "i16", half, words, 0x0F0F), fields)

    def _pack(self, storage: Storage, value: str) -> str:
        """The inverse of `_unpack`."""
        code = self._code
        half = self._lanes // 2
        fields = vector("i8", self._lanes)
        if storage is Storage.U1:
            bits = vector("i1", self._lanes)
            flags = code.let(f"trunc {fields} {value} to {bits}")
            return code.cast(bits, flags, vector(*self._items(storage)))
        pairs = vector("i16", half)
        words = code.with_constant("and", "i16", half, code.cast(fields, value, pairs), 0x0F0F)
        words = code.let(f"or {pairs} {words}, {code.with_constant('lshr', 'i16', half, words, 4)}")
        return code.let(f"trunc {pairs} {words} to {vector('i8', half)}")


class VbmiAccess(Access):
    """Narrows to bytes with AVX-512 VBMI.

    One permutation takes the bytes of two registers, where LLVM would use four instructions.
    """

    def _narrow(self, storage: Storage, value: str, shift: int) -> str:
        if storage.bits != 8 or self._lanes < 32:
            return super()._narrow(storage, value, shift)
        code = self._code
        words = vector("i32", 16)
        type = vector("i8", 64)
        picks = literal("i8", [4 * lane + shift // 8 for lane in range(32)] * 2)
        picks = code.opaque(words, code.cast(type, picks, words))
        registers = code.split("i32", self._lanes, value, 16)
        parts = []
        for first, second in zip(registers[::2], registers[1::2], strict=True):
            arguments = ((type, code.cast(words, x, type)) for x in (first, picks, second))
            both = code.call(type, "llvm.x86.avx512.vpermi2var.qi.512", *arguments)
            parts.append(code.shuffle("i8", 64, both, list(range(32))))
        return code.join("i8", 32, parts)


class Avx2Access(Access):
    """Keeps the elements in the order in which AVX2 widens and narrows them.

    The first half of the elements is in the low halves of the registers, and the rest is in the
    high halves. That avoids crossing a register's halves, which is slow. `lanes` of the narrowest
    items must fill one register.
    """

    @property
    def order(self) -> list[int]:
        return self._by_halves(self._lanes, 4)

    @staticmethod
    def _by_halves(count: int, run: int) -> list[int]:
        """The numbers below `count`, in runs taken from the first and the second half in turn."""
        order: list[int] = []
        for start in range(0, count // 2, run):
            for half in (0, count // 2):
                order.extend(range(start + half, start + half + run))
        return order

    # AVX2 cannot mask narrow items, so a short vector goes through a copy.

    def _read(self, storage: Storage, pointer: str) -> str:
        code = self._code
        type = vector(*self._items(storage))
        if self._valid is not None:
            padded = code.variable(type, "zeroinitializer")
            self._copy(storage, pointer, padded)
            pointer = padded
        return code.load(type, pointer)

    def _write(self, storage: Storage, items: str, pointer: str) -> None:
        type = vector(*self._items(storage))
        if self._valid is None:
            self._code.store(type, items, pointer)
        else:
            self._copy(storage, self._code.variable(type, items), pointer)

    def _copy(self, storage: Storage, source: str, target: str) -> None:
        code = self._code
        bits = code.i64("mul", str(self._valid), storage.bits)
        size = code.i64("udiv", code.i64("add", bits, 7), 8)
        code.copy(source, target, size)

    def _widen(self, storage: Storage, items: str, shift: int) -> str:
        code, lanes = self._code, self._lanes
        bits = max(8, storage.bits)
        if storage.loads_as is not Type.I32:
            return code.shuffle("float", lanes, items, self.order)
        item = f"i{bits}"
        count = 256 // bits
        # Signed items go to the top of a lane, so that shifting them down extends the sign.
        place = 32 - bits if storage.signed else shift
        items = code.shuffle(item, lanes, items, self._by_halves(lanes, count // 2))
        order = self._by_halves(count, 4)
        # Unless they are hidden, LLVM merges these shuffles with others, and crosses halves again.
        parts = []
        for register in code.split(item, lanes, items, count):
            for start in range(0, count, 8):
                spread = self._spread(bits, count, register, order[start : start + 8], place)
                parts.append(code.opaque(vector("i32", 8), spread))
        return code.with_constant("ashr", "i32", lanes, code.join("i32", 8, parts), place - shift)

    def _narrow(self, storage: Storage, value: str, shift: int) -> str:
        code, lanes = self._code, self._lanes
        bits = storage.bits
        if storage.loads_as is Type.I32:
            value = code.with_constant("lshr", "i32", lanes, value, shift)
            value = code.with_constant("and", "i32", lanes, value, (1 << bits) - 1)
            registers = code.split("i32", lanes, value, 8)
            packings = [("packusdw", 32), ("packuswb", 16)]  # each halves the width of the items
            for name, width in packings[: 16 // bits]:
                wide = vector(f"i{width}", 256 // width)
                narrow = vector(f"i{width // 2}", 512 // width)
                registers = [
                    code.call(narrow, f"llvm.x86.avx2.{name}", (wide, a), (wide, b))
                    for a, b in zip(registers[::2], registers[1::2], strict=True)
                ]
            value = code.join(f"i{bits}", 256 // bits, registers)
        order = self._by_halves(lanes, 128 // bits)
        item, _ = self._items(storage)
        return code.shuffle(item, lanes, value, [order.index(element) for element in range(lanes)])
