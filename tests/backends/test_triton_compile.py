"""The kernels compile for GPUs that are not here, into the instructions that they are meant to be.

Only Triton's driver is a stand-in: a step goes the whole way to the launch.
"""

import re
from pathlib import Path

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    STORAGES,
    Storage,
    build_stored,
    run_program,
    set_gradients,
    train,
)
from support.processes import installed, python

from leanstep._algorithms.qadam.programs import trace_exchange
from leanstep._algorithms.qadam.wire import WIRE_FORMATS

triton = pytest.importorskip("triton")

from support.without_gpu import compiling_for, resource_usage  # noqa: E402

from leanstep._backends.triton_kernels.launch import TritonBackend  # noqa: E402

CPU = torch.device("cpu")
SECONDS_EACH = pytest.mark.slow(reason="each kernel takes seconds to compile")
INT4 = Storage(torch.float32, "int4")


@pytest.fixture
def compiling(request, use_backend):
    """Makes backend="triton" compile for the target that is the parameter, and run nothing."""
    with compiling_for(request.param) as compiling:
        use_backend(TritonBackend(compiling, checks=False))
        yield compiling


def for_targets(*names):
    return pytest.mark.parametrize("compiling", names, indirect=True)


def assert_sound(compiling):
    """No kernel spills, and no sweep has arithmetic that would round unlike the CPU's."""
    assert compiling.named("sweep")
    for binary, name in compiling.binaries.items():
        if "ptx" in binary.asm:
            usage = resource_usage(binary.asm["cubin"])
            assert usage["STACK"] == usage["LOCAL"] == 0
            # The estimates in our own PTX are corrected, which test_ptx.py checks.
            plain = re.sub(r"\{ .*@sound bra DONE", "", ptx(binary))
            plain = re.sub(r"fma\.rn\.f64 \S+ small, large", "", plain)  # an exact square
            inexact = re.findall(r"\b(?:fma|\w+\.approx|div\.full)\.\S+|\S+\.ftz\S*", plain)
        else:
            assert re.search(r"\.vgpr_spill_count:\s+0\n", binary.asm["amdgcn"])
            pattern = r"llvm\.(?:fmuladd|amdgcn\.(?:rsq|rcp|sqrt))\.f32|\b(?:contract|afn|arcp)\b"
            inexact = re.findall(pattern, binary.asm["llir"])
        assert name != "sweep" or not inexact


def ptx(binary):
    return binary.asm["ptx"]


def vector_bytes(binary, access):
    """The width of every vector load ("ld") or store ("st")."""
    found = re.findall(rf"\b{access}\.global\.v(\d)\.[bf](\d+)", ptx(binary))
    return sorted(int(count) * int(bits) // 8 for count, bits in found)


@for_targets("sm_90")
@pytest.mark.parametrize(
    ("storage", "loads", "stores"),
    [
        (PLAIN, [16] * 8, [16] * 6),  # each thread has two vectors of each buffer
        (LEAN, [*[8] * 6, *[16] * 4], [*[8] * 6, *[16] * 2]),  # eight elements, of one byte or two
    ],
    ids=["fp32", "lean"],
)
def test_aligned_chunks_move_whole_vectors(compiling, storage, loads, stores):
    train(build_stored("AdamW", storage, "triton", [MATRIX], max_grad_norm=1.0), 1)
    statistics, update = compiling.named("sweep")
    assert set(vector_bytes(statistics, "ld")) == {16}
    assert (vector_bytes(update, "ld"), vector_bytes(update, "st")) == (loads, stores)
    # So that 24 warps fit a multiprocessor. Before Triton 3.7 that would spill, and 20 fit.
    most = 96 if triton.__version__.startswith(("3.4.", "3.5.", "3.6.")) else 80
    assert resource_usage(update.asm["cubin"])["REG"] <= most
    assert_sound(compiling)


@for_targets("sm_90")
def test_sizes_addresses_and_numbers_compile_nothing_new(compiling):
    train(build_stored("AdamW", PLAIN, "triton", [MATRIX], max_grad_norm=1.0), 1)
    before = dict(compiling.binaries)
    optimizer = build_stored("AdamW", PLAIN, "triton", [(1,), (999, 16)] * 8, max_grad_norm=3.0)
    set_gradients(optimizer, 0)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert compiling.binaries == before


@for_targets("sm_80", "gfx942")
def test_other_targets(compiling):
    train(build_stored("AdamW", LEAN, "triton", [MATRIX], max_grad_norm=1.0), 1)
    assert_sound(compiling)


@for_targets("sm_90")
def test_factors_move_as_vectors(compiling):
    train(build_stored("AdamW", LEAN._replace(moments=("int8", "factored")), "triton", [MATRIX]), 1)
    marginals, clip, update = compiling.named("sweep")
    assert set(vector_bytes(clip, "ld")) == {16}
    assert set(vector_bytes(marginals, "ld")) == {16}
    assert vector_bytes(update, "ld") == [*[8] * 4, *[16] * 12]  # with two of each factor a part
    assert_sound(compiling)


@for_targets("sm_90")
def test_packed_codes_in_listed_rows(compiling):
    optimizer = build_stored("Adam", INT4, "triton", [MATRIX], lazy=True)
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight).to_sparse(1)
    optimizer.step()
    assert_sound(compiling)


