"""`Optimizer`, the public base class, with the methods that show, edit, save and load the state.

It derives from `SteppingOptimizer`, in stepping.py, which keeps the groups and takes the steps.
An ordinary step runs nothing in this file. The methods here decide the order of their work and
when to refuse it, and leave the formats of checkpoints to `leanstep._checkpoint`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from leanstep._checkpoint import (
    average,
    editing,
    groups,
    identity,
    loading,
    models,
    naming,
    saved_groups,
    saving,
    templates,
)
from leanstep._checkpoint.exporting import exported_groups, exported_state
from leanstep._checkpoint.foreign import quantized_adam, references
from leanstep._distributed.sharding import local_part
from leanstep._formats.versions import VERSION_KEY
from leanstep._formats.weights import RESIDUAL_HIGH
from leanstep._frameworks import accelerate, dcp
from leanstep._optimizer.group_config import read_step_state, saved_formats
from leanstep._optimizer.stepping import SteppingOptimizer
from leanstep._options import shared
from leanstep._options.shared import kernel_seed
from leanstep._schedule.control import INITIAL_COUNTERS
from leanstep._state.allocate import still_to_pin
from leanstep._state.blank import is_blank
from leanstep._state.manager import replace_entry
from leanstep._state.masters import master_weight
from leanstep._state.memory import Memory, measure
from leanstep._state.params import STEP, ParamInfo, declared_keys
from leanstep._state.parking import Parking
from leanstep._step.settings import Group, Settings
from leanstep._torch import pinned
from leanstep._torch.modes import Uninterrupted, outside_autograd, untraced
from leanstep._torch.private import load_hooks
from leanstep._torch.tensors import real_view, why_unreadable


class Optimizer(SteppingOptimizer):
    """The base of leanstep's optimizers. A subclass needs only `read_rule`.

    Groups, `step` and the loss scale are inherited. This class adds the ways to read and edit the
    state, the master weights and the weight average, and to save and load them.

    Args:
        params: Parameters, named parameters or groups.
        own: The subclass's own options with their defaults, ``lr`` among them.
        options: The user's other keywords; see `Options`.
    """

    _neutral_options: Mapping[str, Any] = {}
    """The options that torch's matching class lacks, at the values that give torch's behaviour."""
    _continues: tuple[str, ...] = ()
    """The other families of classes whose checkpoints this class can resume from."""

    def _conformed(self) -> Settings:
        """Bring the state and the groups' counters up to date, and return the settings.

        Every parameter that needs state then has the state that its group asks for, with the two
        exceptions below.
        """
        self._await_state()
        settings = self._settings()
        params = settings.params
        indices: Iterable[int] = range(len(params))
        if self._is_parked:
            # State that exists must stay on the host.
            indices = [index for index in indices if not self.state.get(params[index])]
        elif accelerate.is_moving_state():
            # The model is not sharded yet, so new state would have its full size on every rank.
            indices = [index for index in indices if self.state.get(params[index])]
        with Uninterrupted(), outside_autograd():
            self._plan.conform(settings, self.state, indices)
            self._step_state.synchronize(self.param_groups)
        return settings

    def memory(self) -> Memory:
        """The bytes of state held, by kind, group and tensor. Print it for a table."""
        with outside_autograd():
            return measure(self._conformed().infos, self.state)

    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of a weight at the full precision that the optimizer keeps: fp32 or wider."""
        info = self._info(param, "master_weight")
        return _on_device_of(param, self._full_precision(info))

    def ema_weight(self, param: Tensor) -> Tensor:
        """A copy of a weight's moving average, in fp32 or wider. Its group needs ``ema_decay``."""
        info = self._info(param, "ema_weight")
        if not info.config.observer:
            raise ValueError(f"{info.name} has no average, since its group has no ema_decay")
        return _on_device_of(param, self._full_precision(info, averaged=True))

    def _full_precision(self, info: ParamInfo, averaged: bool = False) -> Tensor:
        """A copy of a parameter's master weight or, with `averaged`, its average if it has one."""
        self._await_state()
        info = replace(info, set_aside=self._set_aside.get(info.param))
        if reason := why_unreadable(real_view(info.local)):
            raise ValueError(f"{info.name} {reason}")
        with outside_autograd():
            entry = self._manager.current(info, self.state)
            if not (averaged and info.config.observer):
                return master_weight(info, entry)
            # `entry` is a copy without stale keys. If there were none, settle the live entry, so
            # that later edits of the weight do not move the average.
            if entry and entry.keys() == self.state[info.param].keys() and not self._is_parked:
                seed = kernel_seed(self.param_groups[0]["seed"])
                entry = self.state[info.param]
                average.settle(info, entry, seed, self._manager)
            return average.average_weight(info, entry)

    def master_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """``model.state_dict()`` with every trained weight at master precision.

        Loaded into a 16-bit model, it gives the weights that the model has now. For that, a value
        half-way between two of them is moved by the last bit of fp32. Weights with offloaded state
        come on the host.
        """
        return models.state_dict_with(model, self._trained("master"), self._exportable)

    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Like `master_state_dict`, with the average in place of each weight that has one."""
        return models.state_dict_with(
            model, self._trained("ema"), partial(self._exportable, averaged=True)
        )

    def _exportable(self, info: ParamInfo, averaged: bool = False) -> Tensor:
        """`_full_precision`, with a master weight adjusted so that it casts to the model's."""
        if averaged and info.config.observer:
            return self._full_precision(info, averaged)
        with_real_weight = replace(info, set_aside=self._set_aside.get(info.param))
        return models.without_ties(with_real_weight, self._full_precision(info))

    def _trained(self, wanted: Literal["master", "ema"]) -> list[ParamInfo]:
        """The parameters that are or were trained. Raises if it cannot give `wanted` weights."""
        settings = self._settings()
        if self._partition.whole_groups():
            raise ValueError(
                "under ZeroRedundancyOptimizer other ranks hold state too; take each rank's "
                f"weights with {wanted}_weight()"
            )
        if wanted == "ema" and not any(config.observer for config in settings.configs):
            raise ValueError("there is no weight average, since no group has an ema_decay")
        return [
            info
            for info in settings.infos
            if info.param.requires_grad or self.state.get(info.param)
        ]

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """The model holds the average inside the block, and its own exact weights after it.

        Meanwhile its own weights are kept where the state is, and stepping, saving and loading
        raise.
        """
        infos = [info for info in self._trained("ema") if info.config.observer]
        if self._set_aside:  # an outer block has swapped the weights already
            yield
            return
        try:
            models.swap_in(infos, partial(self._full_precision, averaged=True), self._set_aside)
            yield
        finally:
            models.swap_back(self._set_aside)

    @contextmanager
    def decoded_state(self, param: Tensor) -> Iterator[dict[str, Any]]:
        """A parameter's ``step``, moments and other state as plain fp32, to read or to edit.

        With ``ema_decay`` there is also ``ema_lag``, the average less the weight. Edits are encoded
        when the block ends, unless it raises. Reading changes no bit. Inside, the parameter may be
        resized, or replaced in its group. For a DTensor, every rank of its mesh must make the call.
        """
        self._await_state()
        before = self._indexed_info(param)
        seed = kernel_seed(self.param_groups[0]["seed"])
        with Uninterrupted(), outside_autograd(), self._on_device(param):
            self._manager.conform(before, self.state, seed)
            decoded = editing.decoded_entry(before, self.state[param])
            original = {key: tensor.clone() for key, tensor in decoded.items()}
        yield decoded
        if self._place_of(param) is None:  # the block has replaced it in its group
            param = self.param_groups[before.group]["params"][before.position]
        # The block may have moved the entry to the new parameter itself.
        owner = before.param if before.param in self.state else param
        with Uninterrupted(), outside_autograd(), self._on_device(owner):
            info = self._indexed_info(param)
            entry = self.state[owner]
            self._manager.lent.recall()
            if keys := editing.edited_keys(before, original, decoded):
                entry = editing.encoded_entry(info, decoded, keys, entry, seed, self._manager)
            if owner is not param:
                self.state[param] = self.state.pop(owner)
            replace_entry(self.state, param, entry)

    @contextmanager
    def _on_device(self, param: Tensor) -> Iterator[None]:
        """Inside `parked`, bring one parameter's state to its device for the time of the block."""
        if self._parking is None:
            yield
            return
        entry = self.state[param]
        self._parking.bring_back([entry])
        try:
            yield
        finally:
            self._parking.park([entry])

    def _indexed_info(self, param: Tensor) -> ParamInfo:
        """Like `_info`, with the parameter's index among those of all groups."""
        info = self._info(param, "decoded_state")
        earlier_groups = self.param_groups[: info.group]
        info.index = sum(len(group["params"]) for group in earlier_groups) + info.position
        return info

    def reset_state(self, params: Tensor | Iterable[Tensor] | None = None) -> None:
        """Forget the state and step counts of `params`, or of all, as before a first step.

        The weight average starts again. Master weights, the loss scale and the counts of skipped
        steps stay, and so do the groups' counts unless all state is reset.
        """
        if self._in_backward is not None:
            self._in_backward.finish_updates()
        if params is None:
            settings = self._settings()
            infos = settings.infos
            self._step_state.synchronize(self.param_groups)
            for own_groups in (self.param_groups, self._partition.whole_groups()):
                for group, config in zip(own_groups, settings.configs, strict=False):
                    group.update(settings.step_state | config.group_state)
            self._step_state.synchronize(self.param_groups)  # a CUDA graph reads no group
        else:
            chosen = [params] if isinstance(params, Tensor) else params
            infos = [self._info(param, "reset_state") for param in chosen]
        with Uninterrupted(), outside_autograd(), torch.inference_mode():
            self._ranks.restarts += 1
            for info in infos:
                self._reset_entry(info, self.state.get(info.param, {}))

    def _reset_entry(self, info: ParamInfo, entry: dict[str, Any]) -> None:
        """Zero a parameter's step count and the state that its rule declares, in place."""
        if not entry:
            return
        for key in entry.keys() & {STEP, *declared_keys(info.layout)}:
            if isinstance(entry[key], Tensor):
                entry[key] = entry[key].zero_()
            else:
                entry[key] = 0

    @contextmanager
    def parked(self) -> Iterator[None]:
        """Move all state to the host, and free the device's copy until the block ends.

        Inside, the state can be saved and loaded, but `step` raises.
        """
        if self._is_parked:
            yield
            return
        with outside_autograd():
            settings = self._settings()
            held = [index for index, param in enumerate(settings.params) if self.state.get(param)]
            self._plan.conform(settings, self.state, held)
        self._plan.forget()
        parking = self._parking = Parking()
        try:
            parking.park(self.state.values())
            yield
        finally:
            self._parking = None
            parking.end()

    def state_dict(self) -> dict[str, Any]:
        """The exact state, as plain tensors and numbers. As in torch, the tensors are not copies.

        The state of a DTensor comes as DTensors, and every rank of its mesh must make the call.
        """
        self._refuse_saving()
        settings = self._conformed()

        def convert(_: object, live: dict[str, Any]) -> dict[str, Any]:
            with outside_autograd():
                return saving.saved_form(self, live, settings)

        # This hook runs first, so that the user's hooks see what is saved.
        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def _saved_entry(self, info: ParamInfo, entry: dict[str, Any]) -> dict[str, Any]:
        """The entry to save for a parameter. A subclass may save more than the live `entry`."""
        return entry

    def _result_of_run(self, info: ParamInfo, entry: Mapping[str, Any]) -> Tensor:
        """A new tensor with the weight that a finished model should have, at master precision."""
        return models.without_ties(info, master_weight(info, entry))

    def _adds_to_weight(self, entry: Mapping[str, Any]) -> bool:
        """Whether `_result_of_run` may differ from the weight that the model holds."""
        return RESIDUAL_HIGH.name in entry

    def _float_keys(self, info: ParamInfo) -> frozenset[str]:
        """The keys of a parameter's saved state under which integers stand for floats."""
        return declared_keys(info.layout)

    def sharded_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The exact state by the model's names, for ``torch.distributed.checkpoint``.

        Nothing is gathered. Every rank must make the call.
        """
        self._partition.mirror(self.param_groups, to_wrapper=False)
        settings = self._settings()
        infos = settings.infos_of_every_group()
        names = naming.parameter_names(model, infos)
        common_keys = (VERSION_KEY, *shared.WHOLE_OPTIMIZER, *INITIAL_COUNTERS)
        return naming.by_name(self, self.state_dict(), settings, infos, names, common_keys)

    def load_sharded_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Load what `sharded_state_dict` gave, as `load_state_dict` does but matching by name."""
        infos = self._settings().infos_of_every_group()
        names = naming.parameter_names(model, infos)
        by_group = naming.by_group(state_dict, infos, names, self.param_groups)
        if naming.TEMPLATE in state_dict:
            templates.refuse_uncounted(infos, by_group, is_filled=True)
        self.load_state_dict(by_group)

    def load_distributed(
        self, model: nn.Module, directory: str | os.PathLike[str], key: str = "optimizer"
    ) -> None:
        """Load a ``torch.distributed.checkpoint`` of torch's optimizer or of any leanstep setting.

        It goes by the checkpoint's own metadata, so it needs no matching options and drops nothing.
        Otherwise it is like `load_state_dict`. Every rank must make the call.

        Args:
            model: The model, by whose names state is matched. Its weights are not loaded.
            directory: The checkpoint's folder.
            key: The optimizer's key in the dict that was saved. Nested keys are joined by dots.
        """
        from leanstep._checkpoint.distributed import read_for  # torch's package is slow to import

        state_dict = read_for(self._settings(), model, os.fspath(directory), key)
        self.load_state_dict(state_dict)

    def export_state_dict(self) -> dict[str, Any]:
        """A decoded copy of the state, as the matching ``torch.optim`` class would save it."""
        settings = self._conformed()
        with outside_autograd():
            state = exported_state(settings.infos, self.state)
        ids = [list(range(start, stop)) for start, stop in pairwise(settings.bounds)]
        return self._for_torch(state, self.param_groups, ids)

    def _for_torch(
        self, state: dict[Any, Any], saved: list[Group], ids: list[list[Any]]
    ) -> dict[str, Any]:
        """A state dict of decoded `state` and the `saved` groups, without what torch lacks.

        `ids` has, for each group, the keys of its parameters in `state`.
        """
        return {"state": state, "param_groups": exported_groups(saved, ids, self._neutral_options)}

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load leanstep's state in any format, or that of the class that this one stands in for.

        Nothing changes unless all of it fits. Options come from the checkpoint, with a warning for
        those that torch does not have. ``moments``, ``master_bits``, ``backend``, both offloads and
        ``step_in_backward`` stay, and a weight average that is on stays on, in its format. Named
        parameters are matched by name.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        if self._set_aside:
            raise RuntimeError("state cannot be loaded inside `with optimizer.ema_weights():`")
        state_dict = dict(state_dict)
        for pre_hook in load_hooks(self, "pre"):
            replacement = pre_hook(self, state_dict)
            if replacement is not None:
                state_dict = replacement
        with outside_autograd():
            self._step_state.synchronize(self.param_groups)
            settings, state_dict = self._read_saved(state_dict)
            templates.refuse_incomplete(settings.infos, state_dict, self.state)
            templates.refuse_uncounted(settings.infos, state_dict, dcp.is_loading())
            state_dict = loading.with_floats(settings.infos, state_dict)
            entries = loading.saved_entries(settings.infos, state_dict, saved_formats(state_dict))
            groups.warn_of_overrides(self.param_groups, settings.groups, self.defaults)
            with Uninterrupted(), self._casting.loading(saved_groups.cast_in(settings, state_dict)):
                self._replace_state(settings, entries, loading.unowned_entries(state_dict))
                self._ranks.restarts += 1
        if accelerate.is_swapping_parameters():
            self._follow_at_next_forward()
        for post_hook in load_hooks(self, "post"):
            post_hook(self)

    def _read_saved(self, state_dict: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        """The settings that loading would give, and the state dict in this optimizer's order."""
        state_dict = quantized_adam.with_torchs_groups(state_dict)
        groups.check_groups(self.param_groups, state_dict)
        unpacked = [
            self._adapted_group(saved_groups.unpacked(saved, self.defaults))
            for saved in state_dict["param_groups"]
        ]
        state_dict = state_dict | {"param_groups": unpacked}
        state_dict = self._upgraded(references.translated(state_dict))
        state_dict = groups.in_order_of(self.param_groups, state_dict)
        merged = groups.merged_groups(self.param_groups, state_dict)
        class_name = identity.class_name(type(self))
        for group, saved in zip(merged, state_dict["param_groups"], strict=True):
            groups.refuse_other_class(saved, class_name, self.defaults, self._continues)
            read_step_state(group, INITIAL_COUNTERS)  # which refuses counters that are invalid
        settings = self._reader.read(merged, self.read_rule)
        for group, config in zip(merged, settings.configs, strict=True):
            read_step_state(group, config.step_state | config.group_state)
        return settings, state_dict

    def _upgraded(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A copy of a state dict with unpacked groups, under live keys and with `_upgrades`."""
        state_dict = loading.with_live_keys(state_dict)
        upgraded = []
        for saved in state_dict["param_groups"]:
            entries = [state_dict["state"].get(saved_id) for saved_id in saved["params"]]
            upgraded.append(saved | self._upgrades(saved, entries))
        return state_dict | {"param_groups": upgraded}

    def _adapted_group(self, saved: Group) -> Group:
        """A saved group in this class's terms. A subclass with `_continues` may translate it."""
        return saved

    def _replace_state(
        self, settings: Settings, entries: list[loading.SavedEntry], unowned: dict[Any, Any]
    ) -> None:
        """Replace the state and the groups' options by those of a checkpoint that was checked.

        The old state is freed first, so that the two never take memory at once. There is no way
        back from there, so a load that fails or is interrupted is tried once more.

        Args:
            settings: The settings with the checkpoint's options.
            entries: The saved state of the parameters.
            unowned: What wrappers keep in the state under keys that are no parameter's.
        """
        loaded = [entry.info for entry in entries if entry.tensors]
        pinned.require_room(sum(size for _, size in still_to_pin(loaded, self.state)))
        self._plan.forget()
        if not all(isinstance(entry, dict) and is_blank(entry) for entry in self.state.values()):
            self._damage = "load_state_dict() failed after it had freed the old state"
        is_offloaded = any(config.offload for config in settings.configs)
        state = self._new_state(unowned, is_offloaded)
        self.state = self._new_state({})

        def finish() -> None:
            with pinned.Reservation(still_to_pin(loaded, state)).active():
                loading.fill_state(state, entries, settings.seed, self._manager)
            if any(entry.stored is not None for entry in entries):
                self._plan.conform(settings, state, range(len(entries)), loaded=True)
            self.state = state
            for group, merged in zip(self.param_groups, settings.groups, strict=True):
                group.update(merged)
            self._step_state.adopt(self.param_groups)
            self._partition.mirror(self.param_groups, to_wrapper=True)
            self._damage = None
            if self._in_backward is not None:
                self._in_backward.on_load()
            if self._parking is not None:
                self._parking.forget()
                self._parking.park(state.values())

        try:
            finish()
        except BaseException as error:
            if any(map(_loads_with_collectives, settings.infos)):
                raise  # the other ranks would not repeat their part
            finish()
            if not isinstance(error, Exception):
                raise  # an interrupt must still reach the caller


def _loads_with_collectives(info: ParamInfo) -> bool:
    """Whether ranks may have to communicate to load this parameter's state."""
    if not info.sharding:
        return False
    return info.sharding.splits_blocks or info.estimates_span_ranks


def _on_device_of(param: Tensor, value: Tensor) -> Tensor:
    if local_part(value).device == local_part(param).device:
        return value
    return value.to(param.device)
