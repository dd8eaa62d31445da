"""A parameter together with what its group asks for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._backends.slices import Slice
from leanstep._distributed.sharding import Sharding, is_dtensor, local_part, why_unusable
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.layout import Layout, Slot, as_rows, choose_layout, keys_of
from leanstep._formats.noise import ROUNDING_ID
from leanstep._formats.weights import GRAD, MASTER_DTYPE, RESIDUAL_KEYS, WEIGHT, WeightFormat
from leanstep._frameworks.checks import flattened_by
from leanstep._ir.rule import Observer, Rule, check_rule
from leanstep._ir.values import BLOCK
from leanstep._torch import pinned
from leanstep._torch.devices import CPU
from leanstep._torch.tensors import Order, memory_order, real_shape, real_view
from leanstep._transforms.gradients import GradTransform

STEP = "step"
ELSEWHERE = -1
"""The index of a parameter that only another rank steps."""


@cache
def declared_keys(layout: Layout) -> frozenset[str]:
    """Those under which a parameter's declarations may be stored, in any format."""
    keys = [key for state, _ in layout.state.codecs for key in keys_of(state)]
    for key in keys:
        if keys.count(key) > 1 or key in (*_SHARED_KEYS, WEIGHT, GRAD):
            raise ValueError(
                f"a rule cannot call a moment {key!r}, or any other state: that is taken"
            )
    return frozenset(keys)


_SHARED_KEYS = frozenset({STEP, ROUNDING_ID, *RESIDUAL_KEYS, MASTER_DTYPE})


@lru_cache(maxsize=4096)
def _for_shape(rule: Rule, shape: tuple[int, ...]) -> Rule:
    check_rule(own := rule.for_shape(shape))
    return own


@dataclass(frozen=True, eq=False)
class GroupConfig:
    """The options of a group that decide its state and its kernels. Equal ones are one object."""

    rule: Rule
    observer: Observer | None
    hyperparameters: tuple[str, ...]
    """The names of the numbers that the rule and the observer may read."""
    functions: tuple[str, ...]
    """The names of the rule's functions of whole matrices."""
    moments: tuple[str, str]
    master_bits: int
    transform: GradTransform
    lazy: bool
    accum_dtype: torch.dtype | None
    backend: str
    offload: bool

    @cached_property
    def step_state(self) -> dict[str, Any]:
        """The first value of all that the rule keeps for the whole step."""
        return {state.key: float(state.first) for state in self.rule.state if state.per == "step"}


