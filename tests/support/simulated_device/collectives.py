"""Collectives on the simulated devices. gloo carries them, whichever back end was asked for."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.utils._pytree import tree_leaves, tree_map

from support.simulated_device import timeline
from support.simulated_device.memory import below_autograd, on_cpu, region_of
from support.simulated_device.streams import current_stream

_OPERATIONS = (
    *("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_"),
    *("alltoall_base_", "gather_", "scatter_", "allgather_into_tensor_coalesced_", "barrier"),
)
# Replacing the CPU's kernels would catch more, but deadlocks with gloo's threads over the GIL.
_REFUSE_CPU_TENSORS = {
    dist: ("all_reduce", "all_to_all_single", "broadcast"),
    functional: ("all_reduce", "all_gather_tensor", "all_gather_single"),
}


class _World:
    has_only_nccl = False


def install(library):
    for name in _OPERATIONS:
        kernel = _on_the_cpu(getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "CUDA", allow_override=True)
    for module, names in _REFUSE_CPU_TENSORS.items():
        for name in names:
            if hasattr(module, name):
                setattr(module, name, _as_with_nccl(getattr(module, name)))
    start = dist.init_process_group

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        _World.has_only_nccl = backend == "nccl"
        start("gloo", *args, **kwargs)

    dist.init_process_group = init_process_group
    dist.ProcessGroup._device_types = property(lambda _: list(map(torch.device, _device_types())))
    dist.distributed_c10d._get_object_coll_device = lambda *_: _device_types()[0]
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer needs a real driver


def _device_types():
    return ["cuda"] if _World.has_only_nccl else ["cpu", "cuda"]


def _as_with_nccl(function):
    def checked(tensor, *args, **kwargs):
        if _World.has_only_nccl and tensor.is_cpu:
            raise RuntimeError("No backend type associated with device type cpu")
        return function(tensor, *args, **kwargs)

    return checked


def _on_the_cpu(op):
    """The collective ends before its call returns. Its first tensor is the one that it writes."""

    def run(*args, **kwargs):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        with below_autograd():
            aliases, regions = {id(x): on_cpu(x) for x in tensors}, list(map(region_of, tensors))
            stream = current_stream(tensors[0].device)
            timeline.record(stream, "collective", op.name(), regions, regions[:1])
            result = op(*tree_map(lambda x: aliases.get(id(x), x), args), **kwargs)
            work = result[-1] if isinstance(result, tuple) else result
            if work is not None:
                dist.Work.unbox(work).wait()
        originals = {id(aliases[id(x)]): x for x in tensors}
        return tree_map(lambda x: originals.get(id(x), x), result)

    return run
