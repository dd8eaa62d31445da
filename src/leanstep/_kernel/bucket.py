"""Parameters that share a recipe, a device and a way into the kernel, and so their launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.base import Feed, Launch
from leanstep._formats.weights import WEIGHT
from leanstep._kernel.job import Job, Piece, Region
from leanstep._kernel.member import Member, real_dtype
from leanstep._kernel.passes import Recipe, trace
from leanstep._kernel.program import Program
from leanstep._kernel.sparse import as_sparse_rows
from leanstep._kernel.staging import RowLaunch, StagedLaunch
from leanstep._kernel.views import Order, real_view, why_unreadable
from leanstep._kernel.watch import watch


class Route(Enum):
    DIRECT = "the kernel reads and writes the tensors where they are"
    STRIDED = "some tensor has gaps, or another order than the rest"
    DENSIFIED = "a sparse gradient stands for the dense one"
    ROWS = "only a sparse gradient's rows take a step"


class BucketKey(NamedTuple):
    recipe: Recipe
    device: torch.device
    route: Route
    backend: str
    measured: bool
    """Whether the gradients' statistics are needed."""


class Part(NamedTuple):
    """Some blocks of a 1-D parameter."""

    weight: Tensor
    offset: int
    """Where they begin among the elements that have state here."""


class Work(NamedTuple):
    """One parameter's part in a step."""

    member: Member
    job: Job
    order: Order
    key: BucketKey

    @classmethod
    def of(
        cls, member: Member, state: Mapping[str, Any], grad: Tensor, part: Part | None = None
    ) -> Work:
        """`grad` is a plain tensor, for the member's shard or else for `part`."""
        if part is None:
            check_gradient(member, grad)
        structure, region = member.structure, member.region
        order = None if grad.is_sparse else member.order
        tensors = {key: real_view(state[key], order) for key in member.layout.slots}
        tensors[WEIGHT] = real_view(member.local, order) if part is None else part.weight
        if part is not None:
            piece = Piece(0, 1, part.offset, len(part.weight))
            for name, slot in member.layout.slots.items():
                tensors[name] = tensors[name].view(-1)[slice(*piece.span(slot.buffer, 0))]
            region = Region((piece.length,), region.first_index + part.offset)
        elif not member.layout.stochastic:
            region = Region(region.shape)  # no position matters, so the rows may run together
        if grad.is_sparse:
            route = _sparse_route(member)
        elif grad.is_conj() or grad.is_neg():
            route = Route.STRIDED
        else:
            views = (tensors[WEIGHT], real_view(grad, order))
            route = Route.DIRECT if all(v.is_contiguous() for v in views) else Route.STRIDED
        grad_dtype = real_dtype(grad, f"the gradient of {member.name}")
        recipe = Recipe(structure.rule, member.layout, grad_dtype, structure.treatment)
        measured = structure.checks or structure.treatment.clips
        key = BucketKey(recipe, member.param.device, route, structure.backend, measured)
        # Through `.data`, no write counts as a new version; the plan counts the real ones.
        return cls(member, region.job({name: t.data for name, t in tensors.items()}), order, key)


def check_gradient(member: Member, grad: Tensor) -> None:
    param = member.local
    reason = why_unreadable(grad._values() if grad.is_sparse else grad)
    if grad.shape != param.shape:
        reason = f"has shape {tuple(grad.shape)}"
    elif grad.device != param.device:
        reason = f"is on {grad.device}, but the parameter is on {param.device}"
    elif grad.is_complex() != param.is_complex():
        reason = f"has dtype {grad.dtype}, but the parameter has {param.dtype}"
    elif grad.is_sparse and grad.sparse_dim() == 0:
        reason = "is a sparse tensor with no sparse dimension"
    elif grad.is_sparse and member.sharding is not None:
        reason = "is sparse, which a DTensor's cannot be"
    if reason:
        raise ValueError(f"the gradient of {member.name} {reason}")


def _sparse_route(member: Member) -> Route:
    structure = member.structure
    if structure.lazy and member.layout.blocked and member.param.dim() == 1:
        raise ValueError(
            f"lazy=True cannot update single elements of {member.name}: in a 1-D tensor they share "
            "their scales. Give it a second dimension, or moments='bf16' or 'fp32'"
        )
    rests = structure.rule.rests_without_gradient and not structure.treatment.clamps
    return Route.ROWS if structure.lazy or rests else Route.DENSIFIED


class Bucket:
    def __init__(self, works: Sequence[Work], grads: Sequence[Tensor]) -> None:
        self.works, self.key = works, works[0].key
        self.passes = trace(self.key.recipe)
        sparse = self.key.route in (Route.DENSIFIED, Route.ROWS)
        self._watch = None if sparse else watch(grads)
        self._sparse_kinds = list(map(_sparse_kind, grads)) if sparse else None
        # Compiled now, so that a failure comes before any weight has changed.
        programs = [self.passes.update, self.passes.totals]
        if self.key.measured:
            programs.append(self.passes.statistics)
        self.launches = {program: self._prepare(program) for program in programs if program}

    def feed(self, grads: Sequence[Tensor]) -> Feed | None:
        """This step's gradients as the launches take them; None if they need another bucket."""
        pairs = zip(self.works, grads, strict=True)
        if self._watch is None:
            if list(map(_sparse_kind, grads)) != self._sparse_kinds:
                return None
            return Feed([as_sparse_rows(grad, work.member.name) for work, grad in pairs], [])
        if (addresses := self._watch.locate(grads)) is None:
            return None
        if self.key.route is Route.DIRECT:
            return Feed(grads, addresses)
        return Feed([real_view(grad, work.order) for work, grad in pairs], [])

    def _prepare(self, program: Program) -> Launch:
        backend, device = select_backend(self.key.backend, self.key.device), self.key.device
        jobs = [work.job if program.blocked else work.job.flattened() for work in self.works]
        if self.key.route is Route.DIRECT:
            return backend.prepare(program, jobs, device)
        indirect = RowLaunch if self.key.route is Route.ROWS else StagedLaunch
        return indirect(backend, program, jobs, device)


def _sparse_kind(grad: Tensor) -> tuple[object, ...]:
    usable = grad.is_sparse and grad.sparse_dim() > 0 and not why_unreadable(grad._values())
    return usable, grad.shape, grad.dtype, grad.device
