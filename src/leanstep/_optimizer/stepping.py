"""`SteppingOptimizer`, the half of every optimizer that keeps its groups and takes its steps.

This file has what a training loop runs: construction, adding groups, `step`, the loss scale and
the hooks of options that act in the backward pass. It also has pickling, which must rebuild all
of that. Everything that shows, edits, saves or loads the state is in the subclass `Optimizer`,
in base.py. Nothing here calls into that file.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from leanstep import _legacy as legacy
from leanstep._backward.offloading import GradientOffload
from leanstep._backward.stepping import BackwardSteps, StepInBackward
from leanstep._casting.casting import Casting
from leanstep._casting.saved import without_master_bits
from leanstep._checkpoint import saved_groups
from leanstep._checkpoint.identity import class_name, rule_options
from leanstep._distributed.partition import Partition
from leanstep._formats.versions import FORMAT_VERSION, VERSION_KEY
from leanstep._frameworks import ddp, zero
from leanstep._frameworks.dcp import OptimizerState
from leanstep._frameworks.lightning import OffloadedState
from leanstep._ir.rule import Rule
from leanstep._offload.transfers import finish_transfers
from leanstep._optimizer.group_config import read_group, read_lr, read_step_state
from leanstep._optimizer.reader import SettingsReader
from leanstep._options import keywords, shared
from leanstep._options.checks import scheduled
from leanstep._options.lr_ratio import RatioFunction
from leanstep._options.plain import named_dtype
from leanstep._schedule.control import INITIAL_COUNTERS
from leanstep._state.manager import StateManager
from leanstep._state.params import ELSEWHERE, ParamInfo, apply_accum_dtype
from leanstep._state.parking import Parking
from leanstep._step.plan import Extension, Part, Plan
from leanstep._step.ranks import RankCheck
from leanstep._step.results import LastStep, StepResult
from leanstep._step.settings import Group, Hyperparameters, Settings, param_info, refuse_duplicates
from leanstep._step.step_state import StepState
from leanstep._torch.modes import Uninterrupted, outside_autograd, untraced
from leanstep._torch.private import hook_step, plain_tensors
from leanstep._torch.releases import gradient_dtype


class SteppingOptimizer(torch.optim.Optimizer):
    """Keeps and checks the parameter groups, and takes steps. Only `Optimizer` derives from it.

    A step has three stages. `SettingsReader` checks the groups and turns them into `Settings`.
    `Plan` gives the parameters their state and prepares a batch of kernels. The batch then reads
    the gradients, and writes the weights and the state.

    `_reset_runtime` creates these helpers, and the flags that say when a step or a save must be
    refused. `Optimizer` uses the same helpers, and sets the flags while it has moved the state or
    the weights.
    """

    _later_options: Mapping[str, Any] = {}
    """The class's options that came after format version 4, with their defaults.

    Earlier pickles lack them, and a saved group holds them in its record.
    """
    _is_in_step = False
    """True while `step` runs, so that a nested call does not run the step hooks again."""

    def __init__(self, params: ParamsT, own: Group, options: Mapping[str, Any]) -> None:
        defaults = {**own, "maximize": own.get("maximize", False), **shared.DEFAULTS}
        owner = type(self).__name__
        if "lr" not in own or own.keys() & shared.DEFAULTS:
            raise TypeError(f"{owner}'s own options must have 'lr', and none of leanstep.Options")
        keywords.refuse_unknown_keywords(owner, options, [*defaults, shared.PROCESS_GROUP])
        defaults |= options
        process_group = defaults.pop(shared.PROCESS_GROUP, None)
        self._partition = zero.find_partition(owner, process_group)
        if defaults["lr"] is not None:
            scheduled(defaults["lr"], "lr", "learning rate")
        defaults = keywords.as_typed(defaults)
        defaults["accum_dtype"] = named_dtype(defaults["accum_dtype"])
        self.defaults = defaults
        self._reset_runtime()
        # Check the defaults even if every group overrides them. Those that may have a value for
        # each parameter are left out, since they can only be checked against a group.
        neutral = {name: shared.DEFAULTS[name] for name in shared.PER_PARAMETER}
        self._reader.read([{**defaults, "params": [], **neutral}], self.read_rule)
        super().__init__(params, defaults)
        self.state = self._new_state({})
        self._follow_options()

    def read_rule(self, group: Group) -> tuple[Rule, Hyperparameters]:
        """Return a group's rule, and the numbers that it reads by name. A subclass defines this.

        It is called before every step, and may refuse the group by raising. Among the numbers may
        be functions for `Step.on_matrices`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read_rule(self, group)")

    def _reset_runtime(self) -> None:
        """Create all that is derived from the groups and the state, and so is never saved."""
        self._reader = SettingsReader(list(self.defaults), self._partition, class_name(type(self)))
        self._manager = StateManager()
        self._ranks = RankCheck()
        with outside_autograd():
            self._step_state = StepState(self._partition, read_step_state)
        self._plan = Plan(self._manager, self._ranks.agreement, self._step_state)
        self._extension: Extension | None = None
        """What a subclass adds to each step, such as QAdam's exchange."""
        self._damage: str | None = None
        """The failure that has left the state unfit to step or to save, if there was one."""
        self._parking: Parking | None = None
        """What keeps the state on the host inside `Optimizer.parked`."""
        self._set_aside: dict[Tensor, Tensor] = {}
        """The model's own weights inside `Optimizer.ema_weights`, while it holds their average."""
        self._result = StepResult()
        self._in_backward: BackwardSteps | None = None
        self._gradient_offload: GradientOffload | None = None
        self._ddp = ddp.DdpWatch(self._place_of)
        self._casting = Casting(self)
        self._places: dict[int, tuple[int, int]] = {}
        """The last known group and position of each parameter, by its id. See `_place_of`."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The default keeps the function at hand when Python has begun to clear its modules.
        if not is_finalizing() and "state" in vars(self) and "_casting" in vars(self):
            self._casting.bequeath(self.state)

    @property
    def _is_parked(self) -> bool:
        return self._parking is not None

    def _new_state(self, entries: Mapping[Any, Any], is_offloaded: bool = False) -> OptimizerState:
        state_class = OffloadedState if is_offloaded else OptimizerState
        state = state_class(dict, entries)
        state.owner = weakref.ref(self)
        return state

    def _patch_step_function(self) -> None:
        hook_step(type(self))
        super()._patch_step_function()

    def _follow_options(self) -> None:
        """Bring the hooks of `offload_gradients` and `step_in_backward` in line with the groups."""
        groups = self.param_groups
        in_backward = self._in_backward
        if self._gradient_offload is None and any(group["offload_gradients"] for group in groups):
            self._gradient_offload = GradientOffload(self)
        if self._gradient_offload is not None:
            self._gradient_offload.follow(groups)
        if groups[0]["step_in_backward"]:
            if in_backward is None:
                self._in_backward = BackwardSteps(self, is_from_option=True)
        elif in_backward is not None and in_backward.is_from_option:
            StepInBackward(self).remove()

    def _follow_at_next_forward(self) -> None:
        """Drop the hooks on the parameters now, and set them again at the next forward pass.

        This is for a framework that is about to swap the parameters, and gives no sign when it has.
        Until then, hooks would keep the old parameters alive.
        """
        if self._gradient_offload is None and self._in_backward is None:
            return
        weak_self = weakref.ref(self)

        @untraced
        def follow(*_: object) -> None:
            hook.remove()
            optimizer = weak_self()
            if optimizer is not None:
                optimizer._follow_options()
                if optimizer._in_backward:
                    optimizer._in_backward.watch(optimizer._settings().params)

        self._gradient_offload = None
        if self._in_backward:
            self._in_backward.hooks.watch_only(())
        hook = register_module_forward_pre_hook(follow)

    def _await_state(self) -> None:
        """Finish the updates that a backward pass has begun, and raise if the state is damaged.

        Call it before reading the state outside a step, since the caller may be a backward hook.
        """
        if self._in_backward is not None:
            self._in_backward.finish_updates()
        self._refuse_damage()

    def _refuse_damage(self) -> None:
        if self._damage:
            raise RuntimeError(
                f"{self._damage}, so the optimizer's state is not whole. Load a checkpoint of the "
                "model and the optimizer before stepping or saving"
            )

    def _refuse_saving(self) -> None:
        """Raise if a checkpoint that was saved now would not resume correctly."""
        if self._in_backward is not None:
            self._in_backward.refuse_half_step()
        if self._set_aside:
            raise RuntimeError(
                "inside `with optimizer.ema_weights():` the model holds the average, so a "
                "checkpoint of both would resume from the wrong weights; save after the block"
            )

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_saving()
        self._await_state()
        self._step_state.synchronize(self.param_groups)
        self._settings()  # which turns each group's `lr_ratio` into numbers
        defaults = self.defaults
        lr_ratio = defaults["lr_ratio"]
        if callable(lr_ratio) and not isinstance(lr_ratio, RatioFunction):
            defaults = defaults | {"lr_ratio": RatioFunction(lr_ratio)}
        attributes = {
            **super().__getstate__(),
            "defaults": defaults,
            "state": defaultdict(dict, without_master_bits(self.state, self._casting.weights)),
            "_half_dtypes": self._manager.half_dtypes,
            "_keys": self._manager.keys_by_class,
        }
        if self._partition.is_partial:
            attributes["_partition"] = self._partition
        return attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(legacy.pickled_attributes(state))
        self.state = self._new_state(self.state)
        # A pickle of an earlier release lacks the options that were added since.
        added = {**shared.DEFAULTS, **legacy.added_options(self.defaults), **self._later_options}
        for group in (self.defaults, *self.param_groups):
            for name, value in added.items():
                group.setdefault(name, value)
        self.__dict__.setdefault("_partition", Partition())
        self._reset_runtime()
        self._manager.half_dtypes |= self.__dict__.pop("_half_dtypes", set())
        self._manager.keys_by_class |= self.__dict__.pop("_keys", {})
        settings = self._settings()
        settings.apply_accum_dtype()
        with outside_autograd():
            for info in settings.infos:
                if self.state.get(info.param):
                    self._manager.adopt_copy(info, self.state[info.param])
        self._ddp.look_for_wrapper(settings.params)
        self._follow_options()

    def _settings(self) -> Settings:
        """Check the groups as they are now, and return what a step needs to know of them."""
        for index, group in enumerate(self.param_groups):
            if saved_groups.is_saved(group):  # a wrapper has loaded a checkpoint on its own
                options = self._reader.last_options(index) or self.defaults
                saved_groups.make_live(group, options, self.state)
            if group.get(VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
                self._upgrade_live_group(index, group)
        # A GradScaler sets `found_inf` and `grad_scale` around its call of step().
        has_scaler = "found_inf" in self.__dict__
        return self._reader.read(self.param_groups, self.read_rule, has_scaler)

    def _upgrade_live_group(self, index: int, group: Group) -> None:
        """Upgrade a group that a pickle or ZeRO has brought from an earlier release."""
        entries = [self.state.get(param) for param in group["params"]]
        upgrades = self._upgrades(legacy.without_counters(group), entries)
        for target in (group, *self._partition.whole_groups()[index : index + 1]):
            target.update(upgrades | {VERSION_KEY: FORMAT_VERSION})

    def _upgrades(self, group: Group, entries: list[Any]) -> Group:
        """The values to add to a group that an earlier release or another class has saved.

        `entries` has the state of each of its parameters. What the group takes over from them is
        removed from them.
        """
        return {}

    def _settings_for_step(self) -> Settings:
        """The settings for a step. A subclass that has more to check before one overrides this."""
        return self._settings()

    def _place_of(self, param: Tensor) -> tuple[int, int] | None:
        """The index of a parameter's group and its position there, or None if it is in no group.

        Users may edit the groups, so the remembered place is checked. If it is wrong, all places
        are found again.
        """
        groups = self.param_groups
        index, position = self._places.get(id(param), (0, 0))
        if index < len(groups):
            params = groups[index]["params"]
            if position < len(params) and params[position] is param:
                return index, position
        self._places = {
            id(member): (index, position)
            for index, group in enumerate(groups)
            for position, member in enumerate(group["params"])
        }
        return self._places.get(id(param))

    def _info(self, param: Tensor, caller: str) -> ParamInfo:
        """Describe one parameter in constant time. `caller` names the method, for the error.

        The parameter's index among all parameters is left out, since finding it takes longer.
        """
        place = self._place_of(param)
        if place is None:
            raise ValueError(f"{caller}() was given a tensor that is not in this optimizer")
        index, position = place
        group = self.param_groups[index]
        config, numbers = read_group(group, self.read_rule)
        return param_info(group, index, position, ELSEWHERE, config, numbers)

    @untraced
    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, with options of its own. A refused group leaves no trace."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        groups = self.param_groups
        given = dict(param_group)
        try:
            infos = self._checked_group(param_group)
        except Exception:
            param_group.clear()
            param_group.update(given)
            raise
        finally:
            self.param_groups = groups  # `_add_in_torch` leaves a stand-in there if it raises
        groups.append(param_group)
        self._casting.on_new_parameters(param_group["params"])
        apply_accum_dtype(param_group["params"], param_group["accum_dtype"])
        for info in infos:
            self._places[id(info.param)] = info.group, info.position
            self._manager.note_dtype(info.param)
        self._ddp.look_for_wrapper(param_group["params"])
        if self._in_backward is not None:
            self._in_backward.take_over(param_group["params"])
        if param_group["offload_gradients"]:
            if self._gradient_offload is None:
                self._gradient_offload = GradientOffload(self)
            self._gradient_offload.watch(param_group["params"])

    def _checked_group(self, group: Group) -> list[ParamInfo]:
        """Fill in and check a new group, and describe its parameters. The group is not added yet.

        The time that this takes does not grow with the earlier groups.
        """
        self._fill_in_options(group)
        self._add_in_torch(group)

        index = len(self.param_groups)
        first = self.param_groups[0] if self.param_groups else group
        checked = self._reader.read_group(index, group, first, self.read_rule)
        read_lr(group, checked.config.rule)
        self._reader.read_step(group, checked.config.transform.clips)
        infos = [
            param_info(group, index, position, ELSEWHERE, checked.config, checked.numbers)
            for position in range(len(group["params"]))
        ]
        self._check_new_params(infos)
        return infos

    def _fill_in_options(self, group: Group) -> None:
        """Check a new group's keys, make its options plain, and add those that all groups share."""
        if saved_groups.is_saved(group):
            saved_groups.make_live(group, self.defaults, {})
        known = [
            *self.defaults,
            *INITIAL_COUNTERS,
            *saved_groups.HEADER_KEYS,
            "params",
            "param_names",
        ]
        keywords.check_stray_keys(type(self).__name__, group, known, rule_options())
        # Keys that the training loop keeps in the group for itself stay as they are.
        option_names = group.keys() & {*self.defaults, "param_names"}
        group.update(keywords.as_typed({name: group[name] for name in option_names}))
        common = self.param_groups[0] if self.param_groups else self.defaults | INITIAL_COUNTERS
        for name in (*shared.WHOLE_OPTIMIZER, *INITIAL_COUNTERS):
            group.setdefault(name, common[name])

    def _add_in_torch(self, group: Group) -> None:
        """Let torch check a new group and fill in its defaults, by adding it to a stand-in list.

        With the real list, torch would walk all earlier parameters. The stand-in tells it only
        whether the first group has names. `_check_new_params` looks for duplicates instead.
        """
        groups = self.param_groups
        self.param_groups = [{**groups[0], "params": []}] if groups else []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "optimizer contains a parameter group with dupl")
            super().add_param_group(group)
        self.param_groups = groups

    def _check_new_params(self, infos: list[ParamInfo]) -> None:
        """Raise if a new group's parameter is a duplicate, or cannot be trained as it asks."""
        refuse_duplicates(infos)
        for info in infos:
            if id(info.param) in self._places and self._place_of(info.param):
                raise ValueError(
                    f"some parameters appear in more than one parameter group: {info.name}"
                )
            if info.param.requires_grad:  # a frozen one may be anything, such as integer codes
                info.real_dtype(info.param)  # which may refuse the dtype
                if not is_lazy(info.param):
                    info.rule  # noqa: B018  # which may refuse the shape
        with_other_grad_dtype = [
            info.param for info in infos if info.config.accum_dtype not in (None, info.param.dtype)
        ]
        if with_other_grad_dtype:
            ddp.refuse_accum_dtype(with_other_grad_dtype)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_step()
        return loss

    def step_in_backward(self) -> StepInBackward:
        """From now on, ``backward()`` updates weights as their gradients arrive, and frees those.

        The results are those of `step`, which may still be called. The handle has ``remove()``, and
        ``accumulate()`` for micro-batches. Options that need all gradients at once raise.
        """
        return StepInBackward(self)

    @untraced
    def _take_step(self) -> None:
        # This is `outside_autograd` written out, since its generator would slow a small step.
        with torch.inference_mode(False), torch.no_grad(), plain_tensors():
            if self._casting.is_started:
                self._casting.before_step()
            settings = self._settings_for_step()
            self._follow_options()
            if self._in_backward:
                self._in_backward.step(settings)
            else:
                self._step(settings)

    def _step(self, settings: Settings, part: Part | None = None) -> None:
        """Step all parameters, or one part of a step in backward."""
        self._refuse_damage()
        if self._parking is not None:
            raise RuntimeError("the optimizer cannot step inside `with optimizer.parked():`")
        if self._set_aside:
            raise RuntimeError("the optimizer cannot step inside `with optimizer.ema_weights():`")
        with Uninterrupted():
            step_state = self._step_state
            groups = settings.groups
            self._manager.lent.recall()
            if self._casting.weights:
                self._casting.after_update()
            step = self._plan.prepare(settings, self.state, part, self._extension)
            is_first = part is None or part.is_first
            if is_first:
                self._ddp.stop_looking()
                self._ranks.before(step.batch, settings, step.present, step_state.last_loaded_scale)
            step_state.warn_if_unread(groups)

            scale = step_state.scale(groups)
            found_inf = vars(self).get("found_inf", 0)
            if settings.step.loss_scale == "GradScaler":
                grad_scale = vars(self).get("grad_scale")  # None once the gradients are unscaled
                scale = 1.0 if grad_scale is None else grad_scale
            inputs = () if scale is None else (scale, found_inf)

            try:
                with torch.inference_mode():  # no other mode can write tensors that were made in it
                    operands = step.batch.read(
                        step.operands, settings.hyperparameters[step.groups], inputs
                    )
                    self._damage = "a step failed after it had begun to write"
                    torch.autograd.graph.increment_version(step.written)
                    step.batch.write(operands)
                self._result = step.batch.result._replace(indices=step.indices)
                self._damage = None
            finally:
                if part is None and step.batch.offloads:
                    finish_transfers()
            if settings.step.may_skip or settings.step_state:
                step_state.after_step(groups)
            if settings.has_group_state and is_first:
                step_state.of_groups.after_step(groups)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler should leave the unscaling to `step`.

        That is the only way in which GradScaler accepts fp16 gradients. It is not always on,
        because Lightning then refuses to clip. It is also on with the option `loss_scale`, so that
        a step learns of the scaler and can refuse it.
        """
        if self.param_groups[0]["loss_scale"] is not None:
            return True
        return any(
            (gradient_dtype(param) if param.is_leaf else param.dtype) == torch.float16
            for group in self.param_groups
            for param in group["params"]
            if param.requires_grad or param.grad is not None
        )

    @untraced
    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, to call ``backward()`` on; with no scale, `loss` itself."""
        self._step_state.scale_was_read = True
        scale = self._step_state.scale(self.param_groups)
        if scale is None:
            return loss
        dtype = torch.promote_types(loss.dtype, torch.float32)
        if isinstance(scale, Tensor):
            device = scale.device if scale.is_cpu else loss.device
            scale = scale.to(device, dtype, copy=True)
        return loss.to(dtype) * scale

    @property
    def loss_scale(self) -> float:
        """The number that `scale` multiplies by."""
        self._step_state.scale_was_read = True
        self._step_state.synchronize(self.param_groups)
        group = self.param_groups[0]
        if group["loss_scale"] == "dynamic":
            return float(group["dynamic_scale"])
        return float(group["loss_scale"] or 1)

    @property
    def last_step(self) -> LastStep:
        """Whether the latest step was skipped, and its gradient norms."""
        return LastStep(self._result, self.param_groups)

    @property
    def skipped_steps(self) -> int:
        """How many steps have been skipped for inf or NaN gradients."""
        self._step_state.synchronize(self.param_groups)
        return int(self.param_groups[0]["skipped_steps"])
