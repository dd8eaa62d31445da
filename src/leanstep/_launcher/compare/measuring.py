"""The figures that the observer takes of a running script."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._checkpoint.naming import names_in
from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._formats.floats import HALVES
from leanstep._launcher import models
from leanstep._optimizer.base import Optimizer
from leanstep._torch.devices import CPU
from leanstep._torch.private import inner_tensors, tree_leaves

_SAMPLE_SIZE = 4096


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _is_distributed() else int(os.environ.get("RANK", 0))


def ranks_here() -> int:
    """How many processes of the run are on this machine."""
    everywhere = dist.get_world_size() if _is_distributed() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE", everywhere))


def now() -> float:
    """The time, once the GPU has done all that was queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def total(losses: Sequence[Tensor]) -> float | None:
    return sum(float(local_part(loss).real) for loss in losses) if losses else None


def sample(param: Tensor) -> Tensor:
    """The same elements of a weight in every run, or of this rank's shard of it."""
    weight = local_part(param.detach())  # which gives a cast weight's fp32 values
    weight = torch.view_as_real(weight) if weight.is_complex() else weight
    count = weight.numel()
    if count <= _SAMPLE_SIZE:
        places = torch.arange(count, device=CPU)
    else:
        generator = torch.Generator(CPU).manual_seed(0)
        places = torch.randint(count, (_SAMPLE_SIZE,), generator=generator, device=CPU)
    return weight.flatten()[places.to(weight.device)].to(CPU, torch.float64)


def share(param: Tensor) -> float:
    """How many elements of the model each element of this rank's sample stands for."""
    local = local_part(param).numel()
    copies = dist.get_world_size() if _is_distributed() and not is_dtensor(param) else 1
    return max(1, local / _SAMPLE_SIZE) / copies


def names_of(params: Sequence[Tensor]) -> list[str]:
    """A distinct name for each parameter: that in its model, or else its number."""
    found: dict[int, str] = {}
    wanted = set(map(id, params))
    roots = [
        root for root in models.outermost_modules() if wanted & set(map(id, root.parameters()))
    ]
    for root in roots:
        prefix = f"{type(root).__name__}." if len(roots) > 1 else ""
        found = {key: prefix + name for key, name in names_in(root).items()} | found
    names = {key: name for key, name in found.items() if key in wanted}
    uses: Counter[str] = Counter()
    for key, name in names.items():  # in the models' order, which no optimizer's groups change
        uses[name] += 1
        names[key] = name if uses[name] == 1 else f"{name} ({uses[name]})"
    return [names.get(id(param), f"parameter {number}") for number, param in enumerate(params)]


def label(optimizer: Any) -> str:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        return name
    tensors = [tensor for tensor in Optimizer.memory(optimizer).tensors if tensor.moments]
    if not tensors:
        return name
    largest = max(tensors, key=lambda tensor: (tensor.moments != ("fp32",) * 2, tensor.elements))
    formats = ",".join(dict.fromkeys(largest.moments))
    master_bits = optimizer.param_groups[0]["master_bits"]
    return f"{name} {formats}" + (f"/{master_bits}" if _has_halves(optimizer) else "")


def _has_halves(optimizer: Any) -> bool:
    groups = optimizer.param_groups
    return any(param.dtype in HALVES for group in groups for param in group["params"])


def _state_tensors(optimizer: Any) -> Iterator[Tensor]:
    for entry in optimizer.state.values():
        for leaf in tree_leaves(entry):
            if isinstance(leaf, Tensor):
                yield from inner_tensors(leaf)


def state_bytes(optimizers: Iterable[Any]) -> int:
    """The bytes of state in this process. A wrapper may share its optimizer's."""
    distinct = {id(x): x.nbytes for optimizer in optimizers for x in _state_tensors(optimizer)}
    return sum(distinct.values())


def coarsest_bits(optimizers: Iterable[Any]) -> int:
    """The fewest bits in which these optimizers keep or compute the numbers of a step."""
    bits = [32]
    for optimizer in optimizers:
        name = type(optimizer).__name__.lower()
        if "4bit" in name:
            bits.append(4)
        if any("ns_steps" in group for group in optimizer.param_groups) or "muon" in name:
            bits.append(16)
        bits += [8 * x.itemsize for x in _state_tensors(optimizer) if x.numel() > 1]
    return min(bits)


def is_exact(optimizer: Any) -> bool:
    """Whether an optimizer of ours has fp32 moments and no master bits, as torch's would."""
    if not isinstance(optimizer, Optimizer):
        return True
    formats = {name for tensor in Optimizer.memory(optimizer).tensors for name in tensor.moments}
    return formats <= {"fp32", "fp64"} and not _has_halves(optimizer)


def peak_bytes() -> int:
    """The most memory that tensors have taken on a GPU, or else that this process has taken."""
    if torch.cuda.is_initialized():
        peaks = map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))
        if peak := max(peaks):
            return peak
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
