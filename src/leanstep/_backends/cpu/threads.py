"""Runs a kernel on several threads at once."""

import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_uint, c_void_p
from functools import cache

import torch

from leanstep._backends.cpu.jit import Kernel
from leanstep._torch.private import native_symbol

Parallel = Callable[[int, int, int], None]
"""Calls the function at an address with one argument, on each of so many threads."""
PARALLEL_FROM = 1 << 15
"""Fewer elements do not repay waking the other threads."""


@cache
def openmp_parallel() -> Parallel | None:
    """What runs a kernel on torch's OpenMP thread pool, or None if torch has none.

    If we started other threads, the pool's idle workers would spin beside them.
    """
    return _gnu_parallel() or _microsoft_parallel()


def _gnu_parallel() -> Parallel | None:
    """The entry that GCC's code calls. Outside Windows, LLVM's and Intel's runtimes have it too."""
    address = native_symbol("GOMP_parallel")
    if not address:
        return None
    parallel = CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(address)
    return lambda function, argument, threads: parallel(function, argument, threads, 0)


def _microsoft_parallel() -> Parallel | None:
    """The entries that MSVC's code calls, as torch's does on Windows."""
    fork_address = native_symbol("_vcomp_fork")
    count_address = native_symbol("_vcomp_set_num_threads")
    if not (fork_address and count_address):
        return None
    fork = CFUNCTYPE(None, c_int, c_int, c_void_p, c_void_p)(fork_address)
    set_threads_of_next_fork = CFUNCTYPE(None, c_int)(count_address)

    def parallel(function: int, argument: int, threads: int) -> None:
        set_threads_of_next_fork(threads)
        fork(True, 1, function, argument)  # in parallel, and with one argument

    return parallel


def threads_for(elements: int) -> int:
    """All of torch's threads, or one. OpenMP would end and restart threads for any other number."""
    return torch.get_num_threads() if elements >= PARALLEL_FROM else 1


def run_on_threads(kernel: Kernel, arguments: int, threads: int) -> None:
    if threads <= 1:
        kernel(arguments)
    elif parallel := openmp_parallel():
        parallel(kernel.address, arguments, threads)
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
