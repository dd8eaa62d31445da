"""The kernels of a compressed exchange, traced from a wire format.

Every element has one owner among the ranks. The others `send` it their gradient; the owner will
`average` theirs with its own, which never travels and so loses nothing; all `receive` the result.
Each rank thus rounds an element once, and one buffer serves as error feedback for both legs.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from leanstep._algorithms.qadam.wire import Context, Packet, WireFormat, octave_of
from leanstep._formats.floats import FLOAT_STORAGE, HALVES, load_float
from leanstep._formats.layout import StateLayout
from leanstep._formats.weights import GRAD
from leanstep._ir.program import Program
from leanstep._ir.values import (
    Buffer,
    Storage,
    Type,
    Value,
    Variable,
    clamp,
    minimum,
    scalar,
    select,
)
from leanstep._schedule.control import LOSS_SCALE, SKIP
from leanstep._schedule.trace import KernelSpec
from leanstep._state.params import STEP
from leanstep._transforms.gradients import clip_factor

FEEDBACK_DTYPE = torch.bfloat16

OCTAVE = Buffer("octave", Storage.U8)
FEEDBACK = "feedback"
PENDING = "pending"
"""The feedback as it will be if the step is taken."""

CHAINED = "chained"
"""The scalar that says whether the gradient still holds an earlier exchange's result.

If so, that exchange's remainder is in `PENDING`, and is used in place of `FEEDBACK`.
"""
IS_USED = Variable("is used", "float64")

OUTGOING = "outgoing"
AVERAGE = "average"


def incoming(peer: int) -> str:
    return f"incoming{peer}"


def message_buffers(name: str, wire: WireFormat) -> tuple[Buffer, Buffer]:
    return Buffer(f"{name}.codes", wire.storage), Buffer(f"{name}.scale", Storage.I16, True)


class ExchangePrograms(NamedTuple):
    send: Program
    average: Program
    receive: Program


@cache
def trace_exchange(wire: WireFormat, dtype: torch.dtype, ranks: int) -> ExchangePrograms:
    # Each parameter's own count decides, so that one used in every other step sees both signs too.
    is_odd = minimum(Variable(STEP, "int64").load(), 2**31 - 1).to(Type.I32) & 1
    context = Context(OCTAVE.load(), (1 - 2 * is_odd).to(Type.F32))
    unit = wire.unit(context)
    loss_scale = scalar(LOSS_SCALE)

    def read(name: str) -> Value:
        packet = Packet(*(buffer.load() for buffer in message_buffers(name, wire)))
        return wire.decode(packet, context)

    def write(name: str, x: Value, weight: int) -> Program:
        """A program that encodes `x` as a message, and keeps `weight` times the error pending."""
        packet = wire.encode(x, context)
        remainder = (x - wire.decode(packet, context)) * unit * (weight / loss_scale)
        stores = dict(zip(message_buffers(name, wire), packet, strict=True))
        return Program(stores | _store(PENDING, FEEDBACK_DTYPE, remainder))

    pending = load_float(PENDING, FEEDBACK_DTYPE)
    settled = load_float(FEEDBACK, FEEDBACK_DTYPE)
    feedback = select(scalar(CHAINED) > 0, pending, settled) * loss_scale
    local = (load_float(GRAD, dtype).to(Type.F32) + feedback) / unit
    received = [read(incoming(peer)) for peer in range(ranks - 1)]
    total = _sum([local, *received])
    average = read(AVERAGE) * unit
    if dtype == torch.float16:  # rounding must not make an overflow of finite gradients
        average = clamp(average, torch.finfo(dtype).min, torch.finfo(dtype).max)
    return ExchangePrograms(
        send=write(OUTGOING, local, 1),
        # What the average loses comes back as one rank's share of the next one.
        average=write(AVERAGE, total * (1 / ranks), ranks),
        receive=Program(_store(GRAD, dtype, average)),
    )


@cache
def trace_octaves(second_moment: StateLayout) -> Program:
    (value,) = second_moment.decode().values()
    return Program({OCTAVE: octave_of(value)})


def settle(spec: KernelSpec) -> Program:
    return trace_settling(spec.transform.clips, finds_unused=False)


def settle_used(spec: KernelSpec) -> Program:
    return trace_settling(spec.transform.clips, finds_unused=True)


@cache
def trace_settling(clips: bool, finds_unused: bool) -> Program:
    """A program that turns pending feedback into state, unless the step is skipped.

    The feedback is clipped like the gradient, or else a spike's remainder would come back.
    """
    feedback = load_float(PENDING, FEEDBACK_DTYPE)
    skip = scalar(SKIP) > 0
    if finds_unused:
        skip = skip | (IS_USED.load() == 0)
    if clips:
        feedback = feedback * clip_factor()
    return Program(_store(FEEDBACK, FEEDBACK_DTYPE, feedback), skip=skip)


def _store(name: str, dtype: torch.dtype, x: Value) -> dict[Buffer, Value]:
    buffer = Buffer(name, FLOAT_STORAGE[dtype])
    if dtype in HALVES:
        return {buffer: (HALVES[dtype].to_code(x) + 0x8000) >> 16}
    return {buffer: x.to(buffer.storage.loads_as)}


def _sum(terms: Sequence[Value]) -> Value:
    """Adds the terms pairwise, which keeps the trace shallow on any number of ranks."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:])
