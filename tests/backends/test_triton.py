"""What is particular to the triton back end. The rest of the suite takes it as any other."""

import subprocess
import sys
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    RULES,
    STORAGES,
    assert_same_bits,
    assert_same_run,
    build_stored,
    normal,
    run_program,
    train,
    unchanged,
    weights_of,
)
from support.mirrored import Mirrored

import leanstep
from leanstep import _backends
from leanstep._algorithms.qadam.programs import trace_exchange, trace_settling
from leanstep._algorithms.qadam.wire import WIRE_FORMATS
from leanstep._backends import select_backend
from leanstep._backends.base import UnavailableError
from leanstep._backends.eager import TorchBackend
from leanstep._ir.program import Program
from leanstep._ir.values import Buffer, Storage, Type, block_max, block_sum, element_index

triton = pytest.importorskip("triton")

from leanstep._backends.triton_kernels import expressions, launch, source, walk  # noqa: E402
from leanstep._backends.triton_kernels.launch import TritonBackend  # noqa: E402
from leanstep._backends.triton_kernels.runtime import Compiled, Interpreted  # noqa: E402

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class AsOnGpu(Interpreted):
    """The small tiles and chunks of a GPU, whose loops one big tile never repeats."""

    chunk, tiles = Compiled.chunk, Compiled.tiles


class Counting(Interpreted):
    def __init__(self):
        self.launches = Counter()

    def kernel(self, name, source):
        run = super().kernel(name, source)
        return lambda *args, **tiles: (self.launches.update([name]), run(*args, **tiles))


def test_with_the_tiles_and_chunks_of_a_gpu(use_backend):
    use_backend(TritonBackend(AsOnGpu(), checks=False))
    shapes = [(5, 1800), (33, 130)]
    runs = (build_stored("Lamb", LEAN, b, shapes, max_grad_norm=1.0) for b in ("triton", "torch"))
    assert_same_run(*(train(optimizer, 1) for optimizer in runs))


def test_one_launch_a_pass_however_many_tensors(use_backend):
    use_backend(TritonBackend(runtime := Counting(), checks=False))
    optimizer = build_stored("Lamb", PLAIN, "triton", [(3,), (4, 8)] * 4, max_grad_norm=1.0)
    weights_of(optimizer)[0].data = torch.ones(4)[1:]  # not aligned
    train(optimizer, 1)
    assert runtime.launches == {"sweep": 3, "uniforms": 4, "add_chunks": 2}


def test_more_tensors_than_one_program_of_the_prologue_takes(interpreter):
    shapes = [(0,)] * source.JOBS_PER_PROGRAM + [(5,), (3,)]
    ratios = [1 + n / 100 for n in range(len(shapes))]
    runs = (build_stored("AdamW", PLAIN, b, shapes, lr_ratio=ratios) for b in ("triton", "torch"))
    assert_same_run(*(train(optimizer, 2) for optimizer in runs))


def test_sums_over_more_chunks_than_one_tile_holds(interpreter):
    chunk_sums = torch.arange(2 * 3000, dtype=torch.float64).view(-1, 2)
    sums = torch.empty(3, 2, dtype=torch.float64)
    add_chunks = Interpreted().kernel("add_chunks", source.ADD_CHUNKS)
    tables = torch.tensor([0, 2500, 2500, 3000]), torch.arange(6)
    add_chunks((3, 2), chunk_sums, *tables, sums, 0)
    added = [part.sum(0).tolist() for part in chunk_sums.split([2500, 0, 500])]
    assert sums.tolist() == added
    add_chunks((3, 2), chunk_sums, *tables, sums, 0b10)
    assert sums.tolist() == [[added[0][0], 4999], [0, 0], [added[2][0], 5999]]


