"""Inline PTX for NVIDIA's GPUs, which gives the plain expressions' bits in fewer instructions.

`div.rn` and `sqrt.rn` each compile to an estimate, its correction, and a branch for operands near
the ends of the range. Those branches keep a thread's elements from overlapping. Here the same
estimate and correction run on a whole vector. If any is out of range, a few more steps look for
zeros, which unused rows and idle experts are full of. Only after that do all take the instruction.
"""

from typing import NamedTuple

from leanstep._backends.shifts import Narrowing
from leanstep._backends.triton_kernels.expressions import item_dtype
from leanstep._ir.values import Storage

# Selectors of `prmt`, which picks four bytes from two words.
_ZERO_BYTE = 4  # the first byte of the second word, for which we pass 0
_SIGN_OF = 8  # added to a selector, it gives that byte's sign in all eight bits


class _Rounded(NamedTuple):
    """PTX for one element, with `{a}` and `{b}` as operands and `{y}` as the result."""

    steps: tuple[str, ...]
    """The fast path. It clears the predicate `sound` unless the result is correctly rounded."""
    for_zeros: tuple[str, ...]
    """The second try. It gives a zero in `{a}` its result, and then works out `sound` anew."""
    instruction: str
    """The slow path, which is right for all operands."""


# From 2^-100 up, the remainder is exact. A divisor out of range, an infinity or an overflow leaves
# a quotient of zero or NaN.
_DIVIDE = _Rounded(
    (
        "rcp.approx.ftz.f32 r, {b}",
        "neg.f32 t, {b}",
        "fma.rn.f32 e, t, r, 0f3F800000",
        "fma.rn.f32 r, r, e, r",
        "mul.rn.f32 {y}, {a}, r",
        "fma.rn.f32 e, t, {y}, {a}",
        "fma.rn.f32 {y}, r, e, {y}",
        "abs.f32 t, {a}",
        "setp.ge.and.f32 sound, t, 0f0D800000, sound",
        "abs.f32 t, {y}",
        "setp.ge.and.f32 sound, t, 0f0D800000, sound",
    ),
    (
        "setp.eq.f32 zero, {a}, 0f00000000",
        "copysign.f32 t, {b}, 0f3F800000",
        "setp.ne.f32 known, {b}, 0f00000000",  # and no NaN
        "selp.f32 t, t, 0f7FFFFFFF, known",
        "@zero mul.rn.f32 {y}, {a}, t",
        "abs.f32 t, {a}",
        "@!zero setp.ge.and.f32 sound, t, 0f0D800000, sound",
        "abs.f32 t, {y}",
        "@!zero setp.ge.and.f32 sound, t, 0f0D800000, sound",
    ),
    "div.rn.f32 {y}, {a}, {b}",
)
# Likewise from a root of 2^-50 up. Zeros, subnormals and infinities leave a NaN.
_ROOT = _Rounded(
    (
        "rsqrt.approx.ftz.f32 r, {a}",
        "mul.rn.ftz.f32 {y}, {a}, r",
        "mul.rn.f32 r, r, 0f3F000000",
        "neg.f32 t, {y}",
        "fma.rn.f32 e, t, {y}, {a}",
        "fma.rn.f32 {y}, e, r, {y}",
        "setp.ge.and.f32 sound, {y}, 0f26800000, sound",
    ),
    (
        "setp.eq.f32 zero, {a}, 0f00000000",
        "selp.f32 {y}, {a}, {y}, zero",
        "@!zero setp.ge.and.f32 sound, {y}, 0f26800000, sound",
    ),
    "sqrt.rn.f32 {y}, {a}",
)


ROUNDED = {"div": _DIVIDE, "sqrt": _ROOT}


def rounded(op: str, args: list[str], count: int) -> str:
    """An expression for one of the operations in `ROUNDED`.

    Each branch in its PTX serves `count` elements at once.
    """
    steps, for_zeros, instruction = ROUNDED[op]
    # Triton numbers the results first, and then each operand's elements.
    names = [{"y": f"y{n}", "a": f"${count + n}", "b": f"${2 * count + n}"} for n in range(count)]

    def for_each_element(*templates: str) -> list[str]:
        lines = []
        for registers in names:
            lines += [template.format(**registers) for template in templates]
        return lines

    lines = [
        f".reg .f32 r, t, e, y<{count}>",
        ".reg .pred sound, zero, known",
        "mov.pred sound, 1",
        *for_each_element(*steps),
        "@sound bra DONE",
        "mov.pred sound, 1",
        *for_each_element(*for_zeros),
        "@sound bra DONE",
        *for_each_element(instruction),
        # The results are written last, since one may share its register with an operand.
        "DONE: " + "; ".join(f"mov.f32 ${n}, y{n}" for n in range(count)),
    ]
    constraints = "=f," * count + "f," * count * len(args)
    return _call(lines, constraints, args, "tl.float32", count)


