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
from leanstep._backends.cpu.target import native_target
from leanstep._torch.private import (
    TENSOR_POINTERS,
    TENSOR_RECORD_BYTES,
    dispatch_keys,
    native_symbol,
    tensor_offsets,
)

_AHEAD = 4
_MIXER = 0x9E3779B97F4A7C15 - 2**64
# This kind of call keeps the GIL, so no tensor can change or be freed meanwhile.
_SIGNATURE = ctypes.PYFUNCTYPE(
    ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64
)


class CompiledLoop:
    """Fingerprints tensors, but only those whose dispatch keys `admit` has seen."""

    DECLINED = 1
    """What the loop writes in place of a fingerprint if it cannot vouch for an object."""

    def __init__(self) -> None:
        self._kernel = compile_module(_Writer().write(), native_target())
        self._function = _SIGNATURE(self._kernel.address)
        self._keys = np.zeros(64, dtype=np.uint64)  # the first zero ends the list
        self._keys_address = self._keys.ctypes.data

    def admit(self, dense: Tensor) -> bool:
        """Lets the loop read tensors with the dispatch keys of this plain, dense tensor.

        Returns whether the keys were added, so that the loop now takes a tensor that it declined.
        """
        known = self._keys[:-1].tolist()
        keys = dispatch_keys(dense)
        is_new = keys not in known and 0 in known
        if is_new:
            self._keys[known.index(0)] = keys
        return is_new

    def __call__(self, objects: list[object], result: Integers) -> int:
        """Writes what `fingerprint` returns into the zeroed `result`.

        Returns how many objects the loop declined.
        """
        assert type(objects) is list and result.shape == (2, len(objects))
        return int(self._function(objects, len(objects), self._keys_address, result.ctypes.data))


class _Writer:
    def __init__(self) -> None:
        offsets = tensor_offsets()
        if offsets is None:
            raise UnavailableError("this release of torch lays its tensors out in an unknown way")
        self.code = Assembler()
        self.offsets = offsets
        self.answer = self.code.reserve("i64")

    def write(self) -> str:
        code = self.code
        declined = code.variable("i64", 0)
        last = code.i64("sub", "%count", 1)
        with code.loop("%count") as position:
            self._prefetch(position, last)
            item = self._item(position)
            digest = code.offset("i64", "%result", position)
            with code.when(code.let(f"icmp ne ptr {item}, {_pointer(id(None))}")):
                code.store("i64", CompiledLoop.DECLINED, digest)
                with code.when(self._is_tensor(item)):
                    handle = code.offset("i8", item, self.offsets.handle)
                    record = code.load("ptr", handle)
                    keys = code.load("i64", code.offset("i8", record, self.offsets.keys))
                    with code.when(self._is_admitted(keys)):
                        self._describe(handle, keys, digest)
                is_declined = code.i64("icmp eq", code.load("i64", digest), CompiledLoop.DECLINED)
                with code.when(is_declined):
                    code.store("i64", code.i64("add", code.load("i64", declined), 1), declined)
        signature = f"i64 @{FUNCTION}(ptr %objects, i64 %count, ptr %keys, ptr %result)"
        return code.module(signature, "", f"i64 {code.load('i64', declined)}")

    def _prefetch(self, position: str, last: str) -> None:
        """Prefetches the objects ahead, the records of nearer ones, and what the nearest point to.

        Each pointer is thus followed a few turns after the one that leads to it.
        """
        code = self.code
        far, middle, near = (
            self._item(code.i64("min", code.i64("add", position, n * _AHEAD), last))
            for n in (3, 2, 1)
        )
        code.prefetch(far)
        with code.when(self._is_tensor(middle)):
            record = self._record(middle)
            for offset in range(0, TENSOR_RECORD_BYTES, 64):
                code.prefetch(code.offset("i8", record, offset))
        with code.when(self._is_tensor(near)):
            record = self._record(near)
            for offset in TENSOR_POINTERS:
                code.prefetch(code.load("ptr", code.offset("i8", record, offset)))

    def _record(self, tensor: str) -> str:
        return self.code.load("ptr", self.code.offset("i8", tensor, self.offsets.handle))

    def _item(self, position: str) -> str:
        get_item = _python_function("PyList_GetItem")
        return self.code.let(f"call ptr {get_item}(ptr %objects, i64 {position})")

    def _is_tensor(self, item: str) -> str:
        code = self.code
        type = code.load("ptr", code.offset("i8", item, object.__basicsize__ - 8))
        is_subtype = _python_function("PyType_IsSubtype")
        call = f"call i32 {is_subtype}(ptr {type}, ptr {_pointer(id(Tensor))})"
        return code.let(f"icmp ne i32 {code.let(call)}, 0")

    def _is_admitted(self, keys: str) -> str:
        code = self.code
        found = code.variable("i1", "false")
        stop = code.variable("i1", "false")
        with code.loop_until(stop) as position:
            known = code.load_at("i64", "%keys", position)
            is_equal = code.i64("icmp eq", known, keys)
            code.store("i1", is_equal, found)
            code.store("i1", code.let(f"or i1 {is_equal}, {code.i64('icmp eq', known, 0)}"), stop)
        return code.load("i1", found)

    def _ask(self, handle: str, what: str, type: str = "i64") -> str:
        """Calls torch's `aoti_torch_get_<what>` on a tensor. The result is zero if that fails."""
        code = self.code
        code.store("i64", 0, self.answer)
        code.let(f"call i32 {_torch_function(f'get_{what}')}(ptr {handle}, ptr {self.answer})")
        return code.load(type, self.answer)

    def _describe(self, handle: str, keys: str, place: str) -> None:
        """Writes a tensor's fingerprint and address, provided that its storage holds all of it."""
        code = self.code
        digest = code.variable("i64", 1)
        last = code.variable("i64", 0)  # the offset of the last element in the storage
        elements = code.variable("i64", 1)

        def update(variable: str, op: str, operand: str) -> None:
            code.store("i64", code.i64(op, code.load("i64", variable), operand), variable)

        def mix(words: Sequence[str]) -> None:
            for word in words:
                update(digest, "xor", word)
                update(digest, "mul", str(_MIXER))
                update(digest, "xor", code.i64("lshr", code.load("i64", digest), 32))

        dtype = self._ask(handle, "dtype")
        mix([keys, dtype, self._ask(handle, "device_index")])
        sizes = self._ask(handle, "sizes", "ptr")
        strides = self._ask(handle, "strides", "ptr")
        with code.loop(self._ask(handle, "dim")) as dim:
            size = code.load_at("i64", sizes, dim)
            stride = code.load_at("i64", strides, dim)
            mix([size, stride])
            update(last, "add", code.i64("mul", code.i64("sub", size, 1), stride))
            update(elements, "mul", size)

        # Storage can be freed or shrunk under a tensor.
        address = self._ask(handle, "data_ptr")
        narrow = code.let(f"trunc i64 {dtype} to i32")
        item_bytes = code.let(f"call i64 {_torch_function('dtype_element_size')}(i32 {narrow})")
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


def _python_function(name: str) -> str:
    return _pointer(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)


def _torch_function(name: str) -> str:
    address = native_symbol(f"aoti_torch_{name}")
    if address is None:
        raise UnavailableError(f"aoti_torch_{name} is not among the loaded libraries' symbols")
    return _pointer(address)
