"""The entries of a .pdopt file, as the state of each parameter under torch's keys."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._paddle.file import PaddleFile
from leanstep._state.params import STEP, ParamInfo

_MOMENT_KINDS = {
    "exp_avg": "moment1",
    "exp_avg_sq": "moment2",
    "max_exp_avg_sq": "moment2_max",
    "momentum_buffer": "velocity",
}
_POWER_KINDS = ("beta1_pow_acc", "beta2_pow_acc")
_ANY_KIND = "|".join([*_MOMENT_KINDS.values(), *_POWER_KINDS])
# The two groups are the parameter's inner name and the kind of state.
_KEY = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_({_ANY_KIND})_\d+")
_SCALE = ".SCALE_VALUE"
_MASTERS = "master_weights"
_SCHEDULER = "LR_Scheduler"


class PaddleState:
    """Hands out each parameter's state once, so that what is left over can be refused."""

    def __init__(self, file: PaddleFile) -> None:
        self.file = file
        self.scheduler = self._dict(_SCHEDULER) or None
        self._masters = self._dict(_MASTERS)
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)  # by static name, then kind
        for key in file.entries:
            if key in (_SCHEDULER, _MASTERS) or key.endswith(_SCALE):
                continue
            match = _KEY.fullmatch(key)
            if match is None:
                raise file.error(key, "is no state of Paddle's AdamW, Adam, Lamb or Momentum")
            static_name, kind = match.groups()
            other = self._keys[static_name].setdefault(kind, key)
            if other != key:
                raise file.error(key, f"repeats {other!r}")

    def _dict(self, key: str) -> dict[str, Any]:
        value = self.file.entries.get(key, {})
        if not isinstance(value, dict):
            raise self.file.error(key, "is not a dict")
        return value

    def master(self, static_name: str, shape: torch.Size) -> Tensor | None:
        if static_name not in self._masters:
            return None
        return self._checked(f"{_MASTERS}[{static_name}]", self._masters[static_name], shape)

    def take(
        self,
        static_name: str,
        shape: torch.Size,
        info: ParamInfo,
        betas: Sequence[float | Tensor],
        steps: int | None,
    ) -> dict[str, Any]:
        """The state of a weight of `shape`, in Paddle's layout; empty if it never took a step."""
        keys = self._keys.pop(static_name, None)
        if keys is None:
            return {}
        moments = {moment.key: _MOMENT_KINDS[moment.key] for moment in info.rule.moments}
        needed = list(moments.values())
        if betas:
            needed += _POWER_KINDS
        for kind, key in keys.items():
            if kind not in needed:
                raise self.file.error(
                    key, "is not state that this optimizer keeps: check its class and options"
                )
        for kind in needed:
            if kind not in keys:
                raise self.file.error(f"{static_name}_{kind}", f"is missing for {info.name}")
        state: dict[str, Any] = {
            name: self._moment(keys[kind], shape) for name, kind in moments.items()
        }
        if steps is not None:
            state[STEP] = steps
        elif betas:
            state[STEP] = self._steps([keys[kind] for kind in _POWER_KINDS], betas)
        return state

    def refuse_leftovers(self) -> None:
        if self._keys:
            keys_by_kind = next(iter(self._keys.values()))
            raise self.file.error(
                next(iter(keys_by_kind.values())),
                "is the state of a parameter that the optimizer lacks, or of another run's",
            )

    def _checked(self, key: str, value: object, shape: torch.Size) -> Tensor:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            raise self.file.error(key, "is not an array of floats")
        if value.shape != shape:
            problem = f"has shape {tuple(value.shape)}, where {tuple(shape)} is needed"
            raise self.file.error(key, problem)
        return value

    def _moment(self, key: str, shape: torch.Size) -> Tensor:
        moment = self._checked(key, self.file.entries[key], shape)
        scale = self.file.entries.get(key + _SCALE, 0)
        if not isinstance(scale, int | float) or math.isnan(scale):
            raise self.file.error(key + _SCALE, "is not a number")
        if scale == math.inf:  # the scale of all zeros, which were then stored as NaN
            return torch.zeros(shape)
        if not moment.isfinite().all():
            raise self.file.error(key, "holds inf or NaN")
        return moment.float() / scale if scale > 0 else moment

    def _steps(self, keys: Sequence[str], betas: Sequence[float | Tensor]) -> int:
        """Works out how many steps a parameter has taken.

        Paddle keeps no count, only each beta to the power of the next step's number.
        """
        bases = []
        powers = []
        for key, beta in zip(keys, betas, strict=True):
            power = self._checked(key, self.file.entries[key], torch.Size([1]))
            if power.itemsize < 4:
                raise self.file.error(key, "has too few bits to count the steps by: pass steps=")
            if not 0 <= power.item() < 1:
                raise self.file.error(key, f"is {power.item()}, which is no power of a beta")
            bases.append(torch.tensor(float(beta), dtype=power.dtype).item())
            # Any count from where the power underflows gives the same correction, which is 1.
            powers.append(max(power.item(), torch.finfo(power.dtype).tiny))
        # The power of the largest beta is the last to underflow.
        largest_base, its_power = max(zip(bases, powers, strict=True))
        exponent = 1
        if 0 < largest_base < 1:
            exponent = max(1, round(math.log(its_power) / math.log(largest_base)))
        for key, base, saved in zip(keys, bases, powers, strict=True):
            if not math.isclose(1 - base**exponent, 1 - saved, rel_tol=1e-3):
                raise self.file.error(
                    key,
                    f"does not fit betas={tuple(map(float, betas))}: use the run's own betas, or "
                    "pass steps= if they changed during it",
                )
        return exponent - 1
