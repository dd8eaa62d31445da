"""Splits a program at its block reductions into stages, each one loop over a block."""

from __future__ import annotations

from leanstep._kernel.program import Program
from leanstep._vocabulary import REDUCTION_IDENTITY, Level, Value


class Stages:
    """A value is computed in the first stage that has its inputs, and carried to later users."""

    def __init__(self, program: Program) -> None:
        self._nodes = program.nodes
        self.of: dict[Value, int] = {}
        for node in program.nodes:
            latest = max((self.of[arg] for arg in node.args), default=0)
            self.of[node] = latest + (node.op in REDUCTION_IDENTITY)
        self.count = max(self.of.values()) + 1

        self.carried = {
            arg
            for node in program.nodes
            for arg in node.args
            if arg.level is Level.ELEMENT
            and node.level is Level.ELEMENT
            and self.of[node] > self.of[arg]
        }

    def nodes(self, stage: int, level: Level) -> list[Value]:
        return [node for node in self._nodes if node.level is level and self.of[node] == stage]

    def reductions_fed_by(self, stage: int) -> list[Value]:
        return [n for n in self.nodes(stage + 1, Level.BLOCK) if n.op in REDUCTION_IDENTITY]
