"""A back end that runs the suite's CPU tensors through another device's kernels."""

from dataclasses import replace

import torch

from leanstep._backends.base import Feed


class Mirrored:
    """Each launch copies its tensors to `device`, keeping their alignment, and the results back."""

    def __init__(self, backend, device):
        self.name, self._backend, self._device = backend.name, backend, device

    def prepare(self, program, jobs, device):
        return _Launch(self._backend, self._device, program, jobs)


class _Launch:
    def __init__(self, backend, device, program, jobs):
        self._backend, self._device, self._program, self._jobs = backend, device, program, jobs

    def run(self, scalars, feed=None):
        used = {buffer.name for buffer in self._program.buffers}
        written = {buffer.name for buffer in self._program.stores}
        jobs, fed, results = [], [], []
        for number, job in enumerate(self._jobs):
            originals = {
                name: job.tensors[name] if name in job.tensors else feed.tensors[number]
                for name in used
            }
            copies = {name: self._copy(tensor) for name, tensor in originals.items()}
            results += [(_flat(originals[name]), copies[name]) for name in written]
            fed += [copies.pop(name) for name in used - job.tensors.keys()]
            row_ids = None if job.row_ids is None else self._copy(job.row_ids)
            jobs.append(replace(job, tensors=copies, row_ids=row_ids))
        launch = self._backend.prepare(self._program, jobs, self._device)
        sums = launch.run(scalars.to(self._device), Feed(fed, [copy.data_ptr() for copy in fed]))
        for original, copy in results:
            original.copy_(copy)
        return None if sums is None else sums.cpu()

    def _copy(self, tensor):
        flat = _flat(tensor)
        offset = flat.data_ptr() % 16 // flat.element_size()
        return flat.new_empty(offset + len(flat), device=self._device)[offset:].copy_(flat)


def _flat(tensor):
    """In memory order, and without the version counter, which a kernel would not touch."""
    real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    return real.as_strided((real.numel(),), (1,))
