"""Which parameters a plan covers, when some have a gradient in one step and none in the next.

With experts or dropped layers that happens at every step, and a new plan each time would cost far
more than the step. So the plan keeps such parameters, and skips those that are absent.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import le

from torch import Tensor

from leanstep._kernel.member import Member
from leanstep._kernel.views import why_unwritable


@dataclass
class Attendance:
    covered: list[bool]
    varies: bool = False

    @classmethod
    def after(
        cls, earlier: Attendance | None, members: Sequence[Member], present: list[bool]
    ) -> Attendance:
        # Ranks must agree on the shards in a plan, and each rebuilds its own when it likes.
        if earlier is None or any(member.sharding for member in members):
            return cls(present)
        covered = [
            here or (known and member.param.requires_grad and not why_unwritable(member.param))
            for member, here, known in zip(members, present, earlier.covered, strict=True)
        ]
        return cls(covered, earlier.varies or covered != present)

    def admits(self, present: list[bool]) -> bool:
        return all(map(le, present, self.covered)) if self.varies else present == self.covered

    def members(self, everyone: Sequence[Member]) -> list[Member]:
        chosen = compress(everyone, self.covered)
        return list(map(_skippable, chosen) if self.varies else chosen)

    def gradients(
        self, params: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[bool] | None]:
        """The covered parameters' gradients and, if that varies, which of them are real."""
        chosen = list(compress(grads, self.covered))
        if not self.varies:
            return chosen, None
        # The weight stands in for a missing gradient, as a tensor of the same kind.
        pairs = zip(compress(params, self.covered), chosen, strict=True)
        real = [grad is not None for grad in chosen]
        return [param if grad is None else grad for param, grad in pairs], real


def _skippable(member: Member) -> Member:
    treatment = replace(member.structure.treatment, may_skip=True)
    return replace(member, structure=replace(member.structure, treatment=treatment))
