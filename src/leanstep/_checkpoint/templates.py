"""Notices what ``torch.distributed.checkpoint`` has left out or cast.

It fills a *template*, the state dict of the optimizer that is to load. It reads no other key, and
casts what it reads to the template's dtypes. So each saved group counts its parameters' tensors,
and loading counts those that have arrived.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.saved_groups import COUNTS_KEY, PARAMETERS_KEY, alike_entries
from leanstep._formats.floats import HALVES
from leanstep._formats.versions import VERSION_KEY
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._frameworks import dcp
from leanstep._state.manager import AllState
from leanstep._state.params import ELSEWHERE, STEP, ParamInfo
from leanstep._step.settings import Group

_WIDE_INTEGERS = ("int32", "int64")
_WIDE_FLOATS = ("float32", "float64")
_ADVICE = (
    "Load the checkpoint with optimizer.load_distributed(model, directory), which reads all of it; "
    "or pass a full state dict to optimizer.load_state_dict()"
)


@dataclass
class _Arrivals:
    """The state that has arrived for one group."""

    tensors: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many tensors there are of each key and dtype."""
    keys_in_use: set[str] = field(default_factory=set)
    removed: int = 0
    """How many trainable parameters lack state. The user removed it, or torch would have raised."""
    lacks_frozen: bool = False
    """Whether a frozen parameter lacks state."""
    has_halves: bool = False
    """Whether any weight has 16 bits."""

    def count(self, key: str) -> int:
        """How many tensors have arrived under `key`, in any dtype."""
        return sum(count for (found, _), count in self.tensors.items() if found == key)


def refuse_incomplete(
    infos: Sequence[ParamInfo], state_dict: Mapping[str, Any], live: AllState
) -> None:
    """Raise if state was lost or cast on its way from a checkpoint into `state_dict`.

    `live` is the optimizer's present state, from which any template was made.
    """
    groups = state_dict["param_groups"]
    if not any(group.get(COUNTS_KEY) for group in groups):
        return
    if state_dict["state"] and not any(state_dict["state"].values()):
        raise ValueError(
            "the checkpoint's state arrived empty. From a flattened one, torch hands over only "
            "what the optimizer already has: call optimizer.state_dict() once before loading"
        )
    arrivals = _arrivals(infos, state_dict, live)
    for index, (group, arrived) in enumerate(zip(groups, arrivals, strict=True)):
        # The counts say nothing of a group that has gained or lost parameters since.
        if len(group.get(PARAMETERS_KEY, group["params"])) == len(group["params"]):
            _refuse_dropped(index, group, arrived)
            _refuse_cast(index, group, arrived)


def _arrivals(
    infos: Sequence[ParamInfo], state_dict: Mapping[str, Any], live: AllState
) -> list[_Arrivals]:
    """Count the state that `state_dict` has for each group."""
    arrivals = [_Arrivals() for _ in state_dict["param_groups"]]
    entries: list[list[tuple[ParamInfo, Mapping[str, Any]]]] = [[] for _ in arrivals]
    # In a broadcast, rank 0 has all saved keys and the others get only those of their live state.
    # All ranks must raise together, so all count only the latter.
    is_broadcast = dcp.is_broadcasting()
    for info, saved_id in zip(infos, saved_ids(state_dict), strict=True):
        arrived = arrivals[info.group]
        entry = state_dict["state"].get(saved_id)
        arrived.has_halves |= info.param.dtype.to_real() in HALVES
        if entry and isinstance(entry, Mapping):
            if is_broadcast:
                entry = {key: entry[key] for key in entry.keys() & live.get(info.param, ())}
            entries[info.group].append((info, entry))
        elif info.param.requires_grad:
            arrived.removed += 1
        else:
            arrived.lacks_frozen = True
    for arrived, of_group in zip(arrivals, entries, strict=True):
        for info, dtypes, size in alike_entries(of_group):
            arrived.keys_in_use |= info.managed_keys
            arrived.tensors.update(dict.fromkeys(dtypes.items(), size))
    return arrivals


def _refuse_dropped(index: int, group: Group, arrived: _Arrivals) -> None:
    """Raise if fewer tensors have arrived under a key than the group was saved with."""
    saved: Counter[str] = Counter()
    for key, *_, count in group.get(COUNTS_KEY, ()):
        saved[key] += count
    for key, count in saved.items():
        if key in RESIDUAL_KEYS and arrived.has_halves:  # the user has asked for fewer master bits
            continue
        is_needed = key in arrived.keys_in_use or arrived.lacks_frozen
        if is_needed and arrived.count(key) + arrived.removed < count:
            raise ValueError(
                f"the checkpoint has {key!r} for {count} parameters of group {index}, but for "
                f"{count - arrived.count(key)} it is missing. A distributed checkpoint skips "
                "frozen parameters, and state that this optimizer's options do not keep. "
                f"{_ADVICE}"
            )


def _refuse_cast(index: int, group: Group, arrived: _Arrivals) -> None:
    """Raise if a tensor was cast to or from the integers that hold a float's bits.

    Such a cast leaves nothing of its value.
    """
    saved = {}
    for key, *dtypes, count in group.get(COUNTS_KEY, ()):
        for dtype in dtypes:  # a count may name no dtype
            saved[key, dtype] = count
    for (key, dtype), count in arrived.tensors.items():
        saved_dtypes = {saved_dtype for saved_key, saved_dtype in saved if saved_key == key}
        has_bits = not saved_dtypes.isdisjoint(_WIDE_INTEGERS) or dtype in _WIDE_INTEGERS
        # No template has wide floats under such a key, so those are the user's own.
        is_checked = saved_dtypes and has_bits and key != STEP and dtype not in _WIDE_FLOATS
        if is_checked and count > saved.get((key, dtype), 0):
            raise ValueError(
                f"{key!r} of group {index} was saved as {' and '.join(sorted(saved_dtypes))}, but "
                f"has arrived as {dtype}: it was cast on the way. {_ADVICE}"
            )


def refuse_uncounted(
    infos: Sequence[ParamInfo], state_dict: Mapping[str, Any], is_filled: bool
) -> None:
    """Raise if torch may have skipped the state of a frozen parameter in an old checkpoint.

    Format versions 1 and 2 have no counts by which to tell. `is_filled` is whether `state_dict` is
    a template that torch has filled.
    """
    if not is_filled:
        return
    local_infos = [info for info in infos if info.index != ELSEWHERE]
    for info, saved_id in zip(local_infos, saved_ids(state_dict), strict=True):
        version = state_dict["param_groups"][info.group].get(VERSION_KEY, 3)
        if version < 3 and not (info.param.requires_grad or state_dict["state"].get(saved_id)):
            raise ValueError(
                f"this checkpoint of format version {version} may have state for frozen "
                f"parameters in group {info.group}, which torch would have skipped. {_ADVICE}"
            )
