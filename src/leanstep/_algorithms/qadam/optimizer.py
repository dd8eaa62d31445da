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

_EXCHANGE_OPTIONS = ("warmup_steps", "bits")
"""The options of the gradient exchange, on which all groups must agree."""
_ADAMW_OPTIONS = {"amsgrad": False, "lazy": False, "bias_correction": True}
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
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "bits": bits,
            "maximize": maximize,
        }
        super().__init__(params, defaults, options)

    def _reset_runtime(self) -> None:
        super()._reset_runtime()
        self._exchange: Exchange | None = None
        """The gradient exchange, from `attach` on."""
        self._warmup_in_force: int | None = None
        """The `warmup_steps` of the last step or load, against which an edit is checked."""

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        for name in _EXCHANGE_OPTIONS:
            if type(group[name]) is not int:
                raise TypeError(f"{name} must be an integer, not {group[name]!r}")
        for name in ("offload_gradients", "step_in_backward"):
            if group[name]:
                raise ValueError(
                    f"{name} cannot work with QAdam, whose ranks exchange whole buckets"
                )
        one_of(group["bits"], "bits", WIRE_FORMATS)
        if group["warmup_steps"] < 1:
            raise ValueError(
                f"warmup_steps must be at least 1, to have a variance, not {group['warmup_steps']}"
            )
        lag = 0 if self._exchange is None else WIRE_FORMATS[group["bits"]].lag
        numbers = read_adam_numbers(group) | {"warmup_steps": group["warmup_steps"], "lag": lag}
        return rule.QAdamRule(decays=is_on(numbers["weight_decay"])), numbers

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        for name in _EXCHANGE_OPTIONS:
            group.setdefault(name, self._common[name])
        _check_agreement([*self.param_groups[:1], group])
        infos = super()._checked_group(group)
        _refuse_shards(infos)
        return infos

    def step_in_backward(self) -> StepInBackward:
        raise TypeError(
            "step_in_backward() cannot work with QAdam, whose step does more than update each "
            "parameter"
        )

    @property
    def _common(self) -> Group:
        """The group from which to read the options that all groups share."""
        return self.param_groups[0] if self.param_groups else self.defaults

    def attach(self, ddp_model: torch.nn.Module) -> None:
        """Take over the gradient exchange of a `DistributedDataParallel` model, on every rank.

        It also turns on ``skip_nonfinite``: one inf would spoil the error feedback for good.
        """
        model = uncompiled(ddp_model)
        settings = self._settings()
        _refuse_shards(settings.infos)
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(f"attach() needs a DistributedDataParallel, not {type(model).__name__}")
        if self._exchange is not None:
            raise RuntimeError("this QAdam is attached already")
        check_model(model)
        _check_coverage(settings, ddp_parameters(model))
        _check_skipping(self.param_groups)
        self._exchange = Exchange(model, self._begin_exchange)
        self._extension = self._exchange
        self._reader.forget()  # `read_rule` gives another lag now that there is an exchange
        self._claim_feedback()

    def _claim_feedback(self) -> None:
        """Give each averaged parameter this rank's error feedback, and drop all other feedback.

        If feedback is lost after the warm-up, this warns.
        """
        exchange = self._exchange
        averaged_ids: set[int] = set()
        if exchange is not None:
            averaged_ids = set(map(id, exchange.params))
            _turn_on_skipping(self.param_groups)
        lost_world_sizes: set[int] = set()
        for info in self._conformed().infos:
            entry = self.state.get(info.param, {})
            saved_ranks = int(entry[feedback.RANKS]) if feedback.RANKS in entry else 0
            if exchange is not None and id(info.param) in averaged_ids:
                with outside_autograd():
                    is_lost = feedback.claim_feedback(info, entry, exchange.rank, exchange.ranks)
            else:
                feedback.drop_feedback(entry)
                is_lost = saved_ranks > 0
            if is_lost:
                lost_world_sizes.add(saved_ranks)
        if lost_world_sizes and self._steps_taken() > self._common["warmup_steps"]:
            warnings.warn(_lost_feedback_message(exchange, lost_world_sizes), stacklevel=3)

    def _steps_taken(self) -> int:
        """The largest step count of any parameter. Reading it waits for the device, once."""
        counts = []
        for group in self.param_groups:
            for param in group["params"]:
                entry = self.state.get(param, {})
                if STEP in entry:
                    counts.append(entry[STEP].reshape(()))
        if not counts:
            return 0
        device = counts[0].device
        return int(torch.stack([count.to(device) for count in counts]).max())

    def _begin_exchange(self) -> ExchangeStep:
        """Check the optimizer, and return what the exchange needs to know for this step."""
        assert self._exchange is not None
        settings = self._settings_for_step()
        key = feedback.feedback_key(self._exchange.rank)
        if any(key not in self.state.get(param, ()) for param in self._exchange.params):
            self._stamp_feedback()
            self._claim_feedback()
            self._exchange.forget()
        warmup_steps = self._common["warmup_steps"]
        bits = self._common["bits"]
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
        settings = self._settings()
        _check_coverage(settings, self._exchange.params)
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
        """Raise if the groups disagree on the exchange, or `warmup_steps` was changed too late."""
        _check_agreement(self.param_groups)
        old = self._warmup_in_force
        new = self._common["warmup_steps"]
        if old is not None and old != new and self._steps_taken() > min(old, new):
            raise ValueError(
                f"warmup_steps cannot change from {old} to {new} after {self._steps_taken()} "
                "steps: the variance would get the wrong bias correction"
            )
        self._warmup_in_force = new

    def _check_unattached(self) -> None:
        """Refuse to step on several ranks without `attach`. On one, drop any loaded feedback."""
        if dist.is_available() and dist.is_initialized():
            _refuse_shards(self._settings().infos)
            ranks = dist.get_world_size()
            if ranks > 1:
                raise RuntimeError(
                    f"QAdam runs on {ranks} ranks, but nothing would be compressed: call "
                    "optimizer.attach(ddp_model) on every rank before the first backward pass"
                )
        if any(
            isinstance(entry, dict) and feedback.RANKS in entry for entry in self.state.values()
        ):
            self._claim_feedback()

    def _stamp_feedback(self) -> None:
        """Mark this rank's error feedback with the step that it belongs to."""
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
        """Export AdamW's groups, with the variance rescaled so that its steps keep their size."""
        exported = super()._for_torch(state, saved, ids)
        for group in exported["param_groups"]:
            beta2 = float(group["betas"][1])
            warmup_steps = group.pop("warmup_steps")
            del group["bits"]
            group.update(amsgrad=False, decoupled_weight_decay=True)
            for param_id in group["params"]:
                if entry := state.get(param_id):
                    factor = _variance_factor(beta2, int(entry[STEP]), warmup_steps)
                    entry[rule.EXP_AVG_SQ.key] *= factor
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
        # Every step that AdamW took was one of warm-up. QAdam's own groups override this value.
        warmup = {
            "warmup_steps": max([*_saved_step_counts(state_dict), self._common["warmup_steps"]])
        }
        groups = [warmup | _as_qadam_group(saved) for saved in state_dict["param_groups"]]
        settings, state_dict = super()._read_saved(state_dict | {"param_groups": groups})
        _check_agreement(settings.groups)
        if self._exchange is not None:
            _turn_on_skipping(settings.groups)
        for info, saved_id in zip(settings.infos, loading.saved_ids(state_dict), strict=True):
            entry = state_dict["state"].get(saved_id)
            if isinstance(entry, Mapping):
                feedback.check_saved_feedback(info, entry)
        return settings, state_dict


