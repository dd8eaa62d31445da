"""Seeded runs on DTensors, which must come out as the same runs do in one process."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only

from support import common
from support.common import PLAIN, build, gradient, normal, weights_of

# Uneven shards, empty ones, and vectors whose blocks the cuts pass through: a long one, which is
# scaled in every format, and one that lies within a single block.
SHAPES = [(1601, 128), (1, 128), (6, 1024), (33, 131), (32771,), (7,), (2,)]

PLACEMENTS = {
    "rows": [Shard(0)],
    "columns": [Shard(1)],
    "last": [Shard(-1)],
    "replicas": [Replicate()],
    "hsdp": [Replicate(), Shard(0)],
    "rows twice": [_StridedShard(0, split_factor=2), Shard(0)],  # FSDP over tensor parallelism
    "rows and columns": [Shard(0), Shard(1)],
}


@cache
def mesh(dims=1):
    if dims == 1:
        return init_device_mesh(common.DEVICE.type, (dist.get_world_size(),))
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def place(tensor, how):
    """`tensor` laid out by a name in PLACEMENTS, or as it is for None."""
    if how is None:
        return tensor
    placements = PLACEMENTS[how]
    return distribute_tensor(tensor, mesh(len(placements)), placements, src_data_rank=None)


def placed_like(tensor, param):
    if not isinstance(param, DTensor):
        return tensor
    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)


def gathered(tree):
    """A copy with whole, plain tensors."""

    def whole(tensor):
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):  # offloaded state comes on the host
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
        return tensor.to("cpu", copy=True)

    return tree_map_only(torch.Tensor, whole, tree)


class Setup(NamedTuple):
    """An optimizer over seeded weights. `how` places all of them, or lists one for each."""

    rule: str = "AdamW"
    storage: object = PLAIN
    shapes: list = SHAPES
    how: object = "rows"
    options: dict = {}  # noqa: RUF012

    @property
    def unsharded(self):
        return self._replace(how=None)

    def build(self):
        hows = self.how if isinstance(self.how, list) else [self.how] * len(self.shapes)
        model = torch.nn.ParameterList(
            torch.nn.Parameter(place(normal(shape, seed, self.storage.dtype), how))
            for seed, (shape, how) in enumerate(zip(self.shapes, hows, strict=True))
        )
        return model, build(self.rule, model.parameters(), **self.storage.options, **self.options)


def set_gradients(optimizer, step):
    for index, param in enumerate(weights_of(optimizer)):
        param.grad = placed_like(gradient(param, step, index), param)


def train(optimizer, steps, start=0):
    for step in range(start, start + steps):
        set_gradients(optimizer, step)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def outcome(optimizer):
    return gathered({"weights": weights_of(optimizer), "state": optimizer.state_dict()["state"]})


def run(setup, steps):
    return outcome(train(setup.build()[1], steps))


@contextmanager
def counted_collectives():
    """Counts every collective that Python starts, functional ones included."""
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        yield mode.get_total_counts
