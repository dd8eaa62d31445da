"""Gradients whose dtype is not the weight's."""

import pytest
import torch
from support.common import MATRIX, assert_same_bits, filled, make_weights, needs_grad_dtype, normal

import leanstep

pytestmark = needs_grad_dtype

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("grad_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradient_is_used_at_its_own_precision(backend, dtype, grad_dtype):
    (weight,) = make_weights([MATRIX], dtype)
    weight.grad_dtype = grad_dtype
    weight.grad = normal(MATRIX, 1, grad_dtype)
    clipped = weight.grad.double() * 50 / weight.grad.double().norm()
    expected = weight.detach().double() - clipped
    optimizer = leanstep.SGD([weight], lr=1, max_grad_norm=50, backend=backend)
    optimizer.step()
    tolerance = 1e-13 if dtype == torch.float64 else 1e-6
    master = optimizer.master_weight(weight).double()
    torch.testing.assert_close(master, expected, rtol=tolerance, atol=tolerance)


def test_gradient_dtype_may_change_between_steps(backend):
    weight = filled((40,), 0.0)
    weight.grad_dtype = None
    optimizer = leanstep.SGD([weight], lr=1, backend=backend)
    for dtype in FLOATS:
        weight.grad = torch.arange(40, dtype=dtype)
        optimizer.step()
    assert_same_bits(weight, 0 - 4 * torch.arange(40.0))


def test_a_wide_gradient_is_clipped_before_it_is_narrowed(backend):
    weight = filled((2,), 0.0)
    weight.grad_dtype = torch.float64
    weight.grad = torch.tensor([3e100, 4e100], dtype=torch.float64)
    leanstep.SGD([weight], lr=1, max_grad_norm=1, backend=backend).step()
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


def test_accum_dtype_keeps_small_contributions_in_its_own_group(backend):
    wide, narrow = (filled((3,), 0.0, torch.bfloat16) for _ in range(2))
    groups = [{"params": [wide], "accum_dtype": torch.float32}, {"params": [narrow]}]
    optimizer = leanstep.SGD(groups, lr=1, backend=backend)
    for contribution in [1.0] + [2**-10] * 8:
        ((wide + narrow).sum() * contribution).backward()
    optimizer.step()
    assert (wide.grad.dtype, narrow.grad.dtype) == (torch.float32, torch.bfloat16)
    assert optimizer.master_weight(wide).tolist() == [-1 - 2**-7] * 3
    assert optimizer.master_weight(narrow).tolist() == [-1] * 3


def test_accum_dtype_reaches_added_groups_and_weights_unfrozen_later():
    first, added, frozen = make_weights([(3,)] * 3, torch.bfloat16)
    optimizer = leanstep.SGD([first, frozen.requires_grad_(False)], accum_dtype=torch.float32)
    optimizer.add_param_group({"params": [added]})
    frozen.requires_grad_(True)
    (first + added + frozen).sum().backward()
    assert {weight.grad.dtype for weight in (first, added, frozen)} == {torch.float32}


def test_accum_dtype_keeps_a_gradient_that_is_already_there():
    weight = filled((3,), 0.0, torch.bfloat16)
    weight.sum().backward()
    leanstep.SGD([weight], lr=1, accum_dtype=torch.float32).step()
    assert weight.tolist() == [-1] * 3
    assert weight.grad.dtype == torch.float32


def test_accum_dtype_from_a_checkpoint_takes_effect():
    source = leanstep.SGD([filled((3,), 0.0, torch.bfloat16)], accum_dtype=torch.float32)
    weight = filled((3,), 0.0, torch.bfloat16)
    optimizer = leanstep.SGD([weight])
    optimizer.load_state_dict(source.state_dict())
    weight.sum().backward()
    assert weight.grad.dtype == torch.float32
