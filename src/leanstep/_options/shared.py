"""The options that every optimizer shares: their types, and one record of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np
import torch
from torch import Tensor

from leanstep._backends import BACKEND_NAMES
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.moments import MOMENT_FORMATS
from leanstep._formats.weights import MASTER_BITS
from leanstep._ir.state import FACTORED
from leanstep._options.checks import flag, is_sequence, number, one_of, scheduled
from leanstep._options.plain import named_dtype
from leanstep._schedule.control import CLIP_SCOPES
from leanstep._torch.releases import require_grad_dtype
from leanstep._transforms.average import AVERAGE_FORMATS

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Reader: TypeAlias = Callable[[dict[str, Any], str], Any]
"""Takes a group and an option's name. Returns the value as a step uses it, or raises."""
MomentFormat: TypeAlias = Literal["fp32", "bf16", "fp16", "int8", "int4"]


class Options(TypedDict, total=False):
    """The keywords that every leanstep optimizer takes.

    Attributes:
        moments: How moments are stored: one format, or a (first, second) pair. For Adam, AdamW,
            StableAdamW and LAMB the second may be ``"factored"``: a value for each row and column.
        fp32_moments: For each parameter of the group, whether its moments stay in fp32.
        master_bits: Bits kept of a bf16 or fp16 weight. With 16 it is rounded stochastically.
        offload: Keep the state of GPU parameters in pinned host memory.
        offload_gradients: Move each gradient to the host as it arrives, and add up micro-batches
            there. Code that uses ``.grad`` needs no change.
        step_in_backward: Do what `Optimizer.step_in_backward` does, from the start.
        ema_decay: Keep a moving average of the master weights, of which each step keeps this share.
        ema_format: How the average is stored.
        cautious_decay: Decay a weight only where the update moves it towards zero too.
        lr_ratio: Multiplies ``lr``: a number, one for each parameter, or ``callable(param)``.
        max_grad_norm: Clip gradients to this L2 norm.
        clip_scope: What that norm covers.
        max_grad_value: Clamp gradient elements to ``(-c, c)`` or ``(low, high)``.
        rescale_grad: Multiplies the gradient after clipping.
        loss_scale: A number or ``"dynamic"``; use ``opt.scale(loss).backward()``.
        skip_nonfinite: Skip a step that has an inf or NaN gradient. ``None`` turns this on when a
            norm is clipped or the loss is scaled.
        accum_dtype: The dtype in which gradients accumulate, or its name.
        seed: The seed of stochastic rounding.
        backend: Which kernels run the step.
        process_group: Ranks whose optimizers hold the model's other parameters, as under ZeRO or in
            a pipeline. Norms and skips then cover all of them. DDP and DTensors need none.
        foreach: Accepted, and changes nothing: a step always takes many tensors at once.
        fused: Accepted, and changes nothing: a step is always fused.
        capturable: Accepted, and changes nothing: a step can always be captured.
        differentiable: Must be false.
    """

    moments: MomentFormat | tuple[MomentFormat, MomentFormat | Literal["factored"]]
    fp32_moments: bool | Sequence[bool]
    master_bits: Literal[32, 24, 16]
    offload: bool
    offload_gradients: bool
    step_in_backward: bool
    ema_decay: float | Tensor | None
    ema_format: Literal["fp32", "fp16"]
    cautious_decay: bool
    lr_ratio: float | Sequence[float] | Callable[[Tensor], float]
    max_grad_norm: float | None
    clip_scope: Literal["global", "group", "tensor"]
    max_grad_value: float | tuple[float, float] | None
    rescale_grad: float
    loss_scale: float | Literal["dynamic"] | None
    skip_nonfinite: bool | None
    accum_dtype: torch.dtype | str | None
    seed: int
    backend: Literal["auto", "cpu", "triton", "torch"]
    process_group: ProcessGroup | None
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class Option(NamedTuple):
    """All that leanstep knows of one shared option."""

    default: Any
    read: Reader | None
    """None if the option is checked elsewhere, or not at all."""
    scope: Literal["group", "optimizer"] = "group"
    """With "optimizer", every group carries the option, and all must agree."""
    saved: Literal["as key", "in record", "never"] = "as key"
    """How a saved group holds it. A new option must not be a key: see `saved_groups`."""
    on_load: Literal["checkpoint", "constructor"] = "checkpoint"
    """Whether a resumed run takes the checkpoint's value, or keeps the constructor's."""
    changes: Literal["nothing", "the loop", "the rule"] = "nothing"
    """What changes if torch's optimizer, which lacks the option, resumes the run.

    With "the loop", the training loop can do the option's work itself, as it can with clipping.
    """
    affects_results: bool = True
    """False if it only chooses where or when the work is done."""
    is_torchs: bool = False
    """Whether it is one of the switches by which torch's optimizers choose an implementation."""
    is_choice: bool = False
    """Whether its values are names, which users may type in any case."""
    is_per_parameter: bool = False
    """Whether its value may be a list with an item for each parameter of the group."""
    may_differ_by_rank: bool = False
    """Whether the ranks of one run may have different values."""
    other_name: str | None = None
    """What other libraries call it, for the hint in an error."""


