"""What the control runs do differently, to tell chance and formats from a real difference."""

from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import local_part
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._torch.devices import CPU

_NUDGES = {32: 1e-6, 16: 2.0**-7, 8: 0.04, 4: 0.3}
"""By the bits of the optimizer's coarsest numbers, about the share by which it rounds a step."""
_NOISE_LENGTH = 1 << 20


def nudge_gradients(optimizer: Any, state_bits: int, step: int) -> None:
    """Change each gradient by as much as rounding might. The script's generators are not used."""
    generator = torch.Generator(CPU).manual_seed(step)
    noise = torch.randn(_NOISE_LENGTH, generator=generator, dtype=torch.float32, device=CPU)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None and not param.grad.is_sparse:
                grad = local_part(param.grad).detach()
                noise = noise.to(grad.device)
                _nudge(grad, _NUDGES[min(state_bits, 8 * grad.itemsize, 32)], noise)


def _nudge(grad: Tensor, size: float, noise: Tensor) -> None:
    """Take a few rows at a time, so that little memory is needed."""
    rows = torch.atleast_1d(grad)
    for part in rows.split(max(1, len(noise) * len(rows) // max(1, rows.numel()))):
        count = part.numel()
        values = noise[:count].repeat(count // len(noise) + 1)[:count]
        part.mul_(1 + size * values.view(part.shape))


def drop_master_bits(optimizer: Any) -> None:
    """Forget what a step has added to 16-bit weights below their last bit, as torch's step does."""
    for entry in optimizer.state.values():
        for key in RESIDUAL_KEYS:
            if key in entry:
                entry[key].zero_()
