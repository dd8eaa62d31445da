"""A step needs no compiler and no writable home, and does not depend on the threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.common import LEAN, PLAIN, Storage, assert_same_run, build_stored, set_gradients, train

# Importing torch takes seconds, so the processes fork after that and before anything of ours.
EIGHT_PROCESSES = """
import multiprocessing, warnings
import torch

def work(start, results):
    start.wait()
    import leanstep
    warnings.simplefilter("error")
    weight = torch.nn.Parameter(torch.zeros(64, 128))
    weight.grad = torch.ones_like(weight)
    leanstep.AdamW([weight], lr=0.5, backend="cpu").step()
    results.put(round(weight.mean().item(), 4))

torch.optim.SGD([torch.zeros(1)]).step()
context = multiprocessing.get_context("fork")
start, results = context.Barrier(8), context.SimpleQueue()
processes = [context.Process(target=work, args=(start, results)) for _ in range(8)]
for process in processes:
    process.start()
for process in processes:
    process.join()
print([process.exitcode or results.get() for process in processes])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_eight_processes_start_at_once_with_no_compiler_and_a_read_only_home(tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    environment = {"HOME": str(home), "PATH": str(home), "OMP_NUM_THREADS": "1"}
    environment |= {k: os.environ[k] for k in ("PYTHONPATH", "LD_LIBRARY_PATH") if k in os.environ}
    result = subprocess.run(
        [sys.executable, "-c", EIGHT_PROCESSES],
        env=environment,
        cwd=home,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.stdout.strip() == str([-0.5] * 8), result.stderr
    # The mode does not stop root from writing.
    assert list(home.iterdir()) == []


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("rule", "storage"),
    [("AdamW", PLAIN), ("AdamW", LEAN), ("Lamb", Storage(torch.float64)), ("Lamb", LEAN)],
    ids=str,
)
def test_one_thread_and_eight_give_equal_bits(backend, rule, storage, set_threads):
    shapes = [(700, 300), (70001,), (7,), (33, 130)]

    def run(threads):
        set_threads(threads)
        return train(build_stored(rule, storage, backend, shapes, max_grad_norm=1.0), 2)

    one, eight = run(1), run(8)
    set_threads(1)
    assert float(eight.last_step.grad_norm) == float(one.last_step.grad_norm)
    assert_same_run(eight, one)


def test_optimizers_step_side_by_side_in_python_threads(backend):
    def run(lr):
        optimizer = build_stored("Lamb", LEAN, backend, [(300, 300)], lr=lr, max_grad_norm=1.0)
        return train(optimizer, 4)

    rates = [0.1, 0.2, 0.3]
    with ThreadPoolExecutor(len(rates)) as pool:
        together = list(pool.map(run, rates))
    for optimizer, lr in zip(together, rates, strict=True):
        assert_same_run(optimizer, run(lr))


def test_default_dtype_and_autocast_do_not_reach_the_step(backend):
    expected = train(build_stored("Lamb", LEAN, backend, max_grad_norm=1.0), 2)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            optimizer = train(build_stored("Lamb", LEAN, backend, max_grad_norm=1.0), 2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_run(optimizer, expected)


def test_default_device_does_not_reach_the_step(backend):
    expected = train(build_stored("Lamb", LEAN, backend, max_grad_norm=1.0), 1)
    optimizer = build_stored("Lamb", LEAN, backend, max_grad_norm=1.0)
    set_gradients(optimizer, 0)
    with torch.device("meta"):
        optimizer.step()
    assert_same_run(optimizer, expected)


def test_steps_inside_and_outside_inference_mode_mix(backend):
    options = {"loss_scale": "dynamic", "max_grad_norm": 1.0}
    optimizer = build_stored("AdamW", LEAN, backend, **options)
    for step in range(3):
        with torch.inference_mode(step != 1):
            optimizer.load_state_dict(optimizer.state_dict())
            train(optimizer, 1, start=step)
    assert_same_run(optimizer, train(build_stored("AdamW", LEAN, backend, **options), 3))
