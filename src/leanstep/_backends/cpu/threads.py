"""Runs a kernel on several threads at once."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache

from leanstep._backends.cpu.jit import Kernel
from leanstep._torch.private import native_symbol


@cache
def openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """The entry to torch's own thread pool, whose workers would otherwise spin beside ours."""
    address, pointer, count = native_symbol("GOMP_parallel"), ctypes.c_void_p, ctypes.c_uint
    return ctypes.CFUNCTYPE(None, pointer, pointer, count, count)(address) if address else None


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
