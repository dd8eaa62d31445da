"""A parameter together with what its group asks for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from leanstep._formats.floats import FLOAT_STORAGE
from leanstep._formats.layout import Layout, choose_layout
from leanstep._kernel.passes import Treatment
from leanstep._kernel.views import Order, memory_order, real_shape, real_view
from leanstep._rules.base import Rule

STEP = "step"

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
        return f"parameter {which} (shape {tuple(self.param.shape)})"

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
        return None if positions_matter else memory_order(real_view(self.param))


def real_dtype(tensor: Tensor, name: str) -> torch.dtype:
    dtype = tensor.dtype.to_real()
    if dtype not in FLOAT_STORAGE:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; leanstep takes float64, float32, bfloat16, float16 "
            "and their complex forms"
        )
    return dtype
