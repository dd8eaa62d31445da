"""Splits a program at its block reductions into phases, each one loop over a block."""

from leanstep._ir.program import Program
from leanstep._ir.values import REDUCTION_IDENTITY, Level, Value


class Phases:
    """Says in which phase each value is computed, and which must be carried to a later one."""

    def __init__(self, program: Program) -> None:
        self._nodes = program.nodes
        self.of: dict[Value, int] = {}
        for node in program.nodes:
            latest = max((self.of[arg] for arg in node.args), default=0)
            self.of[node] = latest + (node.op in REDUCTION_IDENTITY)
        self.count = max(self.of.values()) + 1

        # Putting work off until it is needed leaves fewer values to carry. Loads stay first,
        # ahead of every store.
        results = (*program.stores.values(), *program.sums.values())
        needed_in = {node: self.of[node] for node in results}
        self.carried: set[Value] = set()
        for node in reversed(program.nodes):
            if node.level is Level.ELEMENT and node.op != "load":
                self.of[node] = needed_in[node]
            phase = self.of[node] - (node.op in REDUCTION_IDENTITY)
            for arg in node.args:
                needed_in[arg] = min(phase, needed_in.get(arg, phase))
        for node in program.nodes:
            phase = self.of[node] - (node.op in REDUCTION_IDENTITY)
            self.carried.update(
                arg for arg in node.args if arg.level is Level.ELEMENT and self.of[arg] < phase
            )

    def nodes(self, phase: int, level: Level) -> list[Value]:
        return [node for node in self._nodes if node.level is level and self.of[node] == phase]

    def reductions_fed_by(self, phase: int) -> list[Value]:
        return [n for n in self.nodes(phase + 1, Level.BLOCK) if n.op in REDUCTION_IDENTITY]
