"""The trial finds the rule of a trainer's own class, and refuses what takes other steps.

The oracle is always the class itself, on a network's real gradients.
"""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from support import copies
from support.common import assert_close_weights, assert_same_bits, make_weights, train
from support.real_gradients import Network, fit, largest_drift
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import leanstep
from leanstep import replace_optimizers


def naming(kind, rule=""):
    return replace_optimizers(replace=[f"{kind.__module__}.{kind.__name__}{rule and '='}{rule}"])


def two_groups(network):
    matrices = [param for param in network.parameters() if param.dim() > 1]
    others = [param for param in network.parameters() if param.dim() <= 1]
    return [{"params": iter(matrices)}, {"params": others, "lr": 0.002}]


def follow(theirs, stock, ours, optimizer, steps, start=0):
    """Give both the same gradients and the same schedule."""
    for step in range(start, start + steps):
        theirs.zero_grad()
        theirs(step).backward()
        for weight, leader in zip(ours.parameters(), theirs.parameters(), strict=True):
            weight.grad = leader.grad.clone()
        for own in (stock, optimizer):
            own.param_groups[0]["lr"] = own.param_groups[0].get("lr", 0) * 0.9
            own.step()


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (copies.OddAdamW, leanstep.AdamW),
        (copies.AttributeAdam, leanstep.Adam),
        (copies.FoldedAdamW, leanstep.AdamW),
        (copies.OwnLion, leanstep.Lion),
        (copies.OwnSGD, leanstep.SGD),
    ],
)
def test_a_copy_is_replaced_without_a_name_and_its_checkpoint_loads(kind, rule):
    theirs, ours = Network(), Network()
    stock = kind(two_groups(theirs))
    with naming(kind):
        optimizer = kind(two_groups(ours))
        follow(theirs, stock, ours, optimizer, 10)
        assert isinstance(optimizer, rule) and isinstance(optimizer, kind)
        assert largest_drift(ours, theirs) < 1e-3
        optimizer = kind(two_groups(ours := copy.deepcopy(theirs)))
    optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    follow(theirs, stock, ours, optimizer, 10, 10)
    assert largest_drift(ours, theirs) < 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_random_options_are_found(seed):
    draw = random.Random(seed)
    options = {
        "lr": draw.choice([1e-5, 1e-3, 0.01]),
        "slow": draw.choice([0.95, 0.98, 0.999]),
        "shrink": draw.choice([0.0, 0.01, 0.1, 0.6]),
        "fast": draw.choice([0.0, 0.5, 0.9]),
        "floor": draw.choice([1e-8, 1e-6, 1e-3]),
    }
    with naming(copies.OddAdamW):
        group = copies.OddAdamW(make_weights(), **options).param_groups[0]
    found = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    assert found == tuple(options[key] for key in ("lr", "fast", "slow", "floor", "shrink"))


def hidden_and_other(network):
    hidden = [network.hidden.weight]
    return hidden, [param for param in network.parameters() if param is not hidden[0]]


def test_a_muon_with_two_lists_is_divided_as_it_divides_itself():
    def build(network):
        hidden, other = hidden_and_other(network)
        return copies.TwoListMuon(lr=0.01, wd=0.3, muon_params=hidden, adamw_params=other)

    theirs, ours = Network(), Network()
    stock = build(theirs)
    with naming(copies.TwoListMuon):
        follow(theirs, stock, ours, optimizer := build(ours), 10)
        resumed = build(again := copy.deepcopy(theirs))
    algorithms = [group.get("algorithm") for group in optimizer.param_groups]
    assert algorithms == ["muon", "adamw"] and largest_drift(ours, theirs) < 0.05
    resumed.load_state_dict(copy.deepcopy(stock.state_dict()))  # whose momentum is a sum
    again, resumed = copy.deepcopy((again, resumed))
    follow(theirs, stock, again, resumed, 10, 10)
    assert largest_drift(again, theirs) < 0.015


@pytest.mark.parametrize("rule", ["", "muon", "Muon"])
def test_a_copy_of_the_public_muon_takes_steps_of_its_length(rule):
    shapes = [(256, 256), (96, 32), (32, 96)]
    start = make_weights(shapes)
    stock = train(copies.MatrixMuon(theirs := make_weights(shapes)), 5)
    with naming(copies.MatrixMuon, rule):
        optimizer = train(copies.MatrixMuon(ours := make_weights(shapes)), 5)
    for own in (stock, optimizer):
        own.zero_grad()
        own.step()  # it goes on by its momentum
    for weight, expected, first in zip(ours, theirs, start, strict=True):
        assert (weight - expected).norm() < 0.04 * (expected - first).norm()


class Overshooting(copies.OddAdamW):
    def update(self, param, grad, state, group):
        super().update(param, grad, state, group | {"lr": 1.01 * group["lr"]})


