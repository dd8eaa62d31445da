"""A back end that runs the suite's CPU tensors through another device's kernels."""

from dataclasses import replace

import numpy as np
import torch

from leanstep._backends.base import ROW_IDS, Operands
from leanstep._torch.tensors import memory_order


class Mirrored:
    """Each launch copies its tensors to `device`, keeping their alignment, and the results back."""

    def __init__(self, backend, device):
        self.name, self._backend, self._device = backend.name, backend, device

    def prepare(self, program, jobs, device):
        return _Launch(self._backend, self._device, program, jobs)


class _Launch:
    def __init__(self, backend, device, program, jobs):
        self._device, self._program = device, program
        self._launch = backend.prepare(program, replace(jobs, defers_sums=False), device)

    def run(self, operands, scalars):
        program = self._program
        names = {key.name for key in (*program.buffers, *program.variables)}
        names |= {ROW_IDS} & operands.tensors.keys()
        # Jobs may share a tensor, and then must share its copy.
        originals = {id(x): x for name in names for x in operands.tensors[name] if x is not None}
        dense = {key: x for key, x in originals.items() if not x.is_sparse and _is_gapless(x)}
        copies = {key: self._copy(x) for key, x in dense.items()}
        tensors = {name: [copies.get(id(x)) for x in operands.tensors[name]] for name in names}
        addresses = {
            name: np.array([0 if x is None else x.data_ptr() for x in column])
            for name, column in tensors.items()
        }
        self._launch.run(Operands(tensors, addresses), results := scalars.to(self._device))
        scalars.copy_(results)
        for key in (*program.stores, *program.outputs):
            for x in () if isinstance(key, str) else operands.tensors[key.name]:
                if id(x) in copies:
                    _flat(x).copy_(copies[id(x)])

    def _copy(self, tensor):
        flat = _flat(tensor)
        offset = flat.data_ptr() % 16 // flat.element_size()
        return flat.new_empty(offset + len(flat), device=self._device)[offset:].copy_(flat)


def _is_gapless(tensor):
    return tensor.is_contiguous() or memory_order(tensor) is not None


def _flat(tensor):
    """In memory order, and without the version counter, which a kernel would not touch."""
    real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    return real.as_strided((real.numel(),), (1,))
