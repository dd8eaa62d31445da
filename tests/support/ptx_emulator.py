"""Runs a compiled Triton kernel's PTX on host memory, by way of C. It needs gcc.

Each thread runs on its own until it must wait for its warp or its block. A `Schedule` orders lanes,
warps and blocks. Whatever the order, these raise `Fault`:

- an access that is misaligned for its width, or outside the given buffers;
- two threads' accesses to one byte with no barrier between, unless both read or both write alike;
- a shuffle or a barrier that not all of its threads reach.

Registers and shared memory start as garbage, and fp32 arithmetic gives NVIDIA's one NaN. Whatever
the emulator does not know, such as atomics, raises NotImplementedError. It is not thread-safe.
"""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_RUNTIME = r"""
#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
enum { READY, AT_WARP, AT_BLOCK, EXITED, MANY = -1 };

/* Who touched a byte, and how many barriers of its block and of its warp lay behind it. */
typedef struct { s32 block, epoch, warp, warp_epoch, lane, line; } Access;
typedef struct { Access read, write; } Shadow;
typedef struct { u64 start, size; u8 *bytes; Shadow *shadow; } Region;
typedef struct { u64 R[REGISTERS], post; int pc, state, tid; Access at; } Thread;

static Thread threads[THREADS], *T;
static Region *buffers, shared;
static u64 posted[32], seed;
static int buffer_count, ctaid[3], nctaid[3], rough;
static char *message;
u64 events, warps; /* the warps that have met a pmevent, and all that have run */
static u8 has_event[THREADS / 32];
static jmp_buf escape;

#define FAULT(...) (sprintf(message + sprintf(message, "line %d, block %d, thread %d: ", \
    T->at.line, T->at.block - 1, T->tid), __VA_ARGS__), longjmp(escape, 1))
#define LANE T->at.lane
#define WAIT(why, next, members, number) T->pc = next, T->state = why, T->at.line = number; \
    if (~(u32)members) FAULT("only whole warps are emulated"); return; case next:
#define ROUNDED(mode, x) ({ fesetround(mode); volatile __auto_type y = x; fesetround(0); y; })

#define ODD 0x9E3779B97F4A7C15
static u64 mix(u64 x) { x = (x + seed + 1) * ODD; x = (x ^ x >> 29) * ODD; return x ^ x >> 32; }
static float f32(u32 x) { float y; memcpy(&y, &x, 4); return y; }
static double f64(u64 x) { double y; memcpy(&y, &x, 8); return y; }
static u32 of_f32(float x) { u32 y; memcpy(&y, &x, 4); return x != x ? 0x7FFFFFFF : y; }
static u64 of_f64(double x) { u64 y; memcpy(&y, &x, 8); return y; }
static float ftz(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
static float f16(u16 x) {
    int exponent = x >> 10 & 31, fraction = x & 1023;
    float y = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return copysignf(exponent < 31 ? y : fraction ? NAN : INFINITY, x >> 15 ? -1 : 1);
}
static double least(double a, double b) { return a == b ? (signbit(a) ? a : b) : fmin(a, b); }
static double most(double a, double b) { return -least(-a, -b); }
static u64 saturated(long double x, long double low, long double high) {
    return x != x ? 0 : x < 0 ? (u64)(s64)fmaxl(x, low) : (u64)fminl(x, high);
}
/* The nearest float, or with `rough` any within the relative bound. An operand has one result. */
static float estimate(double exact, double bound) {
    float y = exact, other = f32(of_f32(y) + mix(of_f64(exact)) % 5 - 2);
    return rough && isnormal(y) && fabs(other - exact) < bound * fabs(exact) ? other : y;
}
static float within_ulp(double x) { int e; return estimate(x, 0x1p-24 / fabs(frexp(x, &e))); }
static double upper_half(double x) { return f64(of_f64(x) >> 32 << 32); }
static u32 prmt(u64 a, u64 b, u32 selector) {
    u32 y = 0;
    for (int n = 0; n < 4; n++, selector >>= 4) {
        u8 byte = (b << 32 | a) >> 8 * (selector & 7);
        y |= (u32)(selector & 8 ? (byte >> 7) * 255 : byte) << 8 * n;
    }
    return y;
}
static u32 lop3(u32 a, u32 b, u32 c, u32 table) {
    u32 y = 0;
    for (int n = 0; n < 8; n++)
        if (table >> n & 1) y |= (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
    return y;
}
static u64 bfe(u64 a, u8 from, u8 length, int width, int is_signed) {
    int kept = from >= width ? 0 : from + length > width ? width - from : length;
    u64 y = 0, sign = is_signed && length && a >> (kept ? from + kept : width) - 1 & 1;
    for (int n = 0; n < width; n++) y |= (n < kept ? a >> from + n & 1 : sign) << n;
    return y;
}

static const char *unordered(Access *a) {
    Access *b = &T->at;
    if (!a->block || a->block == b->block && a->epoch < b->epoch) return 0;
    if (a->block != b->block) return "block";
    if (a->warp != b->warp) return "warp";
    return a->warp_epoch == b->warp_epoch && a->lane != b->lane ? "lane" : 0;
}
/* `size` bytes of an access of `width` bytes in all, which `offset` is within. */
static u64 move(int is_shared, u64 address, int width, int offset, int size, int line, u64 *value) {
    Region *in = &shared;
    T->at.line = line;
    if (!is_shared) {
        in = buffers;
        for (int n = buffer_count; n > 1; n -= n / 2) in += in[n / 2].start <= address ? n / 2 : 0;
    }
    if (address % width) FAULT("misaligned access of %d bytes at %#lx", width, address);
    if (address < in->start || address - in->start + width > in->size)
        FAULT("access of %d bytes outside any buffer, at %#lx", width, address);
    u8 *bytes = in->bytes + (address - in->start + offset);
    Shadow *past = in->shadow + (bytes - in->bytes);
    for (int n = 0; n < size; n++, past++) {
        const char *writer = unordered(&past->write), *reader = unordered(&past->read);
        if (writer && !(value && ((u8 *)value)[n] == bytes[n]))
            FAULT("race with another %s's write in line %d", writer, past->write.line);
        if (reader && value)
            FAULT("race with another %s's read in line %d", reader, past->read.line);
        Access *record = value ? &past->write : &past->read;
        char other = *((value ? writer : reader) ?: "");
        *record = T->at;
        if (other == 'b') record->block = MANY;
        else if (other) *(other == 'w' ? &record->warp : &record->lane) = MANY;
    }
    u64 loaded = 0;
    value ? memcpy(bytes, value, size) : memcpy(&loaded, bytes, size);
    return loaded;
}

__attribute__((optimize("O0"))) static void resume(void) {
    u64 *R = T->R;
    switch (T->pc) { case 0:
BODY
    }
}

/* As far as it can go: to the block's next barrier, or to its end. */
static void run_warp(Thread *warp, int flip) {
    for (;;) {
        for (int n = 0; n < 32; n++) T = warp + (n ^ flip), resume();
        for (T = warp; T < warp + 32; T++) {
            if (T->state != warp->state || T->state != EXITED && T->pc != warp->pc)
                FAULT("the warp's threads do not all arrive here");
            posted[LANE] = T->post;
        }
        if (warp->state != AT_WARP) return;
    }
}
static void run_block(int number, u64 *arguments, int is_reversed) {
    for (int n = 0; n < THREADS; n++) {
        T = threads + n;
        for (int r = 0; r < REGISTERS; r++)
            T->R[r] = r < ARGUMENTS ? arguments[r] : mix(n << 20 | r);
        T->pc = 0, T->tid = n, T->at = (Access){number + 1, 0, n / 32, 0, n % 32, 0};
    }
    for (u64 n = 0; n < shared.size; n++) shared.bytes[n] = mix(n);
    memset(shared.shadow, 0, shared.size * sizeof(Shadow));
    memset(has_event, 0, sizeof has_event);
    do {
        for (int n = 0; n < THREADS; n += 32)
            run_warp(threads + (is_reversed ? THREADS - 32 - n : n), 31 * is_reversed);
        for (T = threads; T < threads + THREADS; T++->at.epoch++)
            if (T->state != threads->state || T->state != EXITED && T->pc != threads->pc)
                FAULT("the block's warps do not all arrive here");
    } while (threads->state != EXITED);
    for (int n = 0; n < THREADS / 32; n++) events += has_event[n], warps++;
}
static void *zeros(u64 size) {
    void *pages = mmap(0, size + 1, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? abort(), pages : pages;
}
void launch(u64 *grid, u64 *arguments, u64 *spans, int count, int shared_size, u64 *schedule,
            char *out) {
    u8 shared_bytes[shared_size + 1];
    Shadow shared_shadow[shared_size + 1];
    Region regions[count];
    shared = (Region){SHARED_START, shared_size, shared_bytes, shared_shadow};
    buffers = regions, buffer_count = count, message = out, rough = schedule[1], seed = schedule[2];
    for (int n = 0; n < count; n++, spans += 2)
        regions[n] = (Region){spans[0], spans[1], (u8 *)spans[0], zeros(spans[1] * sizeof(Shadow))};
    if (!setjmp(escape))
        for (int n = 0, blocks = grid[0] * grid[1] * grid[2]; n < blocks; n++) {
            int number = schedule[0] ? blocks - 1 - n : n;
            for (int d = 0, rest = number; d < 3; rest /= grid[d++])
                ctaid[d] = rest % grid[d], nctaid[d] = grid[d];
            run_block(number, arguments, schedule[0]);
        }
    for (int n = 0; n < count; n++) munmap(regions[n].shadow, regions[n].size * sizeof(Shadow) + 1);
}
"""

