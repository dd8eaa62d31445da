"""The options that every optimizer shares: their types, defaults and checks."""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeGuard

import numpy as np
import torch
from torch import Tensor

from leanstep._backends import BACKEND_NAMES
from leanstep._checkpoint.groups import has_average
from leanstep._checkpoint.identity import rule_options
from leanstep._checkpoint.loading import Formats
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.moments import MOMENT_FORMATS
from leanstep._formats.versions import VERSION_KEY
from leanstep._formats.weights import MASTER_BITS
from leanstep._ir.rule import Rule, check_rule, rule_name
from leanstep._ir.state import FACTORED
from leanstep._options.plain import named_dtype, plain_options
from leanstep._schedule.control import CLIP_SCOPES, INITIAL_COUNTERS
from leanstep._state.params import GroupConfig
from leanstep._step.settings import SHARED_NUMBERS, Group, Hyperparameters
from leanstep._torch.private import flattened_by
from leanstep._transforms.average import AVERAGE_FORMATS, Average
from leanstep._transforms.gradients import GradTransform

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

ReadRule: TypeAlias = Callable[[Group], tuple[Rule, Hyperparameters]]
Betas: TypeAlias = tuple[float, float] | tuple[Tensor, Tensor]
MomentFormat: TypeAlias = Literal["fp32", "bf16", "fp16", "int8", "int4"]


class Options(TypedDict, total=False):
    """The keywords that every leanstep optimizer takes.

    Attributes:
        moments: How moments are stored: one format, or a (first, second) pair. For Adam, AdamW,
            StableAdamW and LAMB the second may be ``"factored"``: a value for each row and column.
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


DEFAULTS: Options = {
    "moments": "fp32",
    "master_bits": 32,
    "offload": False,
    "offload_gradients": False,
    "step_in_backward": False,
    "ema_decay": None,
    "ema_format": "fp32",
    "cautious_decay": False,
    "lr_ratio": 1.0,
    "max_grad_norm": None,
    "clip_scope": "global",
    "max_grad_value": None,
    "rescale_grad": 1.0,
    "loss_scale": None,
    "skip_nonfinite": None,
    "accum_dtype": None,
    "seed": 0,
    "backend": "auto",
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}

TORCH_SWITCHES = ("foreach", "fused", "capturable", "differentiable")
PROCESS_GROUP = "process_group"
"""The one option that is not kept in the groups, since it cannot be saved."""

WHOLE_OPTIMIZER = (
    "clip_scope",
    "loss_scale",
    "skip_nonfinite",
    "seed",
    "backend",
    "step_in_backward",
)
"""Every group carries these, and all must agree."""

_COMMON_WORDS = {"warmup_steps", "bits", "momentum", "eps", "clip_threshold"}
"""Options of some rules that loops also use for their own ends."""
_CHOICES = {"moments", "ema_format", "clip_scope", "backend", "loss_scale"}
_OTHER_NAMES = {
    "optim_bits": "moments",
    "is_paged": "offload",
    "kahan_sum": "master_bits",
    "gradient_release": "step_in_backward",
    "learning_rate": "lr",
    "epsilon": "eps",
}
"""What other libraries call leanstep's options."""


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def refuse_unknown_keywords(owner: str, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            meant = [
                *(x for x in known if x == _OTHER_NAMES.get(name) or x.startswith(f"{name}_")),
                *difflib.get_close_matches(name, known, cutoff=0.8),
            ]
            hint = f"; the nearest is {' or '.join(map(repr, dict.fromkeys(meant)))}" * bool(meant)
            raise TypeError(f"{owner} has no option {name!r}{hint}")


def as_typed(group: Mapping[str, Any]) -> Group:
    """Options as plain values. Names of formats and other choices may come in any case."""
    plain = plain_options(group)
    for name in plain.keys() & _CHOICES:
        plain[name] = _lowered(plain[name])
    for name in (name for name in TORCH_SWITCHES if isinstance(plain.get(name), str)):
        flag(plain, name)
    return plain


def _lowered(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_lowered, value))
    return value.lower() if isinstance(value, str) else value


