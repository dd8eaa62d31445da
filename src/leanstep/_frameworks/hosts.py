"""Refuses what cannot be right inside a host that keeps parameters or gradients its own way."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from leanstep._backward.autograd import is_under_ddp, is_under_grad_scaler
from leanstep._distributed.sharding import is_dtensor
from leanstep._formats.layout import choose_layout
from leanstep._ir.rule import rule_name
from leanstep._ir.state import FACTORED
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.stages import Scope
from leanstep._state.params import ParamInfo
from leanstep._step.kinds import ParamKind
from leanstep._step.settings import Settings
from leanstep._torch.private import DEEPSPEED, FIRST_FSDP, callers_in, flattened_by

_ACCUM_UNDER_DDP = (
    "accum_dtype cannot work under DistributedDataParallel, which reduces gradients in the "
    "weights' dtype. Leave it out, or use fully_shard with a reduce_dtype"
)
_USE_OFFLOAD = "Use offload_gradients=True instead, which saves the same memory"


def refuse_flat_pieces(settings: Settings, indices: list[int], kinds: list[ParamKind]) -> None:
    """The first FSDP and DeepSpeed hand out flat pieces of tensors as if they were whole ones."""
    host = flattened_by([settings.params[index] for index in indices])
    for kind, index in dict(zip(kinds, indices, strict=True)).items() if host else ():
        refuse = _refuse_in_deepspeed if host == DEEPSPEED else _refuse_in_fsdp
        refuse(settings, settings.info(index), kind)


def _refuse_in_deepspeed(settings: Settings, info: ParamInfo, kind: ParamKind) -> None:
    """It joins each group into one tensor, and steps one group at a time, even on a single rank."""
    step, config, rounds = settings.step, info.config, rounds_of(kind.spec, settings.step)
    refused = {
        "loss_scale: set fp16 in its configuration": step.loss_scale,
        "max_grad_norm: set gradient_clipping in its configuration": step.clip_scope is not None,
        "skip_nonfinite": step.checks,
        "a factored moment": FACTORED in config.moments,
        "ema_decay": config.observer,
        "accum_dtype: set grad_accum_dtype in its configuration": config.accum_dtype,
        f"{rule_name(info.rule)}, which needs whole tensors": (
            rounds.tensor_sums or rounds.needs_all or _tells_shapes_apart(info)
        ),
    }
    for what in (what for what, is_used in refused.items() if is_used):
        raise ValueError(
            f"{DEEPSPEED} gives the optimizer flat pieces of whole groups, so it cannot use {what}"
        )


def _refuse_in_fsdp(settings: Settings, info: ParamInfo, kind: ParamKind) -> None:
    config, rounds, observer = (
        settings.step,
        rounds_of(kind.spec, settings.step),
        info.config.observer,
    )
    # By a piece of a fixed size, so that all ranks decide alike.
    typical = choose_layout((1 << 16,), torch.float32, info.rule, info.config.moments, 32, observer)
    if typical.state.blocked or FACTORED in info.config.moments:
        raise ValueError(
            f"{info.name} is a piece that {FIRST_FSDP} cut, which cannot save scaled "
            "moments or other scaled state. Use fully_shard, or unscaled formats, such as 'fp32'"
        )
    needs_whole_tensors = (
        config.clip_scope is Scope.TENSOR
        or ((config.measures or rounds.needs_all) and settings.partition.group is None)
        or rounds.tensor_sums
    )
    if _tells_shapes_apart(info) or (
        needs_whole_tensors and torch.distributed.get_world_size() > 1
    ):
        raise ValueError(
            f"{info.name} is a piece that {FIRST_FSDP} cut, so its norm is not the tensor's, nor "
            "its shape. Use fully_shard; or, for a global norm and skipping, process_group="
        )


def _tells_shapes_apart(info: ParamInfo) -> bool:
    has_lines = any(state.per in ("row", "column") for state in info.rule.state)
    return has_lines or info.config.rule.for_shape((64, 64)) != info.rule


def refuse_ddp_for_accum_dtype(optimizer: object, params: Sequence[Tensor]) -> None:
    """For parameters whose gradients have another dtype, whether DDP wraps them now or later."""
    if is_under_ddp(params):
        raise ValueError(_ACCUM_UNDER_DDP)
    ids = {*map(id, params)}

    def on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
        if isinstance(wrapper, DistributedDataParallel) and model is not None:
            own = (p for p in model.parameters() if id(p) in ids and p.requires_grad)
            if any(p.grad_dtype != p.dtype for p in own):
                raise ValueError(_ACCUM_UNDER_DDP)

    weakref.finalize(optimizer, register_module_module_registration_hook(on_wrapping).remove)


def refuse_late_averaging(settings: Settings) -> None:
    host = "ZeRO" if settings.partition.whole_groups() else flattened_by(settings.params[:1])
    if host := host or ("DDP" if is_under_ddp(settings.params) else None):
        raise RuntimeError(
            f"step_in_backward cannot work under {host}, which averages gradients over the ranks "
            "after they would have been applied. Use fully_shard, or ordinary steps"
        )


def check_step_in_backward(settings: Settings, roots: set[Node], knows_micro_batches: bool) -> None:
    """In the first hook of a backward pass that began at `roots`, before any weight changes."""
    refuse_late_averaging(settings)
    if is_under_grad_scaler(roots):
        raise RuntimeError(
            "step_in_backward cannot work with a GradScaler, which unscales and checks gradients "
            f"after backward(). {_USE_OFFLOAD}"
        )
    for trainer in callers_in("transformers.trainer", "train", in_all_threads=True):
        refuse_trainer_in_backward(trainer.args, knows_micro_batches)
    for trainer in callers_in(("lightning.", "pytorch_lightning."), "fit", in_all_threads=True):
        _refuse_recipe(trainer.gradient_clip_val, trainer.accumulate_grad_batches > 1)
    _warn_of_hsdp("step_in_backward", settings.params)


def refuse_trainer_in_backward(args: Any, knows_micro_batches: bool = False) -> None:
    accumulates = getattr(args, "gradient_accumulation_steps", 1) > 1
    _refuse_recipe(args.max_grad_norm, accumulates and not knows_micro_batches)


def _refuse_recipe(limit: float | None, accumulates: bool) -> None:
    if accumulates or 0 < (limit or 0) < math.inf:
        raise ValueError(
            f"the trainer {'accumulates gradients' if accumulates else f'clips at {limit}'}, but "
            f"step_in_backward applies each gradient as it arrives. {_USE_OFFLOAD}"
        )


def check_gradient_offload(params: Sequence[Tensor]) -> None:
    """In the first hook. A wrapper with its own copy of the gradients still gives right ones."""
    if host := flattened_by(params):
        raise ValueError(
            f"{host} keeps gradients in flat buffers of its own, so offload_gradients=True cannot "
            "move them. Use fully_shard, or leave the option out"
        )
    if is_under_ddp(params):
        size = sum(param.nbytes for param in params if param.requires_grad)
        warnings.warn(
            f"DDP keeps its own copy of the gradients on the device, so offload_gradients=True "
            f"cannot save those {size:,} bytes; fully_shard keeps none",
            stacklevel=1,
        )
    _warn_of_hsdp("offload_gradients=True", params)


def _warn_of_hsdp(option: str, params: Sequence[Tensor]) -> None:
    sharded = (p for p in params if is_dtensor(p) and p.device_mesh.ndim > 1)
    if callers_in("torch.distributed.fsdp.") and any(
        p.placements[0].is_replicate() for p in sharded
    ):
        warnings.warn(
            f"HSDP keeps each shard's gradient on the device until backward() ends, so {option} "
            "cannot lower that peak; fully_shard over a 1-D mesh keeps none",
            stacklevel=1,
        )
