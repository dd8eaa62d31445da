"""The options and rules with which a step cannot be taken a bucket at a time."""

from leanstep._schedule.stages import Scope
from leanstep._step.settings import Settings

NEEDS_ALL = (
    "step_in_backward cannot work with a rule that needs all gradients for its step. Use "
    "offload_gradients=True"
)


def refuse_whole_step_needs(settings: Settings) -> None:
    """Refuse options and rules that need every gradient, or every rank's, before any update."""
    first = settings.groups[0]
    if settings.step.clip_scope not in (None, Scope.TENSOR):
        raise ValueError(
            f"step_in_backward cannot clip by a {first['clip_scope']} norm, which is known only "
            "after backward(). Use offload_gradients=True instead; or max_grad_value, or "
            "clip_scope='tensor' with skip_nonfinite=False"
        )
    if first["loss_scale"] == "dynamic":
        raise ValueError(
            "step_in_backward cannot skip a whole step, as loss_scale='dynamic' needs. Use a "
            "fixed loss_scale with skip_nonfinite=False"
        )
    if settings.step.checks:
        raise ValueError(
            "step_in_backward cannot skip a whole step for a gradient that is not finite. Pass "
            "skip_nonfinite=False; max_grad_norm and loss_scale turn it on otherwise"
        )
    if settings.step_state:
        raise ValueError(NEEDS_ALL)
