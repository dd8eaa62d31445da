"""No option is accepted and then ignored, and no invalid value is accepted."""

import math

import pytest
import torch
from support.common import (
    MATRIX,
    RULES,
    assert_same_bits,
    assert_same_run,
    build,
    each_rule,
    make_weights,
    train,
    weights_of,
)

import leanstep
from leanstep._options.shared import OPTIONS

OF_EVERY_RULE = {
    "lr": 0.03,
    "weight_decay": 0.3,
    "moments": "int4",
    "master_bits": 24,
    "lr_ratio": 0.5,
    "max_grad_norm": 0.1,
    "max_grad_value": 0.1,
    "rescale_grad": -0.5,
}
OF_ADAM = {"betas": (0.5, 0.6), "eps": 0.1, "bias_correction": False}
OF_ONE_RULE = {
    "AdamW": {**OF_ADAM, "amsgrad": True, "maximize": True},
    "Adam": {**OF_ADAM, "amsgrad": True, "maximize": True},
    "SGD": {"momentum": 0.5, "dampening": 0.5, "nesterov": True, "maximize": True},
    "Lamb": {**OF_ADAM, "max_weight_norm": 1.0},
    "Lion": {"betas": (0.5, 0.6)},
}
OF_THE_OPTIMIZER = {
    "clip_scope": "tensor",
    "loss_scale": 8.0,
    "skip_nonfinite": True,
    "seed": 1,
    "backend": "torch",
}


def masters(optimizer):
    train(train(optimizer, 2), 1, start=2, scale=0.01)
    return [optimizer.master_weight(weight) for weight in weights_of(optimizer)]


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [(rule, *item) for rule in RULES for item in (OF_EVERY_RULE | OF_ONE_RULE[rule]).items()],
)
def test_an_option_acts_on_its_own_group_only(backend, rule, name, value):
    def two_groups(second, **defaults):
        first_weight, second_weight = make_weights([(7,), MATRIX], torch.bfloat16)
        groups = [{"params": [first_weight]}, {"params": [second_weight], **second}]
        return build(rule, groups, backend=backend, clip_scope="group", **defaults)

    without = masters(two_groups({}))
    in_group = masters(two_groups({name: value}))
    everywhere = masters(two_groups({}, **{name: value}))
    assert_same_bits(in_group, [without[0], everywhere[1]])
    assert not torch.equal(in_group[1], without[1])


@pytest.mark.parametrize("name", OF_EVERY_RULE | OF_ONE_RULE["AdamW"])
def test_an_option_set_in_a_running_group_acts_or_raises(backend, name):
    value = (OF_EVERY_RULE | OF_ONE_RULE["AdamW"])[name]
    edited, untouched = (
        train(leanstep.AdamW(make_weights([MATRIX], torch.bfloat16), backend=backend), 1)
        for _ in range(2)
    )
    edited.param_groups[0][name] = value
    try:
        result = masters(edited)
    except (ValueError, RuntimeError) as error:
        assert name in str(error)
    else:
        assert not torch.equal(result[0], masters(untouched)[0])


@pytest.mark.parametrize(("name", "value"), OF_THE_OPTIMIZER.items())
def test_an_option_of_the_whole_optimizer_is_refused_in_a_group(name, value):
    first, second = make_weights()
    with pytest.raises(ValueError, match=name):
        leanstep.AdamW([{"params": [first]}, {"params": [second], name: value}])


def test_seed_changes_the_rounding(backend):
    first, second = (
        masters(leanstep.AdamW(make_weights(), moments="int8", seed=seed, backend=backend))[0]
        for seed in (0, 2**32)
    )
    assert not torch.equal(first, second)


@each_rule
@pytest.mark.parametrize(
    "lr_ratio",
    [[0.5, 0.25], (0.5, 0.25), lambda weight: weight.dim() / 4],
    ids=["list", "tuple", "callable"],
)
def test_lr_ratio_multiplies_the_rate_of_step_and_decay(backend, rule, lr_ratio):
    options = {"weight_decay": 0.1, "backend": backend}
    by_ratio = build(rule, make_weights(), lr=0.125, lr_ratio=lr_ratio, **options)
    first, second = make_weights()
    groups = [{"params": [first], "lr": 0.0625}, {"params": [second], "lr": 0.03125}]
    assert_same_run(train(by_ratio, 2), train(build(rule, groups, **options), 2))


def test_lr_ratio_stays_with_its_parameter_when_another_has_no_gradient(backend):
    weights = [torch.nn.Parameter(torch.zeros(())) for _ in range(3)]
    optimizer = leanstep.SGD(weights, lr=1, lr_ratio=[1, 2, 3], backend=backend)
    weights[2].grad = torch.ones(())
    optimizer.step()
    assert [weight.item() for weight in weights] == [0, 0, -3]


def test_a_list_of_one_lr_ratio_serves_the_whole_group():
    listed, plain = (build("SGD", make_weights(), lr_ratio=ratio) for ratio in ([0.5], 0.5))
    assert_same_run(train(listed, 1), train(plain, 1))


