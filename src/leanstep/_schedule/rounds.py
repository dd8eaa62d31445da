"""Cuts a trace into programs, at its sums and at its work on whole matrices.

Those nodes are the *cuts*: a sweep cannot go past one, since its result needs other elements. Each
cut is computed in the first *round* in which all of its inputs are known. The values between two
cuts are computed again by each program that needs them, so that they take no memory.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from leanstep._formats.floats import BF16
from leanstep._ir.program import Program
from leanstep._ir.rule import SIZES, rule_name
from leanstep._ir.values import (
    LINE_LEVELS,
    Buffer,
    Factors,
    Level,
    Lines,
    Storage,
    Type,
    Value,
    Variable,
    constant,
    scalar,
    select,
)
from leanstep._schedule.control import SKIP, StepConfig
from leanstep._schedule.stages import MATRIX_SCRATCH, Action, MatrixWork, Scope, summed_name
from leanstep._schedule.trace import KernelSpec, step_scalar, trace

_Key = TypeVar("_Key")


class Round(NamedTuple):
    """A point in the order of a step's work. Rounds sort in the order in which they run."""

    barriers: int
    """How many sums over all tensors must be taken, one after another, before this round.

    Such a sum is a *barrier*: every kind of parameter has to wait for it.
    """
    number: int
    """How many other cuts must be computed, one after another, since the last barrier."""


START = Round(0, -1)  # loads the state of the whole step into scalars
FIRST = Round(0, 0)  # needs the result of no cut
UPDATE = Round(sys.maxsize - 1, 0)  # writes the weights
AFTER = Round(sys.maxsize, 0)  # writes the state of lines, of tensors and of the whole step


