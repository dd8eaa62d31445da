"""Builds `native.cpp` against the installed torch, once, and declares its functions."""

import ctypes
import hashlib
import subprocess
from ctypes import POINTER, c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

DEVICES = 2
PINNED_HOST = -1
"""The device of a block of pinned host memory."""

_SOURCE = Path(__file__).with_suffix(".cpp")
_BUILDS = Path(__file__).parent / "__pycache__"


class Block(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_int),
        ("stream", c_int64),
        ("is_live", c_bool),
        ("is_reusable", c_bool),
    )


class Usage(ctypes.Structure):
    """Bytes of one device."""

    _fields_ = (("held", c_int64), ("peak", c_int64), ("cap", c_int64))


_SIGNATURES = {
    "get_usage": (POINTER(Usage), c_int),
    "find_block": (c_void_p, c_void_p, POINTER(Block)),
    "never_reuse": (None, c_void_p),
    "register_host": (None, c_void_p, c_size_t),
    "unregister_host": (None, c_void_p),
    "resize_storage": (c_bool, c_void_p, c_size_t),
}


@cache
def library():
    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    path = _BUILDS / f"native-{digest[:12]}.so"
    _BUILDS.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # test processes start side by side
        if not path.exists():
            _compile(path)
    loaded = ctypes.PyDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def _compile(path):
    root, unfinished = Path(torch.__file__).parent, path.with_suffix(".part")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    subprocess.run(["g++", *flags, _SOURCE, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
    unfinished.rename(path)
