"""Checks a state dict against an optimizer, all of it, before anything is loaded."""

import copy
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _legacy as legacy
from leanstep._backends.sparse import as_sparse_rows
from leanstep._checkpoint.foreign import quantized_adam
from leanstep._checkpoint.identity import RULE_KEY, user_rule
from leanstep._checkpoint.resharding import check_placement, loaded_entry
from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._formats.layout import StateLayout, scale_key
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.versions import as_live
from leanstep._formats.weights import MASTER_DTYPE, RESIDUAL_HIGH, WEIGHT
from leanstep._ir.rule import Observer, declared
from leanstep._ir.state import State
from leanstep._state.bits import as_floats
from leanstep._state.blank import is_blank, is_zero
from leanstep._state.manager import AllState, StateManager
from leanstep._state.masters import is_widened
from leanstep._state.params import STEP, ParamInfo, apply_accum_dtype, declared_keys
from leanstep._state.recode import Entry
from leanstep._state.recognize import StateError, check_counters, is_count, recognize_saved
from leanstep._step.operands import Snapshot
from leanstep._torch.private import local_tensors
from leanstep._transforms.average import AVERAGE

_UNSCALED = {"fp32", "bf16", "unscaled fp16"}  # a cast between these keeps their meaning


class Formats(NamedTuple):
    """What a group of a leanstep checkpoint says that its state is."""

    moments: tuple[str, str]
    observer: Observer | None


class SavedEntry(NamedTuple):
    info: ParamInfo
    tensors: Mapping[str, Any]
    stored: StateLayout | None
    """None if it has nothing but, perhaps, a rounding id."""
    kind: Hashable = None
    """Entries of one kind differ only in their values. None for one that is checked alone."""


def saved_ids(state_dict: Mapping[str, Any]) -> list[Any]:
    """Each parameter's key in `state`."""
    return [saved_id for group in state_dict["param_groups"] for saved_id in group["params"]]


