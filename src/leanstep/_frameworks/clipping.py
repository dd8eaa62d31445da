"""torch's ``clip_grad_norm_``, which frameworks also call just to learn the norm."""

import math

from leanstep._frameworks import stack


def is_clipping_to_infinity() -> bool:
    """Whether the running multiplication is by 1, as part of a clip that has no limit.

    Reading the factor instead would wait for the device. It would also let a real clip pass until
    the first step whose norm exceeds the limit.
    """
    limits = stack.arguments_of("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", "max_norm")
    return bool(limits) and limits[0] == math.inf
