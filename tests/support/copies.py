"""Optimizers as trainers write them for themselves. They share no code with leanstep."""

import math

import torch


class Copy(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.update(param, param.grad, self.state[param], group)


def averaged(state, key, value, beta):
    if key not in state:
        state[key] = torch.zeros_like(value)
    return state[key].mul_(beta).add_(value, alpha=1 - beta)


def adam_direction(grad, state, beta1, beta2, eps, folds_correction=False):
    state["t"] = count = state.get("t", 0) + 1
    first = averaged(state, "mean", grad, beta1) / (1 - beta1**count)
    second = averaged(state, "square", grad * grad, beta2)
    if folds_correction:
        return first * math.sqrt(1 - beta2**count) / (second.sqrt() + eps)
    return first / ((second / (1 - beta2**count)).sqrt() + eps)


def orthogonalized(matrix, steps):
    x = matrix.bfloat16()
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    x = x / (x.norm() + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if is_tall else x).float()


class OddAdamW(Copy):
    """No argument but the rate has a name that says what it is."""

    def __init__(self, params, lr=0.01, slow=0.97, shrink=0.2, fast=0.8, floor=1e-5):
        defaults = {"lr": lr, "slow": slow, "shrink": shrink, "fast": fast, "floor": floor}
        super().__init__(params, defaults)

    def update(self, param, grad, state, group):
        direction = adam_direction(grad, state, group["fast"], group["slow"], group["floor"])
        param.mul_(1 - group["lr"] * group["shrink"]).sub_(group["lr"] * direction)


class AttributeAdam(Copy):
    """Its options are attributes, its decay is an L2 term, and its eps is in its code."""

    def __init__(self, weights, step_size=0.003, keep=(0.7, 0.9), penalty=0.05):
        super().__init__(weights, {})
        self.step_size, self.keep, self.penalty = step_size, keep, penalty

    def update(self, param, grad, state, group):
        direction = adam_direction(grad + self.penalty * param, state, *self.keep, 1e-8)
        param.sub_(self.step_size * direction)


class FoldedAdamW(Copy):
    """As transformers once had it: eps comes before the correction, and decay after the update."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-4, weight_decay=0.1):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def update(self, param, grad, state, group):
        param.sub_(group["lr"] * adam_direction(grad, state, *group["betas"], group["eps"], True))
        param.mul_(1 - group["lr"] * group["weight_decay"])


class OwnLion(Copy):
    def __init__(self, params, lr=1e-3, blend=0.85, memory=0.96, wd=0.3):
        super().__init__(params, {"lr": lr, "blend": blend, "memory": memory, "wd": wd})

    def update(self, param, grad, state, group):
        before = state.get("mean", 0.0) * group["blend"] + (1 - group["blend"]) * grad
        averaged(state, "mean", grad, group["memory"])
        param.mul_(1 - group["lr"] * group["wd"]).sub_(group["lr"] * before.sign())


class OwnSGD(Copy):
    def __init__(self, params, lr=0.05, inertia=0.8, ridge=0.01, looks_ahead=True):
        defaults = {"lr": lr, "inertia": inertia, "ridge": ridge, "looks_ahead": looks_ahead}
        super().__init__(params, defaults)

    def update(self, param, grad, state, group):
        grad = grad + group["ridge"] * param
        state["speed"] = state.get("speed", 0.0) * group["inertia"] + grad
        ahead = grad + group["inertia"] * state["speed"]
        param.sub_(group["lr"] * (ahead if group["looks_ahead"] else state["speed"]))


class MatrixMuon(Copy):
    """The public Muon's rule: it takes only matrices, and a missing gradient for zeros."""

    def __init__(self, params, lr=0.02, weight_decay=0.01, momentum=0.95):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
        super().step()

    def update(self, param, grad, state, group):
        ahead = grad.lerp(averaged(state, "mean", grad, group["momentum"]), group["momentum"])
        scale = max(1, param.shape[0] / param.shape[1]) ** 0.5
        param.mul_(1 - group["lr"] * group["weight_decay"])
        param.sub_(group["lr"] * scale * orthogonalized(ahead, 5))


class TwoListMuon(Copy):
    """LLaMA-Factory's arguments and rule. It has one group, and marks each parameter's state."""

    def __init__(
        self,
        lr=1e-3,
        wd=0.1,
        muon_params=None,
        momentum=0.95,
        ns_steps=5,
        adamw_params=None,
        adamw_betas=(0.9, 0.999),
        adamw_eps=1e-8,
    ):
        defaults = {"lr": lr, "wd": wd, "momentum": momentum, "ns_steps": ns_steps}
        defaults |= {"adamw_betas": adamw_betas, "adamw_eps": adamw_eps}
        super().__init__([*muon_params, *adamw_params], defaults)
        for params, is_hidden in ((muon_params, True), (adamw_params, False)):
            for param in params:
                self.state[param]["is_hidden"] = is_hidden

    def update(self, param, grad, state, group):
        if state["is_hidden"]:
            state["sum"] = state.get("sum", 0.0) * group["momentum"] + grad
            ahead = grad + group["momentum"] * state["sum"]
            direction = 0.2 * max(param.shape) ** 0.5 * orthogonalized(ahead, group["ns_steps"])
        else:
            direction = adam_direction(grad, state, *group["adamw_betas"], group["adamw_eps"], True)
        param.mul_(1 - group["lr"] * group["wd"]).sub_(group["lr"] * direction)
