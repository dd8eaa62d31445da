"""Cautious decay, against the same rule's step without any decay."""

import pytest
import torch
from support.common import PORTED_RULES, build, make_weights, train, weights_of

import leanstep

OPTIONS = {
    "Adafactor": {"relative_step": False, "scale_parameter": False},
    "Prodigy": {"d0": 1.0},
    "StableAdamW": {"betas": (0.9, 0.5)},  # with which a first step is not clipped
    "Lamb": {"max_weight_norm": 0},
}


@pytest.mark.parametrize("rule", ["AdamW", "Lion", "Lamb", "Muon", "QAdam", *PORTED_RULES])
def test_a_weight_decays_only_where_its_update_has_its_sign(rule):
    def stepped(**options):
        weights = make_weights([(40, 50)], torch.float64)
        return weights_of(
            train(build(rule, weights, lr=0.01, **OPTIONS.get(rule, {}), **options), 1)
        )[0]

    (start,), plain = make_weights([(40, 50)], torch.float64), stepped(weight_decay=0)
    agrees = (start - plain).sign() == start.sign()
    assert 0.4 < agrees.double().mean() < 0.6
    expected = plain - 0.01 * 0.5 * start * agrees
    torch.testing.assert_close(stepped(weight_decay=0.5, cautious_decay=True), expected)


def test_signs_decide_where_the_product_would_underflow():
    weight = torch.tensor([1e-30, 1e-30, 1e-30], requires_grad=True)
    weight.grad = torch.tensor([1e-15, -1e-15, 0])
    leanstep.AdamW([weight], 0.5, eps=1e19, weight_decay=1, cautious_decay=True).step()
    assert (weight * 1e30).tolist() == pytest.approx([0.5, 1, 0.5], rel=1e-3)


@pytest.mark.parametrize(
    ("rule", "options"), [("SGD", {}), ("Adam", {}), ("Prodigy", {"decouple": False})]
)
def test_a_decay_inside_the_gradient_cannot_be_cautious(rule, options):
    with pytest.raises(ValueError, match="decoupled"):
        build(rule, make_weights(), weight_decay=0.1, cautious_decay=True, **options)
