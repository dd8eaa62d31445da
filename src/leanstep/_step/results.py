"""What a step reports. Nothing here waits for a device until a user reads it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends.eager import constants_of, evaluate
from leanstep._schedule.control import GRAD_NORM, SQUARES, trace_tensor_norm
from leanstep._step.settings import Group
from leanstep._torch.devices import CPU


class StepResult(NamedTuple):
    """Views of a batch's scalars, so a graph's replay renews them. None if not computed."""

    skipped: Tensor | None = None
    grad_norm: Tensor | None = None
    squares: Tensor | None = None
    """A row of `SQUARES` for each parameter that took the step."""
    is_measured: Sequence[bool] = ()
    indices: Sequence[int] = ()
    """Those parameters' indices."""

    @classmethod
    def combined(cls, results: Collection[StepResult]) -> StepResult:
        """Of the updates of one backward pass, none of which can skip."""
        found = [(x, x.grad_norm, x.squares) for x in results]
        parts = [(x, norm, own) for x, norm, own in found if norm is not None and own is not None]
        if not parts:
            return cls()
        device = parts[0][1].device
        return cls(
            grad_norm=torch.stack([norm.to(device) for _, norm, _ in parts]).norm(),
            squares=torch.cat([squares.to(device) for _, _, squares in parts]),
            is_measured=[flag for x, _, _ in parts for flag in x.is_measured],
            indices=[index for x, _, _ in parts for index in x.indices],
        )


class LastStep:
    """What the latest step did. Reading a field waits for the device, if there is one."""

    def __init__(self, result: StepResult, groups: Sequence[Group]) -> None:
        self._result = StepResult._make(x.clone() if isinstance(x, Tensor) else x for x in result)
        self._names = [name for group in groups for name in group.get("param_names", ())]

    @property
    def skipped(self) -> bool:
        """Whether it was skipped for an inf or NaN gradient."""
        return self._result.skipped is not None and bool(self._result.skipped)

    @property
    def grad_norm(self) -> float | None:
        """The gradients' L2 norm, unscaled and before clipping; None if it was not computed."""
        return None if self._result.grad_norm is None else float(self._result.grad_norm)

    @property
    def grad_norms(self) -> dict[str | int, float] | None:
        """Likewise for each tensor that was measured, by its own name or else by its index."""
        result, program = self._result, trace_tensor_norm()
        if result.squares is None:
            return None
        sums = dict(zip(SQUARES, result.squares.cpu().T, strict=True))
        leaves = {x: sums[x.attribute] for x in program.nodes if x.op == "scalar"}
        tensors = torch.arange(len(result.squares), device=CPU)
        norms = evaluate(program, leaves | constants_of(program, CPU), tensors)[GRAD_NORM].tolist()
        names = self._names if len({*self._names}) == len(self._names) else []
        measured = sorted(compress(zip(result.indices, norms, strict=True), result.is_measured))
        return {names[index] if index < len(names) else index: norm for index, norm in measured}

    def __repr__(self) -> str:
        return f"LastStep(skipped={self.skipped}, grad_norm={self.grad_norm})"
