"""The questions that the core puts to all frameworks at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from leanstep._frameworks import ddp, deepspeed, fsdp, lightning, trainer
from leanstep._schedule.rounds import rounds_of
from leanstep._torch.private import is_fsdp_piece, joins_weights, shapes_before_fsdp

if TYPE_CHECKING:
    from leanstep._step.kinds import ParamKind
    from leanstep._step.settings import Settings


def flattened_by(params: Sequence[Tensor]) -> str | None:
    """The name of the framework whose flat pieces these are. They look like whole tensors."""
    if any(map(is_fsdp_piece, params)):
        return fsdp.FIRST_KIND
    return deepspeed.NAME if deepspeed.has_flattened(params) else None


def whole_shapes(model: nn.Module) -> dict[Tensor, Sequence[int]]:
    """The shape that each parameter has in the forward pass, whatever was done to it since."""
    shapes: dict[Tensor, Sequence[int]] = {}
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name!r} has no shape to be grouped by yet; run one forward pass first"
            )
        if joins_weights(param):
            raise ValueError(
                f"{fsdp.FIRST_KIND} has joined several weights in {name!r}, so they cannot be "
                "grouped. Give it use_orig_params=True"
            )
        shapes[param] = deepspeed.whole_shape(param)
    return shapes | shapes_before_fsdp(model)


def refuse_flat_pieces(settings: Settings, indices: list[int], kinds: list[ParamKind]) -> None:
    """Raise if these parameters are flat pieces, and their options need whole tensors."""
    framework = flattened_by([settings.params[index] for index in indices])
    if framework is None:
        return
    refuse = deepspeed.refuse_piece if framework == deepspeed.NAME else fsdp.refuse_piece
    one_of_each_kind = dict(zip(kinds, indices, strict=True))
    for kind, index in one_of_each_kind.items():
        refuse(settings, settings.info(index), rounds_of(kind.spec, settings.step))


def refuse_late_averaging(settings: Settings) -> None:
    """Raise if a framework averages gradients after a step in backward has applied them."""
    framework = "ZeRO" if settings.partition.whole_groups() else flattened_by(settings.params[:1])
    if framework is None and ddp.averages_any(settings.params):
        framework = "DDP"
    if framework is not None:
        raise RuntimeError(
            f"step_in_backward cannot work under {framework}, which averages gradients over the "
            "ranks after they would have been applied. Use fully_shard, or ordinary steps"
        )


def check_step_in_backward(settings: Settings, knows_micro_batches: bool) -> None:
    """Call it in the first gradient hook, before any weight changes."""
    refuse_late_averaging(settings)
    for recipe in (*trainer.running_recipes(knows_micro_batches), *lightning.running_recipes()):
        recipe.refuse_step_in_backward()
    fsdp.warn_of_hsdp("step_in_backward", settings.params)


def check_gradient_offload(params: Sequence[Tensor]) -> None:
    """Call it in the first gradient hook, before any gradient moves."""
    if framework := flattened_by(params):
        raise ValueError(
            f"{framework} keeps gradients in flat buffers of its own, so offload_gradients=True "
            "cannot move them. Use fully_shard, or leave the option out"
        )
    ddp.warn_of_gradient_copy(params)
    fsdp.warn_of_hsdp("offload_gradients=True", params)
