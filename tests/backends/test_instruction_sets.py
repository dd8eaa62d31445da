"""The CPU kernels on other processors than this one."""

import platform
import re

import pytest
import torch
from support.common import (
    STORAGES,
    Storage,
    assert_same_run,
    build_stored,
    gradient,
    train,
    weights_of,
)

from leanstep._algorithms.adam import AdamRule
from leanstep._backends import select_backend
from leanstep._backends.base import Addressing
from leanstep._backends.cpu import threads
from leanstep._backends.cpu.codegen import write_module
from leanstep._backends.cpu.jit import optimized_module
from leanstep._backends.cpu.target import Target, native_target
from leanstep._formats.layout import choose_layout
from leanstep._ir.values import Variable
from leanstep._schedule.control import StepConfig
from leanstep._schedule.rounds import UPDATE, rounds_of
from leanstep._schedule.stages import Action
from leanstep._schedule.trace import KernelSpec
from leanstep._transforms.gradients import GradTransform

ON_X86 = platform.machine() in ("x86_64", "AMD64")
AVX512 = "+avx512f,+avx512bw,+avx512vl,+avx512dq"


@pytest.mark.skipif(not ON_X86, reason="runs x86-64 code")
@pytest.mark.parametrize("features", ["", "+avx2"], ids=["baseline", "avx2"])
@pytest.mark.parametrize("storage", STORAGES[:3] + STORAGES[4:7], ids=str)
def test_older_x86_processors_give_the_same_bits(monkeypatch, features, storage):
    if features not in native_target().features:
        pytest.skip("this processor has no AVX2")
    expected = train(build_stored("AdamW", storage, "torch", max_grad_norm=1e9), 3)
    backend = select_backend("cpu", torch.device("cpu"))
    monkeypatch.setattr(backend, "_target", Target(native_target().triple, "x86-64", features))
    assert_same_run(train(build_stored("AdamW", storage, "cpu", max_grad_norm=1e9), 3), expected)


@pytest.mark.skipif(not ON_X86, reason="runs x86-64 code")
def test_small_matrices_give_the_same_bits_in_fewer_lanes(monkeypatch):
    def run(name):
        shapes = [(11, 3, 3), (21, 80, 3), (9, 7, 7)]
        return train(build_stored("Adafactor", STORAGES[4], name, shapes, scale_parameter=False), 2)

    backend = select_backend("cpu", torch.device("cpu"))
    monkeypatch.setattr(backend, "_target", Target(native_target().triple, "x86-64", ""))
    assert_same_run(run("cpu"), run("torch"))


@pytest.mark.skipif(not ON_X86, reason="runs x86-64 code")
@pytest.mark.parametrize("storage", STORAGES[4:7], ids=str)
def test_vectors_as_wide_as_for_avx512_give_the_same_bits(monkeypatch, storage):
    expected = train(build_stored("AdamW", storage, "torch"), 3)
    backend = select_backend("cpu", torch.device("cpu"))
    monkeypatch.setattr(Target, "lanes", Target("", "", AVX512).lanes)
    monkeypatch.setattr(backend, "_target", Target(native_target().triple, "x86-64-v2", ""))
    assert_same_run(train(build_stored("AdamW", storage, "cpu"), 3), expected)


@pytest.mark.skipif(not ON_X86, reason="runs x86-64 code")
@pytest.mark.parametrize("features", ["+avx2", AVX512, AVX512 + ",+avx512vbmi"])
@pytest.mark.parametrize(
    ("rule", "moments"), [("AdamW", ("int8", "fp16")), ("AdamW", "int4"), ("Lion", "int8")], ids=str
)
def test_every_kind_of_tile_with_and_without_a_spike(monkeypatch, features, rule, moments):
    """Whole blocks, rows that share a vector, rows that end early, and transposed ones."""
    if not {*features.split(",")} <= {*native_target().features.split(",")}:
        pytest.skip("this processor lacks the instructions")
    backend = select_backend("cpu", torch.device("cpu"))
    monkeypatch.setattr(backend, "_target", Target(native_target().triple, "x86-64", features))

    def run(name):
        shapes = [(35, 256), (331, 16), (40, 200), (30, 17, 3, 3)]
        optimizer = build_stored(rule, Storage(torch.bfloat16, moments, 24), name, shapes)
        weights = weights_of(optimizer)
        weights[-1].data = weights[-1].data.to(memory_format=torch.channels_last)
        for step in range(3):
            for weight in weights:
                grad = gradient(weight, step) / 100
                grad.view(-1)[step * 1000 + 777 :: 3001] = 1e12
                weight.grad = torch.empty_like(weight).copy_(grad)
            optimizer.step()
        return optimizer

    assert_same_run(run("cpu"), run("torch"))