def read_moments(moments: Any) -> tuple[str, str]:
    """Check the option `moments`, and return the formats of the first and second moments."""
    pair = moments if is_sequence(moments) else (moments, moments)
    if len(pair) != 2:
        raise ValueError(f"moments must be one format or a (first, second) pair, not {moments!r}")
    if isinstance(pair[0], str) and pair[0] == FACTORED:
        raise ValueError("only a second moment can be factored, as in moments=('int8', 'factored')")
    first = one_of(pair[0], "moments", MOMENT_FORMATS)
    second = one_of(pair[1], "moments", [*MOMENT_FORMATS, FACTORED])
    return first, second


def read_clamp(limit: Any) -> tuple[float, float]:
    """Check the option `max_grad_value`, and return its bounds. Both are 0 if it is None."""
    if limit is None:
        return 0.0, 0.0
    if not is_sequence(limit):
        high = number(limit, "max_grad_value", above=True)
        return -high, high
    if len(limit) != 2:
        raise ValueError(f"max_grad_value must be a number or (low, high), not {limit!r}")
    low, high = map(_read_bound, limit)
    if low >= high:
        raise ValueError(f"max_grad_value needs low < high, but is {limit!r}")
    return low, high


def _read_bound(bound: Any) -> Any:
    """One end of `max_grad_value`, which may be infinite to leave that side open."""
    if bound in (-math.inf, math.inf):
        return bound
    return number(bound, "max_grad_value", -math.inf)


def _one_of(choices: Collection[Any]) -> Reader:
    return lambda group, name: one_of(group[name], name, choices)


def _optional_flag(group: dict[str, Any], name: str) -> bool | None:
    return None if group[name] is None else flag(group, name)


def _read_fp32_moments(group: dict[str, Any], name: str) -> bool | frozenset[int]:
    """One flag for the whole group, or else the positions of the parameters that have it."""
    flags = group[name]
    if not is_sequence(flags):
        return flag(group, name)
    if len(flags) != len(group["params"]):
        raise ValueError(
            f"{name} has {len(flags)} values, but needs one for each of the group's "
            f"{len(group['params'])} parameters"
        )
    return frozenset(place for place, value in enumerate(flags) if flag({name: value}, name))


def _read_ema_decay(group: dict[str, Any], name: str) -> Any:
    return None if group[name] is None else scheduled(group[name], name, name, 0, 1)


def _read_norm_limit(group: dict[str, Any], name: str) -> float | None:
    limit = group[name]
    if limit is None:
        return None
    # Some training loops pass infinity to learn the norm without clipping.
    return 1e308 if limit == math.inf else number(limit, name, above=True)


def _read_loss_scale(group: dict[str, Any], name: str) -> float | str | None:
    scale = group[name]
    if scale is None:
        return None
    if not isinstance(scale, str):
        return number(scale, name, 2.0**-100, 2.0**100)
    one_of(scale, "loss_scale, unless it is a number,", ("dynamic",))
    if group["skip_nonfinite"] is False:
        raise ValueError(
            "loss_scale='dynamic' works by skipping, so skip_nonfinite cannot be False"
        )
    return scale


def _read_accum_dtype(group: dict[str, Any], name: str) -> torch.dtype | None:
    """Check the dtype. If the group has only its name, write the dtype itself there."""
    dtype = named_dtype(group[name])
    group[name] = dtype
    if dtype is None:
        return None
    if not (isinstance(dtype, torch.dtype) and dtype in FLOAT_STORAGE):
        raise TypeError(f"accum_dtype must be a float dtype of 16 to 64 bits, not {dtype!r}")
    require_grad_dtype("accum_dtype")
    return dtype