_GCC_OPTIONS = "-O1 -w -shared -fPIC -fwrapv -ffp-contract=off -frounding-math -xc - -lm"
_SHARED_START = 1024
_SPECIAL = {"%tid.x": "T->tid", "%laneid": "LANE", "%warpid": "T->at.warp"} | {
    f"%{name}.{axis}": f"{name}[{n}]"
    for name in ("ctaid", "nctaid")
    for n, axis in enumerate("xyz")
}
_MODES = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _ORDERED.items()},
    **{
        f"{name}u": f"{{0}} {s} {{1}} || {{0}} != {{0}} || {{1}} != {{1}}"
        for name, s in _ORDERED.items()
    },
    "ne": "{0} < {1} || {0} > {1}",
    "neu": "{0} != {1}",
    "num": "{0} == {0} && {1} == {1}",
    "nan": "{0} != {0} || {1} != {1}",
}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_BOTH = {"add": "{0} + {1}", "sub": "{0} - {1}", "div": "{0} / {1}", "neg": "-{0}"}

# In these, {0} to {3} are operands of the instruction's type, and {u1} to {u3} the same as u32.
_INTEGER = _BOTH | _LOGIC | {
    "div": "{1} ? {0} / {1} : mix(0)",
    "rem": "{1} ? {0} % {1} : mix(0)",
    "not": "~{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "min.relu": "{0} < 0 || {1} < 0 ? 0 : {0} < {1} ? {0} : {1}",
    "max.relu": "{0} < 0 && {1} < 0 ? 0 : {0} > {1} ? {0} : {1}",
    "mul.lo": "{0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "mul.hi": "(__int128){0} * {1} >> {width}",
    "shl": "{u1} < {width} ? {0} << {u1} : 0",
    "shr": "(__int128){0} >> ({u1} < {width} ? {u1} : {width})",
    "popc": "__builtin_popcountll({0})",
    "bfe": "bfe({0}, {u1}, {u2}, {width}, {is_signed})",
    "prmt": "prmt({0}, {1}, {2})",
    "lop3": "lop3({0}, {1}, {2}, {3})",
}  # fmt: skip
_FLOAT = _BOTH | {
    "mul": "{0} * {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "rcp": "1 / {0}",
    "sqrt": "sqrt{f}({0})",
    "abs": "fabs{f}({0})",
    "copysign": "copysign{f}({1}, {0})",
    "min": "least({0}, {1})",
    "max": "most({0}, {1})",
}
_ESTIMATES = {
    "rcp.approx.f32": "within_ulp(1.0 / {0})",
    "rsqrt.approx.f32": "estimate(1 / sqrt({0}), exp2(-22.9))",
    "sqrt.approx.f32": "estimate(sqrt({0}), 0x1p-23)",
    "ex2.approx.f32": "estimate(exp2({0}), 0x1p-23)",
    "rcp.approx.f64": "upper_half(1 / upper_half({0}))",
}


