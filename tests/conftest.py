"""Fixtures and settings of the whole suite."""

import inspect
import random
import zlib
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.mirrored import Mirrored
from support.ranks import on_simulated_ranks
from support.simulated_device.testing import Gpu

from leanstep import _backends

BACKENDS = ["cpu", "triton", "torch"]
BEYOND_THE_INTERPRETER = {
    "test_more_elements_than_a_32_bit_index_reaches": "test_triton.py runs the last chunk alone",
}
LONG_IN_THE_INTERPRETER = {
    "test_any_layout_equals_torch",
    "test_back_ends_agree_bit_for_bit",
    "test_optimizers_step_side_by_side_in_python_threads",
}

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
    config.addinivalue_line("markers", "quick_cases(count): the other cases are slow ones")
    config.addinivalue_line(
        "markers", "load_bytes(size): of offload's loads; None for the real size"
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        mark_interpreted_cases(items)
    mark_further_cases(items)


def mark_further_cases(items):
    """Of a test with `quick_cases`, a fixed sample runs here and the rest in `make test-slow`."""
    cases = defaultdict(list)
    for item in items:
        marker = item.get_closest_marker("quick_cases")
        if marker and not item.get_closest_marker("slow"):
            cases[item.path, item.originalname, marker.args[0]].append(item)
    for (_, name, count), group in cases.items():
        random.Random(name).shuffle(group)
        for item in group[count:]:
            item.add_marker(pytest.mark.slow(reason="the test has many cases"))


def mark_interpreted_cases(items):
    """Without a GPU, "triton" takes one case of each test here and the rest in `make test-slow`."""
    cases = defaultdict(list)
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if "triton" in (given.get("backend"), given.get("compiled_backend")):
            cases[item.path, item.originalname].append(item)
    for (_, name), group in cases.items():
        quick = group[zlib.crc32(name.encode()) % len(group)]  # spread over rules and formats
        if name in LONG_IN_THE_INTERPRETER or quick.get_closest_marker("long_run"):
            quick = None
        for item in group:
            if name in BEYOND_THE_INTERPRETER:
                item.add_marker(pytest.mark.skip(reason=BEYOND_THE_INTERPRETER[name]))
            elif item is not quick:
                item.add_marker(pytest.mark.slow(reason="an interpreted step takes about 50 ms"))


@pytest.fixture
def gpu():
    """A test that takes this runs in a process with simulated GPUs, on pickled arguments."""
    return Gpu()


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "gpu" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    if marker := pyfuncitem.get_closest_marker("load_bytes"):
        (arguments["load_bytes"],) = marker.args
    on_simulated_ranks(1, pyfuncitem.obj, **arguments)
    return True


@pytest.fixture
def fresh_backends():
    _backends.select_backend.cache_clear()
    yield
    _backends.select_backend.cache_clear()


@pytest.fixture
def use_backend(monkeypatch, fresh_backends):
    """Takes the object that backend="triton" is to stand for."""
    return lambda backend: monkeypatch.setitem(_backends._LOADERS, "triton", lambda _: backend)


@pytest.fixture
def interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def gpu_kernels():
    gpu = torch.device("cuda", 0)
    return Mirrored(_backends.select_backend("triton", gpu), gpu)


def made_ready(request):
    """The suite's tensors are on the CPU: "triton" takes them to a GPU, or else interprets."""
    if request.param == "triton" and torch.cuda.is_available():
        kernels = request.getfixturevalue("gpu_kernels")
        request.getfixturevalue("use_backend")(kernels)
    elif request.param == "triton":
        request.getfixturevalue("interpreter")
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    return made_ready(request)


@pytest.fixture(params=[name for name in BACKENDS if name != "torch"])
def compiled_backend(request):
    """Every back end that generates code, for comparison with the one that does not."""
    return made_ready(request)
