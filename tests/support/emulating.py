"""Makes backend="triton" compile its kernels for a GPU, and run their PTX in the emulator."""

import re
from contextlib import contextmanager
from functools import cache
from itertools import chain
from unittest import mock

import torch

import leanstep
from leanstep import _backends
from leanstep._backends.triton_kernels import launch, runtime
from support.ptx_emulator import Kernel, Schedule
from support.without_gpu import Compiling, compiling_for

_built = cache(Kernel)


class Emulating(Compiling):
    """Each launch takes another schedule than that kernel's last. `edit` changes a sweep's PTX."""

    def __init__(self, edit):
        super().__init__()
        self.operands, self.counts, self._edit = [], {"events": 0, "warps": 0}, edit

    def kernel(self, name, source):
        compiled, count = runtime.Compiled.kernel(self, name, source), 0

        def run(grid, *arguments, **tiles):
            nonlocal count
            compiled(grid, *arguments, **tiles)
            binary, count = compiled.binary, count + 1
            text = self._edit(binary.asm["ptx"]) if name == "sweep" else binary.asm["ptx"]
            kernel = _built(text, binary.metadata.shared)
            tensors = [*self.operands, *filter(torch.is_tensor, arguments)]
            before = {key: kernel.count(key) for key in self.counts}
            kernel.run(
                grid,
                [x.data_ptr() if torch.is_tensor(x) else x for x in arguments],
                [(x.data_ptr(), x.nbytes) for x in tensors],
                Schedule(is_reversed=count % 2 == 0, is_rough=True, seed=count),
            )
            for key in self.counts if name == "sweep" else ():
                self.counts[key] += kernel.count(key) - before[key]

        return run


@contextmanager
def emulating(target="sm_90", edit=str, checks=True):
    """With `checks`, kernels take their trial on scratch tensors first, as on a GPU."""
    emulator, run = Emulating(edit), launch._Launch.run

    def run_knowing_operands(self, operands, scalars):
        given = filter(torch.is_tensor, chain(*operands.tensors.values()))
        emulator.operands = [x for x in given if x.layout == torch.strided]
        return run(self, operands, scalars)

    backend = launch.TritonBackend(emulator, checks=checks)
    _backends.select_backend.cache_clear()
    with (
        mock.patch.dict(_backends._LOADERS, triton=lambda device: backend),
        mock.patch.object(launch._Launch, "run", run_knowing_operands),
        mock.patch.object(runtime, "_REGISTERS", ()),  # a limit changes nothing else in the PTX
        compiling_for(target),
    ):
        try:
            yield emulator
        finally:
            _backends.select_backend.cache_clear()


def replacing(pattern, replacement):
    return lambda ptx: re.sub(pattern, replacement, ptx)


def share_on_long_path(gradients, dtype=torch.bfloat16, **options):
    """Of the warps in AdamW's steps on these gradients, those that divide or root the long way."""
    counted = replacing(r"(?=(div|sqrt)\.rn\.f32 y0,)", "pmevent 0; ")
    weight = torch.ones_like(gradients[0], dtype=dtype, requires_grad=True)
    with emulating(edit=counted, checks=False) as emulator:
        optimizer = leanstep.AdamW([weight], backend="triton", **options)
        for gradient in gradients:
            weight.grad = gradient.to(dtype)
            optimizer.step()
    return emulator.counts["events"] / emulator.counts["warps"]
