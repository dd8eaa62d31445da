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

    A *sweep* runs once for each element. It has `stores`, `sums` or both, or else only `marginals`.
    A *control* program runs once for each job or for each line, and has only `outputs`. Every load
    sees memory as it was before the program.

    Args:
        stores: What to write to buffers.
        sums: F64 values to add up over each job, into scalars of these names.
        outputs: What to write to variables, to lines, and to scalars of these names.
        skip: A per-tensor condition under which a sweep writes nothing and its sums are zero.
        known: Substitutions. Wherever a key occurs, its value is used and the key is not computed.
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

        self.stores = {buffer: self.intern(value) for buffer, value in (stores or {}).items()}
        self.sums = {name: self.intern(terms) for name, terms in (sums or {}).items()}
        self.maxima = frozenset(maxima)
        self.outputs = {
            key: self.intern(value if isinstance(key, Lines) else value.to(Type.F64))
            for key, value in (outputs or {}).items()
        }
        self.skip = None if skip is None else self.intern(skip)
        self.marginals = None if marginals is None else self.intern(marginals)
        self.elementwise_results = (*self.stores.values(), *self.sums.values())
        if self.marginals is not None:
            self.elementwise_results += (self.marginals,)

        self.nodes = tuple(self._distinct.values())
        """Every value of the program, each after its arguments."""
        self.phases = _phases(self.nodes)
        """For each node, how many block reductions must run in sequence before it is known."""

        self.scalars: tuple[str, ...] = self._read_by("scalar")
        """The names of the scalars that the program reads."""
        self.results = (*self.sums, *(key for key in self.outputs if isinstance(key, str)))
        """The names of the scalars that the program writes."""
        self.all_scalars = (*self.scalars, *self.results)

        self.buffers: tuple[Buffer, ...] = _without_repeats(*self._read_by("load"), *self.stores)
        written = [key for key in self.outputs if isinstance(key, Variable)]
        self.variables = _without_repeats(*self._read_by("variable"), *written)
        self.factors: tuple[Factors, ...] = self._read_by("product")
        if marginals is not None:
            self.factors += (MARGINALS,)
        self.lines: tuple[Lines, ...] = self._read_by("lines")
        self.shared = (*self.factors, *self.variables)
        """The operands that are not cut when a job is split: each part needs them whole."""

        self.only_reads = not self.stores and all(isinstance(key, str) for key in self.outputs)
        has_block_values = any(node.level is Level.BLOCK for node in self.nodes)
        has_packed_buffers = any(buffer.elements_per_item > 1 for buffer in self.buffers)
        self.blocked = has_block_values or has_packed_buffers
        """Whether the results depend on where rows and blocks begin."""
        self._check()

    def _check(self) -> None:
        assert all(value.type is buffer.storage.loads_as for buffer, value in self.stores.items())
        assert all(terms.type is Type.F64 for terms in self.sums.values())
        assert len(set(self.all_scalars)) == len(self.all_scalars), "a scalar is read or written"
        if self.outputs:
            assert not (self.buffers or self.sums or self.skip is not None)
        if self.marginals is not None:
            assert not (self.stores or self.sums or self.blocked or self.skip is not None)

    def replacing(self, known: Mapping[Value, Value]) -> Program:
        """This program with each key of `known` replaced by its value."""
        if not known:
            return self
        return Program(
            self.stores, self.sums, self.outputs, self.skip, known, self.marginals, self.maxima
        )

    def is_maximum(self, terms: Value) -> bool:
        """Whether these terms of `sums` belong to one of the `maxima`."""
        return any(self.sums[name] is terms for name in self.maxima)

    def unique(self) -> Program:
        """Return the first program that had this code, so that equal kernels are compiled once."""
        position = {node: number for number, node in enumerate(self.nodes)}
        code = [
            (node.op, node.type, repr(node.attribute), *map(position.get, node.args))
            for node in self.nodes
        ]
        results: list[Any] = [*self.stores.items(), *self.sums.items(), *self.outputs.items()]
        results += [("skip", self.skip), ("marginals", self.marginals), (self.maxima, None)]
        result_positions = [(key, position.get(node)) for key, node in results]
        return _PROGRAMS.setdefault((*code, *result_positions), self)

    def _read_by(self, op: str) -> tuple[Any, ...]:
        """The scalars, buffers or other operands that the nodes of this operation read."""
        return tuple(node.attribute for node in self.nodes if node.op == op)

    def intern(self, value: Value) -> Value:
        """Return the program's node for `value`, adding it if need be. Equal values share one."""
        value = self._known.get(value, value)
        if value not in self._visited:
            args = tuple(self.intern(arg) for arg in value.args)
            # repr tells 0.0 from -0.0.
            key = (value.op, value.type, value.level, *map(id, args), repr(value.attribute))
            fresh = Value(value.op, value.type, args, value.attribute, value.level)
            self._visited[value] = self._distinct.setdefault(key, fresh)
        return self._visited[value]


_PROGRAMS: dict[tuple[object, ...], Program] = {}


def _phases(nodes: tuple[Value, ...]) -> dict[Value, int]:
    phases: dict[Value, int] = {}
    for node in nodes:
        phases[node] = max((phases[arg] for arg in node.args), default=0)
        if node.op in REDUCTION_IDENTITY:
            phases[node] += 1
    return phases


def _without_repeats(*items: Any) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))
