"""Checks a state dict against an optimizer, all of it, before anything is loaded."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from leanstep._backends.sparse import as_sparse_rows
from leanstep._checkpoint.resharding import check_placement
from leanstep._distributed.sharding import local_part
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.layout import MomentLayout, scale_key
from leanstep._formats.weights import RESIDUAL_HIGH
from leanstep._runtime.settings import Group
from leanstep._state.convert import managed_keys
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recognize import StateError, recognize_saved

FORMAT_VERSION = 1
VERSION_KEY = "format_version"

FROM_CONSTRUCTOR = ("params", "moments", "master_bits", "backend")
_OF_TORCH_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")

_DTYPES = {str(dtype): dtype for dtype in FLOAT_STORAGE}


def check_version(saved_group: Mapping[str, Any]) -> None:
    version = saved_group.get(VERSION_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this release of leanstep reads "
            f"version {FORMAT_VERSION}; a newer one needs a newer leanstep"
        )


def merged_groups(groups: Sequence[Group], state_dict: Mapping[str, Any]) -> list[Group]:
    """New groups: the checkpoint's options over the optimizer's."""
    saved_groups = state_dict.get("param_groups")
    if not (isinstance(state_dict.get("state"), Mapping) and isinstance(saved_groups, Sequence)):
        raise ValueError("an optimizer's state dict needs the entries 'state' and 'param_groups'")
    if len(saved_groups) != len(groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, but the optimizer has "
            f"{len(groups)}"
        )
    merged = []
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        if not (isinstance(saved, Mapping) and isinstance(saved.get("params"), Sequence)):
            raise ValueError(f"group {index} of the checkpoint has no list of 'params'")
        check_version(saved)
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} has {len(saved['params'])} parameters in the checkpoint, but "
                f"{len(group['params'])} in the optimizer"
            )
        kept = (*FROM_CONSTRUCTOR, *_OF_TORCH_IMPLEMENTATION)
        merged.append(group | copy.deepcopy({k: v for k, v in saved.items() if k not in kept}))
        if isinstance(name := merged[-1]["accum_dtype"], str):
            merged[-1]["accum_dtype"] = _DTYPES.get(name, name)
    return merged


def saved_group(group: Group) -> Group:
    """torch gathers and offloads only tensors, numbers and strings, so a dtype goes by its name."""
    dtype = group["accum_dtype"]
    return group | {"accum_dtype": dtype and str(dtype)}


def saved_ids(state_dict: Mapping[str, Any]) -> list[Any]:
    """Each parameter's key in `state`."""
    return [saved_id for group in state_dict["param_groups"] for saved_id in group["params"]]


def saved_entries(
    infos: Sequence[ParamInfo],
    state_dict: Mapping[str, Any],
    saved_formats: Sequence[tuple[str, str] | None],
) -> list[Mapping[str, Any]]:
    """Each parameter's checked state, empty if it has none.

    `saved_formats` is what each group of a leanstep checkpoint says its moments are.
    """
    ids = saved_ids(state_dict)
    if len(set(ids)) != len(ids):
        raise ValueError("the checkpoint lists a parameter twice")
    entries = [state_dict["state"].get(saved_id, {}) for saved_id in ids]
    for info, entry in zip(infos, entries, strict=True):
        if not isinstance(entry, Mapping):
            raise ValueError(f"the saved state of {info.name} is not a dict")
        entries[info.number] = entry = _densified(info, entry)
        if any(value is not None for value in entry.values()):
            _check_entry(info, entry, saved_formats[info.group])
    if any(saved_formats) and state_dict["state"].keys() & ids and not any(entries):
        raise ValueError(
            "the checkpoint's state arrived empty. From a flattened one, torch hands over only "
            "what the optimizer already has: call optimizer.state_dict() once before loading"
        )
    if any(
        RESIDUAL_HIGH.name in entry
        and int(entry.get(STEP, 0))
        and not info.layout.weight.residuals
        and not info.layout.weight.stochastic
        for info, entry in zip(infos, entries, strict=True)
    ):
        warnings.warn(
            "the checkpoint holds master bits of 16-bit weights, which wider weights have no use "
            "for; to keep them, copy master_weight() into the wider model before saving",
            stacklevel=4,
        )
    return entries


def _densified(info: ParamInfo, entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """torch's SGD keeps a sparse momentum for sparse gradients."""
    return {
        key: as_sparse_rows(value, info.name).to_dense()
        if isinstance(value, torch.Tensor) and value.is_sparse and value.sparse_dim()
        else value
        for key, value in entry.items()
    }


def _check_entry(
    info: ParamInfo, entry: Mapping[str, Any], formats: tuple[str, str] | None
) -> None:
    stored = recognize_saved(info, entry)
    check_placement(info, entry)
    moments = info.config.rule.moments
    for moment in moments:
        if entry.get(moment.key) is None:
            raise StateError(info, moment.key, "is missing: is this another optimizer's state?")
    if STEP not in entry and (formats or any(moment.second for moment in moments)):
        raise StateError(info, STEP, "is missing")
    if formats is None:
        for key in entry.keys() - managed_keys(info.config.rule):
            if entry[key] is not None:
                raise StateError(info, key, "is not one that this optimizer keeps")
        return
    # Tools that load into existing tensors cast silently, which leaves only this to notice it by.
    claimed = replace(info, config=replace(info.config, formats=formats)).layout.moments
    for moment, found, expected in zip(moments, _names(stored), _names(claimed), strict=True):
        if found != expected:
            raise StateError(
                info,
                moment.key,
                f"is held as {found}, but the checkpoint was saved as {expected}: it was cast on "
                f"the way. Load it into an optimizer with moments={formats}",
            )
    # So does a checkpoint that names no format and has no scales. A step sets every scale.
    scales = entry.get(scale_key(moments[0].key)) if moments else None
    if scales is not None and not (scales.is_meta or info.config.lazy) and int(entry[STEP]):
        scales = local_part(scales)
        if scales.numel() and not scales.view(torch.int32).any():
            raise StateError(
                info,
                moments[0].key,
                "has taken steps, but its scales are all zero: unscaled moments were cast on the "
                "way. Pass the checkpoint to load_state_dict(), which converts it",
            )


def _names(layout: MomentLayout) -> list[str]:
    return ["fp32" if codec.name == "fp64" else codec.name for _, codec in layout.codecs]


def unowned_entries(state_dict: Mapping[str, Any]) -> dict[Any, Any]:
    """What wrappers keep in `state` under keys that are no parameter's."""
    ids = set(saved_ids(state_dict))
    return {key: value for key, value in state_dict["state"].items() if key not in ids}
