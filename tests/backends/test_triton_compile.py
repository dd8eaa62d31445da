"""The kernels compile for GPUs that are not here, into the instructions that they are meant to be.

Only Triton's driver is a stand-in: a step goes the whole way to the launch.
"""

import contextlib
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support import (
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

from leanstep._qadam.programs import trace_exchange
from leanstep._qadam.wire import WIRE_FORMATS

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from leanstep._backends.triton_kernels import runtime  # noqa: E402
from leanstep._backends.triton_kernels.launch import TritonBackend  # noqa: E402

CPU = torch.device("cpu")
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SECONDS_EACH = pytest.mark.slow(reason="each kernel takes seconds to compile")
INT4 = Storage(torch.float32, "int4")


class Compiling(runtime.Compiled):
    """Keeps each distinct binary that would have been launched."""

    def __init__(self):
        self.binaries = {}

    def active(self):
        return contextlib.nullcontext()

    def kernel(self, name, source):
        launch = super().kernel(name, source)
        return lambda *args, **tiles: self.binaries.setdefault(launch(*args, **tiles), name)

    def named(self, name):
        return [binary for binary, its_name in self.binaries.items() if its_name == name]


def stand_in_driver(name):
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        load_binary=lambda *args: (object(), object(), 0, 0, 1024),
        unload_module=lambda module: None,
    )
    return SimpleNamespace(
        utils=utils,
        get_current_target=lambda: TARGETS[name],
        get_current_device=lambda: name,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *args: None,
    )


@pytest.fixture
def compiling(request, monkeypatch, use_backend):
    """Makes backend="triton" compile for the target that is the parameter, and run nothing."""
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in_driver(request.param))
    compiling = Compiling()
    use_backend(TritonBackend(compiling, checks=False))
    yield compiling
    for binary in compiling.binaries:
        binary.module = None  # or it would later be handed to the real driver, to be unloaded


def for_targets(*names):
    return pytest.mark.parametrize("compiling", names, indirect=True)


def resource_usage(binary, folder):
    (path := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}


def assert_sound(compiling, folder):
    """No kernel spills, and no sweep has arithmetic that would round unlike the CPU's."""
    assert compiling.named("sweep")
    for binary, name in compiling.binaries.items():
        if "ptx" in binary.asm:
            usage = resource_usage(binary, folder)
            assert usage["STACK"] == usage["LOCAL"] == 0
            inexact = re.findall(r"\b(?:fma|\w+\.approx|div\.full)\.\S+|\S+\.ftz\S*", ptx(binary))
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
        (LEAN, [8, 8, 8, 16, 16], [8, 8, 8, 16]),  # eight elements, of one byte or two
    ],
    ids=["fp32", "lean"],
)
def test_aligned_chunks_move_whole_vectors(compiling, tmp_path, storage, loads, stores):
    train(build_stored("AdamW", storage, "triton", [MATRIX], max_grad_norm=1.0), 1)
    statistics, update = compiling.named("sweep")
    assert set(vector_bytes(statistics, "ld")) == {16}
    assert (vector_bytes(update, "ld"), vector_bytes(update, "st")) == (loads, stores)
    assert resource_usage(update, tmp_path)["REG"] <= 128  # so that 16 warps fit a multiprocessor
    assert_sound(compiling, tmp_path)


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
def test_other_targets(compiling, tmp_path):
    train(build_stored("AdamW", LEAN, "triton", [MATRIX], max_grad_norm=1.0), 1)
    assert_sound(compiling, tmp_path)


@for_targets("sm_90")
def test_packed_codes_in_listed_rows(compiling, tmp_path):
    optimizer = build_stored("Adam", INT4, "triton", [MATRIX], lazy=True)
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight).to_sparse(1)
    optimizer.step()
    assert_sound(compiling, tmp_path)


@SECONDS_EACH
@for_targets(*TARGETS)
@pytest.mark.parametrize(
    ("rule", "storage"),
    [("AdamW", storage) for storage in STORAGES]
    + [(rule, LEAN) for rule in ("Adam", "SGD", "Lamb", "Lion", "QAdam")],
    ids=str,
)
def test_every_rule_and_format(compiling, tmp_path, rule, storage):
    options = {"max_grad_norm": 1.0, "max_grad_value": 1.0, "loss_scale": 8.0}
    train(build_stored(rule, storage, "triton", [MATRIX], **options), 1)
    assert_sound(compiling, tmp_path)


@SECONDS_EACH
@for_targets(*TARGETS)
@pytest.mark.parametrize("bits", WIRE_FORMATS)
def test_compressed_exchange(compiling, tmp_path, bits):
    backend = TritonBackend(compiling, checks=False)
    for program in trace_exchange(WIRE_FORMATS[bits], torch.bfloat16, 2):
        dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.float32}
        tensors = {b.name: torch.zeros(128, dtype=dtypes[b.item_bytes]) for b in program.buffers}
        run_program(backend, program, tensors, (128,))
    assert_sound(compiling, tmp_path)
