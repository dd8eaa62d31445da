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

_SOURCE = "source."  # the prefix that tells the buffers that are read from those that are written
_CHUNK_ELEMENTS = 1 << 18  # how many are checked at a time, to keep temporary tensors small


def recode(
    info: ParamInfo,
    elements: Slice,
    source: Mapping[str, Any],
    stored: StateLayout,
    target: Mapping[str, Any],
    wanted: StateLayout,
    scalars: Mapping[str, float],
) -> None:
    """Convert the state of `elements` from the tensors of `source` into those of `target`.

    `stored` is the layout of `source`, and `wanted` is that of `target`.
    """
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
    """Like `recode`, into new tensors, which it returns.

    `shape` is that of `elements`, or None if they are all that have state here. A dtype for
    `wanted` asks for plain values of that dtype.
    """
    if isinstance(wanted, torch.dtype):
        wanted = stored.plain(wanted)
    result = {key: zeros(info, slot, None, shape) for key, slot in wanted.slots.items()}
    recode(info, elements, source, stored, result, wanted, scalars or {})
    return result


def count_non_finite(info: ParamInfo, entry: Mapping[str, Any], stored: StateLayout) -> Entry:
    """For each key of `entry`, how many of its values are inf or NaN.

    State that is kept for each element is decoded first. Other tensors are read as they are.
    """
    stored = stored.elements
    counts = {}
    if stored.codecs:
        counts = run(info, info.state_slice, _counting(stored), _readable(info, entry, stored), {})
    for key, value in entry.items():
        if key not in stored.slots and isinstance(value, Tensor):
            parts = value.reshape(-1).split(_CHUNK_ELEMENTS)
            counts[key] = sum(len(part) - int(part.isfinite().sum()) for part in parts)
    return counts


def _readable(info: ParamInfo, entry: Mapping[str, Any], layout: StateLayout) -> dict[str, Tensor]:
    """The tensors of `layout`, on the device where conversions run.

    A factored estimate is multiplied out, to a value for each element.
    """
    device = info.state_device
    tensors = {key: entry[key].to(device) for key in layout.coded.slots}
    for state, codec in layout.estimates.items():
        parts = (entry[part.key].to(device, torch.float32) for part in codec.parts(state))
        tensors[state.key] = codec.expand(*parts)
    return tensors


class _Totals:
    """Sums over each row, column or matrix of a whole parameter, given this rank's shard.

    It does for tensors what `Step.total` does for traced values.
    """

    def __init__(self, info: ParamInfo) -> None:
        self._sharding = info.sharding
        self._geometry = info.layout.state.geometry
        self._shape = real_shape(info.param)

    def __call__(self, x: Tensor | float, over: str) -> Tensor | float:
        dims = self._geometry.dims_along(over)
        if not isinstance(x, Tensor):
            return x * torch.Size(self._shape[dim] for dim in dims).numel()
        total = x.to(control_device(x.device)).sum(dims, keepdim=True, dtype=torch.float64)
        if self._sharding:
            for mesh_dim, dim in self._sharding.cut_dims.items():
                if dim in dims:
                    all_reduce(total, self._sharding.mesh.get_group(mesh_dim))
        return total


@cache
def _recoding(
    stored: StateLayout, wanted: StateLayout, rule: Rule, hyperparameters: tuple[str, ...]
) -> Program:
    """The program that decodes the layout `stored` and encodes `wanted`. Missing state is zero."""
    values = replace(stored, prefix=_SOURCE).decode()
    for state, _ in wanted.elements.codecs:
        values.setdefault(state, constant(0, Type.F32))
    if stored.estimates and not wanted.estimates and values.keys() >= set(rule.moments):
        # A factored moment becomes a full one, for which the rule may adjust its moments.
        type_ = Type.F64 if any(value.type is Type.F64 for value in values.values()) else Type.F32
        moments = {
            state: value.to(type_) for state, value in values.items() if isinstance(state, Moment)
        }
        zero = constant(0, type_)
        rule.leave_estimate(Step(zero, zero, moments, {}, zero, scalar(STEP), hyperparameters))
        values.update(moments.items())
    values |= {state: Buffer(state.key, Storage.F32).load() for state in wanted.estimates}
    # The step number is negative, so that this noise differs from that of every real step.
    noise = NoiseSource(-1 - scalar(STEP), scalar(ROUNDING_ID))
    return Program(wanted.encode(values, noise.slots(state for state, _ in wanted.codecs)))


@cache
def _counting(layout: StateLayout) -> Program:
    """The program that counts, for each declaration, the decoded values that are not finite."""
    values = layout.decode()
    return Program(sums={state.key: (~is_finite(x)).to(Type.F64) for state, x in values.items()})


def run(
    info: ParamInfo,
    elements: Slice,
    program: Program,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, Any],
) -> dict[str, int]:
    """Run `program` over `elements` of one parameter. Returns its sums, which must be counts."""
    device = info.state_device
    backend_name = info.config.backend if device == info.param.device else "auto"
    backend = select_backend(backend_name, device)
    jobs = JobTable.of(program, [elements]).flattened(program)
    numbers = [float(scalars[name]) for name in program.scalars] + [0] * len(program.sums)
    values = upload(numbers, torch.float64, control_device(device))
    operands = Operands({name: [tensor] for name, tensor in tensors.items()}, {})
    StagedLaunch(backend, program, jobs, device).run(operands, values)
    first_sum = len(program.scalars)
    return {name: int(values[place]) for place, name in enumerate(program.sums, first_sum)}
