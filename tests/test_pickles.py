"""Objects that a release pickled whole still open."""

import pickle

import pytest
from data.pickles.record import HERE, STEPS_BEFORE, trained
from data.version1.record import take_steps
from support.common import RULES, assert_same_run


def load(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("rule", [*RULES, "QAdam"])
def test_optimizer_goes_on(rule):
    optimizers = load(rule), trained(rule)
    for optimizer in optimizers:
        take_steps(optimizer, STEPS_BEFORE, 2)
    assert_same_run(*optimizers)


def test_optimizer_remembers_that_it_had_a_process_group():
    with pytest.raises(ValueError, match="process_group was lost in pickling"):
        load("with_process_group").step()


def test_memory_report():
    assert load("memory") == trained("AdamW").memory()
