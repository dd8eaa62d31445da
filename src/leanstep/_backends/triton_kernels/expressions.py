"""Operations as Triton expressions, each rounding exactly as IEEE 754 says."""

import numpy as np

from leanstep._ir.values import Storage, Type, Value

DTYPE = {Type.BOOL: "tl.int1", Type.I32: "tl.int32", Type.F32: "tl.float32", Type.F64: "tl.float64"}

_ANY_TYPE = {
    # Integers are meant to wrap, which Triton's debug mode would otherwise report.
    "add": "tl.add({}, {}, sanitize_overflow=False)",
    "sub": "arithmetic.sub({}, {}, sanitize_overflow=False)",
    "mul": "arithmetic.mul({}, {}, sanitize_overflow=False)",
    "div": "{} / {}",
    "pow": "power({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "sar": "{} >> {}",
    "shr": "({}.to(tl.uint32) >> {}.to(tl.uint32)).to(tl.int32)",
    "lt": "{} < {}",
    "eq": "{} == {}",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt({})",
    "select": "tl.where({}, {}, {})",
    "from_fp16": "{}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
    "cast": "{}.to({type})",
    "bitcast": "{}.to({type}, bitcast=True)",
}
# In fp32 Triton's plain division and root are approximations, and a plain product may be fused.
_F32 = _ANY_TYPE | {"div": "quotient({}, {})", "sqrt": "root({})", "mul": "product({}, {})"}

COMBINER = {"block_max": "larger", "block_sum": "plus"}


def expression(node: Value, args: list[str]) -> str:
    """The expression for a constant, or for an operation that works element by element."""
    if node.op == "constant":
        return _constant(node)
    forms = _F32 if node.type is Type.F32 else _ANY_TYPE
    return forms[node.op].format(*args, type=DTYPE[node.type])


def _constant(node: Value) -> str:
    if node.type is Type.I32:
        return f"tl.full((), {node.attribute}, tl.int32)"
    # Floats go by their bits. Triton has no literal for an infinity, and drops the sign of a zero.
    width = 32 if node.type is Type.F32 else 64
    bits = np.array(node.attribute, dtype=f"float{width}").view(f"int{width}")
    return f"tl.full((), {bits}, tl.int{width}).to({DTYPE[node.type]}, bitcast=True)"


def item_dtype(storage: Storage) -> str:
    """The Triton dtype of a buffer's items in memory."""
    if storage.loads_as is not Type.I32:
        return DTYPE[storage.loads_as]
    kind = "int" if storage.signed else "uint"
    return f"tl.{kind}{max(8, storage.bits)}"


def pointer(address: str, dtype: str) -> str:
    return f"({address}).to(tl.pointer_type({dtype}))"
