"""Decides between a checkpoint's options and those that were chosen for this run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from leanstep._checkpoint.groups import has_average
from leanstep._formats.versions import VERSION_KEY
from leanstep._options.shared import OPTIONS

_FORMATS = ("moments", "master_bits")


def keep_formats(
    given: Mapping[str, Any],
    say: Callable[[str], None],
    optimizer: Any,
    state_dict: Mapping[str, Any],
) -> None:
    """A hook before loading, which takes over a checkpoint's formats unless the user set others.

    It runs first, so that loading checks them along with all else.
    """
    saved_groups = state_dict.get("param_groups", ())
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
        kept = {}
        for name in _FORMATS:
            is_saved = VERSION_KEY in saved and name in saved
            if is_saved and name not in given and saved[name] != group[name]:
                kept[name] = saved[name]
        if kept:
            group.update(kept)
            listed = ", ".join(f"{name}={value!r}" for name, value in kept.items())
            say(f"the checkpoint has {listed}, and the run goes on with that")


def keep_flags(given: Mapping[str, Any], optimizer: Any, state_dict: dict[str, Any]) -> Any:
    """A hook before loading, which makes the user's options win over the checkpoint's."""
    saved_groups = state_dict.get("param_groups", ())
    if len(saved_groups) != len(optimizer.param_groups):
        return None  # loading says what does not fit
    names = {
        "betas" if name == "beta3" and name not in optimizer.defaults else name for name in given
    }
    groups = []
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        winners = {name: group[name] for name in names if _is_free_to_change(name, saved)}
        groups.append({**saved, **winners})
    return state_dict | {"param_groups": groups}


def _is_free_to_change(name: str, saved: Mapping[str, Any]) -> bool:
    """Whether the option can be changed in a saved group without misdescribing its state."""
    if VERSION_KEY not in saved:  # another library's group gives way in all that it lacks
        return name in saved and name not in OPTIONS
    if name in OPTIONS and OPTIONS[name].on_load == "constructor":
        return False
    if name == "ema_decay":
        return has_average(saved)
    return name not in ("ema_format", "fp32_moments")
