"""Checks a list of tensors in one compiled loop.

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
from torch import Tensor

from leanstep._backends.base import UnavailableError
from leanstep._backends.cpu.assembler import Assembler
from leanstep._backends.cpu.codegen import FUNCTION
from leanstep._backends.cpu.jit import Kernel, compile_module
from leanstep._backends.cpu.target import host_target
from leanstep._backends.table import bytes_needed

_WORD = 8
_RECORD_BYTES = 208  # at least as far as a TensorImpl's dispatch keys
_AHEAD = 4
# This kind of call keeps the interpreter's lock, so no tensor can change or die meanwhile.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p)
_MIXER = 0x9E3779B97F4A7C15 - 2**64


class _Change(IntEnum):
    """From the least to the gravest."""

    NONE = 0
    MOVED = 1
    UNFIT = 2


class _Fact(IntEnum):
    """The columns of the loop's table, which has a row for each tensor."""

    KEYS = 0
    """The dispatch keys, which tell device type, layout, subclasses and lazy negation apart."""
    ITEM_BYTES = 1
    EXTENT = 2
    """The bytes from its first element to the end of its last."""
    FIRST_KIND = 3
    FIRST_ADDRESS = 4
    KIND = 5
    """A 64-bit digest of dtype, device index, shape and strides. From here on, the loop writes."""
    ADDRESS = 6


class Census:
    """Compares lists with `tensors`, all of which must be dense and have their memory."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._function = _SIGNATURE(_compiled().address)
        self._facts = facts = np.zeros((len(tensors), len(_Fact)), dtype=np.int64)
        facts[:, _Fact.KEYS] = np.array(list(map(_keys, tensors)), np.uint64).view(np.int64)
        facts[:, _Fact.ITEM_BYTES] = [tensor.element_size() for tensor in tensors]
        facts[:, _Fact.EXTENT] = list(map(_extent, tensors))
        self._address = facts.ctypes.data
        self._function(tensors, len(tensors), self._address)
        facts[:, _Fact.FIRST_KIND] = facts[:, _Fact.KIND]
        facts[:, _Fact.FIRST_ADDRESS] = facts[:, _Fact.ADDRESS]
        self.first_addresses: list[int] = facts[:, _Fact.ADDRESS].tolist()

    def locate(self, tensors: list[Tensor]) -> list[int] | None:
        """Their addresses; None if one is of another kind, or lacks the memory that it needs."""
        assert type(tensors) is list and len(tensors) == len(self._facts)
        change = self._function(tensors, len(tensors), self._address)
        if change == _Change.NONE:
            return self.first_addresses
        return self._facts[:, _Fact.ADDRESS].tolist() if change == _Change.MOVED else None


def _extent(tensor: Tensor) -> int:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return max(0, bytes_needed(tensor) - start)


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
        self.gravest = self.code.variable("i64", _Change.NONE.value)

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
            row = code.offset(f"[{len(_Fact)} x i64]", "%facts", position)
            is_strange = self._differs(keys, row, _Fact.KEYS)
            self._report(_Change.UNFIT, is_strange)
            # Other keys could mean a tensor that has no strides or no storage to ask about.
            with code.when(code.let(f"xor i1 {is_strange}, true")):
                self._check_kind(handle, row)
                self._check_memory(handle, row)
        signature = f"i64 @{FUNCTION}(ptr %tensors, i64 %count, ptr %facts)"
        return code.module(signature, "", f"i64 {code.load('i64', self.gravest)}")

    def _handle(self, position: str) -> str:
        get_item = _callee(ctypes.pythonapi, "PyList_GetItem")
        tensor = self.code.let(f"call ptr {get_item}(ptr %tensors, i64 {position})")
        return self.code.offset("i8", tensor, self.offsets.handle)

    def _differs(self, value: str, row: str, fact: _Fact) -> str:
        return self.code.i64("icmp ne", value, self.code.load_at("i64", row, fact.value))

    def _report(self, change: _Change, condition: str) -> None:
        code = self.code
        gravest = code.load("i64", self.gravest)
        with code.when(
            code.let(f"and i1 {condition}, {code.i64('icmp slt', gravest, change.value)}")
        ):
            code.store("i64", change.value, self.gravest)

    def _ask(self, handle: str, what: str, type: str = "i64") -> str:
        """Zero if torch has no answer."""
        code, getter = self.code, _callee(self.library, f"aoti_torch_get_{what}")
        code.store("i64", 0, self.answer)
        code.let(f"call i32 {getter}(ptr {handle}, ptr {self.answer})")
        return code.load(type, self.answer)

    def _check_kind(self, handle: str, row: str) -> None:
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
        kind = code.load("i64", digest)
        self._report(_Change.UNFIT, self._differs(kind, row, _Fact.FIRST_KIND))
        code.store("i64", kind, code.offset("i64", row, _Fact.KIND.value))

    def _check_memory(self, handle: str, row: str) -> None:
        code, address = self.code, self._ask(handle, "data_ptr")
        self._report(_Change.MOVED, self._differs(address, row, _Fact.FIRST_ADDRESS))
        code.store("i64", address, code.offset("i64", row, _Fact.ADDRESS.value))
        item_bytes, extent = (
            code.load_at("i64", row, fact.value) for fact in (_Fact.ITEM_BYTES, _Fact.EXTENT)
        )
        with code.when(code.i64("icmp ne", extent, 0)):
            start = code.i64("mul", self._ask(handle, "storage_offset"), item_bytes)
            room = code.i64("sub", self._ask(handle, "storage_size"), start)
            self._report(_Change.UNFIT, code.i64("icmp slt", room, extent))
            self._report(_Change.UNFIT, code.i64("icmp eq", address, 0))
