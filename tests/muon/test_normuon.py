"""NorMuon and Polar Express, against their formulas on singular values."""

from unittest import mock

import pytest
import tiny_gpt
import torch
from support.common import drift, gradient, make_weights, train, weights_of

import leanstep
from leanstep._algorithms.muon import iteration

KELLER = [(3.4445, -4.775, 2.0315)] * 5
POLAR_EXPRESS = [
    (8.156555, -22.483293, 15.878770),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
]


def orthogonalized(x, steps, safety=1.0):
    u, values, vh = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / (safety * values.norm())
    for k0, k1, k2 in steps:
        values = k0 * values + k1 * values**3 + k2 * values**5
    return u * values @ vh


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((24, 40), {}),
        ((40, 24), {}),
        ((72, 40), {"split": (24,) * 3}),
        ((3, 24, 40), {"stacked": True}),
    ],
)
def test_normuon_is_the_formula_on_each_whole_matrix(shape, options):
    (start,), rows = make_weights([shape]), 24 if options else shape[0]
    expected = start.detach().double().view(-1, rows, shape[-1])
    for number, matrix in enumerate(expected):
        buffer = squares = 0
        for step in range(4):
            grad = gradient(start, step).view(expected.shape)[number]
            buffer = 0.95 * buffer + 0.05 * grad
            plain = orthogonalized(0.05 * grad + 0.95 * buffer, KELLER)
            squares = 0.5 * squares + 0.5 * plain.square().mean(1, keepdim=True)
            even = plain / (squares.sqrt() + 1e-8)
            matrix -= 0.02 * max(1, rows / shape[-1]) ** 0.5 * even * plain.norm() / even.norm()
    own = {"algorithm": "normuon", "muon_beta2": 0.5, "weight_decay": 0, **options}
    optimizer = train(leanstep.Muon(make_weights([shape]), 0.02, **own), 4)
    assert drift(weights_of(optimizer)[0], expected.view(shape), start) < 0.01


def test_the_name_routes_as_muon_does():
    model = tiny_gpt.TinyGPT()
    plain, normalized = (leanstep.create_optimizer(model, x).routing() for x in ("muon", "NorMuon"))
    assert normalized.replace("normuon", "muon").split() == plain.split() != normalized.split()


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 0.005), (torch.float16, 0.04), (torch.bfloat16, 0.2)]
)
def test_polar_express_stays_bounded_on_a_transformers_gradients(dtype, limit):
    model = tiny_gpt.TinyGPT(layers=1, width=256)
    model(next(tiny_gpt.Corpus(tiny_gpt.load_text()).batches())).backward()
    for weight in (x for x in model.blocks.parameters() if x.dim() == 2):
        weight.data.zero_()
        optimizer = leanstep.Muon([weight], 1.0, momentum=0, ns_coefficients="polar_express")
        with mock.patch.object(iteration, "iteration_dtype", lambda _: dtype):
            optimizer.step()
        update = -weight.detach() / max(1, len(weight) / weight.shape[1]) ** 0.5
        exact = orthogonalized(weight.grad.bfloat16(), POLAR_EXPRESS, 1.02)
        assert torch.linalg.matrix_norm(update, 2) < 1.25
        assert drift(update, exact, exact * 0) < limit
