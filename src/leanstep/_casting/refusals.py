"""What keeps an optimizer's weights, or one of them, from being cast."""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep._casting.gradients import gradient_edge, is_gradient_held
from leanstep._casting.master import Owner
from leanstep._distributed.sharding import has_dtensors
from leanstep._frameworks import ddp
from leanstep._frameworks.checks import flattened_by
from leanstep._ir.rule import declared, rule_name
from leanstep._torch.private import storage_owners
from leanstep._torch.releases import require_grad_dtype

HELD_GRADIENT = "other code holds the gradient in fp32, and would not see one in bf16"
_LONGEST_WAIT_SECONDS = 0.5
_PAUSE_SECONDS = 0.005


def refuse_unsupported(optimizer: Owner) -> None:
    """Raise if a wrapper or a rule needs the weights in the dtype that they have."""
    require_grad_dtype("casting weights")  # a long sum of gradients goes on in fp32
    settings = optimizer._settings()
    params = settings.params
    framework = flattened_by(params)
    if has_dtensors(params):
        framework = "FSDP2 (fully_shard), or any other user of DTensors,"
    if framework:
        raise ValueError(
            f"weights cannot be cast under {framework} which keeps copies of them in a dtype of "
            "its own. Use its mixed precision instead, or load the model in bf16"
        )
    if optimizer._partition.whole_groups():
        raise ValueError(
            "weights cannot be cast under ZeroRedundancyOptimizer, since only one rank would have "
            "each weight's other bits. Load the model in bf16 instead"
        )
    if optimizer._extension is not None:
        raise ValueError(
            f"weights cannot be cast for {type(optimizer).__name__}, whose state follows DDP's "
            "buckets. Load the model in bf16 instead"
        )
    for config in settings.configs:
        if any("weight" in state.formats for state in declared(config.rule)):
            raise ValueError(
                f"weights cannot be cast for {rule_name(config.rule)}, which keeps state in the "
                "weights' dtype, and would lose its other bits"
            )
    wrappers = ddp.wrappers_of(params)
    if any(wrapper.mixed_precision is not None for wrapper in wrappers):
        raise ValueError("weights cannot be cast under DDP's own mixed_precision; use autocast")
    for group, config in zip(settings.groups, settings.configs, strict=True):
        if wrappers and config.accum_dtype not in (None, torch.bfloat16):
            ddp.refuse_accum_dtype(group["params"])


def lasting_holds(params: Sequence[Tensor], is_gradient_ddps: bool) -> dict[Tensor, str]:
    """The weights that other code holds, each with the reason that `why_held` gives.

    A process group's thread lets go of a tensor only some time after its collective has returned.
    With a process group, a hold therefore counts only if it outlasts a short wait.
    """
    has_process_group = dist.is_available() and dist.is_initialized()
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        holds = {param: why for param in params if (why := why_held(param, is_gradient_ddps))}
        if not holds or not has_process_group or time.monotonic() > deadline:
            return holds
        params = list(holds)
        time.sleep(_PAUSE_SECONDS)


def why_held(param: Tensor, is_gradient_ddps: bool = False) -> str | None:
    """Why other code would lose sight of the weight if it were cast, or None.

    `is_gradient_ddps` says that the gradient may lie in a bucket of DDP's, which gets rebuilt.
    """
    if storage_owners(param) > 1 or (param.is_cpu and param.is_shared()):
        return (
            "other tensors share their memory, and would no longer follow them. A state_dict() or "
            "a .data that is kept does that; keep a copy instead"
        )
    is_wide = param.grad is not None and param.grad.dtype != torch.bfloat16
    if is_wide and not is_gradient_ddps and is_gradient_held(param):
        return HELD_GRADIENT
    if param.requires_grad and _has_hooked_accumulator(param):
        return "a library has hooked their gradients' accumulators, which a new dtype would replace"
    return None


def _has_hooked_accumulator(param: Tensor) -> bool:
    """Whether Python code has hooked the node, as Horovod does. All such hooks share one dict."""
    with gradient_edge(param).node.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1
