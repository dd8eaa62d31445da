"""Takes a recording's steps with leanstep's optimizer, and measures the distance between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from leanstep._algorithms.muon import iteration
from leanstep._launcher.links import Links, options_of, value_of
from leanstep._launcher.trial.recording import Probe, gradient
from leanstep._launcher.trial.state_keys import counterparts
from leanstep._optimizer.base import Optimizer
from leanstep._optimizer.registry import find_optimizer
from leanstep._options.shared import DEFAULTS

_ROUNDING = 3 * torch.finfo(torch.float32).eps
"""How far two implementations may round a weight apart in one step, relative to the weight."""
_EXACT = 2e-5
"""Steps that differ by less are equal, as far as fp32 can tell."""
_HUGE = 1e12
_MOMENT_WEIGHT = 4
_TOLERANCE = 3e-4
_ADAFACTOR_TOLERANCE = 5e-3
"""Our Adafactor may round the update of a stack of matrices to 16 bits."""
_TOLERANCE_BY_STATE_BYTES = {2: 0.02, 1: 0.25}
"""For an original that keeps its state in 16 or 8 bits, and so has errors of its own."""
_MUON_TOLERANCE = 0.08
"""Most copies iterate in bf16. A step's length is far less noisy, and counts three times."""
_MUON_SMALLEST_GRADIENT = 1e-3
"""Copies of Muon guard against a zero norm in different ways, which smaller gradients show."""


class Outcome(NamedTuple):
    distance: float
    """The largest distance between the moves of a step, relative to the original's move."""
    passes: bool
    score: float
    """Falls as any step comes nearer, which guides a search. It is 0 if all steps are equal."""
    optimizer: Optimizer | None = None


FAILED = Outcome(math.inf, False, math.inf)


def replay(
    name: str, probes: Sequence[Probe], links: Sequence[Links], give_up_at: float = math.inf
) -> Outcome:
    """Try the class `name` with these links for each probe. It stops at a score of `give_up_at`."""
    weights = [probe.weights[0].clone() for probe in probes]
    try:
        groups = [
            {"params": [weight], **_rule_options(probe_links, probe)}
            for probe, probe_links, weight in zip(probes, links, weights, strict=True)
        ]
        common = set.intersection(*map(set, groups)) - {"params"}
        arguments = {key: groups[0][key] for key in common}
        # The torch back end needs no compiling, and gives the results of the others.
        optimizer = find_optimizer(name)(groups, **arguments, backend="torch")
        # Muon iterates in fp32 here, so that only the original's rounding is in the distance.
        with mock.patch.object(iteration, "iteration_dtype", lambda _: torch.float32):
            return _take_steps(optimizer, probes, links, give_up_at)
    except (TypeError, ValueError, LookupError):  # our class does not take these options
        return FAILED


def _rule_options(links: Links, probe: Probe) -> dict[str, Any]:
    """The options that decide the updates. torch's switches, such as `fused`, are left out."""
    options = options_of(links, probe.group | {"lr": probe.rates[0]})
    return {key: value for key, value in options.items() if key not in DEFAULTS}


def _take_steps(
    optimizer: Optimizer, probes: Sequence[Probe], links: Sequence[Links], give_up_at: float
) -> Outcome:
    if hasattr(optimizer, "train"):
        optimizer.train()
    groups = optimizer.param_groups
    weights = [group["params"][0] for group in groups]
    distance, passes, score = 0.0, True, 0.0
    for number, step in enumerate(probes[0].steps):
        for probe, probe_links, group, weight in zip(probes, links, groups, weights, strict=True):
            if "lr" in probe_links:
                group["lr"] = value_of(probe_links["lr"], probe.group | {"lr": probe.rates[number]})
            weight.grad = gradient(weight.shape, number, step.gradient_size)
        before = [weight.clone() for weight in weights]
        optimizer.step()
        for probe, group, old, new in zip(probes, groups, before, weights, strict=True):
            is_muon = group.get("algorithm") in ("muon", "normuon")
            if is_muon and step.gradient_size < _MUON_SMALLEST_GRADIENT:
                continue
            their_old, their_new = probe.weights[number : number + 2]
            for error in _errors(new - old, their_old, their_new, is_muon):
                distance = max(distance, error.of_theirs)
                passes &= error.of_theirs <= _tolerance(probe, group, is_muon)
                score += math.log(max(1, error.of_shorter / _EXACT))
        if score >= give_up_at:
            return FAILED
    # The moments tell the betas apart more sharply than the steps do, and above all Lion's. They
    # only guide the search, since a class may keep them in another form.
    for probe, weight in zip(probes, weights, strict=True):
        for match in counterparts(optimizer.state[weight], probe).values():
            if match:
                score += _MOMENT_WEIGHT * math.log(max(1, match.distance / _EXACT))
    return Outcome(distance, passes, score, optimizer) if score < give_up_at else FAILED


class _Error(NamedTuple):
    """The distance between two moves, as a share of the original's and of the shorter one.

    A search goes by the second. By the first, no move at all would be better than a long one.
    """

    of_theirs: float
    of_shorter: float


def _share(error: float, size: float) -> float:
    if not error:
        return 0.0
    share = error / size if size else math.inf
    return share if share < _HUGE else _HUGE  # also in place of NaN


def _errors(ours: Tensor, before: Tensor, after: Tensor, is_muon: bool) -> list[_Error]:
    """How far our move is from the original's: for the small weights, and for the large ones."""
    theirs = after - before
    rounding = _ROUNDING * torch.maximum(before.abs(), after.abs())
    excess = ((ours - theirs).abs() - rounding).clamp_(min=0).view(-1, 2)
    # Where Lion's blend is next to zero, either sign is right. So the worst element is spared.
    excess = excess.double().sort(0).values[:-1]
    their_sizes = theirs.view(-1, 2).double().norm(dim=0).tolist()
    our_sizes = ours.view(-1, 2).double().norm(dim=0).tolist()
    errors: list[_Error] = []
    for error, their_size, our_size in zip(
        excess.norm(dim=0).tolist(), their_sizes, our_sizes, strict=True
    ):
        has_small_weights = not errors  # on the large ones, decay hides a step's length
        if is_muon and has_small_weights and error:
            error = max(error, 3 * abs(our_size - their_size))
        shorter = min(their_size, our_size)
        errors.append(_Error(_share(error, their_size or our_size), _share(error, shorter)))
    return errors


def _tolerance(probe: Probe, group: dict[str, Any], is_muon: bool) -> float:
    size = probe.weights[0].numel()
    state = [x for x in probe.state.values() if isinstance(x, Tensor) and 2 * x.numel() >= size]
    narrowest = min((tensor.itemsize for tensor in state), default=4)
    tolerance = _TOLERANCE_BY_STATE_BYTES.get(narrowest, _TOLERANCE)
    if is_muon:
        tolerance = max(tolerance, _MUON_TOLERANCE)
    if "clip_threshold" in group:
        tolerance = max(tolerance, _ADAFACTOR_TOLERANCE)
    # Some copies decay the weight after the update, and so shrink the update by the same share.
    decay = float(group["lr"] or 0) * float(group.get("weight_decay", 0))
    return tolerance + min(1.5 * decay, 0.01)
