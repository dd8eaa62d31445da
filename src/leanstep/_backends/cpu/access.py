"""Loads and stores of buffers as LLVM instructions."""

from collections.abc import Sequence

from leanstep._backends.cpu.assembler import Assembler, literal, suffix, vector
from leanstep._backends.cpu.instructions import ELEMENT, combine
from leanstep._backends.shifts import Narrowing
from leanstep._ir.values import Storage, Type

_PLAIN = Narrowing()
# An AVX-512 register, seen in two ways.
_BYTES = vector("i8", 64)
_LANES = vector("i32", 16)


class Access:
    """Loads and stores vectors of `lanes` elements.

    If `valid` is given, only that many elements exist, and memory beyond them is not touched.
    """

    def __init__(self, code: Assembler, lanes: int, valid: str | None = None) -> None:
        self._code = code
        self.lanes = lanes
        self._valid = valid

    @property
    def order(self) -> list[int]:
        """The element that each lane holds."""
        return list(range(self.lanes))

    def keep_valid(self, element: str, value: str, filler: str | int) -> str:
        """Returns `value` with `filler` in the lanes that hold no element."""
        if self._valid is None:
            return value
        code = self._code
        type = vector(element, self.lanes)
        mask = f"{vector('i1', self.lanes)} {self._mask(self.order)}"
        padding = code.splat(element, filler, self.lanes)
        return code.let(f"select {mask}, {type} {value}, {type} {padding}")

    def load(self, storage: Storage, pointer: str, shift: int = 0) -> str:
        items = self._read(storage, pointer)
        if storage.bits < 8:
            items = self._unpack(storage, items)
        return self._widen(storage, items, shift)

    def load_fp16(self, pointer: str) -> str:
        code = self._code
        bits = vector("i16", self.lanes)
        halves = vector("half", self.lanes)
        items = code.cast(bits, self._read(Storage.I16, pointer), halves)
        floats = code.let(f"fpext {halves} {items} to {vector('float', self.lanes)}")
        return self._widen(Storage.F32, floats, 0)

    def load_joined(self, high: str, low: str) -> str:
        """Loads the sum of 16-bit items, 16 bits up, and of signed bytes, 8 bits up."""
        parts = self.load(Storage.I16, high, 16), self.load(Storage.I8, low, 8)
        return self._code.let(f"add {vector('i32', self.lanes)} {', '.join(parts)}")

    def store(
        self, storage: Storage, value: str, pointer: str, narrowing: Narrowing = _PLAIN
    ) -> None:
        if storage.bits < 8:
            fields = self._narrow(Storage.U8, self.keep_valid("i32", value, 0), 0)
            items = self._pack(storage, fields)
        elif narrowing.saturates:
            items = self._saturate(value)
        else:
            items = self._narrow(storage, value, narrowing.shift)
        if narrowing.flipped:
            items = self._code.with_constant("xor", "i8", self.lanes, items, narrowing.flipped)
        self._write(storage, items, pointer)

    def _saturate(self, value: str) -> str:
        """Narrows to unsigned bytes, with the nearest byte for a lane that is out of range."""
        code, lanes = self._code, self.lanes
        for op, bound in (("smax", 0), ("smin", 255)):
            value = combine(code, op, lanes, (value, code.splat("i32", bound, lanes)))
        return self._narrow(Storage.U8, value, 0)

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
            return ELEMENT[storage.loads_as], self.lanes
        return f"i{max(8, storage.bits)}", self.lanes // max(1, 8 // storage.bits)

    def _masked(self, pointer: str, count: int) -> list[tuple[str, str]]:
        """The pointer, alignment and mask that a masked load or store of `count` items takes."""
        mask = self._mask(list(range(0, self.lanes, self.lanes // count)))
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
        code, lanes = self._code, self.lanes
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
        code, lanes = self._code, self.lanes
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
        half = self.lanes // 2
        fields = vector("i8", self.lanes)
        if storage is Storage.U1:
            bits = vector("i1", self.lanes)
            flags = code.cast(vector(*self._items(storage)), packed, bits)
            return code.let(f"zext {bits} {flags} to {fields}")
        pairs = vector("i16", half)
        words = code.let(f"zext {vector('i8', half)} {packed} to {pairs}")
        words = code.let(f"or {pairs} {words}, {code.with_constant('shl', 'i16', half, words, 4)}")
        return code.cast(pairs, code.with_constant("and", "i16", half, words, 0x0F0F), fields)

    def _pack(self, storage: Storage, value: str) -> str:
        """The inverse of `_unpack`."""
        code = self._code
        half = self.lanes // 2
        fields = vector("i8", self.lanes)
        if storage is Storage.U1:
            bits = vector("i1", self.lanes)
            flags = code.let(f"trunc {fields} {value} to {bits}")
            return code.cast(bits, flags, vector(*self._items(storage)))
        pairs = vector("i16", half)
        words = code.with_constant("and", "i16", half, code.cast(fields, value, pairs), 0x0F0F)
        words = code.let(f"or {pairs} {words}, {code.with_constant('lshr', 'i16', half, words, 4)}")
        return code.let(f"trunc {pairs} {words} to {vector('i8', half)}")


class VbmiAccess(Access):
    """Moves bytes with AVX-512 VBMI.

    One permutation takes the bytes of two registers, where LLVM would use four instructions.
    """

    def load_joined(self, high: str, low: str) -> str:
        # With its top bit inverted, a signed byte is an unsigned one that is 0x80 too large.
        code, lanes = self._code, self.lanes
        highs = code.split("i16", lanes, self._read(Storage.I16, high), 32)
        lows = code.split("i8", lanes, self._read(Storage.I8, low), 32)
        parts = []
        for words, signed in zip(highs, lows, strict=True):
            words = code.cast(vector("i16", 32), words, _BYTES)
            unsigned = code.with_constant("xor", "i8", 32, signed, 0x80)
            padded = code.shuffle("i8", 32, unsigned, [*range(64)])  # with zeros
            for half in (range(16), range(16, 32)):
                picks = [pick for n in half for pick in (127, 64 + n, 2 * n, 2 * n + 1)]
                parts.append(code.cast(_BYTES, self._permute(words, padded, picks), _LANES))
        return code.with_constant("sub", "i32", lanes, code.join("i32", 16, parts), 0x8000)

    def _saturate(self, value: str) -> str:
        code, lanes = self._code, self.lanes
        registers = code.split("i32", lanes, value, 16) * (64 // lanes)
        (packed,) = _packed(code, "avx512.{}.512", 512, registers, ("packssdw", "packuswb"))
        # Packing works within each quarter of a register.
        picks = [4 * (quad % 4) + quad // 4 for quad in range(lanes // 4)]
        ordered = code.shuffle("i32", 16, code.cast(_BYTES, packed, _LANES), picks)
        return code.cast(vector("i32", lanes // 4), ordered, vector("i8", lanes))

    def _narrow(self, storage: Storage, value: str, shift: int) -> str:
        if storage.bits != 8 or self.lanes < 32:
            return super()._narrow(storage, value, shift)
        code = self._code
        picks = [4 * lane + shift // 8 for lane in range(32)] * 2
        registers = [code.cast(_LANES, x, _BYTES) for x in code.split("i32", self.lanes, value, 16)]
        parts = []
        for first, second in zip(registers[::2], registers[1::2], strict=True):
            parts.append(code.shuffle("i8", 64, self._permute(first, second, picks), [*range(32)]))
        return code.join("i8", 32, parts)

    def _permute(self, first: str, second: str, picks: list[int]) -> str:
        """The bytes that `picks` names. Those of `second` follow those of `first`."""
        code = self._code
        hidden = code.opaque(_LANES, code.cast(_BYTES, literal("i8", picks), _LANES))
        arguments = ((_BYTES, x) for x in (first, code.cast(_LANES, hidden, _BYTES), second))
        return code.call(_BYTES, "llvm.x86.avx512.vpermi2var.qi.512", *arguments)


class Avx2Access(Access):
    """Keeps the elements in the order in which AVX2 widens and narrows them.

    The first half of the elements is in the low halves of the registers, and the rest is in the
    high halves. That avoids crossing a register's halves, which is slow. `lanes` of the narrowest
    items must fill one register.
    """

    @property
    def order(self) -> list[int]:
        return self._by_halves(self.lanes, 4)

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
        code, lanes = self._code, self.lanes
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
        code, lanes = self._code, self.lanes
        bits = storage.bits
        if storage.loads_as is Type.I32:
            value = code.with_constant("lshr", "i32", lanes, value, shift)
            value = code.with_constant("and", "i32", lanes, value, (1 << bits) - 1)
            registers = code.split("i32", lanes, value, 8)
            packings = ("packusdw", "packuswb")[: 16 // bits]
            value = code.join(
                f"i{bits}", 256 // bits, _packed(code, "avx2.{}", 256, registers, packings)
            )
        order = self._by_halves(lanes, 128 // bits)
        item, _ = self._items(storage)
        return code.shuffle(item, lanes, value, [order.index(element) for element in range(lanes)])

    def _saturate(self, value: str) -> str:
        registers = self._code.split("i32", self.lanes, value, 8)
        (packed,) = _packed(self._code, "avx2.{}", 256, registers, ("packssdw", "packuswb"))
        return packed

    def load_joined(self, high: str, low: str) -> str:
        # The sum is taken in 16 bits: a negative byte borrows one from the item above it.
        code, lanes = self._code, self.lanes
        order = self._by_halves(lanes, 8)
        picks = [pick for element in order for pick in (lanes, element)]  # a zero below each byte
        lower = code.shuffle("i8", lanes, self._read(Storage.I8, low), picks)
        lower = code.cast(vector("i8", 2 * lanes), lower, vector("i16", lanes))
        upper = code.shuffle("i16", lanes, self._read(Storage.I16, high), order)
        words = vector("i16", 16)
        in_register = self._by_halves(16, 4)
        parts = []
        for below, above in zip(
            *(code.split("i16", lanes, x, 16) for x in (lower, upper)), strict=True
        ):
            below = code.opaque(words, below)
            above = code.let(
                f"add {words} {above}, {code.with_constant('ashr', 'i16', 16, below, 15)}"
            )
            for start in (0, 8):
                picks = [
                    pick for word in in_register[start : start + 8] for pick in (word, 16 + word)
                ]
                parts.append(
                    code.cast(words, code.shuffle("i16", 16, below, picks, above), vector("i32", 8))
                )
        return code.join("i32", 8, parts)


def _packed(
    code: Assembler, family: str, register_bits: int, registers: list[str], packings: Sequence[str]
) -> list[str]:
    """Applies x86's `packings` to registers of i32. Each makes one register out of two."""
    width = 32
    for name in packings:
        wide = vector(f"i{width}", register_bits // width)
        width //= 2
        narrow = vector(f"i{width}", register_bits // width)
        registers = [
            code.call(narrow, f"llvm.x86.{family.format(name)}", (wide, first), (wide, second))
            for first, second in zip(registers[::2], registers[1::2], strict=True)
        ]
    return registers
