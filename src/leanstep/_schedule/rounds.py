"""Cuts a trace into programs, at its sums and at its work on whole matrices.

Each cut is made in the first *round* in which all that it reads is known. Whatever lies between two
cuts is computed again by each program that needs it, so that it takes no memory.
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
    constant,
    scalar,
    select,
)
from leanstep._schedule.control import SKIP, StepConfig
from leanstep._schedule.stages import MATRIX_SCRATCH, Action, MatrixWork, Scope, summed_name
from leanstep._schedule.trace import KernelSpec, step_scalar, trace

_Key = TypeVar("_Key")


class Round(NamedTuple):
    barriers: int
    """How many sums over all tensors lie before it, one after another. Those hold up every kind."""
    number: int


START, FIRST = Round(0, -1), Round(0, 0)
UPDATE, AFTER = Round(sys.maxsize - 1, 0), Round(sys.maxsize, 0)


class Rounds:
    """The work of one kind of parameter."""

    def __init__(self, spec: KernelSpec, config: StepConfig) -> None:
        self.work: dict[tuple[Round, Action, str], Any] = {}
        """By when it runs, how, and under which name."""
        self.tensor_sums: dict[Round, list[str]] = defaultdict(list)
        self.sums_of_all: dict[int, list[str]] = defaultdict(list)
        """By the number of barriers before them."""
        self.spills: dict[str, torch.dtype] = {}

        traced, self._skip = trace(spec, config), config.skip()
        graph = Program(known=traced.known)  # in which equal values are one node
        parts: list[dict[Any, Value]] = [
            {k: graph.intern(x) for k, x in own.items()} for own in traced[:-1]
        ]
        weight, elements, lines, tensor, step = parts
        self._ready: dict[Value, Round] = {}
        self._lowered: dict[Value, Value] = {}
        self._factors: dict[tuple[Value | None, Value | None], Value] = {}
        self._sums: dict[Round, dict[str, Value]] = defaultdict(dict)
        self._lines: dict[Round, dict[Lines, Value]] = defaultdict(dict)
        self._line_sums: dict[Value, str] = {}

        stores = weight | elements
        cuts = _cuts([*stores.values(), *lines.values(), *tensor.values(), *step.values()])
        # A sum that only state reads is taken in the update's own sweep.
        needed = _cuts([*stores.values(), *(arg for cut in cuts for arg in cut.args)])
        self._trailing = {cut for cut in cuts - needed if cut.level is Level.TENSOR}
        # If only the update reads a function's result, it takes that from the batch's scratch.
        others = [*lines.values(), *tensor.values(), *(arg for cut in cuts for arg in cut.args)]
        functions = [cut for cut in cuts if cut.op == "matrices"]
        is_last = len(functions) == 1 and functions[0] not in _cuts(others)
        self._last_function = functions[0] if is_last else None

        weight, elements = self._of_elements(weight), self._of_elements(elements)
        for action, variables in ((Action.EACH_TENSOR, tensor), (Action.ONCE, step)):
            if variables:
                self.work[AFTER, action, ""] = Program(outputs=self._unless_skipped(variables))
        if step:
            self._check_step_state(spec, self.work[AFTER, Action.ONCE, ""])
            outputs = {step_scalar(variable.name): variable.load() for variable in step}
            self.work[START, Action.ONCE, ""] = Program(outputs=outputs)
        new_lines = self._unless_skipped(lines)
        self._add_sweeps(weight, elements, spec)
        for when, sides in self._lines.items():
            self.work[when, Action.LINES, ""] = Program(outputs=sides)
        if new_lines:  # new state is often a factor too, and then is not computed again
            known = {x: key.load() for own in self._lines.values() for key, x in own.items()}
            self.work[AFTER, Action.LINES, ""] = Program(outputs=new_lines, known=known)
        self.work = {key: _unique(work) for key, work in self.work.items()}

        of_lines = [key for key in sorted(self.work) if key[1] in (Action.LINES, Action.LINE_SUMS)]
        self.lines = tuple(self.work[key] if key[1] is Action.LINES else key for key in of_lines)
        """Empty without values for rows or columns. Kinds that agree in it can share scratch."""
        self.needs_matrices = bool(self.lines or functions)
        self.calls_function = bool(functions)
        self.reads_sizes = any(
            x.op == "scalar" and x.attribute in SIZES.values() for x in self._ready
        )
        self.needs_all = bool(self.sums_of_all or step)

    def _add_sweeps(
        self, weight: dict[Buffer, Value], elements: dict[Buffer, Value], spec: KernelSpec
    ) -> None:
        skip, trailing = self._skip, self._sums.pop(UPDATE, {})
        for when, sums in self._sums.items():
            self.work[when, Action.SWEEP, ""] = Program(sums=sums, skip=skip)
        if self._last_function is not None:
            if trailing:
                self.work[UPDATE, Action.SPILL, ""] = Program(sums=trailing, skip=skip)
            work = self._around(self._last_function, weight | elements)
            self.work[UPDATE, Action.MATRICES, ""] = work
            return
        known, last = {}, max(self._sums, default=None)
        if last and not trailing and self._can_store_early(spec, elements, weight, last):
            # The update then reads the new state back, and not the old state and the gradient.
            self.work[last, Action.SWEEP, ""] = Program(elements, self._sums[last], skip=skip)
            known, elements = {value: buffer.load() for buffer, value in elements.items()}, {}
        self.work[UPDATE, Action.SWEEP, ""] = Program(
            weight | elements, trailing, None, skip, known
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

    def _around(self, call: Value, stores: dict[Buffer, Value]) -> MatrixWork:
        """What does not need the function's result is stored before it, and so read only once."""
        late = {b: x for b, x in stores.items() if MATRIX_SCRATCH in Program({b: x}).buffers}
        early = {buffer: x for buffer, x in stores.items() if buffer not in late}
        if not early.keys().isdisjoint(Program(late).buffers):
            early, late = {}, stores
        nearest = (BF16.to_code(self._of_element(call.args[0])) + 0x8000) >> 16
        before = Program(early | {MATRIX_SCRATCH: nearest}, skip=self._skip)
        function, state, counted = call.attribute
        return MatrixWork(before, function, state, counted, Program(late, skip=self._skip))

    def _when(self, x: Value) -> Round:
        """The first round in which a value is known."""
        if x not in self._ready:
            when = max(map(self._when, x.args), default=FIRST)
            if x.op in _CUTS:
                is_barrier = x.op == "sum" and x.attribute is not None
                when = Round(when[0] + 1, 0) if is_barrier else Round(when[0], when[1] + 1)
            self._ready[x] = when
        return self._ready[x]

    def _lower(self, x: Value) -> Value:
        """`x` with each cut replaced by a read of its result. The cuts' own work is noted."""
        if x not in self._lowered:
            if x.op in _CUTS:
                lowered = self._cut_matrices(x) if x.op == "matrices" else self._cut_sum(x)
            elif (x.op, x.type) == ("mul", Type.F32) and {a.level for a in x.args} == _SIDES:
                lowered = self._product(*sorted(x.args, key=lambda arg: arg.level))
            else:
                lower = self._lower if x.level in LINE_LEVELS else self._of_element
                lowered = replace(x, args=tuple(map(lower, x.args)))
            self._lowered[x], self._ready[lowered] = lowered, self._when(x)
        return self._lowered[x]

    def _of_element(self, x: Value) -> Value:
        """`x` as a sweep reads it: the value of a row or a column is a product with ones."""
        if x.level not in LINE_LEVELS:
            return self._lower(x)
        narrow = x.args[0] if x.op == "cast" and x.args[0].type is Type.F32 else x
        sides = (None, narrow) if x.level is Level.COLUMN else (narrow, None)
        return self._product(*sides).to(x.type)

    def _of_elements(self, values: Mapping[_Key, Value]) -> dict[_Key, Value]:
        return {key: self._of_element(x) for key, x in values.items()}

    def _product(self, row: Value | None, column: Value | None) -> Value:
        if (row, column) not in self._factors:
            name = f"factors {len(self._factors)}"
            sides = {Level.ROW: row, Level.COLUMN: column}
            when = max(self._when(x) for x in sides.values() if x is not None)
            self._factors[row, column] = product = Factors(name, Storage.F32).product()
            self._ready[product] = when
            for level, x in sides.items():
                value = constant(1, Type.F32) if x is None else self._lower(x).to(Type.F32)
                self._lines[when][Lines(name, level)] = value
        return self._factors[row, column]

    def _cut_sum(self, x: Value) -> Value:
        terms, when = self._of_element(x.args[0]), self._when(x.args[0])
        if x.level in LINE_LEVELS:
            if x.args[0] not in self._line_sums:
                name = self._line_sums[x.args[0]] = f"line sums {len(self._line_sums)}"
                if Program(sums={name: terms}).blocked:  # their kernels know nothing of blocks
                    spill = self._spill(Storage.F32, torch.float32)
                    self.work[when, Action.SPILL, name] = Program({spill: terms.to(Type.F32)})
                    terms = spill.load().to(Type.F64)
                self.work[when, Action.LINE_SUMS, name] = Program(marginals=terms)
            return Lines(self._line_sums[x.args[0]], x.level).load(Type.F64)
        when = UPDATE if x in self._trailing else when
        if x.attribute is None:
            name = f"sum {len(self.tensor_sums[when])} of round {when.barriers}.{when.number}"
            self.tensor_sums[when].append(name)
        else:
            self.sums_of_all[when.barriers].append(name := f"sum {x.attribute} of all")
        self._sums[when][name] = terms
        return scalar(name if x.attribute is None else summed_name(name, Scope.STEP))

    def _cut_matrices(self, x: Value) -> Value:
        if x is self._last_function:
            return BF16.to_float(MATRIX_SCRATCH.load())
        spill = self._spill(Storage.I16, torch.bfloat16)
        work = self._around(x, {spill: MATRIX_SCRATCH.load()})
        self.work[self._when(x.args[0]), Action.MATRICES, spill.name] = work
        return BF16.to_float(spill.load())

    def _spill(self, storage: Storage, dtype: torch.dtype) -> Buffer:
        self.spills[name := f"spill {len(self.spills)}"] = dtype
        return Buffer(name, storage)

    def _unless_skipped(self, outputs: Mapping[Any, Value]) -> dict[Any, Value]:
        new = {key: self._lower(x) for key, x in outputs.items()}
        if self._skip is None:
            return new
        return {key: select(self._skip, key.load(), x) for key, x in new.items()}

    def _check_step_state(self, spec: KernelSpec, program: Program) -> None:
        own = {step_scalar(variable.name) for variable in program.outputs}
        sums = {summed_name(x, Scope.STEP) for names in self.sums_of_all.values() for x in names}
        allowed = {*own, *sums, *spec.hyperparameters, SKIP}
        if not (allowed >= {*program.scalars} and program.outputs.keys() >= {*program.variables}):
            raise ValueError(
                f"{rule_name(spec.rule)} computes state of the whole step from one tensor's "
                "values; it may read only such state, step[name] and sums over all tensors"
            )


rounds_of = cache(Rounds)

_CUTS = ("sum", "matrices")
_SIDES = {Level.ROW, Level.COLUMN}


def _cuts(values: Iterable[Value]) -> set[Value]:
    """Those that any of `values` is or reads."""
    seen = set(waiting := list(values))
    while waiting:
        new = set(waiting.pop().args) - seen
        seen |= new
        waiting += new
    return {x for x in seen if x.op in _CUTS}


def _unique(work: Program | MatrixWork) -> Program | MatrixWork:
    if isinstance(work, Program):
        return work.unique()
    return work._replace(before=work.before.unique(), after=work.after.unique())
