"""A parameter group as a state dict holds it. There is one form, whoever asks.

A distributed checkpoint loads by the keys of the fresh optimizer's state dict, and fails on one
that the files lack. So the keys of a saved group are fixed. All else travels in the *record*, one
JSON string: what the group's parameters are, what state they have, and every later option.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _legacy as legacy
from leanstep._casting.weight import CastWeight
from leanstep._checkpoint.identity import CLASS_KEY, DECLARED_KEY, RULE_KEY
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.versions import FORMAT_VERSION, VERSION_KEY, as_live, is_placeholder
from leanstep._options.plain import named_dtype, plain_options
from leanstep._options.shared import OPTIONS
from leanstep._state.bits import FLOAT_OF
from leanstep._state.params import STEP, ParamInfo
from leanstep._step.settings import Group, Settings
from leanstep._torch.tensors import memory_order

RECORD_KEY = "format_record"
UPGRADE_KEY = "if this key is missing, upgrade the checkpoint with: leanstep convert OLD NEW"
"""torch names the first key that a distributed checkpoint lacks, so this one says what to do."""

# The entries of the record. A group that has been `unpacked` has them as keys.
COUNTS_KEY = "state_counts"
"""Triples of a state key, a dtype's name, and how many parameters were saved with such a tensor."""
PARAMETERS_KEY = "saved_parameters"
"""A `Described` for each parameter, or None for one that has no state."""

HEADER_KEYS = (
    *(VERSION_KEY, CLASS_KEY, RULE_KEY, DECLARED_KEY, RECORD_KEY, UPGRADE_KEY),
    *(COUNTS_KEY, PARAMETERS_KEY, legacy.ORDERS_KEY),
)
"""The keys that describe a saved group, as opposed to its options."""
UNSAVED = tuple(name for name, option in OPTIONS.items() if option.saved == "never")
_IN_RECORD = tuple(name for name, option in OPTIONS.items() if option.saved == "in record")


class Described(NamedTuple):
    """A parameter, as far as the commands need it to read its state without the model."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...] | None
    """The order of its dimensions in memory, or None if it is contiguous.

    Compact state does not show that order.
    """
    cast_gradient: str | None = None
    """If `cast_weights` had cast the weight, the dtype of its gradient. `dtype` is then float32."""

    @classmethod
    def of(cls, info: ParamInfo) -> "Described":
        order = None if info.sharding else memory_order(info.local)
        shape = tuple(info.param.shape)
        if isinstance(info.param, CastWeight):
            return cls(shape, "float32", order, _name_of(info.param.grad_dtype))
        return cls(shape, _name_of(info.param.dtype), order)

    @classmethod
    def read(cls, saved: Sequence[Any]) -> "Described":
        """Check and convert the fields as a file holds them."""
        shape, dtype, order, cast_gradient = cls(*saved)
        for name in (dtype, cast_gradient or dtype):
            if not isinstance(named_dtype(name), torch.dtype):
                raise ValueError(f"{name!r} is no dtype")
        shape = tuple(map(int, shape))
        if order:
            order = tuple(map(int, order))
        return cls(shape, dtype, order, cast_gradient)


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def described_at(group: Mapping[str, Any], position: int) -> Described | None:
    """An `unpacked` group's description of one parameter, or None if the group has been resized."""
    described = group.get(PARAMETERS_KEY, ())
    return described[position] if len(described) == len(group["params"]) else None


def cast_in(settings: Settings, state_dict: Mapping[str, Any]) -> dict[Tensor, torch.dtype]:
    """The weights that `unpacked` groups name as cast, and their gradients' dtypes."""
    cast = {}
    for group, saved in zip(settings.groups, state_dict["param_groups"], strict=True):
        for position, param in enumerate(group["params"]):
            described = described_at(saved, position)
            if described and described.cast_gradient:
                cast[param] = named_dtype(described.cast_gradient)
    return cast


def live_header(class_name: str) -> Group:
    """The header keys that every live group carries.

    ZeRO saves live groups as they are, and torch looks a live group's keys up in a saved one.
    """
    return {VERSION_KEY: FORMAT_VERSION, CLASS_KEY: class_name, RECORD_KEY: None}


def alike_entries(
    entries: Iterable[tuple[ParamInfo, Mapping[str, Any]]],
) -> list[tuple[ParamInfo, dict[str, str], int]]:
    """The entries, sorted into sets with equal keys and dtypes, of which a model has only a few.

    Each set is given by one of its parameters, the name of each key's dtype, and its size.
    """
    sets: dict[tuple[tuple[str, ...], tuple[Any, ...]], list[ParamInfo]] = {}
    for info, entry in entries:
        dtypes = tuple(map(getattr, entry.values(), repeat("dtype"), repeat("")))
        sets.setdefault((tuple(entry), dtypes), []).append(info)
    return [
        (infos[0], dict(zip(keys, map(_name_of, dtypes), strict=True)), len(infos))
        for (keys, dtypes), infos in sets.items()
    ]


def count_state(entries: Iterable[tuple[ParamInfo, Mapping[str, Any]]]) -> tuple[Any, ...]:
    """The value for `COUNTS_KEY`.

    Only the tensors that leanstep manages are counted, since others may differ from rank to rank.
    """
    counts: Counter[tuple[str, str]] = Counter()
    for info, dtypes, size in alike_entries(entries):
        for key in (dtypes.keys() & info.managed_keys) - {ROUNDING_ID}:
            counts[key, dtypes[key]] += size
    return tuple((key, dtype, count) for (key, dtype), count in sorted(counts.items()))


