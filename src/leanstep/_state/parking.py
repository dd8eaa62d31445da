"""Moves state to the host and back, or keeps it there."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._state.manager import AllState
from leanstep._torch.pinned import is_pinned
from leanstep._torch.private import is_moved_by_lightning, make_dtensor, plain_tensors


def is_on_accelerator(value: object) -> bool:
    return isinstance(value, Tensor) and not (value.is_cpu or value.is_meta)


class OffloadedState(defaultdict[Any, Any]):
    """An `optimizer.state` that does not show Lightning the entries that must stay on the host."""

    def items(self) -> Any:
        if not is_moved_by_lightning():
            return super().items()
        return [(key, entry) for key, entry in super().items() if not _is_offloaded(entry)]


def _is_offloaded(entry: object) -> bool:
    values = entry.values() if isinstance(entry, dict) else ()
    return any(isinstance(value, Tensor) and is_pinned(value) for value in values)


def host_copy(saved: dict[str, Any]) -> dict[str, Any]:
    """Of a saved entry, in which a DTensor stays one."""

    def copied(x: Any) -> Any:
        local = local_part(x).cpu()
        return make_dtensor(local, x.device_mesh, x.placements, x.shape) if is_dtensor(x) else local

    return {key: copied(x) if is_on_accelerator(x) else x for key, x in saved.items()}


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
