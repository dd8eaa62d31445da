"""Strides and sizes do not change the result."""

import pytest
import torch
from support.common import (
    LEAN,
    PLAIN,
    Storage,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    each_storage,
    gradient,
    make_weights,
    normal,
    plain_and_lean,
    train,
    weights_of,
)

import leanstep
from leanstep._backends.staging import StagedLaunch

SHAPE = (12, 10, 6, 7)
FILL = 77.0


def padded(values):
    return values.new_full([2 * size + 1 for size in values.shape], FILL)


LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda t: padded(t)[1::2, 1::2, 1::2, 1::2].copy_(t),
    "narrowed": lambda t: t.new_full((13, *t.shape[1:]), FILL).repeat(2, 1, 1, 1)[1:24:2].copy_(t),
    "unaligned": lambda t: t.new_full((t.numel() + 2,), FILL)[1:-1].view(t.shape).copy_(t),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def laid_out(rule, storage, backend, layout, **options):
    weight = torch.nn.Parameter(LAYOUTS[layout](normal(SHAPE, 0, storage.dtype)))
    return build(rule, [weight], backend=backend, **storage.options, **options)


def train_on_layouts(optimizer, layouts):
    (weight,) = weights_of(optimizer)
    for step, layout in enumerate(layouts):
        weight.grad = LAYOUTS[layout](gradient(weight, step))
        optimizer.step()
    return optimizer


def memory_outside(view):
    whole = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage())
    inside = torch.zeros(whole.shape, dtype=torch.bool)
    inside.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
    return whole[~inside]


@each_layout
@pytest.mark.parametrize(
    ("rule", "storage"),
    [
        ("AdamW", PLAIN),
        ("AdamW", LEAN),
        ("AdamW", Storage(torch.bfloat16, "bf16", 16)),
        ("AdamW", Storage(torch.float16, "fp16", 32)),
        ("AdamW", Storage(torch.float32, "int4")),
        ("Lamb", LEAN),
        ("SGD", PLAIN),
    ],
    ids=str,
)
def test_any_weight_layout_with_every_gradient_layout(backend, rule, storage, layout):
    options = {"max_grad_norm": 1.0} if rule == "SGD" else {}
    optimizer = laid_out(rule, storage, backend, layout, **options)
    (weight,) = weights_of(optimizer)
    place = weight.data_ptr(), weight.stride()
    train_on_layouts(optimizer, LAYOUTS)

    reference = train(build_stored(rule, storage, backend, [SHAPE], **options), len(LAYOUTS))
    assert_same_run(optimizer, reference)
    assert_same_bits(
        optimizer.master_weight(weight), reference.master_weight(*weights_of(reference))
    )
    assert (weight.data_ptr(), weight.stride()) == place
    assert (memory_outside(weight) == FILL).all()


@plain_and_lean
@pytest.mark.parametrize(
    ("saved_in", "resumed_in"),
    [("channels_last", "contiguous"), ("contiguous", "transposed"), ("sliced", "channels_last")],
)
def test_save_in_one_layout_and_resume_in_another(backend, storage, saved_in, resumed_in):
    original = train_on_layouts(laid_out("AdamW", storage, backend, saved_in), [saved_in] * 2)
    resumed = laid_out("AdamW", storage, backend, resumed_in)
    weights_of(resumed)[0].data.copy_(weights_of(original)[0])
    resumed.load_state_dict(original.state_dict())
    assert_same_run(train(resumed, 2, start=2), train(original, 2, start=2))


@pytest.mark.parametrize(
    "storage", [LEAN, Storage(torch.float64, "int4"), Storage(torch.float32, "bf16")], ids=str
)
def test_transposed_weights_are_stepped_without_copies(monkeypatch, backend, storage):
    """Several chunks, matrices that a chunk cuts, sides of every size, and a plain neighbour."""
    orders = {
        (70, 131, 3, 3): (0, 2, 3, 1),
        (64, 3, 7, 7): (0, 2, 3, 1),
        (40, 24, 2, 2): (0, 2, 3, 1),
        (300, 257): (1, 0),
        (2100, 16): (1, 0),
        (9, 9000): (1, 0),
        (33, 130): (0, 1),
    }
    plain, ours = (build_stored("Lamb", storage, backend, orders) for _ in range(2))
    train(plain, 2)
    monkeypatch.setattr(StagedLaunch, "run", None)
    for weight, order in zip(weights_of(ours), orders.values(), strict=True):
        weight.data = torch.empty_permuted(weight.shape, order, dtype=weight.dtype).copy_(weight)
    for step in range(2):
        for index, weight in enumerate(weights_of(ours)):
            weight.grad = torch.empty_like(weight).copy_(gradient(weight, step, index))
        ours.step()
    # The layout decides the order of float64 sums.
    (assert_close_weights if storage.dtype == torch.float64 else assert_same_run)(ours, plain)


@pytest.mark.parametrize("storage", [LEAN, Storage(torch.float16, ("int4", "fp16"), 16)], ids=str)
def test_short_rows_give_the_torch_back_ends_bits(compiled_backend, storage):
    shapes = [(rows, length) for rows in (259, 320) for length in (16, 17, 24, 32, 48, 64, 72)]
    runs = (build_stored("AdamW", storage, name, shapes) for name in (compiled_backend, "torch"))
    assert_same_run(*(train(optimizer, 2) for optimizer in runs))


