"""Builds a script's optimizer with the script's arguments, but on tensors of our own.

The original never sees the script's tensors, so nothing that it does can change them.
"""

from __future__ import annotations

import copy
import inspect
import math
from collections import deque
from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterator,
    KeysView,
    Sequence,
    ValuesView,
)
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._options.plain import ATOMS, is_same
from leanstep._step.settings import Group
from leanstep._torch.devices import CPU

is_building: ContextVar[bool] = ContextVar("is_building", default=False)
"""True while a scratch optimizer is being constructed, which must not be replaced itself."""

_LARGE_WEIGHT = 8.0
_VECTOR_LENGTH = 512
_SHORT_SIDE, _SQUARE_SIDE, _LONG_SIDE = 12, 16, 48
"""The sides of scratch matrices. None is near 25, where Muon's two scales would be equal."""


class Untriable(Exception):
    """The class cannot be tried on scratch tensors. The message says why."""


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class Call:
    """A script's call of an optimizer's class. Unlike a generator, it can be made again."""

    kind: type[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        listed = {name: _listed(value) for name, value in kwargs.items()}
        return cls(kind, tuple(map(_listed, args)), listed)

    @classmethod
    def of_other(cls, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        """For a class that stays. Any iterator but that of its parameters may be endless."""
        listed = {name: _listed(x) if "param" in name else x for name, x in kwargs.items()}
        return cls(kind, (*map(_listed, args[:1]), *args[1:]), listed)

    def copy(self) -> Call:
        """The same call with copies of its groups, which a constructor may fill in."""
        return Call(self.kind, *mapped((self.args, self.kwargs), lambda value: value))

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.kind.__init__).parameters.values()
        return {x.name: x.default for x in parameters if x.default is not x.empty}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments by name, with their defaults, except those that hold the parameters."""
        signature = inspect.signature(self.kind.__init__)
        given = dict(signature.bind(None, *self.args, **self.kwargs).arguments)
        del given[next(iter(given))]  # None stood for `self`
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                given |= given.pop(parameter.name, {})
        arguments = self.defaults | given
        return {name: value for name, value in arguments.items() if not _has_weights(value)}

    @property
    def set_by_script(self) -> list[str]:
        """The names of the `arguments` that are not at their defaults."""
        return [
            name
            for name, value in self.arguments.items()
            if name not in self.defaults or not is_same(value, self.defaults[name])
        ]


def _listed(value: Any) -> Any:
    """An argument with lists in place of iterators. Groups stay the script's own dicts."""
    if isinstance(value, Iterator | KeysView | ValuesView | ItemsView | deque | nn.ParameterList):
        value = list(value)
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, dict) and "params" in item:
                item["params"] = _listed(item["params"])
    return value


def _is_weight(value: object) -> bool:
    """Whether it is a tensor to train, as opposed to an option such as a rate."""
    if not isinstance(value, Tensor):
        return False
    return isinstance(value, nn.Parameter) or value.requires_grad or value.dim() > 0


def _single_numbers(call: Call) -> Iterator[Tensor]:
    """The tensors that are options, such as a rate of shape (1,). A weight is among the params."""
    values = [*call.args, *call.kwargs.values()]
    lists = [value for value in values if isinstance(value, list | tuple)]
    for group in (item for items in lists for item in items if isinstance(item, dict)):
        values += [value for key, value in group.items() if key != "params"]
    for value in values:
        if type(value) is Tensor and value.numel() == 1 and not value.requires_grad:
            yield value


def _has_weights(value: object) -> bool:
    if isinstance(value, dict):
        return "params" in value or any(map(_has_weights, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_weights, value))
    return _is_weight(value) or isinstance(value, nn.Module)


def mapped(value: Any, replace: Callable[[Any], Any], dicts: dict[int, Any] | None = None) -> Any:
    """A copy of nested containers, with all else passed through `replace`.

    `dicts` gets each dict that was copied, by the id of its copy.
    """
    if type(value) in ATOMS:
        return value
    if type(value) in (list, tuple, set):
        return type(value)(mapped(item, replace, dicts) for item in value)
    if isinstance(value, dict):
        if type(value) is not dict and not _has_weights(value) and not _has_weights(list(value)):
            return value  # a configuration or a defaultdict, of which a plain dict is no copy
        result = {replace(key): mapped(item, replace, dicts) for key, item in value.items()}
        if dicts is not None:
            dicts[id(result)] = value
        return result
    return replace(value)


def _shape_of(param: Tensor) -> tuple[int, ...]:
    return (_LONG_SIDE,) if nn.parameter.is_lazy(param) else tuple(param.shape)


def meta_twin(param: Tensor) -> Tensor:
    """A tensor with the parameter's whole shape, and no memory."""
    return torch.empty(_shape_of(param), dtype=param.dtype, device="meta")


def small_twin(param: Tensor) -> Tensor:
    """A small fp32 tensor that is as tall, square or wide as the parameter, on the same device."""
    device = param.device if param.is_cuda else CPU
    return first_weights(small_shape(param)).to(device)


