"""Turns printed source into kernels: compiled for a GPU, or interpreted on the CPU."""

import hashlib
import linecache
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

from leanstep._backends.base import UnavailableError

_OLDEST_TRITON = (3, 4)
THREADS = 128
# Limits on a thread's registers, with which 24, 20 and 16 warps fit a multiprocessor.
_REGISTERS = (80, 96, 128)
# Triton's interpreter keeps the running program in global variables.
_INTERPRETER_LOCK = threading.Lock()
# Where `mul` and `sub` are. Older releases of Triton leave them out of `tl`.
_ARITHMETIC = tl if hasattr(tl, "mul") else tl.core

# The functions that printed source calls besides those of `tl`. Functions under `triton.jit`, such
# as `tl.sum` and `tl.max`, decide on import whether they are compiled or interpreted. By avoiding
# them, one process can have both kinds of kernel.
_HELPERS = {
    "plus": "(a, b): return tl.add(a, b, sanitize_overflow=False)",
    "mul": "(a, b): return arithmetic.mul(a, b, sanitize_overflow=False)",
    "add": "(a, b): return tl.add(a, b, sanitize_overflow=False)",
    "larger": "(a, b): return tl.maximum(a, b)",
    "root": "(x): return tl.sqrt_rn(x)",
    "quotient": "(a, b): return tl.div_rn(a, b)",
    "product": "(a, b): return a * b",
}
# Before 3.6, Triton's own roots and quotients always take subnormals for zero on NVIDIA's GPUs.
_UNFLUSHED_HELPERS = {
    "root": "(x): return tl.inline_asm_elementwise("
    "'sqrt.rn.f32 $0, $1;', '=f,f', [x], tl.float32, True, 1)",
    "quotient": "(a, b): return tl.inline_asm_elementwise("
    "'div.rn.f32 $0, $1, $2;', '=f,f,f', [a, b], tl.float32, True, 1)",
}
# From sm_100 on, Triton 3.6 multiplies and adds in pairs, which its assembler fuses despite `.rn`.
_UNPAIRED_HELPERS = {
    "product": "(a, b): return tl.inline_asm_elementwise("
    "'mul.rn.f32 $0, $1, $2;', '=f,f,f', [a, b], tl.float32, True, 1)"
}
# For AMD, Triton 3.6 builds sqrt_rn from an estimate that takes subnormals for zero.
_HIP_HELPERS = {"root": "(x): return tl.sqrt(x.to(tl.float64)).to(tl.float32)"}


class Runtime(Protocol):
    chunk: int
    """About how many elements one program takes."""

    def active(self) -> AbstractContextManager[object]:
        """The context in which to compile and launch."""

    def kernel(self, name: str, source: str) -> Callable[..., Any]:
        """Returns a function of `(grid, *arguments, **tiles)`, which compiles at its first call.

        Later calls must have the same tiles, and arguments of the same types.
        """

    def takes_ptx(self) -> bool:
        """Whether source may hold inline PTX."""

    def tiles(self, most_segments: int, parts: int) -> tuple[int, int]:
        """How many segments a tile has in the vector form, and how many in the scalar form.

        No chunk of the launch has more than `most_segments`.
        """


class Compiled:
    """Compiles kernels for a GPU. Nothing is autotuned, since a trial would repeat an update."""

    chunk = 1 << 13

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device)  # Triton takes the current device, and its stream

    def kernel(self, name: str, source: str) -> Callable[..., Any]:
        target = triton.runtime.driver.active.get_current_target()
        function = _compiled_function(name, source, *_helpers_for(target).items())
        options = {"num_warps": THREADS // target.warp_size, "enable_fp_fusion": False}
        if target.backend != "cuda":
            return _Launcher(function, options, ())
        if _can_keep_subnormals():
            options["enable_reflect_ftz"] = False
        return _Launcher(function, options, _REGISTERS)

    def takes_ptx(self) -> bool:
        target = triton.runtime.driver.active.get_current_target()
        return bool(target.backend == "cuda" and target.arch >= 72)  # sm_72 brought `cvt.pack`

    def tiles(self, most_segments: int, parts: int) -> tuple[int, int]:
        # Without vectors each element has its own address and scales, which take registers.
        return 8 * parts, 2


class _Launcher:
    """Compiles at the first call. Later ones skip Triton's search for a kernel that fits them."""

    def __init__(self, function: Any, options: dict[str, Any], limits: tuple[int, ...]) -> None:
        self._function = function
        self._options = options
        self._limits = limits
        self.binary: Any = None

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **tiles: int) -> None:
        if self.binary is None:
            self.binary = self._compile(arguments, tiles)
        self.binary[(*grid, 1, 1)[:3]](*arguments, *tiles.values())

    def _compile(self, arguments: tuple[Any, ...], tiles: dict[str, int]) -> Any:
        """Compiles under the lowest limit on registers that helps and makes nothing spill.

        Without a limit the assembler may take too many registers, or spill to save one.
        """
        unlimited = self._load(arguments, tiles)
        for limit in self._limits:
            if limit < unlimited.n_regs or unlimited.n_spills:
                limited = self._load(arguments, tiles | {"maxnreg": limit})
                if not limited.n_spills:
                    return limited
        return unlimited

    def _load(self, arguments: tuple[Any, ...], named: dict[str, int]) -> Any:
        binary = self._function.warmup(*arguments, grid=(1,), **named, **self._options)
        binary[1, 1, 1]  # launches nothing, but loads it and so learns its registers
        return binary