def check_stray_keys(owner: str, group: Mapping[str, Any], known: Collection[str]) -> None:
    """A new group keeps the loop's own keys, but no misspelt option or other rule's switch."""
    if PROCESS_GROUP in group:
        raise ValueError(f"{PROCESS_GROUP} is a keyword of {owner}, and no option of a group")
    for name in (name for name in group if name not in known and isinstance(name, str)):
        if name in rule_options() - _COMMON_WORDS:
            raise ValueError(f"{owner} has no option {name!r}")
        if name in ("momentum", "eps"):
            warnings.warn(f"{owner} keeps a group's {name!r}, but does not use it", stacklevel=2)
        # A name with words added, such as "weight_decay_end", is another name.
        alike = [x for x in known if x.count("_") == name.count("_") and x not in name]
        for nearest in difflib.get_close_matches(name, alike, n=1, cutoff=0.85):
            raise ValueError(f"{owner} has no option {name!r}; the nearest is {nearest!r}")
    # Frameworks give every group one, so a decay of zero must pass.
    if "weight_decay" not in known and group.get("weight_decay"):
        raise ValueError(f"{owner} has no option 'weight_decay'")


def number(
    value: Any, what: str, low: float = 0, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number in [low, high), or in (low, high) with `above`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise TypeError(f"Invalid {what}: {value!r}; it must be a number")
    result = float(value)
    if not (math.isfinite(result) and low <= result < high) or (above and result == low):
        bounds = f"{'(' if above or low == -math.inf else '['}{low}, {high})"
        raise ValueError(f"Invalid {what}: {value}; it must lie in {bounds}")
    return result


def scheduled(value: Any, name: str, what: str, low: float = 0, high: float = math.inf) -> Any:
    """A number, or a tensor on an accelerator: that is passed on unread, so that nothing waits."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        if not value.is_cpu:
            return value.detach()
    return number(value, what, low, high)


def flag(group: Group, name: str) -> bool:
    if isinstance(group[name], Tensor) or group[name] not in (True, False):
        raise TypeError(f"{name} must be True or False, not {group[name]!r}")
    return bool(group[name])


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    if not isinstance(value, str | int) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def read_lr(group: Group, rule: Rule, low: float = 0) -> Any:
    if group["lr"] is None and not rule.needs_lr:
        return 1.0
    lr = scheduled(group["lr"], "lr", "learning rate", low)
    return lr if rule.needs_lr else 1.0


def read_betas(group: Group, count: int = 2) -> Hyperparameters:
    betas = group["betas"]
    if isinstance(betas, str) or not isinstance(betas, Collection) or len(betas) != count:
        what = "a pair of" if count == 2 else count
        raise ValueError(f"betas must be {what} numbers or tensors, not {betas!r}")
    return {
        f"beta{i + 1}": scheduled(beta, f"betas[{i}]", f"beta parameter at index {i}", 0, 1)
        for i, beta in enumerate(betas)
    }


def read_decay(group: Group) -> Hyperparameters:
    return {"weight_decay": scheduled(group["weight_decay"], "weight_decay", "weight_decay value")}


def read_adam_numbers(group: Group, betas: int = 2) -> Hyperparameters:
    eps = scheduled(group["eps"], "eps", "epsilon value")
    return read_betas(group, betas) | read_decay(group) | {"eps": eps}


def is_on(value: float | Tensor) -> bool:
    """Whether a term that is compiled out at zero is needed."""
    return isinstance(value, Tensor) or value != 0


def read_moments(moments: Any) -> tuple[str, str]:
    pair = moments if is_sequence(moments) else (moments, moments)
    if len(pair) != 2:
        raise ValueError(f"moments must be one format or a (first, second) pair, not {moments!r}")
    if isinstance(pair[0], str) and pair[0] == FACTORED:
        raise ValueError("only a second moment can be factored, as in moments=('int8', 'factored')")
    first = one_of(pair[0], "moments", MOMENT_FORMATS)
    return first, one_of(pair[1], "moments", [*MOMENT_FORMATS, FACTORED])


def read_formats(group: Mapping[str, Any]) -> Formats:
    average = has_average(group) and one_of(group.get("ema_format"), "ema_format", AVERAGE_FORMATS)
    observer = Average(AVERAGE_FORMATS[average]) if average else None
    return Formats(read_moments(group.get("moments")), observer)


def saved_formats(state_dict: Mapping[str, Any]) -> list[Formats | None]:
    """What each group of a leanstep checkpoint says that its state is."""
    groups = state_dict["param_groups"]
    return [
        read_formats(group) if group.keys() >= {VERSION_KEY, "moments"} else None
        for group in groups
    ]


def read_lr_ratios(group: Group) -> tuple[float, ...]:
    """Also writes the numbers back, since a checkpoint can hold neither functions nor arrays."""
    given, count = group["lr_ratio"], len(group["params"])
    if callable(given):
        given = [given(param) for param in group["params"]]
    elif hasattr(given, "tolist"):
        given = given.tolist()
    if not is_sequence(given):
        group["lr_ratio"] = ratio = number(given, "lr_ratio")
        return (ratio,)
    if len(given) not in (1, count):
        if host := flattened_by(group["params"]):
            raise ValueError(f"{host} joins a group's parameters, so lr_ratio must be one number")
        raise ValueError(
            f"lr_ratio has {len(given)} values, but needs 1 or one for each of the group's {count} "
            "parameters"
        )
    ratios = [number(ratio, "lr_ratio") for ratio in given]
    if type(given) is not list or given is not group["lr_ratio"] or {*map(type, given)} != {float}:
        group["lr_ratio"] = ratios
    return tuple(ratios)


def _read_clamp(limit: Any) -> tuple[float, float]:
    if limit is None:
        return 0.0, 0.0
    if not is_sequence(limit):
        high = number(limit, "max_grad_value", above=True)
        return -high, high
    if len(limit) != 2:
        raise ValueError(f"max_grad_value must be a number or (low, high), not {limit!r}")
    low, high = (
        x if x in (-math.inf, math.inf) else number(x, "max_grad_value", -math.inf) for x in limit
    )
    if low >= high:
        raise ValueError(f"max_grad_value needs low < high, but is {limit!r}")
    return low, high


def _check_whole_optimizer(group: Group) -> None:
    one_of(group["clip_scope"], "clip_scope", CLIP_SCOPES)
    one_of(group["backend"], "backend", BACKEND_NAMES)
    flag(group, "step_in_backward")
    if isinstance(group["seed"], np.integer):
        group["seed"] = int(group["seed"])  # a checkpoint cannot hold numpy's
    if type(group["seed"]) is not int:
        raise TypeError(f"seed must be an integer, not {group['seed']!r}")
    if group["skip_nonfinite"] is not None:
        flag(group, "skip_nonfinite")
    if isinstance(group["loss_scale"], str):
        one_of(group["loss_scale"], "loss_scale, unless it is a number,", ("dynamic",))
        if group["skip_nonfinite"] is False:
            raise ValueError(
                "loss_scale='dynamic' works by skipping, so skip_nonfinite cannot be False"
            )
    elif group["loss_scale"] is not None:
        number(group["loss_scale"], "loss_scale", 2.0**-100, 2.0**100)
    if group["differentiable"]:
        raise ValueError(
            "differentiable=True is not supported: a fused step records nothing for autograd"
        )


def kernel_seed(seed: int) -> int:
    """Any integer as the 31 bits that kernels take."""
    return seed % (2**31 - 1)


def read_step_state(group: Group, names: Iterable[str]) -> list[float]:
    lows = dict.fromkeys(INITIAL_COUNTERS, 0)
    return [number(group[x], x, lows.get(x, -math.inf), above=x == "dynamic_scale") for x in names]


def _check_factoring(rule: Rule) -> None:
    lacking = [x.key for x in rule.moments if x.second and FACTORED not in x.formats]
    if lacking or not any(FACTORED in moment.formats for moment in rule.moments):
        raise ValueError(
            f"{rule_name(rule)} cannot have a 'factored' {' or '.join(lacking) or 'moment'}; "
            "Adam, AdamW, StableAdamW and Lamb can, without amsgrad"
        )


def _cautious(rule: Any) -> Rule:
    if not hasattr(rule, "cautious") or getattr(rule, "is_l2", False):
        raise ValueError(
            f"cautious_decay needs a rule with decoupled weight decay, which this "
            f"{rule_name(rule)} is not"
        )
    return replace(rule, cautious=True)  # type: ignore[no-any-return]


_group_config = cache(GroupConfig)


def read_group(group: Group, read_rule: ReadRule) -> tuple[GroupConfig, Hyperparameters]:
    """Check a group's shared options, and add them to its rule and the rule's own numbers."""
    found: Any = read_rule(group)
    if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], Mapping)):
        raise TypeError(f"read_rule must return a rule and a dict of its numbers, not {found!r}")
    rule, own = found[0], dict(found[1])
    check_rule(rule)
    if flag(group, "cautious_decay"):
        rule = _cautious(rule)
    _check_whole_optimizer(group)
    flag(group, "offload_gradients")
    low, high = _read_clamp(group["max_grad_value"])
    max_norm = group["max_grad_norm"]
    if max_norm is not None:
        # Some training loops pass infinity to learn the norm without clipping.
        max_norm = 1e308 if max_norm == math.inf else number(max_norm, "max_grad_norm", above=True)
    rescale = number(group["rescale_grad"], "rescale_grad", -math.inf)
    if flag(group, "maximize"):
        rescale = -rescale
    accum_dtype = group["accum_dtype"] = named_dtype(group["accum_dtype"])
    if not (
        accum_dtype is None
        or (isinstance(accum_dtype, torch.dtype) and accum_dtype in FLOAT_STORAGE)
    ):
        raise TypeError(f"accum_dtype must be a float dtype of 16 to 64 bits, not {accum_dtype!r}")
    for name, x in own.items():
        if name in (*SHARED_NUMBERS, "ema_decay") or not name.isidentifier():
            raise ValueError(f"a rule cannot call a hyperparameter of its own {name!r}")
        if callable(x) and not isinstance(x, Hashable):
            raise TypeError(f"the function {name!r} must be hashable, as a frozen dataclass is")
        if not callable(x) and (type(x) is not float or math.isnan(x)):
            own[name] = scheduled(x, name, name, -math.inf)
    one_of(group["ema_format"], "ema_format", AVERAGE_FORMATS)
    if group["ema_decay"] is not None:
        own["ema_decay"] = scheduled(group["ema_decay"], "ema_decay", "ema_decay", 0, 1)
    (moments, observer), lazy = read_formats(group), "lazy" in group and flag(group, "lazy")
    if lazy and (observer or moments[1] == FACTORED):
        what = "ema_decay" if observer else "a 'factored' moment"
        raise ValueError(f"{what} must visit every row, so it cannot go with lazy=True")
    if moments[1] == FACTORED:
        _check_factoring(rule)
    shared = low, high, max_norm or 0.0, rescale, kernel_seed(group["seed"])
    config = _group_config(
        rule=rule,
        observer=observer,
        hyperparameters=tuple(name for name, x in own.items() if not callable(x)),
        functions=tuple(name for name, x in own.items() if callable(x)),
        moments=moments,
        master_bits=one_of(group["master_bits"], "master_bits", MASTER_BITS),
        transform=GradTransform(
            group["max_grad_value"] is not None, max_norm is not None, rescale != 1
        ),
        lazy=lazy,
        accum_dtype=accum_dtype,
        backend=group["backend"],
        offload=flag(group, "offload"),
    )
    return config, own | dict(zip(SHARED_NUMBERS[1:], shared, strict=True))
