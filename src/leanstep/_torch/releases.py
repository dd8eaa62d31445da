"""What differs between the releases of torch that leanstep supports.

Where it can be, a difference is found by asking torch, since a pre-release may lack a feature of
the release that it leads to. Differences in torch's private names are in `private.py`.
"""

import torch
from torch import Tensor

from leanstep._torch.private import cpu_has_avx512_bf16

HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
"""Whether a gradient can have another dtype than its weight, as it can from torch 2.10."""
UNFLATTENS_RENAMED_STATE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 10)
"""Whether `set_state_dict` finds flattened state whose saved key is longer than its live one."""


def gradient_dtype(param: Tensor) -> torch.dtype | None:
    """The dtype in which a leaf's gradients arrive, or None if it takes them in any."""
    return param.grad_dtype if HAS_GRAD_DTYPE else param.dtype


def require_grad_dtype(feature: str) -> None:
    """Raise if `feature` cannot work, because torch keeps each gradient in its weight's dtype."""
    if not HAS_GRAD_DTYPE:
        raise ValueError(
            f"{feature} needs torch 2.10 or newer, in which a gradient can have another dtype "
            f"than its weight; this is torch {torch.__version__}"
        )


def cpu_multiplies_bf16() -> bool:
    """Whether the CPU has instructions for products of bf16 matrices."""
    if not hasattr(torch.cpu, "get_capabilities"):  # before torch 2.11
        return cpu_has_avx512_bf16()
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
