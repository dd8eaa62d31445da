"""Stages follow from the traced rule, which belongs to the group."""

from dataclasses import dataclass

import pytest
import torch
from support.common import MATRIX, clones, gradient, make_weights, train, weights_of
from support.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import leanstep
from leanstep._algorithms import lion, sgd
from leanstep._ir.values import sqrt
from leanstep.rules import Moment, Rule

AVERAGE = Moment("average")


@dataclass(frozen=True)
class FunctionRule(Rule):
    function: object
    kept: tuple = (AVERAGE,)

    @property
    def moments(self):
        return self.kept

    def update(self, step):
        return self.function(step)


class ByGroup(leanstep.Optimizer):
    """Each group brings its rule, and the rule's numbers."""

    def __init__(self, params, rule=None, numbers=(), **options):
        own = {"lr": 0.1, "maximize": False, "rule": rule, "numbers": numbers}
        super().__init__(params, own, options)

    def read_rule(self, group):
        return group["rule"], dict(group["numbers"])


def standardized(step):
    """Three rounds: the mean, the deviation around it, and a sum that needs both."""
    size = step.total(step.grad * 0 + 1)
    centred = step.grad - step.total(step.grad) / size
    unit = centred / sqrt(step.total(centred**2) / size)
    average = step.moments[AVERAGE] = 0.5 * step.moments[AVERAGE] + unit
    return step.weight - step.lr * average / (step.total(abs(average)) / size)


def standardized_by_hand(weight, steps):
    weight, average = weight.detach().double(), 0
    for step in range(steps):
        grad = gradient(weight, step)
        average = 0.5 * average + (grad - grad.mean()) / grad.std(correction=0)
        weight = weight - 0.1 * average / average.abs().mean()
    return weight.float()


def test_a_sum_may_use_other_sums(backend):
    (weight,) = make_weights([MATRIX])
    expected = standardized_by_hand(weight, 3)
    train(ByGroup([weight], FunctionRule(standardized), backend=backend), 3)
    torch.testing.assert_close(weight.detach(), expected)


def nested_sums_on_shards():
    mesh, (whole,) = init_device_mesh("cpu", (2,)), make_weights([MATRIX])
    weight = distribute_tensor(whole, mesh, [Shard(0)])
    optimizer = ByGroup([weight], FunctionRule(standardized))
    for step in range(3):
        weight.grad = distribute_tensor(gradient(whole, step), mesh, [Shard(0)])
        optimizer.step()
    return weight.full_tensor().detach()


def test_nested_sums_cover_every_shard():
    expected = standardized_by_hand(*make_weights([MATRIX]), 3)
    torch.testing.assert_close(on_ranks(2, nested_sums_on_shards), [expected] * 2)


def test_groups_may_have_different_rules_and_numbers(backend):
    weights = make_weights([MATRIX] * 4)
    twins = clones(weights)
    rules = [
        (FunctionRule(standardized), {}),
        (sgd.SGDRule(False, True, False, False), {"momentum": 0.5}),
        (lion.LionRule(decays=False), {"beta1": 0.9, "beta2": 0.99}),
        (lion.LionRule(decays=False), {"beta2": 0.5, "beta1": 0.25}),
    ]
    groups = [
        {"params": [w], "rule": r, "numbers": n} for w, (r, n) in zip(weights, rules, strict=True)
    ]
    alone = [
        ByGroup(twins[:1], FunctionRule(standardized)),
        leanstep.SGD(twins[1:2], lr=0.1, momentum=0.5),
        leanstep.Lion(twins[2:3], lr=0.1),
        leanstep.Lion(twins[3:], lr=0.1, betas=(0.25, 0.5)),
    ]
    together = ByGroup(groups, rules[0][0], backend=backend)
    for step in range(3):
        for weight in (*weights, *twins):
            weight.grad = gradient(weight, step)
        for optimizer in (together, *alone):
            optimizer.step()
    torch.testing.assert_close(weights_of(together), twins)


def assigning(result):
    def update(step):
        step.moments[AVERAGE] = step.grad
        return result(step)

    return FunctionRule(update)


MISTAKES = {
    "reads step.'betta'.*gives only 'beta'": assigning(lambda step: step.weight * step["betta"]),
    "new weight, not None": assigning(lambda step: None),
    "new weight, not bool": assigning(lambda step: step.grad > 0),
    "cannot assign to field 'weight'": assigning(lambda step: setattr(step, "weight", step.grad)),
    "never assigns .* 'average'": FunctionRule(lambda step: step.weight - step.moments[AVERAGE]),
    "not among its moments": FunctionRule(assigning(lambda step: step.weight).function, ()),
    "cannot call a moment 'grad'": FunctionRule(None, (Moment("grad"),)),
    "cannot call a moment 'average'": FunctionRule(None, (AVERAGE, Moment("average", True))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_rule_raises_before_anything_changes(message):
    optimizer = ByGroup(make_weights(), MISTAKES[message], {"beta": 0.5})
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        train(optimizer, 1)
    assert not optimizer.state
    torch.testing.assert_close(weights_of(optimizer), make_weights(), rtol=0, atol=0)


def test_a_rule_cannot_take_the_name_of_a_shared_number():
    with pytest.raises(ValueError, match="hyperparameter of its own 'seed'"):
        ByGroup(make_weights(), FunctionRule(standardized), {"seed": 1.0})