def _read_seed(group: dict[str, Any], name: str) -> int:
    """Check the seed. A numpy integer in the group becomes an int, which a checkpoint can hold."""
    if isinstance(group[name], np.integer):
        group[name] = int(group[name])
    if type(group[name]) is not int:
        raise TypeError(f"seed must be an integer, not {group[name]!r}")
    return kernel_seed(group[name])


def kernel_seed(seed: int) -> int:
    """Any integer as the 31 bits that kernels take."""
    return seed % (2**31 - 1)


def _refuse_differentiable(group: dict[str, Any], name: str) -> None:
    if group[name]:
        raise ValueError(
            "differentiable=True is not supported: a fused step records nothing for autograd"
        )


OPTIONS: dict[str, Option] = {
    "moments": Option(
        "fp32",
        lambda group, name: read_moments(group[name]),
        on_load="constructor",
        is_choice=True,
        other_name="optim_bits",
    ),
    "fp32_moments": Option(False, _read_fp32_moments, saved="in record", is_per_parameter=True),
    "master_bits": Option(32, _one_of(MASTER_BITS), on_load="constructor", other_name="kahan_sum"),
    "offload": Option(
        False,
        flag,
        saved="never",
        on_load="constructor",
        affects_results=False,
        may_differ_by_rank=True,
        other_name="is_paged",
    ),
    "offload_gradients": Option(
        False, flag, saved="never", on_load="constructor", affects_results=False
    ),
    "step_in_backward": Option(
        False,
        flag,
        scope="optimizer",
        saved="never",
        on_load="constructor",
        affects_results=False,
        other_name="gradient_release",
    ),
    "ema_decay": Option(None, _read_ema_decay, changes="the loop"),
    "ema_format": Option("fp32", _one_of(AVERAGE_FORMATS), is_choice=True),
    "cautious_decay": Option(False, flag, changes="the rule"),
    "lr_ratio": Option(1.0, None, changes="the rule", is_per_parameter=True),  # see lr_ratio.py
    "max_grad_norm": Option(None, _read_norm_limit, changes="the loop"),
    "clip_scope": Option("global", _one_of(CLIP_SCOPES), scope="optimizer", is_choice=True),
    "max_grad_value": Option(None, lambda group, name: read_clamp(group[name]), changes="the loop"),
    "rescale_grad": Option(
        1.0, lambda group, name: number(group[name], name, -math.inf), changes="the rule"
    ),
    "loss_scale": Option(
        None, _read_loss_scale, scope="optimizer", changes="the loop", is_choice=True
    ),
    "skip_nonfinite": Option(None, _optional_flag, scope="optimizer"),
    "accum_dtype": Option(None, _read_accum_dtype),
    "seed": Option(0, _read_seed, scope="optimizer"),
    "backend": Option(
        "auto",
        _one_of(BACKEND_NAMES),
        scope="optimizer",
        on_load="constructor",
        affects_results=False,
        is_choice=True,
        may_differ_by_rank=True,
    ),
    "foreach": Option(None, None, affects_results=False, is_torchs=True, may_differ_by_rank=True),
    "fused": Option(None, None, affects_results=False, is_torchs=True, may_differ_by_rank=True),
    "capturable": Option(
        False, None, affects_results=False, is_torchs=True, may_differ_by_rank=True
    ),
    "differentiable": Option(
        False,
        _refuse_differentiable,
        on_load="constructor",
        is_torchs=True,
        may_differ_by_rank=True,
    ),
}
PROCESS_GROUP = "process_group"
"""The one keyword of `Options` that is not kept in the groups, since it cannot be saved."""

DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
WHOLE_OPTIMIZER = tuple(name for name, option in OPTIONS.items() if option.scope == "optimizer")
PER_PARAMETER = tuple(name for name, option in OPTIONS.items() if option.is_per_parameter)
TORCH_SWITCHES = tuple(name for name, option in OPTIONS.items() if option.is_torchs)


def read_shared(group: dict[str, Any]) -> dict[str, Any]:
    """Check a group's shared options, and return each as a step uses it."""
    return {name: option.read(group, name) for name, option in OPTIONS.items() if option.read}
