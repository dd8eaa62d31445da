"""Brings state into a parameter's layout, and decodes it for users."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import Operands
from leanstep._backends.devices import control_device, upload
from leanstep._backends.jobs import job_table
from leanstep._backends.slices import Slice
from leanstep._backends.staging import StagedLaunch
from leanstep._backends.tensors import memory_order, real_shape, real_view, why_unreadable
from leanstep._distributed.collectives import all_reduce
from leanstep._distributed.sharding import local_part
from leanstep._formats.factored import Factored, factor_keys, marginal_term
from leanstep._formats.floats import FLOAT_STORAGE, HALVES
from leanstep._formats.layout import MomentLayout, Slot, scale_key
from leanstep._formats.noise import ROUNDING_ID, SEED, NoiseSource
from leanstep._formats.weights import GRAD, MASTER_DTYPE, RESIDUAL_KEYS, WEIGHT, WeightFormat
from leanstep._ir.program import Program
from leanstep._ir.rule import Moment, Rule
from leanstep._ir.values import Buffer, Storage, Type, constant, is_finite, scalar
from leanstep._rules.adam import EXP_AVG, within_reach
from leanstep._rules.average import EMA_LAG
from leanstep._state.allocate import copy_of, is_usable, zeros
from leanstep._state.blank import is_zero
from leanstep._state.factors import FactoredParam, FactorScratch
from leanstep._state.params import STEP, ParamInfo, possible_moments
from leanstep._state.recognize import recognize, residual_slots

_SOURCE = "source."
_MASTER = "master"
_BETAS = ("beta1", "beta2")

COUNT_DTYPES = (torch.int64, torch.float32, torch.float64)
"""Ours, and those of a step count that torch or the user made."""

State = dict[str, Any]


def moment_keys(rule: Rule) -> list[str]:
    keys = [key for m in possible_moments(rule) for key in (m.key, scale_key(m.key))]
    return keys + [key for m in rule.moments if m.second for key in factor_keys(m.key)]


@cache
def managed_keys(rule: Rule) -> frozenset[str]:
    """The keys whose entries follow the layout. Any other entry is carried along as it is."""
    keys = [STEP, ROUNDING_ID, *moment_keys(rule), *RESIDUAL_KEYS, MASTER_DTYPE]
    for key in keys:
        if keys.count(key) > 1 or key in (WEIGHT, GRAD):
            raise ValueError(f"{type(rule).__name__} cannot call a moment {key!r}: that is taken")
    return frozenset(keys)


def conformed(
    info: ParamInfo,
    state: Mapping[str, Any],
    seed: int,
    *,
    share: bool,
    stored: MomentLayout | None = None,
) -> State:
    """`state` in the parameter's layout, with zeros for whatever it lacks.

    With `share`, tensors that already fit are used as they are. `state` is never changed.
    `stored` is what `recognize` gives, if that is known.
    """
    layout, stored = info.layout, stored or recognize(info, state)
    device = control_device(info.param.device)
    # torch's SGD counts no steps, and only asks whether its momentum has begun.
    own = info.config.rule.moments
    has_begun = any(moment in own for moment, _ in stored.codecs)
    steps = state.get(STEP, int(has_begun))
    if own and not has_begun and not (is_zero(steps) and _is_real(steps)):
        steps = 0
    result: State = {STEP: _counter(steps, device, share, COUNT_DTYPES)}

    stored_codecs = dict(stored.codecs)
    changed = {m for m, codec in layout.moments.codecs if stored_codecs.get(m, codec) != codec}
    changed |= {*own} if changed - {EMA_LAG} else set()  # one may be stored relative to another
    recoded = layout.moments.only(changed)
    slots = layout.slots
    if is_widened(info, state):  # kept until a step adds them to the weight
        slots, result[MASTER_DTYPE] = slots | residual_slots(state), state[MASTER_DTYPE].clone()
    for key, slot in slots.items():
        old = None if changed and key in recoded.slots else state.get(key)
        is_kept = old is not None and share and is_usable(info, slot, old)
        result[key] = old if is_kept else copy_of(info, slot, old)
    if layout.stochastic:
        number = state.get(ROUNDING_ID, info.number)
        result[ROUNDING_ID] = _counter(number, device, share, (torch.int64,))
    if changed and not info.param.is_meta:
        scalars = {
            SEED: seed,
            STEP: int(result[STEP]),
            ROUNDING_ID: int(result.get(ROUNDING_ID, 0)),
        }
        recode(info, info.state_slice, state, stored.only(changed), result, recoded, scalars)

    managed = managed_keys(info.config.rule)
    for key in [key for key in state if key not in managed]:
        result[key] = state[key] if share else copy.deepcopy(state[key])
    return result


def is_widened(info: ParamInfo, state: Mapping[str, Any]) -> bool:
    """Whether `state` has master bits from when the weight had 16 bits."""
    marker = state.get(MASTER_DTYPE)
    is_marked = isinstance(marker, Tensor) and marker.dtype in HALVES
    return is_marked and RESIDUAL_KEYS[0] in state and info.layout.weight.dtype not in HALVES


def decoded_moments(info: ParamInfo, state: Mapping[str, Any], which: Collection[Moment]) -> State:
    """The moments as new tensors of float32 or float64, complex if the parameter is."""
    plain = MomentLayout.plain(which, info.layout.weight.master_dtype)
    # torch's fused kernels take it for granted that moments lie in memory as their weight does.
    order = None if info.sharding else memory_order(real_view(info.param))
    result = {key: zeros(info, slot, order) for key, slot in plain.slots.items()}
    recode(info, info.state_slice, state, recognize(info, state).only(which), result, plain, {})
    return {key: info.like_weight(info.own_elements(tensor)) for key, tensor in result.items()}


def count_non_finite(info: ParamInfo, state: Mapping[str, Any]) -> dict[str, int]:
    """Among the decoded values of each moment, and in every other tensor of floats."""
    stored, counts = recognize(info, state), {}
    if stored.codecs:
        tensors = {key: state[key] for key in stored.slots}
        counts = _run(
            info, info.state_slice, _counting(stored), tensors, {}, _factors(info, state, stored)
        )
    for key, value in state.items():
        if key not in stored.slots and isinstance(value, Tensor):
            parts = value.reshape(-1).split(1 << 18)
            counts[key] = sum(len(part) - int(part.isfinite().sum()) for part in parts)
    return counts


def plain_moments(info: ParamInfo, layout: MomentLayout) -> MomentLayout:
    """A layout that holds the parameter's moments without loss."""
    return MomentLayout.plain(dict(layout.codecs), info.layout.weight.master_dtype)


