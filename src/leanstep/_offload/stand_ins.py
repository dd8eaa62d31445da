"""A ``.grad`` without storage, for a gradient that lies on the host or was already applied.

Autograd, clips and scalers reach it by a few operations, which its `Source` may answer from what it
knows. Any other operation fetches the values, runs, and puts back what it changed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._torch.modes import untraced
from leanstep._torch.private import (
    refuse_as_data,
    replace_local,
    storageless,
    tree_map,
    written_arguments,
)

aten = torch.ops.aten

Scaling: TypeAlias = Callable[[Tensor], object]
"""Multiplies a tensor in place, with the rounding of the operation that the user called."""


def scaled(scalings: Iterable[Scaling], values: Tensor) -> Tensor:
    """Apply each scaling to `values` in place, and return `values`."""
    for scaling in scalings:
        scaling(values)
    return values


class Source:
    """The values behind a stand-in and its views.

    The methods after `read` and `write` are shortcuts that spare fetching the values. A source
    declines one by returning False or None.
    """

    is_spent = False
    """Whether the values are those that an update has used and freed."""
    replacement: Tensor | None = None
    """The plain tensor that has taken the stand-in's place in ``.grad``, while others hold that."""

    def __init__(self, resident: Tensor | None = None) -> None:
        self.resident = resident
        """The values themselves, once they have to stay on the device. All operations use them."""

    def read(self) -> Tensor:
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    def add(self, other: Tensor) -> bool:
        return False

    def plus(self, other: Tensor) -> Tensor | None:
        return None

    def zero(self) -> bool:
        return False

    def scale(self, scaling: Scaling) -> bool:
        return False

    def before_unscaling(self) -> None:
        """Called when a GradScaler is about to unscale the values. It may refuse by raising."""

    def norm(self, order: float) -> Tensor | None:
        return None

    def extremes(self) -> Tensor | None:
        """A few of the elements, or their magnitudes, which include the largest and any NaN."""
        return None

    def converted(self) -> Source | None:
        """A source for a copy of the stand-in, which may have another dtype or device."""
        return None

    def replace_by(self, gradient: Tensor) -> None:
        """Have the stand-in follow `gradient` from now on, and its aliases that one's memory."""
        self.replacement = gradient
        self.resident = gradient.detach()

    def twin(self) -> Tensor | None:
        """The plain tensor that would be the very same object as the stand-in with torch."""
        return self.replacement

    def assign_to_twin(self, data: Tensor) -> Source | None:
        """Repeat an assignment to the stand-in's ``data`` on its twin, if it has one.

        Returns:
            The source through which the stand-in follows its twin from now on.
        """
        twin = self.twin()
        if twin is None:
            return None
        twin.data = data.kept_on_device() if isinstance(data, StandIn) else data
        successor = Source()
        successor.replace_by(twin)
        return successor


