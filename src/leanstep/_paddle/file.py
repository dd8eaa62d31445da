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

# Paddle's keys for its table of inner names, and for its table of arrays that it cut into pieces.
_NAMES = "StructuredToParameterName@@"
_PIECES = "UnpackBigParamInfor@@"
_DEEPEST = 8  # how deep dicts may nest; a chain of schedulers takes three levels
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
                check_pickle(file, only_keys=True)  # `_with_tensors` reads shared values once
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
        for key, value in saved.items():
            if _is_named(value):
                self.static_names[key] = value[0]
        cut_arrays = saved.pop(_PIECES, {})
        self.entries = _with_tensors(saved, {})
        for key, pieces in cut_arrays.items():
            flat = torch.cat([self.entries.pop(name) for name in pieces["slices"]])
            self.entries[key] = flat.view(pieces["OriginShape"])

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}: {key!r} {problem}")


def _is_named(value: object) -> bool:
    """Whether the value is a pair of an inner name and an array."""
    return type(value) is tuple and [type(item) for item in value] == [str, _Array]


def _with_tensors(value: Any, converted: dict[int, Any], depth: int = 0) -> Any:
    """Returns `value` with a tensor in place of each array, at any depth of dicts.

    `converted` has the result for each dict and array by its id, since a pickle can refer to one
    many times.
    """
    if _is_named(value):
        value = value[1]
    if isinstance(value, dict) and depth > _DEEPEST:
        raise ValueError(f"its dicts are nested more than {_DEEPEST} deep")
    if isinstance(value, dict) and id(value) not in converted:
        converted[id(value)] = {
            key: _with_tensors(item, converted, depth + 1) for key, item in value.items()
        }
    elif isinstance(value, _Array) and id(value) not in converted:
        converted[id(value)] = value.tensor()
    return converted.get(id(value), value)


# The pickle gets these inert stand-ins for numpy's types. The real ones would let it build an
# array of objects over bytes of its own choosing, and so follow any pointer.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"b1|[iu]1|i[248]|u2|f[248]", code):
            raise ValueError(f"it holds an array of dtype {code!r}")
        self.code = code
        self.byte_order = "="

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
    """Rebuilds bytes, which pickle's protocol 2 writes as text."""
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
        usual_module = module.replace("numpy._core", "numpy.core")
        usual_module = usual_module.replace("__builtin__", "builtins")
        stand_in = _STAND_INS.get(f"{usual_module}.{name}")
        if stand_in is None:
            raise ValueError(f"it asks for {module}.{name}, which is not allowed")
        return stand_in
