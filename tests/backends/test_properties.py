"""Seeded searches over shapes, strides, dtypes, formats and options."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import (
    MOMENTS,
    RULES,
    Storage,
    assert_close_weights,
    assert_same_run,
    build,
    gradient,
    normal,
    weights_of,
)

shapes = st.one_of(
    st.tuples(st.integers(32, 48), st.integers(120, 270)),
    st.tuples(st.integers(250, 300), st.integers(1, 5), st.integers(3, 9)),
    st.tuples(st.integers(32700, 33000)),
    st.lists(st.integers(0, 9), max_size=4).map(tuple),
)


@st.composite
def layouts(draw, shape):
    """A function that copies values into memory with permuted dimensions, gaps and an offset."""
    strides, span = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape))))[::-1]:
        strides[dim] = span * draw(st.sampled_from([1, 1, 1, 2]))
        span = strides[dim] * max(shape[dim], 1)
    offset = draw(st.integers(0, 3))
    return lambda t: t.new_zeros(span + offset).as_strided(shape, strides, offset).copy_(t)


@st.composite
def models(draw):
    """For each tensor: its shape, its layout, its gradient's, and the steps that it sits out."""
    return [
        (shape, draw(layouts(shape)), draw(layouts(shape)), draw(st.sets(st.integers(0, 2))))
        for shape in draw(st.lists(shapes, min_size=1, max_size=3))
    ]


formats = st.sampled_from(MOMENTS)
storages = st.builds(
    Storage,
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    formats | st.tuples(formats, formats),
    st.sampled_from([24, 16, 32]),
)
gradient_options = st.sampled_from(
    [{}, {"loss_scale": 3.0, "max_grad_value": (-0.5, 1.0), "rescale_grad": 0.7}]
)


def start(model, dtype):
    return [
        torch.nn.Parameter(lay_out(normal(shape, index, dtype)))
        for index, (shape, lay_out, _, _) in enumerate(model)
    ]


def run(optimizer, model, steps=range(4), decades=0):
    """Step on gradients whose magnitudes spread over `decades`, with exact zeros among them."""
    for step in steps:
        for index, weight in enumerate(weights_of(optimizer)):
            _, _, lay_out, idle = model[index]
            exponents = normal(weight.shape, index + 50).abs() * -decades / 3
            grad = gradient(weight, step, index)
            grad = grad * (grad.abs() > 0.1) * torch.exp(exponents * math.log(10)).to(grad.dtype)
            weight.grad = None if step in idle else lay_out(grad)
        optimizer.step()
    return optimizer


@settings(max_examples=40)
@given(st.sampled_from(RULES), storages, models(), gradient_options, st.sampled_from([0, 6, 40]))
def test_back_ends_agree_bit_for_bit(compiled_backend, rule, storage, model, options, decades):
    if rule == "Lamb" and storage.dtype == torch.float64:
        # Norms are summed in fp64 in an order of the back end's choice, which fp64 weights show.
        storage = storage._replace(dtype=torch.float32)
    compiled, reference = (
        build(rule, start(model, storage.dtype), backend=backend, **storage.options, **options)
        for backend in (compiled_backend, "torch")
    )
    assert_same_run(run(compiled, model, decades=decades), run(reference, model, decades=decades))


@settings(max_examples=30)
@given(
    st.sampled_from(["AdamW", "Adam", "SGD"]),
    st.sampled_from([torch.float32, torch.float64, torch.complex64]),
    models(),
    st.floats(0, 0.1),
    st.floats(0, 0.95),
    st.booleans(),
)
def test_any_layout_equals_torch(backend, rule, dtype, model, lr, beta, maximize):
    options = {"lr": lr, "weight_decay": 0.1, "maximize": maximize}
    options |= {"momentum": beta} if rule == "SGD" else {"betas": (beta, 0.99), "eps": 0.01}
    ours = build(rule, start(model, dtype), backend=backend, **options)
    theirs = getattr(torch.optim, rule)(start(model, dtype), foreach=False, **options)
    assert_close_weights(run(ours, model), run(theirs, model))


@settings(max_examples=25)
@given(st.sampled_from(RULES), storages, models(), st.integers(0, 3))
def test_resume_at_any_step_is_exact(rule, storage, model, stop):
    original, resumed = (
        build(rule, start(model, storage.dtype), backend="torch", **storage.options)
        for _ in range(2)
    )
    run(original, model, range(stop))
    for new, old in zip(weights_of(resumed), weights_of(original), strict=True):
        new.data.copy_(old)
    resumed.load_state_dict(original.state_dict())
    assert_same_run(run(resumed, model, range(stop, 4)), run(original, model, range(stop, 4)))
