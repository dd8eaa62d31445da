"""Adafactor (Shazeer and Stern, 2018), as transformers has it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._checkpoint.identity import Family
from leanstep._ir.matrices import mean_along
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import flag, is_on, is_sequence, number, read_decay, scheduled
from leanstep._options.shared import Options
from leanstep._step.settings import Group, Hyperparameters
from leanstep.rules import (
    Decaying,
    Moment,
    Rule,
    State,
    Step,
    Value,
    finite,
    maximum,
    minimum,
    select,
    sqrt,
)

EXP_AVG = Moment("exp_avg")
EXP_AVG_SQ = Moment("exp_avg_sq", second=True)
ROWS = State("exp_avg_sq_row", per="row")
COLUMNS = State("exp_avg_sq_col", per="column")
RMS = State("RMS", per="tensor")
_TINY = 1e-37
_SMALL_SIDE = 32
_CACHED_ELEMENTS = 1 << 17  # temporaries of this size stay in a CPU's cache

_Schedule = Literal["given", "relative", "relative with warm-up"]


def _factors(
    grad: Any, rows: Any, columns: Any, kept: Any, eps: Any, mean: Callable[..., Any]
) -> Any:
    """Returns the new factors of the rows and of the columns, whose product estimates `v`.

    A column's factor is its mean square. A row's is its mean square over that of the whole matrix.
    The arguments are either traced values or tensors, and `mean` must suit them.
    """
    v = kept * (rows * columns) + (1 - kept) * (grad * grad + eps)
    return mean(v, "row") / mean(v, "matrix") + _TINY, mean(v, "column")


@dataclass(frozen=True)
class AdafactorRule(Decaying):
    has_momentum: bool
    scales: bool
    schedule: _Schedule
    shape: Literal["vector", "matrices", "small matrices"] = "matrices"

    @property
    def needs_lr(self) -> bool:
        return self.schedule == "given"

    @property
    def moments(self) -> tuple[Moment, ...]:
        first = (EXP_AVG,) if self.has_momentum else ()
        second = (EXP_AVG_SQ,) if self.shape == "vector" else ()
        return (*first, *second)

    @property
    def state(self) -> tuple[State, ...]:
        return (RMS,) if self.shape == "vector" else (RMS, ROWS, COLUMNS)

    def for_shape(self, shape: Sequence[int]) -> Rule:
        # A convolution has nearly as many rows and columns as elements. Sums over all of them at
        # once would take more scratch than the model takes memory, so they go a batch at a time.
        if len(shape) > 2 and min(shape[-2:]) < _SMALL_SIDE:
            return replace(self, shape="small matrices")
        return self if len(shape) > 1 else replace(self, shape="vector")

    def stack_dims(self, shape: Sequence[int]) -> int:
        return len(shape) - 2

    def update(self, step: Step) -> Value:
        rate = step.lr
        if self.schedule != "given":
            ceiling = 1e-2 if self.schedule == "relative" else 1e-6 * step.count
            rate = rate * minimum(1 / sqrt(step.count), ceiling)
        if self.scales:
            size = step.state[RMS] = _rms(step, step.weight)
            rate = rate * maximum(size, step["eps2"])
        direction = self._direction(step)
        update = rate / maximum(_rms(step, direction) / step["clip_threshold"], 1) * direction
        if self.has_momentum:
            update = step["beta1"] * step.moments[EXP_AVG] + (1 - step["beta1"]) * update
            step.moments[EXP_AVG] = update
        return self.decayed(step, rate, update) - update

    def _direction(self, step: Step) -> Value:
        grad = step.grad
        eps = step["eps1"]
        kept = 1 - step.count ** step["decay_rate"]
        if self.shape == "vector":
            v = kept * step.moments[EXP_AVG_SQ] + (1 - kept) * (grad * grad + eps)
            step.moments[EXP_AVG_SQ] = v
            return grad / sqrt(v)
        is_usable = abs(grad) < 1e18  # an inf or NaN square would cost a row and a column
        usable = select(is_usable, grad, 0)
        if self.shape == "small matrices":
            direction = step.on_matrices("normalize", usable, ROWS, COLUMNS, counted=True)
            return select(is_usable, direction, math.nan)

        def mean(x: Value, over: Any) -> Value:
            return step.total(x, over) / step.total(1, over)  # one sweep takes all three means

        rows, columns = _factors(usable, step.state[ROWS], step.state[COLUMNS], kept, eps, mean)
        step.state.update({ROWS: rows, COLUMNS: columns})
        return grad * ((1 / sqrt(rows)) * (1 / sqrt(columns)))


def _rms(step: Step, x: Value) -> Value:
    return step.norm(finite(x)) / sqrt(maximum(step.total(1), 1))


@dataclass(frozen=True)
class Normalize:
    """Advances the factors of a batch of small matrices, and divides by their roots."""

    decay_rate: float
    eps: float

    def __call__(self, *batch: Tensor) -> None:
        """Takes the gradients, the factors of the rows and of the columns, and the step counts."""
        count, height, width = batch[0].shape
        if batch[0].is_cpu:
            count = max(1, _CACHED_ELEMENTS // (height * width))
        for grads, rows, columns, counts in zip(*(x.split(count) for x in batch), strict=True):
            results = _normalized(grads.float(), rows, columns, self._kept(counts), self.eps)
            for tensor, result in zip((grads, rows, columns), results, strict=True):
                tensor.copy_(result)

    def compiled(self, run_formula: Callable[..., None], *batch: Tensor) -> None:
        """Like a call, with the same bits, but through the CPU back end's `run_formula`."""
        counts = batch[-1]
        lengths = [len(counts)]
        if not torch.equal(*counts.aminmax()):
            lengths = counts.unique_consecutive(return_counts=True)[1].tolist()
        for *alike, equal_counts in zip(*(x.split(lengths) for x in batch), strict=True):
            run_formula(_normalized, alike, (self._kept(equal_counts[0]).item(), self.eps))

    def _kept(self, counts: Tensor) -> Tensor:
        if counts.is_cpu:
            counts = counts.double()  # the last bit of a power depends on the processor
        return (1 - counts**self.decay_rate).float()

    def scratch_bytes(self, count: int, rows: int, columns: int, device: object) -> int:
        return count * 16 * (rows * columns + rows + columns)


