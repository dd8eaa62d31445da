"""Where a device's bookkeeping lives, and how host numbers get there, in a CUDA graph or not."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def control_device(device: torch.device) -> torch.device:
    """Where step counts, norms and other float64 scalars for `device` live."""
    return device if device.type == "cuda" else CPU


def slice_elements(device: torch.device, on_cpu: int) -> int:
    """How many elements to pass through scratch memory at a time.

    An accelerator takes more than a CPU, since each launch costs it time.
    """
    return on_cpu if device.type == "cpu" else 1 << 22


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy numbers from the host to a device, without waiting for the work queued there.

    A CUDA graph that captures this repeats the transfer at each replay. The source stays valid,
    since torch never recycles pinned memory that was both allocated and read during a capture.
    """
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return tensor.to(device)
    return _send(torch.empty_like(tensor, device=device), tensor)


def upload_into(target: Tensor, values: Any) -> None:
    """Like `upload`, into a tensor that exists."""
    tensor = torch.tensor(values, dtype=target.dtype, device="cpu").view(target.shape)
    if target.is_cuda:
        _send(target, tensor)
    else:
        target.copy_(tensor)


def _send(target: Tensor, tensor: Tensor) -> Tensor:
    with torch.cuda.device(target.device):  # torch looks for a capture on the current device alone
        return target.copy_(tensor.pin_memory(), non_blocking=True)


def current_stream(device: torch.device) -> Any:
    """The stream that takes work for `device`, or None for a device that has no streams."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def on_stream(stream: Any) -> AbstractContextManager[object]:
    """A context in which a stream that `current_stream` returned is current again."""
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def keep_for_current_stream(tensor: Tensor) -> None:
    """Keep the stream that made a tensor from reusing its memory while the current one reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is now being recorded into a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, work: str) -> None:
    """Raise during a CUDA graph's capture, since `work` must happen once and not at each replay."""
    if is_capturing(device):
        raise RuntimeError(
            f"the optimizer must first {work}, which cannot be part of a CUDA graph. Take an "
            "ordinary step just before the capture, with the same options and kinds of gradients"
        )


class HostCopy:
    """A copy from a device to the host that is polled, so that nothing waits for it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = None
        self._device = tensor.device
        if tensor.is_cuda:
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    def arrived(self) -> Tensor | None:
        """Return the copy if it is known to be complete, and otherwise None."""
        if self._event is None:
            return self._copy
        if is_capturing(self._device):  # querying the event would end the capture
            return None
        return self._copy if self._event.query() else None


class LaggingCopy:
    """Follows a tensor of numbers from the host, without ever waiting for its device."""

    def __init__(self) -> None:
        self._in_flight: HostCopy | None = None

    def latest(self, tensor: Tensor) -> list[float] | None:
        """The newest numbers that have arrived, if any have since the last call."""
        if is_capturing(tensor.device):
            return None
        if tensor.is_cpu:
            return tensor.tolist()
        arrived = self._in_flight.arrived() if self._in_flight else None
        if self._in_flight is None or arrived is not None:
            self._in_flight = HostCopy(tensor)
        return None if arrived is None else arrived.tolist()

    def forget(self) -> None:
        """Drop the copy that is on its way, since the host knows newer numbers."""
        self._in_flight = None
