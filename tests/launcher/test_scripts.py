"""A script that gets our optimizer goes on using it as it would its own."""

import collections
import copy
import inspect
import io
import itertools
import pickle
import weakref
from typing import Generic, TypeVar

import numpy as np
import pytest
import torch
from support import copies
from support.common import (
    assert_close_weights,
    assert_same_run,
    make_weights,
    needs_torchs_muon,
    set_gradients,
    train,
)
from support.ranks import on_ranks
from support.references import reference
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import leanstep
from leanstep import replace_optimizers

OWN_CLASSES = ["support.copies.OwnLion", "support.copies.OddAdamW"]


def assert_same_as_plain(script, **options):
    expected = script()
    with replace_optimizers(replace=OWN_CLASSES, **options):
        optimizer = script()
    assert isinstance(optimizer, leanstep.Optimizer)
    assert_close_weights(optimizer, expected)
    return optimizer


@pytest.mark.parametrize(
    "make", [np.float64, np.float32, torch.tensor, lambda x: torch.tensor([x])]
)
def test_a_rate_of_any_type(make):
    def script():
        optimizer = train(Adam(make_weights(), lr=(rate := make(2e-2))), 2)
        if isinstance(rate, torch.Tensor):
            rate.mul_(3)  # the script's own tensor is the one in the group
        return train(optimizer, 2, 2)

    assert_same_as_plain(script)


@pytest.mark.parametrize(
    "hold",
    [
        collections.deque,
        lambda weights: dict.fromkeys(weights).keys(),
        lambda weights: dict(zip("abcdefgh", weights, strict=False)).items(),
    ],
)
def test_parameters_in_any_container(hold):
    assert_same_as_plain(lambda: train(AdamW(hold(make_weights())), 2))


def test_a_parameter_that_is_listed_twice_is_named_as_the_cause():
    with replace_optimizers(), pytest.warns(UserWarning), pytest.raises(ValueError, match="twice"):
        AdamW(2 * make_weights())


def test_a_class_that_stays_gets_its_iterators():
    class Scheduled(torch.optim.Optimizer):
        def __init__(self, params, rates):
            super().__init__(params, {"lr": next(rates)})

    with replace_optimizers():
        Scheduled(iter(make_weights()), rates := itertools.islice(itertools.count(), 9))
    assert next(rates) == 1


def test_the_scripts_own_objects_stay_its_own():
    history, counts = [], collections.Counter()
    with replace_optimizers():
        optimizer = AdamW([{"params": make_weights(), "history": history, "counts": counts}])
    optimizer.skipped_steps, optimizer.memory = 3, "its own"
    group = train(optimizer, 1).param_groups[0]
    assert group["history"] is history and group["counts"] is counts
    assert (optimizer.skipped_steps, optimizer.memory) == (3, "its own")


SCRIPTS_KEYS = {
    "lr_ratio": 0.25,
    "max_grad_norm": 1e-9,
    "ema_decay": "slow",
    "loss_scale": 128.0,
    "bias_correction": False,
    "nesterov": True,
    "weight_decai": 3,
    "moments": ["of a script"],
}


@pytest.mark.parametrize("when", ["given", "set later", "in a later group"])
def test_the_scripts_keys_are_its_own(when):
    def build():
        weights = make_weights()
        if when == "given":
            return AdamW([{"params": weights, **SCRIPTS_KEYS}])
        if when == "set later":
            optimizer = AdamW(weights)
            optimizer.param_groups[0].update(SCRIPTS_KEYS)
            return optimizer
        optimizer = AdamW(weights[:1])
        optimizer.add_param_group({"params": weights[1:], **SCRIPTS_KEYS})
        return optimizer

    def script():
        optimizer = build()
        for step in range(4):
            group = optimizer.param_groups[-1]
            group["lr"] = 0.1 * group["lr_ratio"]
            group["lr_ratio"] /= 2
            train(optimizer, 1, step)
        saved = copy.deepcopy(optimizer.state_dict())
        group["lr_ratio"] = 7
        optimizer.load_state_dict(saved)
        expected = SCRIPTS_KEYS | {"lr_ratio": 0.25 / 16}
        for own in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
            assert expected.items() <= own.param_groups[-1].items()
        return train(pickle.loads(pickle.dumps(optimizer)), 2, 4)

    assert_same_as_plain(script)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_key_that_the_script_has_not_set_is_absent(is_copied):
    def script():
        optimizer = AdamW(make_weights())
        if is_copied:
            optimizer = copy.deepcopy(optimizer)
        for step in range(2):
            group = optimizer.param_groups[0]
            assert group.keys().isdisjoint({"max_grad_norm", "ema_decay", "seed", "lazy"})
            assert isinstance(optimizer, AdamW)
            group["lr"] = 0.1 * group.setdefault("lr_ratio", 0.25) * group.get("rescale_grad", 2)
            train(optimizer, 1, step)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.param_groups[0]["seed"] = 0  # which is our value too
        assert train(optimizer, 1, 2).param_groups[0]["seed"] == 0
        return optimizer

    assert_same_as_plain(script)


