"""Rules that count their steps by group do so as their packages do, whatever the loop does."""

import copy
from dataclasses import dataclass

import pytest
import torch
from support.common import (
    LEAN,
    assert_same_run,
    build,
    build_stored,
    drift,
    gradient,
    in_training,
    make_weights,
    train,
    weights_of,
)
from support.ranks import on_ranks
from support.references import reference
from torch.distributed.optim import ZeroRedundancyOptimizer

import leanstep
from leanstep.rules import Rule, State

COUNTERS = {"AdamWScheduleFree": "k", "StableAdamW": "step"}
SHAPES = [(5, 8), (6,), (7,)]
each_rule = pytest.mark.parametrize("rule", COUNTERS)


def options_of(rule):
    return {"lr": 0.01} | ({"warmup_steps": 12} if rule == "AdamWScheduleFree" else {})


def grouped(kind, rule, **options):
    groups = [{"params": [weight]} for weight in make_weights(SHAPES)]
    return in_training(kind(groups, **options_of(rule), **options))


def counts(optimizer, rule):
    optimizer.state_dict()  # which waits for the device
    return [int(group[COUNTERS[rule]]) for group in optimizer.param_groups]


def uneven(optimizer, steps, start=0):
    """The second tensor has a gradient in every third step, and the last from the ninth on."""
    for step in range(start, start + steps):
        used = weights_of(optimizer)
        used = [x for x, uses in zip(used, (True, step % 3 == 0, step > 7), strict=False) if uses]
        optimizer.zero_grad()
        sum((weight * gradient(weight, step)).sum() for weight in used).backward()
        optimizer.step()
    return optimizer


def assert_like(ours, theirs):
    starts = {weight.shape: weight for weight in make_weights(SHAPES)}
    for own, other in zip(weights_of(ours), weights_of(theirs), strict=True):
        assert drift(own, other, starts[own.shape]) < 1e-3


def pair(rule):
    return [grouped(kind, rule) for kind in (getattr(leanstep, rule), reference(rule))]


@each_rule
def test_groups_that_are_added_and_reordered_keep_their_own_counts(rule):
    runs = pair(rule)
    for optimizer in runs:
        last = optimizer.param_groups.pop()
        uneven(optimizer, 4)
        optimizer.add_param_group({"params": last["params"]})
        optimizer.param_groups.reverse()
        uneven(in_training(optimizer), 10, 4)
    assert counts(runs[0], rule) == counts(runs[1], rule) == [10, 14, 14]
    assert_like(*runs)


@each_rule
def test_a_step_without_gradients_counts_and_so_does_an_edit(rule):
    runs = pair(rule)
    for optimizer in runs:
        uneven(optimizer, 3).zero_grad()
        optimizer.step()
        optimizer.param_groups[1][COUNTERS[rule]] += 20
        uneven(optimizer, 10, 3)
    assert counts(runs[0], rule) == counts(runs[1], rule) == [14, 34, 14]
    assert_like(*runs)


@each_rule
def test_a_step_in_backward_counts_once_for_all_its_buckets(rule, monkeypatch):
    monkeypatch.setattr("leanstep._backward.stepping.share_of_bucket", lambda _: 1.0)
    kind = getattr(leanstep, rule)
    runs = [uneven(grouped(kind, rule, step_in_backward=x), 10) for x in (True, False)]
    assert counts(runs[0], rule) == [10, 10, 10]
    assert_same_run(*runs)


@each_rule
@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"step_in_backward": True}], ids=str)
def test_counting_on_a_device_needs_no_wait(gpu, rule, options):
    optimizer = uneven(grouped(getattr(leanstep, rule), rule, offload=True, **options), 10)
    optimizer.add_param_group({"params": make_weights([(3,)])})
    assert counts(uneven(optimizer, 2), rule) == [12, 12, 12, 2]


@each_rule
def test_resetting_all_state_starts_the_counts_again(rule):
    used, fresh = (build(rule, make_weights(), **options_of(rule)) for _ in "ab")
    train(used, 3).reset_state()
    for weight, first in zip(weights_of(used), make_weights(), strict=True):
        weight.data.copy_(first)
    assert_same_run(train(used, 3), train(fresh, 3))


