"""One parameter's state, decoded for a user and taken back again."""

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
    result = {STEP: exported_step(entry[STEP].reshape(())).clone()}
    result |= decoded(info, entry, declared(info.rule))
    if info.config.observer:
        result[LAG] = average_weight(info, entry)
        local_part(result[LAG]).sub_(local_part(master_weight(info, entry)))
    return result


def edited_keys(info: ParamInfo, before: Entry, after: Entry) -> set[str]:
    """The same answer on all ranks that would exchange data to encode them."""

    def differs(old: Tensor, new: object) -> bool:
        if not (isinstance(new, Tensor) and _is_like(old, new)):
            return True
        return not torch.allclose(local_part(new), local_part(old), 0, 0, equal_nan=True)

    edited = [differs(old, after.get(key)) for key, old in before.items()]
    if info.sharding and (info.is_cut_vector or info.estimates_span_ranks):
        flags = torch.tensor(edited, dtype=torch.uint8, device=info.param.device)
        edited = overlay(flags, map(info.sharding.mesh.get_group, info.sharding.cut_dims)).tolist()
    return {*compress(before, edited), *after.keys() - before.keys()}


def encoded_entry(
    info: ParamInfo, edited: Entry, keys: set[str], old: Entry, seed: int, manager: StateManager
) -> Entry:
    """The entry that replaces `old`, in its tensors where they still fit. `keys` were edited."""
    own = [state.key for state in declared(info.rule) if state.per != "step"]
    own += [LAG] * bool(info.config.observer)
    for key in (STEP, *own) if edited else ():
        if edited.get(key) is None:
            raise StateError(info, key, "is missing; to forget all state, use reset_state()")
    recognize_saved(info, given := as_live(edited))
    check_placement(info, given)
    for key in own if edited and info.layout.state.blocked else ():
        if not local_part(edited[key]).isfinite().all():
            raise StateError(info, key, "holds inf or NaN, which its format would hide")

    new = loaded_entry(info, {key: old[key] for key in old.keys() & {ROUNDING_ID}} | given, seed)
    if RESIDUAL_KEYS[0] in old and real_shape(old[RESIDUAL_KEYS[0]]) == info.state_shape:
        new |= {key: old[key] for key in old.keys() & {*RESIDUAL_KEYS, MASTER_DTYPE}}
    if LAG in keys:
        settle(info, new, seed, manager, float(old[AVERAGE_STEPS.key]) if edited else 0)
    else:
        new |= {key: old[key] for key in old.keys() & new.keys() & AVERAGE_KEYS}
    for key in new.keys() & {STEP, *declared_keys(info.layout)}:
        if isinstance(held := old.get(key), Tensor) and _is_like(held, new[key]):
            with torch.inference_mode():
                new[key] = held.copy_(new[key])  # a captured graph, or the user, may hold it
    manager.adopt(info, new, [key for key in info.layout.slots if new[key] is not old.get(key)])
    return {key: value for key, value in old.items() if key not in info.managed_keys} | new


def _is_like(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