def master_weight(info: ParamInfo, state: Mapping[str, Any]) -> Tensor:
    """A new tensor with the weight as the rule sees it, where the state lies."""
    recognize(info, state)
    weight, visible = info.layout.weight, real_view(info.local).to(info.state_device)
    if is_widened(info, state):
        weight = WeightFormat.choose(state[MASTER_DTYPE].dtype, 32)
    weight = replace(weight, residuals=(*takewhile(lambda b: b.name in state, weight.residuals),))
    dtype, narrow = weight.master_dtype, visible.to(weight.dtype)
    master = zeros(
        info, Slot(Buffer(_MASTER, FLOAT_STORAGE[dtype]), dtype), None, real_shape(info.local)
    )
    tensors = {WEIGHT: narrow, _MASTER: master}
    for buffer in weight.residuals:
        tensors[buffer.name] = info.own_elements(state[buffer.name]).to(info.state_device)
    _run(info, info.shard, _decoding(weight), tensors, {})
    if narrow is not visible:  # values that were written since it was widened stand
        is_unchanged = (narrow == visible) & visible.any()  # zeroing is a change too
        master = torch.where(is_unchanged, real_view(master), visible)
        master = torch.view_as_complex(master.contiguous()) if info.param.is_complex() else master
    return info.like_weight(master)


def average_weight(info: ParamInfo, state: Mapping[str, Any]) -> Tensor:
    """Like `master_weight`, which it is wherever `state` has no average."""
    master = master_weight(info, state)
    if EMA_LAG.key in state:
        lag = decoded_moments(info, state, [EMA_LAG])[EMA_LAG.key]
        local_part(master).add_(local_part(lag))
    return master


def restore_widened(info: ParamInfo, entry: State) -> None:
    """Give a widened weight its master value, from which training then goes on."""
    if is_widened(info, entry):
        master = local_part(master_weight(info, entry))
        with torch.inference_mode():
            info.local.data.copy_(master)
        for key in (*RESIDUAL_KEYS, MASTER_DTYPE):
            entry.pop(key, None)


