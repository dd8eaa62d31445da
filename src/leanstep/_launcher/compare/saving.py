"""Keeps a run that is only a comparison from writing or removing checkpoints.

The next run would resume from a new checkpoint, and the user's own must stay as they are. The usual
ways to save do nothing. If the script then goes on to read what it believes it has saved, or to
move or remove checkpoints, the run ends.

Before the first step, scripts write caches of their data in the same ways. So until then, only a
save that would overwrite a checkpoint does nothing. A new file with an optimizer's state is removed
after the run.
"""

import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from leanstep._launcher.patches import Patches

_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".pkl", ".tar", ".zip"}
_BEGINNINGS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x93NUM")
"""The first bytes of what torch, pickle and numpy write."""
_SAVING_FUNCTIONS = {
    "safetensors.torch": ("save_file", "save_model"),
    "torch.distributed.checkpoint": ("save",),
    "torch.jit": ("RecursiveScriptModule.save",),
    "transformers.trainer": ("Trainer._save_checkpoint", "Trainer.save_model"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state",),
    "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
    "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
}


def _paths_among(*values: object) -> list[Path]:
    paths = (value for value in values if isinstance(value, str | bytes | os.PathLike))
    return [Path(os.path.abspath(os.fsdecode(path))) for path in paths]


def _is_named_as_checkpoint(path: Path) -> bool:
    return not _SUFFIXES.isdisjoint(path.suffixes)


def _begins_as_checkpoint(path: Path) -> bool:
    try:
        with io.FileIO(path) as file:  # `open` is patched
            return file.read(4).startswith(_BEGINNINGS)
    except OSError:
        return False


def _files_at(path: Path) -> list[Path]:
    return list(path.rglob("*")) if os.path.isdir(path) else [path]


def _has_optimizer_state(value: object, depth: int = 3) -> bool:
    if isinstance(value, Mapping):
        if "param_groups" in value:
            return True
        value = list(value.values())
    if depth and isinstance(value, list | tuple):
        return any(_has_optimizer_state(item, depth - 1) for item in value)
    return isinstance(value, torch.optim.Optimizer)


class SavingGuard:
    """Guards the files in one process of a run.

    Args:
        patches: Makes the changes to other modules.
        began: When the run began, in seconds since the epoch. Older files are the user's.
        has_stepped: Whether any process of the run has taken a step.
        end_run: Ends the run with the steps that it has taken. In a process that has taken none,
            such as one that saves in the background, it returns.
        remove_later: Has the command remove a file after the run.
    """

    def __init__(
        self,
        patches: Patches,
        began: float,
        has_stepped: Callable[[], bool],
        end_run: Callable[[], None],
        remove_later: Callable[[Path], None],
    ) -> None:
        self._began = began
        self._has_stepped = has_stepped
        self._end_run = end_run
        self._remove_later = remove_later
        self._new_checkpoints: set[Path] = set()
        self._has_skipped = False
        self._unwritten: set[Path] = set()
        """The files that the script believes it has written since its first step."""
        patches.wrap(torch, "save", self._torch_save)
        patches.wrap_everywhere(open, self._open)
        for function in (os.rename, os.replace):
            patches.wrap_everywhere(function, self._move)
        for remove in (os.remove, os.unlink, shutil.rmtree):
            patches.wrap_everywhere(remove, self._remove)
        patches.wrap(sys, "excepthook", self._on_uncaught)
        for module_name, names in _SAVING_FUNCTIONS.items():
            patches.on_import(module_name, partial(self._patch_module, patches, names))

    def _patch_module(self, patches: Patches, names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            class_name, _, function = name.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            patches.wrap(owner, function, self._save)

    def _is_users(self, path: Path) -> bool:
        return os.path.isfile(path) and os.path.getmtime(path) < self._began

    def _holds_users_checkpoint(self, path: Path) -> bool:
        return any(
            self._is_users(file) and (_is_named_as_checkpoint(file) or _begins_as_checkpoint(file))
            for file in _files_at(path)
        )

    def _holds_checkpoint(self, path: Path) -> bool:
        is_named = any(map(_is_named_as_checkpoint, (path, *_files_at(path))))
        return is_named or self._holds_users_checkpoint(path)

    def _note_skipped(self, paths: list[Path]) -> None:
        # A cache that is not rewritten before the first step can be read as it is.
        if self._has_stepped():
            self._has_skipped = True
            self._unwritten.update(paths)

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        paths = _paths_among(*args, *kwargs.values())
        if self._has_stepped() or any(map(self._holds_users_checkpoint, paths)):
            self._note_skipped(paths)
            return None
        return save(*args, **kwargs)

    def _torch_save(
        self, save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_open_file = isinstance(f, io.BufferedWriter)
        paths = _paths_among(f.name if is_open_file else f)
        if not paths:  # it goes into memory
            save(obj, f, *args, **kwargs)
        elif self._has_stepped() or self._holds_users_checkpoint(paths[0]):
            self._note_skipped(paths)
            if is_open_file and os.path.isfile(paths[0]) and not os.path.getsize(paths[0]):
                self._note_new_checkpoint(paths[0])  # the next run would load the empty file
        else:
            if _has_optimizer_state(obj):
                self._note_new_checkpoint(paths[0])
            save(obj, f, *args, **kwargs)

    def _note_new_checkpoint(self, path: Path) -> None:
        if os.path.isfile(path) or not os.path.exists(path):  # and so not /dev/null
            self._new_checkpoints.add(path)
            self._remove_later(path)

    def _open(
        self, open_: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        for path in _paths_among(file):
            if "r" in mode and path in self._unwritten:
                self._end_run()
            if "b" in mode and set(mode) & set("wx") and self._must_not_write(path):
                self._note_skipped([path])
                if "+" in mode:  # it may read back what it writes
                    return tempfile.TemporaryFile()
                return open_(os.devnull, "wb")
        return open_(file, mode, *args, **kwargs)

    def _must_not_write(self, path: Path) -> bool:
        if os.path.isdir(path):  # `tempfile` gives its folder, and an opener
            return False
        if self._has_stepped():
            return _is_named_as_checkpoint(path) or self._is_users(path)
        return self._holds_users_checkpoint(path)

    def _move(self, move: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = _paths_among(src, dst)
        if self._has_stepped():
            is_missing = self._has_skipped and not os.path.exists(source)
            was_not_written = is_missing or source in self._unwritten
            if was_not_written or self._holds_checkpoint(source) or self._holds_checkpoint(target):
                self._end_run()
                return
        elif self._holds_users_checkpoint(target):
            return
        move(src, dst, **kwargs)
        if source in self._new_checkpoints:
            self._note_new_checkpoint(target)

    def _remove(self, remove: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if self._has_stepped() and any(map(self._holds_checkpoint, _paths_among(path))):
            self._end_run()
        else:
            remove(path, *args, **kwargs)

    def _on_uncaught(self, report: Callable[..., None], kind: type, *details: Any) -> None:
        if self._has_skipped and issubclass(kind, FileNotFoundError):  # it misses its checkpoint
            self._end_run()
        report(kind, *details)