def test_torchs_channels_last_state_loads(backend):
    weight = torch.nn.Parameter(LAYOUTS["channels_last"](normal(SHAPE, 0)))
    theirs = train(torch.optim.AdamW([weight], lr=0.1, foreach=False), 2)
    ours = leanstep.AdamW([torch.nn.Parameter(weight.detach().contiguous())], backend=backend)
    ours.load_state_dict(theirs.state_dict())
    assert_close_weights(train(ours, 2, start=2), train(theirs, 2, start=2))


@plain_and_lean
@pytest.mark.parametrize("source_shape", [(), (130,), (33, 1)], ids=str)
def test_expanded_gradient(backend, storage, source_shape):
    expanded, dense = (build_stored("AdamW", storage, backend, [(33, 130)]) for _ in range(2))
    grad = normal(source_shape, 5, storage.dtype).expand(33, 130)
    weights_of(expanded)[0].grad = grad
    weights_of(dense)[0].grad = grad.contiguous()
    expanded.step()
    dense.step()
    assert_same_run(expanded, dense)


@pytest.mark.parametrize(
    ("dtype", "lazy_view"),
    [(torch.complex64, lambda z: z.conj()), (torch.float32, lambda z: z.conj().imag)],
    ids=["conjugate", "negative"],
)
@pytest.mark.parametrize("size", [1, 9])
def test_gradient_whose_sign_is_only_a_flag(backend, dtype, lazy_view, size):
    weight = torch.nn.Parameter(torch.zeros(size, dtype=dtype))
    optimizer = train(leanstep.SGD([weight], lr=1, backend=backend), 1, scale=0.0)
    weight.grad = lazy_view(normal((size,), 0, torch.complex64))
    optimizer.step()
    torch.testing.assert_close(weight.detach(), -weight.grad)


def test_weights_that_are_interleaved_views_of_one_buffer(backend):
    def views():
        buffer = normal((40, 6), 0)
        return [torch.nn.Parameter(view) for view in (buffer[:, :2], buffer[:, 2:])]

    ours = leanstep.AdamW(views(), lr=0.1, backend=backend)
    theirs = torch.optim.AdamW(views(), lr=0.1, foreach=False)
    assert_close_weights(train(ours, 2), train(theirs, 2))


def around(*widths):
    return [width + offset for width in widths for offset in (-1, 0, 1)]


EDGE_SHAPES = [
    (),
    (0,),
    (0, 5),
    (5, 0),
    (1, 1, 1),
    *((size,) for size in around(2, 8, 16, 32, 64, 128, 256, 4096, 2**15, 2**16)),
    *((size, 128) for size in around(32, 512)),
    *((300, size) for size in around(4, 16, 32)),
    *((35, size) for size in around(128, 256)),
    *((2, size) for size in around(2**16)),
    (2**18 + 1,),
]


@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
def test_sizes_around_every_width_equal_torch(backend, rule):
    options = {"lr": 0.1, "momentum": 0.9} if rule == "SGD" else {"lr": 0.1}
    ours = build(rule, make_weights(EDGE_SHAPES), backend=backend, **options)
    theirs = getattr(torch.optim, rule)(make_weights(EDGE_SHAPES), foreach=False, **options)
    assert_close_weights(train(ours, 2), train(theirs, 2))


@each_storage
def test_sizes_around_every_width_in_every_format(backend, storage):
    # Under a constant gradient Adam moves every weight by lr, so one missed element shows.
    buffers = [
        torch.full((torch.Size(shape).numel() + 2,), FILL, dtype=storage.dtype)
        for shape in EDGE_SHAPES
    ]
    weights = [
        torch.nn.Parameter(buffer[1:-1].zero_().view(shape))
        for buffer, shape in zip(buffers, EDGE_SHAPES, strict=True)
    ]
    for weight in weights:
        weight.grad = gradient(weight, 0).sign()
    optimizer = leanstep.AdamW(weights, lr=1, weight_decay=0, backend=backend, **storage.options)
    optimizer.step()
    optimizer.step()
    tolerance = 0.3 if "int4" in storage.moments else 0.03
    for weight, buffer in zip(weights, buffers, strict=True):
        torch.testing.assert_close(weight.detach(), -2 * weight.grad, rtol=tolerance, atol=0)
        assert buffer[0] == buffer[-1] == FILL


@pytest.mark.slow
def test_more_elements_than_a_32_bit_index_reaches(backend):
    size = 2**31 + 257
    marks = [0, 2**31 - 1, 2**31, size - 1]
    weight = torch.nn.Parameter(torch.zeros(size, dtype=torch.bfloat16))
    weight.grad = torch.zeros_like(weight)
    weight.grad[marks] = 2.0
    options = {"moments": "int8", "master_bits": 16, "max_grad_norm": 2.0, "backend": backend}
    optimizer = leanstep.SGD([weight], lr=1, momentum=0.5, **options)
    optimizer.step()
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 4
    assert weight[marks].tolist() == pytest.approx([-2.5] * 4, rel=0.01)
    assert sum(int(piece.count_nonzero()) for piece in weight.detach().split(2**26)) == 4
