"""The format versions of saved state, and how each becomes live state.

Version 1 has moments and master bits. Version 2 adds factors, and the weight average as a lag
behind the weight. Version 3 stores the average itself, names its class, and saves codes under keys
that torch's optimizers do not know.
"""

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

from leanstep._formats.layout import Layout, scale_key
from leanstep._transforms.average import AVERAGE

VERSION_KEY = "format_version"
FORMAT_VERSION = 3
LAG = "ema_lag"
"""The average less the weight, which is also what an average holds before its first step."""

_RENAMED = {LAG: AVERAGE.key, scale_key(LAG): scale_key(AVERAGE.key)}
_GUARDED = {"dampening": "dampening.compact", "ns_steps": "ns_steps.compact"}
_UNGUARDED = {saved: key for key, saved in _GUARDED.items()}


@cache
def saved_keys(layout: Layout) -> dict[str, str]:
    """For each key that holds codes, the key that they are saved under, as in "exp_avg.int8"."""
    return {x.key: f"{x.key}.{codec.name}" for x, codec in layout.state.codecs if codec.scaled}


def as_saved(entry: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """`renamed` is from `saved_keys`. Codes that the rule has stopped using are renamed too."""
    return {
        renamed.get(key, f"{key}.codes") if scale_key(key) in entry else key: value
        for key, value in entry.items()
    }


def guarded(group: Mapping[str, Any], layouts: Iterable[Layout]) -> dict[str, Any]:
    """torch's SGD and Muon restart a momentum that they do not find, but need these options."""
    has_codes = any("momentum_buffer" in saved_keys(layout) for layout in layouts)
    return {_GUARDED.get(key, key) if has_codes else key: x for key, x in group.items()}


def unguarded(group: Mapping[str, Any]) -> dict[str, Any]:
    return {_UNGUARDED.get(key, key): x for key, x in group.items()}


def as_live(entry: Mapping[str, Any], is_live: bool = False) -> dict[str, Any]:
    """A parameter's saved state of any version, under the keys of `optimizer.state`.

    ZeRO and users put saved state into an entry that `is_live`, where it replaces what was there.
    """
    live = dict(zip(keys := _live_keys(tuple(entry)), entry.values(), strict=True))
    if len(live) < len(keys) and not is_live:
        raise ValueError(
            f"has {max(keys, key=keys.count)!r} in two formats: moments were cast on the way, as "
            "torch filled a state dict of another format. Pass the checkpoint to load_state_dict()"
        )
    for key, value in live.items():  # torch's flattened state dicts cut keys at their dots
        if type(value) is dict and len(value) == 1 and scale_key(key) in live:
            (live[key],) = value.values()
    return live


def is_saved(keys: tuple[Any, ...]) -> bool:
    return _live_keys(keys) != [*keys]


@lru_cache(maxsize=256)
def _live_keys(keys: tuple[Any, ...]) -> list[Any]:
    bases = {key: str(key).partition(".")[0] for key in keys}
    return [_RENAMED.get(key, x if scale_key(x) in keys else key) for key, x in bases.items()]


def check_version(saved_group: Mapping[str, Any]) -> None:
    version = saved_group.get(VERSION_KEY, 1)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this release of leanstep reads "
            f"versions up to {FORMAT_VERSION}; a newer one needs a newer leanstep"
        )