@pytest.mark.parametrize("storage", [Storage.U1, Storage.U4], ids=["1 bit", "4 bits"])
@pytest.mark.parametrize("row_length", [5, 132, 264])
def test_packed_fields_start_at_the_lowest_bit(interpreter, storage, row_length):
    packed, plain = Buffer("packed", storage), Buffer("plain", Storage.F32)
    swap = Program({packed: plain.load().to(Type.I32), plain: packed.load().to(Type.F32)})
    count, largest = packed.elements_per_item, 2**storage.bits - 1
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(largest + 1, (3, row_length), generator=generator)
    tensors = {"plain": values.float(), "packed": torch.full((3, packed.width(row_length)), 255)}
    tensors["packed"] = tensors["packed"].byte()
    run = partial(run_program, select_backend("triton", CPU), swap, tensors, (3, row_length))

    run()
    assert (tensors["plain"] == largest).all()
    assert tensors["packed"].tolist() == [
        [
            sum(x << storage.bits * i for i, x in enumerate(item.tolist()))
            for item in row.split(count)
        ]
        for row in values
    ]
    run()
    assert torch.equal(tensors["plain"], values.float())


def test_reductions_that_feed_each_other(interpreter):
    x, total = Buffer("x", Storage.I16), Buffer("total", Storage.I16, per_block=True)
    below = block_max(x.load()) - x.load()
    last = block_sum((below < block_max(below) >> 1).to(Type.I32)) + total.load()
    program = Program({x: below + last, total: last})

    def run(backend):
        tensors = {"x": (normal((3, 200), 0) * 50 - 500).short(), "total": torch.ones(3, 2).short()}
        run_program(backend, program, tensors, (3, 200))
        return tensors

    assert_same_bits(run(select_backend("triton", CPU)), run(TorchBackend()))


@pytest.mark.parametrize(
    ("rows", "row_length"), [(1, 2**32 + 257), (2**20 + 1, 4096), (2**20 + 1, 4099)]
)
def test_offsets_past_32_bits(interpreter, monkeypatch, rows, row_length):
    """Only the last chunk runs, so hardly any of the memory is ever touched."""

    class LastChunk(launch.Tables):
        def __init__(self, *args):
            super().__init__(*args)
            self.chunks = self.chunks[-1:]

    monkeypatch.setattr(launch, "Tables", LastChunk)
    memory = torch.empty(rows * row_length, dtype=torch.uint8)
    memory[-200:] = 0
    marked = Buffer("marked", Storage.U8)
    program = Program({marked: marked.load() + element_index()})
    run_program(select_backend("triton", CPU), program, {"marked": memory}, (rows, row_length))
    assert memory[-200:].tolist() == [i % 256 for i in range(len(memory) - 200, len(memory))]


def test_the_suite_can_run_through_copies_on_another_device(use_backend):
    use_backend(Mirrored(TritonBackend(Interpreted(), checks=False), CPU))
    runs = (build_stored("AdamW", LEAN, b, max_grad_norm=1.0) for b in ("triton", "torch"))
    assert_same_run(*(train(optimizer, 2) for optimizer in runs))


# The trial of each new kernel


def checking():
    return TritonBackend(Interpreted(), checks=True)


@pytest.mark.parametrize(
    ("rule", "storage"),
    [
        pytest.param(
            rule,
            storage,
            marks=[] if (rule, storage) == ("Lamb", LEAN) else pytest.mark.slow(reason="many"),
            id=f"{rule}-{storage}",
        )
        for rule in [*RULES, "QAdam"]
        for storage in STORAGES
    ],
)
def test_sound_kernels_pass_their_trial(use_backend, rule, storage):
    use_backend(checking())
    options = {"max_grad_norm": 1.0, "max_grad_value": 2.0, "loss_scale": 4.0}
    runs = [
        train(build_stored(rule, storage, b, [MATRIX], **options), 1) for b in ("triton", "cpu")
    ]
    torch.testing.assert_close(*map(weights_of, runs), rtol=1e-12, atol=1e-12)


