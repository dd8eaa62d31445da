"""The PTX that Triton compiles for a GPU runs in an emulator, and must give the CPU's bits."""

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    PORTED_RULES,
    RULES,
    STORAGES,
    Storage,
    assert_same_bits,
    build,
    build_stored,
    normal,
    train,
)
from support.gpu_checks import (
    CPU,
    norms_of_any_finite_gradient,
    quotients_and_roots,
    shifted,
    sums_of_micro_batches,
)

from leanstep._backends.base import UnavailableError

pytest.importorskip("triton")

from support.emulating import emulating, replacing, share_on_long_path
from support.ptx_emulator import Fault

SHAPES = [(128, 128), (41, 100), (33, 129), (9, 1000), (16, 520), (520, 16), (171, 24), (130, 32)]
SHAPES += [(67, 64), (1, 1), (3, 5), (32771,), (7,), (0,)]
TAME = [0.0, -0.0, 1e-45, 1e-39, 1e-30, 1e-19, 1e-15, 6e-8]
HUGE, NONFINITE = [65504.0, 1e15, -1e19, 3e38], [torch.inf, -torch.inf, torch.nan]
EXTREMES_BY_STEP = [TAME, [], TAME, TAME + HUGE, TAME + HUGE + NONFINITE]
FACTORED = LEAN._replace(moments=("int8", "factored"))
SLOW = pytest.mark.slow(reason="each kernel takes seconds to compile, twice")


