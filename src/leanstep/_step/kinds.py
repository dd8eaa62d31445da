"""Checks a parameter's tensors, and describes how kernels reach parameters of its kind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.slices import Slice
from leanstep._distributed.sharding import Sharding, is_dtensor
from leanstep._formats.layout import Layout
from leanstep._formats.weights import WEIGHT
from leanstep._ir.rule import Rule
from leanstep._ir.values import Variable
from leanstep._schedule.control import StepConfig
from leanstep._schedule.rounds import rounds_of
from leanstep._schedule.trace import KernelSpec, kernel_spec
from leanstep._state.params import STEP, GroupConfig, ParamInfo
from leanstep._torch.devices import control_device
from leanstep._torch.private import sparse_parts
from leanstep._torch.tensors import (
    Order,
    memory_order,
    real_shape,
    real_view,
    transposed_matrices,
    why_unreadable,
    why_unwritable,
)


class Route(Enum):
    """How a kernel gets at a parameter's tensors."""

    DIRECT = "the kernel reads and writes the tensors where they are"
    TRANSPOSED = "weight and gradient are transposed alike, and the state is not"
    STRIDED = "some tensor has gaps, or another order than the rest"
    DENSIFIED = "a sparse gradient stands for the dense one"
    ROWS = "only a sparse gradient's rows take a step"


class Site(NamedTuple):
    """Where and how kernels run. Parameters with one site and one program share a launch."""

    backend: str
    device: torch.device
    route: Route
    offloaded: frozenset[str] = frozenset()
    """The buffers that lie on the host."""

    @property
    def whole(self) -> Site:
        """The site for a sweep over whole tensors.

        Kernels can transpose a whole tensor themselves, but not just any part of one.
        """
        is_direct = self.route is Route.TRANSPOSED and not self.offloaded
        return self._replace(route=Route.DIRECT) if is_direct else self

    @property
    def control(self) -> Site:
        """The site for programs that compute single numbers for these parameters."""
        return Site(self.backend, control_device(self.device), Route.DIRECT)


@dataclass(frozen=True, eq=False)
class ParamKind:
    """What a step needs to know of a parameter, apart from its tensors.

    A kind holds no tensor, and serves every parameter whose tensors have the same fingerprints.
    """

    spec: KernelSpec
    site: Site
    slice: Slice
    """The elements whose state this rank keeps."""
    shape: tuple[int, ...]
    """The shape of the whole parameter, not of this rank's shard."""
    order: Order
    sharding: Sharding | None
    has_split_blocks: bool
    written_bytes: Mapping[str, int]
    """For the weight and each state tensor, the bytes in which no other tensor may begin."""
    matrices: tuple[int, int]
    """The height and width of the matrices that weight and gradient hold transposed, if any."""
    has_dense_lines: bool
    """Whether the state of rows and columns is contiguous, as only a user's own may fail to be."""

    @classmethod
    def of(cls, info: ParamInfo, entry: Mapping[str, Any], grad: Tensor | None) -> ParamKind:
        """The kind of a parameter whose tensors were checked, and whose state was conformed.

        `grad` is a plain tensor, or None for a parameter that takes part without a gradient.
        """
        config = info.config
        layout = info.layout
        rule = None if grad is None else info.rule
        if grad is None:
            grad = info.local  # the weight stands in for it
        count = Variable(STEP, str(entry[STEP].dtype).removeprefix("torch."))  # type: ignore[arg-type]
        spec = spec_of(config, rule, layout, info.real_dtype(grad), count)
        needs_matrices = _needs_matrices(info, spec)
        order = None if grad.is_sparse or needs_matrices else info.order
        route = _route(info, entry, grad, order, needs_matrices)
        matrices = None
        if route is Route.STRIDED and order is None:
            matrices = _transposed_alike(info, entry, grad)
        if matrices:
            route = Route.TRANSPOSED
        keys = (*layout.slots, *(state.key for state in layout.state.numbers))
        written = {WEIGHT: info.local, **{key: entry[key] for key in keys}}
        return cls(
            spec=spec,
            site=Site(config.backend, info.param.device, route, info.offloaded),
            # If positions do not matter, a shard counts as whole, so that its rows can be joined.
            slice=info.state_slice if info.reads_positions else Slice.whole(info.state_shape),
            shape=real_shape(info.param),
            order=order,
            sharding=info.sharding,
            has_split_blocks=info.has_split_blocks,
            written_bytes={name: _bytes_claimed(real_view(x)) for name, x in written.items()},
            matrices=matrices or (1, 1),
            has_dense_lines=all(entry[state.key].is_contiguous() for state in layout.state.lines),
        )

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.sharding.local_shape if self.sharding else self.shape


