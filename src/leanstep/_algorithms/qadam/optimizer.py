"""QAdam: data-parallel Adam with compressed communication."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from leanstep._algorithms.qadam import feedback, rule
from leanstep._algorithms.qadam.hook import Exchange, ExchangeStep, check_model
from leanstep._algorithms.qadam.wire import WIRE_FORMATS
from leanstep._backward.stepping import StepInBackward
from leanstep._checkpoint import loading
from leanstep._checkpoint.groups import check_groups
from leanstep._checkpoint.identity import Family
from leanstep._distributed.sharding import is_dtensor
from leanstep._frameworks.checks import flattened_by
from leanstep._ir.rule import Rule
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.reader import check_agreement
from leanstep._optimizer.registry import register
from leanstep._options.checks import Betas, flag, is_on, number, one_of, read_adam_numbers
from leanstep._options.shared import Options
from leanstep._state.params import STEP, ParamInfo
from leanstep._step.plan import Part
from leanstep._step.settings import Group, Hyperparameters, Settings
from leanstep._torch.modes import Uninterrupted, outside_autograd, untraced
from leanstep._torch.private import ddp_parameters, uncompiled

_OF_THE_EXCHANGE = ("warmup_steps", "bits")
_OF_ADAMW = {"amsgrad": False, "lazy": False, "bias_correction": True}
"""AdamW's options, at the values with which its checkpoint can stand for a warm-up."""


