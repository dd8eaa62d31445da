"""Adafactor, Prodigy, schedule-free, StableAdamW and AdEMAMix, beside their packages."""

import copy
import inspect
from unittest import mock

import pytest
import torch
from support.common import LEAN, PORTED_RULES, build, make_weights, set_gradients, train, weights_of
from support.real_gradients import Network, fit, largest_drift
from support.references import reference
from transformers.optimization import AdafactorSchedule

import leanstep
from leanstep._backends.cpu import launch
from leanstep._cli.main import main

GIVEN_RATE = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}
CASES = [
    ("Adafactor", {}),
    ("Adafactor", {"warmup_init": True, "scale_parameter": False, "decay_rate": -0.5}),
    ("Adafactor", GIVEN_RATE | {"beta1": 0.9, "weight_decay": 0.5, "clip_threshold": 0.7}),
    ("Prodigy", {}),
    (
        "Prodigy",
        {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True, "d0": 1e-4},
    ),
    ("Prodigy", {"weight_decay": 0.01, "decouple": False, "slice_p": 11, "d_coef": 0.5}),
    ("Prodigy", {"betas": (0.0, 0.99), "beta3": 0.9, "growth_rate": 1.02, "d0": 1e-5}),
    ("Prodigy", {"eps": 1e-4}),
    ("AdamWScheduleFree", {}),
    ("AdamWScheduleFree", {"weight_decay": 0.5, "warmup_steps": 9, "r": 0.5, "weight_lr_power": 1}),
    ("StableAdamW", {"lr": 3e-3, "weight_decay": 0.5}),
    ("StableAdamW", {"lr": 3e-3, "weight_decay": 5e-4, "decouple_lr": True, "betas": (0.8, 0.999)}),
    ("AdEMAMix", {"weight_decay": 0.5}),
    ("AdEMAMix", {"t_alpha": 30, "t_beta3": 40, "alpha": 8.0, "betas": (0.9, 0.99, 0.99)}),
]
LOADABLE = [case for case in CASES if case[0] in PORTED_RULES[:3]]


def pair(rule, options):
    kinds, networks = (getattr(leanstep, rule), reference(rule)), (Network(), Network())
    return [(x, kind(x.parameters(), **options)) for x, kind in zip(networks, kinds, strict=True)]


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for a minute
        yield


@pytest.mark.parametrize(("rule", "options"), CASES, ids=str)
def test_results_are_the_packages(rule, options):
    """Under a schedule that begins at zero, as warm-ups do."""
    rates = (lambda step: min(step / 5, 1.2 - step / 100)) if rule != "Adafactor" else None
    (ours, optimizer), (theirs, other) = pair(rule, options)
    assert largest_drift(ours, fit(theirs, other, 60, 0, rates, optimizer)) < 0.01
    if rule == "Prodigy":
        for key in ("d", "d_max", "k"):
            assert optimizer.param_groups[0][key] == pytest.approx(other.param_groups[0][key], 0.01)
        assert optimizer.param_groups[0]["d"] > 2 * optimizer.defaults["d0"]
    if rule == "AdamWScheduleFree":
        optimizer.eval()
        other.eval()
        assert largest_drift(ours, theirs) < 1e-3


@pytest.mark.parametrize("rule", PORTED_RULES)
def test_arguments_and_defaults_are_the_packages(rule):
    switches = {"foreach", "kahan_sum", "triton", "gradient_release"}
    switches |= {"optim_bits", "min_8bit_size", "is_paged"}
    ours, theirs = (
        inspect.signature(x).parameters for x in (getattr(leanstep, rule), reference(rule))
    )
    names = [name for name in theirs if name not in switches]
    assert list(ours)[: len(names)] == names
    assert all(theirs[x].default in (ours[x].default, inspect.Parameter.empty) for x in names)


