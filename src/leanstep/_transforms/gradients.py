"""What happens to a gradient before the rule sees it."""

from dataclasses import dataclass

from leanstep._ir.values import Type, Value, clamp, constant, maximum, scalar, select

CLIP_NORM = "clip norm"
"""The name of the scalar that holds the norm by which a gradient is clipped."""


@dataclass(frozen=True)
class GradTransform:
    """Whether a group clamps its gradients, clips their norm and rescales them, in that order."""

    clamps: bool = False
    clips: bool = False
    rescales: bool = False

    def clamped(self, grad: Value) -> Value:
        if not self.clamps:
            return grad
        return clamp(grad, scalar("min_grad_value"), scalar("max_grad_value"))

    def apply(self, grad: Value) -> Value:
        grad = self.clamped(grad)
        if self.clips:
            # For huge gradients the factor is too small for fp32, so it is applied in two parts.
            factor = clip_factor()
            part = select(factor < 2.0**-100, 2.0**-64, constant(1, Type.F64))
            grad = grad * part * (factor / part)
        if self.rescales:
            grad = grad * scalar("rescale_grad")
        return grad


def clip_factor() -> Value:
    limit = scalar("max_grad_norm")
    return limit / maximum(scalar(CLIP_NORM), limit)