def _lost_feedback_message(exchange: Exchange | None, lost_world_sizes: set[int]) -> str:
    """The warning for error feedback that was reset.

    `lost_world_sizes` has the numbers of ranks on which it was saved, with 0 for none saved.
    """
    rank = 0 if exchange is None else exchange.rank
    ranks = 1 if exchange is None else exchange.ranks
    if lost_world_sizes == {0}:
        cause = "the state has none; a distributed checkpoint restores it only after attach()"
    elif exchange is not None and lost_world_sizes == {ranks}:
        cause = "the state was saved by another rank"
    else:
        cause = f"the state was saved on {max(lost_world_sizes)} ranks"
    return (
        f"QAdam reset the error feedback of rank {rank} of {ranks}, since {cause}. All "
        "other state is kept; the run goes on, but not bit for bit"
    )


def _saved_step_counts(state_dict: dict[str, Any]) -> list[int]:
    counts = []
    for saved_id in loading.saved_ids(state_dict):
        entry = state_dict["state"].get(saved_id)
        if isinstance(entry, Mapping):
            counts.append(int(number(entry.get(STEP, 0), "step count")))
    return counts


def _variance_factor(beta2: float, steps: int, warmup_steps: int) -> float:
    """The factor that gives QAdam's variance the bias that AdamW corrects after `steps` steps.

    QAdam's variance keeps the bias that it had at the last step of the warm-up.
    """
    return (1 - beta2**steps) / (1 - beta2 ** min(steps, warmup_steps))


def _as_qadam_group(saved: Mapping[str, Any]) -> Group:
    """A saved group without AdamW's own options. Raises if they ask for what QAdam cannot do."""
    if not saved.get("decoupled_weight_decay", True) and saved.get("weight_decay"):
        raise ValueError("the checkpoint uses L2 weight decay, but QAdam's is decoupled")
    for name, value in _ADAMW_OPTIONS.items():
        if saved.get(name, value) != value:
            raise ValueError(f"QAdam has no option {name!r}, which the checkpoint has changed")
    dropped = (*_ADAMW_OPTIONS, "decoupled_weight_decay")
    return {name: value for name, value in saved.items() if name not in dropped}


def _check_agreement(groups: Sequence[Group]) -> None:
    for group in groups:
        check_agreement(group, groups[0], _EXCHANGE_OPTIONS)


def _check_skipping(groups: Sequence[Group]) -> None:
    for group in groups:
        if group["skip_nonfinite"] is not None and not flag(group, "skip_nonfinite"):
            raise ValueError(
                "an attached QAdam cannot take skip_nonfinite=False: one inf or NaN would spread "
                "to its whole block, and stay in the error feedback"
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
    """Raise unless the optimizer trains exactly the parameters that DDP has `averaged`."""
    missing = {id(param): param for param in averaged}
    for index, param in enumerate(settings.params):
        is_averaged = missing.pop(id(param), None) is not None
        if not is_averaged and (param.requires_grad or param.grad is not None):
            raise ValueError(
                f"{settings.info(index).name} is not one that the DDP model averages, so its "
                "replicas would drift apart"
            )
    if missing:
        _, example = missing.popitem()
        raise ValueError(
            f"the DDP model trains a parameter of shape {tuple(example.shape)} that "
            "is not in this QAdam; give it all of them, or freeze the others before wrapping"
        )