def test_kernels_with_factors_and_an_average_pass_their_trial(use_backend):
    use_backend(checking())
    storage, options = (
        LEAN._replace(moments=("int4", "factored")),
        {"ema_decay": 0.9, "ema_format": "fp16"},
    )
    runs = [
        train(build_stored("Adam", storage, b, [MATRIX], weight_decay=0.1, **options), 2)
        for b in ("triton", "cpu")
    ]
    torch.testing.assert_close(*map(weights_of, runs), rtol=0, atol=0)


@pytest.mark.parametrize("bits", WIRE_FORMATS)
def test_kernels_of_the_compressed_exchange_pass_their_trial(bits):
    for program in (
        *trace_exchange(WIRE_FORMATS[bits], torch.float32, 3),
        trace_settling(True, True),
    ):
        tensors = {buffer.name: _empty(buffer) for buffer in program.buffers}
        run_program(checking(), program, tensors, (0,))  # raises if the bits differ


def _empty(buffer):
    return torch.empty(
        0, dtype={1: torch.uint8, 2: torch.int16, 4: torch.float32}[buffer.item_bytes]
    )


def inexact_division(monkeypatch):
    monkeypatch.setitem(expressions._F32, "div", "{} * (1.0 / {})")


def no_compiler(monkeypatch):
    def fail(*args):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(Interpreted, "kernel", fail)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(inexact_division, "differs from the torch"), (no_compiler, "Failed to find C compiler")],
)
def test_a_faulty_kernel_never_sees_the_weights(use_backend, monkeypatch, fault, reason):
    fault(monkeypatch)
    use_backend(checking())
    forced = build_stored("AdamW", PLAIN, "triton")
    with unchanged(forced), pytest.raises(UnavailableError, match=reason):
        train(forced, 1)

    monkeypatch.setitem(_backends._FUSED_BACKEND, "cpu", "triton")
    with pytest.warns(RuntimeWarning, match=f"slower 'torch' back end.*{reason}") as caught:
        automatic = train(build_stored("AdamW", LEAN, "auto"), 2)
    assert len(caught) == 1
    assert_same_run(automatic, train(build_stored("AdamW", LEAN, "torch"), 2))


def test_the_trial_covers_chunks_that_must_not_take_vectors(use_backend, monkeypatch):
    monkeypatch.setattr(walk.Walk, "is_aligned", lambda self: "count >= 0")
    use_backend(checking())
    with pytest.raises(UnavailableError, match="differs"):
        train(build_stored("SGD", PLAIN, "triton"), 1)


# Choosing the back end


def test_a_gpu_gets_checked_kernels(fresh_backends):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert select_backend("auto", GPU).name == "triton"
    assert select_backend("triton", GPU)._checks


def test_without_triton_a_gpu_gets_the_torch_back_end(fresh_backends, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("launch", "runtime"):
        monkeypatch.delitem(sys.modules, f"leanstep._backends.triton_kernels.{name}")
    with pytest.warns(RuntimeWarning, match="Triton cannot be loaded") as caught:
        assert [select_backend("auto", GPU).name for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1


def test_an_old_triton_is_refused(fresh_backends, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.3.1+git0123")
    with pytest.raises(RuntimeError, match=r"needs Triton 3\.4 or newer, not 3\.3\.1"):
        select_backend("triton", GPU)


def test_other_accelerators_are_refused(fresh_backends):
    with pytest.raises(RuntimeError, match="CUDA and ROCm tensors only"):
        select_backend("triton", torch.device("mps"))


def test_cpu_tensors_need_the_interpreter(fresh_backends, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="only under TRITON_INTERPRET=1"):
        train(leanstep.SGD([torch.ones(3, requires_grad=True)], backend="triton"), 1)


def test_a_cpu_step_does_not_need_triton():
    code = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, leanstep\n"
        "w = torch.ones(3, requires_grad=True); w.grad = torch.ones(3)\n"
        "leanstep.SGD([w], lr=0.25).step(); print(w.tolist())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "[0.75, 0.75, 0.75]", result.stderr
