"""Writes a command's output whole or not at all, and never over a file of another kind."""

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


def is_occupied(path: Path) -> bool:
    """Whether anything but an empty folder is at `path`."""
    if path.is_dir():
        return any(path.iterdir())
    return path.exists()


def check_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse to overwrite a file that has content, unless `is_of_kind` accepts it.

    A file that `is_of_kind` fails to read is refused too. `kind` describes the accepted files.
    """
    if not (path.is_file() and path.stat().st_size):
        return
    try:
        is_replaceable = is_of_kind(path)
    except (Refusal, OSError, SafetensorError):
        is_replaceable = False
    if not is_replaceable:
        raise Refusal(f"{path} exists and is not {kind}; name another file, or remove it first")


def keep_copy(path: Path) -> Path:
    """Copy a file to an unused name beside it, such as "optimizer.leanstep.pt", and return that."""
    for number in itertools.count():
        copy = path.with_name(f"{path.stem}.leanstep{number or ''}{path.suffix}")
        if not os.path.lexists(copy):
            break
    write(copy, lambda partial: shutil.copyfile(path, partial), mode_of=path)
    return copy


def write(
    path: Path, fill: Callable[[Path], object], as_folder: bool = False, mode_of: Path | None = None
) -> None:
    """Have `fill` write a file or folder under a temporary name, and then rename it to `path`.

    It gets the permissions of `mode_of`, or else those of what it replaces.
    """
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not as_folder and not target.is_file():
            raise Refusal(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if as_folder:
                partial.mkdir(exist_ok=False)
            else:
                partial.touch(exist_ok=False)
            if mode_of is None:
                mode_of = target if target.exists() else partial
            mode = mode_of.stat().st_mode
            partial.chmod(mode | stat.S_IWUSR)
            fill(partial)
            written_files = filter(Path.is_file, partial.rglob("*")) if as_folder else [partial]
            for written in written_files:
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
