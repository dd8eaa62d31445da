"""Notices when FSDP is told not to reduce a micro-batch's gradients.

FSDP then keeps them whole on every device, where no hook of ours sees them, and so they cannot be
offloaded. Trainer asks for that whenever it accumulates.
"""

import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from leanstep._distributed.sharding import has_dtensors
from leanstep._torch.modes import untraced
from leanstep._torch.private import (
    callers_in,
    fsdp_defers_reduction,
    fsdp_holds_whole_gradients,
    fsdp_modules_of,
)


class SyncWatch:
    """Its hooks stay on FSDP's modules for as long as it lives."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)

    def watch_only(self, params: Sequence[Tensor]) -> None:
        _remove(self._hooks)
        if has_dtensors(params):
            check = _Check(modules := fsdp_modules_of(params))
            self._hooks += [module.register_forward_pre_hook(check) for module in modules]


class _Check:
    """The hook that runs before each module's forward pass."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._has_warned = weakref.WeakSet(modules), False

    @untraced
    def __call__(self, module: nn.Module, _inputs: object) -> None:
        if fsdp_defers_reduction(module) and callers_in("transformers.trainer", "train"):
            for each in self._modules:  # as Trainer's own `sync_each_batch` would have it
                each.set_requires_gradient_sync(True, recurse=False)  # type: ignore[operator]
        elif not self._has_warned and fsdp_holds_whole_gradients(module):
            self._has_warned = True
            warnings.warn(
                "FSDP keeps whole gradients on every device while their sync is off, so "
                "offload_gradients=True cannot save that memory. Reduce every micro-batch: leave "
                "out no_sync() and set_requires_gradient_sync(False), or set Accelerate's "
                "sync_each_batch=True",
                stacklevel=1,
            )


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
