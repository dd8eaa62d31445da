"""What leanstep saved, leanstep loads; and going back to torch leaves no trace."""

import collections
import copy
import enum
import io
import warnings

import numpy as np
import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    RULES,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    decoded,
    each_rule,
    make_weights,
    plain_and_lean,
    train,
    unchanged,
    weights_of,
)

import leanstep


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Format(str, enum.Enum):
    SMALL = "int8"


def test_no_object_of_the_callers_is_kept():
    config = collections.UserList  # a sequence of a class of its own, as Hydra's are
    options = {
        "betas": config([0.9, 0.95]),
        "moments": config([Format.SMALL, "int8"]),
        "lr": np.float64(0.01),
        "master_bits": np.int64(24),
        "max_grad_value": config([-1, np.float32(1)]),
        "accum_dtype": "bfloat16",
    }
    group = {
        "params": make_weights(dtype=torch.bfloat16),
        "tags": collections.UserDict(a=config([1])),
    }
    optimizer = train(leanstep.AdamW([group], **options), 2)
    for kept in (optimizer.defaults, optimizer.param_groups[0]):
        assert (kept["betas"], kept["accum_dtype"]) == ((0.9, 0.95), torch.bfloat16)
        options = {key: x for key, x in kept.items() if key != "tags"}
        assert_same_bits(through_a_file(options), options)
    # The loop's own keys stay its own objects, until they are saved.
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["tags"] == {"a": (1,)}
    plain = {"betas": (0.9, 0.95), "lr": 0.01, "max_grad_value": 1.0}
    assert_same_run(optimizer, train(build_stored("AdamW", LEAN, "auto", **plain), 2))

    group.update(lr=np.float32(0.5), betas=config([0.5, 0.5]))  # as a schedule might
    assert through_a_file(train(optimizer, 1).state_dict())["param_groups"][0]["betas"] == (
        0.5,
        0.5,
    )


@each_rule
@pytest.mark.parametrize(
    "key", ["momentum", "weight_decay_end", "eps", "warmup_steps", "lr_ratios"]
)
def test_keys_that_a_loop_wrote_into_a_group_load_again(rule, key):
    source, target = (train(build(rule, make_weights()), steps) for steps in (2, 0))
    source.param_groups[0][key] = 0.5
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_same_bits(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("saver", "loader"), [(a, b) for a in RULES[1:] for b in RULES[1:] if a != b]
)
def test_another_classes_checkpoint_is_still_refused(saver, loader):
    optimizer = build(loader, make_weights())
    with (
        unchanged(optimizer),
        pytest.raises(ValueError, match=r"no option|is missing|whose rule is not"),
    ):
        optimizer.load_state_dict(train(build(saver, make_weights()), 1).state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_an_fp32_checkpoint_loads_after_a_trainer_cast_it(dtype):
    saved = copy.deepcopy(train(leanstep.AdamW(make_weights()), 2).state_dict())
    cast = saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].to(dtype)
    (target := leanstep.AdamW(make_weights())).load_state_dict(saved)
    assert_same_bits(decoded(target, "exp_avg"), cast.float())


def test_a_load_names_each_own_option_that_it_overrides():
    options = {"max_grad_norm": 1.0, "accum_dtype": torch.float32, "lr_ratio": [1.0, 1.0]}
    optimizer, saved = (
        leanstep.AdamW(make_weights(), **options),
        leanstep.AdamW(make_weights(), lr=0.5).state_dict(),
    )
    with pytest.warns(
        UserWarning, match="max_grad_norm=None, not 1.0; accum_dtype=None, not torch.float32. To"
    ):
        optimizer.load_state_dict(saved)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.load_state_dict(saved)


@plain_and_lean
def test_named_parameters_load_by_name(storage):
    def named(names, weights, ratios):
        return leanstep.AdamW(
            list(zip(names, weights, strict=True)), lr_ratio=ratios, **storage.options
        )

    source = train(named("ab", make_weights([MATRIX] * 2, storage.dtype), [1.0, 0.5]), 2)
    a, b = weights_of(source)
    target = named("ba", clones([b, a]), [0.5, 1.0])
    target.load_state_dict(source.state_dict())
    assert target.param_groups[0]["param_names"] == ["b", "a"]
    for new, old in zip(weights_of(target), [b, a], strict=True):
        new.grad = old.grad
    target.step(), source.step()
    assert_same_bits(
        list(map(target.master_weight, weights_of(target))), list(map(source.master_weight, [b, a]))
    )

    named(["module.a", "module.b"], clones([a, b]), 1.0).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="'b' has another place"):
        named("bc", clones([a, b]), 1.0).load_state_dict(source.state_dict())  # renumbered
    shuffled = named("bac", clones([b, a, a]), 1.0).state_dict()
    with pytest.raises(ValueError, match=r"'a' has another place.*delete its 'param_names'"):
        named("abd", clones([a, b, a]), 1.0).load_state_dict(shuffled)