@each_rule
def test_a_count_that_is_no_number_is_refused(rule):
    optimizer = train(build(rule, make_weights()), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0][COUNTERS[rule]] = "many"
    with pytest.raises((TypeError, ValueError), match=COUNTERS[rule]):
        optimizer.load_state_dict(saved)
    assert counts(optimizer, rule) == [1]


def resumed_under_zero(rule, as_version_3):
    def make():
        kind = getattr(leanstep, rule)
        wrapper = ZeroRedundancyOptimizer(make_weights(SHAPES), kind, **options_of(rule))
        in_training(wrapper.optim)
        return wrapper

    whole, resumed = train(make(), 3), make()
    for rank in range(2):
        whole.consolidate_state_dict(rank)
        if rank == torch.distributed.get_rank():
            saved = copy.deepcopy(whole.state_dict())
    if as_version_3:
        (group,) = saved["param_groups"]
        group["format_version"] = 3
        del group[COUNTERS[rule]]
        for key in group.keys() & {"lr_max", "weight_sum"}:
            number = torch.tensor(group.pop(key), dtype=torch.float64)
            for entry in saved["state"].values():
                entry[key] = number.clone()
    for weight, trained in zip(weights_of(resumed), weights_of(whole), strict=True):
        weight.data.copy_(trained)
    resumed.load_state_dict(saved)
    pairs = zip(*(weights_of(train(x, 3, 3)) for x in (whole, resumed)), strict=True)
    return all(torch.equal(*pair) for pair in pairs), resumed.param_groups[0][COUNTERS[rule]]


@each_rule
@pytest.mark.parametrize("as_version_3", [False, True])
def test_zero_saves_and_loads_the_counts(rule, as_version_3):
    assert on_ranks(2, resumed_under_zero, rule, as_version_3) == [(True, 6)] * 2


def test_stable_adamws_betas_have_both_spellings():
    runs = []
    for kind in (leanstep.StableAdamW, reference("StableAdamW")):
        first, *others = make_weights(SHAPES)
        optimizer = kind([{"params": [first], "beta1": 0.5}, {"params": others}], lr=0.01)
        optimizer.param_groups[1]["beta2"] = 0.7
        runs.append(train(optimizer, 8))
    assert_like(*runs)
    groups = runs[0].param_groups
    assert [group["betas"] for group in groups] == [(0.5, 0.99), (0.9, 0.7)]
    groups[0]["betas"] = (0.6, 0.8)
    train(runs[0], 1)
    assert (groups[0]["beta1"], groups[0]["beta2"]) == (0.6, 0.8)
    groups[0].update(betas=(0.1, 0.8), beta1=0.2)
    with pytest.raises(ValueError, match=r"beta1=0\.2, but betas"):
        runs[0].step()


def test_evaluating_takes_no_memory_on_the_device(gpu):
    runs = [train(build_stored("AdamWScheduleFree", LEAN, "auto", [(64, 512)]), 3) for _ in "ab"]
    paused = runs[0]
    held = paused.memory().device
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    paused.eval()
    assert paused.memory().device == held
    paused.train()
    assert torch.cuda.max_memory_allocated() - before < 2048  # a copy would take 65,536
    paused.eval()
    paused.load_state_dict(copy.deepcopy(paused.state_dict()))
    assert paused.memory().device == held
    assert_same_run(*(train(in_training(x), 2, 3) for x in runs))


COUNT = State("count", per="group")
OF_TENSOR = State("seen", per="tensor")


@dataclass(frozen=True)
class Mistaken(Rule):
    mistake: str
    state = (COUNT, OF_TENSOR)

    def advance(self, step):
        step.state[COUNT] = step.state[OF_TENSOR if self.mistake == "reads" else COUNT] + 1
        if self.mistake == "assigns":
            step.state[OF_TENSOR] = step.state[COUNT]

    def update(self, step):
        if self.mistake == "updates":
            step.state[COUNT] += 1
        return step.weight - step.lr * step.grad


@pytest.mark.parametrize("mistake", ["reads", "assigns", "updates"])
def test_a_rules_mistake_with_state_of_the_group_is_named(mistake):
    class Wrong(leanstep.Optimizer):
        def read_rule(self, group):
            return Mistaken(mistake), {}

    with pytest.raises(ValueError, match=r"Mistaken.*advance"):
        train(Wrong(make_weights(), {"lr": 0.1}, {}), 1)