def plus_square(total: str, value: str) -> str:
    """An F64 total plus the square of an F32, in one F64 instruction instead of three.

    Consumer GPUs run those at a 64th of the F32 rate. Shifting the bits of `x` into an F64 gives
    `|x| / 2^896`, and adding to that exponent gives `|x| * 2^896`, which keeps inf and NaN. Their
    product is exact, so fusing it with the sum changes no bit. A subnormal `x` is raised by 2^24
    first, which the second factor takes back twice.
    """
    lines = [
        ".reg .b32 x, low, high, bias",
        ".reg .f64 small, large",
        ".reg .pred is_subnormal",
        "and.b32 x, $2, 0x7FFFFFFF",
        "setp.lt.u32 is_subnormal, x, 0x800000",
        "@is_subnormal mul.rn.f32 x, x, 0f4B800000",
        f"selp.b32 bias, {(1792 - 48) << 20}, {1792 << 20}, is_subnormal",
        "shl.b32 low, x, 29",
        "shr.u32 high, x, 3",
        "mov.b64 small, {low, high}",
        "add.u32 high, high, bias",
        "mov.b64 large, {low, high}",
        "fma.rn.f64 $0, small, large, $1",
    ]
    return _call(lines, "=d,d,r,", [total, f"{value}.to(tl.int32, bitcast=True)"], "tl.float64", 1)


def widened(items: str, storage: Storage, shift: int) -> str:
    """An expression that widens items of 8 or 16 bits to I32, and shifts them `shift` bits up."""
    size = storage.bits // 8
    count = 32 // storage.bits
    lines = [".reg .b32 word", f"mov.b32 word, ${count}"]
    for n in range(count):
        item_bytes = range(n * size, (n + 1) * size)
        above = item_bytes[-1] + _SIGN_OF if storage.signed else _ZERO_BYTE
        picks = [_ZERO_BYTE] * (shift // 8) + list(item_bytes) + [above] * 3
        lines.append(f"prmt.b32 ${n}, word, 0, {_selector(picks)}")
    # Code that is declared impure stays in place. Otherwise LLVM would widen everything first,
    # which takes far more registers.
    return _call(lines, "=r," * count + "r,", [items], "tl.int32", count, is_pure=False)


def narrowed(value: str, storage: Storage, narrowing: Narrowing) -> str:
    """The inverse of `widened`."""
    size = storage.bits // 8
    count = 32 // storage.bits
    picks = [side + narrowing.shift // 8 + n for side in (0, 4) for n in range(size)] * 2
    lines = [f"prmt.b32 $0, $1, $2, {_selector(picks)}"]
    if count == 4:
        pairs = (f"prmt.b32 p{n}, ${2 * n + 1}, ${2 * n + 2}, {_selector(picks)}" for n in range(2))
        lines = [".reg .b32 p<2>", *pairs, f"prmt.b32 $0, p0, p1, {_selector([0, 1, 4, 5])}"]
    if narrowing.saturates:  # each instruction clamps two lanes, and shifts them into the word
        pack = "cvt.pack.sat.u8.s32.b32"
        lines = [".reg .b32 upper", f"{pack} upper, $4, $3, 0", f"{pack} $0, $2, $1, upper"]
    if narrowing.flipped:
        lines.append(f"xor.b32 $0, $0, {narrowing.flipped * 0x01010101:#x}")
    return _call(lines, "=r," + "r," * count, [value], item_dtype(storage), count)


def pinned(value: str) -> str:
    """An expression for the same I32, which LLVM must compute at this point and cannot reuse."""
    return _call(["mov.b32 $0, $1"], "=r,r,", [value], "tl.int32", 1, is_pure=False)


def _selector(picks: list[int]) -> str:
    return hex(sum(pick << 4 * place for place, pick in enumerate(picks[:4])))


def _call(
    lines: list[str], constraints: str, args: list[str], dtype: str, pack: int, is_pure: bool = True
) -> str:
    text = "{ " + "; ".join(lines) + "; }"
    operands = ", ".join(args)
    arguments = f"{text!r}, {constraints.rstrip(',')!r}, [{operands}], {dtype}, {is_pure}, {pack}"
    return f"tl.inline_asm_elementwise({arguments})"
