"""A parameter that is stored in bf16, and whose values are read and written in fp32.

Products under autocast get the stored tensor. Any other function gets a *loan*: the fp32 value,
decoded into memory of its own. A result that lies in that memory, as ``p.data`` and the entries of
``state_dict()`` do, is a `LiveView`. It follows the weight, and what is written to it reaches the
weight. The loan ends with its last view.

A training pass may rearrange a weight before a product, as in ``x @ w.T``. That gives a
`StoredView`, which stays in bf16 and is treated as the weight is.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import has_torch_function
from torch.utils.hooks import RemovableHandle

from leanstep._casting import differentiating, functions
from leanstep._casting.gradients import (
    follow_dtype,
    in_fp32,
    is_gradient_held,
    run_hooks_in_fp32,
)
from leanstep._casting.master import MasterBits
from leanstep._casting.released import ReleasedWeight
from leanstep._frameworks import compiler, safetensors
from leanstep._torch.modes import outside_autograd, untraced
from leanstep._torch.private import (
    has_storage,
    never_traced,
    outside_transforms,
    plain_tensors,
    tree_map,
    versions,
)

_LINK = "_leanstep_link"


class _Link:
    """What a cast weight has that an ordinary parameter lacks."""

    def __init__(self, master: MasterBits) -> None:
        self.master = master
        self.loan: Callable[[], _Loan | None] = lambda: None
        """A weak reference to the loan, if there is one."""
        self.memory: Callable[[], torch.UntypedStorage | None] = lambda: None
        """A weak reference to the loan's memory, in which a plain tensor may outlive the loan."""
        self.lent_version: object = None
        """The weight's version when that memory last had its values."""


class CastWeight(nn.Parameter):
    """The class that a parameter has while it is cast. Copies and pickles of it are ordinary."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        """Libraries make a parameter like another one by calling its type."""
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _call_stored(function, args, kwargs or {})

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        return super().register_hook(in_fp32(hook))  # type: ignore[no-any-return,no-untyped-call]

    def data_ptr(self) -> int:
        if safetensors.is_calling():
            raise RuntimeError(
                "safetensors would save only the bf16 part of a cast weight. Give it "
                "model.state_dict(), or parameter.detach(), which have the fp32 values"
            )
        return super().data_ptr()

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch does not send this method to `__torch_function__`."""
        release(self)
        return self.set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self._as_fp32())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        param = self._as_fp32()
        vars(param).update({key: value for key, value in vars(self).items() if key != _LINK})
        return param.__reduce_ex__(protocol)

    def _as_fp32(self) -> nn.Parameter:
        with _unrecorded():
            return nn.Parameter(master_of(self).read(self), self.requires_grad)


