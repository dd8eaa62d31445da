"""A script with fp32 weights under autocast, for torch's optimizer and for cast weights."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import leanstep
from support import common
from support.common import drift

WORDS, WIDTH = 70, 64  # every matrix is large enough for int8
ROUNDED = {"conv.weight", "first.weight", "second.weight", "mix", "head.weight"}
"""The weights of `Net` that autocast rounds, unless its head is tied."""
CHANCE = 0.04
"""Two runs under autocast end this far apart, since any last bit changes how products round."""


class Net(nn.Module):
    """A table, a convolution, linear layers, a bare matrix and a norm. `first` is used twice."""

    def __init__(self, tied=False, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH)
        self.conv = nn.Conv2d(WIDTH, WIDTH, (3, 1), padding=(1, 0))
        self.first = nn.Linear(WIDTH, WIDTH)
        self.second = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / 8)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if tied:
            self.head.weight = self.table.weight
        self.reentrant = reentrant
        self.to(common.DEVICE)

    def block(self, x):
        return self.second(torch.tanh(self.first(torch.tanh(self.first(x))))) @ self.mix.T

    def forward(self, words):
        x = self.table(words[:, :-1])
        x = x + self.conv(x.mT[..., None])[..., 0].mT
        if self.reentrant is None:
            x = x + self.block(x)
        else:
            x = x + checkpoint(self.block, x, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(self.norm(x)).mT, words[:, 1:])


def batch(number):
    words = torch.randint(WORDS, (4, 9), generator=torch.Generator().manual_seed(number))
    return words.to(common.DEVICE)


def autocast(dtype=torch.bfloat16):
    return torch.autocast(common.DEVICE.type, dtype, enabled=dtype is not None)


def stock(model=None):
    model = model or Net()
    return model, torch.optim.AdamW(model.parameters(), lr=0.003)


def cast(model=None, **options):
    model = model or Net()
    optimizer = leanstep.AdamW(model.parameters(), lr=0.003, **options)
    leanstep.cast_weights(model, optimizer)
    return model, optimizer


def backward(model, number, dtype=torch.bfloat16):
    with autocast(dtype):
        loss = model(batch(number))
    loss.backward()


def train(model, optimizer, steps=range(4), micro_batches=1, after_step=None, dtype=torch.bfloat16):
    for step in steps:
        for micro_batch in range(micro_batches):
            backward(model, step * micro_batches + micro_batch, dtype)
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step()
    return model, optimizer


def stored_in_bf16(model):
    """The names of the weights that take two bytes for each element."""
    named = model.named_parameters()
    return {name for name, p in named if p.untyped_storage().nbytes() == 2 * p.numel()}


def values(model):
    return copy.deepcopy(dict(model.state_dict()))


def masters(model, optimizer):
    return {name: optimizer.master_weight(param) for name, param in model.named_parameters()}


def assert_equal(found, expected):
    """The same names, dtypes and bits."""
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@functools.cache
def _start(tied, _device):
    return values(Net(tied))


def assert_same_move(found, expected, within=CHANCE):
    """Each tensor of a `Net` has moved from its start as the expected one has."""
    start = _start(torch.equal(expected["head.weight"], expected["table.weight"]), common.DEVICE)
    assert found.keys() == expected.keys()
    for name in found:
        assert found[name].dtype == torch.float32
        assert drift(found[name], expected[name], start[name]) < within, name