class HostValues(Source):
    """Any tensor that stays on the host, and comes to `device` for each operation on it."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        super().__init__()
        self._values = values
        self._device = device

    def read(self) -> Tensor:
        return self._values.to(self._device)

    def write(self, values: Tensor) -> None:
        self._values.copy_(values)


_NO_MEMORY = (
    "this tensor stands in for values that leanstep has offloaded or applied, so it has no memory"
)


class _NoStorage(torch.UntypedStorage):
    """A stand-in's storage, which can only be described, as `torch.compile` needs.

    It is on the meta device, so that torch's C++ code does not follow its address either.
    """

    _DESCRIPTIONS = frozenset(("device", "element_size", "is_shared", "nbytes", "size"))

    def __getattribute__(self, name: str) -> Any:
        if not (name.startswith("_") or name in _NoStorage._DESCRIPTIONS):
            _refuse_storage()
        return super().__getattribute__(name)

    def __getitem__(self, *_: object) -> NoReturn:
        _refuse_storage()

    __setitem__ = __getitem__


def _refuse_storage() -> NoReturn:
    raise RuntimeError(f"{_NO_MEMORY} to reach through its storage. Use its clone()")


class StandIn(Tensor):
    """A tensor with a shape, a dtype and a device, whose values are those of its `source`."""

    source: Source
    view_of: Callable[[Tensor], Tensor] | None = None
    """If the stand-in is a view, the function that makes that view of the whole gradient."""
    is_alias = False
    """Whether the stand-in was made from another with the same source, as by ``detach()``."""

    @staticmethod
    def of(source: Source, like: Tensor, device: torch.device) -> StandIn:
        _guard_data_assignments()
        stand_in = storageless(StandIn, like, device)
        stand_in.source = source
        return stand_in

    def fetched(self, wholes: dict[Source, Tensor] | None = None) -> Tensor:
        """The values, as a plain tensor. `wholes` has what one operation has fetched so far."""
        source = self.source
        if source.replacement is not None and not self.is_alias:
            return source.replacement
        if wholes is None:
            wholes = {}
        if source not in wholes:
            wholes[source] = source.read() if source.resident is None else source.resident
        return self.view_of(wholes[source]) if self.view_of else wholes[source]

    def kept_on_device(self) -> Tensor:
        """The values, in memory that the stand-in and its views use from now on."""
        if self.source.resident is None:
            self.source.resident = self.source.read()
        return self.fetched()

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view:
            return _view(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            return _change_layout(op, args, kwargs)
        if "_foreach_" not in op.name():
            return _run(op, args, kwargs)
        # One tensor at a time, so that the device never holds all gradients.
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        parts = [_run(op, _one_of_each_list(args, place, count), kwargs) for place in range(count)]
        return None if parts[0] is None else [part[0] for part in parts]

    # torch implements what follows directly on the storage, so it never reaches the dispatch above.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        own_source = new.source if isinstance(new, StandIn) else Source(new.detach())
        if self.is_alias or own_source is self.source:
            source = own_source
        else:
            source = self.source.assign_to_twin(new) or own_source
        Tensor.data.__set__(self, StandIn.of(source, new, new.device))  # type: ignore[attr-defined]
        self.source = source
        self.view_of = new.view_of if isinstance(new, StandIn) and source is new.source else None

    def untyped_storage(self) -> torch.UntypedStorage:
        return _NoStorage(self.numel() * self.element_size(), device="meta")  # type: ignore[no-untyped-call]

    def storage(self) -> NoReturn:
        _refuse_storage()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetched().numpy(force=force)
        array.flags.writeable = self.source.resident is not None  # an edit to a copy would be lost
        return array

    def tolist(self) -> Any:
        return self.fetched().tolist()

    def share_memory_(self) -> StandIn:
        # As in torch, only a CPU's memory needs sharing. An applied gradient has none left.
        if self.is_cpu and self.source.converted() is None:
            self.kept_on_device().share_memory_()
        return self

    # `torch.tensor([grad])` converts each item to a number while the dispatch is switched off.

    def __float__(self) -> float:
        return float(self.fetched())

    def __int__(self) -> int:
        return int(self.fetched())

    def __index__(self) -> int:
        return self.fetched().__index__()

    def __complex__(self) -> complex:
        return complex(self.fetched())

    def __bool__(self) -> bool:
        return bool(self.fetched())

    def __format__(self, format_spec: str) -> str:
        if self.dim() == 0 and (format_spec or self.source.converted() is None):
            return format(self.fetched(), format_spec)
        return object.__format__(self, format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Only an applied gradient has a converted source, and its values are gone.
        if self.source.resident is None and self.source.converted():
            return f"<applied gradient of {tuple(self.shape)}>"
        return repr(self.fetched())

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetched().__reduce_ex__(protocol)


@cache
def _guard_data_assignments() -> object:
    """Install the guard once, with the first stand-in. The cache keeps it alive."""
    return refuse_as_data(
        StandIn,
        f"{_NO_MEMORY} to become another tensor's .data. Assign its clone(), or use copy_()",
    )


def source_of(grad: Tensor | None) -> Source | None:
    """The source of a gradient, or of its shard, if that is a stand-in and not a view of one."""
    local = local_part(grad) if grad is not None and is_dtensor(grad) else grad
    return local.source if isinstance(local, StandIn) and not local.view_of else None


def set_local_gradient(param: Tensor, local: Tensor) -> None:
    """Replace this rank's part of an existing gradient. A sharded one keeps its placements."""
    param.grad = replace_local(param.grad, local) if is_dtensor(param.grad) else local


