"""Splits a program at its block reductions into phases, each one pass over a tile."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from leanstep._backends.shifts import as_joined_load, as_load
from leanstep._ir.program import Program
from leanstep._ir.values import REDUCTION_IDENTITY, Buffer, Level, Value


class Path(NamedTuple):
    """What is left of a program in a tile where some per-block conditions hold in no block."""

    needed: frozenset[Value]
    decided: frozenset[Value] = frozenset()
    """The selects that those conditions decide. Each is simply its last argument."""


class Phases:
    """Says in which phase each value is computed, and which must be carried to a later one."""

    def __init__(self, program: Program, selects_cheaply: bool) -> None:
        self._cheap_ops = {"bitcast", "and", "lt"}
        if selects_cheaply:
            self._cheap_ops.add("select")
        self._nodes = program.nodes
        self._results = program.elementwise_results
        self.of = dict(program.phases)
        """The phase in which each value is computed."""
        self.last = max(self.of.values())
        self._postpone(program, dict.fromkeys(program.stores, self.last))

        # A value whose inputs are all loaded early anyway is stored then, and need not be carried.
        ready_in: dict[Value, int] = {}
        for node in program.nodes:
            earliest = self.of[node] if node.op == "load" else program.phases[node]
            ready_in[node] = max([earliest, *(ready_in[arg] for arg in node.args)])
        loaded_in = {node.attribute: self.of[node] for node in program.nodes if node.op == "load"}
        self.of_store = {
            buffer: max(ready_in[node], loaded_in.get(buffer, 0))
            for buffer, node in program.stores.items()
        }
        """The phase in which each buffer is stored, which is never before the buffer's load.

        Sums are taken in the last phase.
        """
        self.carried = self._postpone(program, self.of_store)
        """The per-element values that are kept in memory for a later phase."""
        for node in program.nodes:
            if node in self.carried and self._is_cheap(node):
                self.carried.remove(node)

    def _is_cheap(self, node: Value) -> bool:
        """Whether the node is cheap to compute again from values that are carried anyway."""
        if node.op not in self._cheap_ops:
            return False
        args = [arg for arg in node.args if arg.level is Level.ELEMENT]
        return all(arg in self.carried or self._is_cheap(arg) for arg in args)

    def _postpone(self, program: Program, of_store: dict[Buffer, int]) -> set[Value]:
        """Moves each per-element value to the first phase that needs it, so that fewer are carried.

        Returns the values that a later phase needs too, which must still be carried.
        """
        uses = [(node, of_store[buffer]) for buffer, node in program.stores.items()]
        summed = program.elementwise_results[len(program.stores) :]
        uses += [(node, self.last) for node in summed]
        needed_in: dict[Value, list[int]] = defaultdict(list)
        for node, phase in uses:
            needed_in[node].append(phase)
        for node in reversed(program.nodes):
            if node.level is Level.ELEMENT:
                self.of[node] = min(needed_in[node])
            phase = self.of[node]
            if node.op in REDUCTION_IDENTITY:  # its terms are gathered in the phase before
                phase -= 1
            for arg in node.args:
                needed_in[arg].append(phase)
        return {
            node
            for node in program.nodes
            if node.level is Level.ELEMENT and max(needed_in[node]) > self.of[node]
        }

    def nodes(self, phase: int, level: Level) -> list[Value]:
        return [node for node in self._nodes if node.level is level and self.of[node] == phase]

    def loads(self, phase: int) -> list[Buffer]:
        """The per-element buffers that the phase's pass may read from memory.

        A load that an operation has been folded into happens in the phase of that operation.
        """
        buffers: list[Buffer] = []
        for node in self.nodes(phase, Level.ELEMENT):
            if load := as_load(node):
                buffers.append(load[0])
            elif node.op == "from_fp16" and node.args[0].op == "load":
                buffers.append(node.args[0].attribute)
            buffers += as_joined_load(node) or ()
        return list(dict.fromkeys(buffers))

    def has_results(self, phase: int) -> bool:
        """Whether the phase's pass stores to a buffer, or may add to the program's sums."""
        storing_phases = [at for buffer, at in self.of_store.items() if not buffer.per_block]
        return phase == self.last or phase in storing_phases

    def reductions_fed_by(self, phase: int) -> list[Value]:
        return [n for n in self.nodes(phase + 1, Level.BLOCK) if n.op in REDUCTION_IDENTITY]

    def conditions(self, phase: int) -> list[Value]:
        """Per-block conditions of which one must hold for the phase's pass to be needed.

        The list is empty if the pass is always needed.
        """
        reductions = self.reductions_fed_by(phase)
        carries_values = any(self.of[node] == phase for node in self.carried)
        has_other_work = self.has_results(phase) or carries_values
        if has_other_work or any(len(node.args) == 1 for node in reductions):
            return []
        return list(dict.fromkeys(node.args[1] for node in reductions))

    def exceptions(self, phase: int) -> list[Value]:
        """The per-block conditions by which the phase chooses between per-element values.

        Formats use those for unusual blocks, so most tiles can take a shorter path.
        """
        selects = [node for node in self.nodes(phase, Level.ELEMENT) if node.op == "select"]
        conditions = dict.fromkeys(node.args[0] for node in selects)
        return [node for node in conditions if node.level is Level.BLOCK]

    def path(self, false: Collection[Value] = ()) -> Path:
        """The path of a tile in which the conditions `false` hold nowhere. It computes them too."""
        implied = set(false)
        for node in self._nodes:
            if node.op == "and" and not implied.isdisjoint(node.args):
                implied.add(node)
        decided = {node for node in self._nodes if node.op == "select" and node.args[0] in implied}
        needed = {*self._results, *false}
        for node in reversed(self._nodes):
            if node in needed:
                needed.update(node.args[2:] if node in decided else node.args)
        return Path(frozenset(needed), frozenset(decided))

    def shortcut(self, phase: int) -> Path | None:
        """The path for the rest of a tile that can skip this phase's pass.

        There is one if the pass only serves to find the exceptions of the next phase.
        """
        conditions = self.conditions(phase)
        if not (conditions and self.exceptions(phase + 1)):
            return None
        path = self.path(conditions)
        return path if path.needed.isdisjoint(self.reductions_fed_by(phase)) else None
