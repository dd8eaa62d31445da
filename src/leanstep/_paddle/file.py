"""Reads a file written by `paddle.save`, without Paddle and without running anything it names."""

import os
import pickle
import re
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._checkpoint.limits import check_pickle

_NAMES = "StructuredToParameterName@@"
_PIECES = "UnpackBigParamInfor@@"
_DEEPEST = 8  # a chain of schedulers takes three
_PICKLE_HEADS = (b"\x80\x02", b"\x80\x03", b"\x80\x04")


class PaddleFile:
    """A saved dict. Its tensors share the bytes that were read, and must not be written to."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.static_names: dict[str, str] = {}
        """Paddle's inner name for each key, such as ``linear_0.w_0`` for ``fc.weight``."""
        self.entries: dict[str, Any] = {}
        with open(self.path, "rb") as file:
            try:
                if file.peek(2)[:2] not in _PICKLE_HEADS:
                    raise ValueError("it does not begin like one")
                check_pickle(file, only_keys=True)  # `_plain` reads shared values once
                file.seek(0)
                self._unpack(_Unpickler(file).load())
            except Exception as error:  # a damaged pickle can raise nearly anything
                reason = str(error) or type(error).__name__
                raise ValueError(
                    f"{self.path} is not a whole state dict saved by Paddle: {reason}"
                ) from error

    def _unpack(self, saved: object) -> None:
        if not (isinstance(saved, dict) and all(isinstance(key, str) for key in saved)):
            raise ValueError(f"it holds a {type(saved).__name__}, not a dict with names for keys")
        self.static_names = dict(saved.pop(_NAMES, {}))
        if not all(isinstance(name, str) for name in self.static_names.values()):
            raise ValueError("an inner name in it is no string")
        self.static_names |= {key: value[0] for key, value in saved.items() if _is_named(value)}
        cut = saved.pop(_PIECES, {})
        self.entries = _plain(saved, {})
        for key, pieces in cut.items():
            flat = torch.cat([self.entries.pop(name) for name in pieces["slices"]])
            self.entries[key] = flat.view(pieces["OriginShape"])

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {key!r} {problem}")


def _is_named(value: object) -> bool:
    return type(value) is tuple and [type(item) for item in value] == [str, _Array]


def _plain(value: Any, done: dict[int, Any], depth: int = 0) -> Any:
    """`done` has each dict and array by its id, since a pickle can name one many times."""
    if _is_named(value):
        value = value[1]
    if isinstance(value, dict) and depth > _DEEPEST:
        raise ValueError(f"its dicts are nested more than {_DEEPEST} deep")
    if isinstance(value, dict) and id(value) not in done:
        done[id(value)] = {key: _plain(item, done, depth + 1) for key, item in value.items()}
    elif isinstance(value, _Array) and id(value) not in done:
        done[id(value)] = value.tensor()
    return done.get(id(value), value)


# The pickle gets these inert stand-ins for numpy's types. The real ones would let it build an
# array of objects over bytes of its own choosing, and so follow any pointer.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"b1|[iu]1|i[248]|u2|f[248]", code):
            raise ValueError(f"it holds an array of dtype {code!r}")
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = ">" if state[1] == ">" else "<"

    def read(self, data: bytes) -> Any:
        array = np.frombuffer(data, self.byte_order + self.code)
        return array.astype(self.code, copy=False)


class _Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def tensor(self) -> Tensor:
        _, shape, dtype, column_major, data = self.state
        array = dtype.read(data).reshape(shape, order="F" if column_major else "C")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            if dtype.code == "u2":  # numpy has no bf16
                return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            return torch.from_numpy(array)


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return dtype.read(data).item()


def _bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    """Protocol 2 writes bytes as text."""
    return text.encode("latin1")


_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "builtins.tuple": tuple,
    "builtins.bytes": _bytes,
    "_codecs.encode": _bytes,
    "collections.OrderedDict": dict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        usual = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{usual}.{name}" not in _STAND_INS:
            raise ValueError(f"it asks for {module}.{name}, which is not allowed")
        return _STAND_INS[f"{usual}.{name}"]