def values(shape, generator, extremes):
    """The second half has runs of other sizes, and extremes both alone and in runs."""
    drawn = torch.randn(shape, generator=generator)
    for run in drawn.view(-1)[drawn.numel() // 2 :].split(200) if extremes and all(shape) else ():
        picks = torch.tensor(extremes)[torch.randint(len(extremes), (3,), generator=generator)]
        run *= picks[0] if torch.rand((), generator=generator) < 0.4 else 1
        run[torch.randint(len(run), (2,), generator=generator)] = picks[1:]
    return drawn


def comparable(tensor):
    """A NaN's own bits differ by device, and so may the last bits of a sum in fp64."""
    tensor = tensor.detach().as_subclass(torch.Tensor)
    tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
    return tensor.masked_fill(tensor.isnan(), torch.nan) if tensor.is_floating_point() else tensor


def steps(backend, rule, storage, all_layouts, options):
    """Gives the weights and their state after each step."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return values(shape, generator, TAME).to(storage.dtype)

    weights = [draw(*shape) for shape in SHAPES if rule != "Muon" or len(shape) == 2]
    weights = [x for x in weights if all_layouts or x.numel() >= 4096]
    weights.append(shifted(draw(33, 128), 1))
    if all_layouts:
        weights += [draw(130, 40).t(), draw(12, 40, 3, 3).to(memory_format=torch.channels_last)]
    weights = list(map(torch.nn.Parameter, weights))
    optimizer = build(rule, weights, backend=backend, **storage.options, **options)
    for step, extremes in enumerate(EXTREMES_BY_STEP):
        for weight in weights:
            weight.grad = torch.empty_like(weight).copy_(values(weight.shape, generator, extremes))
            if step == 2 and weight.is_contiguous():
                weight.grad = shifted(weight.grad, 1)
        optimizer.step()
        entries = ({"weight": weight, **optimizer.state[weight]} for weight in weights)
        yield [{key: comparable(x) for key, x in entry.items()} for entry in entries]


def assert_the_cpus_bits(rule, storage, all_layouts=False, **options):
    runs = (steps(backend, rule, storage, all_layouts, options) for backend in ("triton", "cpu"))
    for step, (ours, expected) in enumerate(zip(*runs, strict=True)):
        assert_same_bits(ours, expected, f"the bits that differ after step {step} are in ")


@pytest.mark.parametrize(
    ("storage", "options"),
    [
        (PLAIN, {}),
        (LEAN, {}),
        (LEAN, {"max_grad_norm": 1.0}),
        (Storage(torch.bfloat16, "int4", 16), {}),
    ],
    ids=str,
)
def test_the_main_kernels(storage, options):
    with emulating():
        assert_the_cpus_bits("AdamW", storage, **options)


@SLOW
@pytest.mark.parametrize(
    ("rule", "storage", "options"),
    [
        *(("AdamW", storage, {}) for storage in STORAGES),
        *((rule, LEAN, {}) for rule in [*RULES[1:], *PORTED_RULES, "Muon", "QAdam"]),
        ("AdamW", FACTORED, {"ema_decay": 0.9, "ema_format": "fp16"}),
        ("AdamW", LEAN, {"amsgrad": True, "cautious_decay": True, "max_grad_value": 0.5}),
        ("Prodigy", PLAIN, {"slice_p": 11}),
    ],
    ids=str,
)
def test_every_rule_format_and_layout(rule, storage, options):
    with emulating():
        assert_the_cpus_bits(rule, storage, all_layouts=True, **options)


@SLOW
@pytest.mark.parametrize("target", ["sm_80", "sm_100", "sm_120"])
def test_other_targets(target):
    with emulating(target):
        assert_the_cpus_bits("AdamW", LEAN, max_grad_norm=1.0)


def test_quotients_and_roots_are_rounded_correctly():
    with emulating():
        quotients_and_roots(CPU)


def test_norms_are_right_for_any_finite_gradient():
    with emulating():
        norms_of_any_finite_gradient(CPU)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *(pytest.param(x, marks=SLOW) for x in (torch.float16, torch.float32, torch.float64)),
    ],
    ids=str,
)
def test_offloaded_sums_of_micro_batches(dtype):
    with emulating():
        sums_of_micro_batches(CPU, dtype)


UNCORRECTED_ROOT = replacing(r"fma\.rn\.f32 y\d, e, r, y\d;", "")
WRONG_ZEROS = replacing(r"selp\.f32 (y\d), \S+, y\d, zero", r"selp.f32 \1, 0f3F800000, \1, zero")
NO_LONG_PATH = replacing(r"(div|sqrt)\.rn\.f32 (y\d), [^;]*", r"mov.f32 \2, 0f3F800000")


@pytest.mark.parametrize(
    ("edit", "report"),
    [
        (replacing(r"bar\.sync\s+0;", ""), "race"),
        (replacing(r"(ld\.global\.v4.*\+ )0 \]", r"\g<1>4 ]"), "misaligned"),
        (replacing(r"@%p\d+ (st\.global)", r"\1"), "outside|race"),
        (UNCORRECTED_ROOT, "differ"),
        (replacing("@sound bra", "bra"), "differ"),
    ],
    ids=["no barriers", "vectors out of line", "no masks", "an uncorrected root", "no long path"],
)
def test_a_planted_fault_is_caught(edit, report):
    with emulating(edit=edit, checks=False), pytest.raises((Fault, AssertionError), match=report):
        assert_the_cpus_bits("AdamW", LEAN)


@pytest.mark.parametrize(
    "edit", [UNCORRECTED_ROOT, WRONG_ZEROS, NO_LONG_PATH], ids=["short", "zeros", "long"]
)
def test_a_kernels_trial_covers_each_path(edit):
    with emulating(edit=edit), pytest.raises(UnavailableError, match="differs"):
        train(build_stored("AdamW", PLAIN, "triton", [MATRIX]), 1)


@pytest.mark.parametrize("length", [24, 96, 128, 320, 1600])
def test_only_extreme_values_take_the_long_path(length):
    ordinary = normal((200, length), 0) * 1e-4
    with_zeros = ordinary * (normal((200, 1), 1) > 0) * (normal((200, length), 2) > -1)
    assert share_on_long_path([ordinary * 0, with_zeros, ordinary], **LEAN.options) == 0
    assert share_on_long_path([ordinary * 1e-28], **LEAN.options) > 0.5
