"""Opens checkpoints without running what they hold, and writes them whole or not at all."""

import contextlib
import json
import os
import pickle
import re
import secrets
import shutil
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from leanstep._backends.tensors import real_shape
from leanstep._cli.output import Refusal, first_sentence, is_out_of_memory

Shape = tuple[int, ...]


def read(path: Path) -> Any:
    if path.is_dir():
        raise Refusal(f"{path} is a directory; name one file written by torch.save")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mappable = zipfile.is_zipfile(path)
            if mappable:
                _verify_checksums(path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except (FileNotFoundError, PermissionError) as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged file can raise nearly anything
        if is_out_of_memory(error):
            raise Refusal(f"there is not enough memory to open {path}") from None
        if (protocol := _pickle_protocol(path)) > 3:
            raise Refusal(
                f"{path} was saved with pickle_protocol={protocol}, which torch cannot open "
                "safely; save it again with the default protocol"
            ) from None
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise Refusal(
                f"{path} holds {named[1]}, and only tensors and plain values are safe to open"
            ) from None
        raise Refusal(f"{path} is cut short, damaged, or not written by torch.save") from None


def _pickle_protocol(path: Path) -> int:
    """0 for a file that is too damaged to tell."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if zipfile.is_zipfile(path):
            archive = zipfile.ZipFile(file)
            file = archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl")))
        opcode, protocol = file.read(2)
        return protocol if opcode == 0x80 and protocol <= pickle.HIGHEST_PROTOCOL else 0
    return 0


def _verify_checksums(path: Path) -> None:
    """torch writes them, unless told not to, but never reads them."""
    with zipfile.ZipFile(path) as archive:
        if any(record.CRC for record in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


def write(content: object, path: Path) -> None:
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise Refusal(f"cannot write {path}: it is not a regular file")
        file = partial.open("xb")
        try:
            with file:
                if target.exists():
                    shutil.copymode(target, partial)
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        # When a write fails, torch raises an error of its own on top of the system's.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or first_sentence(cause)
        raise Refusal(f"cannot write {path}: {reason}") from None


def is_optimizer_state(value: object) -> bool:
    return isinstance(value, Mapping) and "state" in value and "param_groups" in value


def contents(checkpoint: object) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Each optimizer's state dict and each tensor outside them, with the keys that lead to it."""
    pending: list[tuple[tuple[object, ...], object]] = [((), checkpoint)]
    seen = set()
    while pending:
        keys, value = pending.pop()
        if isinstance(value, Tensor):
            yield keys, value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if is_optimizer_state(value):
                yield keys, value
            else:
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                pending += reversed([((*keys, key), item) for key, item in items])


def tensor_shapes(checkpoint: object) -> list[tuple[str, Shape]]:
    """The name and shape of everything that may be a weight."""
    return [
        (str(keys[-1]), real_shape(value))
        for keys, value in contents(checkpoint)
        if keys and isinstance(value, Tensor) and not value.is_nested
    ]


def read_shapes(path: Path) -> list[tuple[str, Shape]]:
    """`tensor_shapes` of a file. Those of a .safetensors file stand in its header."""
    if path.suffix != ".safetensors":
        return tensor_shapes(read(path))
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, path.stat().st_size)))
        header.pop("__metadata__", None)
        return [(name, torch.Size(tensor["shape"])) for name, tensor in header.items()]
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise Refusal(f"{path} is cut short, damaged, or not a safetensors file") from None