class StoredView(Tensor):
    """A view of a cast weight's own 16 bits. All but products get that view of the fp32 values."""

    weight: Tensor
    is_rounded: bool
    """Whether it stands for ``weight.bfloat16()``. Then all but products get a copy in bf16."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _call_stored(function, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.data, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.__reduce_ex__(protocol)


class LiveView(Tensor):
    """An fp32 tensor in a loan's memory. Copies and pickles of it are ordinary tensors."""

    loan: _Loan
    known_version: object

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if functions.is_property(function):
            with plain_tensors():
                return function(*args, **(kwargs or {}))
        return _call_with_fp32(function, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._as_plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def _as_plain(self) -> Tensor:
        self.loan.refresh()
        with plain_tensors():
            return self.data.requires_grad_(self.requires_grad)

    @never_traced
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Pass on what C++ code has written, as DDP's broadcast does, unseen by any method."""
        if is_finalizing() or "loan" not in vars(self):
            return
        if _version(self) != self.known_version and self.loan.is_current:
            self.loan.write_back()


class _Loan:
    """A cast weight's fp32 value, in memory that all its views share."""

    def __init__(self, weight: Tensor) -> None:
        self.weight: Tensor | None = weight
        """None once the loan has ended. Its views then keep the memory for themselves."""
        self._link: _Link = vars(weight)[_LINK]
        memory = self._link.memory()
        with _unrecorded():
            if memory is None:
                self.values = master_of(weight).read(weight)
                self._link.memory = weakref.ref(self.values.untyped_storage())
                self._link.lent_version = _version(weight)
            else:
                self.values = weight.new_empty(0, dtype=torch.float32)
                self.values.set_(memory, 0, weight.shape, weight.stride())

    @classmethod
    def of(cls, weight: Tensor) -> _Loan:
        link = vars(weight)[_LINK]
        loan: _Loan | None = link.loan()
        if loan is None:
            loan = cls(weight)
            link.loan = weakref.ref(loan)
        loan.refresh()
        return loan

    @property
    def is_current(self) -> bool:
        return self.weight is not None and _version(self.weight) == self._link.lent_version

    def refresh(self) -> None:
        if self.weight is not None and not self.is_current:
            with _unrecorded():
                self.values.data.copy_(master_of(self.weight).read(self.weight))
            self._link.lent_version = _version(self.weight)

    def write_back(self) -> None:
        if self.weight is not None:
            with _unrecorded():
                master_of(self.weight).write(self.weight, self.values)
            self._link.lent_version = None  # fewer than 32 master bits have rounded the values

    def end(self) -> None:
        if self.weight is not None:
            self._link.loan = lambda: None
            self._link.memory = lambda: None
            self.weight = None


class _Widen(torch.autograd.Function):
    """Gives the fp32 values in the weight's place, and passes their gradient on to the weight."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stored: Tensor, loan: _Loan) -> Tensor:
        with _unrecorded():
            return loan.values.as_strided(
                stored.shape, stored.stride(), stored.storage_offset()
            ).data

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _widened(stored: Tensor, loan: _Loan) -> Tensor:
    """The loan's values, arranged as those of a cast weight or of a stored view are."""
    if stored.requires_grad and torch.is_grad_enabled():
        return _Widen.apply(stored, loan)  # type: ignore[no-any-return,no-untyped-call]
    return _Widen.forward(stored, loan)


def master_of(weight: Tensor) -> MasterBits:
    return vars(weight)[_LINK].master  # type: ignore[no-any-return]


def cast(param: Tensor, master: MasterBits) -> None:
    """Store an fp32 parameter in bf16, and its other bits in `master`."""
    with _unrecorded():
        values = param.data
        param.data = torch.empty_like(values, dtype=torch.bfloat16)
        try:
            master.write(param, values)
        except BaseException:
            param.data = values
            raise
        # A compiled graph that has saved the weight would still read its memory as fp32.
        torch.autograd.graph.increment_version(param)
    run_hooks_in_fp32(param)
    vars(param)[_LINK] = _Link(master)
    param.__class__ = CastWeight


def release(weight: Tensor, data: Tensor | None = None) -> None:
    """Make a cast weight an ordinary parameter again, with `data` or else its fp32 value."""
    loan = _Loan.of(weight)
    optimizer = master_of(weight).optimizer
    keeps_gradient = is_gradient_held(weight)
    with _unrecorded():
        # A `grad_dtype` that was set cannot be the weight's dtype both before and after this.
        has_own_grad_dtype = weight.grad_dtype != torch.bfloat16
        weight.data = loan.values
        has_own_grad_dtype |= weight.grad_dtype != torch.float32
        if data is not None:
            weight.data = data
        torch.autograd.graph.increment_version(weight)
    loan.end()
    del vars(weight)[_LINK]
    weight.__class__ = ReleasedWeight if has_own_grad_dtype else nn.Parameter
    follow_dtype(weight, keeps_gradient)
    if optimizer is not None:
        optimizer._casting.on_release(weight)


def take_writes_of_aliases(weights: Iterable[Tensor]) -> None:
    """Pass on to the weights what was written to their plain aliases. Call it before a step."""
    for weight in filter(_has_plain_alias, weights):
        _Loan.of(weight).write_back()


def refresh_aliases(weights: Iterable[Tensor]) -> None:
    """Give the weights' values to their plain aliases. Call it after a step."""
    for weight in filter(_has_plain_alias, weights):
        _Loan.of(weight)


def _has_plain_alias(weight: Tensor) -> bool:
    """Whether a loan's memory has outlived its views, as after ``other.data = weight.data``.

    No method tells when such an alias is read or written, so it is kept up to date at each step.
    """
    link = vars(weight)[_LINK]
    return link.memory() is not None and link.loan() is None


def make_ordinary(view: LiveView) -> None:
    """Turn ``nn.Parameter(weight.data)``, which torch leaves a view, into a parameter of its own.

    A step writes to its memory directly, so the weight must be an ordinary one too.
    """
    if view.loan.weight is not None:
        release(view.loan.weight)
    del view.loan, view.known_version
    view.__class__ = nn.Parameter  # type: ignore[assignment]


@contextmanager
def _unrecorded() -> Iterator[None]:
    with outside_transforms(), outside_autograd():
        yield


def _version(tensor: Tensor) -> object:
    with plain_tensors():
        return versions([tensor])[0]


def _device_type(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The type of the device that a call computes on."""
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, CastWeight | StoredView):
            return arg.device.type
    return "cpu"  # the weight is in a list, which no product takes


def _call_stored(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call a function of cast weights, or of their stored views."""
    # `torch.compile` traces this function, and the graph breaks only at its last line.
    with plain_tensors():
        device_type = _device_type(args, kwargs)
        if functions.takes_bf16(function, args, device_type):
            return function(*args, **kwargs)
        if args and isinstance(args[0], (CastWeight, StoredView)):  # dynamo takes no union
            targets = [x for x in (*args[1:], *kwargs.values()) if not _stands_for_fp32(x)]
            if functions.rounds_for_a_product(function, targets, device_type):
                rounded = function(*args, **kwargs)
                rounded = rounded.view_as(rounded)  # or it would be the weight itself
                if torch.compiler.is_dynamo_compiling():
                    return rounded
                return _as_stored_view(rounded, args[0], is_rounded=True)
        if functions.rearranges_for_a_product(function, device_type):
            views = _stored_views(function, args, kwargs)
            if views is not None:
                return views
    return _call_with_fp32(function, args, kwargs)


@untraced
def _stored_views(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The result of a rearrangement, or None if it is a copy, which would lack the other bits."""
    if compiler.is_calling():
        return function(*args, **kwargs)
    source = args[0] if args else None
    if not isinstance(source, CastWeight | StoredView):
        return None
    result = function(*args, **kwargs)
    if result is source:
        return source
    views = result if isinstance(result, tuple) else (result,)
    if not all(_shares_memory(view, source) and view.dtype == source.dtype for view in views):
        return None
    for view in views:
        _as_stored_view(view, source, is_rounded=not _stands_for_fp32(source))
    return result


@untraced
def _as_stored_view(view: Any, source: Tensor, is_rounded: bool) -> Any:
    if _shares_memory(view, source) and not compiler.is_calling():
        view.__class__ = StoredView
        view.weight = source.weight if isinstance(source, StoredView) else source
        view.is_rounded = is_rounded
    return view


def _stands_for_fp32(value: object) -> bool:
    return isinstance(value, CastWeight) or (isinstance(value, StoredView) and not value.is_rounded)


def _shares_memory(view: Tensor, source: Tensor) -> bool:
    return has_storage(view) and view.untyped_storage() is source.untyped_storage()


@untraced
def _call_with_fp32(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call a function with loans in the place of cast weights, and pass on what it writes."""
    if function in (torch.autograd.grad, torch.autograd.backward):
        return _differentiate(function, args, kwargs)
    with plain_tensors():
        if compiler.is_calling():
            return function(*args, **kwargs)
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(
                "a trace would hold only the bf16 part of cast weights; trace "
                "copy.deepcopy(model), which is an ordinary fp32 model"
            )
        if function == functions.SET_DATA:
            return _set_data(*args)
        if function == functions.SET_GRAD:
            return _set_grad(*args)
        if function in functions.CHANGES_OF_LAYOUT and isinstance(args[0], CastWeight):
            release(args[0])
            return function(*args, **kwargs)
        call = _Call(widens_inputs=function in functions.PRODUCTS)
        args, kwargs = tree_map(call.lend, (args, kwargs))
        result = function(*args, **kwargs)
        # Collectives write without advancing a tensor's version, and may do so later.
        is_collective = str(getattr(function, "__module__", "")).startswith("torch.distributed")
        if is_collective and hasattr(result, "wait"):
            result.wait()
        call.pass_on_writes(is_collective)
        if function in functions.TO_NUMPY:
            result.flags.writeable = False  # nothing would tell of a write
            return result
        return call.with_live_views(result)


def _differentiate(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if has_torch_function(args[0]):  # the outputs would lead straight back here
        with plain_tensors():
            return function(*args, **kwargs)
    if function is torch.autograd.grad:
        return differentiating.grad(args, kwargs, _edges_of)
    return differentiating.backward(args, kwargs, _edges_of)


def _edges_of(tensor: Any) -> list[Any]:
    if not isinstance(tensor, CastWeight | StoredView | LiveView):
        return [tensor]
    with plain_tensors():
        edges = [get_gradient_edge(tensor)]
    optimizer = master_of(tensor).optimizer if isinstance(tensor, CastWeight) else None
    if optimizer is not None and tensor in optimizer._casting.earlier_edges:
        edges.append(optimizer._casting.earlier_edges[tensor])
    return edges


class _Call:
    """The tensors that one call of a function has borrowed.

    Args:
        widens_inputs: Whether the function needs all tensors in one dtype. Code that has cast its
            input to ``weight.dtype`` must work outside autocast too.
    """

    def __init__(self, widens_inputs: bool) -> None:
        self._widens_inputs = widens_inputs
        self._borrowed: list[tuple[Tensor, Tensor, _Loan, object]] = []
        """Each argument, what stands in its place, that one's loan, and its version before."""
        self._loans: dict[int, _Loan] = {}
        """The loans by the address of their memory."""
        self._written_weights: dict[int, Tensor] = {}
        """The weights that were written, by the id of what stood in their place."""

    def lend(self, arg: Any) -> Any:
        """What the function gets in the place of `arg`."""
        if isinstance(arg, CastWeight):
            loan = _Loan.of(arg)
            lent = _widened(arg, loan)
        elif isinstance(arg, StoredView) and arg.is_rounded:
            return arg.float() if self._widens_inputs else arg.clone()
        elif isinstance(arg, StoredView) and _shares_memory(arg, arg.weight):
            loan = _Loan.of(arg.weight)
            lent = _widened(arg, loan)
        elif isinstance(arg, LiveView):
            loan, lent = arg.loan, arg
            loan.refresh()
        elif self._widens_inputs and isinstance(arg, Tensor) and arg.dtype == torch.bfloat16:
            return arg.float()
        else:
            return arg
        self._borrowed.append((arg, lent, loan, _version(lent)))
        self._loans[loan.values.untyped_storage().data_ptr()] = loan
        return lent

    def pass_on_writes(self, has_written_all: bool) -> None:
        for arg, lent, loan, version in self._borrowed:
            if has_written_all or _version(lent) != version:
                loan.write_back()
                if isinstance(arg, LiveView):
                    arg.known_version = _version(arg)
                else:
                    torch.autograd.graph.increment_version(arg)
                    self._written_weights[id(lent)] = arg

    def with_live_views(self, result: Any) -> Any:
        """The result, with a `LiveView` for each tensor that lies in a loan's memory."""
        if type(result) in (tuple, list):
            return type(result)(map(self.with_live_views, result))
        if id(result) in self._written_weights:  # a method that works in place returns its tensor
            return self._written_weights[id(result)]
        if type(result) is not Tensor or not has_storage(result):
            return result
        loan = self._loans.get(result.untyped_storage().data_ptr())
        if loan is None:
            return result
        view = result.as_subclass(LiveView)
        view.known_version = _version(view)
        view.loan = loan
        return view


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """Do ``tensor.data = data``, where either may be a cast weight or a view of one."""
    source = None
    if isinstance(data, StoredView):
        data = _call_with_fp32(Tensor.detach, (data,), {})
    if isinstance(data, CastWeight | LiveView):
        source = data.loan if isinstance(data, LiveView) else _Loan.of(data)
        source.refresh()
        data = data.data if isinstance(data, LiveView) else source.values
    if not isinstance(tensor, CastWeight):
        tensor.data = data
        return
    loan = _Loan.of(tensor)
    is_alike = (data.device, data.shape, data.stride()) == (
        tensor.device,
        tensor.shape,
        tensor.stride(),
    )
    if data.dtype != torch.float32 or not is_alike:  # as when the model is moved or converted
        release(tensor, data)
    elif source is not loan or not data.is_set_to(loan.values):
        loan.end()  # its views keep the old values, as they would after any such assignment
        with _unrecorded():
            master_of(tensor).write(tensor, data)


def _set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """Do ``tensor.grad = grad``. An fp32 gradient stays as it is, since its maker may hold it."""
    if isinstance(tensor, CastWeight) and grad is not None and grad.dtype != tensor.grad_dtype:
        tensor.grad = None
        tensor.grad_dtype = grad.dtype
        if optimizer := master_of(tensor).optimizer:
            optimizer._casting.on_gradient_dtype(tensor)
    tensor.grad = grad
