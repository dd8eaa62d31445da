"""Print measurements beside their targets, and let the command line choose among rows."""

import argparse
import importlib.util
import logging
import os
import platform
import re
from collections.abc import Collection
from pathlib import Path

import torch


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"threads: {torch.get_num_threads()}, torch {torch.__version__}"
    )


def peer_optimizer(package: str, name: str) -> type[torch.optim.Optimizer] | None:
    """An optimizer class of bitsandbytes or torchao, or None where it is not installed."""
    if importlib.util.find_spec(package) is None:
        return None
    # On import they look for optional kernels, also online, and log each one that is missing.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    logging.disable(logging.WARNING)
    try:
        return getattr(importlib.import_module(f"{package}.optim"), name)
    finally:
        logging.disable(logging.NOTSET)


def parse_rows(description: str, names: Collection[str]) -> argparse.Namespace:
    """Parse the command line. `.rows` holds the chosen names, by default all of them."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(names)}")
    parser.add_argument("--no-peers", action="store_true", help="skip other libraries")
    arguments = parser.parse_args()
    for row in arguments.rows:
        if row not in names:
            parser.error(f"no row is named {row!r}; choose from {', '.join(names)}")
    arguments.rows = arguments.rows or list(names)
    return arguments


def table_row(label: str, value: float, target: float | None = None) -> None:
    """One row of a Markdown table, which `gpu.py` collects."""
    print(f"| {label} | {value:.3g} | {' '.join(verdict(value, target).split())} |", flush=True)


def verdict(value: float, target: float | None) -> str:
    """Judge a value that must not exceed its target. NaN misses."""
    if target is None:
        return ""
    return f"<= {target:<6.3g} {'met' if value <= target else 'MISSED'}"
