"""A parameter together with what its group asks for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep._distributed.sharding import Sharding, is_dtensor, local_part, why_unusable
from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.layout import Layout, as_rows, choose_layout
from leanstep._kernel.job import Region
from leanstep._kernel.passes import Treatment
from leanstep._kernel.views import Order, memory_order, real_shape, real_view
from leanstep._rules.base import Rule
from leanstep._vocabulary import BLOCK

STEP = "step"
ELSEWHERE = -1
"""The number of a member that only another rank steps."""

Hyperparameters = dict[str, float | Tensor]
"""A group's numbers under the names that programs use. A tensor is one that is not on the CPU."""


@dataclass(frozen=True)
class Structure:
    """The options of a group that a plan is built from. Changing one needs a new plan."""

    rule: Rule
    formats: tuple[str, str]
    master_bits: int
    treatment: Treatment
    checks: bool
    """Whether a non-finite gradient must be found."""
    lazy: bool
    accum_dtype: torch.dtype | None
    lr_ratios: tuple[float, ...]
    """One for all parameters, or one for each."""
    backend: str


@dataclass
class Member:
    param: Tensor
    label: str | None
    number: int
    """Its place among all parameters, as in a state dict."""
    group: int
    position: int
    structure: Structure

    @property
    def name(self) -> str:
        """How errors refer to it."""
        which = repr(self.label) if self.label else f"{self.position} of group {self.group}"
        shape = "not yet known" if is_lazy(self.param) else tuple(self.param.shape)
        return f"parameter {which} (shape {shape})"

    @property
    def lr_ratio(self) -> float:
        ratios = self.structure.lr_ratios
        return ratios[self.position if len(ratios) > 1 else 0]

    @cached_property
    def layout(self) -> Layout:
        structure = self.structure
        return choose_layout(
            real_shape(self.param),
            real_dtype(self.param, self.name),
            structure.rule.moments,
            structure.formats,
            structure.master_bits,
        )

    @cached_property
    def order(self) -> Order:
        """The order of the state in memory: the weight's own, unless positions matter."""
        positions_matter = self.layout.stochastic or self.structure.lazy
        return None if positions_matter else memory_order(real_view(self.local))

    @property
    def local(self) -> Tensor:
        """The weight, or this rank's shard of it."""
        return local_part(self.param)

    @cached_property
    def sharding(self) -> Sharding | None:
        param = self.param
        if not is_dtensor(param):
            return None
        if reason := why_unusable(param, real_shape(param), real_shape(self.local)):
            raise ValueError(f"{self.name} {reason}")
        sharding = Sharding(param.device_mesh, tuple(param.placements), real_shape(param))
        cuts_rows_into_combs = any(
            sharding.cut_dims[d] in sharding.interleaved for d in sharding.row_cuts
        )
        if cuts_rows_into_combs and self.layout.blocked:
            raise ValueError(
                f"{self.name} has placements {sharding.placements}, which interleave the ranks "
                "within its rows, so they cannot share scales; give it moments='bf16' or 'fp32'"
            )
        return sharding

    @cached_property
    def has_seams(self) -> bool:
        """Whether it is a 1-D tensor with blocks that lie on more than one rank."""
        sharding = self.sharding
        return bool(
            sharding and len(sharding.shape) == 1 and self.layout.blocked and sharding.splits_blocks
        )

    @cached_property
    def shard(self) -> Region:
        """The elements of `local`."""
        sharding = self.sharding
        if sharding is None:
            return Region(real_shape(self.param))
        pitch = as_rows(sharding.shape)[1] if len(sharding.shape) > 1 else None
        return Region(sharding.box.shape, sharding.first_index, pitch)

    @property
    def blocks_touched(self) -> Region:
        """A 1-D shard, widened to the edges of the whole tensor's blocks."""
        (length,), start, _ = self.shard
        if not length:
            return self.shard
        first, stop = start // BLOCK * BLOCK, -(-(start + length) // BLOCK) * BLOCK
        return Region((min(stop, len(self.param)) - first,), first)

    @property
    def region(self) -> Region:
        """The elements that this rank keeps state for."""
        return self.blocks_touched if self.has_seams else self.shard

    def own_elements(self, tensor: Tensor, region: Region | None = None) -> Tensor:
        """The shard's part of a tensor that has a value for each element of the region."""
        region = region or self.region
        if region == self.shard:
            return tensor
        return tensor.narrow(0, self.shard.first_index - region.first_index, self.shard.shape[0])

    def like_weight(self, local: Tensor) -> Tensor:
        """Values for the shard's elements, as a DTensor if the weight is one."""
        return local if self.sharding is None else self.sharding.wrap(local)


def real_dtype(tensor: Tensor, name: str) -> torch.dtype:
    dtype = tensor.dtype.to_real()
    if dtype not in FLOAT_STORAGE:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; leanstep takes float64, float32, bfloat16, float16 "
            "and their complex forms"
        )
    return dtype