def spec_of(
    config: GroupConfig, rule: Rule | None, layout: Layout, grad_dtype: torch.dtype, count: Variable
) -> KernelSpec:
    """The kernel spec for a parameter of the group `config`. `count` is its step count."""
    return kernel_spec(
        rule,
        config.observer,
        config.hyperparameters,
        config.functions,
        layout,
        config.transform,
        grad_dtype,
        count,
    )


def _needs_matrices(info: ParamInfo, spec: KernelSpec) -> bool:
    """Whether the rule tells rows from columns. Raises if the parameter does not allow that."""
    rounds = rounds_of(spec, StepConfig(None, False, None))
    if rounds.calls_function and info.param.is_complex():
        raise ValueError(f"{info.name} is complex, but its rule takes real matrices")
    if rounds.calls_function and info.sharding and info.sharding.interleaved:
        raise ValueError(f"{info.name} has shards that are interleaved, and cannot be put together")
    if rounds.needs_matrices and info.config.lazy:
        raise ValueError(f"the rule visits every row of {info.name}, so it cannot have lazy=True")
    return rounds.needs_matrices


def _bytes_claimed(tensor: Tensor) -> int:
    """How many bytes from its address on are known to belong to the tensor.

    A view with gaps claims only its first byte, since such views may interleave without
    overlapping. So does a tensor on a device such as MPS, which has no byte addresses.
    """
    is_gapless = tensor.is_contiguous() or memory_order(tensor) is not None
    is_one_run = is_gapless and (tensor.is_cpu or tensor.is_cuda)
    return tensor.nbytes if is_one_run else min(1, tensor.numel())


def _route(
    info: ParamInfo, entry: Mapping[str, Any], grad: Tensor, order: Order, needs_matrices: bool
) -> Route:
    config = info.config
    if not grad.is_sparse:
        tensors = (info.local, grad, *(entry[key] for key in info.layout.offloadable))
        is_dense = all(real_view(tensor.data, order).is_contiguous() for tensor in tensors)
        if is_dense and not (grad.is_conj() or grad.is_neg()):
            return Route.DIRECT
        return Route.STRIDED
    if config.lazy and info.layout.state.blocked and info.param.dim() == 1:
        raise ValueError(
            f"lazy=True cannot update single elements of {info.name}: in a 1-D tensor they share "
            "their scales. Give it a second dimension, or moments='bf16' or 'fp32'"
        )
    visits_all_rows = config.transform.clamps or config.observer or needs_matrices
    can_skip_absent_rows = info.rule.rests_without_gradient and not visits_all_rows
    return Route.ROWS if config.lazy or can_skip_absent_rows else Route.DENSIFIED


def _transposed_alike(
    info: ParamInfo, entry: Mapping[str, Any], grad: Tensor
) -> tuple[int, int] | None:
    """The height and width of the matrices, if only the weight and gradient hold them transposed.

    That happens because autograd lays a gradient out like its weight, while compact state keeps
    the logical order. In any other case the result is None.
    """
    state = (entry[key] for key in info.layout.offloadable)
    if grad.is_conj() or grad.is_neg() or not all(x.is_contiguous() for x in state):
        return None
    matrices = {transposed_matrices(real_view(x.data)) for x in (info.local, grad)}
    return matrices.pop() if len(matrices) == 1 else None


def check_tensors(info: ParamInfo, grad: Tensor) -> None:
    """Raise unless kernels can write the weight and read `grad`, which is a plain tensor."""
    param = info.local
    if is_dtensor(grad):
        raise ValueError(f"the gradient of {info.name} is a DTensor, but the parameter is not")
    if reason := why_unwritable(param):
        raise ValueError(f"{info.name} {reason}")
    select_backend(info.config.backend, param.device)
    reason = why_unreadable(sparse_parts(grad)[1] if grad.is_sparse else grad)
    if grad.shape != param.shape:
        reason = f"has shape {tuple(grad.shape)}"
    elif grad.device != param.device:
        reason = f"is on {grad.device}, but the parameter is on {param.device}"
    elif grad.is_complex() != param.is_complex():
        reason = f"has dtype {grad.dtype}, but the parameter has {param.dtype}"
    elif grad.is_sparse and grad.sparse_dim() == 0:
        reason = "is a sparse tensor with no sparse dimension"
    elif grad.is_sparse and info.sharding is not None:
        reason = "is sparse, which a DTensor's cannot be"
    if reason:
        raise ValueError(f"the gradient of {info.name} {reason}")
