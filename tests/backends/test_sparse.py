"""Sparse gradients: as the dense step, or with `lazy` on the rows present alone."""

import math

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    each_rule_and_storage,
    each_storage,
    filled,
    make_weights,
    normal,
    snapshot,
    train,
    unchanged,
    weights_of,
)

import leanstep

LOOKUPS = [[5, 0, 5, 32], [1], [], [32, 31, 0, 1]]
each_laziness = pytest.mark.parametrize("lazy", [False, True])


def rows_gradient(weight, rows, step=0):
    # Eighths add up exactly in every dtype, so the order of summing repeated rows is immaterial.
    values = (normal((len(rows), *weight.shape[1:]), step) * 8).round().div(8).to(weight.dtype)
    indices = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)


def train_on_rows(optimizer, lookups=LOOKUPS, dense=False):
    weight = weights_of(optimizer)[0]
    for step, rows in enumerate(lookups):
        grad = rows_gradient(weight, rows, step)
        weight.grad = grad.to_dense() if dense else grad
        optimizer.step()
    return optimizer


def by_row(optimizer):
    """The weight and each state tensor that has one row per row of the weight."""
    saved = snapshot(optimizer)
    tensors = {"weight": saved["weights"][0], **saved["state"][0]}
    return {key: value for key, value in tensors.items() if value.dim()}


@each_rule_and_storage
def test_sparse_step_equals_the_dense_one(backend, rule, storage):
    sparse, dense = (build_stored(rule, storage, backend, [MATRIX]) for _ in range(2))
    assert_same_run(train_on_rows(sparse), train_on_rows(dense, dense=True))


@each_storage
def test_lazy_step_is_the_dense_one_on_present_rows_and_nothing_elsewhere(backend, storage):
    lazy = train(build_stored("AdamW", storage, backend, [MATRIX], lazy=True), 2)
    dense = train(build_stored("AdamW", storage, backend, [MATRIX]), 2)
    assert_same_run(lazy, dense)
    expected = by_row(lazy)
    rows = LOOKUPS[0]
    for key, value in by_row(train_on_rows(dense, [rows], dense=True)).items():
        expected[key][rows] = value[rows]
    assert_same_bits(by_row(train_on_rows(lazy, [rows])), expected)
    assert int(lazy.state_dict()["state"][0]["step"]) == 3


@pytest.mark.parametrize("storage", [PLAIN, LEAN], ids=str)
@pytest.mark.parametrize("shape", [(30000,), (5000, 1), (600, 7), (40, 3, 50), (33, 2100)], ids=str)
def test_lazy_step_on_any_shape(backend, storage, shape):
    options = {"lr": 0.1, "amsgrad": True}
    lazy = train(build_stored("AdamW", storage, backend, [shape], lazy=True, **options), 1)
    dense = train(build_stored("AdamW", storage, backend, [shape], **options), 1)
    rows = [shape[0] - 1, 3, 4, 3]
    expected = weights_of(lazy)[0].detach().clone()
    expected[rows] = weights_of(train_on_rows(dense, [rows], dense=True))[0].detach()[rows]
    assert_same_bits(weights_of(train_on_rows(lazy, [rows]))[0], expected)


def test_lazy_refuses_single_elements_that_share_a_scale(backend):
    optimizer = train(build_stored("AdamW", LEAN, backend, [(40000,)], lazy=True), 1)
    with unchanged(optimizer), pytest.raises(ValueError, match="lazy"):
        train_on_rows(optimizer, [[3]])


def test_sparse_momentum_of_torchs_sgd_loads(backend):
    theirs = train_on_rows(torch.optim.SGD(make_weights([MATRIX]), lr=0.1, momentum=0.9))
    ours = leanstep.SGD(clones(weights_of(theirs)), backend=backend)
    ours.load_state_dict(theirs.state_dict())
    assert_close_weights(train_on_rows(ours), train_on_rows(theirs))