@pytest.mark.parametrize(("rule", "options"), LOADABLE, ids=str)
@pytest.mark.parametrize("how", ["directly", "converted", "evaluating"])
def test_a_run_of_the_package_goes_on(rule, options, how, tmp_path):
    (ours, optimizer), (theirs, other) = pair(rule, options)
    fit(theirs, other, 25)
    if how == "evaluating" and hasattr(other, "eval"):
        other.eval()
    saved = copy.deepcopy(other.state_dict())
    if how == "converted":
        torch.save(saved, path := tmp_path / "optimizer.pt")
        assert main(["inspect", str(path)]) == main(["convert", str(path), str(path)]) == 0
        saved = torch.load(path)
    ours.load_state_dict(theirs.state_dict())
    optimizer.load_state_dict(saved)
    assert largest_drift(ours, fit(theirs, other, 25, 25, follower=optimizer)) < 0.005


@pytest.mark.parametrize("rule", PORTED_RULES[:3])
def test_damaged_state_of_a_package_is_refused(rule):
    (_, optimizer), (theirs, other) = pair(rule, {})
    fit(theirs, other, 2)
    saved = other.state_dict()
    saved["state"][2] = {k: x for k, x in saved["state"][2].items() if "exp_avg_sq" not in k}
    with pytest.raises(ValueError, match="exp_avg_sq"):
        optimizer.load_state_dict(saved)


def test_transformers_schedule_logs_adafactors_rate():
    rates = []
    for network, optimizer in pair("Adafactor", {"warmup_init": True}):
        schedule = AdafactorSchedule(optimizer)
        fit(network, optimizer, 4)
        schedule.step()
        rates.append(float(schedule.get_last_lr()[0]))
    assert rates[0] == pytest.approx(rates[1], rel=1e-4)


def test_prodigy_takes_two_sweeps_and_6_2_bytes():
    optimizer = leanstep.Prodigy(make_weights([(256, 768)], LEAN.dtype), **LEAN.options)
    with mock.patch.object(launch, "compile_kernel", wraps=launch.compile_kernel) as compiled:
        train(optimizer, 1)
    assert sum(bool(call.args[0].buffers) for call in compiled.call_args_list) == 2
    assert optimizer.memory().bytes_per_parameter <= 6.2


@pytest.mark.parametrize("rule", PORTED_RULES)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_one_bad_gradient_costs_one_weight_at_most(rule, value):
    optimizer = build(rule, make_weights([(40, 130), (8, 8, 3, 3), (70,)]), moments="int8")
    for step in range(4):
        set_gradients(optimizer, step)
        for weight in weights_of(optimizer) if step == 1 else ():
            weight.grad.view(-1)[5] = value
        optimizer.step()
    assert all(weight.isfinite().sum() >= weight.numel() - 1 for weight in weights_of(optimizer))


def test_adafactor_leaves_rows_and_columns_of_zeros_alone():
    """There the product of the two factors underflows."""
    (weight,) = make_weights([(40, 50)])
    start, weight.grad = weight.detach().clone(), torch.full_like(weight, 1e12)
    weight.grad[:5], weight.grad[:, :5] = 0, 0
    leanstep.Adafactor([weight]).step()
    assert torch.equal(weight != start, weight.grad != 0) and weight.isfinite().all()


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        ("Adafactor", {"lr": 0.1}, "relative_step"),
        ("Adafactor", {"relative_step": False}, "learning rate"),
        ("Adafactor", {"eps": 1e-8}, "pair"),
        ("Adafactor", {"moments": ("int8", "factored")}, "factored"),
        ("Prodigy", {"step_in_backward": True}, "offload_gradients"),
        ("Prodigy", {"slice_p": 0}, "slice_p"),
        ("AdamWScheduleFree", {"betas": (0, 0.9)}, "betas"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "3 numbers"),
        ("AdamW", {"lr": None}, "learning rate"),
    ],
)
def test_what_cannot_be_right_raises(rule, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        getattr(leanstep, rule)(make_weights(), **options)
