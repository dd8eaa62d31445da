"""A ``.grad`` without storage, for a gradient that lies on the host or was already applied.

Autograd, clips and scalers reach it by a few operations, which its `Source` may answer from what it
knows. Any other operation fetches the values, runs, and puts back what it changed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._torch.modes import untraced
from leanstep._torch.private import replace_local, storageless, tree_map, written_arguments

aten = torch.ops.aten

Scaling: TypeAlias = Callable[[Tensor], object]
"""Multiplies a tensor in place, with the rounding of the operation that the user called."""


def scaled(scalings: Iterable[Scaling], values: Tensor) -> Tensor:
    """`values`, after multiplying them in place."""
    for scaling in scalings:
        scaling(values)
    return values


class Source:
    """The values behind a stand-in and its views. Methods give False or None to decline."""

    def __init__(self, resident: Tensor | None = None) -> None:
        self.resident = resident
        """The values themselves, once they have to stay on the device. All operations use them."""

    def read(self) -> Tensor:
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    def add(self, other: Tensor) -> bool:
        return False

    def zero(self) -> bool:
        return False

    def scale(self, scaling: Scaling) -> bool:
        return False

    def before_unscaling(self) -> None:
        """Called when a GradScaler is about to unscale the values. It may refuse by raising."""

    def norm(self, order: float) -> Tensor | None:
        return None

    def extremes(self) -> Tensor | None:
        """Some of the elements, or their magnitudes, among them the largest and any NaN."""
        return None

    def converted(self) -> Source | None:
        """For a copy in another dtype or on another device."""
        return None


class HostValues(Source):
    """Any tensor that stays on the host, and comes to `device` for each operation on it."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        super().__init__()
        self._values, self._device = values, device

    def read(self) -> Tensor:
        return self._values.to(self._device)

    def write(self, values: Tensor) -> None:
        self._values.copy_(values)


class StandIn(Tensor):
    source: Source
    view_of: Callable[[Tensor], Tensor] | None = None
    """For a view, what makes it from the whole gradient."""

    @staticmethod
    def of(source: Source, like: Tensor, device: torch.device) -> StandIn:
        stand_in = storageless(StandIn, like, device)
        stand_in.source = source
        return stand_in

    def fetched(self, wholes: dict[Source, Tensor] | None = None) -> Tensor:
        """The values, as a plain tensor. `wholes` has what one operation has fetched so far."""
        wholes, source = {} if wholes is None else wholes, self.source
        if source not in wholes:
            wholes[source] = source.read() if source.resident is None else source.resident
        return self.view_of(wholes[source]) if self.view_of else wholes[source]

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view:
            return _view(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} cannot reshape this .grad in place; assign a new one instead")
        if "_foreach_" not in op.name():
            return _run(op, args, kwargs)
        # One tensor at a time, so that the device never holds all gradients.
        parts = [
            _run(op, [x[n : n + 1] if isinstance(x, list | tuple) else x for x in args], kwargs)
            for n in range(len(args[0]))
        ]
        return None if parts[0] is None else [part[0] for part in parts]

    # torch does what follows without an operation, on the storage.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        is_ours = isinstance(new, StandIn)
        source, view_of = (new.source, new.view_of) if is_ours else (Source(new.detach()), None)  # type: ignore[attr-defined]
        Tensor.data.__set__(self, storageless(StandIn, new, new.device))  # type: ignore[attr-defined]
        self.source, self.view_of = source, view_of

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetched().numpy(force=force)
        array.flags.writeable = self.source.resident is not None  # an edit to a copy would be lost
        return array

    def tolist(self) -> Any:
        return self.fetched().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        is_known = self.source.resident is not None or not self.source.converted()
        return repr(self.fetched()) if is_known else f"<applied gradient of {tuple(self.shape)}>"

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetched().__reduce_ex__(protocol)


def source_of(grad: Tensor | None) -> Source | None:
    """For a gradient, sharded or not, that is the whole of a stand-in's values."""
    local = local_part(grad) if grad is not None and is_dtensor(grad) else grad
    return local.source if isinstance(local, StandIn) and not local.view_of else None


