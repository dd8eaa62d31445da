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
"""The dtypes that a step count may have: ours, and then those that torch or a user may give it."""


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
    layout = info.layout
    stored = stored or recognize(info, entry)
    device = control_device(info.param.device)
    held = dict(stored.codecs)
    result: Entry = {STEP: _number(_steps_taken(info, entry, held), device, share, _COUNT_DTYPES)}

    # State in another format is recoded. One moment may be stored relative to another, so if any
    # moment changes its format, all of them are involved.
    wanted = layout.state.elements
    changed = {state for state, codec in wanted.codecs if held.get(state, codec) != codec}
    moments = set(info.rule.moments)
    involved = changed | moments if changed & moments else changed
    rewritten = set(wanted.only(involved).slots) if changed else set()

    slots = layout.slots
    if is_widened(info, entry):  # the residuals are kept until a step adds them to the weight
        slots = slots | residual_slots(entry)
        result[MASTER_DTYPE] = entry[MASTER_DTYPE].clone()
    for key, slot in slots.items():
        result[key] = copy_of(info, slot, None) if key in rewritten else entry.get(key)
    if layout.stochastic:
        rounding_id = entry.get(ROUNDING_ID, info.index)
        result[ROUNDING_ID] = _number(rounding_id, device, share, (torch.int64,))
    if changed and not info.param.is_meta:
        numbers = {key: int(result.get(key, 0)) for key in (STEP, ROUNDING_ID)} | {SEED: seed}
        source = stored.only(involved)
        target = wanted.only(involved)
        recode(info, info.state_slice, entry, source, result, target, numbers)

    # An involved moment whose values come out the same keeps its tensor, which a user may hold.
    for state in involved - changed:
        if state in held and not (held[state].scaled or stored.estimates):
            result[state.key] = entry[state.key]
            rewritten.discard(state.key)
    for key, slot in slots.items():
        old = result[key]
        if key in rewritten:
            continue
        if old is None or not share or not is_usable(info, slot, old):
            result[key] = copy_of(info, slot, old)
    for state in layout.state.numbers:
        result[state.key] = _number(entry.get(state.key, 0), device, share, (torch.float64,))

    for key in entry.keys() - info.managed_keys:
        result[key] = entry[key] if share else copy.deepcopy(entry[key])
    return result


def _steps_taken(info: ParamInfo, entry: Mapping[str, Any], held: Collection[State]) -> Any:
    """The step count for `entry`, which has the declarations `held`, as a tensor or a number.

    Raises if steps were taken, but state is missing that only the first step can begin.
    """
    needed = [state for state in declared(info.rule) if not state.is_in_groups]
    # torch's SGD counts no steps, and only asks whether its momentum has begun.
    has_begun = any(state in held for state in needed)
    steps = entry.get(STEP, int(has_begun))
    if needed and not has_begun:
        # Without any of the rule's state the count starts again. A tensor of 0 can stay.
        has_values = isinstance(steps, Tensor) and not steps.is_meta
        if not (has_values and is_zero(steps)):
            steps = 0
    for state in needed:
        if state.first and state not in held and not is_zero(steps):
            raise StateError(info, state.key, "is missing, and can only start with the first step")
    return steps


def decoded(info: ParamInfo, entry: Mapping[str, Any], which: Collection[State]) -> Entry:
    """The values of the declarations `which`, as new tensors of float32 or float64.

    They are complex if the parameter is.
    """
    stored = recognize(info, entry).only(which)
    plain = stored.elements.plain(info.layout.weight.master_dtype)
    # torch's fused kernels take it for granted that moments lie in memory as their weight does.
    order = None if info.sharding else memory_order(real_view(info.param))
    values = {key: zeros(info, slot, order) for key, slot in plain.slots.items()}
    recode(info, info.state_slice, entry, stored, values, plain, {})
    result = {key: info.like_weight(info.shard_elements(value)) for key, value in values.items()}
    # The remaining state is not kept for each element, and needs no decoding.
    for state, _ in stored.codecs:
        if state.key in result:
            continue
        value = entry[state.key].clone()
        slot = stored.slots.get(state.key)
        if slot and info.sharding:
            value = info.sharding.for_slot(slot).wrap(value)
        result[state.key] = value
    return result


def _number(
    value: Any, device: torch.device, share: bool, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    """`value` as a tensor of one element on `device`, with the first of `dtypes`.

    With `share`, a tensor on that device that has any of `dtypes` is returned as it is.
    """
    if not isinstance(value, Tensor):
        return upload(int(value), dtypes[0], device)
    if value.is_meta:
        return upload(0, dtypes[0], device)
    if share and value.dtype in dtypes and value.device == device and not why_unreadable(value):
        return value
    return value.detach().reshape(()).to(device, dtypes[0], copy=True)
