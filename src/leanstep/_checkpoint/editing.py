"""One parameter's state, decoded for a user and taken back again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._backends.tensors import real_shape
from leanstep._checkpoint.exporting import exported_step
from leanstep._checkpoint.resharding import check_placement, loaded_entry
from leanstep._distributed.collectives import overlay
from leanstep._distributed.sharding import local_part
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import MASTER_DTYPE, RESIDUAL_KEYS
from leanstep._state.convert import State, decoded_moments, managed_keys, moment_keys
from leanstep._state.manager import StateManager
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recognize import StateError, recognize_saved


def decoded_entry(info: ParamInfo, entry: State) -> State:
    moments = decoded_moments(info, entry, dict(info.layout.moments.codecs))
    return {STEP: exported_step(entry[STEP].reshape(())).clone(), **moments}


def is_edited(info: ParamInfo, before: State, after: State) -> bool:
    """The same answer on all ranks that would exchange data to encode it."""

    def differs(old: Tensor, new: object) -> bool:
        if not (isinstance(new, Tensor) and _is_like(old, new)):
            return True
        return not torch.allclose(local_part(new), local_part(old), 0, 0, equal_nan=True)

    edited = before.keys() != after.keys() or any(
        differs(before[key], after[key]) for key in before
    )
    if info.sharding is None or not (info.is_cut_vector or info.factors_span_ranks):
        return edited
    flag = torch.tensor([edited], dtype=torch.uint8, device=info.param.device)
    return bool(overlay(flag, map(info.sharding.mesh.get_group, info.sharding.cut_dims)))


def encoded_entry(
    info: ParamInfo, edited: Mapping[str, Any], old: State, seed: int, manager: StateManager
) -> State:
    """The entry that replaces `old`, in its tensors where they still fit."""
    rule = info.config.rule
    moments = dict(info.layout.moments.codecs)
    for key in (STEP, *(moment.key for moment in moments)) if edited else ():
        if edited.get(key) is None:
            raise StateError(info, key, "is missing; to forget all state, use reset_state()")
    recognize_saved(info, edited)
    check_placement(info, edited)
    for moment in moments if edited and info.layout.blocked else ():
        if not local_part(edited[moment.key]).isfinite().all():
            raise StateError(info, moment.key, "holds inf or NaN, which its format would hide")

    new = loaded_entry(
        info, {key: old[key] for key in old.keys() & {ROUNDING_ID}} | dict(edited), seed
    )
    for key in (STEP, *moment_keys(rule)):
        if key in new and isinstance(held := old.get(key), Tensor) and _is_like(held, new[key]):
            with torch.inference_mode():
                new[key] = held.copy_(new[key])  # a captured graph, or the user, may hold it
    if RESIDUAL_KEYS[0] in old and real_shape(old[RESIDUAL_KEYS[0]]) == info.state_shape:
        new |= {key: old[key] for key in old.keys() & {*RESIDUAL_KEYS, MASTER_DTYPE}}
    manager.adopt(info, new, [key for key in info.layout.slots if new[key] is not old.get(key)])
    return {key: value for key, value in old.items() if key not in managed_keys(rule)} | new


def _is_like(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
