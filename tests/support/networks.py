"""A small language model with tied weights and optional checkpointing, and its loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep._offload import buckets
from support.common import PLAIN, build, normal

WORDS, WIDTH = 70, 64  # every matrix is large enough for int8


class Net(nn.Module):
    """The embedding is tied to the head. `order` lists the layers to run, perhaps one twice."""

    def __init__(self, dtype=torch.float32, order=(0, 1, 2), reentrant=None, inside=("layers",)):
        super().__init__()
        self.table = nn.Parameter(normal((WORDS, WIDTH), 0) / 8)
        self.matrices = nn.ParameterList(normal((WIDTH, WIDTH), 1 + i) / 8 for i in range(3))
        self.biases = nn.ParameterList(normal((WIDTH,), 4 + i) for i in range(3))
        self.order, self.reentrant, self.inside = order, reentrant, inside
        self.to(dtype)

    def part(self, name, function, *inputs):
        if self.reentrant is None or name not in self.inside:
            return function(*inputs)
        return checkpoint(function, *inputs, use_reentrant=self.reentrant)

    def layer(self, x, i):
        return torch.tanh(x @ self.matrices[i].float()) + self.biases[i].float()

    def forward(self, batch):
        words = torch.randint(WORDS, (9,), generator=torch.Generator().manual_seed(batch))
        words = words.to(self.table.device)
        start = torch.zeros(WIDTH, device=words.device, requires_grad=True)
        x = self.part("embedding", lambda x: x + self.table.float()[words[:-1]], start)
        for i in self.order:
            x = self.part("layers", self.layer, x, i)
        return F.cross_entropy(self.part("head", lambda x: x @ self.table.float().T, x), words[1:])


def make(rule="AdamW", storage=PLAIN, net=None, **options):
    model = Net(storage.dtype, **(net or {}))
    groups = leanstep.param_groups(model, 0.1)
    return model, build(rule, groups, lr=0.01, **storage.options, **options)


def run(model, optimizer, batches=range(3)):
    for batch in batches:
        optimizer.zero_grad()
        optimizer.scale(model(batch)).backward()
        optimizer.step()


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """For every test of a module that imports it. A matrix and a bias fit into one."""
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", WIDTH * WIDTH + WIDTH)