class Interpreted:
    """Runs kernels in Triton's interpreter.

    Each operation is a call into numpy, so a program takes its whole chunk in one tile.
    """

    chunk = 1 << 15  # bounds the memory of the interpreter, which keeps every value of a tile

    @contextmanager
    def active(self) -> Iterator[None]:
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):  # an overflow is a result like any other
            yield

    def kernel(self, name: str, source: str) -> Callable[..., Any]:
        function = _interpreted_function(name, source)
        return lambda grid, *arguments, **tiles: function[grid](*arguments, **tiles)

    def takes_ptx(self) -> bool:
        return False

    def tiles(self, most_segments: int, parts: int) -> tuple[int, int]:
        # From 8 up, padding with zeros leaves the order of numpy's sums as it is.
        tile = min(max(8, triton.next_power_of_2(most_segments)), 1024)
        return tile, tile


def runtime_for(device: torch.device) -> Runtime:
    if _version() < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise UnavailableError(f"it needs Triton {oldest} or newer, not {triton.__version__}")
    if device.type == "cuda":
        return Compiled(device)
    if not triton.knobs.runtime.interpret:
        raise UnavailableError("it takes CPU tensors only under TRITON_INTERPRET=1")
    return Interpreted()


def _define(name: str, source: str, helpers: dict[str, Any]) -> Any:
    # Triton reads a function's source back through `linecache`.
    filename = f"<leanstep {name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "tl": tl, "arithmetic": _ARITHMETIC, **helpers}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def _helpers_for(target: Any) -> dict[str, str]:
    if target.backend == "hip":
        return _HELPERS | _HIP_HELPERS
    helpers = dict(_HELPERS)
    if not _can_keep_subnormals():
        helpers |= _UNFLUSHED_HELPERS
    if target.arch >= 100 and _version() < (3, 8):
        helpers |= _UNPAIRED_HELPERS
    return helpers


def _can_keep_subnormals() -> bool:
    """Whether Triton has the option that keeps subnormals in its roots and quotients.

    Builds from between two releases, as in NVIDIA's containers, do not tell by their version.
    """
    from triton.backends.nvidia.compiler import CUDAOptions

    return hasattr(CUDAOptions, "enable_reflect_ftz")


def _version() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2]))


@cache
def _compiled_function(name: str, source: str, *definitions: tuple[str, str]) -> Any:
    helpers = {
        helper: JITFunction(_define(helper, f"def {helper}{rest}\n", {}))
        for helper, rest in definitions
    }
    function = _define(name, source, {**helpers, "power": libdevice.pow})
    # No argument is specialized, so that one compilation serves every size and address.
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    arguments = [
        argument for argument in names if function.__annotations__.get(argument) is not tl.constexpr
    ]
    return JITFunction(function, do_not_specialize=arguments)


@cache
def _interpreted_function(name: str, source: str) -> Any:
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    def power(base: Any, exponent: Any) -> Any:
        # The interpreter has no libdevice, and numpy's vector pow is not the C library's.
        handle = interpreter_builder.binary_op(base.handle, exponent.handle, np.float_power)
        return tl.tensor(handle, base.type if base.shape else exponent.type)

    helpers = {
        # The interpreter knows these two by identity, and takes any other an element at a time.
        "plus": tl.standard._sum_combine,
        "larger": tl.standard._elementwise_max,
        # It patches `tl` for each launch, so these must look their functions up when called.
        "add": lambda a, b: tl.add(a, b, sanitize_overflow=False),
        "mul": lambda a, b: _ARITHMETIC.mul(a, b, sanitize_overflow=False),
        "root": lambda x: tl.sqrt_rn(x),
        "quotient": lambda a, b: tl.div_rn(a, b),
        "product": lambda a, b: a * b,
        "power": power,
    }
    return InterpretedFunction(_define(name, source, helpers))