def _normalized(grads: Any, rows: Any, columns: Any, kept: Any, eps: Any) -> tuple[Any, ...]:
    """The directions and the new factors of a batch, from tensors or from traced values."""

    def mean(x: Any, over: str) -> Any:
        for dim in {"row": [2], "column": [1], "matrix": [2, 1]}[over]:
            x = mean_along(x, dim)
        return x

    def inverse_root(x: Any) -> Any:
        return x.rsqrt() if isinstance(x, Tensor) else 1 / np.frompyfunc(sqrt, 1, 1)(x)

    rows, columns = _factors(grads, rows, columns, kept, eps, mean)
    directions = grads * inverse_root(rows)
    directions *= inverse_root(columns)
    return directions, rows, columns


def _from_transformers(entry: dict[str, Any], group: Group) -> None:
    """Converts a parameter's state from transformers' form to leanstep's, in place.

    transformers keeps the rows' plain averages, where leanstep divides them by their mean.
    """
    entry[RMS.key] = torch.as_tensor(entry[RMS.key]).double()
    if ROWS.key in entry:
        rows = entry[ROWS.key].float()
        entry[ROWS.key] = (rows / rows.mean(-1, keepdim=True)).unsqueeze(-1)
        entry[COLUMNS.key] = entry[COLUMNS.key].float().unsqueeze(-2)


# torch's Adafactor follows another formula, and so is not replaced.
@register(
    Family(
        signature=frozenset({"clip_threshold", "relative_step", "scale_parameter"}),
        from_package=_from_transformers,
    ),
    replaces=[r"transformers\.optimization\.Adafactor"],
)
class Adafactor(Optimizer):
    """The Adafactor of transformers, which is not torch's. It factors the last two dimensions::

        v = the product of g**2's averages over each row and each column, over their mean
        u = g / sqrt(v)
        w = w * (1 - a * weight_decay) - a * u / max(1, rms(u) / clip_threshold)

    Args:
        params: Parameters, named parameters or groups.
        lr: The rate ``a``, unless ``relative_step`` is on.
        eps: What is added to ``g**2``, and the least ``rms(w)`` that scales the rate.
        clip_threshold: The largest root mean square of an update.
        decay_rate: Step ``t`` renews a share ``t**decay_rate`` of the averages.
        beta1: If not None, the updates are averaged too, and a step keeps this much of that.
        weight_decay: The share of a weight that a step at ``a=1`` removes.
        scale_parameter: Multiply the rate by ``rms(w)``.
        relative_step: Take ``min(0.01, 1 / sqrt(t))`` for the rate.
        warmup_init: With ``relative_step``, take ``1e-6 * t`` in place of 0.01.
        maximize: Climb the gradient.
        options: See `Options`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("relative_step=True sets the rate itself; turn it off to give an lr")
        defaults = {
            "lr": lr,
            "eps": eps,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "maximize": maximize,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults, options)

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        eps = group["eps"]
        if not (is_sequence(eps) and len(eps) == 2):
            raise ValueError(f"Adafactor's eps must be a pair of numbers, not {eps!r}")
        is_relative = flag(group, "relative_step")
        warms_up = flag(group, "warmup_init")
        if warms_up and not is_relative:
            raise ValueError("warmup_init=True needs relative_step=True")
        schedule: _Schedule = "given"
        if warms_up:
            schedule = "relative with warm-up"
        elif is_relative:
            schedule = "relative"
        numbers = read_decay(group) | {
            "eps1": number(eps[0], "eps[0]"),
            "eps2": number(eps[1], "eps[1]"),
            "clip_threshold": number(group["clip_threshold"], "clip_threshold", above=True),
            "decay_rate": number(group["decay_rate"], "decay_rate", -math.inf, 0),
            "beta1": scheduled(
                0 if group["beta1"] is None else group["beta1"], "beta1", "beta1", 0, 1
            ),
        }
        rule = AdafactorRule(
            has_momentum=group["beta1"] is not None,
            scales=flag(group, "scale_parameter"),
            schedule=schedule,
            decays=is_on(numbers["weight_decay"]),
        )
        normalize = Normalize(numbers["decay_rate"], numbers["eps1"])
        return rule, numbers | {"normalize": normalize}

    @staticmethod
    def _get_lr(group: Group, entry: dict[str, Any]) -> float:
        """The latest step's rate, which transformers' ``AdafactorSchedule`` asks for to log it."""
        rate = group["lr"]
        count = max(int(entry.get("step", 1)), 1)
        if group["relative_step"]:
            ceiling = 1e-6 * count if group["warmup_init"] else 1e-2
            rate = min(ceiling, count**-0.5)
        size = max(group["eps"][1], float(entry.get(RMS.key, 0)))
        return float(rate * (size if group["scale_parameter"] else 1))
