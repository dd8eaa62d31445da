"""DistributedDataParallel, which leaves no mark on the parameters whose gradients it averages.

So leanstep notes each wrapper as it takes its model. One that was made before leanstep was
imported, or that was copied or unpickled, is noticed at its next forward pass.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_module_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from leanstep._torch.hooks import remove_hooks
from leanstep._torch.modes import untraced
from leanstep._torch.parameters import is_ordinary_parameter
from leanstep._torch.private import ddp_averages
from leanstep._torch.releases import gradient_dtype

_WRAPPERS: weakref.WeakKeyDictionary[DistributedDataParallel, None] = weakref.WeakKeyDictionary()
"""An ordered set, so that all ranks go through the wrappers alike."""
_WATCHES: "weakref.WeakSet[DdpWatch]" = weakref.WeakSet()
_MARK = "leanstep"
_ACCUM_DTYPE = (
    "accum_dtype cannot work under DistributedDataParallel, which reduces gradients in the "
    "weights' dtype. Leave it out, or use fully_shard with a reduce_dtype"
)


def averages_any(params: Sequence[Tensor]) -> bool:
    """Whether a live wrapper averages the gradient of any of these parameters."""
    return bool(wrappers_of(params))


def wrappers_of(params: Sequence[Tensor]) -> list[DistributedDataParallel]:
    """The live wrappers that average the gradient of any of these parameters, oldest first."""
    if not _WRAPPERS:
        return []
    ids = set(map(id, params))
    if not any(ddp_averages(wrapper, ids) for wrapper in _WRAPPERS):
        return []
    gc.collect()  # a wrapper that the user has dropped may still be waiting for the collector
    return [wrapper for wrapper in _WRAPPERS if ddp_averages(wrapper, ids)]


class DdpWatch:
    """Tells one optimizer of the wrappers that appear while it lives.

    Args:
        has_param: A bound method that is true for the optimizer's parameters. It is held weakly.
    """

    def __init__(self, has_param: Callable[[Tensor], object]) -> None:
        self.wrappers_seen = 0
        """When this grows, checks that depend on DDP must be repeated."""
        self.on_wrapper: Callable[[DistributedDataParallel, nn.Module], None] | None = None
        """Called with each new wrapper, which is still being built, and with its model."""
        self._has_param = weakref.WeakMethod(has_param)
        self._forward_hooks: list[RemovableHandle] = []
        weakref.finalize(self, remove_hooks, self._forward_hooks)
        _WATCHES.add(self)

    def look_for_wrapper(self, params: Sequence[Tensor]) -> None:
        """Watch forward passes, if a wrapper that was not noted may have these new parameters.

        A hook on all modules slows them and makes `torch.compile` warn, so it is set only when
        something holds a parameter's gradient accumulator, as DDP does.
        """
        if self._forward_hooks or not (dist.is_available() and dist.is_initialized()):
            return
        trained = (p for p in params if is_ordinary_parameter(p) and p.requires_grad)
        first = next(trained, None)
        if first is None or any(ddp_averages(wrapper, {id(first)}) for wrapper in _WRAPPERS):
            return
        if _is_accumulator_held(first):
            self._forward_hooks.append(register_module_forward_pre_hook(_before_forward))

    def stop_looking(self) -> None:
        """Call it once there are gradients: any wrapper has run its forward pass by then."""
        remove_hooks(self._forward_hooks)

    def notice(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        """Take note that DDP wraps `model`, and refuse gradients that it cannot reduce."""
        self.wrappers_seen += 1
        if self.on_wrapper is not None:
            self.on_wrapper(wrapper, model)
        has_param = self._has_param()
        for param in model.parameters():
            is_wider = param.requires_grad and gradient_dtype(param) != param.dtype
            if is_wider and has_param is not None and has_param(param):
                raise ValueError(_ACCUM_DTYPE)


def _is_accumulator_held(param: Tensor) -> bool:
    """Autograd makes a new accumulator each time, unless something keeps the last one alive."""

    def metadata() -> dict[str, Any]:
        with torch.inference_mode(False), torch.enable_grad():
            return torch.autograd.graph.get_gradient_edge(param).node.metadata  # type: ignore[return-value]

    if param.is_inference():
        return False
    metadata()[_MARK] = True
    return bool(metadata().pop(_MARK, False))


def _note(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    for watch in list(_WATCHES):
        watch.notice(wrapper, model)
    _WRAPPERS[wrapper] = None


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        _note(parent, child)


@untraced
def _before_forward(module: nn.Module, _inputs: object) -> None:
    if isinstance(module, DistributedDataParallel) and module not in _WRAPPERS:
        _note(module, module.module)


register_module_module_registration_hook(_on_submodule)


def refuse_accum_dtype(params: Sequence[Tensor]) -> None:
    """Raise if DDP averages any of `params`, which have an `accum_dtype` it cannot reduce."""
    if averages_any(params):
        raise ValueError(_ACCUM_DTYPE)


def warn_of_gradient_copy(params: Sequence[Tensor]) -> None:
    """Warn if DDP averages any of `params`, since its buckets stay on the device.

    The results are right, but offloading the gradients saves none of that memory.
    """
    if averages_any(params):
        size = sum(param.nbytes for param in params if param.requires_grad)
        warnings.warn(
            f"DDP keeps its own copy of the gradients on the device, so offload_gradients=True "
            f"cannot save those {size:,} bytes; fully_shard keeps none",
            stacklevel=1,
        )
