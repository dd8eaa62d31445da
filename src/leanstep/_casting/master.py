"""Reads and writes a cast weight's fp32 value: its own 16 bits, and the optimizer's master bits."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from leanstep._backward.offloading import GradientOffload
from leanstep._backward.stepping import BackwardSteps
from leanstep._distributed.partition import Partition
from leanstep._formats.weights import RESIDUAL_KEYS
from leanstep._frameworks.ddp import DdpWatch
from leanstep._options.shared import kernel_seed
from leanstep._state.manager import StateManager
from leanstep._state.masters import master_weight, split_master
from leanstep._state.params import ELSEWHERE, ParamInfo
from leanstep._step.plan import Extension
from leanstep._step.settings import Group, Settings


class Owner(Protocol):
    """What casting uses of the optimizer, whose class belongs to a later layer."""

    state: Any
    param_groups: list[Group]
    _manager: StateManager
    _partition: Partition
    _ddp: DdpWatch
    _extension: Extension | None
    _in_backward: BackwardSteps | None
    _gradient_offload: GradientOffload | None
    _set_aside: dict[Tensor, Tensor]

    def register_step_post_hook(self, hook: Any) -> Any: ...
    def _place_of(self, param: Tensor) -> tuple[int, int] | None: ...
    def _info(self, param: Tensor, caller: str) -> ParamInfo: ...
    def _settings(self) -> Settings: ...


class MasterBits:
    """The way from one cast weight to its other bits. Use it with tensors in plain mode.

    The weight holds this object, which holds the optimizer weakly. An optimizer that dies leaves
    the bits here, so that the model keeps its values. They also outlast a reset of its state.
    """

    def __init__(self, optimizer: Owner, param: Tensor) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._config = optimizer._info(param, "cast_weights").config
        self._seed = kernel_seed(optimizer.param_groups[0]["seed"])
        self._entry: dict[str, Any] = {}
        """The weight's entry in the optimizer's state, as it was last seen."""

    @property
    def optimizer(self) -> Any:
        """The optimizer that has cast the weight, or None if that has died."""
        return self._optimizer()

    def inherit(self, entry: Mapping[str, Any]) -> None:
        """Keep the bits in `entry`, which is the weight's state in an optimizer that is dying."""
        self._entry = _residuals_in(self._entry) | _residuals_in(entry)

    def outlast_reset(self, param: Tensor) -> None:
        """Put the bits back if the script has dropped the weight's state. They are the model's."""
        optimizer = self.optimizer
        entry = optimizer.state.get(param)
        if entry is self._entry:
            return
        if entry is None:
            entry = {}
            if optimizer._place_of(param) is not None:  # or else it has left the optimizer too
                optimizer.state[param] = entry
        if not _residuals_in(entry):
            entry.update(_residuals_in(self._entry))
        self._entry = entry

    def forget_entry(self) -> None:
        """Let go of the weight's state, so that loading a new one can free it first."""
        self._entry = {}

    def residuals(self, param: Tensor) -> dict[str, Tensor]:
        optimizer = self.optimizer
        if optimizer is None:
            return self._entry
        if optimizer._in_backward is not None:
            optimizer._in_backward.finish_updates()
        self.outlast_reset(param)
        return _residuals_in(self._entry)

    def store_residuals(self, param: Tensor, residuals: Mapping[str, Tensor]) -> None:
        """Put the bits into the weight's state. The next step gives new tensors their place."""
        held = self.residuals(param)
        new = {}
        for key, residual in residuals.items():
            if key in held:
                held[key].data.copy_(residual)
            else:
                new[key] = residual
        optimizer = self.optimizer
        if optimizer is None:
            self._entry |= new
        elif new:
            optimizer._manager.adopt(self._info(param), new, list(new))
            self._entry.update(new)

    def read(self, param: Tensor) -> Tensor:
        """A new fp32 tensor with the weight's value, on its device and in its memory order."""
        optimizer = self.optimizer
        if optimizer is not None and param in optimizer._set_aside:
            values = optimizer.ema_weight(param)
        else:
            values = master_weight(self._info(param), self.residuals(param))
        if values.device == param.device and values.stride() == param.stride():
            return values  # type: ignore[no-any-return]
        return torch.empty_like(param, dtype=torch.float32).copy_(values)

    def write(self, param: Tensor, values: Tensor) -> None:
        """Give the weight new values. As with ``param.data``, autograd is not told."""
        visible, residuals = split_master(self._info(param), values, self._seed)
        optimizer = self.optimizer
        if optimizer is None or param not in optimizer._set_aside:
            self.store_residuals(param, residuals)
        param.data.copy_(visible)

    def _info(self, param: Tensor) -> ParamInfo:
        optimizer = self.optimizer
        if optimizer is not None and optimizer._place_of(param) is not None:
            self._config = optimizer._info(param, "cast_weights").config
        return ParamInfo(param, None, ELSEWHERE, 0, 0, self._config, {})


def _residuals_in(entry: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: entry[key] for key in RESIDUAL_KEYS if key in entry}