def test_a_callable_lr_ratio_also_serves_groups_added_later():
    first, second = (torch.nn.Parameter(torch.zeros(size)) for size in (1, 2))
    optimizer = leanstep.SGD([first], lr=1, lr_ratio=lambda weight: weight.numel())
    optimizer.add_param_group({"params": [second]})
    (first.sum() + second.sum()).backward()
    optimizer.step()
    assert (first.tolist(), second.tolist()) == ([-1], [-2, -2])


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "SGD"])
@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_torchs_implementation_flags_are_accepted(rule, flag):
    flagged = train(build(rule, make_weights(), **{flag: True}), 2)
    assert_same_run(flagged, train(build(rule, make_weights()), 2))


@each_rule
def test_a_misspelt_option_names_the_nearest_one(rule):
    with pytest.raises(TypeError, match="max_grad_norm"):
        build(rule, make_weights(), max_gradnorm=1.0)


def test_a_misspelt_option_in_a_group_names_the_nearest_one():
    with pytest.raises((TypeError, ValueError), match="weight_decay"):
        leanstep.AdamW([{"params": make_weights(), "weight_decy": 0.0}])


@pytest.mark.parametrize(
    ("rule", "name"),
    [("SGD", "lazy"), ("Lamb", "lazy"), ("Lion", "amsgrad"), ("AdamW", "nesterov")],
)
def test_another_rules_option_is_refused(rule, name):
    with pytest.raises(TypeError, match=name):
        build(rule, make_weights(), **{name: True})
    with pytest.raises((TypeError, ValueError), match=name):
        build(rule, [{"params": make_weights(), name: True}])


INVALID = [
    ("AdamW", "lr", -1.0),
    ("AdamW", "lr", math.nan),
    ("AdamW", "lr", "0.1"),
    ("AdamW", "betas", (0.9, 1.0)),
    ("AdamW", "betas", (-0.1, 0.9)),
    ("AdamW", "betas", (0.9,)),
    ("AdamW", "betas", 0.9),
    ("AdamW", "eps", -1e-8),
    ("AdamW", "weight_decay", -0.1),
    ("AdamW", "weight_decay", math.nan),
    ("AdamW", "differentiable", True),
    ("AdamW", "moments", "fp8"),
    ("AdamW", "moments", ("int8",)),
    ("AdamW", "moments", ("int8", "int7")),
    ("AdamW", "master_bits", 8),
    ("AdamW", "lr_ratio", [1.0, 1.0, 1.0]),
    ("AdamW", "lr_ratio", []),
    ("AdamW", "lr_ratio", -1.0),
    ("AdamW", "lr_ratio", [1.0, math.nan]),
    ("AdamW", "max_grad_norm", -1.0),
    ("AdamW", "max_grad_norm", 0),
    ("AdamW", "max_grad_norm", math.nan),
    ("AdamW", "max_grad_value", -1.0),
    ("AdamW", "max_grad_value", (1.0, -1.0)),
    ("AdamW", "max_grad_value", (1.0, 2.0, 3.0)),
    ("AdamW", "rescale_grad", math.inf),
    ("AdamW", "accum_dtype", torch.int32),
    ("AdamW", "clip_scope", "layer"),
    ("AdamW", "loss_scale", 0),
    ("AdamW", "loss_scale", math.inf),
    ("AdamW", "loss_scale", "auto"),
    ("AdamW", "seed", 0.5),
    ("AdamW", "backend", "cuda"),
    ("SGD", "momentum", -0.5),
    ("SGD", "dampening", math.nan),
    ("Lamb", "max_weight_norm", -1.0),
    ("Lamb", "betas", (1.0, 0.9)),
    ("Lion", "betas", (0.9, 1.5)),
]
# torch's own messages spell these out.
SPELT = {"lr": "lr|learning rate", "betas": "beta", "eps": "epsilon"}


@pytest.mark.parametrize(("rule", "name", "value"), INVALID, ids=str)
def test_an_invalid_value_is_refused_by_name(rule, name, value):
    refusal = {"expected_exception": (ValueError, TypeError), "match": SPELT.get(name, name)}
    with pytest.raises(**refusal):
        build(rule, make_weights(), **{name: value})

    optimizer = build(rule, make_weights([(2,)]))
    with pytest.raises(**refusal):
        optimizer.add_param_group({"params": make_weights(), name: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("options", [{"momentum": 0}, {"dampening": 0.1}], ids=str)
def test_nesterov_needs_undamped_momentum(options):
    with pytest.raises(ValueError, match=r"(?i)nesterov"):
        build("SGD", make_weights(), nesterov=True, **options)


def test_a_dynamic_scale_cannot_do_without_the_guard():
    with pytest.raises(ValueError, match="skip_nonfinite"):
        leanstep.AdamW(make_weights(), loss_scale="dynamic", skip_nonfinite=False)


def test_every_documented_option_has_a_record():
    assert {*leanstep.Options.__annotations__} == {*OPTIONS, "process_group"}
