"""Run on its own: steps with more and more address space, each whole or not at all."""

import resource
from pathlib import Path

import torch

import leanstep

torch.set_num_threads(1)
weights = [torch.ones(shape, requires_grad=True) for shape in [(64, 64), (128, 1 << 17)]]
optimizer, refusals = leanstep.Muon(weights, ns_steps=2), 0
for weight in weights:
    weight.grad = torch.randn_like(weight)
optimizer.step()
before, unlimited = weights[0].detach().clone(), resource.getrlimit(resource.RLIMIT_AS)
for spare in range(16 << 20, 1 << 30, 16 << 20):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, unlimited[1]))
    try:
        optimizer.step()
        break
    except RuntimeError:
        refusals += 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
    assert torch.equal(weights[0], before) and optimizer.state_dict()["state"][1]["step"] == 1
assert refusals and not torch.equal(weights[0], before)
