"""Traced operators mean what Python's do, or raise."""

import math
import operator

import pytest
import torch
from support.common import assert_same_bits, run_program

from leanstep._backends import select_backend
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Storage, Type, element_index, scalar, select, sqrt

X, Y, OUT = (Buffer(name, Storage.F32) for name in ("x", "y", "out"))
NUMBERS = torch.tensor([-math.inf, -1.5, -0.0, 0.0, 1.5, math.inf, math.nan])

OPERATIONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "number on the left": lambda x, y: 0 >= x,  # noqa: SIM300
    "not": lambda x, y: ~(x < y),
    "negation": lambda x, y: -x,
    "square": lambda x, y: x**2,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operators_agree_with_torch(backend, name):
    x, y = torch.cartesian_prod(NUMBERS, NUMBERS).T.contiguous()
    program = Program({OUT: OPERATIONS[name](X.load(), Y.load()).to(Type.F32)})
    tensors = {"x": x, "y": y, "out": torch.empty_like(x)}
    run_program(select_backend(backend, x.device), program, tensors, x.shape)
    expected = OPERATIONS[name](x, y).float()
    assert_same_bits(*(t.where(t == t, 7.0) for t in (tensors["out"], expected)))


MISTAKES = {
    "no truth value": lambda x: 1 if x == 0 else 2,
    "use select": lambda x: max(x, 0),
    "condition of select": lambda x: select(x, x, 0),
    "neither 1 nor -1": lambda x: select(element_index() > 0, 1, -1),
    "and needs": lambda x: x & x,
    "add needs": lambda x: (x > 0) + (x < 0),
    "div needs": lambda x: x.bits() / x.bits(),
    "sqrt needs": lambda x: sqrt(2.0),
    "cannot combine 0.5": lambda x: x.bits() + 0.5,
    "cannot combine None": lambda x: x == None,  # noqa: E711
    "cannot combine f32 and bool": lambda x: x * (x > 0),
    "can only be squared": lambda x: x ** scalar("power"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_raise(message):
    with pytest.raises(TypeError, match=message):
        MISTAKES[message](X.load())
