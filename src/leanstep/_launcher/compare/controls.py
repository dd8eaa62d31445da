"""What the control runs do differently, to tell chance and formats from a real difference."""

from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import local_part
from leanstep._formats.weights import RESIDUAL_KEYS

_NUDGES = {32: 1e-6, 16: 2.0**-7, 8: 0.04, 4: 0.3}
"""By the bits of the optimizer's coarsest numbers, about the share by which it rounds a step."""
_CHUNK = 1 << 22


def nudge_gradients(optimizer: Any, state_bits: int, step: int) -> None:
    """Change each gradient by as much as rounding might. The script's generators are not used."""
    generators: dict[torch.device, torch.Generator] = {}
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is None or param.grad.is_sparse:
                continue
            grad = local_part(param.grad).detach()
            if grad.device not in generators:
                generators[grad.device] = torch.Generator(grad.device).manual_seed(step)
            _nudge(grad, _NUDGES[min(state_bits, 8 * grad.itemsize, 32)], generators[grad.device])


def _nudge(grad: Tensor, size: float, generator: torch.Generator) -> None:
    rows = torch.atleast_1d(grad)
    for part in rows.split(max(1, _CHUNK * len(rows) // max(1, rows.numel()))):
        noise = torch.randn(
            part.shape, generator=generator, device=part.device, dtype=torch.float32
        )
        part.mul_(noise.mul_(size).add_(1))


def drop_master_bits(optimizer: Any) -> None:
    """Forget what a step has added to 16-bit weights below their last bit, as torch's step does."""
    for entry in optimizer.state.values():
        for key in RESIDUAL_KEYS:
            if key in entry:
                entry[key].zero_()
