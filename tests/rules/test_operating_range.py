"""Every rule beside its package, over the rates and gradients that people use."""

import itertools

import pytest
import torch
from support.common import PORTED_RULES, Storage
from support.operating_range import Case, distance_beside_outliers, distances, run

RULES = ["AdamW", "Adam", "SGD", "Lamb", "Lion", "Muon", *PORTED_RULES]
OUTLIERS = Case(1e-4, 1, 220, "outliers")
QUICK = [
    Case(1e-6, 1e-7),
    Case(1e-2, 1e3),
    Case(1e-4, 5e-6, pattern="late"),
    Case(1e-3, 1, pattern="rare"),
    OUTLIERS,
]
GRID = [Case(*pair) for pair in itertools.product([1e-6, 1e-4, 1e-2], [1e-7, 1e-4, 1, 1e3])]
LONG = [
    Case(1e-6, 1e3, 2000),
    Case(1e-2, 1e-7, 2000),
    Case(1e-5, 5e-6, 2000, "late"),
    Case(1e-3, 1e-2, 2000, "rare"),
    Case(1e-4, 1, 2000, "outliers"),
]


MISSES = {
    # Both classes round the iteration to bf16. Here each ends 2.7% from the same run in fp64.
    ("Muon", "fp32", 1e-2, 2000): 0.035,
    # The iteration enlarges the momentum's weak directions, and the rounding noise in them.
    ("Muon", "int8", 1e-2, 100): 0.065,
    ("Muon", "int8", 1e-2, 2000): 0.2,
    # 24-bit weights are as noisy as AdamW's, but an average moves only half as far.
    ("AdamWScheduleFree", "int8", 1e-6, 100): 0.18,
}
"""Where a rule is known to miss the bound, by format, rate and steps, and what it keeps instead."""


def assert_within(bound, rule, format, case, distance):
    ceiling = MISSES.get((rule, format, case.lr, case.steps))
    if distance >= bound and ceiling and distance < ceiling:
        pytest.xfail(f"{distance:.1%} from the package, where the bound is {bound:.1%}")
    assert distance < bound


def cases(keep=lambda case: True):
    slow = [case for case in GRID + LONG if case not in QUICK]
    marked = [pytest.param(case, marks=pytest.mark.slow) for case in slow if keep(case)]
    return pytest.mark.parametrize("case", [*filter(keep, QUICK), *marked], ids=str)


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for a minute
        yield


@cases()
@pytest.mark.parametrize("rule", RULES)
def test_fp32_is_within_one_percent_of_the_package(rule, case):
    package, plain, _ = run(rule, case)
    assert_within(0.01, rule, "fp32", case, max(distances(package, plain)))


@cases()
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "Lion"])
def test_int8_is_as_near_as_adamws(rule, case):
    package, _, lean = run(rule, case)
    alike = case
    if rule == "Prodigy":
        alike = case._replace(lr=package.param_groups[0]["d"], second_rate=1)
    torchs, _, adamw = run("AdamW", alike)
    bound = max(1.5 * max(distances(torchs, adamw)), 0.03)
    assert_within(bound, rule, "int8", case, max(distances(package, lean)))


@cases(lambda case: case.lr * case.steps < 0.5)
def test_lion_in_int8(case):
    """A small error in the momentum can turn a whole step round, so Lion parts further.

    Runs that converge are left out. There the package stands still, while the errors of a run that
    only follows its gradients go on adding up.
    """
    package, _, lean = run("Lion", case)
    assert max(distances(package, lean)) < 0.15


@cases(lambda case: case.pattern == "outliers")
@pytest.mark.parametrize("rule", RULES)
def test_outliers_spare_the_rest_of_their_block(rule, case):
    package, _, lean = run(rule, case)
    assert distance_beside_outliers(package, lean) < 0.15


@pytest.mark.parametrize("steps", [200, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("moments", ["int8", "bf16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_schedule_free_at_a_rate_for_fine_tuning(dtype, moments, steps):
    runs = run("AdamWScheduleFree", Case(1e-6, 1, steps), (Storage(dtype, moments),))
    assert max(distances(*runs)) < 0.03


SWITCHES = {"foreach", "fused", "kahan_sum", "triton", "gradient_release", "setup"}
"""These keys choose among a package's kernels, and say nothing of the run."""


@pytest.mark.parametrize("case", QUICK[2:4], ids=str)
@pytest.mark.parametrize("rule", [*RULES[:3], "Muon", *PORTED_RULES])
def test_groups_show_the_packages_values(rule, case):
    package, plain, _ = run(rule, case)
    for ours, theirs in zip(plain.param_groups, package.param_groups, strict=True):
        for key in theirs.keys() - {"params", *SWITCHES}:
            expected = theirs[key].item() if torch.is_tensor(theirs[key]) else theirs[key]
            if isinstance(expected, float):
                expected = pytest.approx(expected, rel=1e-3)
            assert ours[key] == expected, key
            assert type(ours[key]) is int or key not in ("k", "step")
