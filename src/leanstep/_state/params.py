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

_SHARED_KEYS = frozenset({STEP, ROUNDING_ID, *RESIDUAL_KEYS, MASTER_DTYPE})
"""The keys that leanstep itself uses in a parameter's state, whatever the rule."""


@cache
def declared_keys(layout: Layout) -> frozenset[str]:
    """The keys under which the state that a layout declares may be stored, in any format."""
    keys = [key for state, _ in layout.state.codecs for key in keys_of(state)]
    for key in keys:
        if keys.count(key) > 1 or key in (*_SHARED_KEYS, WEIGHT, GRAD):
            raise ValueError(
                f"a rule cannot call a moment {key!r}, or any other state: that is taken"
            )
    return frozenset(keys)


@cache
def _managed_keys(layout: Layout) -> frozenset[str]:
    return declared_keys(layout) | _SHARED_KEYS


@lru_cache(maxsize=4096)
def _for_shape(rule: Rule, shape: tuple[int, ...]) -> Rule:
    shaped_rule = rule.for_shape(shape)
    check_rule(shaped_rule)
    return shaped_rule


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
    fp32_moments: bool | frozenset[int]
    """Whether all parameters keep fp32 moments, or else the positions of those that do."""
    master_bits: int
    transform: GradTransform
    lazy: bool
    accum_dtype: torch.dtype | None
    backend: str
    offload: bool

    def moments_at(self, position: int) -> tuple[str, str]:
        """The formats that are asked for the parameter at this position in the group."""
        chosen = self.fp32_moments
        is_chosen = chosen if isinstance(chosen, bool) else position in chosen
        return ("fp32", "fp32") if is_chosen else self.moments

    @cached_property
    def step_state(self) -> dict[str, Any]:
        """The initial values of the state that the rule keeps for the whole step."""
        return {state.key: state.first for state in self.rule.state if state.per == "step"}

    @cached_property
    def group_state(self) -> dict[str, Any]:
        """The initial values of the state that the rule keeps for each group."""
        return {state.key: state.first for state in self.rule.state if state.per == "group"}