@dataclass
class ParamInfo:
    """Made when needed and never kept, since it holds the parameter and what that was like."""

    param: Tensor
    label: str | None
    index: int
    """Its place among all parameters, as in a state dict."""
    group: int
    position: int
    config: GroupConfig
    hyperparameters: Mapping[str, Any]
    set_aside: Tensor | None = None
    """The local weight, while the model holds another value in its place."""

    @property
    def name(self) -> str:
        """How errors refer to it."""
        which = repr(self.label) if self.label else f"{self.position} of group {self.group}"
        shape = "not yet known" if is_lazy(self.param) else tuple(self.param.shape)
        return f"parameter {which} (shape {shape})"

    @cached_property
    def rule(self) -> Rule:
        try:
            return _for_shape(self.config.rule, real_shape(self.param))
        except ValueError as error:
            reason = str(error)
            if framework := flattened_by([self.param]):
                reason = f"is a flat piece that {framework} cut, and its rule needs whole tensors"
            raise ValueError(f"{self.name} {reason}") from None

    @property
    def rule_depends_on_shape(self) -> bool:
        """Whether the rule would treat this parameter differently if it were a matrix."""
        has_lines = any(state.per in ("row", "column") for state in self.rule.state)
        return has_lines or self.config.rule.for_shape((64, 64)) != self.rule

    @cached_property
    def layout(self) -> Layout:
        config, shape, dtype = self.config, real_shape(self.param), self.real_dtype(self.param)
        return choose_layout(
            shape, dtype, self.rule, config.moments, config.master_bits, config.observer
        )

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat.choose(self.real_dtype(self.param), self.config.master_bits)

    @property
    def managed_keys(self) -> frozenset[str]:
        """Those whose entries follow the layout. Any other entry is carried along as it is."""
        return declared_keys(self.layout) | _SHARED_KEYS

    def real_dtype(self, tensor: Tensor) -> torch.dtype:
        """Of the parameter or its gradient."""
        if (dtype := tensor.dtype.to_real()) not in FLOAT_STORAGE:
            raise TypeError(
                f"{'' if tensor is self.param else 'the gradient of '}{self.name} has dtype "
                f"{tensor.dtype}; leanstep takes float64, float32, bfloat16, float16 and their "
                "complex forms"
            )
        return dtype

    @cached_property
    def order(self) -> Order:
        """The order of the state in memory: the weight's own, unless positions matter."""
        is_placed = self.layout.state.lines or self.config.lazy or self.offloaded
        return None if is_placed or self.reads_positions else memory_order(real_view(self.local))

    @property
    def reads_positions(self) -> bool:
        """Whether results depend on where an element is, as rounding noise and samples do."""
        return self.layout.stochastic or self.rule.sample_every > 1

    @cached_property
    def offloaded(self) -> frozenset[str]:
        """The state that lies on the host, away from the weight. Only that of each element does."""
        is_offloaded = self.config.offload and pinned.has_own_memory(self.param.device)
        return self.layout.offloadable if is_offloaded else frozenset()

    @property
    def state_device(self) -> torch.device:
        """Where the state lies, and where it is converted."""
        return CPU if self.offloaded else self.param.device

    def device_of(self, slot: Slot) -> torch.device:
        return self.param.device if slot.averaged_dims else self.state_device

    @property
    def estimates_span_ranks(self) -> bool:
        """Whether it may take a collective to make an estimate of a full moment."""
        return bool(self.layout.state.estimates and self.sharding and self.sharding.cut_dims)

    @property
    def local(self) -> Tensor:
        """The weight, or this rank's shard of it."""
        return local_part(self.param) if self.set_aside is None else self.set_aside

    @cached_property
    def sharding(self) -> Sharding | None:
        param = self.param
        if not is_dtensor(param):
            return None
        if reason := why_unusable(param, real_shape(param), real_shape(self.local)):
            raise ValueError(f"{self.name} {reason}")
        sharding = Sharding(param.device_mesh, tuple(param.placements), real_shape(param))
        cut_dims = {sharding.cut_dims[mesh_dim] for mesh_dim in sharding.row_cuts}
        if cut_dims & sharding.interleaved and self.layout.state.blocked:
            raise ValueError(
                f"{self.name} has placements {sharding.placements}, which interleave the ranks "
                "within its rows, so they cannot share scales; give it moments='bf16' or 'fp32'"
            )
        return sharding

    @property
    def is_cut_vector(self) -> bool:
        """Whether it is a 1-D tensor that is sharded elsewhere than between blocks."""
        return bool(self.sharding and len(self.sharding.shape) == 1 and self.sharding.splits_blocks)

    @property
    def has_split_blocks(self) -> bool:
        """Whether it keeps state for the whole of blocks that lie on more than one rank."""
        return self.is_cut_vector and self.layout.state.blocked

    def slice_at(self, first_index: int, shape: tuple[int, ...]) -> Slice:
        """Some elements of the whole parameter."""
        pitch = as_rows(real_shape(self.param) if len(shape) > 1 else shape)[1]
        return Slice(*as_rows(shape), first_index, pitch)

    @property
    def shard(self) -> Slice:
        """The elements of `local`."""
        first_index = self.sharding.first_index if self.sharding else 0
        return self.slice_at(first_index, real_shape(self.local))

    @property
    def blocks_touched(self) -> Slice:
        """A 1-D shard, widened to the edges of the whole tensor's blocks."""
        _, length, start, _ = shard = self.shard
        first, stop = start // BLOCK * BLOCK, -(-(start + length) // BLOCK) * BLOCK
        return self.slice_at(first, (min(stop, len(self.param)) - first,)) if length else shard

    @property
    def state_slice(self) -> Slice:
        """The elements that this rank keeps state for."""
        return self.blocks_touched if self.has_split_blocks else self.shard

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.state_slice.row_length,) if self.has_split_blocks else real_shape(self.local)

    def shard_elements(self, tensor: Tensor, held: Slice | None = None) -> Tensor:
        """The shard's part of a tensor with a value for each element of `held`, or of the state."""
        held, shard = held or self.state_slice, self.shard
        if held == shard:
            return tensor
        return tensor.narrow(0, shard.first_index - held.first_index, shard.row_length)

    def like_weight(self, local: Tensor) -> Tensor:
        """Values for the shard's elements, as a DTensor if the weight is one."""
        return local if self.sharding is None else self.sharding.wrap(local)


def apply_accum_dtype(params: Iterable[Tensor], dtype: torch.dtype | None) -> None:
    if dtype is None:
        return
    for param in params:
        is_float = param.is_floating_point() or param.is_complex()
        wanted = torch.promote_types(dtype, torch.complex32) if param.is_complex() else dtype
        if is_float and param.is_leaf and not is_lazy(param) and param.grad_dtype != wanted:
            grad, param.grad = param.grad, None
            param.grad_dtype = wanted
            param.grad = None if grad is None else grad.to(wanted)
