"""What ``.grad`` holds once a step in backward has applied the gradient and freed it."""

from __future__ import annotations

import sys
from typing import NoReturn

import torch
from torch import Tensor

from leanstep._backward.held_gradients import HeldGradients, HeldMemory
from leanstep._distributed.sharding import has_dtensors, is_dtensor, local_part
from leanstep._frameworks.clipping import is_clipping_to_infinity
from leanstep._frameworks.recipe import USE_OFFLOAD
from leanstep._offload import transfers
from leanstep._offload.stand_ins import Scaling, Source, StandIn, set_local_gradient, source_of
from leanstep._torch.private import autograd_engine, other_gradient_references, running_node
from leanstep._torch.releases import gradient_dtype


class ScalerMark:
    """Where applied gradients note that a GradScaler has tried to unscale one of them."""

    was_scaled = False


class AppliedGradient(Source):
    """What is left of a gradient after its update: its L2 norm, which can still be logged.

    Any operation that would have changed the update raises.
    """

    is_spent = True
    memory: HeldMemory | None = None
    """Where the gradient was, if other code held that memory."""

    def __init__(self, sums: Tensor, row: int, mark: ScalerMark) -> None:
        """`sums` is what `measured` returned for the bucket, and `row` is this gradient's row."""
        self.resident = None
        self._sums = sums
        self._row = row
        self._mark = mark

    def before_unscaling(self) -> NoReturn:
        """Refuse a GradScaler, which cannot be noticed until it unscales the gradients."""
        self._mark.was_scaled = True
        raise RuntimeError(
            "step_in_backward cannot work with a GradScaler, which unscales and checks gradients "
            "after backward() has applied them. That step was wrong, so start again from a "
            f"checkpoint. {USE_OFFLOAD}"
        )

    def read(self) -> NoReturn:
        raise RuntimeError(
            "step_in_backward has applied this gradient already, and kept only its L2 norm, so it "
            "cannot be read, clipped, unscaled or averaged. To keep such code and still save the "
            "memory, use offload_gradients=True instead"
        )

    def write(self, values: Tensor) -> NoReturn:
        self.read()

    def add(self, other: Tensor) -> bool:
        """Keep `other` as the new gradient, if a backward pass is what adds it.

        Autograd adds to the stand-in when it finds that still in ``.grad``.
        """
        if autograd_engine().current_task() != -1:
            self.resident = other
        return self.resident is not None

    def plus(self, other: Tensor) -> Tensor | None:
        """The new gradient, if autograd is adding it out of place, as for ``create_graph=True``."""
        param = getattr(running_node(), "variable", None)
        if torch.is_grad_enabled() and param is not None and source_of(param.grad) is self:
            return other.clone()
        return None

    def zero(self) -> bool:
        self._sums = self._sums.new_zeros(1, 1)
        self._row = 0
        self.is_spent = False
        if self.memory is not None and (held := self.memory.tensor()) is not None:
            held.zero_()
        return True

    def zeroed_memory(self) -> Tensor | None:
        """The gradient's memory, if other code still holds that and the loop has zeroed it."""
        if self.memory is None or (self.is_spent and not self.memory.is_the_loops):
            return None
        held = self.memory.tensor()
        return None if held is None or (self.is_spent and held.any()) else held

    def scale(self, scaling: Scaling) -> bool:
        """Accept only a clip to infinity, which is how frameworks find out the norm."""
        return is_clipping_to_infinity()

    def norm(self, order: float) -> Tensor | None:
        return self._sums[self._row, 0].sqrt() if order == 2 else None

    def converted(self) -> Source:
        copy = AppliedGradient(self._sums, self._row, self._mark)
        copy.is_spent = self.is_spent
        return copy

    def twin(self) -> Tensor | None:
        if self.replacement is not None or self.memory is None:
            return super().twin()
        return self.memory.original()

    def assign_to_twin(self, data: Tensor) -> Source | None:
        """Cast the twin, if `data` is a cast of this gradient, whose values are otherwise gone."""
        cast = source_of(data)
        if not (isinstance(cast, AppliedGradient) and self._has_values_of(cast)):
            return super().assign_to_twin(data)
        if self.memory is None or (twin := self.twin()) is None:
            return None
        twin.data = twin.to(data.device, data.dtype, copy=True)
        cast.memory = HeldMemory(twin, self.memory.is_the_loops)
        return cast

    def _has_values_of(self, other: AppliedGradient) -> bool:
        return other._sums is self._sums and other._row == self._row


