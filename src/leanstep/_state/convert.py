"""Brings state into a parameter's layout, and decodes it for users."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import control_device
from leanstep._backends.transfer import upload
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.layout import MomentLayout, Slot, scale_key
from leanstep._formats.noise import ROUNDING_ID, SEED, NoiseSource
from leanstep._formats.weights import RESIDUAL_DTYPES, WEIGHT, WeightFormat
from leanstep._kernel.job import Region
from leanstep._kernel.member import STEP, Member
from leanstep._kernel.program import Program
from leanstep._kernel.staging import StagedLaunch
from leanstep._kernel.views import memory_order, real_view
from leanstep._state.allocate import is_usable, zeros
from leanstep._state.recognize import recognize
from leanstep._vocabulary import Buffer, Type, constant, scalar

_SOURCE = "source."
_MASTER = "master"

State = dict[str, Any]


def managed_keys(member: Member) -> set[str]:
    """The keys whose entries follow the layout. Any other entry is carried along as it is."""
    moments = [moment.key for moment in member.structure.rule.moments]
    residuals = [buffer.name for buffer in RESIDUAL_DTYPES]
    return {STEP, ROUNDING_ID, *moments, *map(scale_key, moments), *residuals}


def conformed(member: Member, state: Mapping[str, Any], seed: int, *, share: bool) -> State:
    """`state` in the member's layout, with zeros for whatever it lacks.

    With `share`, tensors that already fit are used as they are. `state` is never changed.
    """
    layout, stored = member.layout, recognize(member, state)
    device = control_device(member.param.device)
    # torch's SGD counts no steps, and only asks whether its momentum has begun.
    steps = state.get(STEP, int(bool(stored.codecs)))
    if layout.moments.codecs and not stored.codecs:
        steps = 0
    result: State = {STEP: _counter(steps, device, share)}

    stored_codecs = dict(stored.codecs)
    changed = [
        (m, codec) for m, codec in layout.moments.codecs if stored_codecs.get(m, codec) != codec
    ]
    recoded = layout.moments.slots if changed else {}
    for key, slot in layout.slots.items():
        old = None if key in recoded else state.get(key)
        if old is not None and share and is_usable(member, old):
            result[key] = old
            continue
        result[key] = zeros(member, slot, member.order)
        if old is not None and not old.is_meta:
            real_view(result[key]).copy_(real_view(old))
    if layout.stochastic:
        number = state.get(ROUNDING_ID, member.number)
        result[ROUNDING_ID] = _counter(number, torch.device("cpu"), share)
    if changed and not member.param.is_meta:
        scalars = {
            SEED: seed,
            STEP: int(result[STEP]),
            ROUNDING_ID: int(result.get(ROUNDING_ID, 0)),
        }
        recode(member, member.region, state, stored, result, layout.moments, scalars)

    for key in [key for key in state if key not in managed_keys(member)]:
        result[key] = state[key] if share else copy.deepcopy(state[key])
    return result


def decoded_moments(member: Member, state: Mapping[str, Any]) -> State:
    """The moments as new tensors of float32 or float64, complex if the parameter is."""
    plain = plain_moments(member)
    # torch's fused kernels take it for granted that moments lie in memory as their weight does.
    order = None if member.sharding else memory_order(real_view(member.param))
    result = {key: zeros(member, slot, order) for key, slot in plain.slots.items()}
    recode(member, member.region, state, member.layout.moments, result, plain, {})
    return {key: member.like_weight(member.own_elements(tensor)) for key, tensor in result.items()}


def plain_moments(member: Member) -> MomentLayout:
    """A layout that holds the member's moments without loss."""
    return member.layout.moments.as_plain(member.layout.weight.master_dtype)


def master_weight(member: Member, state: Mapping[str, Any]) -> Tensor:
    """A new tensor with the weight as the rule sees it."""
    recognize(member, state)
    weight = member.layout.weight
    weight = replace(
        weight, residuals=tuple(takewhile(lambda b: b.name in state, weight.residuals))
    )
    dtype = weight.master_dtype
    master = zeros(member, Slot(Buffer(_MASTER, FLOAT_STORAGE[dtype]), dtype), None, member.shard)
    tensors = {WEIGHT: member.local, _MASTER: master}
    for buffer in weight.residuals:
        tensors[buffer.name] = member.own_elements(state[buffer.name]).to(member.param.device)
    _run(member, member.shard, _decoding(weight), tensors, {})
    return member.like_weight(master)


def split_master(member: Member, master: Tensor, seed: int) -> tuple[Tensor, State]:
    """The inverse of `master_weight`: a value to copy into the parameter, and its residuals."""
    weight, slots = member.layout.weight, member.layout.slots
    if not weight.residuals:
        return master, {}
    residuals = {b.name: zeros(member, slots[b.name], None) for b in weight.residuals}
    visible = torch.empty_like(member.param)
    tensors = {_MASTER: master.to(visible.device, torch.float32), WEIGHT: visible, **residuals}
    _run(member, member.shard, _encoding(weight), tensors, {SEED: seed, ROUNDING_ID: member.number})
    return visible, residuals


def _counter(value: Any, device: torch.device, share: bool) -> Tensor:
    if not isinstance(value, Tensor):
        return upload(int(value), torch.int64, device)
    if share and (value.dtype, value.device, value.shape) == (torch.int64, device, ()):
        return value
    return value.detach().reshape(()).to(device, torch.int64, copy=True)


def recode(
    member: Member,
    region: Region,
    source: Mapping[str, Any],
    source_layout: MomentLayout,
    target: Mapping[str, Any],
    target_layout: MomentLayout,
    scalars: Mapping[str, int],
) -> None:
    """Write the moments of `source` into the tensors of `target`. Both cover `region`."""
    if target_layout.codecs:
        tensors = {
            _SOURCE + key: source[key].to(member.param.device) for key in source_layout.slots
        }
        tensors |= {key: target[key] for key in target_layout.slots}
        _run(member, region, _recoding(source_layout, target_layout), tensors, scalars)


@cache
def _recoding(source: MomentLayout, target: MomentLayout) -> Program:
    values = replace(source, prefix=_SOURCE).decode()
    for moment, _ in target.codecs:
        values.setdefault(moment, constant(0, Type.F32))
    # Negative, so that these bits are no step's.
    return Program(target.encode(values, NoiseSource(-1 - scalar(STEP))))


@cache
def _decoding(weight: WeightFormat) -> Program:
    return Program({Buffer(_MASTER, FLOAT_STORAGE[weight.master_dtype]): weight.decode()})


@cache
def _encoding(weight: WeightFormat) -> Program:
    master = Buffer(_MASTER, FLOAT_STORAGE[torch.float32]).load()
    return Program(weight.encode(master, NoiseSource(constant(-1, Type.F64)).slot(0)))


def _run(
    member: Member,
    region: Region,
    program: Program,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, int],
) -> None:
    device = member.param.device
    job = region.job({name: real_view(tensor) for name, tensor in tensors.items()})
    backend = select_backend(member.structure.backend, device)
    column = upload(
        [scalars[name] for name in program.scalars], torch.float64, control_device(device)
    )
    jobs = [job if program.blocked else job.flattened()]
    StagedLaunch(backend, program, jobs, device).run(column[:, None])