def first_weights(shape: Sequence[int]) -> Tensor:
    """Weights whose even elements are zero, and whose odd ones are large.

    A small update is not rounded away on the first kind, and decay shows on the second.
    """
    pattern = torch.tensor([0, _LARGE_WEIGHT, 0, -_LARGE_WEIGHT], dtype=torch.float32, device=CPU)
    count = math.prod(shape)
    return pattern.repeat(count // 4 + 1)[:count].reshape(shape).clone()


def small_shape(param: Tensor) -> tuple[int, ...]:
    shape = _shape_of(param)
    if len(shape) < 2:
        return (_VECTOR_LENGTH,)
    if len(shape) > 3:  # a convolution, which Muon takes as a matrix of (dim 0, rest)
        rest = (4, *(min(size, 3) for size in shape[2:]))
        is_tall = shape[0] > math.prod(shape[1:])
        return (3 * math.prod(rest) if is_tall else 4, *rest)
    stack = (2,) * (len(shape) - 2)
    rows, columns = shape[-2:]
    if rows == columns:
        return (*stack, _SQUARE_SIDE, _SQUARE_SIDE)
    short = 1 if 1 in (rows, columns) else _SHORT_SIDE
    return (*stack, _LONG_SIDE, short) if rows > columns else (*stack, short, _LONG_SIDE)


class Scratch:
    """An instance of the original class, in which a twin stands for each of the script's tensors.

    An error of the class's constructor passes through.
    """

    def __init__(self, call: Call, make_twin: Callable[[Tensor], Tensor]) -> None:
        self._make_twin = make_twin
        self._twins: dict[int, Any] = {}
        """Each twin, by the id of the script's object."""
        self._reals: dict[int, Any] = {}
        """Each of the script's objects, by the id of its twin."""
        self._dicts: dict[int, Any] = {}
        self._options = set(map(id, _single_numbers(call)))
        self._arguments = mapped((call.args, call.kwargs), self._twin_of, self._dicts)
        args, kwargs = self._arguments
        token = is_building.set(True)
        try:
            self.optimizer = call.kind(*args, **kwargs)
        finally:
            is_building.reset(token)
        groups = self.optimizer.param_groups
        if any(id(param) not in self._reals for group in groups for param in group["params"]):
            raise Untriable("it trains tensors that are not among its arguments")

    def _twin_of(self, value: Any) -> Any:
        if id(value) in self._twins:
            return self._twins[id(value)]
        twin: Any
        if isinstance(value, nn.Module):
            # deepcopy takes what its memo has in place of copying it.
            memo = {id(param): self._twin_of(param) for param in value.parameters()}
            twin = copy.deepcopy(value, memo | {id(buffer): buffer for buffer in value.buffers()})
        elif _is_weight(value) and id(value) not in self._options:
            data = self._make_twin(value)
            twin = nn.Parameter(data, value.requires_grad and data.is_floating_point())
            # Some classes read marks that the script has put on a parameter.
            vars(twin).update(item for item in vars(value).items() if type(item[1]) in ATOMS)
        elif isinstance(value, Tensor):
            twin = value.clone()
        else:
            return value
        self._twins[id(value)] = twin
        self._reals[id(twin)] = value
        return twin

    def twin(self, param: Tensor) -> Tensor:
        return self._twins[id(param)]  # type: ignore[no-any-return]

    def real(self, value: Any) -> Any:
        """A copy of any value, with the script's objects in place of their twins."""
        return mapped(value, lambda item: self._reals.get(id(item), item))

    def given_dict(self, group: Group) -> Group | None:
        """The dict that the script passed, if the class has made this group of it."""
        return self._dicts.get(id(group))


@dataclass(frozen=True)
class Original:
    """The optimizer that the script would have got, as it is before its first step."""

    call: Call
    groups: list[Group]
    """Copies of its groups, which hold the script's parameters."""
    given: list[Group | None]
    """For each group, the script's own dict. torch takes that over, so scripts may edit it."""
    defaults: dict[str, Any]
    attributes: dict[str, Any]
    marks: dict[int, dict[str, Any]]
    """The plain values that its constructor has put into each parameter's state, by their ids."""

    @classmethod
    def of(cls, call: Call) -> Original:
        """Construct it on meta tensors if the class allows that, and else on small ones."""
        try:
            scratch: Scratch | None = Scratch(call, meta_twin)
        except Exception:
            scratch = None
        if scratch is None:  # outside the handler, so that a bad argument raises as it always does
            scratch = Scratch(call, small_twin)
        optimizer = scratch.optimizer
        attributes = {k: x for k, x in vars(optimizer).items() if not inspect.ismethod(x)}
        groups = scratch.real(optimizer.param_groups)
        given = list(map(scratch.given_dict, optimizer.param_groups))
        for group, given_group in zip(groups, given, strict=True):
            _take_scripts_containers(group, given_group or {}, optimizer.defaults)
        return cls(
            call=call,
            groups=groups,
            given=given,
            defaults=scratch.real(optimizer.defaults),
            attributes=scratch.real(attributes),
            marks=marks_of(scratch),
        )


def _take_scripts_containers(group: Group, given: Group, options: Collection[str]) -> None:
    """Put back the lists and dicts that the script keeps in a group, and may yet fill."""
    for key, value in given.items():
        is_scripts = key not in options and key not in ("params", "param_names")
        if is_scripts and key in group and isinstance(value, list | dict | set):
            group[key] = value


def marks_of(scratch: Scratch) -> dict[int, dict[str, Any]]:
    """The plain values in each parameter's state, by the id of the script's parameter."""
    return {
        id(scratch.real(twin)): {key: x for key, x in entry.items() if type(x) in ATOMS}
        for twin, entry in scratch.optimizer.state.items()
        if isinstance(twin, Tensor)
    }
