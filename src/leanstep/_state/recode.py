"""Runs the programs that convert a parameter's state, outside any step."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import JobTable, Operands
from leanstep._backends.slices import Slice
from leanstep._backends.staging import StagedLaunch
from leanstep._distributed.collectives import all_reduce
from leanstep._formats.layout import StateLayout
from leanstep._formats.noise import ROUNDING_ID, NoiseSource
from leanstep._ir.program import Program
from leanstep._ir.rule import Rule, Step
from leanstep._ir.state import Moment
from leanstep._ir.values import Buffer, Storage, Type, constant, is_finite, scalar
from leanstep._state.allocate import zeros
from leanstep._state.params import STEP, ParamInfo
from leanstep._torch.devices import control_device, upload
from leanstep._torch.tensors import real_shape, real_view

Entry = dict[str, Any]
"""One parameter's state."""

_SOURCE = "source."


def recode(
    info: ParamInfo,
    elements: Slice,
    source: Mapping[str, Any],
    stored: StateLayout,
    target: Mapping[str, Any],
    wanted: StateLayout,
    scalars: Mapping[str, float],
) -> None:
    """Write the state of each element in `source` to the tensors of `target`, over `elements`."""
    tensors = {_SOURCE + key: x for key, x in _readable(info, source, stored).items()}
    for state, codec in wanted.estimates.items():
        if state in stored.estimates:
            parts = [source[part.key] for part in codec.parts(state)]
        else:
            values = recoded(info, elements, None, source, stored.only([state]), torch.float32)
            parts = codec.reduce(real_view(values[state.key]), _Totals(info), torch.where)
        for part, value in zip(codec.parts(state), parts, strict=True):
            target[part.key].copy_(value)
    if wanted.coded.codecs:
        program = _recoding(stored, wanted, info.rule, info.config.hyperparameters)
        numbers = {**info.hyperparameters, STEP: int(source.get(STEP, 0)), **scalars}
        run(info, elements, program, tensors | _readable(info, target, wanted), numbers)


def recoded(
    info: ParamInfo,
    elements: Slice,
    shape: tuple[int, ...] | None,
    source: Mapping[str, Any],
    stored: StateLayout,
    wanted: StateLayout | torch.dtype,
    scalars: Mapping[str, float] | None = None,
) -> dict[str, Tensor]:
    """`recode` into new tensors, for part of the state or all. A dtype stands for plain values."""
    wanted = stored.plain(wanted) if isinstance(wanted, torch.dtype) else wanted
    result = {key: zeros(info, slot, None, shape) for key, slot in wanted.slots.items()}
    recode(info, elements, source, stored, result, wanted, scalars or {})
    return result


def count_non_finite(info: ParamInfo, entry: Mapping[str, Any], stored: StateLayout) -> Entry:
    """Among the decoded values of each element's state, and in every other tensor of floats."""
    stored, counts = stored.elements, {}
    if stored.codecs:
        counts = run(info, info.state_slice, _counting(stored), _readable(info, entry, stored), {})
    for key, value in entry.items():
        if key not in stored.slots and isinstance(value, Tensor):
            parts = value.reshape(-1).split(1 << 18)
            counts[key] = sum(len(part) - int(part.isfinite().sum()) for part in parts)
    return counts


def _readable(info: ParamInfo, entry: Mapping[str, Any], layout: StateLayout) -> dict[str, Tensor]:
    """The tensors of a layout where conversions run, with each estimate multiplied out."""
    tensors = {key: entry[key].to(info.state_device) for key in layout.coded.slots}
    for state, codec in layout.estimates.items():
        parts = (entry[x.key].to(info.state_device, torch.float32) for x in codec.parts(state))
        tensors[state.key] = codec.expand(*parts)
    return tensors


class _Totals:
    """What `Step.total` is to traced values, for tensors in the shape of this rank's shard."""

    def __init__(self, info: ParamInfo) -> None:
        self._sharding, self._geometry = info.sharding, info.layout.state.geometry
        self._shape = real_shape(info.param)

    def __call__(self, x: Tensor | float, over: str) -> Tensor | float:
        dims = self._geometry.dims_along(over)
        if not isinstance(x, Tensor):
            return x * torch.Size(self._shape[dim] for dim in dims).numel()
        total = x.to(control_device(x.device)).sum(dims, keepdim=True, dtype=torch.float64)
        for mesh_dim, dim in self._sharding.cut_dims.items() if self._sharding else ():
            if self._sharding and dim in dims:
                all_reduce(total, self._sharding.mesh.get_group(mesh_dim))
        return total


@cache
def _recoding(
    stored: StateLayout, wanted: StateLayout, rule: Rule, hyperparameters: tuple[str, ...]
) -> Program:
    values = replace(stored, prefix=_SOURCE).decode()
    for state, _ in wanted.elements.codecs:
        values.setdefault(state, constant(0, Type.F32))
    if stored.estimates and not wanted.estimates and values.keys() >= {*rule.moments}:
        type_ = Type.F64 if any(x.type is Type.F64 for x in values.values()) else Type.F32
        moments = {x: value.to(type_) for x, value in values.items() if isinstance(x, Moment)}
        zero = constant(0, type_)
        rule.leave_estimate(Step(zero, zero, moments, {}, zero, scalar(STEP), hyperparameters))
        values.update(moments.items())
    values |= {state: Buffer(state.key, Storage.F32).load() for state in wanted.estimates}
    noise = NoiseSource(-1 - scalar(STEP), scalar(ROUNDING_ID))  # negative, so it is no step's
    return Program(wanted.encode(values, noise.slots(x for x, _ in wanted.codecs)))


@cache
def _counting(layout: StateLayout) -> Program:
    return Program(sums={m.key: (~is_finite(x)).to(Type.F64) for m, x in layout.decode().items()})


def run(
    info: ParamInfo,
    elements: Slice,
    program: Program,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, Any],
) -> dict[str, int]:
    """Returns the program's sums, which count something."""
    device = info.state_device
    backend = select_backend(info.config.backend if device == info.param.device else "auto", device)
    jobs = JobTable.of(program, [elements]).flattened(program)
    numbers = [float(scalars[name]) for name in program.scalars] + [0] * len(program.sums)
    values = upload(numbers, torch.float64, control_device(device))
    operands = Operands({name: [x] for name, x in tensors.items()}, {})
    StagedLaunch(backend, program, jobs, device).run(operands, values)
    return {name: int(values[at]) for at, name in enumerate(program.sums, len(program.scalars))}