class Fault(RuntimeError):
    """On a GPU the kernel would fault, hang, or depend on timing."""


class Schedule(NamedTuple):
    is_reversed: bool = False
    """Whether the last lane, warp and block go first."""
    is_rough: bool = False
    """Whether estimates stray as far as the ISA allows. Otherwise they are the nearest float."""
    seed: int = 0
    """Of the garbage, and of the estimates' errors."""


class Kernel:
    def __init__(self, ptx: str, shared_bytes: int) -> None:
        self._shared_bytes, translation = shared_bytes, _Translation(ptx)
        self._argument_count = len(translation.arguments)
        sizes = {
            "REGISTERS": len(translation.slots),
            "ARGUMENTS": self._argument_count,
            "THREADS": re.search(r"\.(?:req|max)ntid (\d+)", ptx)[1],
            "SHARED_START": _SHARED_START,
        }
        options = _GCC_OPTIONS.split()
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "kernel.so"))
            command = ["gcc", *(f"-D{k}={v}" for k, v in sizes.items()), *options, "-o", path]
            source = _RUNTIME.replace("BODY", "\n".join(translation.body))
            subprocess.run(command, input=source, text=True, check=True)
            self._library = ctypes.CDLL(path)

    def count(self, name: str) -> int:
        """Of all "warps" so far, or of those with "events"."""
        return ctypes.c_uint64.in_dll(self._library, name).value

    def run(
        self,
        grid: Sequence[int],
        arguments: Sequence[int],
        buffers: Sequence[tuple[int, int]],
        schedule: Schedule,
    ) -> None:
        """`buffers` has the address and size of all memory that the kernel may touch."""

        def words(numbers: Sequence[int]) -> object:
            return (ctypes.c_uint64 * len(numbers))(*numbers)

        spans = [0, 0]
        for start, size in sorted(buffers):
            if start < sum(spans[-2:]):
                spans[-1] = max(spans[-1], start + size - spans[-2])
            elif size:
                spans += [start, size]
        arguments = [*arguments, *[0] * (self._argument_count - len(arguments))]
        message, tables = ctypes.create_string_buffer(256), ((*grid, 1, 1), arguments, spans)
        sizes = len(spans) // 2, self._shared_bytes
        self._library.launch(*map(words, tables), *sizes, words(schedule), message)
        if message.value:
            raise Fault(message.value.decode())