def test_the_scripts_keys_stay_its_own_in_its_earlier_checkpoint():
    def build():
        return AdamW([{"params": make_weights(), "lr_ratio": 0.25}], lr=0.1)

    saved = train(build(), 2).state_dict()

    def script():
        (optimizer := build()).load_state_dict(copy.deepcopy(saved))
        return train(optimizer, 2, 2)

    assert assert_same_as_plain(script).param_groups[0]["lr_ratio"] == 0.25


def test_the_scripts_key_and_the_users_option_may_have_one_name():
    weight = torch.zeros(1, requires_grad=True)
    with replace_optimizers(lr_ratio=3.0, step_in_backward=True):
        optimizer = SGD([{"params": [weight], "lr_ratio": 0.5}], lr=1.0)
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
    assert (weight.item(), optimizer.param_groups[0]["lr_ratio"]) == (-6, 0.5)


def test_our_context_managers_do_not_see_the_scripts_keys():
    with replace_optimizers():
        optimizer = AdamW([{"params": (weights := make_weights()), "seed": "the script's"}])
    with train(optimizer, 1).decoded_state(weights[0]) as state:
        assert optimizer.param_groups[0]["seed"] == "the script's"
        state["exp_avg"].fill_(2)
    assert (optimizer.state[weights[0]]["exp_avg"] == 2).all()
    with pytest.raises(RuntimeError, match="cannot step inside"), optimizer.parked():
        optimizer.step()
    optimizer.step()


def test_a_wrapper_that_steps_one_group_at_a_time():
    """DeepSpeed does that."""

    def script():
        first, *others = make_weights()
        optimizer = AdamW([{"params": [first]}, {"params": others, "lr_ratio": 0.1}], lr=0.1)
        groups = optimizer.param_groups
        for step in range(3):
            set_gradients(optimizer, step)
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
            optimizer.param_groups = groups
        return optimizer

    assert assert_same_as_plain(script).param_groups[1]["lr_ratio"] == 0.1


def test_the_scripts_own_dicts_are_the_groups():
    def script():
        groups = [{"params": make_weights()}]
        optimizer = AdamW(groups)
        groups[0]["lr"] = 0.3
        return train(optimizer, 2)

    assert_same_as_plain(script)


def test_an_edit_under_the_classs_own_name_is_followed():
    def script():
        optimizer = train(copies.OwnLion(make_weights()), 2)
        optimizer.param_groups[0].update(wd=5.0, blend=0.1, weight_decay=99.0)
        return train(optimizer, 2, 2)

    assert_same_as_plain(script)


def test_an_edit_that_cannot_be_followed_is_refused():
    with replace_optimizers(replace=["support.copies.OwnSGD"]):
        optimizer = train(copies.OwnSGD(make_weights()), 1)
    optimizer.param_groups[0]["looks_ahead"] = False
    with pytest.raises(ValueError, match="changed 'looks_ahead'"):
        optimizer.step()


@pytest.mark.parametrize(
    "kind",
    [
        AdamW,
        lambda x: SGD(x, momentum=0.5),
        pytest.param(getattr(torch.optim, "Muon", None), marks=needs_torchs_muon),
    ],
)
def test_a_scheduler_that_cycles_the_momentum(kind):
    def run():
        optimizer = kind(make_weights([(32, 32)]))
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, 8, base_momentum=0.1, max_momentum=0.6)
        for step in range(6):
            train(optimizer, 1, step)
            schedule.step()
        return optimizer.param_groups[0]["params"][0] - make_weights([(32, 32)])[0]

    expected = run()
    with replace_optimizers():
        assert (run() - expected).norm() < 0.04 * expected.norm()


def test_the_type_equals_the_original_and_makes_another():
    adafactor = reference("Adafactor")
    with replace_optimizers():
        optimizer = adafactor(make_weights())
        assert type(optimizer) == adafactor and type(optimizer) in {adafactor}  # noqa: E721
        assert type(optimizer) != AdamW  # noqa: E721
        assert isinstance(type(optimizer)(make_weights()), leanstep.Adafactor)


def test_methods_keep_their_signatures():
    """Accelerate reads them."""
    with replace_optimizers():
        optimizer = AdamW(weights := make_weights())
    for name in ("zero_grad", "step", "state_dict", "load_state_dict", "add_param_group"):
        ours, theirs = (inspect.signature(getattr(x, name)) for x in (optimizer, AdamW(weights)))
        assert ours.parameters.keys() == theirs.parameters.keys()


def test_defaults_can_be_passed_on():
    expected = Adam(make_weights(), lr=0.5).defaults
    with replace_optimizers(moments="int8"):
        old = Adam(make_weights(), lr=0.5)
        assert old.defaults == expected and old.defaults["moments"] == "int8"
        assert Adam(make_weights(), **old.defaults).param_groups[0]["lr"] == 0.5


