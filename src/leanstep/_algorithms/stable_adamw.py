"""StableAdamW (Wortsman et al., 2023)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep import _legacy as legacy
from leanstep._algorithms.adam import EXP_AVG_SQ, AdamFamily, adam_direction
from leanstep._checkpoint.identity import Family
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, is_sequence, number, read_adam_numbers
from leanstep._options.plain import is_same
from leanstep._options.shared import Options
from leanstep._state.params import ParamInfo
from leanstep._step.settings import Group, Hyperparameters, Settings
from leanstep.rules import Rule, State, Step, Value, finite, maximum, select, sqrt

STEPS = State("step", per="group", first=0)


@dataclass(frozen=True)
class StableAdamWRule(AdamFamily):
    """A tensor's rate falls when its gradient outgrows the second moment."""

    state = (STEPS,)
    counted_by = STEPS

    def advance(self, step: Step) -> None:
        step.state[STEPS] += 1

    def update(self, step: Step) -> Value:
        # optimi stores corrected moments, which stand still while a tensor has no gradient. Ours
        # are uncorrected, so they must catch up with the correction of the steps that they missed.
        has_gap = (step.last_count > 0) & (step.last_count != step.count - 1)
        kept = []
        for beta in (step["beta1"], step["beta2"]):
            catching_up = (1 - beta ** (step.count - 1)) / (1 - beta**step.last_count)
            kept.append(beta * select(has_gap, catching_up, 1))
        direction = adam_direction(step, step.grad, 1.0, bias_correction=True, kept=kept)
        v_hat = step.moments[EXP_AVG_SQ] * (1 / (1 - step["beta2"] ** step.count))
        mean = step.mean(finite(step.grad**2 / maximum(v_hat, step["eps"] ** 2)))
        rate = step.lr / maximum(sqrt(mean), 1)
        return self.decayed(step, rate, direction) - rate * direction


@register(
    Family(signature=frozenset({"betas", "decouple_lr"})),
    replaces=[r"optimi\.stableadamw\.StableAdamW"],
)
class StableAdamW(Optimizer):
    """AdamW whose rate falls, for each tensor, when the gradient outgrows the second moment::

        a = lr / max(1, sqrt(mean(g**2 / max(v_hat, eps**2))))
        w = w * (1 - a * weight_decay) - a * m_hat / (sqrt(v_hat) + eps)

    Args:
        decouple_lr: Divide the decay by ``max_lr``, so that only the schedule's shape scales it.
        max_lr: By default ``lr``.

    The other arguments are those of `AdamW`, in the order of ``optimi.StableAdamW``. As there,
    ``t`` is ``group["step"]``, and a group also has its betas as ``beta1`` and ``beta2``.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if decouple_lr and max_lr is None:
            max_lr = number(lr, "learning rate")
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "eps": eps,
            "decouple_lr": decouple_lr,
            "max_lr": max_lr,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def _reset_runtime(self) -> None:
        super()._reset_runtime()
        self._last_betas: dict[int, tuple[Any, Any]] = {}
        """By a group's id, the betas on which its two spellings last agreed."""

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        group.setdefault("betas", self.defaults["betas"])
        self._last_betas[id(group)] = tuple(self.defaults["betas"])
        self._align_betas(group)
        return super()._checked_group(group)

    def _settings(self) -> Settings:
        for group in self.param_groups:
            self._align_betas(group)
        return super()._settings()

    def _align_betas(self, group: Group) -> None:
        """Make ``beta1`` and ``beta2`` agree with ``betas``, by following whichever was edited."""
        if not (is_sequence(group["betas"]) and len(group["betas"]) == 2):
            return  # `read_rule` refuses them
        pair = tuple(group["betas"])
        last = self._last_betas.get(id(group), pair)
        if pair is last and group.get("beta1") is last[0] and group.get("beta2") is last[1]:
            return
        betas = list(pair)
        for index, name in enumerate(("beta1", "beta2")):
            single = group.get(name, last[index])
            if is_same(single, last[index]) or is_same(single, pair[index]):
                continue
            if not is_same(pair[index], last[index]):
                raise ValueError(f"a group has {name}={single!r}, but betas={group['betas']!r}")
            betas[index] = single
            group["betas"] = tuple(betas)
        group["beta1"], group["beta2"] = self._last_betas[id(group)] = tuple(group["betas"])

    def _upgrades(self, group: Group, entries: list[Any]) -> Group:
        if STEPS.key in group:
            return {}
        betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        return {STEPS.key: legacy.steps_of_group(entries), **betas}

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        numbers = read_adam_numbers(group)
        if flag(group, "decouple_lr"):
            max_lr = number(group["max_lr"], "max_lr", above=True)
            numbers["weight_decay"] = number(numbers["weight_decay"], "weight_decay") / max_lr
        return StableAdamWRule(decays=is_on(numbers["weight_decay"])), numbers