def set_local_gradient(param: Tensor, local: Tensor) -> None:
    """For a parameter that has a gradient. A sharded one keeps its placements."""
    param.grad = replace_local(param.grad, local) if is_dtensor(param.grad) else local


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base, *others = args

    def made(shaped: Tensor, place: int | None = None) -> StandIn:
        def view_of(whole: Tensor) -> Any:
            found = op(earlier(whole) if earlier else whole, *others, **kwargs)
            return found if place is None else found[place]

        with torch.inference_mode(base.is_inference()):
            view = StandIn.of(base.source, shaped, base.device)
        view.view_of = earlier if op in (aten.detach.default, aten.alias.default) else view_of
        return view

    earlier, result = base.view_of, op(_on_meta(base), *others, **kwargs)
    return made(result) if isinstance(result, Tensor) else [*map(made, result, range(len(result)))]


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    is_list = bool(args) and isinstance(args[0], list | tuple)
    answer = _ANSWERS.get(op.overloadpacket.__name__)
    if answer and "out" not in kwargs:
        first, *others = (x[0] if is_list and isinstance(x, list | tuple) else x for x in args)
        is_whole = (
            isinstance(first, StandIn) and first.source.resident is None and not first.view_of
        )
        if is_whole and (result := answer(op, first, *others, **kwargs)) is not None:
            return result if not is_list else None if result is first else [result]

    wholes: dict[Source, Tensor] = {}
    originals: dict[int, StandIn] = {}

    def plain(x: Any) -> Any:
        if isinstance(x, StandIn):
            originals[id(values := x.fetched(wholes))] = x
            return values
        return x

    given = tree_map(plain, (args, kwargs))
    if op.namespace == "c10d":  # a collective goes on writing after its call has returned
        warnings.warn(_COLLECTIVE, stacklevel=2)
        for source, whole in wholes.items():
            source.resident = whole
    result = op(*given[0], **given[1])
    for source in {x.source for x in written_arguments(op, args, kwargs) if isinstance(x, StandIn)}:
        if source.resident is None:
            source.write(wholes[source])
    return tree_map(lambda x: originals.get(id(x), x), result)


_COLLECTIVE = (
    "a collective on .grad keeps that gradient on the device, so offload_gradients=True cannot "
    "save its memory; fully_shard averages gradients before they are offloaded"
)


def _add(op: Any, grad: StandIn, other: Any, alpha: float = 1) -> Tensor | None:
    is_alike = type(other) is Tensor and other.layout is torch.strided and alpha == 1
    is_alike = is_alike and (other.shape, other.device) == (grad.shape, grad.device)
    return grad if is_alike and other.dtype == grad.dtype and grad.source.add(other) else None


def _copy(op: Any, grad: StandIn, other: Tensor, non_blocking: bool = False) -> Tensor:
    grad.source.write(torch.empty_like(_on_meta(grad), device=grad.device).copy_(other))
    return grad


def _scale(op: Any, grad: StandIn, factor: Any, rounding_mode: Any = None) -> Tensor | None:
    if isinstance(factor, Tensor):
        if factor.dim() or factor.is_complex():
            return None
        factor = factor.clone()
    if rounding_mode or isinstance(factor, complex):
        return None
    if "_foreach_" not in op.name():
        return grad if grad.source.scale(lambda x: op(x, factor)) else None
    own = [factor] if op.name().endswith("List") else factor
    return grad if grad.source.scale(lambda x: op([x], own)) else None


def _unscale(op: Any, grad: StandIn, found_inf: Tensor, inverse: Tensor) -> Tensor | None:
    grad.source.before_unscaling()
    if (extremes := grad.source.extremes()) is None:
        return None
    op([extremes], found_inf, factor := inverse.clone())
    return grad if grad.source.scale(lambda x: op([x], torch.zeros_like(factor), factor)) else None


def _norm(
    op: Any, grad: StandIn, order: Any = 2, dim: Any = None, keep: bool = False, dtype: Any = None
) -> Tensor | None:
    if "_foreach_" in op.name():  # whose third argument is the dtype
        dim, dtype = None, dim or dtype
    if dim is not None or keep or (norm := grad.source.norm(order)) is None:
        return None
    # A DTensor adds up its shards' sums of powers.
    return (norm**order if "powsum" in op.name() else norm).to(
        grad.device, (dtype or grad.dtype).to_real(), copy=True
    )


def _convert(op: Any, grad: StandIn, **options: Any) -> Tensor | None:
    if (source := grad.source.converted()) is None:
        return None
    like = _on_meta(grad).to(options.get("dtype") or grad.dtype)
    return StandIn.of(source, like, options.get("device") or grad.device)


_ANSWERS: dict[str, Callable[..., Tensor | None]] = {
    "add_": _add,
    "copy_": _copy,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **dict.fromkeys(("_to_copy", "clone"), _convert),
    **dict.fromkeys(("mul_", "div_", "_foreach_mul_", "_foreach_div_"), _scale),
    **dict.fromkeys(("zero_", "_foreach_zero_"), lambda _, x: x if x.source.zero() else None),
    **dict.fromkeys(
        ("linalg_vector_norm", "linalg__powsum", "_foreach_norm", "_foreach_powsum"), _norm
    ),
}
"""By the name of an operation. Each gives None to have the values fetched instead."""
