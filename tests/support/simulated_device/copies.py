"""Copies to, from and between the simulated devices."""

import torch

from support.simulated_device import timeline
from support.simulated_device.memory import (
    CPU,
    REGISTERED,
    below_autograd,
    on_cpu,
    region_of,
    with_parts,
)
from support.simulated_device.streams import Modes, current_stream


def copy_(target, source, non_blocking=False):
    with below_autograd():
        if source.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if target.is_meta or not target.numel():
            return target
        if target.is_cuda and source.is_cuda:
            _between_devices(target, source)
        else:
            _over_the_link(target, source, non_blocking)
        return target


def to_copy(
    x, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None
):
    with below_autograd():
        if x.is_sparse:
            return with_parts(
                x,
                lambda part: part.to(
                    device, dtype if part.is_floating_point() else None, copy=True
                ),
            )
        memory_format = memory_format or torch.preserve_format
        new = torch.empty_like(x, dtype=dtype, device=device, memory_format=memory_format)
        if non_blocking and new.device == CPU:
            new = new.pin_memory()
        return copy_(new, x, non_blocking)


def _between_devices(target, source):
    into, values = on_cpu(target), on_cpu(source)
    reads, writes = [region_of(source)], [region_of(target)]

    def work(stream):
        timeline.record(stream, "kernel", "copy_", reads, writes)
        into.copy_(values)

    stream, receiving = current_stream(source.device), current_stream(target.device)
    stream.wait_stream(receiving)
    stream.submit(work)
    receiving.wait_stream(stream)


def _over_the_link(target, source, non_blocking):
    """Copies of registered memory are "upload" and "download". Others have "small" before that."""
    goes_up = target.is_cuda
    host, there = (source, target) if goes_up else (target, source)
    into, values = on_cpu(target), on_cpu(source)
    reads, writes, pinned = [region_of(source)], [region_of(target)], region_of(host)
    is_async, size = non_blocking and pinned is not None, host.nbytes
    if Modes.capturing_graph is not None and not is_async:
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
    kind = "upload" if goes_up else "download"
    if pinned is None or pinned.block not in REGISTERED:
        kind = f"small {kind}"
    elif pinned.stop > pinned.block + REGISTERED[pinned.block]:
        raise RuntimeError("CUDA error: a copy reaches past the memory that was registered")

    def work(stream):
        timeline.record(stream, kind, kind, reads, writes, size)
        timeline.COUNTS["bytes of block", pinned and pinned.block] += size
        if is_async and not goes_up:
            timeline.copy_late(stream, pinned.block, into, values.clone())
            return
        if pinned is not None:
            timeline.land_copies(pinned.block, stream.moment)
        into.copy_(values)

    stream = current_stream(there.device)
    stream.submit(work)
    # The driver stages an upload of pageable memory, and so need not wait for it.
    if not is_async and not (goes_up and non_blocking):
        stream.synchronize()
