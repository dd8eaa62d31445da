"""Lets Triton's interpreter run the inline PTX that an NVIDIA GPU gets."""

import re

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from leanstep._backends.triton_kernels.runtime import Interpreted


class InterpretedWithPtx(Interpreted):
    """Needs `inline_asm_elementwise` in the place of Triton's."""

    def takes_ptx(self):
        return True


def flushed(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x).astype(np.float32)


def fma(a, b, c):
    """Rounding to odd in float64 keeps the second rounding right."""
    product = a.astype(np.float64) * b
    total = product + c
    back = total - product
    error = (product - (total - back)) + (c - back)
    is_even = total.view(np.int64) % 2 == 0
    odd = np.nextafter(total, error * np.inf)
    return np.where(is_even & (abs(error) > 0), odd, total).astype(np.float32)


def prmt(a, b, selector):
    source, result = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32), 0
    for place in range(4):
        pick = int(selector[0]) >> 4 * place
        byte = (source >> np.uint64(8 * (pick & 7))).astype(np.uint32) & 255
        result |= ((byte >> 7) * 255 if pick & 8 else byte) << 8 * place
    return result


INSTRUCTIONS = {
    **dict.fromkeys(("mov.b32", "mov.f32"), np.copy),
    "mov.pred": lambda x: x != 0,
    "prmt.b32": prmt,
    "neg.f32": np.negative,
    "abs.f32": np.abs,
    "mul.rn.f32": np.multiply,
    "mul.rn.ftz.f32": lambda a, b: flushed(flushed(a) * flushed(b)),
    "fma.rn.f32": fma,
    "div.rn.f32": np.divide,
    "sqrt.rn.f32": np.sqrt,
    "rcp.approx.ftz.f32": lambda x: flushed(1 / flushed(x)),
    "rsqrt.approx.ftz.f32": lambda x: 1 / np.sqrt(flushed(x)),
    "setp.ge.and.f32": lambda a, b, also: (a >= b) & also,
}


def inline_asm_elementwise(text, constraints, args, dtype, is_pure, pack):
    """Items narrower than a register share one, in and out."""
    arrays = np.broadcast_arrays(*(arg.handle.data for arg in args))
    word = np.float32 if "f" in constraints else np.uint32
    inputs = [x for array in arrays for x in array.copy().reshape(-1, pack).view(word).T]
    outputs = pack * dtype.primitive_bitwidth // 32
    assert (constraints.count("="), constraints.count(",") + 1) == (outputs, outputs + len(inputs))
    registers = {f"${n}": x for n, x in enumerate(inputs, outputs)}

    def read(name):
        if name.startswith("0f"):
            return np.array([int(name[2:], 16)], np.uint32).view(np.float32)
        return np.array([int(name, 0)], np.uint32) if name[0].isdigit() else registers[name]

    jumped = None
    for line in re.findall(r"[^{;\s][^;]*(?=;)", text):
        if line.startswith("DONE: "):
            jumped, line = None, line.removeprefix("DONE: ")
        if branch := re.fullmatch(r"@(\w+) bra DONE", line):
            jumped = registers[branch[1]]
        elif not line.startswith(".reg"):
            instruction, target, *sources = re.split(",? ", line)
            value = INSTRUCTIONS[instruction](*map(read, sources))
            registers[target] = (
                value if jumped is None else np.where(jumped, registers[target], value)
            )

    words = np.stack([registers[f"${n}"] for n in range(outputs)], axis=1)
    result = words.view(dtype.name.replace("fp", "float")).reshape(arrays[0].shape)
    return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)))
