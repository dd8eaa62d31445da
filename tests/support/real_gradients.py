"""A small network whose gradients two optimizers can share."""

import torch
from torch import nn

from support.common import in_training, normal, weights_of


class Network(nn.Module):
    """Has an embedding with unused rows, kernels of 3 x 3 and 1 x 1, and a LoRA pair."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.hidden = nn.Embedding(80, 64), nn.Linear(64, 96)
        self.filters = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 4, 1))
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 96, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 48, 32) / 7)
        self.gain = nn.Parameter(torch.tensor(1.0))
        nn.init.zeros_(self.up.weight)

    def forward(self, step):
        x = normal((32, 64), step)
        target, x = x.sin(), x + self.table(torch.arange(32) + step % 8) / 4
        x = self.filters(x.view(-1, 4, 4, 4)).flatten(1) + x
        x = (self.hidden(x) + self.up(self.down(x))).tanh().view(-1, 2, 48)
        x = torch.einsum("bei,eio->beo", x, self.experts).flatten(1)
        return (self.gain * x - target).square().mean()


def fit(network, optimizer, steps, start=0, rates=None, follower=None):
    """`rates` gives each step's multiple of the first rate. `follower` gets the same gradients."""
    optimizers = [in_training(x) for x in (follower, optimizer) if x]
    for step in range(start, start + steps):
        optimizer.zero_grad()
        network(step).backward()
        for own in optimizers:
            for weight, leader in zip(weights_of(own), network.parameters(), strict=True):
                weight.grad = leader.grad.clone()
            for group in own.param_groups if rates else ():
                group["lr"] = own.defaults["lr"] * rates(step)
            own.step()
    return network


def largest_drift(ours, theirs):
    """Over the tensors, each one's distance as a share of how far it has moved."""
    triples = zip(ours.parameters(), theirs.parameters(), Network().parameters(), strict=True)
    return max(float(((a - b).norm() / (b - start).norm()).detach()) for a, b, start in triples)
