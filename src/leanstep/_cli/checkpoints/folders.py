"""Tells apart the files of a trainer's folder, and copies them."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

# What Trainer, Accelerate, FSDP and DeepSpeed save only for resuming, and `convert`'s backups.
_TRAINING_STATE = re.compile(
    r"""
    (optimizer|scheduler|scaler|sampler|dl_state_dict)(_\d+)?(_rank\d+)?(\.leanstep\d*)?\.(pt|bin)
    | rank\d+-of-\d+-(optimizer|scheduler)\.pt
    | optimizer_\d+(\.leanstep\d*)?
    | rng_state(_\d+)?\.pth
    | random_states_\d+\.pkl
    | training_args\.bin
    | trainer_state\.json
    | pytorch_model_fsdp(_\d+)?(_rank\d+)?(\.bin)?
    | (checkpoint-|global_step)\d+
    """,
    re.VERBOSE,
)
_TOOL_FOLDERS = (".git", ".cache", ".ipynb_checkpoints")


def is_for_training(path: Path) -> bool:
    """Whether this entry of a checkpoint's folder is known to be no part of the model."""
    return path.name in _TOOL_FOLDERS or _TRAINING_STATE.fullmatch(path.name) is not None


def entries(folder: Path, is_left_out: Callable[[Path], bool]) -> Iterator[Path]:
    """All that lies under `folder`, with each subfolder before its contents. Follows links."""
    for path in sorted(folder.iterdir()):
        if is_left_out(path):
            continue
        yield path
        if path.is_dir() and not _is_loop(path):
            yield from entries(path, is_left_out)


def copy(source: Path, target: Path, is_left_out: Callable[[Path], bool]) -> None:
    """Copy the contents of `source` into the folder `target`, which may lie inside it.

    A link is replaced by what it leads to, so that writing to the copy never changes the original.
    """

    def is_skipped(path: Path) -> bool:
        return is_left_out(path) or (path.is_dir() and path.samefile(target))

    for path in list(entries(source, is_skipped)):
        copied = target / path.relative_to(source)
        if not path.exists() or _is_loop(path):
            copied.symlink_to(os.readlink(path))
        elif path.is_dir():
            copied.mkdir()
        else:
            shutil.copyfile(path, copied)


def _is_loop(path: Path) -> bool:
    """Whether `path` is a link to a folder that it lies in."""
    if not path.is_symlink():
        return False
    return any(parent.resolve().is_relative_to(path.resolve()) for parent in path.parents)
