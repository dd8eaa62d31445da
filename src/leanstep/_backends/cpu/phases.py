"""Splits a program at its block reductions into phases, each one pass over a tile."""

from collections import defaultdict

from leanstep._ir.program import Program
from leanstep._ir.values import REDUCTION_IDENTITY, Buffer, Level, Value


class Phases:
    """Says in which phase each value is computed, and which must be carried to a later one."""

    def __init__(self, program: Program, selects_cheaply: bool) -> None:
        self._cheap = ("bitcast", "and", "lt", *["select"] * selects_cheaply)
        self._nodes = program.nodes
        self.of = dict(program.phases)
        self.last = max(self.of.values())
        self._put_off(program, dict.fromkeys(program.stores, self.last))

        # What has all its inputs loaded early anyway is stored then, and need not be carried.
        loaded: dict[Value, int] = {}
        for node in program.nodes:
            own = self.of[node] if node.op == "load" else program.phases[node]
            loaded[node] = max([own, *(loaded[arg] for arg in node.args)])
        loads = {node.attribute: self.of[node] for node in program.nodes if node.op == "load"}
        self.of_store = {b: max(loaded[x], loads.get(b, 0)) for b, x in program.stores.items()}
        """None comes before its buffer's load. Sums are in the last phase."""
        self.carried = self._put_off(program, self.of_store)
        for node in program.nodes:
            if node in self.carried and self._is_cheap(node):
                self.carried.remove(node)

    def _is_cheap(self, node: Value) -> bool:
        """Whether to compute it again from what is carried anyway."""
        args = (arg for arg in node.args if arg.level is Level.ELEMENT)
        return node.op in self._cheap and all(
            arg in self.carried or self._is_cheap(arg) for arg in args
        )

    def _put_off(self, program: Program, of_store: dict[Buffer, int]) -> set[Value]:
        """Work that waits until it is needed leaves fewer values to carry. Returns those."""
        uses = [(x, of_store[buffer]) for buffer, x in program.stores.items()]
        uses += [(x, self.last) for x in program.elementwise_results[len(uses) :]]
        needed_in: dict[Value, list[int]] = defaultdict(list)
        for node, phase in uses:
            needed_in[node].append(phase)
        for node in reversed(program.nodes):
            if node.level is Level.ELEMENT:
                self.of[node] = min(needed_in[node])
            for arg in node.args:
                needed_in[arg].append(self.of[node] - (node.op in REDUCTION_IDENTITY))
        return {
            node
            for node in program.nodes
            if node.level is Level.ELEMENT and max(needed_in[node]) > self.of[node]
        }

    def nodes(self, phase: int, level: Level) -> list[Value]:
        return [node for node in self._nodes if node.level is level and self.of[node] == phase]

    def reductions_fed_by(self, phase: int) -> list[Value]:
        return [n for n in self.nodes(phase + 1, Level.BLOCK) if n.op in REDUCTION_IDENTITY]

    def conditions(self, phase: int) -> list[Value]:
        """If there are any, the phase's pass is needed only where one of them holds for a block."""
        reductions = self.reductions_fed_by(phase)
        stored = (at for buffer, at in self.of_store.items() if not buffer.per_block)
        has_other_work = phase in (self.last, *stored) or any(
            self.of[node] == phase for node in self.carried
        )
        if has_other_work or any(len(node.args) == 1 for node in reductions):
            return []
        return list(dict.fromkeys(node.args[1] for node in reductions))
