"""Moves state to the host and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep._compat import plain_tensors
from leanstep._state.manager import AllState


def is_on_accelerator(value: object) -> bool:
    return isinstance(value, Tensor) and not (value.is_cpu or value.is_meta)


@contextmanager
def on_host(state: AllState) -> Iterator[None]:
    """One tensor is replaced at a time, so the device never holds two copies."""
    moved: list[tuple[dict[Any, Any], Any, torch.device]] = []
    try:
        for entry in (entry for entry in state.values() if isinstance(entry, dict)):
            for key in [key for key in entry if is_on_accelerator(entry[key])]:
                moved.append((entry, key, entry[key].device))
                _move(entry, key, torch.device("cpu"))
        if moved and torch.accelerator.is_available():
            torch.accelerator.empty_cache()  # for other libraries and processes to use
        yield
    finally:
        for entry, key, device in moved:
            if isinstance(entry.get(key), Tensor):
                _move(entry, key, device)


def _move(entry: dict[Any, Any], key: Any, device: torch.device) -> None:
    # Through `data`, so that it stays the tensor that its owner knows, and no reference pins it.
    with torch.inference_mode(entry[key].is_inference()), plain_tensors():
        entry[key].data = entry[key].to(device, copy=True)
