"""FSDP: ``fully_shard``, and the first kind, which hands out flat pieces as if they were whole."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from leanstep._distributed.sharding import has_dtensors, is_dtensor
from leanstep._formats.layout import choose_layout
from leanstep._frameworks import stack, trainer
from leanstep._ir.state import FACTORED
from leanstep._schedule.stages import Scope
from leanstep._torch.hooks import remove_hooks
from leanstep._torch.modes import untraced
from leanstep._torch.private import (
    fsdp_defers_reduction,
    fsdp_holds_whole_gradients,
    fsdp_modules_of,
)

if TYPE_CHECKING:
    from leanstep._schedule.rounds import Rounds
    from leanstep._state.params import ParamInfo
    from leanstep._step.settings import Settings

FIRST_KIND = "FullyShardedDataParallel"
_TYPICAL_PIECE = (1 << 16,)


def refuse_piece(settings: Settings, info: ParamInfo, rounds: Rounds) -> None:
    """Raise for any option that would be wrong on a flat piece of the first FSDP."""
    step, config = settings.step, info.config
    # The layout is that of a piece of a fixed size, so that all ranks decide alike.
    layout = choose_layout(
        _TYPICAL_PIECE, torch.float32, info.rule, config.moments, 32, config.observer
    )
    if layout.state.blocked or FACTORED in config.moments:
        raise ValueError(
            f"{info.name} is a piece that {FIRST_KIND} cut, which cannot save scaled "
            "moments or other scaled state. Use fully_shard, or unscaled formats, such as 'fp32'"
        )
    needs_other_ranks = (
        step.clip_scope is Scope.TENSOR
        or ((step.measures or rounds.needs_all_tensors) and settings.partition.group is None)
        or rounds.tensor_sums
    )
    if info.rule_depends_on_shape or (needs_other_ranks and torch.distributed.get_world_size() > 1):
        raise ValueError(
            f"{info.name} is a piece that {FIRST_KIND} cut, so its norm is not the tensor's, nor "
            "its shape. Use fully_shard; or, for a global norm and skipping, process_group="
        )


def warn_of_hsdp(option: str, params: Sequence[Tensor]) -> None:
    """Call it in a gradient hook. HSDP gives right results, but `option` saves no memory there."""
    is_replicated = any(
        is_dtensor(param) and param.device_mesh.ndim > 1 and param.placements[0].is_replicate()
        for param in params
    )
    if is_replicated and stack.is_running("torch.distributed.fsdp."):
        warnings.warn(
            f"HSDP keeps each shard's gradient on the device until backward() ends, so {option} "
            "cannot lower that peak; fully_shard over a 1-D mesh keeps none",
            stacklevel=1,
        )


class SyncWatch:
    """Notices when FSDP is told not to reduce a micro-batch's gradients.

    FSDP then keeps them whole on every device, where no hook of ours sees them, and so they cannot
    be offloaded. Trainer asks for that whenever it accumulates. The watch's hooks stay on FSDP's
    modules for as long as it lives.
    """

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, remove_hooks, self._hooks)

    def watch_only(self, params: Sequence[Tensor]) -> None:
        remove_hooks(self._hooks)
        if has_dtensors(params):
            modules = fsdp_modules_of(params)
            check = _SyncCheck(modules)
            self._hooks += [module.register_forward_pre_hook(check) for module in modules]


class _SyncCheck:
    """The hook that runs before each module's forward pass."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = weakref.WeakSet(modules)
        self._has_warned = False

    @untraced
    def __call__(self, module: nn.Module, _inputs: object) -> None:
        if fsdp_defers_reduction(module) and trainer.is_training():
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
