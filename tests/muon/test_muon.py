"""Muon against torch's, and against its formula in fp64."""

import copy
import sys
import weakref
from unittest import mock

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    assert_same_bits,
    assert_same_run,
    build_stored,
    clones,
    decoded,
    drift,
    each_storage,
    filled,
    gradient,
    make_weights,
    needs_torchs_muon,
    normal,
    plain_and_lean,
    train,
    unchanged,
    weights_of,
)
from support.processes import python
from support.trainers import TOKENS, gpt2

import leanstep
from leanstep._algorithms.muon import iteration
from leanstep._step.stages import matrices

SHAPES = [(64, 200), (200, 64), (64, 64), (64, 200), (1, 50), (50, 1)]
QUINTIC = (3.4445, -4.7750, 2.0315)
BY_STEP = [
    (8.2, -22.5, 15.9),
    (4.04, -2.8, 0.5),
    (3.9, -2.8, 0.5),
    (3.3, -2.4, 0.5),
    (2.3, -1.7, 0.4),
]


@pytest.fixture(autouse=True)
def in_fp32(monkeypatch):
    """As on a CPU without bf16 instructions, so that the tolerances hold on any."""
    monkeypatch.setattr(iteration, "iteration_dtype", lambda _: torch.float32)


def formula(x, steps=(QUINTIC,) * 5):
    """By the singular values, and so by other means than the iteration."""
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-7)
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh * max(1, x.shape[0] / x.shape[1]) ** 0.5


def first_update(grad, **options):
    weight = torch.zeros_like(grad, requires_grad=True)
    weight.grad = grad
    leanstep.Muon([weight], lr=1.0, momentum=0, **options).step()
    return -weight.detach()


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}],
    ids=str,
)
@needs_torchs_muon
def test_updates_are_torchs(backend, moments, options):
    shapes = SHAPES[:4]
    ours = leanstep.Muon(make_weights(shapes), lr=0.02, moments=moments, backend=backend, **options)
    theirs = torch.optim.Muon(make_weights(shapes), lr=0.02, **options)
    runs = (weights_of(train(optimizer, 4)) for optimizer in (ours, theirs))
    assert max(map(drift, *runs, make_weights(shapes))) < 0.03


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float32, 0.004), (torch.float16, 0.02), (torch.bfloat16, 0.05)]
)
@pytest.mark.parametrize("shape", [*SHAPES[:3], *SHAPES[4:], (400, 600)], ids=str)
def test_the_iteration_in_each_dtype_on_a_spectrum_that_falls(monkeypatch, dtype, most, shape):
    monkeypatch.setattr(iteration, "iteration_dtype", lambda _: dtype)
    if dtype != torch.float32:  # which is slow on most CPUs
        monkeypatch.setattr(iteration, "_STRIP", 20)
        shape = tuple(min(size, 130) for size in shape)
    u, _, vh = torch.linalg.svd(normal(shape, 0), full_matrices=False)
    grad = (u / torch.arange(1, len(vh) + 1) @ vh).bfloat16().float()
    assert error(first_update(grad), formula(grad)) < most


