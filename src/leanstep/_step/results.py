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
    """The results of a step. A tensor is None if the step did not compute it.

    The tensors are views of a batch's scalars, so the replay of a CUDA graph renews them.
    """

    skipped: Tensor | None = None
    grad_norm: Tensor | None = None
    squares: Tensor | None = None
    """A row of `SQUARES` for each parameter that took the step."""
    is_measured: Sequence[bool] = ()
    """For each of those parameters, whether its gradient was measured."""
    indices: Sequence[int] = ()
    """The indices of those parameters."""

    @classmethod
    def combined(cls, results: Collection[StepResult]) -> StepResult:
        """Merge the results of the updates in one backward pass. No such update can be skipped."""
        norms: list[Tensor] = []
        squares: list[Tensor] = []
        is_measured: list[bool] = []
        indices: list[int] = []
        for result in results:
            if result.grad_norm is not None and result.squares is not None:
                norms.append(result.grad_norm)
                squares.append(result.squares)
                is_measured += result.is_measured
                indices += result.indices
        if not norms:
            return cls()
        device = norms[0].device
        return cls(
            grad_norm=torch.stack([norm.to(device) for norm in norms]).norm(),
            squares=torch.cat([rows.to(device) for rows in squares]),
            is_measured=is_measured,
            indices=indices,
        )


class LastStep:
    """What the latest step did. Reading a field waits for the device, if there is one."""

    def __init__(self, result: StepResult, groups: Sequence[Group]) -> None:
        # The next step overwrites the result's tensors.
        self._result = StepResult._make(x.clone() if isinstance(x, Tensor) else x for x in result)
        self._names = [name for group in groups for name in group.get("param_names", ())]

    @property
    def skipped(self) -> bool:
        """Whether the step was skipped for an inf or NaN gradient."""
        return self._result.skipped is not None and bool(self._result.skipped)

    @property
    def grad_norm(self) -> float | None:
        """The gradients' L2 norm, unscaled and before clipping; None if it was not computed."""
        return None if self._result.grad_norm is None else float(self._result.grad_norm)

    @property
    def grad_norms(self) -> dict[str | int, float] | None:
        """Like `grad_norm`, for each parameter whose gradient was measured.

        The keys are the parameters' names if they have distinct names, and otherwise their indices.
        """
        result = self._result
        if result.squares is None:
            return None
        program = trace_tensor_norm()
        sums = dict(zip(SQUARES, result.squares.cpu().T, strict=True))
        leaves = {node: sums[node.attribute] for node in program.nodes if node.op == "scalar"}
        tensors = torch.arange(len(result.squares), device=CPU)
        norms = evaluate(program, leaves | constants_of(program, CPU), tensors)[GRAD_NORM].tolist()
        measured = compress(zip(result.indices, norms, strict=True), result.is_measured)
        are_distinct = len(set(self._names)) == len(self._names)
        names = dict(enumerate(self._names)) if are_distinct else {}
        return {names.get(index, index): norm for index, norm in sorted(measured)}

    def __repr__(self) -> str:
        return f"LastStep(skipped={self.skipped}, grad_norm={self.grad_norm})"
