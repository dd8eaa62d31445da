"""Moves state to the host and back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanstep._distributed.sharding import is_dtensor, local_part
from leanstep._torch.private import make_dtensor, plain_tensors


def is_on_accelerator(value: object) -> bool:
    return isinstance(value, Tensor) and not (value.is_cpu or value.is_meta)


def on_one_device(entries: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Saved entries whose tensors are all on the host if any is, apart from single numbers.

    torch's distributed checkpoints load a full state dict only into an optimizer whose own state
    dict lies on one device.
    """
    tensors = [
        local_part(value)
        for entry in entries.values()
        for value in entry.values()
        if isinstance(value, Tensor) and value.dim()
    ]
    if not (any(tensor.is_cpu for tensor in tensors) and any(map(is_on_accelerator, tensors))):
        return entries
    return {
        index: {key: _host_copy(value) for key, value in entry.items()}
        for index, entry in entries.items()
    }


def _host_copy(value: Any) -> Any:
    """A tensor's copy on the host, unless it is a single number. A DTensor stays one."""
    if not (is_on_accelerator(value) and value.dim()):
        return value
    local = local_part(value).cpu()
    if not is_dtensor(value):
        return local
    return make_dtensor(local, value.device_mesh, value.placements, value.shape)


class Parking:
    """Keeps entries of the state on the host, and remembers where their tensors were.

    One tensor is moved at a time, so the device never holds two copies.
    """

    def __init__(self) -> None:
        self._moved: dict[int, tuple[dict[Any, Any], dict[Any, torch.device]]] = {}
        """By its id, each entry with the devices of its tensors that were moved."""

    def park(self, entries: Iterable[object]) -> None:
        has_moved = False
        for entry in entries:
            if not isinstance(entry, dict):
                continue
            _, devices = self._moved.setdefault(id(entry), (entry, {}))
            for key in [key for key in entry if is_on_accelerator(entry[key])]:
                devices[key] = entry[key].device
                _move(entry, key, torch.device("cpu"))
                has_moved = True
        if has_moved and torch.accelerator.is_available():
            torch.accelerator.empty_cache()  # for other libraries and processes to use

    def bring_back(self, entries: Iterable[object]) -> None:
        for entry in entries:
            parked, devices = self._moved.pop(id(entry), ({}, {}))
            for key, device in devices.items():
                if isinstance(parked.get(key), Tensor):
                    _move(parked, key, device)

    def forget(self) -> None:
        """Let go of the parked entries, which other state has replaced."""
        self._moved.clear()

    def end(self) -> None:
        self.bring_back([entry for entry, _ in self._moved.values()])


def _move(entry: dict[Any, Any], key: Any, device: torch.device) -> None:
    # Assigning to `data` keeps the tensor the same object. So whoever holds it still has the live
    # state, and does not keep the old memory alive.
    with torch.inference_mode(entry[key].is_inference()), plain_tensors():
        entry[key].data = entry[key].to(device, copy=True)