def test_a_generic_subclass_can_be_defined():
    item = TypeVar("item")
    with replace_optimizers():

        class Typed(torch.optim.Optimizer, Generic[item]):
            pass

        assert Typed[int].__origin__ is Typed


def test_a_bad_argument_raises_the_originals_error():
    with replace_optimizers(), pytest.raises(ValueError, match="Invalid beta parameter at index 0"):
        AdamW(make_weights(), betas=(2.0, 0.9))


def test_an_unpickled_optimizer_of_ours_trains():
    with replace_optimizers():
        torch.save(first := train(AdamW(make_weights()), 2), buffer := io.BytesIO())
    with replace_optimizers():
        loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
        assert type(loaded) is leanstep.AdamW
        assert_same_run(train(loaded, 1, 2), train(first, 1, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", [{}, {"max_grad_norm": 5.0, "seed": 1, "ema_decay": 0.5}])
def test_the_users_options_win_over_a_checkpoint(first):
    with replace_optimizers(**first):
        saved = train(AdamW(make_weights()), 2).state_dict()
    options = {"max_grad_norm": 1.0, "seed": 2, "ema_decay": 0.9, "eps_hat": True}
    with replace_optimizers(**options):
        (resumed := AdamW(make_weights())).load_state_dict(saved)
    assert options.items() <= train(resumed, 1).param_groups[0].items()


def test_prodigy_learns_at_a_rate_that_was_meant_for_adam(said):
    weight = torch.zeros(16, requires_grad=True)
    with replace_optimizers("prodigy"):
        optimizer = AdamW([weight], lr=1e-4, weight_decay=0)
    for step in range(100):
        optimizer.param_groups[0]["lr"] = 1e-4 * min(1, step / 5)
        optimizer.zero_grad()
        (loss := (weight - 1).square().mean()).backward()
        optimizer.step()
    assert loss < 0.01 and any("lr=0.0001 counts as 1" in line for line in said())


def test_skipped_steps_are_told(said):
    with replace_optimizers(skip_nonfinite=True):
        optimizer = AdamW(weights := make_weights())
    for step in range(9):
        set_gradients(optimizer, step)
        if step % 3 == 2:
            weights[0].grad.fill_(torch.nan)
        optimizer.step()
    assert sum("a step was skipped" in line for line in said()) == 1
    del optimizer
    assert said() == ["3 steps were skipped for inf or NaN gradients"]


def test_a_checkpoints_skips_are_not_told_again(said):
    with replace_optimizers(skip_nonfinite=True):
        saved = train(AdamW(make_weights()), 1, scale=torch.nan).state_dict()
        (resumed := AdamW(make_weights())).load_state_dict(saved)
    said()
    assert train(resumed, 2).skipped_steps == 1 and not any("skipped" in x for x in said())


def test_replaced_parameters_are_freed_and_others_can_be_swapped():
    """FSDP2 replaces the parameters of an optimizer that Trainer has built."""
    model = nn.Linear(32, 32)
    with replace_optimizers():
        optimizer = AdamW(model.parameters())
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(32, 32)))
    old = weakref.ref(model.weight)
    model.weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.ones(32, 32))
    assert old() is None


def test_the_handle_and_a_second_call():
    constructor = AdamW.__init__
    replace_optimizers(moments="int8")
    handle = replace_optimizers(seed=4)
    group = AdamW(make_weights()).param_groups[0]
    assert (group["moments"], group["seed"]) == ("fp32", 4)
    with pytest.raises(ValueError, match="nearest is 'moments'"):
        replace_optimizers(moment="int8")
    assert isinstance(AdamW(make_weights()), leanstep.AdamW)
    handle.remove()
    handle.remove()
    assert AdamW.__init__ is constructor and type(AdamW(make_weights())) is AdamW


def test_muon_finds_a_model_from_before_the_call():
    model = nn.Sequential(*(nn.Linear(8 + n, 9 + n) for n in range(4)))
    with replace_optimizers("muon"):
        optimizer = AdamW(model.parameters())
    assert optimizer.routing() != "" and "muon" in [x["algorithm"] for x in optimizer.param_groups]


def train_under_zero():
    def script():
        optimizer = ZeroRedundancyOptimizer(weights := make_weights(), AdamW, lr=0.1)
        for step in range(3):
            optimizer.param_groups[0]["lr"] *= 0.5
            train(optimizer, 1, step)
        return weights, optimizer.optim

    expected, _ = script()
    with replace_optimizers():
        weights, inner = script()
        if torch.distributed.get_rank() == 0:  # the trial must not wait for other ranks
            Adam(make_weights())
    torch.testing.assert_close(weights, expected)
    return isinstance(inner, leanstep.AdamW)


def test_zero_builds_ours():
    assert on_ranks(2, train_under_zero) == [True, True]
