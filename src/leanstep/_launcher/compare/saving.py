"""Keeps a run that is only a comparison from writing or removing checkpoints.

The next run would resume from a new checkpoint, and the user's own must stay as they are. The usual
ways to save do nothing. If the script then goes on to move or remove checkpoints, the run ends.
"""

import builtins
import io
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from leanstep._launcher.patches import Patches

_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".pkl", ".tar", ".zip"}
_SAVING_FUNCTIONS = {
    "safetensors.torch": ("save_file", "save_model"),
    "torch.distributed.checkpoint": ("save",),
    "transformers.trainer": ("Trainer._save_checkpoint", "Trainer.save_model"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state",),
    "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
    "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
}


def _is_checkpoint(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    return not _SUFFIXES.isdisjoint(Path(path).suffixes)


def _holds_checkpoint(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    return _is_checkpoint(path) or (
        os.path.isdir(path) and any(map(_is_checkpoint, Path(path).rglob("*")))
    )


class SavingGuard:
    """It acts only once `is_on` is set, since scripts write caches of their data before they train.

    Args:
        patches: Makes the changes to other modules.
        end_run: Ends the run with the steps that it has taken.
    """

    def __init__(self, patches: Patches, end_run: Callable[[], None]) -> None:
        self.is_on = False
        self._end_run = end_run
        self._has_skipped = False
        patches.wrap(torch, "save", self._torch_save)
        for owner in (builtins, io):
            patches.wrap(owner, "open", self._open)
        for name in ("remove", "unlink", "rename", "replace"):
            patches.wrap(os, name, self._move_or_remove)
        patches.wrap(shutil, "rmtree", self._move_or_remove)
        for module_name, names in _SAVING_FUNCTIONS.items():
            patches.on_import(module_name, partial(self._patch_module, patches, names))

    def _patch_module(self, patches: Patches, names: tuple[str, ...], module: ModuleType) -> None:
        for name in names:
            class_name, _, function = name.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            patches.wrap(owner, function, self._skip)

    def _skip(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return save(*args, **kwargs)
        self._has_skipped = True
        return None

    def _torch_save(
        self, save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(f, str | os.PathLike):
            self._skip(save, obj, f, *args, **kwargs)
        else:  # memory, or a file that `_open` has seen
            save(obj, f, *args, **kwargs)

    def _open(
        self, open_: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_on and "b" in mode and set(mode) & set("wx") and _is_checkpoint(file):
            self._has_skipped = True
            file, mode = os.devnull, mode.replace("x", "w")
        return open_(file, mode, *args, **kwargs)

    def _move_or_remove(self, function: Callable[..., Any], /, *paths: Any, **kwargs: Any) -> Any:
        if self.is_on and paths:
            was_not_written = self._has_skipped and function.__name__ in ("rename", "replace")
            if any(map(_holds_checkpoint, paths)) or (
                was_not_written and not os.path.exists(paths[0])
            ):
                self._end_run()
        return function(*paths, **kwargs)
