"""Decodes one parameter's state for `Optimizer.decoded_state`, and encodes the user's edits."""

from itertools import compress

import torch
from torch import Tensor

from leanstep._checkpoint.average import AVERAGE_KEYS, average_weight, settle
from leanstep._checkpoint.exporting import exported_step
from leanstep._checkpoint.resharding import check_placement, loaded_entry
from leanstep._distributed.collectives import overlay
from leanstep._distributed.sharding import local_part
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.versions import LAG, as_live
from leanstep._formats.weights import MASTER_DTYPE, RESIDUAL_KEYS
from leanstep._ir.rule import declared
from leanstep._state.convert import decoded
from leanstep._state.manager import StateManager
from leanstep._state.masters import master_weight
from leanstep._state.params import STEP, ParamInfo, declared_keys
from leanstep._state.recode import Entry
from leanstep._state.recognize import StateError, recognize_saved
from leanstep._torch.tensors import real_shape
from leanstep._transforms.average import AVERAGE_STEPS


def decoded_entry(info: ParamInfo, entry: Entry) -> Entry:
    """The step count and the rule's state as plain tensors, and any average less the weight."""
    result = {STEP: exported_step(entry[STEP].reshape(())).clone()}
    result |= decoded(info, entry, declared(info.rule))
    if info.config.observer:
        result[LAG] = average_weight(info, entry)
        local_part(result[LAG]).sub_(local_part(master_weight(info, entry)))
    return result


def edited_keys(info: ParamInfo, before: Entry, after: Entry) -> set[str]:
    """The keys whose values the user has changed, removed or added.

    Ranks that must exchange data to encode the state agree on whether to do so.
    """

    def differs(old: Tensor, new: object) -> bool:
        if not (isinstance(new, Tensor) and _is_like(old, new)):
            return True
        return not torch.allclose(local_part(new), local_part(old), 0, 0, equal_nan=True)

    edited = [differs(old, after.get(key)) for key, old in before.items()]
    added = after.keys() - before.keys()
    if info.sharding and (info.is_cut_vector or info.estimates_span_ranks):
        flags = torch.tensor([*edited, bool(added)], dtype=torch.uint8, device=info.param.device)
        process_groups = map(info.sharding.mesh.get_group, info.sharding.cut_dims)
        *edited, any_rank_added = overlay(flags, process_groups).tolist()
        if any_rank_added:
            added.add(STEP)  # so that a rank which added nothing takes part too
    return {*compress(before, edited), *added}


def encoded_entry(
    info: ParamInfo, edited: Entry, keys: set[str], old: Entry, seed: int, manager: StateManager
) -> Entry:
    """Encode `edited` as the entry that replaces `old`, reusing its tensors where they still fit.

    `keys` are those that the user has changed.
    """
    given = _checked_edits(info, edited)
    rounding_id = {ROUNDING_ID: old[ROUNDING_ID]} if ROUNDING_ID in old else {}
    new = loaded_entry(info, rounding_id | given, seed)
    if RESIDUAL_KEYS[0] in old and real_shape(old[RESIDUAL_KEYS[0]]) == info.state_shape:
        new |= {key: old[key] for key in old.keys() & {*RESIDUAL_KEYS, MASTER_DTYPE}}
    if LAG in keys:
        average_steps = float(old[AVERAGE_STEPS.key]) if edited else 0
        settle(info, new, seed, manager, average_steps)
    else:
        new |= {key: old[key] for key in old.keys() & new.keys() & AVERAGE_KEYS}
    for key in new.keys() & {STEP, *declared_keys(info.layout)}:
        held = old.get(key)
        if isinstance(held, Tensor) and _is_like(held, new[key]):
            with torch.inference_mode():
                new[key] = held.copy_(new[key])  # a captured graph, or the user, may hold it
    manager.adopt(info, new, [key for key in info.layout.slots if new[key] is not old.get(key)])
    return {key: value for key, value in old.items() if key not in info.managed_keys} | new


def _checked_edits(info: ParamInfo, edited: Entry) -> Entry:
    """`edited` under the keys of live state. Raises if it is incomplete or cannot be encoded."""
    required = [state.key for state in declared(info.rule) if not state.is_in_groups]
    if info.config.observer:
        required.append(LAG)
    if edited:
        for key in (STEP, *required):
            if edited.get(key) is None:
                raise StateError(info, key, "is missing; to forget all state, use reset_state()")
    given = as_live(edited)
    recognize_saved(info, given)
    check_placement(info, given)
    if edited and info.layout.state.blocked:
        for key in required:
            if not local_part(edited[key]).isfinite().all():
                raise StateError(info, key, "holds inf or NaN, which its format would hide")
    return given


def _is_like(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
