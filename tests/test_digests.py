"""Every rule and format gives the recorded bits, on every back end."""

import pytest
from data.digests.record import CASES, CASES_ON_RANKS, recorded, run, run_on_ranks

DIGESTS = recorded()


@pytest.mark.parametrize("name", CASES)
def test_run_gives_the_recorded_bits(backend, name):
    assert run(name, backend) == DIGESTS[name]


@pytest.mark.parametrize("name", CASES_ON_RANKS)
def test_run_on_two_ranks_gives_the_recorded_bits(name):
    assert run_on_ranks(name) == DIGESTS[name]