class Clipping(copies.OddAdamW):
    def update(self, param, grad, state, group):
        super().update(param, grad.clamp(-5, 5), state, group)


class EpsUnderTheRoot(copies.FoldedAdamW):
    def update(self, param, grad, state, group):
        copies.adam_direction(grad, state, *group["betas"], 0.0)
        first = state["mean"] / (1 - group["betas"][0] ** state["t"])
        second = state["square"] / (1 - group["betas"][1] ** state["t"])
        param.sub_(group["lr"] * first / (second + group["eps"]).sqrt())


class FasterIfMarked(copies.OddAdamW):
    def update(self, param, grad, state, group):
        super().update(param, grad, state, group | {"lr": getattr(param, "boost", 1) * group["lr"]})


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (Overshooting, "adamw"),
        pytest.param(Clipping, "adamw", marks=pytest.mark.slow),
        pytest.param(EpsUnderTheRoot, "adamw", marks=pytest.mark.slow),
        (FasterIfMarked, "adamw"),
        (torch.optim.Adadelta, ""),
    ],
)
def test_other_steps_are_refused_with_the_class_and_the_distance(kind, rule):
    weights = make_weights([(8, 8)] * 3)
    weights[1].boost = 3
    with (
        naming(kind, rule),
        pytest.raises(ValueError, match=rf"{kind.__name__}.* \d+\.\d%") as error,
    ):
        kind(weights)
    assert "replace=" not in str(error.value)


def test_a_wrong_name_is_refused_and_the_right_one_advised():
    with (
        naming(copies.OwnLion, "adamw"),
        pytest.raises(
            ValueError, match=r'rule of Lion, which replace=\["support.copies.OwnLion"\]'
        ),
    ):
        copies.OwnLion(make_weights())


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(copies.OwnSGD, "steps of leanstep's SGD.*replace="), (torch.optim.Adadelta, "none of")],
)
def test_an_unnamed_class_is_stopped_and_only_what_has_passed_is_advised(kind, advice):
    weights = make_weights()
    with replace_optimizers(), pytest.raises(ValueError, match=advice):
        train(kind(weights), 1)
    assert_same_bits(weights, make_weights())


def test_a_patched_class_is_noticed(monkeypatch):
    step = torch.optim.AdamW.step

    def twice(self):
        step(self)
        step(self)

    monkeypatch.setattr(torch.optim.AdamW, "step", twice)
    with replace_optimizers(), pytest.raises(ValueError, match=r"torch.optim.adamw.AdamW.*%"):
        torch.optim.AdamW(make_weights())


def test_a_class_that_is_patched_after_the_trial_is_noticed(monkeypatch):
    with replace_optimizers():
        optimizer = torch.optim.AdamW(make_weights())
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)
    with pytest.raises(ValueError, match="has patched the step"):
        train(optimizer, 1)


class NeedsItsKernel(copies.OwnSGD):
    def update(self, *_):
        raise RuntimeError("no kernel for this device")


class BySize(copies.OwnSGD):
    def __init__(self, params):
        super().__init__(
            [{"params": [x for x in params if (x.numel() > 999) == y]} for y in (0, 1)]
        )


class Averaging(copies.OwnSGD):
    def update(self, param, grad, state, group):
        torch.distributed.all_reduce(grad)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(NeedsItsKernel, "no kernel"), (BySize, "by their sizes"), (Averaging, "other ranks")],
)
def test_an_unknown_class_that_cannot_be_tried_is_refused(kind, reason):
    with naming(kind, "sgd"), pytest.raises(ValueError, match=f"cannot be tried.*{reason}"):
        kind(make_weights([(64, 64), (4,)]))


def test_a_known_class_that_cannot_be_tried_is_trusted(said):
    with replace_optimizers():
        optimizer = torch.optim.AdamW(make_weights(), capturable=True)  # which needs a GPU
    assert isinstance(optimizer, leanstep.AdamW) and "is trusted" in said()[0]


class Noisy(copies.OwnSGD):
    def __init__(self, params):
        super().__init__(params)
        self.token = torch.rand(()).item() + random.random()

    def update(self, *args):
        print("stepping", torch.rand(1), random.random(), np.random.rand())
        warnings.warn("stepping", stacklevel=1)
        super().update(*args)


@pytest.mark.filterwarnings("error")
def test_the_trial_changes_nothing_that_the_script_can_see(capsys):
    def run():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        model, stepped = nn.Linear(8, 8), []
        with register_optimizer_step_post_hook(lambda *args: stepped.append(args)):
            optimizer = Noisy(model.parameters())
        draws = random.random(), np.random.rand(), torch.rand(1).item(), optimizer.token
        seen = [param.tolist() for param in model.parameters()], model.weight.grad, stepped
        return draws, seen, len(optimizer.state), capsys.readouterr().out

    expected = run()
    with naming(Noisy):
        assert run() == expected


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")]
)
def test_the_scripts_modes_do_not_reach_the_trial(mode):
    weights = make_weights([(32, 16)])
    with naming(copies.MatrixMuon), mode():
        assert isinstance(copies.MatrixMuon(weights), leanstep.Muon)


