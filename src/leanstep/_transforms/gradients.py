"""What happens to a gradient before the rule sees it."""

from dataclasses import dataclass

from leanstep._ir.values import Type, Value, clamp, constant, maximum, scalar, select

CLIP_NORM = "clip norm"
"""The scalar with the norm that a gradient is clipped by."""


@dataclass(frozen=True)
class GradTransform:
    """A group's steps, in this order."""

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
        return grad * scalar("rescale_grad") if self.rescales else grad


def clip_factor() -> Value:
    limit = scalar("max_grad_norm")
    return limit / maximum(scalar(CLIP_NORM), limit)
