"""Takes the fingerprints of a list of dense tensors in one compiled loop.

Asking Python for the same facts costs more than a step on small tensors does. The loop asks torch's
stable C interface instead, and fetches each tensor's records into the cache a few turns ahead.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from leanstep._backends.base import Integers, UnavailableError
from leanstep._backends.cpu.assembler import Assembler
from leanstep._backends.cpu.codegen import FUNCTION
from leanstep._backends.cpu.jit import compile_module
from leanstep._backends.cpu.target import host_target
from leanstep._torch.private import (
    TENSOR_POINTERS,
    TENSOR_RECORD_BYTES,
    dispatch_keys,
    native_symbol,
    tensor_offsets,
)

_AHEAD = 4
_MIXER = 0x9E3779B97F4A7C15 - 2**64
# This kind of call keeps the interpreter's lock, so no tensor can change or die meanwhile.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, *[ctypes.c_int64] * 3)


class CompiledLoop:
    """It looks only into tensors with dispatch keys that `admit` has been shown."""

    DECLINED = 1
    """In place of the fingerprint of something that the loop cannot vouch for."""

    def __init__(self) -> None:
        self._kernel = compile_module(_Writer().write(), host_target())
        self._function = _SIGNATURE(self._kernel.address)
        self._keys = np.zeros(64, dtype=np.uint64)  # the first zero ends the list
        self._keys_address = self._keys.ctypes.data

    def admit(self, dense: Tensor) -> bool:
        """Returns whether the loop would have declined this plain, dense tensor for its keys."""
        known, keys = self._keys[:-1].tolist(), dispatch_keys(dense)
        if is_new := keys not in known and 0 in known:
            self._keys[known.index(0)] = keys
        return is_new

    def __call__(self, objects: list[object], result: Integers) -> int:
        """Fills the zeros of `result` as `fingerprint` says, and returns how many it declined."""
        assert type(objects) is list and result.shape == (2, len(objects))
        return int(self._function(objects, len(objects), self._keys_address, result.ctypes.data))


class _Writer:
    def __init__(self) -> None:
        if (offsets := tensor_offsets()) is None:
            raise UnavailableError("this release of torch lays its tensors out in an unknown way")
        self.code, self.offsets = Assembler(), offsets
        self.answer = self.code.reserve("i64")

    def write(self) -> str:
        code = self.code
        declined, last = code.variable("i64", 0), code.i64("sub", "%count", 1)
        with code.loop("%count") as position:
            self._prefetch(position, last)
            item, digest = self._item(position), code.offset("i64", "%result", position)
            with code.when(code.let(f"icmp ne ptr {item}, {_pointer(id(None))}")):
                code.store("i64", CompiledLoop.DECLINED, digest)
                with code.when(self._is_tensor(item)):
                    handle = code.offset("i8", item, self.offsets.handle)
                    record = code.load("ptr", handle)
                    keys = code.load("i64", code.offset("i8", record, self.offsets.keys))
                    with code.when(self._is_admitted(keys)):
                        self._describe(handle, keys, digest)
                with code.when(
                    code.i64("icmp eq", code.load("i64", digest), CompiledLoop.DECLINED)
                ):
                    code.store("i64", code.i64("add", code.load("i64", declined), 1), declined)
        signature = f"i64 @{FUNCTION}(ptr %objects, i64 %count, ptr %keys, ptr %result)"
        return code.module(signature, "", f"i64 {code.load('i64', declined)}")

    def _prefetch(self, position: str, last: str) -> None:
        """Each pointer is followed a few turns after the one that leads to it."""
        code = self.code
        far, middle, near = (
            self._item(code.i64("min", code.i64("add", position, n * _AHEAD), last))
            for n in (3, 2, 1)
        )
        code.prefetch(far)
        for item, offsets in ((middle, range(0, TENSOR_RECORD_BYTES, 64)), (near, TENSOR_POINTERS)):
            with code.when(self._is_tensor(item)):
                record = code.load("ptr", code.offset("i8", item, self.offsets.handle))
                for place in (code.offset("i8", record, offset) for offset in offsets):
                    code.prefetch(code.load("ptr", place) if item is near else place)

    def _item(self, position: str) -> str:
        return self.code.let(f"call ptr {_python('PyList_GetItem')}(ptr %objects, i64 {position})")

    def _is_tensor(self, item: str) -> str:
        code = self.code
        type = code.load("ptr", code.offset("i8", item, object.__basicsize__ - 8))
        call = f"call i32 {_python('PyType_IsSubtype')}(ptr {type}, ptr {_pointer(id(Tensor))})"
        return code.let(f"icmp ne i32 {code.let(call)}, 0")

    def _is_admitted(self, keys: str) -> str:
        code = self.code
        found, stop = code.variable("i1", "false"), code.variable("i1", "false")
        with code.loop_until(stop) as position:
            known = code.load_at("i64", "%keys", position)
            code.store("i1", is_equal := code.i64("icmp eq", known, keys), found)
            code.store("i1", code.let(f"or i1 {is_equal}, {code.i64('icmp eq', known, 0)}"), stop)
        return code.load("i1", found)

    def _ask(self, handle: str, what: str, type: str = "i64") -> str:
        """Zero if torch has no answer."""
        code = self.code
        code.store("i64", 0, self.answer)
        code.let(f"call i32 {_torch(f'get_{what}')}(ptr {handle}, ptr {self.answer})")
        return code.load(type, self.answer)

    def _describe(self, handle: str, keys: str, place: str) -> None:
        code = self.code
        digest, last, elements = (code.variable("i64", start) for start in (1, 0, 1))

        def update(variable: str, op: str, operand: str) -> None:
            code.store("i64", code.i64(op, code.load("i64", variable), operand), variable)

        def mix(words: Sequence[str]) -> None:
            for word in words:
                update(digest, "xor", word)
                update(digest, "mul", str(_MIXER))
                update(digest, "xor", code.i64("lshr", code.load("i64", digest), 32))

        dtype = self._ask(handle, "dtype")
        mix([keys, dtype, self._ask(handle, "device_index")])
        sizes, strides = (self._ask(handle, what, "ptr") for what in ("sizes", "strides"))
        with code.loop(self._ask(handle, "dim")) as dim:
            size, stride = code.load_at("i64", sizes, dim), code.load_at("i64", strides, dim)
            mix([size, stride])
            update(last, "add", code.i64("mul", code.i64("sub", size, 1), stride))
            update(elements, "mul", size)

        # Storage can be freed or shrunk under a tensor.
        address, narrow = self._ask(handle, "data_ptr"), code.let(f"trunc i64 {dtype} to i32")
        item_bytes = code.let(f"call i64 {_torch('dtype_element_size')}(i32 {narrow})")
        update(last, "add", self._ask(handle, "storage_offset"))
        needed = code.i64("mul", code.i64("add", code.load("i64", last), 1), item_bytes)
        fits = code.i64("icmp sle", needed, self._ask(handle, "storage_size"))
        fits = code.let(f"and i1 {fits}, {code.i64('icmp ne', address, 0)}")
        is_empty = code.i64("icmp eq", code.load("i64", elements), 0)
        with code.when(code.let(f"or i1 {fits}, {is_empty}")):
            code.store("i64", code.load("i64", digest), place)
            code.store("i64", address, code.offset("i64", place, "%count"))


def _pointer(address: int | None) -> str:
    return f"inttoptr (i64 {address} to ptr)"


def _python(name: str) -> str:
    return _pointer(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)


def _torch(name: str) -> str:
    if (address := native_symbol(f"aoti_torch_{name}")) is None:
        raise UnavailableError(f"aoti_torch_{name} is not among the loaded libraries' symbols")
    return _pointer(address)