def test_a_name_in_another_group_is_refused():
    def grouped(names):
        pairs = zip(names, make_weights([MATRIX] * 2), strict=True)
        return leanstep.AdamW([{"params": [pair]} for pair in pairs])

    with pytest.raises(ValueError, match="'b' is in group 0, but was saved in another"):
        grouped("ba").load_state_dict(grouped("ab").state_dict())


@pytest.mark.parametrize("rule", [*RULES, "QAdam"])
def test_defaults_build_an_equal_optimizer(rule):
    first = build_stored(rule, LEAN, "auto", lr=0.5, max_grad_norm=1.0)
    assert_same_bits(
        type(first)(weights_of(first), **first.defaults).param_groups, first.param_groups
    )


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("AdamW", {"fused": True}),
        ("Adam", {"foreach": False}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {}),
    ],
)
def test_through_leanstep_and_back_leaves_no_trace(rule, options):
    theirs = train(getattr(torch.optim, rule)(make_weights(), **options), 2)
    theirs.param_groups[0]["initial_lr"] = 0.5
    ours = getattr(leanstep, rule)(make_weights(dtype=torch.bfloat16))
    ours.load_state_dict(theirs.state_dict())
    assert_same_bits(ours.export_state_dict(), theirs.state_dict())


def test_export_says_which_options_torch_will_not_follow():
    optimizer = leanstep.AdamW(make_weights(), max_grad_norm=1.0, ema_decay=0.9, seed=3)
    with pytest.warns(UserWarning, match="have no ema_decay, max_grad_norm, so"):
        optimizer.export_state_dict()


CONTINUED = {("Adam", "AdamW"), ("AdamW", "Adam"), ("AdamW", "QAdam"), ("Adam", "QAdam")}
CLASSES = ["Adam", "AdamW", "StableAdamW", "Lamb", "Lion", "AdEMAMix", "QAdam", "SGD", "Prodigy"]


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("saver", CLASSES)
def test_no_class_takes_another_rules_checkpoint(saver, exported):
    source = train(build(saver, make_weights()), 2)
    saved = source.export_state_dict() if exported else source.state_dict()
    saver = "AdamW" if exported and saver == "QAdam" else saver
    for loader in CLASSES:
        is_other = loader != saver and (saver, loader) not in CONTINUED
        if is_other and (not exported or saver == "StableAdamW"):
            optimizer = build(loader, make_weights())
            with unchanged(optimizer), pytest.raises(ValueError):
                optimizer.load_state_dict(saved)
        elif not is_other:
            (optimizer := build(loader, make_weights())).load_state_dict(saved)
            assert len(optimizer.state) == 2


def test_names_that_have_moved_up_are_refused():
    def named(names):
        return leanstep.AdamW(list(zip(names, make_weights([(4,)] * 3), strict=True)))

    optimizer = named("xyz")
    with unchanged(optimizer), pytest.raises(ValueError, match="'x' has another place"):
        optimizer.load_state_dict(train(named("axy"), 1).state_dict())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, leanstep.AdamW])
def test_export_keeps_the_rates_of_layer_decay(kind):
    def groups(weights, **options):
        return [{"params": [x], **options} for x in weights]

    ours = leanstep.AdamW(groups(make_weights()), lr=0.1)
    ours.param_groups[0]["lr_ratio"], ours.param_groups[1]["lr_ratio"] = 0.0625, 0.5
    train(ours, 2)
    ratio = {"lr_ratio": 0.5} if kind is leanstep.AdamW else {}
    theirs = kind(groups(clones(weights_of(ours)), **ratio))
    theirs.load_state_dict(ours.export_state_dict())
    assert [group["lr"] for group in theirs.param_groups] == [0.00625, 0.05]
    torch.testing.assert_close(*(weights_of(train(x, 2, start=2)) for x in (theirs, ours)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr_ratio": [1, 0.5]}, "differs between its parameters"),
        ({"lr_ratio": 0.5}, "scheduler's next step"),
        ({"cautious_decay": True}, "no cautious_decay"),
        ({"bias_correction": False}, "no bias_correction"),
        ({"rescale_grad": 0.5}, "no rescale_grad"),
        ({"lazy": True}, "no lazy"),
    ],
    ids=str,
)
def test_export_refuses_a_rule_that_torch_would_not_follow(options, cause):
    optimizer = leanstep.AdamW(make_weights(), **options)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match=cause):
        optimizer.export_state_dict()
