"""Opens checkpoints without running what they hold."""

import contextlib
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from leanstep._checkpoint import limits
from leanstep._checkpoint.foreign.quantized_adam import TORCHAO_CLASSES
from leanstep._checkpoint.forms import form_of
from leanstep._cli.checkpoints import objects
from leanstep._printing import Refusal, is_out_of_memory
from leanstep._torch.tensors import real_shape

Shape = tuple[int, ...]
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
"""A target with one of these is meant as a file from `torch.save`, and not as a folder."""
_CAN_REPLACE_MAPPED_FILES = sys.platform != "win32"


def is_distributed(path: Path) -> bool:
    """Whether it is the folder of a ``torch.distributed.checkpoint``."""
    return path.is_dir() and (path / ".metadata").exists()


def optimizer_file(path: Path) -> Path:
    """`path`, or the optimizer's part of a folder that Trainer or Accelerate saved."""
    if not path.is_dir() or is_distributed(path):
        return path
    for file in (path / "optimizer.pt", path / "optimizer.bin", path / "optimizer_0"):
        if file.exists():
            return file
    # Sorting by length first puts checkpoint-1000 after checkpoint-999.
    inside = sorted(path.glob("checkpoint-*"), key=lambda found: (len(found.name), found.name))
    hint = f"a checkpoint in it, such as {inside[-1]}" if inside else "a file written by torch.save"
    raise Refusal(f"{path} is a directory with no optimizer.pt; name {hint}")


def optimizer_files(folder: Path) -> list[Path]:
    """The `optimizer_file` of a trainer's folder, and those of Accelerate's further optimizers."""
    first = optimizer_file(folder)
    further = [
        path
        for path in sorted(folder.iterdir())
        if path != first and re.fullmatch(r"optimizer_[1-9]\d*(\.bin)?", path.name)
    ]
    return [first, *further]


def read(path: Path) -> Any:
    """Load a file from `torch.save`, or a distributed checkpoint. Any failure is a `Refusal`."""
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(TORCHAO_CLASSES):
            warnings.simplefilter("ignore")
            if path.is_dir():
                from leanstep._checkpoint.distributed import read_all  # which is slow to import

                return read_all(path, objects.load)
            with path.open("rb") as file:
                limits.check_saved(file)
            is_zip = zipfile.is_zipfile(path)
            if is_zip:
                _verify_checksums(path)
            saved = objects.load(path, mmap=is_zip and _CAN_REPLACE_MAPPED_FILES)
            limits.check_tensors(saved, size_of(path))
            return saved
    except limits.TooLarge as error:
        raise Refusal(f"{path} is refused: {error}") from None
    except objects.Unreadable as error:
        raise Refusal(
            f"{path} holds {error}, which cannot be read without running code from the file"
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise Refusal(f"cannot read {error.filename or path}: {error.strerror}") from None
    except Exception as error:  # a damaged file can raise nearly anything
        if is_out_of_memory(error):
            raise Refusal(f"there is not enough memory to open {path}") from None
        protocol = _pickle_protocol(path)
        if protocol > 3:
            raise Refusal(
                f"{path} was saved with pickle_protocol={protocol}, which torch cannot open "
                "safely; save it again with the default protocol"
            ) from None
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise Refusal(
                f"{path} holds {named[1]}, and only tensors and plain values are safe to open"
            ) from None
        raise Refusal(f"{path} is cut short, damaged, or not written by torch.save") from None


def size_of(path: Path) -> int:
    """The bytes of a file, or of all that lies directly in a folder."""
    if path.is_dir():
        return sum(file.stat().st_size for file in path.iterdir())
    return path.stat().st_size


def _pickle_protocol(path: Path) -> int:
    """The pickle protocol that a file was saved with, or 0 if it is too damaged to tell."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if zipfile.is_zipfile(path):
            archive = zipfile.ZipFile(file)
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            file = archive.open(pickles[0])
        opcode, protocol = file.read(2)
        if opcode == pickle.PROTO[0] and protocol <= pickle.HIGHEST_PROTOCOL:
            return protocol
    return 0


def _verify_checksums(path: Path) -> None:
    """Raise if a checksum is wrong. torch writes them, unless told not to, but never reads them."""
    with zipfile.ZipFile(path) as archive:
        if any(record.CRC for record in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


def is_optimizer_state(value: object) -> bool:
    return isinstance(value, Mapping) and form_of(value) is not None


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