def with_live_keys(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    state = dict(state_dict["state"])
    for saved_id in saved_ids(state_dict):
        if isinstance(entry := state.get(saved_id), Mapping):
            try:
                state[saved_id] = as_live(entry)
            except ValueError as error:
                raise ValueError(f"the saved state of parameter {saved_id!r} {error}") from None
    return {**state_dict, "state": state}


def with_floats(infos: Sequence[ParamInfo], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict with floats again where they were saved as integers."""
    state = dict(state_dict["state"])
    for info, saved_id in zip(infos, saved_ids(state_dict), strict=True):
        entry = state.get(saved_id)
        if entry and isinstance(entry, Mapping):
            state[saved_id] = as_floats(entry, declared_keys(info.layout))
    return {**state_dict, "state": state}


def saved_entries(
    infos: Sequence[ParamInfo],
    state_dict: Mapping[str, Any],
    saved_formats: Sequence[Formats | None],
) -> list[SavedEntry]:
    """Each parameter's checked state. `saved_formats` has an item for each group."""
    ids = saved_ids(state_dict)
    if len(set(ids)) != len(ids):
        raise ValueError("the checkpoint lists a parameter twice")
    found = [state_dict["state"].get(saved_id, {}) for saved_id in ids]
    params, layouts = [info.param for info in infos], dict[Hashable, StateLayout]()
    held = [entry if type(entry) is dict else {} for entry in found]
    digests = Snapshot.of_entries({WEIGHT: local_tensors(params)}, held).digests()
    entries = []
    for info, entry, digest in zip(infos, found, digests, strict=True):
        kind = (info.group, digest) if type(entry) is dict and not is_dtensor(info.param) else None
        if kind in layouts and not is_zero(entry.get(STEP)):
            entries.append(SavedEntry(info, entry, layouts[kind], kind))
            check_counters(info, entry)
        else:
            entries.append(checked := _checked(info, entry, saved_formats[info.group]))
            if (
                kind
                and checked.stored
                and checked.tensors is entry
                and not quantized_adam.library_of(entry)
            ):
                layouts[kind], entries[-1] = checked.stored, checked._replace(kind=kind)
        if (stored := entries[-1].stored) and stored.blocked and saved_formats[info.group]:
            _check_scales(info, entry)
    if any(
        RESIDUAL_HIGH.name in entry
        and int(entry.get(STEP, 0))
        and not info.layout.weight.residuals
        and not info.layout.weight.stochastic
        and not is_widened(info, entry)
        for info, entry, *_ in entries
    ):
        warnings.warn(
            "the checkpoint holds master bits of 16-bit weights, which wider weights have no use "
            "for; to keep them, load master_state_dict() into the wider model",
            stacklevel=4,
        )
    _check_rules(entries, state_dict["param_groups"])
    return entries


def _check_rules(entries: Sequence[SavedEntry], groups: Sequence[Mapping[str, Any]]) -> None:
    """What codes stand for depends on the rule's moments, and a user's may have our keys."""
    for info, _, stored, _ in entries:
        saver, ours = groups[info.group].get(RULE_KEY), user_rule(info.config.rule)
        if saver != ours and stored and stored.blocked:
            raise ValueError(
                f"the compact state of {info.name} was saved by {saver or 'a built-in rule'}, not "
                f"by {ours or 'a built-in rule'}; load that optimizer's export_state_dict(). If "
                f"only the name has changed, edit {RULE_KEY!r} in the saved groups"
            )


def _checked(info: ParamInfo, entry: object, formats: Formats | None) -> SavedEntry:
    if not isinstance(entry, Mapping):
        raise ValueError(f"the saved state of {info.name} is not a dict")
    if all(value is None for value in entry.values()):
        return SavedEntry(info, {}, None)
    if quantized_adam.library_of(entry):  # decoded one at a time, as it is loaded
        outline = quantized_adam.outline(entry, info.name)
        return SavedEntry(info, entry, _check_entry(info, outline, formats))
    if any(isinstance(value, Tensor) and value.is_sparse for value in entry.values()):
        entry = _densified(info, entry)
    # A shard's zeros say nothing of the others', and all ranks must join in loading.
    is_meta = any(isinstance(value, Tensor) and value.is_meta for value in entry.values())
    is_ours = entry.keys() <= info.managed_keys and STEP in entry
    if is_ours and (is_meta or not is_dtensor(info.param)) and is_blank(entry):
        number = entry.get(ROUNDING_ID)
        number = (
            number.item()
            if isinstance(number, Tensor) and not number.is_meta and number.numel() == 1
            else None
        )
        is_kept = is_count(number, ROUNDING_ID) and number != info.index
        return SavedEntry(info, {ROUNDING_ID: number} if is_kept else {}, None)
    return SavedEntry(info, entry, _check_entry(info, entry, formats))


def _densified(info: ParamInfo, entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """torch's SGD keeps a sparse momentum for sparse gradients."""
    return {
        key: as_sparse_rows(value, info.name).to_dense()
        if isinstance(value, torch.Tensor) and value.is_sparse and value.sparse_dim()
        else value
        for key, value in entry.items()
    }


def _check_entry(info: ParamInfo, entry: Mapping[str, Any], formats: Formats | None) -> StateLayout:
    stored = recognize_saved(info, entry)
    check_placement(info, entry)
    moments, held = info.rule.moments, dict(stored.codecs)
    for state in declared(info.rule):
        if state not in held and state.per != "step":
            raise StateError(info, state.key, "is missing: is this another optimizer's state?")
    if STEP not in entry and (formats or any(moment.second for moment in moments)):
        raise StateError(info, STEP, "is missing")
    if formats is None:
        for key in entry.keys() - info.managed_keys:
            if entry[key] is not None:
                raise StateError(info, key, "is not one that this optimizer keeps")
        return stored
    if formats.observer and AVERAGE not in held:
        raise StateError(
            info,
            AVERAGE.key,
            "is missing, although the checkpoint has an ema_decay. A distributed checkpoint reads "
            "a weight average only into an optimizer that keeps one: use load_distributed()",
        )
    # Tools that load into existing tensors cast silently, which leaves only this to notice it by.
    saver = replace(
        info, config=replace(info.config, moments=formats.moments, observer=formats.observer)
    )
    claimed = _names(saver.layout.state)
    for moment, found in _names(stored).items():
        expected = claimed.get(moment, found)
        is_old = legacy.was_saved_as(moment.key, found, formats.moments[1])
        if found != expected and not ({found, expected} <= _UNSCALED or is_old):
            option = "its ema_format" if moment == AVERAGE else f"moments={formats.moments}"
            raise StateError(
                info,
                moment.key,
                f"is held as {found}, but the checkpoint was saved as {expected}: it was cast on "
                f"the way. Load it into an optimizer with {option}",
            )
    return stored


def _check_scales(info: ParamInfo, entry: Mapping[str, Any]) -> None:
    """A checkpoint that names no format leaves scales at zero, although a step sets them all."""
    scales = _scales_set_by_steps(info, entry)
    if scales is not None and int(entry[STEP]):
        scales = local_part(scales)
        if scales.numel() and not scales.view(torch.int32).any():
            raise StateError(
                info,
                info.rule.moments[0].key,
                "has taken steps, but its scales are all zero: unscaled moments were cast on the "
                "way. Pass the checkpoint to load_state_dict(), which converts it",
            )


def _scales_set_by_steps(info: ParamInfo, entry: Mapping[str, Any]) -> torch.Tensor | None:
    """The first moment's scales, if they hold values and every step sets them all."""
    moments = info.rule.moments
    scales = entry.get(scale_key(moments[0].key)) if moments else None
    return None if scales is None or scales.is_meta or info.config.lazy else scales


def mark_as_scaled(info: ParamInfo, entry: Mapping[str, Any]) -> None:
    """Before saving. Scales that a user has zeroed would look like those that a cast left out."""
    scales = _scales_set_by_steps(info, entry)
    if scales is not None:
        first = scales.data[:1, :1].view(torch.int32)
        with torch.inference_mode():
            first |= (first == 0) & (entry[STEP] > 0).to(first.device)  # the least above zero


def _names(layout: StateLayout) -> dict[State, str]:
    return {m: "fp32" if codec.name == "fp64" else codec.name for m, codec in layout.codecs}


def unowned_entries(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """Copies of what wrappers keep in `state` under keys that are no parameter's."""
    ids = set(saved_ids(state_dict))
    return {key: copy.deepcopy(x) for key, x in state_dict["state"].items() if key not in ids}


def fill_state(
    state: AllState, entries: Sequence[SavedEntry], seed: int, manager: StateManager
) -> None:
    """Add the entries that `state` lacks, so that a call that has failed can be repeated."""
    models: dict[Hashable, Entry] = {}
    for info, saved, stored, kind in entries:
        if saved and info.param not in state and kind in models:
            state[info.param] = manager.like(info, models[kind], saved)
        elif saved and info.param not in state:
            entry = loaded_entry(info, quantized_adam.decoded(saved), seed, stored)
            manager.adopt(info, entry, info.layout.slots)
            state[info.param] = entry
            is_copy = stored == info.layout.state and saved.keys() <= info.managed_keys
            if kind and is_copy and not info.offloaded and MASTER_DTYPE not in entry:
                models[kind] = entry
        apply_accum_dtype([info.param], info.config.accum_dtype)
