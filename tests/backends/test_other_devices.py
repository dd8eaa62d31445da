"""The logic for devices that are not here, with fake tensors and stand-ins."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import (
    LEAN,
    MATRIX,
    build_stored,
    make_weights,
    set_gradients,
    train,
    weights_of,
)
from support.ranks import on_ranks
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.optim import ZeroRedundancyOptimizer

import leanstep
from leanstep._backends import eager
from leanstep._backends.base import JobTable, Operands
from leanstep._backends.slices import Slice
from leanstep._step import batch, kinds
from leanstep._torch.devices import LaggingCopy


def lambs_sweeps():
    """Each with the dtypes of its operands."""
    optimizer = build_stored("Lamb", LEAN, "torch", [MATRIX], max_grad_norm=1.0)
    with mock.patch.object(eager, "_Launch", wraps=eager._Launch) as launches:
        train(optimizer, 1)
    (weight,) = weights_of(optimizer)
    tensors = {"weight": weight.detach(), "grad": weight.grad, **optimizer.state[weight]}
    return [call.args[0] for call in launches.call_args_list if call.args[0].buffers], tensors


def test_the_torch_back_end_never_mixes_devices(monkeypatch):
    """Fake tensors hold no values, but refuse operands on two devices as real ones do."""
    device = "meta"
    monkeypatch.setattr(eager, "control_device", lambda _: torch.device("cpu"))  # as on an XPU
    programs, tensors = lambs_sweeps()
    assert len(programs) == 3
    with FakeTensorMode(), mock.patch.dict(eager._OPERATIONS, sqrt=torch.sqrt):
        fakes = {
            name: [torch.empty(x.shape, dtype=x.dtype, device=device if x.dim() else "cpu")]
            for name, x in tensors.items()
        }
        for program in programs:
            jobs = JobTable.of(program, [Slice.whole(MATRIX)])
            scalars = torch.zeros(len(program.all_scalars), dtype=torch.float64)
            eager.TorchBackend().prepare(program, jobs, torch.device(device)).run(
                Operands(fakes, {}), scalars
            )
        with pytest.raises(RuntimeError, match="device"):
            torch.add(scalars[:1], fakes["exp_avg_scale"][0][0, :1])


def test_an_accelerator_gets_slices_that_repay_a_launch():
    limit = eager.slice_elements(torch.device("xpu"), eager._SLICE_ELEMENTS)
    assert len(list(Slice.whole((2**18, 4096)).split(limit))) == 256  # of a billion elements


def test_addresses_that_count_no_bytes_are_not_taken_for_overlaps():
    with FakeTensorMode():
        assert kinds._bytes_claimed(torch.empty(100, device="mps:0")) == 1
    assert kinds._bytes_claimed(torch.empty(100)) == 400


def test_a_stage_without_gradients_reduces_where_its_parameters_are():
    with FakeTensorMode():
        settings = mock.Mock(params=[torch.empty(2, device="cuda:1")])
    assert batch._control_site([], settings).device == torch.device("cuda:1")


def check_stage_without_gradients():
    optimizer = leanstep.SGD(
        make_weights([(4,)]), max_grad_norm=1.0, process_group=dist.group.WORLD
    )
    for stage in (0, 1):
        weights_of(optimizer)[0].grad = torch.ones(4) if dist.get_rank() == stage else None
        optimizer.step()
        assert optimizer.last_step.grad_norm == 2


def test_a_stage_without_gradients_joins_the_reduction():
    on_ranks(2, check_stage_without_gradients)


def check_lagging_counters_under_zero():
    """As on a GPU, no step's counters have arrived by its end."""
    make = partial(leanstep.AdamW, process_group=dist.group.WORLD, loss_scale="dynamic")
    zero = ZeroRedundancyOptimizer(make_weights(), make)
    with mock.patch.object(LaggingCopy, "latest", return_value=None):
        for step, size in enumerate((1.0, torch.inf, torch.inf, 1.0)):
            set_gradients(zero, step, size)
            zero.step()
            seen = zero.optim.loss_scale, zero.optim.skipped_steps
    assert seen == (2.0**14, 2)


def test_zero_does_not_roll_back_a_loss_scale_that_was_looked_at():
    on_ranks(2, check_lagging_counters_under_zero)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a library")
def test_a_preloaded_openmp_runtime_is_the_one_that_kernels_use(tmp_path):
    """A copy of torch's own runtime under another name stands in for Intel's."""
    maps = Path("/proc/self/maps").read_text().split()
    other = shutil.copy(next(word for word in maps if "libgomp" in word), tmp_path / "other.so")
    content = Path(other).read_bytes()
    Path(other).write_bytes(content.replace(b"libgomp", b"libxomp"))  # its name to the linker
    code = (
        "import ctypes; from leanstep._torch.private import native_symbol\n"
        f"address = ctypes.cast(ctypes.CDLL({str(other)!r}).GOMP_parallel, ctypes.c_void_p).value\n"
        "assert native_symbol('GOMP_parallel') == address"
    )
    subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "LD_PRELOAD": str(other)}, check=True
    )