class AppliedGradients:
    """The stand-ins for an optimizer's applied gradients, by the id of their parameter.

    Making a stand-in takes longer than a small tensor's update, so each is used again.
    """

    def __init__(self, mark: ScalerMark) -> None:
        self._mark = mark
        self.held = HeldGradients()
        self._stand_ins: dict[int, StandIn] = {}
        self._kinds: dict[int, tuple[object, ...]] = {}
        """The shape, dtype and device that each stand-in was made with."""

    def keep_only(self, params: list[Tensor]) -> None:
        keys = set(map(id, params))
        for key in self._stand_ins.keys() - keys:
            del self._stand_ins[key], self._kinds[key]

    def replace(
        self, params: list[Tensor], grads: list[Tensor], sums: Tensor, held: dict[int, HeldMemory]
    ) -> None:
        """Put a stand-in in each parameter's ``.grad``, so that the gradient can be freed.

        `grads` are the plain tensors that this rank holds of the parameters' gradients, and `sums`
        has a row for each of them. `held` is what `HeldGradients.before_update` returned.
        """
        stand_ins = self._stand_ins
        are_sharded = has_dtensors(params)
        for row, (param, grad) in enumerate(zip(params, grads, strict=True)):
            key = id(param)
            if grad.is_sparse:  # autograd could not add the next one to a dense stand-in
                param.grad = None
                stand_ins.pop(key, None)
                self._kinds.pop(key, None)
                continue
            source = AppliedGradient(sums, row, self._mark)
            if key in held:
                source.memory = held[key]
            kind = grad.shape, grad.dtype, grad.device
            # A stand-in that the user still holds must keep its norm. Nobody does if the only
            # references are the dict's and the argument of `getrefcount`.
            if self._kinds.get(key) == kind and sys.getrefcount(stand_ins[key]) == 2:
                stand_ins[key].source = source
            else:
                stand_ins[key] = StandIn.of(source, grad, grad.device)
                self._kinds[key] = kind
            if are_sharded:
                set_local_gradient(param, stand_ins[key])
            else:
                param.grad = stand_ins[key]

    def changed(self, params: list[Tensor]) -> list[Tensor]:
        """The parameters whose ``.grad`` is not what their latest update left there."""
        stand_in_of = self._stand_ins.get
        changed = []
        # This runs at every step. Comparing identities rules most parameters out quickly.
        for param in params:
            grad = param.grad
            stand_in = stand_in_of(id(param))
            if grad is stand_in:
                if stand_in is None or _is_untouched(stand_in.source):
                    continue
            elif stand_in is not None and is_dtensor(grad):
                source = source_of(grad)
                if source is not None and _is_untouched(source):
                    continue
            changed.append(param)
        return changed

    def restore_held(self, params: list[Tensor], awaits_step: bool) -> None:
        """Put zeroed gradients that other code holds back in ``.grad``, for autograd to add to.

        While the loop `awaits_step`, memory that is all zero may just have been a gradient of zero.
        """
        for param in params:
            if is_zeroed(param) or (not awaits_step and _has_zeroed_memory(param)):
                self.clear(param)

    def clear(self, param: Tensor, is_kept: bool = True) -> None:
        """Replace an applied gradient's stand-in by the new gradient that it has got, or by None.

        A stand-in that the loop has zeroed stays until it gets a gradient, since torch would step
        with its zeros. If other code holds the zeroed gradient, it expects the next one there.

        The stand-in holds the very tensor that autograd passed to it. Other operations may
        overwrite that once the hook returns, so it is copied. The exception is a gradient that is
        too large to wait, unless it `is_kept` for later: the pass goes on only after its update.
        """
        source = source_of(param.grad)
        if not isinstance(source, AppliedGradient):
            return
        new_grad = source.resident
        source.resident = None
        zeros = source.zeroed_memory()
        if zeros is not None and not _fits(zeros, param):
            zeros = None
        was_zeroed = zeros is not None or not source.is_spent
        # The source's references are the stand-in's, the variable's and `getrefcount`'s argument.
        if was_zeroed and (sys.getrefcount(source) > 3 or self._is_held(param)):
            if zeros is None:
                zeros = _zeros_like_gradient(param)
            source.replace_by(zeros)
        if zeros is not None:
            set_local_gradient(param, zeros if new_grad is None else zeros.add_(new_grad))
            self.held.the_loops.add(id(param))
        elif new_grad is None:
            if source.is_spent:
                param.grad = None
        elif is_kept or new_grad.nbytes <= transfers.WAITING_GRADIENT_BYTES:
            set_local_gradient(param, _copy_like_weight(param, new_grad))
        elif new_grad.is_contiguous() and param.is_contiguous():
            set_local_gradient(param, new_grad)
            self.held.lent.add(id(param))
        else:
            set_local_gradient(param, _copy_like_weight(param, new_grad))

    def _is_held(self, param: Tensor) -> bool:
        """Whether other code refers to the stand-in in a parameter's ``.grad``."""
        is_cached = param.grad is self._stand_ins.get(id(param))
        return other_gradient_references([param]) > is_cached

    def release(self, param: Tensor) -> None:
        """Leave no stand-in in ``.grad``, since no step in backward will look after it."""
        self.clear(param)
        if is_zeroed(param):
            give_zero_gradient(param)


def _is_untouched(source: Source) -> bool:
    return source.is_spent and source.resident is None


def has_unapplied_gradient(param: Tensor) -> bool:
    return param.grad is not None and not isinstance(source_of(param.grad), AppliedGradient)


def is_zeroed(param: Tensor) -> bool:
    """Whether ``.grad`` is the stand-in of an applied gradient, and the loop has zeroed it."""
    source = source_of(param.grad)
    return isinstance(source, AppliedGradient) and not source.is_spent


def _has_zeroed_memory(param: Tensor) -> bool:
    source = source_of(param.grad)
    return isinstance(source, AppliedGradient) and source.zeroed_memory() is not None


def give_zero_gradient(param: Tensor) -> None:
    param.grad = torch.zeros_like(param, dtype=gradient_dtype(param))


def _zeros_like_gradient(param: Tensor) -> Tensor:
    return torch.zeros_like(local_part(param), dtype=gradient_dtype(param))


def _fits(local: Tensor, param: Tensor) -> bool:
    """Whether a tensor can be this rank's part of the gradient. The model may have been cast."""
    weight = local_part(param)
    is_alike = local.shape == weight.shape and local.device == weight.device
    return is_alike and gradient_dtype(param) in (local.dtype, None)


def _copy_like_weight(param: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(local_part(param), dtype=grad.dtype).copy_(grad)
