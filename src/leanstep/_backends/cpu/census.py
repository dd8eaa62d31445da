"""Describes a list of tensors in one compiled loop.

Asking Python for the same facts costs more than a step on small tensors does. The loop asks torch's
stable C interface instead, and fetches each tensor's records into the cache a few turns ahead.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._backends.base import UnavailableError
from leanstep._backends.cpu.assembler import Assembler
from leanstep._backends.cpu.codegen import FUNCTION
from leanstep._backends.cpu.jit import Kernel, compile_module
from leanstep._backends.cpu.target import host_target

_WORD = 8
_RECORD_BYTES = 208  # at least as far as a TensorImpl's dispatch keys
_AHEAD = 4
# This kind of call keeps the interpreter's lock, so no tensor can change or die meanwhile.
_SIGNATURE = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p)
_MIXER = 0x9E3779B97F4A7C15 - 2**64


class Facts(NamedTuple):
    """An entry for each tensor."""

    kinds: NDArray[np.int64]
    addresses: NDArray[np.int64]
    storage_bytes: NDArray[np.int64]
    storage_offsets: NDArray[np.int64]


class Fact(IntEnum):
    """The rows of the loop's table: what it expects, then those of `Facts`."""

    KEYS = 0
    """The dispatch keys, which tell device type, layout, subclasses and lazy negation apart."""
    KIND = 1
    """A 64-bit digest of dtype, device index, shape and strides; 0 if the keys were unexpected."""
    ADDRESS = 2
    STORAGE_BYTES = 3
    STORAGE_OFFSET = 4


class Census:
    """Takes the facts of lists like `tensors`, all of which must be dense and have their memory."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._function = _SIGNATURE(_compiled().address)
        self._facts = np.zeros((len(Fact), len(tensors)), dtype=np.int64)
        self._facts[Fact.KEYS] = np.array(list(map(_keys, tensors)), np.uint64).view(np.int64)
        self._address, self._result = self._facts.ctypes.data, Facts(*self._facts[Fact.KIND :])

    def take(self, tensors: list[Tensor]) -> Facts:
        """The next call overwrites the result."""
        assert type(tensors) is list and len(tensors) == self._facts.shape[1]
        self._function(tensors, len(tensors), self._address)
        return self._result


def _keys(tensor: Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


class _Offsets(NamedTuple):
    handle: int
    """Of the C++ tensor in a Python tensor."""
    keys: int
    """Of the dispatch keys in the record that it points to."""


def _find_offsets() -> _Offsets:
    """Found by looking at known tensors, and so not tied to one release of torch."""
    dense = torch.ones(2, dtype=torch.complex64, device="cpu")
    samples = (dense, dense.conj())

    def find(places: list[int], words: list[int], first: int, stop: int) -> int:
        for offset in range(first, stop, _WORD):
            if [ctypes.c_uint64.from_address(place + offset).value for place in places] == words:
                return offset
        raise UnavailableError("this release of torch lays its tensors out in an unknown way")

    records = [sample._cdata for sample in samples]
    return _Offsets(
        find(list(map(id, samples)), records, object.__basicsize__, Tensor.__basicsize__),
        find(records, list(map(_keys, samples)), 0, _RECORD_BYTES),
    )


def _callee(library: ctypes.CDLL, name: str) -> str:
    try:
        address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    except AttributeError:
        raise UnavailableError(f"{name} is not among the loaded libraries' symbols") from None
    return f"inttoptr (i64 {address} to ptr)"


@cache
def _compiled() -> Kernel:
    return compile_module(_Writer().write(), host_target())


class _Writer:
    def __init__(self) -> None:
        self.code, self.offsets = Assembler(), _find_offsets()
        self.library = ctypes.CDLL(torch._C.__file__)
        self.answer = self.code.reserve("i64")

    def write(self) -> str:
        code = self.code
        last = code.i64("sub", "%count", 1)
        with code.loop("%count") as position:
            far, near = (
                code.i64("min", code.i64("add", position, n * _AHEAD), last) for n in (2, 1)
            )
            code.prefetch(self._handle(far))
            coming = code.load("ptr", self._handle(near))
            for line in range(0, _RECORD_BYTES, 64):
                code.prefetch(code.offset("i8", coming, line))

            handle = self._handle(position)
            keys = code.load("i64", code.offset("i8", code.load("ptr", handle), self.offsets.keys))
            code.store("i64", 0, self._cell(Fact.KIND, position))
            # Other keys could mean a tensor that has no strides or no storage to ask about.
            with code.when(
                code.i64("icmp eq", keys, code.load("i64", self._cell(Fact.KEYS, position)))
            ):
                self._describe(handle, position)
        return code.module(f"void @{FUNCTION}(ptr %tensors, i64 %count, ptr %facts)", "")

    def _handle(self, position: str) -> str:
        get_item = _callee(ctypes.pythonapi, "PyList_GetItem")
        tensor = self.code.let(f"call ptr {get_item}(ptr %tensors, i64 {position})")
        return self.code.offset("i8", tensor, self.offsets.handle)

    def _cell(self, fact: Fact, position: str) -> str:
        row = self.code.i64("mul", "%count", fact.value)
        return self.code.offset("i64", "%facts", self.code.i64("add", row, position))

    def _ask(self, handle: str, what: str, type: str = "i64") -> str:
        """Zero if torch has no answer."""
        code, getter = self.code, _callee(self.library, f"aoti_torch_get_{what}")
        code.store("i64", 0, self.answer)
        code.let(f"call i32 {getter}(ptr {handle}, ptr {self.answer})")
        return code.load(type, self.answer)

    def _describe(self, handle: str, position: str) -> None:
        code = self.code
        digest = code.variable("i64", 1)

        def mix(word: str) -> None:
            product = code.i64("mul", code.i64("xor", code.load("i64", digest), word), _MIXER)
            code.store("i64", code.i64("xor", product, code.i64("lshr", product, 32)), digest)

        mix(self._ask(handle, "dtype"))
        mix(self._ask(handle, "device_index"))
        sizes, strides = (self._ask(handle, what, "ptr") for what in ("sizes", "strides"))
        with code.loop(self._ask(handle, "dim")) as dim:
            mix(code.load_at("i64", sizes, dim))
            mix(code.load_at("i64", strides, dim))
        for fact, value in {
            Fact.KIND: code.load("i64", digest),
            Fact.ADDRESS: self._ask(handle, "data_ptr"),
            Fact.STORAGE_BYTES: self._ask(handle, "storage_size"),
            Fact.STORAGE_OFFSET: self._ask(handle, "storage_offset"),
        }.items():
            code.store("i64", value, self._cell(fact, position))
