"""Writes a command's output whole or not at all, and never over a file of another kind."""

import contextlib
import functools
import itertools
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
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


def backup_name(path: Path) -> Path:
    """An unused name beside `path`, such as "optimizer.leanstep.pt"."""
    for number in itertools.count():
        backup = path.with_name(f"{path.stem}.leanstep{number or ''}{path.suffix}")
        if not os.path.lexists(backup):
            break
    return backup


@dataclass(frozen=True)
class Output:
    """A file or folder that is to be written."""

    path: Path
    fill: Callable[[Path], object]
    """Writes the content to the empty file or folder that it is given."""
    as_folder: bool = False
    backup: Path | None = None
    """Where to keep what is at `path` now. Without it, no folder with content is replaced."""


def write(path: Path, fill: Callable[[Path], object], as_folder: bool = False) -> None:
    """Have `fill` write a file or folder under a temporary name, and then rename it to `path`."""
    write_together([Output(path, fill, as_folder)])


def write_together(outputs: Sequence[Output]) -> None:
    """Write each output under a temporary name, and rename them only once all are whole."""
    with contextlib.ExitStack() as cleanup:
        renames = []
        for output in outputs:
            with _refusing_errors(output.path):
                target = Path(os.path.realpath(output.path))
                partial = _staged(output, target, target, cleanup)
                if output.backup and not output.as_folder:
                    copy = Output(output.backup, functools.partial(shutil.copyfile, target))
                    renames.append((copy, _staged(copy, copy.path, target, cleanup), copy.path))
                renames.append((output, partial, target))
        for output, partial, target in renames:
            with _refusing_errors(output.path):
                if output.backup and output.as_folder:
                    _swap_folder(partial, target, output.backup)
                else:
                    partial.replace(target)


def _staged(output: Output, target: Path, mode_of: Path, cleanup: contextlib.ExitStack) -> Path:
    """Write `output` under a temporary name beside `target`, which `cleanup` will remove.

    It gets the permissions of `mode_of`, if that exists.
    """
    if target.exists() and not output.as_folder and not target.is_file():
        raise Refusal(f"cannot write {output.path}: it is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.partial"
    if output.as_folder:
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
        partial.mkdir(exist_ok=False)
    else:
        cleanup.callback(partial.unlink, missing_ok=True)
        partial.touch(exist_ok=False)
    mode = (mode_of if mode_of.exists() else partial).stat().st_mode
    partial.chmod(mode | stat.S_IWUSR)
    output.fill(partial)
    for written in partial.rglob("*") if output.as_folder else [partial]:
        if written.is_file() and not written.is_symlink():
            with written.open("r+b") as file:
                os.fsync(file.fileno())
            written.chmod(mode & 0o666)  # safetensors makes its files private
    partial.chmod(mode)
    return partial


def _swap_folder(new: Path, target: Path, backup: Path) -> None:
    """Move `target` to `backup` and `new` into its place. No rename replaces a full folder."""
    try:
        target.rename(backup)
        new.rename(target)
    finally:
        if not target.exists():
            backup.rename(target)


@contextlib.contextmanager
def _refusing_errors(path: Path) -> Iterator[None]:
    """Turn the errors of writing `path` into a `Refusal`."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        # When a write fails or is stopped, torch raises an error of its own on top of the cause.
        if isinstance(error.__context__, KeyboardInterrupt | SystemExit):
            raise error.__context__ from None
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or first_sentence(cause)
        raise Refusal(f"cannot write {path}: {reason}") from None