def _width(kind: str) -> int:
    return 1 if kind == "pred" else int(kind[1:])


def _split(operands: str) -> list[str]:
    return [x.strip() for x in re.findall(r"\s*(\{[^}]*\}|\([^)]*\)|[^,]+)", operands.strip())]


def _members(operand: str) -> list[str]:
    return _split(operand.strip("{}()"))


def _statements(ptx: str) -> Iterator[tuple[int, str]]:
    """With their lines: braces, labels, headings of functions, and what ends in a semicolon."""
    ignored = r"//.*|^\s*\.(?:loc|file|version|target|address_size)\b.*"
    text = re.sub(ignored, "", ptx.split(".section")[0], flags=re.M)
    line, position = 1, 0
    for match in re.finditer(
        r"[{}]|[\w$]+:(?!:)|(?:\.\w+\s+)?\.(?:entry|func)\b[^{;]*|[^\s;][^;]*", text
    ):
        line, position = line + text.count("\n", position, match.start()), match.start()
        yield line, " ".join(match[0].split())


class _Translation:
    """Registers and parameters become items of `R`, and all functions one C function."""

    def __init__(self, ptx: str) -> None:
        self.slots: dict[tuple[int, str], int] = {}
        self.arguments: list[str] = []
        self._widths: dict[tuple[int, str], int] = {}
        self._functions: dict[str, tuple[int, list[str], list[str]]] = {}
        self._shared: set[str] = set()
        self._resumptions = 0
        code = list(self._declare(ptx))
        for name in self.arguments:
            self.slots[self._entry, name] = len(self.slots)
        self.body = [f"goto F{self._entry};"]
        for self._line, self._scopes, text in code:
            try:
                self.body.append(self._translate(text))
            except (LookupError, ValueError, TypeError) as error:
                raise NotImplementedError(f"line {self._line}: {text}") from error

    def _declare(self, ptx: str) -> Iterator[tuple[int, tuple[int, ...], str]]:
        """Takes the declarations, and gives the rest with its scopes, the innermost first."""
        scopes, heading = (), ""
        for number, (line, text) in enumerate(_statements(ptx)):
            if text == "{":
                scopes = (number, *scopes)
                if len(scopes) == 1:
                    self._declare_function(heading, number)
                    yield line, scopes, "{"
            elif text == "}":
                if len(scopes) == 1:
                    yield line, scopes, "ret"
                scopes = scopes[1:]
            elif match := re.fullmatch(r"\.extern \.shared .* (\w+)\[\]", text):
                self._shared.add(match[1])
            elif not scopes:
                heading = text
            elif match := re.fullmatch(r"\.(?:reg|param) \.(\w+) (.*)", text):
                for name in _split(match[2]):
                    stem, _, count = name.rstrip(">").partition("<")
                    for suffix in range(int(count)) if count else [""]:
                        self._widths[scopes[0], f"{stem}{suffix}"] = _width(match[1])
            elif not text.startswith(".pragma"):
                if text.endswith(":"):
                    self._widths[scopes[0], text[:-1]] = 0
                yield line, scopes, text

    def _declare_function(self, heading: str, scope: int) -> None:
        pattern = r"\.(entry|func) (?:\((.*?)\) )?([\w$]+) ?\((.*?)\)"
        kind, *lists = re.search(pattern, heading).group(1, 2, 4, 3)
        results, arguments = ([x.split()[-1] for x in _split(text or "")] for text in lists[:2])
        self._widths |= {(scope, name): 64 for name in (*results, *arguments, "caller")}
        self._functions[lists[2]] = scope, results, arguments
        if kind == "entry":
            self._entry, self.arguments = scope, arguments

    def _find(self, name: str) -> tuple[int, str]:
        return max({(scope, name) for scope in self._scopes} & self._widths.keys())

    def _register(self, key: tuple[int, str]) -> str:
        return f"R[{self.slots.setdefault(key, len(self.slots))}]"

    def _label(self, name: str) -> str:
        return f"L{self._find(name)[0]}_{name}"

    def _bits(self, operand: str) -> str:
        if operand[:2] in ("0f", "0F", "0d", "0D"):
            return f"0x{operand[2:]}ul"
        if operand[0] in "-0123456789":
            return f"{int(operand.rstrip('U'), 0) % 2**64}ul"
        if operand[0] == "!":
            return f"~{self._bits(operand[1:])}"
        if operand[0] == "[":
            return f"({' + '.join(self._bits(x.strip()) for x in operand[1:-1].split('+'))})"
        if operand in self._shared:
            return str(_SHARED_START)
        return _SPECIAL.get(operand) or self._register(self._find(operand))

    def _read(self, operand: str, kind: str) -> str:
        """Integers come in 64 bits."""
        bits = self._bits(operand)
        if kind == "pred":
            return f"({bits} & 1)"
        if kind[0] == "f":
            return f"{kind}({bits})"
        sign = {"s": "s", "u": "u", "b": "u"}[kind[0]]
        return f"({sign}64)({sign}{_width(kind)}){bits}"

    def _write(self, operand: str, kind: str, value: str) -> str:
        if operand == "_":
            return ""
        key, cast = self._find(operand), "" if kind == "pred" else f"({kind.replace('b', 'u')})"
        value = f"of_{kind}({value})" if kind[0] == "f" else f"{cast}({value})"
        return f"{self._register(key)} = {value} & {2 ** self._widths[key] - 1}ul;"

    def _wait(self, why: str, post: str = "0", members: str = "-1") -> str:
        """The warp's threads then find each other's `post` in `posted`."""
        self._resumptions += 1
        place = f"{self._resumptions}, {self._bits(members)}, {self._line}"
        return f"T->post = {post}; WAIT({why}, {place});"

    def _translate(self, text: str) -> str:
        if text == "{":
            return f"F{self._scopes[0]}:;"
        if text.endswith(":"):
            return f"{self._label(text[:-1])}:;"
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
        name, *flags = opcode.split(".")
        if method := getattr(self, f"_do_{name}", None):
            code = method(flags, *_split(rest))
        else:
            code = self._arithmetic(name, flags, *_split(rest))
        return f"if ({self._read(guard, 'pred')}) {{ {code} }}" if guard else code

    def _arithmetic(self, name: str, flags: list[str], target: str, *sources: str) -> str:
        *flags, kind = flags
        if (name, kind) in (("abs", "f16"), ("abs", "f16x2")):
            return self._write(target, "b32", f"{self._bits(*sources)} & 0x7FFF7FFF")
        if kind.endswith("x2"):
            return self._pairwise(name, [*flags, kind[:-2]], target, sources)
        values = [self._read(source, kind) for source in sources]
        if flags == ["wide"]:
            kind = f"{kind[0]}{2 * _width(kind)}"
            values[2:] = [self._read(source, kind) for source in sources[2:]]
            return self._write(target, kind, _INTEGER[f"{name}.lo"].format(*values))
        counts = {f"u{n}": self._read(source, "u32") for n, source in enumerate(sources)}
        return self._write(target, kind, self._operation(name, flags, kind, values, **counts))

    def _operation(
        self, name: str, flags: list[str], kind: str, values: list[str], **counts: str
    ) -> str:
        if kind[0] != "f":
            form = _INTEGER[".".join([name, *flags])]
            return form.format(*values, **counts, width=_width(kind), is_signed=int(kind[0] == "s"))
        flush = "ftz" if "ftz" in flags and kind == "f32" else ""
        (mode,) = [flag for flag in flags if flag != "ftz"] or ["rn"]
        form = _ESTIMATES[f"{name}.approx.{kind}"] if mode == "approx" else _FLOAT[name]
        value = form.format(*(f"{flush}({x})" for x in values), f={"f32": "f", "f64": ""}[kind])
        return (
            f"{flush}({value if mode in ('rn', 'approx') else f'ROUNDED({_MODES[mode]}, {value})'})"
        )

    def _pairwise(self, name: str, flags: list[str], target: str, sources: Sequence[str]) -> str:
        *flags, kind = flags
        width, halves = _width(kind), []
        into, back = (kind, f"of_{kind}") if kind[0] == "f" else (f"({kind})", f"(u{width})")
        for shift in (0, width):
            values = [f"{into}({self._bits(source)} >> {shift})" for source in sources]
            halves.append(f"(u64){back}({self._operation(name, flags, kind, values)}) << {shift}")
        return self._write(target, f"b{2 * width}", " | ".join(halves))

    def _do_mov(self, flags: list[str], target: str, source: str) -> str:
        (kind,), targets, sources = flags, _members(target), _members(source)
        if kind == "pred":
            return self._write(target, kind, self._read(source, kind))
        piece = _width(kind) // len(sources)
        whole = " | ".join(
            f"{self._read(x, f'b{piece}')} << {n * piece}" for n, x in enumerate(sources)
        )
        piece = _width(kind) // len(targets)
        writes = (self._write(x, f"b{piece}", f"x >> {n * piece}") for n, x in enumerate(targets))
        return f"{{ u64 x = {whole}; {' '.join(writes)} }}"

    def _do_cvta(self, flags: list[str], target: str, source: str) -> str:
        if "global" not in flags:
            raise ValueError("generic addresses are global ones")
        return self._do_mov(flags[-1:], target, source)

    def _pack_bytes(self, target: str, upper: str, lower: str, rest: str) -> str:
        upper, lower = (
            f"(u32)saturated({self._read(x, 's32')}, 0.0L, 255.0L)" for x in (upper, lower)
        )
        value = f"({self._read(rest, 'u32')} << 16 | {upper} << 8 | {lower})"
        return self._write(target, "u32", value)

    def _do_cvt(self, flags: list[str], target: str, source: str, *more: str) -> str:
        if flags == ["pack", "sat", "u8", "s32", "b32"]:
            return self._pack_bytes(target, source, *more)
        *flags, to, kind = flags
        (mode,) = flags or ["rn"]
        value = self._read(source, kind)
        if to == "f16":
            raise ValueError("no narrowing to fp16")
        if mode in _TO_INTEGER:
            value = f"{_TO_INTEGER[mode]}({value})"
            if to[0] != "f":
                low = -(2 ** (_width(to) - 1)) * (to[0] == "s")
                value = f"saturated({value}, {low}.0L, {low + 2 ** _width(to) - 1}.0L)"
        elif mode != "rn":
            value = f"ROUNDED({_MODES[mode]}, ({'float' if to == 'f32' else 'double'}){value})"
        return self._write(target, to, value)

    def _do_selp(self, flags: list[str], target: str, yes: str, no: str, test: str) -> str:
        choice = f"{self._read(test, 'pred')} ? {self._bits(yes)} : {self._bits(no)}"
        return self._write(target, f"b{_width(*flags)}", choice)

    def _do_setp(self, flags: list[str], target: str, a: str, b: str, also: str = "") -> str:
        name, *logic, kind = flags
        value = _COMPARISONS[name].format(self._read(a, kind), self._read(b, kind))
        for name in logic:
            value = _LOGIC[name].format(f"({value})", self._read(also, "pred"))
        return self._write(target, "pred", value)

    def _accesses(self, flags: list[str], address: str, count: int) -> Iterator[str]:
        space, *rest, kind = (flag.removesuffix("::cta") for flag in flags)
        if set(rest) - {f"v{count}"}:
            raise ValueError(rest)
        size, is_shared = _width(kind) // 8, {"global": 0, "shared": 1}[space]
        at = "(u32)" * is_shared + self._bits(address)
        yield f"u64 at = {at};"
        for n in range(count):
            yield f"{is_shared}, at, {count * size}, {n * size}, {size}, {self._line}"

    def _do_ld(self, flags: list[str], target: str, address: str) -> str:
        kind, targets = flags[-1].replace("f", "b"), _members(target)
        if flags[0].startswith("param"):
            return self._write(target, kind, self._bits(address[1:-1].removesuffix("+0")))
        start, *places = self._accesses(flags, address, len(targets))
        loads = (
            self._write(x, kind, f"move({at}, 0)") for x, at in zip(targets, places, strict=True)
        )
        return f"{{ {start} {' '.join(loads)} }}"

    def _do_st(self, flags: list[str], address: str, source: str) -> str:
        if flags[0].startswith("param"):
            return self._do_mov(flags[-1:], address[1:-1].removesuffix("+0"), source)
        sources = _members(source)
        start, *places = self._accesses(flags, address, len(sources))
        stores = (
            f"move({at}, &(u64){{{self._bits(x)}}});" for x, at in zip(sources, places, strict=True)
        )
        return f"{{ {start} {' '.join(stores)} }}"

    def _fragments(self, flags: list[str], count: int) -> Iterator[tuple[int, int, str]]:
        """Of 8 by 8 matrices: a register's number, a shift within it, and where that half is."""
        if set(flags) - {"trans", "sync", "aligned", "m8n8", f"x{count}", "shared", "b16"}:
            raise ValueError(flags)
        for n in range(count):
            for half in range(2):
                row, column = ("LANE / 4", f"(LANE % 4 * 2 + {half})")[
                    :: -1 if "trans" in flags else 1
                ]
                yield (
                    n,
                    16 * half,
                    f"1, (u32)posted[{8 * n} + {row}], 16, 2 * ({column}), 2, {self._line}",
                )

    def _do_ldmatrix(self, flags: list[str], target: str, address: str) -> str:
        targets = _members(target)
        halves = [
            f"move({at}, 0) << {shift}" for _, shift, at in self._fragments(flags, len(targets))
        ]
        loads = (
            self._write(x, "b32", " | ".join(halves[2 * n : 2 * n + 2]))
            for n, x in enumerate(targets)
        )
        return self._wait("AT_WARP", self._bits(address)) + " ".join(loads)

    def _do_stmatrix(self, flags: list[str], address: str, source: str) -> str:
        sources = _members(source)
        fragments = self._fragments(flags, len(sources))
        stores = (
            f"move({at}, &(u64){{{self._bits(sources[n])} >> {shift}}});"
            for n, shift, at in fragments
        )
        return self._wait("AT_WARP", self._bits(address)) + " ".join(stores)

    def _do_shfl(self, flags: list[str], target: str, a: str, b: str, c: str, members: str) -> str:
        if (flags[1], c) != ("bfly", "31"):
            raise ValueError("only butterflies over the whole warp")
        write = self._write(target, "b32", f"posted[(LANE ^ {self._bits(b)}) & 31]")
        return self._wait("AT_WARP", self._bits(a), members=members) + write

    def _over_warp(self, name: str, kind: str, target: str, post: str, members: str) -> str:
        step = self._operation(name, [], kind, ["x", "(s64)posted[n]"])
        total = f"({{ s64 x = posted[0]; for (int n = 1; n < 32; n++) x = {step}; x; }})"
        return self._wait("AT_WARP", post, members=members) + self._write(target, kind, total)

    def _do_redux(self, flags: list[str], target: str, source: str, members: str) -> str:
        _, name, kind = flags
        if kind[0] == "f":
            raise ValueError("only integers")
        return self._over_warp(name, kind, target, self._read(source, kind), members)

    def _do_vote(self, flags: list[str], target: str, source: str, members: str) -> str:
        _, name, kind = flags
        post = self._read(source, "pred") + " << LANE" * (name == "ballot")
        name = {"all": "and", "any": "or", "ballot": "or"}[name]
        return self._over_warp(name, kind, target, post, members)

    def _do_bar(self, flags: list[str], which: str) -> str:
        if flags == ["warp", "sync"]:
            return self._wait("AT_WARP", members=which) + "T->at.warp_epoch++;"
        if (flags, which) != (["sync"], "0"):
            raise ValueError("only the whole block's barrier")
        return self._wait("AT_BLOCK")

    def _do_pmevent(self, flags: list[str], number: str) -> str:
        return "has_event[T->at.warp] = 1;"

    def _do_bra(self, flags: list[str], label: str) -> str:
        return f"goto {self._label(label)};"

    def _do_call(self, flags: list[str], targets: str, name: str, sources: str) -> str:
        scope, results, arguments = self._functions[name]
        back, code = f"B{self._line}", []
        for own, source in zip(arguments, _members(sources), strict=True):
            code.append(f"{self._register((scope, own))} = {self._bits(source)};")
        code.append(f"{self._register((scope, 'caller'))} = (u64)&&{back}; goto F{scope}; {back}:")
        for own, target in zip(results, _members(targets), strict=True):
            code.append(self._write(target, "b64", self._register((scope, own))))
        return " ".join(code)

    def _do_ret(self, flags: list[str]) -> str:
        if self._scopes[-1] == self._entry:
            return "T->state = EXITED; return;"
        return f"goto *(void *){self._bits('caller')};"
