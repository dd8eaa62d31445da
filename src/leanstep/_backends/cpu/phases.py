"""Splits a program at its block reductions into phases, each one pass over a tile."""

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
        self.last = max(self.of.values())
        """The phase of all stores and sums, so that every load comes before them."""

        # Putting work off until it is needed leaves fewer values to carry.
        results = program.elementwise_results
        needed_in, last_use = dict.fromkeys(results, self.last), dict.fromkeys(results, self.last)
        for node in reversed(program.nodes):
            if node.level is Level.ELEMENT:
                self.of[node] = needed_in[node]
            phase = self.of[node] - (node.op in REDUCTION_IDENTITY)
            for arg in node.args:
                needed_in[arg] = min(phase, needed_in.get(arg, phase))
                last_use[arg] = max(phase, last_use.get(arg, phase))
        self.carried = {
            node
            for node in program.nodes
            if node.level is Level.ELEMENT and last_use[node] > self.of[node]
        }

    def nodes(self, phase: int, level: Level) -> list[Value]:
        return [node for node in self._nodes if node.level is level and self.of[node] == phase]

    def reductions_fed_by(self, phase: int) -> list[Value]:
        return [n for n in self.nodes(phase + 1, Level.BLOCK) if n.op in REDUCTION_IDENTITY]