@pytest.mark.parametrize(
    "features", [None, "+avx2", AVX512], ids=["this processor", "avx2", "avx512"]
)
@pytest.mark.parametrize(
    ("rule", "storage"),
    [("AdamW", STORAGES[4]), ("Lion", STORAGES[4]), ("AdamW", STORAGES[6]), ("AdamW", STORAGES[8])],
    ids=str,
)
def test_a_guard_acts_wherever_in_a_tile_it_is_needed(monkeypatch, features, rule, storage):
    """Kernels leave guards out until a value needs one, and must then go back for that vector."""
    if features is not None:
        if not {*features.split(",")} <= {*native_target().features.split(",")}:
            pytest.skip("this processor lacks the instructions")
        backend = select_backend("cpu", torch.device("cpu"))
        monkeypatch.setattr(backend, "_target", Target(native_target().triple, "x86-64", features))
    unusual = [torch.inf, -torch.inf, torch.nan, -torch.nan, 1e30, 3e19, 1e-21, 1e-39]

    def run(name):
        optimizer = build_stored(rule, storage, name, [(24, 1024), (1500, 16), (120, 200)])
        for step in range(4):
            for weight in weights_of(optimizer):
                weight.grad = gradient(weight, step) / 100
                flat = weight.grad.view(-1)
                flat[100:500] = 0
                if step == 1:  # each has a tile to itself
                    flat[2100::2333][: len(unusual)] = torch.tensor(unusual)
                if step == 2:  # a zero whose residual is negative would decode as NaN
                    weight.data.view(-1)[1111::3000] = 0
                    weight.data.view(-1)[-1500] = torch.inf
            optimizer.step()
        return optimizer

    assert_same_run(run("cpu"), run("torch"))


@pytest.mark.parametrize("moments", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize(
    ("target", "vector_root"),
    [
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", AVX512), r"vsqrtps\s.*%zmm"),
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fsqrt\s+v\d+\.4s"),
    ],
    ids=["avx512", "aarch64"],
)
def test_kernels_compile_to_vector_code(target, vector_root, moments):
    rule = AdamRule(decays=True, is_l2=False, amsgrad=False, bias_correction=True)
    layout = choose_layout((64, 256), torch.bfloat16, rule, (moments, moments), 24)
    names, count = ("beta1", "beta2", "eps", "weight_decay"), Variable("step", "int64")
    spec = KernelSpec(rule, None, names, (), layout, GradTransform(), torch.bfloat16, count)
    program = rounds_of(spec, StepConfig(None, False, None)).work[UPDATE, Action.SWEEP, ""]
    module, machine = optimized_module(write_module(program, Addressing(), target), target)
    assembly = machine.emit_assembly(module)
    assert re.search(vector_root, assembly)
    # A fused multiply-add rounds once, and would make results depend on the processor.
    assert not re.search(r"vfn?m(add|sub)|\bfml[as]\b|\bfn?m(add|sub)\b", assembly)


def test_plain_threads_stand_in_for_openmp(monkeypatch):
    def run():
        return train(build_stored("Lamb", STORAGES[4], "cpu", shapes=[(700, 300)]), 2)

    expected = run()
    monkeypatch.setattr(threads, "openmp_parallel", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_same_run(run(), expected)