def _one_of_each_list(args: Sequence[Any], place: int, count: int) -> list[Any]:
    """The arguments of a foreach operation, with each list cut down to its item at `place`.

    The lists have `count` items. A list of numbers may be given as a tensor.
    """

    def is_list(arg: Any) -> bool:
        if isinstance(arg, Tensor):
            return count > 1 and arg.shape == (count,)
        return isinstance(arg, list | tuple)

    return [arg[place : place + 1] if is_list(arg) else arg for arg in args]


def _change_layout(op: Any, args: Any, kwargs: Any) -> Tensor:
    """Run an operation that changes a tensor's shape, strides or storage, as `unsqueeze_` does.

    Its result shares memory with its arguments, so their values have to stay on the device.
    """

    def keep(arg: Any) -> Any:
        return arg.kept_on_device().detach() if isinstance(arg, StandIn) else arg

    target: Tensor = args[0]
    plain_args, plain_kwargs = tree_map(keep, (args, kwargs))
    changed = op(*plain_args, **plain_kwargs)
    if isinstance(target, StandIn):
        target.data = changed
    return target


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    """Run a view operation without fetching. Its results are stand-ins with the same source."""
    base, *others = args
    view_of_base = base.view_of
    source = base.source
    if source.replacement is not None and not base.is_alias:
        source = Source(source.replacement.detach())  # which may have got other memory since

    def make_view(shaped: Tensor, place: int | None = None) -> StandIn:
        """`place` says which result it is, if the operation has several."""

        def view_of(whole: Tensor) -> Any:
            found = op(view_of_base(whole) if view_of_base else whole, *others, **kwargs)
            return found if place is None else found[place]

        with torch.inference_mode(base.is_inference()):
            view = StandIn.of(source, shaped, base.device)
        view.is_alias = True
        view.view_of = view_of_base if op in (aten.detach.default, aten.alias.default) else view_of
        return view

    result = op(_on_meta(base), *others, **kwargs)
    if isinstance(result, Tensor):
        return make_view(result)
    return [make_view(shaped, place) for place, shaped in enumerate(result)]


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation by the source's shortcut if there is one, and otherwise on fetched values.

    The lists of a foreach operation must have one item each.
    """
    is_foreach = bool(args) and isinstance(args[0], list | tuple)
    answer = _ANSWERS.get(op.overloadpacket.__name__)
    if answer and "out" not in kwargs:
        first, *others = (
            arg[0] if is_foreach and isinstance(arg, list | tuple) else arg for arg in args
        )
        if isinstance(first, StandIn) and first.source.resident is None and not first.view_of:
            result = answer(op, first, *others, **kwargs)
            if result is not None:
                if not is_foreach:
                    return result
                return None if result is first else [result]  # in place, foreach returns nothing

    wholes: dict[Source, Tensor] = {}
    originals: dict[int, StandIn] = {}  # by the id of the values that were fetched for them

    def fetch(arg: Any) -> Any:
        if not isinstance(arg, StandIn):
            return arg
        values = arg.fetched(wholes)
        originals[id(values)] = arg
        return values

    plain_args, plain_kwargs = tree_map(fetch, (args, kwargs))
    if op.namespace == "c10d":  # a collective goes on writing after its call has returned
        warnings.warn(_COLLECTIVE, stacklevel=2)
        for source, whole in wholes.items():
            source.resident = whole
    result = op(*plain_args, **plain_kwargs)
    written = written_arguments(op, args, kwargs)
    for source in {arg.source for arg in written if isinstance(arg, StandIn)}:
        if source.resident is None:
            source.write(wholes[source])
    return tree_map(lambda x: originals.get(id(x), x), result)


_COLLECTIVE = (
    "a collective on .grad keeps that gradient on the device, so offload_gradients=True cannot "
    "save its memory; fully_shard averages gradients before they are offloaded"
)


def _add(op: Any, grad: StandIn, other: Any, alpha: float = 1) -> Tensor | None:
    is_plain_sum = (
        type(other) is Tensor
        and other.layout is torch.strided
        and alpha == 1
        and other.shape == grad.shape
        and other.device == grad.device
    )
    return grad if is_plain_sum and grad.source.add(other) else None


def _plus(op: Any, grad: StandIn, other: Any, alpha: float = 1) -> Tensor | None:
    return grad.source.plus(other) if type(other) is Tensor and alpha == 1 else None


def _zero(op: Any, grad: StandIn) -> Tensor | None:
    return grad if grad.source.zero() else None


def _copy(op: Any, grad: StandIn, other: Tensor, non_blocking: bool = False) -> Tensor:
    grad.source.write(torch.empty_like(_on_meta(grad), device=grad.device).copy_(other))
    return grad


def _scale(op: Any, grad: StandIn, factor: Any, rounding_mode: Any = None) -> Tensor | None:
    """Multiply or divide by one real number."""
    if isinstance(factor, Tensor):
        if factor.dim() or factor.is_complex():
            return None
        factor = factor.clone()  # the source may apply it later, when the original has changed
    if rounding_mode or isinstance(factor, complex):
        return None
    if "_foreach_" not in op.name():
        return grad if grad.source.scale(lambda x: op(x, factor)) else None
    operand = [factor] if op.name().endswith("List") else factor
    return grad if grad.source.scale(lambda x: op([x], operand)) else None


def _unscale(op: Any, grad: StandIn, found_inf: Tensor, inverse: Tensor) -> Tensor | None:
    """Unscale for a GradScaler, whose check for infs and NaNs needs only the extremes."""
    grad.source.before_unscaling()
    extremes = grad.source.extremes()
    if extremes is None:
        return None
    factor = inverse.clone()
    op([extremes], found_inf, factor)
    return grad if grad.source.scale(lambda x: op([x], torch.zeros_like(factor), factor)) else None


def _norm(
    op: Any, grad: StandIn, order: Any = 2, dim: Any = None, keep: bool = False, dtype: Any = None
) -> Tensor | None:
    if "_foreach_" in op.name():  # its third argument is the dtype
        dtype = dim or dtype
        dim = None
    if dim is not None or keep:
        return None
    norm = grad.source.norm(order)
    if norm is None:
        return None
    if "powsum" in op.name():  # a DTensor adds up its shards' sums of powers
        norm = norm**order
    return norm.to(grad.device, (dtype or grad.dtype).to_real(), copy=True)


def _convert(op: Any, grad: StandIn, **options: Any) -> Tensor | None:
    source = grad.source.converted()
    if source is None:
        return None
    like = _on_meta(grad).to(options.get("dtype") or grad.dtype)
    return StandIn.of(source, like, options.get("device") or grad.device)


_ANSWERS: dict[str, Callable[..., Tensor | None]] = {
    "add_": _add,
    "add": _plus,
    "copy_": _copy,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **dict.fromkeys(("_to_copy", "clone"), _convert),
    **dict.fromkeys(("mul_", "div_", "_foreach_mul_", "_foreach_div_"), _scale),
    **dict.fromkeys(("zero_", "_foreach_zero_"), _zero),
    **dict.fromkeys(
        ("linalg_vector_norm", "linalg__powsum", "_foreach_norm", "_foreach_powsum"), _norm
    ),
}
"""The shortcuts, by the name of the operation. Each returns None to have the values fetched."""