@pytest.mark.parametrize("steps", [BY_STEP, BY_STEP[:1], [QUINTIC] * 9])
def test_coefficients_for_each_step(steps):
    grad = normal((64, 200), 0).bfloat16().float()
    update = first_update(grad, ns_coefficients=steps, ns_steps=len(steps))
    assert error(update, formula(grad, steps)) < 0.004


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e20, 1e37])
def test_extreme_gradients(size):
    grad = normal(MATRIX, 0) * size
    update, expected = first_update(grad), formula(grad)
    assert (update - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("limit", [1, 3000, 2**21])
@pytest.mark.parametrize("shape", [(5, 24, 40), (2, 3, 24, 40)])
def test_stacks_are_cut_between_matrices_and_split_within_them(monkeypatch, limit, shape):
    monkeypatch.setitem(matrices.BUCKET_ELEMENTS, "cpu", limit)
    grad = normal(shape, 0)
    expected = [formula(part) for x in grad.flatten(0, -3) for part in x.split([16, 4, 4])]
    update = first_update(grad, stacked=True, split=[16, 4, 4])
    assert error(update.view(-1, 40), torch.cat(expected)) < 0.01


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_is_one_matrix(layout):
    grad = normal((40, 3, 3, 3), 0).to(memory_format=layout)
    assert error(first_update(grad).flatten(1), formula(grad.flatten(1))) < 0.01


def test_a_transposed_weight_and_a_sparse_gradient():
    grad = normal(MATRIX, 0).T
    assert error(first_update(grad), formula(grad)) < 0.01
    (weight,) = zeros = [filled(grad.shape, 0.0)]
    weight.grad = grad.to_sparse(1)
    leanstep.Muon(zeros, lr=1.0).step()
    assert error(-weight.detach(), formula(grad)) < 0.01


def test_the_buffer_is_never_normalized():
    weight = filled((4, 4), 0.0, torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    (optimizer := leanstep.Muon([weight], momentum=0.9, nesterov=False)).step()
    torch.testing.assert_close(decoded(optimizer, "momentum_buffer"), torch.full((4, 4), 0.1))


@each_storage
def test_every_format_follows_fp32_and_resumes_exactly(storage):
    def make(storage):
        return build_stored("Muon", storage, "auto", [MATRIX] * 2, lr=0.5, weight_decay=0)

    ours, resumed, reference = train(make(storage), 2), make(storage), make(PLAIN)
    for new, old in zip(weights_of(resumed), weights_of(ours), strict=True):
        new.data.copy_(old)
    resumed.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_same_run(train(resumed, 2, start=2), train(ours, 2, start=2))
    ends = ours.master_weight(weights_of(ours)[0]), weights_of(train(reference, 4))[0]
    assert drift(*ends, normal(MATRIX, 0)) < (0.2 if "int4" in storage.moments else 0.05)


def mixed(storage=PLAIN, **options):
    *hidden, table, bias = make_weights([MATRIX, MATRIX, (70, 64), (7,)], storage.dtype)
    groups = [{"params": hidden}, {"params": [table, bias], "algorithm": "adamw"}]
    return leanstep.Muon(groups, lr=0.02, **storage.options, **options)


@needs_torchs_muon
def test_adamw_groups_share_the_clip_and_export_to_torchs_two_classes():
    ours = train(mixed(max_grad_norm=1.0), 2)
    with pytest.warns(UserWarning, match="no max_grad_norm"):
        saved = ours.export_state_dict()
    copies = clones(weights_of(ours))
    theirs = [torch.optim.Muon(copies[:2]), torch.optim.AdamW(copies[2:])]
    for optimizer, group in zip(theirs, saved["param_groups"], strict=True):
        assert group.keys() == optimizer.param_groups[0].keys()
        state = {number: saved["state"][number] for number in group["params"]}
        optimizer.load_state_dict({"state": state, "param_groups": [group]})
    starts = clones(copies)
    for index, weight in enumerate(copies):
        weight.grad = gradient(weight, 2, index)
    torch.nn.utils.clip_grad_norm_(copies, 1.0)
    for optimizer in theirs:
        optimizer.step()
    drifts = list(map(drift, weights_of(train(ours, 1, start=2)), copies, starts))
    assert max(drifts[:2]) < 0.03 and max(drifts[2:]) < 1e-4


@pytest.mark.parametrize("moments", ["fp32", "int8"])
@needs_torchs_muon
def test_it_continues_torchs_run(moments):
    theirs = train(torch.optim.Muon(make_weights([MATRIX]), lr=0.02, momentum=0.8), 3)
    ours, starts = (
        leanstep.Muon(clones(weights_of(theirs)), moments=moments),
        clones(weights_of(theirs)),
    )
    ours.load_state_dict(theirs.state_dict())
    assert drift(*(weights_of(train(x, 2, start=3))[0] for x in (ours, theirs)), *starts) < 0.03
    assert ours.export_state_dict()["state"][0].keys() == {"momentum_buffer"}


@plain_and_lean
def test_an_overflow_is_skipped(storage):
    optimizer = train(mixed(storage, loss_scale="dynamic"), 1)
    with unchanged(optimizer):
        train(optimizer, 1, scale=torch.inf)
    assert optimizer.skipped_steps == 1


@plain_and_lean
def test_offloaded_and_in_backward(gpu, storage):
    with mock.patch.dict(matrices.BUCKET_ELEMENTS, other=1):  # a batch may round differently
        ours, reference = mixed(storage, offload=True), mixed(storage)
        ours.step_in_backward()
        for optimizer in (ours, reference) * 2:
            optimizer.zero_grad()
            sum(weight.sin().sum() for weight in weights_of(optimizer)).backward()
            optimizer.step()
        assert_same_run(ours, reference)


@pytest.mark.parametrize("layers", [8, 80])
def test_batches_are_capped_and_their_scratch_is_freed(monkeypatch, layers):
    monkeypatch.setitem(matrices.BUCKET_ELEMENTS, "cpu", 4 * 16 * 16)
    seen = []

    def watch(_, batch):
        assert not any(storage() for _, storage in seen)
        seen.append((len(batch), weakref.ref(batch.untyped_storage())))

    with mock.patch.object(iteration.Orthogonalize, "__call__", watch):
        train(leanstep.Muon(make_weights([(16, 16)] * layers)), 1)
    assert [count for count, _ in seen] == [4] * (layers // 4)


def test_int8_state_takes_two_bytes():
    optimizer = build_stored("Muon", LEAN, "auto", [(768, 768)])
    assert optimizer.memory().bytes_per_parameter < 2.04


def test_a_schedule_is_followed():
    ours, reference = mixed(), mixed()
    torch.optim.lr_scheduler.LambdaLR(ours, lambda _: 0.5)
    for group in reference.param_groups:
        group["lr"] = 0.01
    assert_same_bits(weights_of(train(ours, 1)), weights_of(train(reference, 1)))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((7,), {}, "no matrix.*create_optimizer"),
        ((2, 3, 4), {}, "stacked=True or"),
        ((6, 4), {"split": [2, 2]}, "has 6 rows"),
        ((6, 4), {"split": 3}, "row counts"),
        ((6, 4), {"ns_coefficients": BY_STEP[:2]}, "each of ns_steps=5"),
        ((6, 4), {"ns_coefficients": (1, 2)}, "three numbers"),
        ((6, 4), {"ns_steps": 100}, "ns_steps"),
        ((6, 4), {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        ((6, 4), {"algorithm": "adam"}, "algorithm"),
    ],
)
def test_mistakes_are_named_when_it_is_built(shape, options, message):
    with pytest.raises(ValueError, match=message):
        leanstep.Muon(make_weights([shape]), **options)


def test_a_weight_that_stops_being_a_matrix_is_refused_before_anything_changes():
    optimizer = mixed()
    weights_of(optimizer)[1].data = torch.ones(5)
    before = clones(weights_of(optimizer))
    with pytest.raises(ValueError, match="no matrix"):
        train(optimizer, 1)
    assert_same_bits(weights_of(optimizer), before)


@pytest.mark.parametrize("kind", ["OneCycleLR", "CyclicLR"])
@needs_torchs_muon
def test_cyclic_schedules_move_the_momentum_as_in_torch(kind):
    runs = [x(make_weights([(64, 200)]), lr=0.01) for x in (leanstep.Muon, torch.optim.Muon)]
    arguments = (0.02, 20) if kind == "OneCycleLR" else (0.001, 0.02, 5)
    for optimizer in runs:
        scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, *arguments)
        for step in range(12):
            train(optimizer, 1, start=step)
            scheduler.step()
    torch.testing.assert_close(*(x.state[weights_of(x)[0]]["momentum_buffer"] for x in runs))


@pytest.mark.parametrize("moments", ["fp32", "bf16", "int8", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_bad_gradient_costs_one_weight(value, moments):
    optimizer = train(leanstep.Muon(weights := make_weights([MATRIX]), moments=moments), 2)
    weights[0].grad[3, 5] = value
    optimizer.step()
    train(optimizer, 2, start=3)
    assert (~weights[0].isfinite()).nonzero().tolist() == [[3, 5]]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_without_memory_for_the_scratch_nothing_changes():
    python("-c", "import muon.short_of_memory")


def test_amd_gpus_iterate_in_bf16(monkeypatch):
    monkeypatch.undo()
    choose, gpu = iteration.iteration_dtype.__wrapped__, torch.device("cuda")
    assert choose(gpu) == torch.float16
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert choose(gpu) == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_dtype_of_the_iteration_on_a_transformers_gradients(dtype, monkeypatch):
    """Their small singular values are rounding noise, so only the large ones can be compared."""
    monkeypatch.setattr(iteration, "iteration_dtype", lambda _: dtype)
    (model := gpt2())(TOKENS, labels=TOKENS).loss.backward()
    for grad in (x.grad for x in model.transformer.h.parameters() if x.dim() == 2):
        update, expected = first_update(grad).double(), formula(grad)
        assert error((update * grad).sum(), (expected * grad).sum()) < 0.03
        assert torch.linalg.matrix_norm(update, 2) < 1.1 * torch.linalg.matrix_norm(expected, 2)
