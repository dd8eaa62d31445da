"""Writes a command's output whole or not at all, and over nothing of another kind."""

import itertools
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import SafetensorError

from leanstep._printing import Refusal, first_sentence


def is_one_of(path: Path, others: Iterable[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def check_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """`is_of_kind` is asked of a file that has content, and may fail to read it."""
    if not (path.is_file() and path.stat().st_size):
        return
    try:
        is_replaceable = is_of_kind(path)
    except (Refusal, OSError, SafetensorError):
        is_replaceable = False
    if not is_replaceable:
        raise Refusal(f"{path} exists and is not {kind}; name another file, or remove it first")


def keep_copy(path: Path) -> Path:
    """Under a name beside it that nothing has yet."""
    marks = (f".leanstep{number or ''}" for number in itertools.count())
    names = (path.with_name(path.stem + mark + path.suffix) for mark in marks)
    copy = next(name for name in names if not os.path.lexists(name))
    write(copy, lambda partial: shutil.copyfile(path, partial), mode_of=path)
    return copy


def write(
    path: Path, fill: Callable[[Path], object], as_folder: bool = False, mode_of: Path | None = None
) -> None:
    """`fill` is given a file or folder under a temporary name, which takes `path` once whole."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not as_folder and not target.is_file():
            raise Refusal(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            (partial.mkdir if as_folder else partial.touch)(exist_ok=False)
            mode = (mode_of or (target if target.exists() else partial)).stat().st_mode
            partial.chmod(mode | stat.S_IWUSR)
            fill(partial)
            for written in filter(Path.is_file, partial.rglob("*")) if as_folder else [partial]:
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
                written.chmod(mode & 0o666)  # safetensors makes its files private
            partial.chmod(mode)
            partial.replace(target)
        finally:
            if as_folder:
                shutil.rmtree(partial, ignore_errors=True)
            else:
                partial.unlink(missing_ok=True)
    except (OSError, RuntimeError, SafetensorError) as error:
        # When a write fails or is stopped, torch raises an error of its own on top of the cause.
        if isinstance(error.__context__, KeyboardInterrupt | SystemExit):
            raise error.__context__ from None
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or first_sentence(cause)
        raise Refusal(f"cannot write {path}: {reason}") from None
