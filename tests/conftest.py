"""Fixtures and settings of the whole suite."""

import pytest
import torch
from hypothesis import HealthCheck, settings

BACKENDS = ["cpu", "torch"]

pytest.register_assert_rewrite("support")

# The tensors are small, and test processes share the cores.
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "long_run: takes hundreds of optimizer steps")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=[name for name in BACKENDS if name != "torch"])
def compiled_backend(request):
    """Every back end that generates code, for comparison with the one that does not."""
    return request.param
