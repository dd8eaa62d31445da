"""Brings state into a parameter's layout, and decodes it for users."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import Operands
from leanstep._backends.devices import control_device, upload
from leanstep._backends.jobs import job_table
from leanstep._backends.slices import Slice
from leanstep._backends.staging import StagedLaunch
from leanstep._backends.tensors import memory_order, real_shape, real_view, why_unreadable
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.layout import MomentLayout, Slot, scale_key
from leanstep._formats.noise import ROUNDING_ID, SEED, NoiseSource
from leanstep._formats.weights import GRAD, RESIDUAL_DTYPES, WEIGHT, WeightFormat
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Type, constant, scalar
from leanstep._rules.base import Rule
from leanstep._state.allocate import is_usable, zeros
from leanstep._state.params import STEP, ParamInfo
from leanstep._state.recognize import recognize

_SOURCE = "source."
_MASTER = "master"

COUNT_DTYPES = (torch.int64, torch.float32, torch.float64)
"""Ours, and those of a step count that torch or the user made."""

State = dict[str, Any]


@cache
def managed_keys(rule: Rule) -> frozenset[str]:
    """The keys whose entries follow the layout. Any other entry is carried along as it is."""
    moments = [moment.key for moment in rule.moments]
    residuals = [buffer.name for buffer in RESIDUAL_DTYPES]
    keys = [STEP, ROUNDING_ID, *moments, *map(scale_key, moments), *residuals]
    for key in moments:
        if keys.count(key) > 1 or key in (WEIGHT, GRAD):
            raise ValueError(f"{type(rule).__name__} cannot call a moment {key!r}: that is taken")
    return frozenset(keys)


def conformed(info: ParamInfo, state: Mapping[str, Any], seed: int, *, share: bool) -> State:
    """`state` in the parameter's layout, with zeros for whatever it lacks.

    With `share`, tensors that already fit are used as they are. `state` is never changed.
    """
    layout, stored = info.layout, recognize(info, state)
    device = control_device(info.param.device)
    # torch's SGD counts no steps, and only asks whether its momentum has begun.
    steps = state.get(STEP, int(bool(stored.codecs)))
    if layout.moments.codecs and not stored.codecs:
        steps = 0
    result: State = {STEP: _counter(steps, device, share, COUNT_DTYPES)}

    stored_codecs = dict(stored.codecs)
    changed = [
        (m, codec) for m, codec in layout.moments.codecs if stored_codecs.get(m, codec) != codec
    ]
    recoded = layout.moments.slots if changed else {}
    for key, slot in layout.slots.items():
        old = None if key in recoded else state.get(key)
        if old is not None and share and is_usable(info, old):
            result[key] = old
            continue
        result[key] = zeros(info, slot, info.order)
        if old is not None and not old.is_meta:
            real_view(result[key]).copy_(real_view(old))
    if layout.stochastic:
        number = state.get(ROUNDING_ID, info.number)
        result[ROUNDING_ID] = _counter(number, device, share, (torch.int64,))
    if changed and not info.param.is_meta:
        scalars = {
            SEED: seed,
            STEP: int(result[STEP]),
            ROUNDING_ID: int(result.get(ROUNDING_ID, 0)),
        }
        recode(info, info.state_slice, state, stored, result, layout.moments, scalars)

    managed = managed_keys(info.config.rule)
    for key in [key for key in state if key not in managed]:
        result[key] = state[key] if share else copy.deepcopy(state[key])
    return result


def decoded_moments(info: ParamInfo, state: Mapping[str, Any]) -> State:
    """The moments as new tensors of float32 or float64, complex if the parameter is."""
    plain = plain_moments(info)
    # torch's fused kernels take it for granted that moments lie in memory as their weight does.
    order = None if info.sharding else memory_order(real_view(info.param))
    result = {key: zeros(info, slot, order) for key, slot in plain.slots.items()}
    recode(info, info.state_slice, state, info.layout.moments, result, plain, {})
    return {key: info.like_weight(info.own_elements(tensor)) for key, tensor in result.items()}


def plain_moments(info: ParamInfo) -> MomentLayout:
    """A layout that holds the parameter's moments without loss."""
    return info.layout.moments.as_plain(info.layout.weight.master_dtype)