class Rounds:
    """The programs that one kind of parameter runs in a step, and the order in which they run."""

    def __init__(self, spec: KernelSpec, config: StepConfig) -> None:
        self.work: dict[tuple[Round, Action, str], Any] = {}
        """Each `Program` or `MatrixWork`, by its round, its action and its name."""
        self.tensor_sums: dict[Round, list[str]] = defaultdict(list)
        """The names of the sums over one tensor that each round takes."""
        self.sums_of_all: dict[int, list[str]] = defaultdict(list)
        """The names of the sums over all tensors, by the number of barriers before them."""
        self.spills: dict[str, torch.dtype] = {}
        """The dtype of each temporary buffer that carries values from one stage to a later one."""

        self._ready: dict[Value, Round] = {}
        self._lowered: dict[Value, Value] = {}
        self._factors: dict[tuple[Value | None, Value | None], Value] = {}
        self._sums: dict[Round, dict[str, Value]] = defaultdict(dict)
        self._lines: dict[Round, dict[Lines, Value]] = defaultdict(dict)
        self._line_sums: dict[Value, str] = {}

        traced = trace(spec, config)
        self._skip = config.skip()
        graph = Program(known=traced.known)  # interning into it makes equal values one node
        weight = _interned(graph, traced.weight)
        elements = _interned(graph, traced.elements)
        lines = _interned(graph, traced.lines)
        tensor = _interned(graph, traced.tensor)
        step = _interned(graph, traced.step)

        stores = weight | elements
        cuts = _cuts([*stores.values(), *lines.values(), *tensor.values(), *step.values()])
        cut_inputs = [arg for cut in cuts for arg in cut.args]
        # A sum that no store and no other cut reads is taken in the update's own sweep.
        needed = _cuts([*stores.values(), *cut_inputs])
        self._trailing = {cut for cut in cuts - needed if cut.level is Level.TENSOR}
        # If only the update reads a function's result, it reads it from the batch's scratch.
        functions = [cut for cut in cuts if cut.op == "matrices"]
        read_elsewhere = _cuts([*lines.values(), *tensor.values(), *cut_inputs])
        is_last = len(functions) == 1 and functions[0] not in read_elsewhere
        self._last_function = functions[0] if is_last else None

        # Lowering records the work of the cuts, so all of it comes before the sweeps are built.
        weight = self._lower_stores(weight)
        elements = self._lower_stores(elements)
        self._add_controls(tensor, step, spec)
        new_lines = self._unless_skipped(lines)
        self._add_sweeps(weight, elements, spec)
        self._add_line_programs(new_lines)
        self.work = {key: _unique(work) for key, work in self.work.items()}

        self.lines = self._line_work()
        """The work on rows and columns, if any. Kinds for which it is equal can share scratch."""
        self.needs_matrices = bool(self.lines or functions)
        self.calls_function = bool(functions)
        self.reads_sizes = any(
            node.op == "scalar" and node.attribute in SIZES.values() for node in self._ready
        )
        self.needs_all_tensors = bool(self.sums_of_all or step)
        """Whether the update depends on all tensors that take the step."""

    def _add_controls(
        self, tensor: dict[Variable, Value], step: dict[Variable, Value], spec: KernelSpec
    ) -> None:
        """Add the programs that write the state of each tensor and of the whole step."""
        if tensor:
            self.work[AFTER, Action.EACH_TENSOR, ""] = Program(outputs=self._unless_skipped(tensor))
        if step:
            program = Program(outputs=self._unless_skipped(step))
            self._check_step_state(spec, program)
            self.work[AFTER, Action.ONCE, ""] = program
            old_values = {step_scalar(variable.name): variable.load() for variable in step}
            self.work[START, Action.ONCE, ""] = Program(outputs=old_values)

    def _add_line_programs(self, new_lines: dict[Lines, Value]) -> None:
        """Add the programs that write factors for the sweeps, and the state of rows and columns."""
        known = {}
        for when, factors in self._lines.items():
            self.work[when, Action.LINES, ""] = Program(outputs=factors)
            for key, value in factors.items():
                known[value] = key.load()
        if new_lines:
            # New state is often a factor too. It is then loaded instead of being computed again.
            self.work[AFTER, Action.LINES, ""] = Program(outputs=new_lines, known=known)

    def _line_work(self) -> tuple[Any, ...]:
        """In running order, the program of each `LINES` stage and the key of each `LINE_SUMS`."""
        line_work = []
        for key in sorted(self.work):
            _, action, _ = key
            if action is Action.LINES:
                line_work.append(self.work[key])
            elif action is Action.LINE_SUMS:
                line_work.append(key)
        return tuple(line_work)

    def _add_sweeps(
        self, weight: dict[Buffer, Value], elements: dict[Buffer, Value], spec: KernelSpec
    ) -> None:
        """Add the sweeps that take sums, and the update, which writes the weight and the state."""
        skip = self._skip
        trailing = self._sums.pop(UPDATE, {})
        for when, sums in self._sums.items():
            self.work[when, Action.SWEEP, ""] = Program(sums=sums, skip=skip)
        if self._last_function is not None:
            if trailing:
                self.work[UPDATE, Action.SPILL, ""] = Program(sums=trailing, skip=skip)
            work = self._matrix_work(self._last_function, weight | elements)
            self.work[UPDATE, Action.MATRICES, ""] = work
            return
        known = {}
        last = max(self._sums, default=None)
        if last and not trailing and self._can_store_early(spec, elements, weight, last):
            # The update then reads the new state back, and not the old state and the gradient.
            self.work[last, Action.SWEEP, ""] = Program(elements, self._sums[last], skip=skip)
            known = {value: buffer.load() for buffer, value in elements.items()}
            elements = {}
        self.work[UPDATE, Action.SWEEP, ""] = Program(
            weight | elements, trailing, skip=skip, known=known
        )

    def _can_store_early(
        self, spec: KernelSpec, state: dict[Buffer, Value], weight: dict[Buffer, Value], last: Round
    ) -> bool:
        """Whether the sweep that takes the `last` sums can already store `state`, without loss."""
        lossless = not any(codec.stochastic for _, codec in spec.layout.state.codecs)
        stand_ins = {value: constant(0, value.type) for value in state.values()}
        needs_old_state = not state.keys().isdisjoint(Program(weight, known=stand_ins).buffers)
        is_known = all(self._when(value) <= last for value in state.values())
        is_last = all(when <= last or when >= UPDATE for when, _, _ in self.work)
        return lossless and is_known and is_last and not needs_old_state

    def _matrix_work(self, call: Value, stores: dict[Buffer, Value]) -> MatrixWork:
        """Divide `stores` between the sweeps before and after the call of a function on matrices.

        Stores that do not need the function's result come before it, so that their inputs are read
        only once. If that would overwrite an input of the later stores, all come after it.
        """
        early = {}
        late = {}
        for buffer, value in stores.items():
            if MATRIX_SCRATCH in Program({buffer: value}).buffers:
                late[buffer] = value
            else:
                early[buffer] = value
        if not early.keys().isdisjoint(Program(late).buffers):
            early = {}
            late = stores
        nearest_bf16 = (BF16.to_code(self._lower_for_sweep(call.args[0])) + 0x8000) >> 16
        before = Program(early | {MATRIX_SCRATCH: nearest_bf16}, skip=self._skip)
        after = Program(late, skip=self._skip)
        function, state, counted = call.attribute
        return MatrixWork(before, function, state, counted, after)

    def _when(self, node: Value) -> Round:
        """The first round in which the value of `node` is known."""
        if node not in self._ready:
            when = max(map(self._when, node.args), default=FIRST)
            if _is_sum_of_all(node):
                when = Round(when.barriers + 1, 0)
            elif node.op in _CUTS:
                when = Round(when.barriers, when.number + 1)
            self._ready[node] = when
        return self._ready[node]

    def _lower(self, node: Value) -> Value:
        """Return `node` with each cut replaced by a read of its result, and record the cuts."""
        if node not in self._lowered:
            if node.op == "matrices":
                lowered = self._cut_matrices(node)
            elif node.op == "sum":
                lowered = self._cut_sum(node)
            elif _is_row_times_column(node):
                row, column = sorted(node.args, key=lambda arg: arg.level)
                lowered = self._product(row, column)
            else:
                lower = self._lower if node.level in LINE_LEVELS else self._lower_for_sweep
                lowered = replace(node, args=tuple(map(lower, node.args)))
            self._ready[lowered] = self._when(node)
            self._lowered[node] = lowered
        return self._lowered[node]

    def _lower_for_sweep(self, node: Value) -> Value:
        """Like `_lower`, for a value that a sweep reads.

        A sweep sees rows and columns only through the product of their factors. So the value of a
        row or a column becomes a product whose other factor is 1.
        """
        if node.level not in LINE_LEVELS:
            return self._lower(node)
        is_widened = node.op == "cast" and node.args[0].type is Type.F32
        factor = node.args[0] if is_widened else node
        if node.level is Level.COLUMN:
            return self._product(None, factor).to(node.type)
        return self._product(factor, None).to(node.type)

    def _lower_stores(self, stores: Mapping[Buffer, Value]) -> dict[Buffer, Value]:
        return {buffer: self._lower_for_sweep(value) for buffer, value in stores.items()}

    def _product(self, row: Value | None, column: Value | None) -> Value:
        """Return a read of `row` times `column`, and record the two factors. None stands for 1."""
        if (row, column) not in self._factors:
            name = f"factors {len(self._factors)}"
            when = max(self._when(factor) for factor in (row, column) if factor is not None)
            product = Factors(name, Storage.F32).product()
            self._factors[row, column] = product
            self._ready[product] = when
            for level, factor in ((Level.ROW, row), (Level.COLUMN, column)):
                if factor is None:
                    value = constant(1, Type.F32)
                else:
                    value = self._lower(factor).to(Type.F32)
                self._lines[when][Lines(name, level)] = value
        return self._factors[row, column]

    def _cut_sum(self, node: Value) -> Value:
        """Record the work that takes a sum, and return a read of its result."""
        terms = self._lower_for_sweep(node.args[0])
        when = self._when(node.args[0])
        if node.level in LINE_LEVELS:
            return self._cut_line_sum(node, terms, when)
        if node in self._trailing:
            when = UPDATE
        if _is_sum_of_all(node):
            name = f"sum {node.attribute} of all"
            self.sums_of_all[when.barriers].append(name)
            result_name = summed_name(name, Scope.STEP)
        else:
            name = f"sum {len(self.tensor_sums[when])} of round {when.barriers}.{when.number}"
            self.tensor_sums[when].append(name)
            result_name = name
        self._sums[when][name] = terms
        return scalar(result_name)

    def _cut_line_sum(self, node: Value, terms: Value, when: Round) -> Value:
        """Cut a sum over rows, columns or matrices. One sweep takes all three for given terms."""
        summand = node.args[0]
        if summand not in self._line_sums:
            name = f"line sums {len(self._line_sums)}"
            self._line_sums[summand] = name
            if Program(sums={name: terms}).blocked:
                # The kernels that sum lines know nothing of blocks, so they get the terms decoded.
                spill = self._spill(Storage.F32, torch.float32)
                self.work[when, Action.SPILL, name] = Program({spill: terms.to(Type.F32)})
                terms = spill.load().to(Type.F64)
            self.work[when, Action.LINE_SUMS, name] = Program(marginals=terms)
        return Lines(self._line_sums[summand], node.level).load(Type.F64)

    def _cut_matrices(self, node: Value) -> Value:
        """Record the call of a function on matrices, and return a read of its result."""
        if node is self._last_function:  # `_add_sweeps` records this one, as part of the update
            return BF16.to_float(MATRIX_SCRATCH.load())
        spill = self._spill(Storage.I16, torch.bfloat16)
        work = self._matrix_work(node, {spill: MATRIX_SCRATCH.load()})
        self.work[self._when(node.args[0]), Action.MATRICES, spill.name] = work
        return BF16.to_float(spill.load())

    def _spill(self, storage: Storage, dtype: torch.dtype) -> Buffer:
        name = f"spill {len(self.spills)}"
        self.spills[name] = dtype
        return Buffer(name, storage)

    def _unless_skipped(self, outputs: Mapping[Any, Value]) -> dict[Any, Value]:
        """Lower a control program's outputs, so that they keep their values in a skipped step."""
        lowered = {key: self._lower(value) for key, value in outputs.items()}
        if self._skip is None:
            return lowered
        return {key: select(self._skip, key.load(), value) for key, value in lowered.items()}

    def _check_step_state(self, spec: KernelSpec, program: Program) -> None:
        """Raise if the state of the whole step depends on anything that differs between tensors."""
        allowed = {*spec.hyperparameters, SKIP}
        allowed.update(step_scalar(variable.name) for variable in program.outputs)
        for names in self.sums_of_all.values():
            allowed.update(summed_name(name, Scope.STEP) for name in names)
        reads_other_scalars = not allowed.issuperset(program.scalars)
        reads_other_variables = not set(program.outputs).issuperset(program.variables)
        if reads_other_scalars or reads_other_variables:
            raise ValueError(
                f"{rule_name(spec.rule)} computes state of the whole step from one tensor's "
                "values; it may read only such state, step[name] and sums over all tensors"
            )


rounds_of = cache(Rounds)

_CUTS = ("sum", "matrices")


def _is_sum_of_all(node: Value) -> bool:
    """Whether `node` sums over all tensors. Only such a sum has an attribute, its position."""
    return node.op == "sum" and node.attribute is not None


def _is_row_times_column(node: Value) -> bool:
    if node.op != "mul" or node.type is not Type.F32:
        return False
    return {arg.level for arg in node.args} == {Level.ROW, Level.COLUMN}


def _interned(graph: Program, values: Mapping[_Key, Value]) -> dict[_Key, Value]:
    return {key: graph.intern(value) for key, value in values.items()}


def _cuts(values: Iterable[Value]) -> set[Value]:
    """The cuts among `values` and among everything that they depend on."""
    waiting = list(values)
    seen = set(waiting)
    while waiting:
        new = set(waiting.pop().args) - seen
        seen |= new
        waiting += new
    return {node for node in seen if node.op in _CUTS}


def _unique(work: Program | MatrixWork) -> Program | MatrixWork:
    if isinstance(work, Program):
        return work.unique()
    return work._replace(before=work.before.unique(), after=work.after.unique())
