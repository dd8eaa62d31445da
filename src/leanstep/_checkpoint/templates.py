"""Notices what ``torch.distributed.checkpoint`` has left out.

It fills a *template*, the state dict of the optimizer that is to load, and reads no other key. So
each saved group counts the keys of its parameters' state, and loading counts what has arrived.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from leanstep._checkpoint.identity import CLASS_KEY, DECLARED_KEY
from leanstep._checkpoint.loading import saved_ids
from leanstep._formats.floats import HALVES
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.versions import VERSION_KEY, unguarded
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._state.manager import AllState
from leanstep._state.params import ParamInfo
from leanstep._step.settings import Group
from leanstep._torch.private import is_state_broadcast

COUNTS_KEY = "state_counts"
_CARRIER = "backend"
"""A checkpoint must have every key of the template, and earlier versions lack the new ones. So
those travel as one string in place of this option's value, which no load reads."""
_LATER_OPTIONS = ("cautious_decay", "muon_beta2")

_ADVICE = (
    "Load the checkpoint with optimizer.load_distributed(model, directory), which reads all of it; "
    "or pass a full state dict to optimizer.load_state_dict()"
)


def count_keys(entries: Iterable[tuple[ParamInfo, Mapping[str, Any]]]) -> tuple[Any, ...]:
    """Of live entries. Keys that are not the rule's may differ from rank to rank."""
    keys = (key for info, entry in entries if entry for key in entry.keys() & info.managed_keys)
    return tuple(sorted(Counter(key for key in keys if key != ROUNDING_ID).items()))


def packed(group: Group, live_keys: Iterable[str]) -> Group:
    """A saved group for a distributed checkpoint."""
    carried = (CLASS_KEY, DECLARED_KEY, COUNTS_KEY, "ema_decay", "ema_format", *_LATER_OPTIONS)
    new = json.dumps({key: group[key] for key in carried if key in group}, default=float)
    kept = {key: x for key, x in group.items() if key not in carried}
    # torch's flattened form looks up every key of the live group. An empty dict is not saved.
    return {key: {} for key in live_keys} | kept | {_CARRIER: new}


def unpacked(group: Mapping[str, Any]) -> Group:
    """A saved group of any kind, under the keys of a live one."""
    is_packed = isinstance(new := group.get(_CARRIER), str) and new.startswith("{")
    kept = {key: x for key, x in group.items() if key not in _LATER_OPTIONS or x != {}}
    return unguarded(kept) | (json.loads(group[_CARRIER]) if is_packed else {})


def refuse_dropped(
    infos: Sequence[ParamInfo], state_dict: Mapping[str, Any], is_filled: bool, live: AllState
) -> None:
    """`is_filled` says that `state_dict` came by a template, which was made from `live` state."""
    groups = state_dict["param_groups"]
    if not (is_filled or any(COUNTS_KEY in group for group in groups)):
        return
    if state_dict["state"] and not any(state_dict["state"].values()):
        raise ValueError(
            "the checkpoint's state arrived empty. From a flattened one, torch hands over only "
            "what the optimizer already has: call optimizer.state_dict() once before loading"
        )
    arrived, frozen, halves = [Counter[str]() for _ in groups], set[int](), set[int]()
    is_broadcast = is_state_broadcast()  # rank 0 then has all, and must raise with the others
    for info, saved_id in zip(infos, saved_ids(state_dict), strict=True):
        keys = {*state_dict["state"].get(saved_id, ())}
        keys &= {*live.get(info.param, ())} if is_broadcast else keys
        arrived[info.group].update(keys)
        frozen.update([info.group] * (not keys and not info.param.requires_grad))
        halves.update([info.group] * (info.param.dtype.to_real() in HALVES))
    for index, group in enumerate(groups):
        for key, count in group.get(COUNTS_KEY, ()):
            is_asked_for = key in RESIDUAL_KEYS and index in halves  # by fewer `master_bits`
            if arrived[index][key] < count and not is_asked_for:
                raise ValueError(
                    f"the checkpoint has {key!r} for {count} parameters of group {index}, but "
                    f"torch read it for {arrived[index][key]}: it skips frozen parameters, and "
                    f"state that this optimizer's options do not keep. {_ADVICE}"
                )
        version = group.get(VERSION_KEY, 3)
        may_average = version == 2 and isinstance(group.get("ema_decay"), Mapping)
        if is_filled and version < 3 and (index in frozen or may_average):
            what = "a weight average" if may_average else "state for frozen parameters"
            raise ValueError(
                f"this checkpoint of format version {version} may have {what} in group {index}, "
                f"which torch would have skipped. {_ADVICE}"
            )