def packed(group: Mapping[str, Any], later_options: Collection[str] = ()) -> Group:
    """The saved form of `group`, which is a live one with the record's entries, or `unpacked`.

    `later_options` are the options of its class that belong in the record.
    """
    options = {key: value for key, value in group.items() if key != PARAMETERS_KEY}
    saved = {UPGRADE_KEY: True} | plain_options(options)
    if saved.get("accum_dtype"):  # torch gathers and offloads only tensors, numbers and strings
        saved["accum_dtype"] = str(saved["accum_dtype"])
    record = {key: saved.pop(key) for key in (COUNTS_KEY, DECLARED_KEY) if key in saved}
    if RULE_KEY in saved:  # torch's flattened form hands over only the keys of a live group
        record[RULE_KEY] = saved[RULE_KEY]
    if PARAMETERS_KEY in group:
        # The flattened form repeats the record for each parameter, so it is kept short.
        kinds: dict[Described | None, int] = {}
        numbers = [kinds.setdefault(kind, len(kinds)) for kind in group[PARAMETERS_KEY]]
        record[PARAMETERS_KEY] = {"kinds": list(kinds), "kind_of_each": numbers}
    # torch's flattened form looks up every key of the live group, so each keeps a placeholder.
    for name in (*_IN_RECORD, *later_options):
        if name in saved:
            record[name] = saved[name]
            saved[name] = {}
    saved |= {name: {} for name in UNSAVED}
    return saved | {RECORD_KEY: json.dumps(record, separators=(",", ":"), default=float)}


def unpacked(saved: Mapping[str, Any], options: Collection[str] = OPTIONS) -> Group:
    """A saved group of any version or library, with the entries of its record as ordinary keys.

    The placeholders of `options` are left out. Any other empty dict belongs to the training loop,
    and stays.
    """
    refuse_partly_filled(saved, saved.get(VERSION_KEY))
    group = legacy.live_group(saved)
    group.pop(UPGRADE_KEY, None)
    record = _read_record(group.pop(RECORD_KEY, None))
    # A value that the user has put in a placeholder's place wins over the record's.
    given = {
        key: value
        for key, value in group.items()
        if not (is_placeholder(value) and (key in record or key in options))
    }
    return record | given


def _read_record(text: object) -> Group:
    if text is None or is_placeholder(text):
        return {}
    try:
        record: Group = dict(json.loads(text))  # type: ignore[arg-type]
        if COUNTS_KEY in record:
            record[COUNTS_KEY] = tuple(
                (str(key), str(dtype), int(count)) for key, dtype, count in record[COUNTS_KEY]
            )
        if table := record.get(PARAMETERS_KEY):
            # A parameter without state has None for its kind.
            kinds = [Described.read(kind) if kind else kind for kind in table["kinds"]]
            record[PARAMETERS_KEY] = tuple(kinds[number] for number in table["kind_of_each"])
    except (TypeError, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"the {RECORD_KEY!r} of a saved group is damaged: {error}") from error
    return record


def refuse_partly_filled(saved: Mapping[str, Any], version: object) -> None:
    """Raise if torch has read a checkpoint of an earlier format version into today's state dict.

    With ``allow_partial_load`` it does, and casts that version's floats to our integers.
    """
    if UPGRADE_KEY in saved and isinstance(version, int) and version < 4:
        raise ValueError(
            f"torch has read a distributed checkpoint of format version {version} into a state "
            "dict of a later one, which spoils it. Upgrade it with `leanstep convert OLD NEW`, or "
            "load it with optimizer.load_distributed(model, directory)"
        )


def is_saved(group: Mapping[str, Any]) -> bool:
    """Whether a group that should be live is still in its saved form."""
    return group.get(RECORD_KEY) is not None


def make_live(group: Group, options: Mapping[str, Any], state: Mapping[Any, Any]) -> None:
    """Unpack a saved group in place, for a wrapper that has put it among the live ones.

    `options` supplies the values that are never saved. Raises if the group's `state` has been cast.
    """
    live = unpacked(group, options)
    _refuse_cast_integers(live, state)
    live |= {name: options[name] for name in options if name in group and name not in live}
    for key in (COUNTS_KEY, PARAMETERS_KEY, DECLARED_KEY, RULE_KEY):
        live.pop(key, None)
    group.clear()
    group.update(live)


def _refuse_cast_integers(group: Group, state: Mapping[Any, Any]) -> None:
    """Raise if state that was saved as integers now holds floats.

    torch's own `load_state_dict` casts all state to the weight's dtype, even bit patterns.
    """
    integers = set(map(_name_of, FLOAT_OF))
    keys = {key for key, dtype, _ in group.get(COUNTS_KEY, ()) if dtype in integers} - {STEP}
    if not keys or len(state) == 0:
        return
    for param in group["params"]:
        entry = as_live(state.get(param) or {}, is_live=True)
        for key in sorted(keys & entry.keys()):
            if entry[key].is_floating_point() and not entry[key].is_meta:
                raise ValueError(
                    f"the groups come from a state dict, but {key!r} in optimizer.state is not as "
                    "it was saved. torch.optim.Optimizer.load_state_dict casts state to the "
                    "weight's dtype, so a wrapper must call this optimizer's own load_state_dict()"
                )