def test_lazy_step_on_a_transposed_weight(backend):
    weight = torch.nn.Parameter(make_weights([MATRIX], LEAN.dtype)[0].detach().t().contiguous().t())
    transposed = leanstep.AdamW([weight], lazy=True, backend=backend, **LEAN.options)
    contiguous = build_stored("AdamW", LEAN, backend, [MATRIX], lazy=True)
    assert_same_run(train_on_rows(transposed), train_on_rows(contiguous))


def test_lazy_adam_trains_an_embedding_as_sparse_adam_does(backend):
    def run(optimizer_class, **options):
        (table,) = make_weights([(50, 8)], torch.float64)
        # SparseAdam adds eps before correcting the bias, so eps must not matter here.
        optimizer = optimizer_class([table], lr=0.1, eps=1e-30, **options)
        for ids in ([[3, 7], [3, 49]], [[0, 7]], [[3, 0, 0]]):
            optimizer.zero_grad()
            torch.nn.functional.embedding(
                torch.tensor(ids), table, sparse=True
            ).sin().sum().backward()
            optimizer.step()
        return optimizer

    ours = run(leanstep.Adam, lazy=True, backend=backend)
    assert_close_weights(ours, run(torch.optim.SparseAdam))


def test_lazy_is_an_option_of_the_group(backend):
    lazy, eager = filled((4, 2), 1.0), filled((4, 2), 1.0)
    groups = [{"params": [lazy], "lazy": True}, {"params": [eager]}]
    for weight in (lazy, eager):
        weight.grad = rows_gradient(weight, [0])
    leanstep.AdamW(groups, lr=0.5, weight_decay=0.5, backend=backend).step()
    assert (lazy[1:] == 1).all()
    assert (eager[1:] == 0.75).all()
    assert_same_bits(lazy[0], eager[0])


@each_laziness
def test_norm_sums_repeated_rows_first_and_covers_dense_gradients(backend, lazy):
    table, bias = filled((4, 1), 0.0), filled((1,), 0.0)
    table.grad = torch.sparse_coo_tensor([[2, 2]], [[2.0], [4.0]], (4, 1), check_invariants=True)
    bias.grad = torch.tensor([8.0])
    options = {"max_grad_norm": 1.0, "loss_scale": 2.0, "lazy": lazy, "backend": backend}
    optimizer = leanstep.Adam([table, bias], betas=(0.0, 0.9), **options)
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == pytest.approx(5)
    assert optimizer.state[table]["exp_avg"].flatten().tolist() == pytest.approx([0, 0, 0.6, 0])
    assert table.grad._values().flatten().tolist() == [2, 4]


@each_laziness
def test_overflow_in_a_sparse_gradient_skips_the_step(backend, lazy):
    optimizer = train(build_stored("AdamW", LEAN, backend, lazy=lazy, skip_nonfinite=True), 1)
    weight = weights_of(optimizer)[0]
    weight.grad = rows_gradient(weight, [1, 2])
    weight.grad._values()[-1, -1] = math.inf
    with unchanged(optimizer):
        optimizer.step()
    assert optimizer.last_step.skipped


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_gradient_that_is_sparse_in_every_dimension(backend, dtype):
    sparse, dense = (build("AdamW", make_weights([(6, 5)], dtype), backend=backend) for _ in "ab")
    grad = normal((6, 5), 1, dtype).tril()
    weights_of(sparse)[0].grad, weights_of(dense)[0].grad = grad.to_sparse(), grad
    sparse.step()
    dense.step()
    assert_same_run(sparse, dense)


@each_laziness
@pytest.mark.parametrize("row", [-1, MATRIX[0], 2**40])
@pytest.mark.parametrize("claims_coalesced", [False, True])
def test_an_index_outside_the_weight_is_refused(backend, lazy, row, claims_coalesced):
    optimizer = train(build_stored("AdamW", LEAN, backend, [(7,), MATRIX], lazy=lazy), 1)
    weight = weights_of(optimizer)[1]
    weight.grad = rows_gradient(weight, [0, row, 2])._coalesced_(claims_coalesced)
    with unchanged(optimizer), pytest.raises((ValueError, IndexError), match=r"ind(ex|ices)|row"):
        optimizer.step()