def split_master(info: ParamInfo, master: Tensor, seed: int) -> tuple[Tensor, State]:
    """The inverse of `master_weight`: a value to copy into the parameter, and its residuals."""
    weight, slots = info.layout.weight, info.layout.slots
    if not weight.residuals:
        return master, {}
    residuals = {b.name: zeros(info, slots[b.name], None) for b in weight.residuals}
    visible = torch.empty_like(info.param, device=info.state_device)
    tensors = {_MASTER: master.to(visible.device, torch.float32), WEIGHT: visible, **residuals}
    _run(info, info.shard, _encoding(weight), tensors, {SEED: seed, ROUNDING_ID: info.number})
    return visible, residuals


def _is_real(count: object) -> bool:
    return isinstance(count, Tensor) and not count.is_meta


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
    scalars: Mapping[str, float],
) -> None:
    """Write the moments of `source` into the tensors of `target`. Both cover `elements`."""
    if not target_layout.codecs:
        return
    factors = _factors(info, source, source_layout)
    if target_layout.factored:
        factors = factors or _factors(info, target, target_layout)
        assert factors is not None
        _factor(info, source, source_layout, target_layout.factored, factors)
        factors.write([target[key] for key in factor_keys(target_layout.factored[0].key)])
    elif source_layout.factored:
        betas = dict(zip(_BETAS, map(float, info.betas), strict=True))
        scalars = {STEP: int(source[STEP]), **betas, **scalars}
    stored = source_layout.without_factors().slots
    tensors = {_SOURCE + key: source[key].to(info.state_device) for key in stored}
    tensors |= {key: target[key] for key in target_layout.slots}
    _run(info, elements, _recoding(source_layout, target_layout), tensors, scalars, factors)


def _factors(
    info: ParamInfo, state: Mapping[str, Any], layout: MomentLayout
) -> FactorScratch | None:
    if layout.factored is None:
        return None
    moment, codec = layout.factored
    scratch = FactorScratch(
        [FactoredParam(codec, real_shape(info.param), info.sharding)], info.state_device
    )
    scratch.read([state[key].to(info.state_device) for key in factor_keys(moment.key)])
    return scratch


def _factor(
    info: ParamInfo,
    state: Mapping[str, Any],
    stored: MomentLayout,
    factored: tuple[Moment, Factored],
    scratch: FactorScratch,
) -> None:
    """Give `scratch` the new factors of a stored moment."""
    if stored.factored:
        scratch.keep_old(torch.tensor(True, device="cpu"))
        return
    (moment, codec), plain = factored, MomentLayout.plain(factored[:1], torch.float32)
    values = {key: zeros(info, slot, None) for key, slot in plain.slots.items()}
    recode(info, info.state_slice, state, stored.only([moment]), values, plain, {})
    elements = FactoredParam(codec, real_shape(info.param), info.sharding).by_rows
    _run(info, elements, _summing(moment), values, {}, scratch)
    scratch.complete(all_reduce)


@cache
def _summing(moment: Moment) -> Program:
    return Program(marginals=marginal_term(Buffer(moment.key, Storage.F32).load()))


@cache
def _recoding(source: MomentLayout, target: MomentLayout) -> Program:
    values = replace(source, prefix=_SOURCE).decode()
    for moment, _ in target.codecs:
        values.setdefault(moment, constant(0, Type.F32))
    if source.factored and not target.factored and EXP_AVG in values:
        (beta1, beta2), v = map(scalar, _BETAS), values[source.factored[0]]
        values[EXP_AVG] = within_reach(values[EXP_AVG], v, beta1, beta2, scalar(STEP))
    # Negative, so that these bits are no step's.
    return Program(target.encode(values, NoiseSource(-1 - scalar(STEP), scalar(ROUNDING_ID))))


@cache
def _counting(layout: MomentLayout) -> Program:
    return Program(sums={m.key: (~is_finite(x)).to(Type.F64) for m, x in layout.decode().items()})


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
    scalars: Mapping[str, float],
    factors: FactorScratch | None = None,
) -> dict[str, int]:
    """Returns the program's sums, which count something."""
    device = info.state_device
    jobs, columns = job_table(program, [elements]), {name: [x] for name, x in tensors.items()}
    if factors:
        jobs = replace(jobs, factor_shapes=np.array(factors.shapes))
        columns |= {name: list(own) for name, own in factors.operands.items()}
    backend = select_backend(info.config.backend if device == info.param.device else "auto", device)
    launch = StagedLaunch(backend, program, jobs.flattened(program), device)
    numbers = [scalars[name] for name in program.scalars] + [0] * len(program.sums)
    operands = Operands(columns, {})
    launch.run(operands, values := upload(numbers, torch.float64, control_device(device)))
    return {
        name: int(values[place]) for place, name in enumerate(program.sums, len(program.scalars))
    }
