"""The checks of `gpu_checks.py`, on a GPU where there is one and interpreted everywhere."""

import pytest
import torch
from support.gpu_checks import CHECKS, CPU, NotHereError, past_32_bits

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def run(name, device):
    try:
        CHECKS[name](device)
    except NotHereError as reason:
        pytest.skip(str(reason))


@needs_gpu
@pytest.mark.parametrize("name", CHECKS)
def test_on_the_gpu(name):
    run(name, torch.device("cuda", 0))


@pytest.mark.quick_cases(20)
@pytest.mark.parametrize("name", CHECKS)
def test_in_the_interpreter(name, interpreter):
    run(name, CPU)


def test_the_check_of_huge_tensors_at_a_small_size(interpreter):
    past_32_bits(CPU, limit=2**15)