def test_an_optimizer_for_each_weight_is_not_tried_for_each(monkeypatch):
    steps = []
    update = copies.OwnSGD.update
    monkeypatch.setattr(copies.OwnSGD, "update", lambda *args: steps.append(1) or update(*args))
    with naming(copies.OwnSGD):
        for number, weight in enumerate(make_weights([(4, 4)] * 20)):
            assert copies.OwnSGD([weight], lr=1 / (number + 1)).param_groups[0]["momentum"] == 0.8
    assert len(steps) < 40


class OfModel(copies.OwnLion):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.model = model


def test_a_class_that_takes_the_model():
    with naming(OfModel):
        optimizer = OfModel(model := Network())
    assert optimizer.model is model
    theirs = Network()
    fit(theirs, OfModel(theirs), 5, follower=optimizer)
    assert largest_drift(model, theirs) < 1e-3


class Penalized(copies.OddAdamW):
    def update(self, param, grad, state, group):
        super().update(param, grad + group["shrink"] * param, state, group | {"shrink": 0.0})


class DecayWithoutRate(copies.OddAdamW):
    def update(self, param, grad, state, group):
        param.mul_(1 - group["shrink"])
        super().update(param, grad, state, group | {"shrink": 0.0})


def with_later_decay(kind):
    optimizer = train(kind(make_weights(), shrink=0.0), 2)
    optimizer.param_groups[0]["shrink"] = 0.5
    return train(optimizer, 2, 2)


@pytest.mark.parametrize("kind", [copies.OddAdamW, Penalized])
def test_a_decay_that_begins_at_zero_has_the_classs_meaning(kind):
    expected = with_later_decay(kind)
    with naming(kind):
        assert_close_weights(with_later_decay(kind), expected)


def test_a_decay_of_another_kind_may_only_stay_at_zero():
    with naming(DecayWithoutRate), pytest.raises(ValueError, match="changed 'shrink'"):
        with_later_decay(DecayWithoutRate)


class Zeroing(copies.OwnSGD):
    def update(self, param, grad, state, group):
        super().update(param, grad, state, group)
        grad.zero_()


class Freeing(copies.OwnSGD):
    def update(self, param, grad, state, group):
        super().update(param, grad, state, group)
        param.grad = None


class Halving(copies.OwnSGD):
    def zero_grad(self):
        for param in self.param_groups[0]["params"]:
            param.grad.mul_(0.5)


@pytest.mark.parametrize("kind", [Zeroing, Freeing, Halving])
def test_gradients_are_cleared_as_the_class_clears_them(kind):
    def script():
        optimizer = kind((network := Network()).parameters())
        for step in range(3):
            network(step).backward()
            optimizer.step()
            if kind is Halving:
                optimizer.zero_grad()
        assert (network.gain.grad is None) == (kind is Freeing)
        return optimizer

    expected = script()
    with naming(kind):
        assert_close_weights(script(), expected)


class WithAttributes(copies.OwnSGD):
    is_paused = False

    def __init__(self, params):
        super().__init__(params)
        self.scale, self.count, self.memory = 1.0, 0, "any note"

    def update(self, param, grad, state, group):
        self.count += 1
        if not self.is_paused:
            super().update(param, self.scale * grad, state, group)


def test_attributes_that_a_step_uses_cannot_go_their_own_way():
    with naming(WithAttributes):
        optimizer = train(WithAttributes(make_weights()), 1)
    assert (optimizer.scale, optimizer.memory) == (1.0, "any note")
    optimizer.scale, optimizer.memory = 1, "another"
    for name in ("scale", "is_paused"):
        with pytest.raises(ValueError, match=f"changed the attribute '{name}'"):
            setattr(optimizer, name, 2)
    with pytest.raises(ValueError, match="uses the attribute 'count'"):
        print(optimizer.count)


class Guarded(copies.OwnSGD):
    def update(self, param, grad, state, group):
        if grad.isfinite().all():
            super().update(param, grad, state, group)


def test_a_class_that_guards_against_nan_needs_our_guard():
    with naming(Guarded), pytest.raises(ValueError, match="skip_nonfinite=True"):
        Guarded(make_weights())
    with replace_optimizers(replace=f"{__name__}.Guarded", skip_nonfinite=True):
        train(Guarded(weights := make_weights()), 1, scale=torch.nan)
    assert_same_bits(weights, make_weights())
