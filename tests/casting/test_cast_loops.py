"""Random loops under autocast give torch's result with cast weights."""

from unittest import mock

from support.loops.checking import check, draw, report
from support.loops.modes import MODES
from support.loops.training import Loop, Use

from leanstep._casting import weight

MODE = MODES["cast_weights"]


def test_most_random_loops_do_cast_a_weight():
    """test_random_loops.py runs more of them, and would pass if nothing were ever cast."""
    loops_that_cast = 0
    for seed in range(40):
        with mock.patch.object(weight, "cast", wraps=weight.cast) as cast:
            assert check(draw(seed), MODE).kind == "equal", report(seed, MODE)
        loops_that_cast += cast.called
    assert loops_that_cast >= 30


def test_a_gradient_penalty_beside_a_checkpoint_and_chosen_inputs():
    names = "checkpointed_read_outside_autograd", "backward_to_some_inputs", "gradient_penalty"
    for steps in ((0,), (1,)):
        for name in names[:2]:
            loop = Loop((Use(name, "bias0", steps), Use(names[2], "matrix0", steps)), "momentum")
            assert check(loop, MODE) == ("equal", "")
