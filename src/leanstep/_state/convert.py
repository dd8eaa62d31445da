"""Brings a parameter's state into its layout, and decodes it for users."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._formats.layout import StateLayout
from leanstep._formats.noise import ROUNDING_ID, SEED
from leanstep._formats.weights import MASTER_DTYPE
from leanstep._ir.rule import declared
from leanstep._ir.state import State
from leanstep._state.allocate import copy_of, is_usable, zeros
from leanstep._state.blank import is_zero
from leanstep._state.masters import is_widened
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recode import Entry, recode
from leanstep._state.recognize import StateError, recognize, residual_slots
from leanstep._torch.devices import control_device, upload
from leanstep._torch.tensors import memory_order, real_view, why_unreadable

_COUNT_DTYPES = (torch.int64, torch.float32, torch.float64)
"""Ours, and those of a step count that torch or the user made."""


def conformed(
    info: ParamInfo,
    entry: Mapping[str, Any],
    seed: int,
    *,
    share: bool,
    stored: StateLayout | None = None,
) -> Entry:
    """`entry` in the parameter's layout, with zeros for whatever it lacks.

    With `share`, tensors that already fit are used as they are. `entry` is never changed.
    `stored` is what `recognize` gives, if that is known.
    """
    layout, stored = info.layout, stored or recognize(info, entry)
    device, held = control_device(info.param.device), dict(stored.codecs)
    own = [state for state in declared(info.rule) if state.per != "step"]
    # torch's SGD counts no steps, and only asks whether its momentum has begun.
    has_begun = any(state in held for state in own)
    steps = entry.get(STEP, int(has_begun))
    is_real = isinstance(steps, Tensor) and not steps.is_meta
    if own and not has_begun and not (is_real and is_zero(steps)):
        steps = 0
    for state in (x for x in own if x.first and x not in held and not is_zero(steps)):
        raise StateError(info, state.key, "is missing, and can only start with the first step")
    result: Entry = {STEP: _number(steps, device, share, _COUNT_DTYPES)}

    wanted = layout.state.elements
    changed = {state for state, codec in wanted.codecs if held.get(state, codec) != codec}
    moments = {*info.rule.moments}
    involved = changed | moments if changed & moments else changed  # one may divide another
    slots = layout.slots
    if is_widened(info, entry):  # kept until a step adds them to the weight
        slots, result[MASTER_DTYPE] = slots | residual_slots(entry), entry[MASTER_DTYPE].clone()
    rewritten = set(wanted.only(involved).slots if changed else ())
    for key, slot in slots.items():
        result[key] = copy_of(info, slot, None) if key in rewritten else entry.get(key)
    if layout.stochastic:
        number = entry.get(ROUNDING_ID, info.index)
        result[ROUNDING_ID] = _number(number, device, share, (torch.int64,))
    if changed and not info.param.is_meta:
        numbers = {key: int(result.get(key, 0)) for key in (STEP, ROUNDING_ID)} | {SEED: seed}
        source, target = stored.only(involved), wanted.only(involved)
        recode(info, info.state_slice, entry, source, result, target, numbers)
    for state in involved - changed:  # the same values, in a tensor that its owner may hold
        if state in held and not (held[state].scaled or stored.estimates):
            result[state.key], rewritten = entry[state.key], rewritten - {state.key}
    for key, slot in slots.items():
        old = result[key]
        if key not in rewritten and not (old is not None and share and is_usable(info, slot, old)):
            result[key] = copy_of(info, slot, old)
    for state in layout.state.numbers:
        result[state.key] = _number(entry.get(state.key, 0), device, share, (torch.float64,))

    for key in entry.keys() - info.managed_keys:
        result[key] = entry[key] if share else copy.deepcopy(entry[key])
    return result


def decoded(info: ParamInfo, entry: Mapping[str, Any], which: Collection[State]) -> Entry:
    """Some declarations as new tensors of float32 or float64, complex if the parameter is."""
    stored = recognize(info, entry).only(which)
    plain = stored.elements.plain(info.layout.weight.master_dtype)
    # torch's fused kernels take it for granted that moments lie in memory as their weight does.
    order = None if info.sharding else memory_order(real_view(info.param))
    values = {key: zeros(info, slot, order) for key, slot in plain.slots.items()}
    recode(info, info.state_slice, entry, stored, values, plain, {})
    result = {key: info.like_weight(info.own_elements(x)) for key, x in values.items()}
    for key in (state.key for state, _ in stored.codecs if state.key not in result):
        slot, result[key] = stored.slots.get(key), entry[key].clone()
        if slot and info.sharding:
            result[key] = info.sharding.for_slot(slot).wrap(result[key])
    return result


def _number(
    value: Any, device: torch.device, share: bool, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    if not isinstance(value, Tensor) or value.is_meta:
        return upload(0 if isinstance(value, Tensor) else int(value), dtypes[0], device)
    if share and value.dtype in dtypes and value.device == device and not why_unreadable(value):
        return value
    return value.detach().reshape(()).to(device, dtypes[0], copy=True)
