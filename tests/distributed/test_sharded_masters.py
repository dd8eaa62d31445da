"""A master weight that is set, as schedule-free's average is, does not depend on the ranks."""

import torch
from support.common import LEAN, assert_same_bits
from support.ranks import on_ranks
from support.sharded import Setup, gathered, outcome, train


def evaluated_and_resumed(setup):
    model, optimizer = setup.build()
    train(optimizer, 4).eval()
    average = gathered(optimizer.master_state_dict(model))
    with torch.no_grad():
        model[0].mul_(0.75)
    optimizer.train()
    return average, outcome(train(optimizer, 2, start=4))


def test_a_vector_whose_blocks_are_split():
    setup = Setup("AdamWScheduleFree", LEAN, [(32771,)], options={"lr": 0.05})
    sharded = on_ranks(2, evaluated_and_resumed, setup)[0]
    assert_same_bits(sharded, evaluated_and_resumed(setup.unsharded))
