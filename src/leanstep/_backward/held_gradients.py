"""Watches the memory of applied gradients that other code still holds, as a flat buffer does.

Such code may edit a gradient without going through ``.grad``. It also expects the next gradient in
the same memory, if it has zeroed that.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._offload import transfers
from leanstep._offload.stand_ins import StandIn
from leanstep._torch.private import is_any_storage_shared, other_gradient_references, storage_owners


class HeldMemory:
    """The place of a gradient in memory that this object does not keep alive.

    Args:
        grad: The gradient.
        is_the_loops: Whether the memory was in ``.grad`` before the backward pass began. Otherwise
            autograd has brought it, and may use it again for something else.
    """

    def __init__(self, grad: Tensor, is_the_loops: bool) -> None:
        self.is_the_loops = is_the_loops
        self._geometry = grad.storage_offset(), grad.shape, grad.stride()
        self._dtype = grad.dtype
        self._copies: list[Tensor] = []
        """The applied values, if they were noted. They are freed together with the memory."""
        copies = self._copies
        self._storage = weakref.ref(grad.untyped_storage(), lambda _: copies.clear())
        self.original: Callable[[], Tensor | None] = TensorWeakRef(grad)
        """Gives the tensor that was in ``.grad``, for as long as other code holds it."""

    def tensor(self) -> Tensor | None:
        """A tensor on the memory, or None if everyone has let go of that.

        It is the gradient's own tensor if possible, so that this can return to ``.grad``.
        """
        original = self.original()
        if original is not None and original.untyped_storage().nbytes():
            return original.detach() if original.requires_grad else original
        storage = self._storage()
        if storage is None or not storage.nbytes():
            return None
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._geometry)

    def note(self, values: Tensor) -> None:
        self._copies[:] = [values]

    def has_noted(self, values: Tensor | None) -> bool:
        return any(copy is values for copy in self._copies)

    def note_present_values(self) -> None:
        if not self._copies and (tensor := self.tensor()) is not None:
            self.note(tensor.clone())

    def was_edited(self) -> bool:
        tensor = self.tensor()
        if tensor is None:
            return False
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        if tensor.untyped_storage() is not self._storage() or geometry != self._geometry:
            return True  # by an assignment to its `.data`
        if not self._copies:
            return False
        return not torch.allclose(tensor, self._copies[0], rtol=0, atol=0, equal_nan=True)

    def forget_values(self) -> None:
        self._copies.clear()


class HeldGradients:
    """Finds the gradients of one backward pass whose memory other code holds."""

    def __init__(self) -> None:
        self.the_loops: set[int] = set()
        """The ids of the parameters to whose own ``.grad`` autograd adds in this pass."""
        self.lent: set[int] = set()
        """The ids of the parameters whose ``.grad`` is a tensor that autograd has only lent."""
        self._copied: dict[int, HeldMemory] = {}
        """By a parameter's id, where its gradient was before `protect` copied it."""
        self._applied: list[tuple[int, HeldMemory]] = []
        """The memory of each applied gradient, with the id of its parameter."""

    def note_the_loops(self, params: list[Tensor]) -> None:
        """Call it before a pass, with the parameters that have a ``.grad``."""
        self.the_loops = {id(param) for param in params if type(param.grad) is Tensor}

    def begin_pass(self) -> None:
        self._copied.clear()
        self.forget_values()

    def protect(self, param: Tensor, is_held_back: bool = False) -> None:
        """Copy a gradient that waits for its update, if autograd may overwrite it meanwhile.

        A gradient that is too large to wait needs no copy, since the pass goes on only after its
        update. That is no longer so if the update `is_held_back`.
        """
        grad = param.grad
        if type(grad) is not Tensor or grad.is_sparse:
            return
        key = id(param)
        if key in self.lent:
            if is_held_back:
                param.grad = grad.clone()
                self.lent.remove(key)
            return
        if storage_owners(grad) == 1 or key in self.the_loops or key in self._copied:
            return
        if is_held_back or grad.nbytes <= transfers.WAITING_GRADIENT_BYTES:
            param.grad = copy = grad.clone()
            self._copied[key] = HeldMemory(grad, is_the_loops=False)
            self._copied[key].note(copy)

    def before_update(self, params: list[Tensor]) -> dict[int, HeldMemory]:
        """Begin to watch those of the parameters' gradients that other code holds.

        The caller must hold none of them. The result has their memory by the parameter's id.
        """
        found: dict[int, HeldMemory] = {}
        if not (self.lent or self._copied) and _are_surely_unshared(params):
            return found
        for param in params:
            key = id(param)
            if key in self.lent:
                self.lent.remove(key)
                continue
            original = self._copied.pop(key, None)
            is_copy = original is not None and original.has_noted(param.grad)
            if other_gradient_references([param]) > is_copy or _has_shared_storage(param):
                assert param.grad is not None
                if (memory := self._watch(key, param.grad)) is not None:
                    found[key] = memory
            if original is not None and is_copy:
                self._applied.append((key, original))
                found[key] = original
        return found

    def _watch(self, key: int, grad: Tensor) -> HeldMemory | None:
        local = local_part(grad)
        if isinstance(grad, StandIn):  # of a sum that was offloaded
            local = grad.kept_on_device()
            if not grad.is_alias:
                grad.source.replace_by(local)
        if type(local) is not Tensor or local.is_sparse:
            return None
        memory = HeldMemory(local, key in self.the_loops)
        # FSDP's gradients share a buffer that is soon freed, so copying them now would be a waste.
        if not is_dtensor(grad):
            memory.note(local.detach().clone())
        self._applied.append((key, memory))
        return memory

    def after_backward(self) -> None:
        for _, memory in self._applied:
            memory.note_present_values()

    def edited(self) -> set[int]:
        """The ids of the parameters whose applied gradients have been edited since."""
        return {key for key, memory in self._applied if memory.was_edited()}

    def forget_values(self) -> None:
        for _, memory in self._applied:
            memory.forget_values()
        self._applied.clear()


def _are_surely_unshared(params: list[Tensor]) -> bool:
    """A quick test for the usual case, in which all gradients are dense and nobody holds any."""
    if other_gradient_references(params):
        return False
    grads = list(map(attrgetter("grad"), params))
    are_dense = {*map(type, grads)} == {Tensor} and not any(map(attrgetter("is_sparse"), grads))
    return are_dense and not is_any_storage_shared(grads)


def _has_shared_storage(param: Tensor) -> bool:
    grad = param.grad
    if type(grad) is Tensor:
        return not grad.is_sparse and storage_owners(grad) > 1
    if isinstance(grad, StandIn):
        # A view would be a reference beside the stand-in's own and `getrefcount`'s argument.
        return grad.source.resident is not None or sys.getrefcount(grad.source) > 2
    return is_dtensor(grad)  # any shard is watched, since FSDP's always share their storage
