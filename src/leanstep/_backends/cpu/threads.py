"""Runs a kernel on several threads at once."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache

from leanstep._backends.cpu.jit import Kernel
from leanstep._torch.private import native_symbol


@cache
def openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """OpenMP's function that runs a kernel on torch's thread pool, or None if it is not loaded.

    If we started other threads, the pool's idle workers would spin beside them.
    """
    address = native_symbol("GOMP_parallel")
    if not address:
        return None
    signature = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    )
    return signature(address)


def run_on_threads(kernel: Kernel, arguments: int, threads: int) -> None:
    if threads <= 1:
        kernel(arguments)
    elif parallel := openmp_parallel():
        parallel(kernel.address, arguments, threads, 0)
    else:
        _run_on_plain_threads(kernel, arguments, threads)


def _run_on_plain_threads(kernel: Kernel, arguments: int, threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=kernel, args=(arguments,))
            helper.start()
            helpers.append(helper)
        kernel(arguments)
    finally:  # the tables must outlive every worker, even after an interrupt
        for helper in helpers:
            helper.join()
