"""The stack arrays in which one loop over a tile leaves values for the next."""

from collections.abc import Collection

from leanstep._backends.cpu.assembler import Assembler, vector
from leanstep._backends.cpu.instructions import ELEMENT, combine, fold, reduce_each
from leanstep._backends.cpu.style import Style
from leanstep._backends.cpu.tile import MOST_BLOCKS, Vector, slot_count
from leanstep._ir.program import Program
from leanstep._ir.values import REDUCTION_IDENTITY, Level, Value

_REDUCTIONS = {"block_max": "smax", "block_sum": "add"}


class KeptValues:
    """An array for each per-block value, and for each per-element value that is `carried`."""

    def __init__(
        self, code: Assembler, program: Program, carried: Collection[Value], style: Style
    ) -> None:
        self._code = code
        self._arrays: dict[Value, str] = {}
        for node in program.nodes:
            if node in carried:
                length = slot_count(style.lanes) * style.lanes
                self._arrays[node] = code.reserve(f"[{length} x {_kept_as(node)}]")
            elif node.level is Level.BLOCK:
                self._arrays[node] = code.reserve(f"[{MOST_BLOCKS} x {_kept_as(node)}]")
                if node.op == "load":  # a short tile leaves lanes unset
                    everything = vector(_kept_as(node), MOST_BLOCKS)
                    code.store(everything, "zeroinitializer", self._arrays[node])

    def __contains__(self, node: Value) -> bool:
        return node in self._arrays

    def keep(self, node: Value, value: str, position: str | int, lanes: int) -> None:
        code = self._code
        element = _kept_as(node)
        if element != ELEMENT[node.type]:
            value = code.let(f"sext {vector('i1', lanes)} {value} to {vector(element, lanes)}")
        code.store(
            vector(element, lanes), value, code.offset(element, self._arrays[node], position)
        )

    def recall(self, node: Value, position: str | int, lanes: int) -> str:
        code = self._code
        element = _kept_as(node)
        value = code.load(
            vector(element, lanes), code.offset(element, self._arrays[node], position)
        )
        if element != ELEMENT[node.type]:
            value = code.let(f"icmp slt {vector(element, lanes)} {value}, zeroinitializer")
        return value


def _kept_as(node: Value) -> str:
    """The element type of the node's array.

    Memory cannot address single bits, so conditions are kept as masks of 32 bits.
    """
    return "i32" if ELEMENT[node.type] == "i1" else ELEMENT[node.type]


class PartialResults:
    """For each reduction and block, a vector of results so far.

    It has as many lanes as blocks are computed side by side, so that those vectors form a square.
    """

    def __init__(self, code: Assembler, program: Program, lanes: int) -> None:
        self._code = code
        self._lanes = lanes
        self._type = vector("i32", lanes)
        self._arrays = {
            node: code.reserve(f"[{MOST_BLOCKS} x {self._type}]")
            for node in program.nodes
            if node.op in REDUCTION_IDENTITY
        }

    def reset(self, node: Value, first: str) -> None:
        """Starts anew in the blocks that lie side by side from `first` on."""
        identity = self._code.splat("i32", REDUCTION_IDENTITY[node.op], self._lanes)
        for pointer in self._pointers(node, first, self._lanes):
            self._code.store(self._type, identity, pointer)

    def add(self, node: Value, terms: str, at: Vector, order: list[int], is_unsigned: bool) -> None:
        """Folds a vector's terms into the results of its blocks."""
        code = self._code
        op = _REDUCTIONS[node.op]
        in_vector = "umax" if is_unsigned and op == "smax" else op
        for block, pointer in enumerate(self._pointers(node, at.block, at.blocks)):
            lanes = at.lanes // at.blocks
            picks = [lane for lane, place in enumerate(order) if place // lanes == block]
            folded = code.shuffle("i32", at.lanes, terms, picks)
            folded = fold(code, in_vector, lanes, folded, self._lanes)
            if at.blocks == 1:
                folded = combine(code, op, self._lanes, (folded, code.load(self._type, pointer)))
            code.store(self._type, folded, pointer)

    def finish(self, node: Value, first: str) -> str:
        """The results of the blocks that lie side by side from `first` on."""
        pointers = self._pointers(node, first, self._lanes)
        parts = [self._code.load(self._type, pointer) for pointer in pointers]
        return reduce_each(self._code, _REDUCTIONS[node.op], parts)

    def _pointers(self, node: Value, first: str, count: int) -> list[str]:
        start = self._code.offset(self._type, self._arrays[node], first)
        return [self._code.offset(self._type, start, block) for block in range(count)]
