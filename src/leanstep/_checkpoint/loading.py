"""Checks all of a state dict against an optimizer before anything is loaded, and then loads it."""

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
from leanstep._state.bits import as_floats, may_have_bits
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
    """The formats in which a group of a leanstep checkpoint claims to hold its state."""

    moments: tuple[str, str]
    observer: Observer | None


class SavedEntry(NamedTuple):
    """One parameter's saved state, after it has been checked."""

    info: ParamInfo
    tensors: Mapping[str, Any]
    stored: StateLayout | None
    """The layout that the tensors are in, or None if there is at most a rounding id."""
    kind: Hashable = None
    """Entries of one kind differ only in their values, so the first is checked for them all.

    It is None for an entry that was checked on its own.
    """


def saved_ids(state_dict: Mapping[str, Any]) -> list[Any]:
    """Each parameter's key in `state`."""
    return [saved_id for group in state_dict["param_groups"] for saved_id in group["params"]]


def with_live_keys(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict with each parameter's state under the keys that `optimizer.state` uses."""
    state = dict(state_dict["state"])
    for saved_id in saved_ids(state_dict):
        entry = state.get(saved_id)
        if isinstance(entry, Mapping):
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
        if isinstance(entry, Mapping) and may_have_bits(entry):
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
    weights = local_tensors([info.param for info in infos])
    plain_dicts = [entry if type(entry) is dict else {} for entry in found]
    digests = Snapshot.of_entries({WEIGHT: weights}, plain_dicts).digests()
    layout_of_kind: dict[Hashable, StateLayout] = {}
    entries = []
    for info, entry, digest in zip(infos, found, digests, strict=True):
        formats = saved_formats[info.group]
        kind = None
        if type(entry) is dict and not is_dtensor(info.param):
            kind = (info.group, info.config.moments_at(info.position), digest)
        if kind in layout_of_kind and not is_zero(entry.get(STEP)):
            check_counters(info, entry)
            checked = SavedEntry(info, entry, layout_of_kind[kind], kind)
        else:
            checked = _checked(info, entry, formats)
            is_unchanged = checked.tensors is entry
            if kind and checked.stored and is_unchanged and not quantized_adam.library_of(entry):
                layout_of_kind[kind] = checked.stored
                checked = checked._replace(kind=kind)
        if checked.stored and checked.stored.blocked and formats:
            _check_scales(info, entry)
        entries.append(checked)
    if any(_loses_master_bits(entry.info, entry.tensors) for entry in entries):
        warnings.warn(
            "the checkpoint holds master bits of 16-bit weights, which wider weights have no use "
            "for; to keep them, load master_state_dict() into the wider model",
            stacklevel=4,
        )
    _check_rules(entries, state_dict["param_groups"])
    return entries


def _loses_master_bits(info: ParamInfo, entry: Mapping[str, Any]) -> bool:
    """Whether the entry has trained master bits that its parameter is now too wide to use."""
    if RESIDUAL_HIGH.name not in entry or not int(entry.get(STEP, 0)):
        return False
    weight = info.layout.weight
    return not (weight.residuals or weight.stochastic or is_widened(info, entry))


def _check_rules(entries: Sequence[SavedEntry], groups: Sequence[Mapping[str, Any]]) -> None:
    """Raise if compact state was saved by another rule than the one that is to load it.

    What the codes mean depends on the rule's moments, and a user's rule may use the same keys as a
    built-in one.
    """
    for info, _, stored, _ in entries:
        saver = groups[info.group].get(RULE_KEY)
        ours = user_rule(info.config.rule)
        if saver != ours and stored and stored.blocked:
            raise ValueError(
                f"the compact state of {info.name} was saved by {saver or 'a built-in rule'}, not "
                f"by {ours or 'a built-in rule'}; load that optimizer's export_state_dict(). If "
                f"only the name has changed, edit {RULE_KEY!r} in the saved groups"
            )


def _checked(info: ParamInfo, entry: object, formats: Formats | None) -> SavedEntry:
    """Check one parameter's saved state in full. State that is still blank is dropped."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"the saved state of {info.name} is not a dict")
    if all(value is None for value in entry.values()):
        return SavedEntry(info, {}, None)
    if quantized_adam.library_of(entry):
        # Only an outline is checked. `fill_state` decodes such entries one at a time.
        outline = quantized_adam.outline(entry, info.name)
        return SavedEntry(info, entry, _check_entry(info, outline, formats))
    if any(isinstance(value, Tensor) and value.is_sparse for value in entry.values()):
        entry = _densified(info, entry)
    is_meta = any(isinstance(value, Tensor) and value.is_meta for value in entry.values())
    is_ours = entry.keys() <= info.managed_keys and STEP in entry
    # A blank shard is kept: other ranks' shards may not be blank, and all must join in loading.
    if is_ours and (is_meta or not is_dtensor(info.param)) and is_blank(entry):
        return SavedEntry(info, _rounding_id_only(info, entry), None)
    return SavedEntry(info, entry, _check_entry(info, entry, formats))


def _rounding_id_only(info: ParamInfo, entry: Mapping[str, Any]) -> dict[str, Any]:
    """What is kept of a blank entry: its rounding id, if that is valid and is not the default."""
    saved = entry.get(ROUNDING_ID)
    if isinstance(saved, Tensor) and not saved.is_meta and saved.numel() == 1:
        number = saved.item()
        if is_count(number, ROUNDING_ID) and number != info.index:
            return {ROUNDING_ID: number}
    return {}


def _densified(info: ParamInfo, entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entry with dense tensors. torch's SGD keeps a sparse momentum for sparse gradients."""
    dense = dict(entry)
    for key, value in entry.items():
        if isinstance(value, Tensor) and value.is_sparse and value.sparse_dim():
            dense[key] = as_sparse_rows(value, info.name).to_dense()
    return dense


def _check_entry(info: ParamInfo, entry: Mapping[str, Any], formats: Formats | None) -> StateLayout:
    """Return the layout of a saved entry. Raises if the entry does not fit the parameter or rule.

    `formats` is None if another library saved the entry.
    """
    stored = recognize_saved(info, entry)
    check_placement(info, entry)
    held = dict(stored.codecs)
    for state in declared(info.rule):
        if state not in held and not state.is_in_groups:
            raise StateError(info, state.key, "is missing: is this another optimizer's state?")
    if STEP not in entry and (formats or any(moment.second for moment in info.rule.moments)):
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
    _check_formats(info, stored, formats)
    return stored


def _check_formats(info: ParamInfo, stored: StateLayout, formats: Formats) -> None:
    """Raise if the state is not in the formats that its group claims.

    Tools that load into existing tensors cast silently, and this is the only trace that they leave.
    """
    saved_config = replace(info.config, moments=formats.moments, observer=formats.observer)
    claimed = _format_names(replace(info, config=saved_config).layout.state)
    for moment, found in _format_names(stored).items():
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


def _format_names(layout: StateLayout) -> dict[State, str]:
    """The format of each state, by the name that options use: "fp32" covers fp64 too."""
    return {state: "fp32" if codec.name == "fp64" else codec.name for state, codec in layout.codecs}


def _check_scales(info: ParamInfo, entry: Mapping[str, Any]) -> None:
    """Raise if state that has taken steps has only zeros for scales, although a step sets them.

    That happens when torch reads unscaled moments into compact ones, from a checkpoint that names
    no format.
    """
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
    """Before saving, make sure that the first scale of state that has taken steps is not zero.

    `_check_scales` would take scales that a user has zeroed for those that a cast has left out.
    """
    scales = _scales_set_by_steps(info, entry)
    if scales is not None:
        first = scales.data[:1, :1].view(torch.int32)
        with torch.inference_mode():
            # This turns a zero into the smallest positive float.
            first |= (first == 0) & (entry[STEP] > 0).to(first.device)


def unowned_entries(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """Copies of what wrappers keep in `state` under keys that are no parameter's."""
    ids = set(saved_ids(state_dict))
    return {key: copy.deepcopy(x) for key, x in state_dict["state"].items() if key not in ids}


def fill_state(
    state: AllState, entries: Sequence[SavedEntry], seed: int, manager: StateManager
) -> None:
    """Load `entries` into `state`. It skips those already there, so a failed call can be rerun."""
    # For each kind that loads by plain copies, the first entry serves as a pattern for the rest.
    first_of_kind: dict[Hashable, Entry] = {}
    for info, saved, stored, kind in entries:
        is_wanted = bool(saved) and info.param not in state
        if is_wanted and kind in first_of_kind:
            state[info.param] = manager.like(info, first_of_kind[kind], saved)
        elif is_wanted:
            entry = loaded_entry(info, quantized_adam.decoded(saved), seed, stored)
            manager.adopt(info, entry, info.layout.slots)
            state[info.param] = entry
            is_copy = stored == info.layout.state and saved.keys() <= info.managed_keys
            if kind and is_copy and not info.offloaded and MASTER_DTYPE not in entry:
                first_of_kind[kind] = entry
        apply_accum_dtype([info.param], info.config.accum_dtype)
