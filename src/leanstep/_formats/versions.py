"""The format version of saved state, and the keys under which a parameter's state is saved.

`_legacy` says how the earlier versions differ.
"""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from leanstep._formats.layout import Layout, scale_key
from leanstep._legacy import RENAMED_STATE

VERSION_KEY = "format_version"
FORMAT_VERSION = 4
LAG = "ema_lag"
"""The average less the weight, which is also what an average holds before its first step."""

_RESTARTED_IF_MISSING = "momentum_buffer"


@cache
def saved_keys(layout: Layout) -> dict[str, str]:
    """For each key that holds codes, the key that they are saved under, as in "exp_avg.int8"."""
    codecs = layout.state.codecs
    return {state.key: f"{state.key}.{codec.name}" for state, codec in codecs if codec.scaled}


def as_saved(entry: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """The entry with its codes under keys that torch's optimizers do not know, and so fail on.

    `renamed` is from `saved_keys`. Codes that the rule has stopped using are renamed too.
    """
    saved = {}
    for key, value in entry.items():
        is_codes = scale_key(key) in entry
        saved[renamed.get(key, f"{key}.codes") if is_codes else key] = value
        if is_codes and key == _RESTARTED_IF_MISSING:
            # torch's SGD and Muon would silently begin a new momentum. On this value they fail,
            # and a distributed checkpoint stores nothing for it.
            saved[key] = {}
    return saved


def as_live(entry: Mapping[str, Any], is_live: bool = False) -> dict[str, Any]:
    """A parameter's saved state of any version, under the keys of `optimizer.state`.

    ZeRO and users put saved state into an entry that `is_live`, where it replaces what was there.
    """
    keys = _live_keys(tuple(entry))
    if len(set(keys)) < len(keys) and is_placeholder(entry.get(_RESTARTED_IF_MISSING)):
        entry = {key: value for key, value in entry.items() if key != _RESTARTED_IF_MISSING}
        keys = _live_keys(tuple(entry))
    live = dict(zip(keys, entry.values(), strict=True))
    if len(live) < len(keys) and not is_live:
        raise ValueError(
            f"has {max(keys, key=keys.count)!r} in two formats: moments were cast on the way, as "
            "torch filled a state dict of another format. Pass the checkpoint to load_state_dict()"
        )
    for key, value in live.items():  # torch's flattened state dicts cut keys at their dots
        if type(value) is dict and len(value) == 1 and scale_key(key) in live:
            (live[key],) = value.values()
    return live


def is_placeholder(value: object) -> bool:
    """Whether it is the empty dict that holds a key's place, and that no distributed save keeps."""
    return isinstance(value, Mapping) and not value


def is_saved(keys: tuple[Any, ...]) -> bool:
    """Whether any of an entry's keys is one that only saved state has."""
    return _live_keys(keys) != list(keys)


@lru_cache(maxsize=256)
def _live_keys(keys: tuple[Any, ...]) -> list[Any]:
    live = []
    for key in keys:
        base = str(key).partition(".")[0]
        live.append(RENAMED_STATE.get(key, base if scale_key(base) in keys else key))
    return live


def check_version(saved_group: Mapping[str, Any]) -> None:
    version = saved_group.get(VERSION_KEY, 1)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this release of leanstep reads "
            f"versions up to {FORMAT_VERSION}; a newer one needs a newer leanstep"
        )
