"""Compiles programs to machine code in memory. Nothing is written to disk."""

import ctypes
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from leanstep._backends.base import Addressing
from leanstep._backends.cpu.codegen import FUNCTION, write_module
from leanstep._backends.cpu.target import Target
from leanstep._ir.program import Program

_LOCK = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    address: int
    engine: Any  # owns the code

    def __call__(self, arguments: int) -> None:
        _SIGNATURE(self.address)(arguments)


_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _context() -> Any:
    """An LLVM context that reads `ptr` types, which llvmlite 0.44 does only on request."""
    if llvmlite.__version__.startswith("0.44."):
        return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.get_global_context()


def optimized_module(text: str, target: Target) -> tuple[Any, Any]:
    """Returns the IR as an optimized LLVM module, and the machine that compiles it for `target`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(text, _context())
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The code is already vectorized. These passes would only make it longer and slower to compile.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_unrolling = False
    options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module, machine


@cache
def compile_kernel(program: Program, addressing: Addressing, target: Target) -> Kernel:
    return compile_module(write_module(program, addressing, target), target)


def compile_module(text: str, target: Target) -> Kernel:
    with _LOCK:
        engine = llvm.create_mcjit_compiler(*optimized_module(text, target))
        engine.finalize_object()
        return Kernel(engine.get_function_address(FUNCTION), engine)