def master_weight(info: ParamInfo, state: Mapping[str, Any]) -> Tensor:
    """A new tensor with the weight as the rule sees it."""
    recognize(info, state)
    weight = info.layout.weight
    weight = replace(
        weight, residuals=tuple(takewhile(lambda b: b.name in state, weight.residuals))
    )
    dtype = weight.master_dtype
    master = zeros(
        info, Slot(Buffer(_MASTER, FLOAT_STORAGE[dtype]), dtype), None, real_shape(info.local)
    )
    tensors = {WEIGHT: info.local, _MASTER: master}
    for buffer in weight.residuals:
        tensors[buffer.name] = info.own_elements(state[buffer.name]).to(info.param.device)
    _run(info, info.shard, _decoding(weight), tensors, {})
    return info.like_weight(master)


def split_master(info: ParamInfo, master: Tensor, seed: int) -> tuple[Tensor, State]:
    """The inverse of `master_weight`: a value to copy into the parameter, and its residuals."""
    weight, slots = info.layout.weight, info.layout.slots
    if not weight.residuals:
        return master, {}
    residuals = {b.name: zeros(info, slots[b.name], None) for b in weight.residuals}
    visible = torch.empty_like(info.param)
    tensors = {_MASTER: master.to(visible.device, torch.float32), WEIGHT: visible, **residuals}
    _run(info, info.shard, _encoding(weight), tensors, {SEED: seed, ROUNDING_ID: info.number})
    return visible, residuals


def _counter(
    value: Any, device: torch.device, share: bool, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    if not isinstance(value, Tensor):
        return upload(int(value), torch.int64, device)
    if share and value.dtype in dtypes and value.device == device and not why_unreadable(value):
        return value
    return value.detach().reshape(()).to(device, torch.int64, copy=True)


def recode(
    info: ParamInfo,
    elements: Slice,
    source: Mapping[str, Any],
    source_layout: MomentLayout,
    target: Mapping[str, Any],
    target_layout: MomentLayout,
    scalars: Mapping[str, int],
) -> None:
    """Write the moments of `source` into the tensors of `target`. Both cover `elements`."""
    if target_layout.codecs:
        tensors = {_SOURCE + key: source[key].to(info.param.device) for key in source_layout.slots}
        tensors |= {key: target[key] for key in target_layout.slots}
        _run(info, elements, _recoding(source_layout, target_layout), tensors, scalars)


@cache
def _recoding(source: MomentLayout, target: MomentLayout) -> Program:
    values = replace(source, prefix=_SOURCE).decode()
    for moment, _ in target.codecs:
        values.setdefault(moment, constant(0, Type.F32))
    # Negative, so that these bits are no step's.
    return Program(target.encode(values, NoiseSource(-1 - scalar(STEP), scalar(ROUNDING_ID))))


@cache
def _decoding(weight: WeightFormat) -> Program:
    return Program({Buffer(_MASTER, FLOAT_STORAGE[weight.master_dtype]): weight.decode()})


@cache
def _encoding(weight: WeightFormat) -> Program:
    master = Buffer(_MASTER, FLOAT_STORAGE[torch.float32]).load()
    noise = NoiseSource(constant(-1, Type.F64), scalar(ROUNDING_ID))
    return Program(weight.encode(master, noise.slot(0)))


def _run(
    info: ParamInfo,
    elements: Slice,
    program: Program,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, int],
) -> None:
    device = info.param.device
    jobs = job_table(program, [elements])
    backend = select_backend(info.config.backend, device)
    launch = StagedLaunch(backend, program, jobs if program.blocked else jobs.flattened(), device)
    numbers = [scalars[name] for name in program.scalars]
    operands = Operands({name: [tensor] for name, tensor in tensors.items()}, {})
    launch.run(operands, upload(numbers, torch.float64, control_device(device)))
