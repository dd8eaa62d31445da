"""In int8, a few huge values cost neither themselves nor the rest of their block its precision."""

import pytest
import torch
from support.common import assert_same_run, decoded, filled, normal, stored_state

import leanstep

ROWS = 256


def stepped(values, backend="auto"):
    """SGD after one step, whose momentum is then `values` in int8."""
    weight = filled(values.shape, 0.0)
    optimizer = leanstep.SGD([weight], lr=0.0, momentum=0.9, moments="int8", backend=backend)
    weight.grad = values.clone()
    optimizer.step()
    return optimizer


def with_outliers(length, sizes, unit=1.0):
    values = normal((ROWS, length), 0)
    values[:, 1::5] = 0
    values[::2, : len(sizes)] = torch.tensor(sizes)
    return values * unit


@pytest.mark.parametrize("unit", [1e-20, 1.0, 1e25])
@pytest.mark.parametrize("length", [32, 128, 130])
@pytest.mark.parametrize("sizes", [[50.0], [-1e9], [1e5, -7e4, 4e4], [1e5, 1e3, -100.0]], ids=str)
def test_outliers_and_the_rest_both_survive(sizes, length, unit):
    values = with_outliers(length, sizes, unit)
    errors = (decoded(stepped(values), "momentum_buffer") - values).double() / unit
    count = len(sizes)
    assert errors[::2, count:].square().mean().sqrt() < 0.03
    assert (errors[values == 0] == 0).all()
    shares = errors[::2, :count] / torch.tensor(sizes)
    assert shares[:, 0].abs().max() < 1e-4
    is_close_together = abs(sizes[-1]) > abs(sizes[0]) / 4
    assert shares.abs().max() < (0.07 if is_close_together else 0.5)
    assert shares.mean(0).abs().max() < 0.04


def test_back_ends_agree_and_the_manual_decodes_it(compiled_backend):
    values = with_outliers(130, [1e5, 1e3, -100.0])
    values[1, :3] = torch.tensor([torch.inf, 3.4e38, 1e-44])
    values[3, :64] *= 1e6
    optimizer = stepped(values, compiled_backend)
    assert_same_run(optimizer, stepped(values, "torch"))

    entry = stored_state(optimizer)[0]
    bits = entry["momentum_buffer_scale"][:, :1].view(torch.int32)
    assert (bits[:6, 0] < 0).tolist() == [True, True, True, False, True, False]
    bits, codes = bits[::2], entry["momentum_buffer"][::2, :128].int()
    top = bits & 0x7FFFFE00
    edge = (top - ((bits >> 3 & 63) << 22)).view(torch.float32)
    large = (top - ((127 - codes.abs()) << (16 + (bits & 7)))).view(torch.float32)
    expected = torch.where(codes.abs() > 95, large * codes.sign(), codes * edge / 95)
    torch.testing.assert_close(decoded(optimizer, "momentum_buffer")[::2, :128], expected)