@SECONDS_EACH
@for_targets("sm_80", "sm_90", "sm_100", "sm_120", "gfx942")
@pytest.mark.parametrize(
    ("rule", "storage"),
    [("AdamW", storage) for storage in STORAGES]
    + [(rule, LEAN) for rule in ("Adam", "SGD", "Lamb", "Lion", "QAdam")],
    ids=str,
)
def test_every_rule_and_format(compiling, rule, storage):
    options = {"max_grad_norm": 1.0, "max_grad_value": 1.0, "loss_scale": 8.0}
    train(build_stored(rule, storage, "triton", [MATRIX], **options), 1)
    assert_sound(compiling)


@SECONDS_EACH
@for_targets("sm_80", "sm_90", "sm_100", "sm_120", "gfx942")
@pytest.mark.parametrize("bits", WIRE_FORMATS)
def test_compressed_exchange(compiling, bits):
    backend = TritonBackend(compiling, checks=False)
    for program in trace_exchange(WIRE_FORMATS[bits], torch.bfloat16, 2):
        dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.float32}
        tensors = {b.name: torch.zeros(128, dtype=dtypes[b.item_bytes]) for b in program.buffers}
        run_program(backend, program, tensors, (128,))
    assert_sound(compiling)


FUSED = """
import re, sys, torch, leanstep
from support import without_gpu
from leanstep._backends.triton_kernels.launch import TritonBackend
from leanstep._step import binder

CASES = [
    (leanstep.SGD, {"momentum": 0.9}),
    (leanstep.SGD, {"momentum": 0.9, "moments": "int8"}),
    (leanstep.AdamW, {}),
    (leanstep.AdamW, {"moments": "int8"}),
]
for number, (kind, options) in enumerate(CASES):
    counts = set()
    for target in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"):
        with without_gpu.compiling_for(target) as compiling:
            binder.select_backend = lambda *_: TritonBackend(compiling, checks=False)
            weight = torch.zeros(256, 256, requires_grad=True)
            weight.grad = torch.ones_like(weight)
            kind([weight], **options).step()
            code = without_gpu.dump(compiling.named("sweep")[0].asm["cubin"], "-sass")
        assert not re.search("FFMA2|HFMA2(?!.*RZ)", code), (target, kind, options)
        counts.add(len(re.findall("FFMA", code)))
    # The first case divides nothing. In the others, sm_80 to sm_90 have no pairs to fuse.
    assert counts == {0} if number == 0 else len(counts) == 1, (kind, options, counts)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.4.*", "3.5.*", "3.6.*", "3.7.*", "3.8.*", "3.9.*"])
def test_each_release_of_triton_fuses_no_arithmetic_and_gives_the_cpus_bits(version, tmp_path):
    path = installed(tmp_path, f"triton=={version}")
    python("-c", FUSED, path=path)
    emulated = Path(__file__).with_name("test_ptx.py")
    python("-m", "pytest", emulated, "-k", "main_kernels or rounded_correctly", path=path)