@register(Family(signature=frozenset({"betas", "eps", "warmup_steps", "bits"})))
class QAdam(Optimizer):
    """AdamW for DDP on slow networks: after a warm-up, ranks exchange 8 bits or 1 per weight.

    Warm-up is `AdamW`. After it ``v`` is frozen between refreshes, which come at widening
    intervals, and the part of ``m`` that differs between ranks travels compressed, in units of
    ``sqrt(v)`` and with error feedback::

        m = beta1 * m + (1 - beta1) * compressed_average(g)
        w = w * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + eps)

    Where ``v`` is too small to keep that step within ``2 * lr``, it is raised.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: How much of each moment a step keeps.
        eps: Added to the denominator.
        weight_decay: The share of a weight that a step at ``lr=1`` removes.
        warmup_steps: Steps of plain AdamW, with exact averaging. The same for all groups.
        bits: 8 or 1. The same for all groups.
        maximize: Climb the gradient.
        options: See `Options`.

    Examples:
        >>> import torch, leanstep
        >>> model = torch.nn.Linear(4, 4)  # on several ranks, wrapped in DDP
        >>> opt = leanstep.QAdam(model.parameters(), warmup_steps=100, bits=1)
        >>> if torch.distributed.is_initialized():
        ...     opt.attach(model)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
    """

    _continues = ("adam",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        warmup_steps: int = 100,
        bits: int = 8,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own |= {"warmup_steps": warmup_steps, "bits": bits, "maximize": maximize}
        super().__init__(params, own, options)

    def _reset_runtime(self) -> None:
        super()._reset_runtime()
        self._exchange: Exchange | None = None
        self._warmup_in_force: int | None = None

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        for name in _OF_THE_EXCHANGE:
            if type(group[name]) is not int:
                raise TypeError(f"{name} must be an integer, not {group[name]!r}")
        for name in (name for name in ("offload_gradients", "step_in_backward") if group[name]):
            raise ValueError(f"{name} cannot work with QAdam, whose ranks exchange whole buckets")
        one_of(group["bits"], "bits", WIRE_FORMATS)
        if group["warmup_steps"] < 1:
            raise ValueError(
                f"warmup_steps must be at least 1, to have a variance, not {group['warmup_steps']}"
            )
        lag = 0 if self._exchange is None else WIRE_FORMATS[group["bits"]].lag
        numbers = read_adam_numbers(group) | {"warmup_steps": group["warmup_steps"], "lag": lag}
        return rule.QAdamRule(decays=is_on(numbers["weight_decay"])), numbers

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        for name in _OF_THE_EXCHANGE:
            group.setdefault(name, self._common[name])
        _check_agreement([*self.param_groups[:1], group])
        _refuse_shards(infos := super()._checked_group(group))
        return infos

    def step_in_backward(self) -> StepInBackward:
        raise TypeError(
            "step_in_backward() cannot work with QAdam, whose step does more than update each "
            "parameter"
        )

    @property
    def _common(self) -> Group:
        return self.param_groups[0] if self.param_groups else self.defaults

    def attach(self, ddp_model: torch.nn.Module) -> None:
        """Take over the gradient exchange of a `DistributedDataParallel` model, on every rank.

        It also turns on ``skip_nonfinite``: one inf would spoil the error feedback for good.
        """
        model = uncompiled(ddp_model)
        _refuse_shards((settings := self._settings()).infos)
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(f"attach() needs a DistributedDataParallel, not {type(model).__name__}")
        if self._exchange is not None:
            raise RuntimeError("this QAdam is attached already")
        check_model(model)
        _check_coverage(settings, ddp_parameters(model))
        _check_skipping(self.param_groups)
        self._exchange = self._extension = Exchange(model, self._begin_exchange)
        self._reader.forget()  # it remembers a rule without lag
        self._claim_feedback()

    def _claim_feedback(self) -> None:
        """Give every parameter the error feedback of this rank, and report any that was lost."""
        exchange, lost_from = self._exchange, set[int]()
        averaged = set(map(id, exchange.params if exchange else ()))
        if exchange is not None:
            _turn_on_skipping(self.param_groups)
        for info in self._conformed().infos:
            entry = self.state.get(info.param, {})
            saved_ranks = int(entry[feedback.RANKS]) if feedback.RANKS in entry else 0
            is_lost = saved_ranks > 0
            if exchange is not None and id(info.param) in averaged:
                with outside_autograd():
                    is_lost = feedback.claim_feedback(info, entry, exchange.rank, exchange.ranks)
            else:
                feedback.drop_feedback(entry)
            if is_lost:
                lost_from.add(saved_ranks)
        if lost_from and self._steps_taken() > self._common["warmup_steps"]:
            rank, ranks = (exchange.rank, exchange.ranks) if exchange else (0, 1)
            cause = f"the state was saved on {max(lost_from)} ranks"
            if lost_from == {0}:
                cause = (
                    "the state has none; a distributed checkpoint restores it only after attach()"
                )
            elif exchange and lost_from == {ranks}:
                cause = "the state was saved by another rank"
            warnings.warn(
                f"QAdam reset the error feedback of rank {rank} of {ranks}, since {cause}. All "
                "other state is kept; the run goes on, but not bit for bit",
                stacklevel=3,
            )

    def _steps_taken(self) -> int:
        entries = (self.state.get(p, {}) for group in self.param_groups for p in group["params"])
        counts = [entry[STEP].reshape(()) for entry in entries if STEP in entry]
        return int(torch.stack([x.to(counts[0].device) for x in counts]).max()) if counts else 0

    def _begin_exchange(self) -> ExchangeStep:
        assert self._exchange is not None
        settings, key = self._settings_for_step(), feedback.feedback_key(self._exchange.rank)
        if any(key not in self.state.get(param, ()) for param in self._exchange.params):
            self._stamp_feedback()
            self._claim_feedback()
            self._exchange.forget()
        warmup_steps, bits = (self._common[name] for name in _OF_THE_EXCHANGE)
        scale = self._step_state.scale(self.param_groups)
        return ExchangeStep(
            settings, self.state, self._manager, self._steps_taken, warmup_steps, bits, scale
        )

    def _settings_for_step(self) -> Settings:
        self._check_edits()
        if self._exchange is None:
            self._check_unattached()
            return self._settings()
        _turn_on_skipping(self.param_groups)
        _check_coverage(settings := self._settings(), self._exchange.params)
        return settings

    def _step(self, settings: Settings, part: Part | None = None) -> None:
        with Uninterrupted():
            super()._step(settings, part)
            if self._exchange is not None:
                self._exchange.unsettled.clear()

    def _reset_entry(self, info: ParamInfo, entry: dict[str, Any]) -> None:
        super()._reset_entry(info, entry)
        if self._exchange is not None:
            self._exchange.forget()  # the warm-up may begin again
        for key in feedback.feedback_keys(entry):
            entry[key].zero_()

    def _check_edits(self) -> None:
        _check_agreement(self.param_groups)
        old, new = self._warmup_in_force, self._common["warmup_steps"]
        if old not in (None, new) and self._steps_taken() > min(old or 0, new):
            raise ValueError(
                f"warmup_steps cannot change from {old} to {new} after {self._steps_taken()} "
                "steps: the variance would get the wrong bias correction"
            )
        self._warmup_in_force = new

    def _check_unattached(self) -> None:
        if dist.is_available() and dist.is_initialized():
            _refuse_shards(self._settings().infos)
            if (ranks := dist.get_world_size()) > 1:
                raise RuntimeError(
                    f"QAdam runs on {ranks} ranks, but nothing would be compressed: call "
                    "optimizer.attach(ddp_model) on every rank before the first backward pass"
                )
        if any(isinstance(e, dict) and feedback.RANKS in e for e in self.state.values()):
            self._claim_feedback()

    def _stamp_feedback(self) -> None:
        if self._exchange is not None:
            with outside_autograd():
                for param in self._exchange.params:
                    feedback.stamp_feedback(self.state.get(param, {}), self._exchange.rank)

    def __getstate__(self) -> dict[str, Any]:
        self._stamp_feedback()
        return super().__getstate__()

    def state_dict(self) -> dict[str, Any]:
        """The exact state, with this rank's error feedback. An exact resume needs every rank's."""
        self._stamp_feedback()
        return super().state_dict()

    def _for_torch(
        self, state: dict[Any, Any], saved: list[Group], ids: list[list[Any]]
    ) -> dict[str, Any]:
        """So that torch's AdamW takes steps of equal size."""
        exported = super()._for_torch(state, saved, ids)
        for group in exported["param_groups"]:
            beta2, warmup_steps = float(group["betas"][1]), group.pop("warmup_steps")
            del group["bits"]
            group.update(amsgrad=False, decoupled_weight_decay=True)
            for entry in filter(None, map(state.get, group["params"])):
                entry[rule.EXP_AVG_SQ.key] *= _thawing(beta2, int(entry[STEP]), warmup_steps)
        return exported

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for every optimizer. Error feedback of another rank is reset, with a warning.

        AdamW's state loads too, and its steps count towards the warm-up.
        """
        with Uninterrupted():
            super().load_state_dict(state_dict)
            self._warmup_in_force = self._common["warmup_steps"]
            if self._exchange is not None:
                self._exchange.forget()
                self._claim_feedback()

    def _read_saved(self, state_dict: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        check_groups(self.param_groups, state_dict)
        entries = [state_dict["state"].get(saved_id) for saved_id in loading.saved_ids(state_dict)]
        counts = [number(e.get(STEP, 0), "step count") for e in entries if isinstance(e, Mapping)]
        # Every step that AdamW took was one of warm-up.
        warmup = {"warmup_steps": max([*map(int, counts), self._common["warmup_steps"]])}
        groups = [warmup | _as_qadam_group(saved) for saved in state_dict["param_groups"]]
        settings, state_dict = super()._read_saved(state_dict | {"param_groups": groups})
        _check_agreement(settings.groups)
        if self._exchange is not None:
            _turn_on_skipping(settings.groups)
        for info, saved_id in zip(settings.infos, loading.saved_ids(state_dict), strict=True):
            if isinstance(entry := state_dict["state"].get(saved_id), Mapping):
                feedback.check_saved_feedback(info, entry)
        return settings, state_dict


def _thawing(beta2: float, steps: int, warmup_steps: int) -> float:
    """From the bias of the last warm-up step to the bias that AdamW would now correct."""
    return (1 - beta2**steps) / (1 - beta2 ** min(steps, warmup_steps))


def _as_qadam_group(saved: Mapping[str, Any]) -> Group:
    if not saved.get("decoupled_weight_decay", True) and saved.get("weight_decay"):
        raise ValueError("the checkpoint uses L2 weight decay, but QAdam's is decoupled")
    for name, value in _OF_ADAMW.items():
        if saved.get(name, value) != value:
            raise ValueError(f"QAdam has no option {name!r}, which the checkpoint has changed")
    return {k: v for k, v in saved.items() if k not in (*_OF_ADAMW, "decoupled_weight_decay")}


def _check_agreement(groups: Sequence[Group]) -> None:
    for group in groups:
        check_agreement(group, groups[0], _OF_THE_EXCHANGE)


def _check_skipping(groups: Sequence[Group]) -> None:
    if any(g["skip_nonfinite"] is not None and not flag(g, "skip_nonfinite") for g in groups):
        raise ValueError(
            "an attached QAdam cannot take skip_nonfinite=False: one inf or NaN would spread to "
            "its whole block, and stay in the error feedback"
        )


def _turn_on_skipping(groups: Sequence[Group]) -> None:
    _check_skipping(groups)
    for group in groups:
        group["skip_nonfinite"] = True


def _refuse_shards(infos: Sequence[ParamInfo]) -> None:
    for info in infos:
        if is_dtensor(info.param) or flattened_by([info.param]):
            raise ValueError(
                f"{info.name} is sharded, but QAdam needs a whole replica on every rank: use "
                "DistributedDataParallel, or leanstep.AdamW"
            )


def _check_coverage(settings: Settings, averaged: Sequence[Tensor]) -> None:
    missing = {id(param): param for param in averaged}
    for place, param in enumerate(settings.params):
        if missing.pop(id(param), None) is None and (param.requires_grad or param.grad is not None):
            raise ValueError(
                f"{settings.info(place).name} is not one that the DDP model averages, so its "
                "replicas would drift apart"
            )
    if missing:
        raise ValueError(
            f"the DDP model trains a parameter of shape {tuple(missing.popitem()[1].shape)} that "
            "is not in this QAdam; give it all of them, or freeze the others before wrapping"
        )