@dataclass
class ParamInfo:
    """A parameter, its place in the optimizer, and what follows from its group's options.

    It is made when needed and never kept, since it holds the parameter and caches facts about it
    that may change.
    """

    param: Tensor
    label: str | None
    index: int
    """The parameter's place among all parameters, as in a state dict."""
    group: int
    position: int
    """The parameter's place in its group."""
    config: GroupConfig
    hyperparameters: Mapping[str, Any]
    set_aside: Tensor | None = None
    """The local weight, while the model holds another value in its place."""

    @property
    def name(self) -> str:
        """How error messages refer to the parameter."""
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
        config = self.config
        shape = real_shape(self.param)
        dtype = self.real_dtype(self.param)
        moments = config.moments_at(self.position)
        return choose_layout(shape, dtype, self.rule, moments, config.master_bits, config.observer)

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat.choose(self.real_dtype(self.param), self.config.master_bits)

    @property
    def managed_keys(self) -> frozenset[str]:
        """The keys of the state that follows the layout. Other state is carried along as it is."""
        return _managed_keys(self.layout)

    def real_dtype(self, tensor: Tensor) -> torch.dtype:
        """The real dtype of the parameter or of its gradient. It raises if that is unsupported."""
        dtype = tensor.dtype.to_real()
        if dtype not in FLOAT_STORAGE:
            subject = self.name if tensor is self.param else f"the gradient of {self.name}"
            raise TypeError(
                f"{subject} has dtype {tensor.dtype}; leanstep takes float64, float32, bfloat16, "
                "float16 and their complex forms"
            )
        return dtype

    @cached_property
    def order(self) -> Order:
        """The order of the state in memory: the weight's own, unless positions matter."""
        if self.layout.state.lines or self.config.lazy or self.offloaded or self.reads_positions:
            return None
        return memory_order(real_view(self.local))

    @property
    def reads_positions(self) -> bool:
        """Whether results depend on where an element is, as rounding noise and samples do."""
        return self.layout.stochastic or self.rule.sample_every > 1

    @cached_property
    def offloaded(self) -> frozenset[str]:
        """The keys of the state that lies on the host, away from the weight.

        Only state with a value for each element is offloaded.
        """
        is_offloaded = self.config.offload and pinned.has_own_memory(self.param.device)
        return self.layout.offloadable if is_offloaded else frozenset()

    @property
    def state_device(self) -> torch.device:
        """Where the state lies, and where it is converted."""
        return CPU if self.offloaded else self.param.device

    def device_of(self, slot: Slot) -> torch.device:
        return self.param.device if slot.averaged_dims else self.state_device

    def home_of(self, slot: Slot) -> torch.device:
        """Where a slot's live tensor lies. Conversions work on `device_of`."""
        if slot.buffer.name in self.rule._kept_on_host and not self.param.is_meta:
            return CPU
        return self.device_of(slot)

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
        reason = why_unusable(param, real_shape(param), real_shape(self.local))
        if reason:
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
        """Whether the parameter is a 1-D tensor whose shards do not end at the edges of blocks."""
        return bool(self.sharding and len(self.sharding.shape) == 1 and self.sharding.splits_blocks)

    @property
    def has_split_blocks(self) -> bool:
        """Whether this rank keeps state for the whole of blocks that it shares with other ranks."""
        return self.is_cut_vector and self.layout.state.blocked

    def slice_at(self, first_index: int, shape: tuple[int, ...]) -> Slice:
        """The slice of the whole parameter that has this shape and begins at `first_index`."""
        pitch = as_rows(real_shape(self.param) if len(shape) > 1 else shape)[1]
        return Slice(*as_rows(shape), first_index, pitch)

    @property
    def shard(self) -> Slice:
        """The slice of the whole parameter that `local` holds."""
        first_index = self.sharding.first_index if self.sharding else 0
        return self.slice_at(first_index, real_shape(self.local))

    @property
    def blocks_touched(self) -> Slice:
        """A 1-D shard, widened to the edges of the whole tensor's blocks."""
        shard = self.shard
        if not shard.row_length:
            return shard
        shard_stop = shard.first_index + shard.row_length
        start = shard.first_index // BLOCK * BLOCK
        stop = (shard_stop + BLOCK - 1) // BLOCK * BLOCK
        return self.slice_at(start, (min(stop, len(self.param)) - start,))

    @property
    def state_slice(self) -> Slice:
        """The elements that this rank keeps state for."""
        return self.blocks_touched if self.has_split_blocks else self.shard

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.state_slice.row_length,) if self.has_split_blocks else real_shape(self.local)

    def shard_elements(self, tensor: Tensor, held: Slice | None = None) -> Tensor:
        """The part of `tensor` that belongs to this rank's shard.

        `tensor` has a value for each element of `held`, which is `state_slice` by default.
        """
        held = held or self.state_slice
        shard = self.shard
        if held == shard:
            return tensor
        return tensor.narrow(0, shard.first_index - held.first_index, shard.row_length)

    def like_weight(self, local: Tensor) -> Tensor:
        """Wrap values for the shard's elements in a DTensor, if the weight is one."""
        return local if self.sharding is None else self.sharding.wrap(local)


def apply_accum_dtype(params: Iterable[Tensor], dtype: torch.dtype | None) -> None:
    """Make the parameters accumulate gradients in `dtype`, and convert any that they have."""
    if dtype is None:
        return
    for param in params:
        is_float = param.is_floating_point() or param.is_complex()
        wanted = torch.promote_types(dtype, torch.complex32) if param.is_complex() else dtype
        if is_float and param.is_leaf and not is_lazy(param) and param.grad_dtype != wanted:
            grad = param.grad
            param.grad = None  # torch refuses a `grad_dtype` that the present gradient lacks
            param.grad_dtype = wanted
            param.grad = None if grad is None else grad.to(wanted)
