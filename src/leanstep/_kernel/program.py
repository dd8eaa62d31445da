"""A traced pass in the form that back ends take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leanstep._vocabulary import Buffer, Level, Type, Value


class Program:
    """Straight-line code for one element, with shared and unused work removed.

    Args:
        stores: What to write. Every load sees the buffers as they were before the pass.
        sums: F64 values to add up over each tensor.
        known: Values to take from elsewhere instead of computing them.
        skip: A per-tensor condition under which nothing is written and the sums are zero.
    """

    def __init__(
        self,
        stores: Mapping[Buffer, Value] | None = None,
        sums: Sequence[Value] = (),
        skip: Value | None = None,
        known: Mapping[Value, Value] | None = None,
    ) -> None:
        self._known = known or {}
        self._visited: dict[Value, Value] = {}
        self._distinct: dict[tuple[object, ...], Value] = {}
        self.stores = {buffer: self._intern(value) for buffer, value in (stores or {}).items()}
        self.sums = tuple(self._intern(value) for value in sums)
        self.skip = None if skip is None else self._intern(skip)
        for buffer, value in self.stores.items():
            assert value.type is buffer.storage.loads_as, f"wrong type for {buffer.name}"
        assert all(value.type is Type.F64 for value in self.sums)

        self.nodes = tuple(self._distinct.values())
        """Every value, each after its arguments."""
        self.scalars: tuple[str, ...] = tuple(n.attribute for n in self.nodes if n.op == "scalar")
        loaded: list[Buffer] = [node.attribute for node in self.nodes if node.op == "load"]
        self.buffers = tuple(dict.fromkeys([*loaded, *self.stores]))
        self.blocked = any(node.level is Level.BLOCK for node in self.nodes) or any(
            buffer.elements_per_item > 1 for buffer in self.buffers
        )
        """Whether it matters where rows and blocks begin."""

    def _intern(self, value: Value) -> Value:
        value = self._known.get(value, value)
        if value not in self._visited:
            args = tuple(self._intern(arg) for arg in value.args)
            key = (value.op, value.type, args, repr(value.attribute))  # repr tells 0.0 from -0.0
            fresh = Value(value.op, value.type, args, value.attribute, value.level)
            self._visited[value] = self._distinct.setdefault(key, fresh)
        return self._visited[value]
