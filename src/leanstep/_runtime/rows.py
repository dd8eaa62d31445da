"""A row of the plan: how kernels reach one kind of parameter, once it has been checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._backends import select_backend
from leanstep._backends.devices import control_device
from leanstep._backends.slices import Slice
from leanstep._backends.tensors import (
    Order,
    memory_order,
    real_shape,
    real_view,
    transposed_matrices,
    why_unreadable,
    why_unwritable,
)
from leanstep._compat import sparse_parts
from leanstep._distributed.sharding import Sharding, is_dtensor
from leanstep._formats.weights import WEIGHT
from leanstep._ir.values import Variable
from leanstep._runtime.settings import Settings
from leanstep._schedule.stages import Scope
from leanstep._schedule.trace import KernelSpec, kernel_spec, trace_rule
from leanstep._state.params import STEP, ParamInfo


class Route(Enum):
    DIRECT = "the kernel reads and writes the tensors where they are"
    TRANSPOSED = "weight and gradient are transposed alike, and the state is not"
    STRIDED = "some tensor has gaps, or another order than the rest"
    DENSIFIED = "a sparse gradient stands for the dense one"
    ROWS = "only a sparse gradient's rows take a step"


class Bucket(NamedTuple):
    """Parameters that agree in this, and in a program, share a launch."""

    backend: str
    device: torch.device
    route: Route
    offloaded: frozenset[str] = frozenset()
    """The buffers that lie on the host."""

    @property
    def whole(self) -> Bucket:
        """Where whole tensors are swept. Kernels can transpose those, but not parts of them."""
        is_direct = self.route is Route.TRANSPOSED and not self.offloaded
        return self._replace(route=Route.DIRECT) if is_direct else self

    @property
    def control(self) -> Bucket:
        """Where their control programs run."""
        return Bucket(self.backend, control_device(self.device), Route.DIRECT)


@dataclass(frozen=True, eq=False)
class Row:
    """It holds no tensor, and serves every parameter whose tensors have the same fingerprints."""

    spec: KernelSpec
    bucket: Bucket
    slice: Slice
    """The elements that have state here."""
    shape: tuple[int, ...]
    """Of the whole parameter."""
    order: Order
    sharding: Sharding | None
    has_split_blocks: bool
    written_bytes: Mapping[str, int]
    """For the weight and each state tensor, how far from its address no other may begin."""
    matrices: tuple[int, int]
    """Those of a `JobTable`."""

    @classmethod
    def of(cls, info: ParamInfo, entry: Mapping[str, Any], grad: Tensor) -> Row:
        """For checked tensors and conformed state. `grad` is a plain tensor."""
        config, layout = info.config, info.layout
        order = None if grad.is_sparse else info.order
        count = Variable(STEP, str(entry[STEP].dtype).removeprefix("torch."))  # type: ignore[arg-type]
        grad_dtype = info.real_dtype(grad)
        spec = kernel_spec(
            config.rule, config.hyperparameters, layout, config.transform, grad_dtype, count
        )
        route = _route(info, entry, grad, order)
        matrices = _transposed_alike(info, entry, grad) if route is Route.STRIDED else None
        route = Route.TRANSPOSED if matrices else route
        bucket = Bucket(config.backend, info.param.device, route, info.offloaded)
        # Only rounding noise depends on positions. Without it, the rows may run together.
        elements = info.state_slice if layout.stochastic else Slice.whole(info.state_shape)
        written = {WEIGHT: info.local, **{key: entry[key] for key in layout.slots}}
        sizes = {name: _bytes_claimed(real_view(t)) for name, t in written.items()}
        shape = real_shape(info.param)
        return cls(
            spec,
            bucket,
            elements,
            shape,
            order,
            info.sharding,
            info.has_split_blocks,
            sizes,
            matrices or (1, 1),
        )


def _bytes_claimed(tensor: Tensor) -> int:
    # Views with gaps may interleave without meeting, and MPS has no byte addresses.
    is_gapless = tensor.is_contiguous() or memory_order(tensor) is not None
    is_one_run = is_gapless and (tensor.is_cpu or tensor.is_cuda)
    return tensor.nbytes if is_one_run else min(1, tensor.numel())


def _route(info: ParamInfo, entry: Mapping[str, Any], grad: Tensor, order: Order) -> Route:
    config = info.config
    if not grad.is_sparse:
        tensors = (info.local, grad, *(entry[key] for key in info.layout.slots))
        is_dense = all(real_view(tensor.data, order).is_contiguous() for tensor in tensors)
        return Route.DIRECT if is_dense and not (grad.is_conj() or grad.is_neg()) else Route.STRIDED
    if config.lazy and info.layout.blocked and info.param.dim() == 1:
        raise ValueError(
            f"lazy=True cannot update single elements of {info.name}: in a 1-D tensor they share "
            "their scales. Give it a second dimension, or moments='bf16' or 'fp32'"
        )
    rests = config.rule.rests_without_gradient and not (
        config.transform.clamps or config.formats.average
    )
    return Route.ROWS if config.lazy or rests else Route.DENSIFIED


def _transposed_alike(
    info: ParamInfo, entry: Mapping[str, Any], grad: Tensor
) -> tuple[int, int] | None:
    """Autograd lays a gradient out like its weight, but compact state keeps the logical order."""
    state = (entry[key] for key in info.layout.slots)
    if info.order or grad.is_conj() or grad.is_neg() or not all(x.is_contiguous() for x in state):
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
    info.check_matrices()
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


def refuse_flat_shard(settings: Settings, number: int, rows: Sequence[Row]) -> None:
    """The first FSDP hands out pieces of tensors as plain ones, so their norms would be partial."""
    config, info = settings.step, settings.info(number)
    if not {*info.config.formats} <= {"fp32", "bf16", None}:
        raise ValueError(
            f"{info.name} is a piece that FullyShardedDataParallel cut, which cannot save scaled "
            "moments. Use fully_shard, or moments='bf16' or 'fp32' and ema_format='fp32'"
        )
    needs_whole_tensors = (
        config.clip_scope is Scope.TENSOR
        or (config.measures and settings.partition.group is None)
        or any(trace_rule(row.spec, config).rounds for row in rows)
    )
    if needs_whole_tensors and torch.distributed.get_world_size() > 1:
        raise ValueError(
            f"{info.name} is a piece that FullyShardedDataParallel cut, so its "
            "norm is not the tensor's. Use fully_shard; or, for a global norm and skipping, "
            "process_group="
        )
