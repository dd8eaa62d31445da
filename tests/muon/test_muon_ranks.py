"""Sharded Muon: each matrix is iterated once, and the results are those of one process."""

from unittest import mock

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import LEAN, PLAIN, assert_same_bits, drift, normal, weights_of
from support.ranks import on_ranks
from support.sharded import Setup, counted_collectives, outcome, run, set_gradients, train

from leanstep._algorithms.muon import iteration

# Uneven and empty shards, and more and fewer matrices of a shape than there are ranks.
SHAPES = [(33, 256)] * 5 + [(256, 36), (1, 50), (50, 1), (8, 4, 3, 3)]
STACKS = [(5, 12, 20)] * 2 + [(1, 12, 20)]
OPTIONS = {"lr": 0.1, "weight_decay": 0}
STACKED = OPTIONS | {"stacked": True, "split": [8, 4]}


def counted_run(setup):
    counts, real = [], iteration.Orthogonalize.__call__

    def count(self, batch):
        counts.append(len(batch))
        real(self, batch)

    with mock.patch.object(iteration.Orthogonalize, "__call__", count):
        return run(setup, 2), sum(counts)


@pytest.mark.parametrize(("shapes", "options"), [(SHAPES, OPTIONS), (STACKS, STACKED)])
@pytest.mark.parametrize(
    ("ranks", "how"),
    [(2, "rows"), (3, "rows"), (2, "columns"), (2, "last"), (2, "replicas")]
    + [(4, how) for how in ("hsdp", "rows twice", "rows and columns")],
)
def test_as_one_process_and_each_matrix_once(ranks, how, shapes, options):
    if how == "rows twice":  # FSDP over tensor parallelism needs even shards
        shapes = [(4 * shape[0], *shape[1:]) for shape in shapes]
    setup = Setup("Muon", PLAIN, shapes, how, options)
    results, counts = zip(*on_ranks(ranks, counted_run, setup), strict=True)
    for result in results[1:]:
        assert_same_bits(result, results[0])
    whole, count = counted_run(setup.unsharded)
    assert sum(counts) == count
    assert_same_bits(results[0]["state"], whole["state"])
    starts = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    assert max(map(drift, results[0]["weights"], whole["weights"], starts)) < 0.01


def collectives(setup):
    optimizer = train(setup.build()[1], 1)
    set_gradients(optimizer, 1)
    with counted_collectives() as count:
        optimizer.step()
        return count()


def test_collectives_are_for_each_batch_and_a_stack_cut_between_matrices_needs_none():
    for count in (2, 20):  # the ranks meet, and the batch goes there and back
        assert on_ranks(2, collectives, Setup("Muon", PLAIN, [(16, 16)] * count)) == [3, 3]
    assert on_ranks(2, collectives, Setup("Muon", PLAIN, STACKS, "rows", STACKED)) == [1, 1]


def check_missing_gradient():
    optimizer = train(Setup("Muon", PLAIN, [(16, 16)] * 3).build()[1], 1)
    set_gradients(optimizer, 1)
    if dist.get_rank():
        weights_of(optimizer)[0].grad = None
    before = [weight.to_local().clone() for weight in weights_of(optimizer)]
    with pytest.raises(RuntimeError, match="which parameters have a gradient"):
        optimizer.step()
    assert_same_bits([weight.to_local() for weight in weights_of(optimizer)], before)


def test_a_gradient_that_one_rank_lacks_raises_and_does_not_hang():
    on_ranks(2, check_missing_gradient)


RESHARDED = Setup("Muon", LEAN, [(67, 128)] * 3, "rows", OPTIONS)


def save(folder):
    model, optimizer = RESHARDED.build()
    train(optimizer, 2)
    dcp.save({"model": model, "opt": optimizer.sharded_state_dict(model)}, checkpoint_id=folder)
    return outcome(optimizer), outcome(train(optimizer, 1, start=2))


def resume(folder):
    model, optimizer = RESHARDED.build()
    dcp.load(
        saved := {"model": model, "opt": optimizer.sharded_state_dict(model)}, checkpoint_id=folder
    )
    optimizer.load_sharded_state_dict(model, saved["opt"])
    return outcome(optimizer), outcome(train(optimizer, 1, start=2))


def test_a_checkpoint_reshards_and_resumes_exactly_on_as_many_ranks(tmp_path):
    saved, continued = on_ranks(2, save, str(tmp_path))[0]
    assert_same_bits(on_ranks(2, resume, str(tmp_path))[0], (saved, continued))
    loaded, elsewhere = on_ranks(3, resume, str(tmp_path))[0]
    assert_same_bits(loaded, saved)
    assert max(map(drift, elsewhere["weights"], continued["weights"], saved["weights"])) < 0.05
