"""Traced code in the form that back ends take."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from leanstep._ir.values import (
    MARGINALS,
    REDUCTION_IDENTITY,
    Buffer,
    Factors,
    Level,
    Lines,
    Type,
    Value,
    Variable,
)


class Program:
    """Straight-line code, with shared and unused work removed.

    A *sweep* runs for each element, and has `stores` or `sums`, or `marginals` alone. A *control*
    program runs once for each job or for each line, and has `outputs` alone. Every load sees memory
    as it was before the program.

    Args:
        stores: What to write to buffers.
        sums: F64 values to add up over each job, into scalars of these names.
        outputs: What to write to variables, to lines, and to scalars of these names.
        skip: A per-tensor condition under which a sweep writes nothing and its sums are zero.
        known: Values to take from elsewhere instead of computing them.
        marginals: An F64 value to add up over each row and each column of the job's matrices.
        maxima: The names of those `sums` that keep their largest term, and add nothing up. Their
            terms must be neither negative nor NaN.
    """

    def __init__(
        self,
        stores: Mapping[Buffer, Value] | None = None,
        sums: Mapping[str, Value] | None = None,
        outputs: Mapping[Any, Value] | None = None,
        skip: Value | None = None,
        known: Mapping[Value, Value] | None = None,
        marginals: Value | None = None,
        maxima: Collection[str] = (),
    ) -> None:
        self._known = known or {}
        self._visited: dict[Value, Value] = {}
        self._distinct: dict[tuple[object, ...], Value] = {}
        self.stores = {buffer: self.intern(x) for buffer, x in (stores or {}).items()}
        self.sums = {name: self.intern(x) for name, x in (sums or {}).items()}
        self.maxima = frozenset(maxima)
        self.outputs = {
            key: self.intern(x if isinstance(key, Lines) else x.to(Type.F64))
            for key, x in (outputs or {}).items()
        }
        self.skip = None if skip is None else self.intern(skip)
        self.marginals = None if marginals is None else self.intern(marginals)
        self.elementwise_results = (
            *self.stores.values(),
            *self.sums.values(),
            *([] if self.marginals is None else [self.marginals]),
        )
        self.nodes = tuple(self._distinct.values())
        """Every value, each after its arguments."""
        self.phases: dict[Value, int] = {}
        """For each, how many block reductions must end, one after another, before it is known."""
        for node in self.nodes:
            latest = max(map(self.phases.__getitem__, node.args), default=0)
            self.phases[node] = latest + (node.op in REDUCTION_IDENTITY)

        self.scalars: tuple[str, ...] = self._read_by("scalar")
        """The scalars that it reads."""
        self.results = (*self.sums, *(key for key in self.outputs if isinstance(key, str)))
        """The scalars that it writes."""
        self.all_scalars = (*self.scalars, *self.results)
        self.buffers: tuple[Buffer, ...] = (*dict.fromkeys((*self._read_by("load"), *self.stores)),)
        written = (key for key in self.outputs if isinstance(key, Variable))
        self.variables = (*dict.fromkeys((*self._read_by("variable"), *written)),)
        self.factors: tuple[Factors, ...] = (
            *self._read_by("product"),
            *[MARGINALS] * (marginals is not None),
        )
        self.lines: tuple[Lines, ...] = self._read_by("lines")
        self.shared = (*self.factors, *self.variables)
        """The operands that each part of a job needs all of."""
        self.only_reads = not self.stores and all(isinstance(key, str) for key in self.outputs)
        self.blocked = any(node.level is Level.BLOCK for node in self.nodes) or any(
            buffer.elements_per_item > 1 for buffer in self.buffers
        )
        """Whether it matters where rows and blocks begin."""

        assert all(x.type is buffer.storage.loads_as for buffer, x in self.stores.items())
        assert all(x.type is Type.F64 for x in self.sums.values())
        assert len({*self.all_scalars}) == len(self.all_scalars), "a scalar is read or written"
        assert not (self.outputs and (self.buffers or self.sums or skip is not None))
        assert marginals is None or not (
            self.stores or self.sums or self.blocked or skip is not None
        )

    def replacing(self, known: Mapping[Value, Value]) -> Program:
        if not known:
            return self
        return Program(
            self.stores, self.sums, self.outputs, self.skip, known, self.marginals, self.maxima
        )

    def is_maximum(self, terms: Value) -> bool:
        """Whether these terms of `sums` belong to one of the `maxima`."""
        return any(self.sums[name] is terms for name in self.maxima)

    def unique(self) -> Program:
        """The first program that had this code, so that equal kernels are compiled only once."""
        place = {node: number for number, node in enumerate(self.nodes)}
        code = [(x.op, x.type, repr(x.attribute), *map(place.get, x.args)) for x in self.nodes]
        ends: list[Any] = [*self.stores.items(), *self.sums.items(), *self.outputs.items()]
        ends += [("skip", self.skip), ("marginals", self.marginals), (self.maxima, None)]
        return _PROGRAMS.setdefault((*code, *((key, place.get(x)) for key, x in ends)), self)

    def _read_by(self, op: str) -> tuple[Any, ...]:
        return tuple(node.attribute for node in self.nodes if node.op == op)

    def intern(self, value: Value) -> Value:
        """The program's own node for a value."""
        value = self._known.get(value, value)
        if value not in self._visited:
            args = tuple(self.intern(arg) for arg in value.args)
            # repr tells 0.0 from -0.0.
            key = (value.op, value.type, value.level, *map(id, args), repr(value.attribute))
            fresh = Value(value.op, value.type, args, value.attribute, value.level)
            self._visited[value] = self._distinct.setdefault(key, fresh)
        return self._visited[value]


_PROGRAMS: dict[tuple[object, ...], Program] = {}
