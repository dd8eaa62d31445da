"""Host numbers on their way to a device, inside a CUDA graph or outside one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy of host numbers on a device, without waiting for the work queued there.

    A graph that captures this repeats the transfer at each replay. Its source lasts: torch never
    recycles pinned memory that was both allocated and read during a capture.
    """
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    if device.type == "cpu":
        return tensor
    with torch.cuda.device(device):  # torch looks for a capture on the current device alone
        return tensor.pin_memory().to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` is now being recorded into a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, work: str) -> None:
    """For work that must happen once, and not again at every replay."""
    if is_capturing(device):
        raise RuntimeError(
            f"the optimizer must first {work}, which cannot be part of a CUDA graph. Take an "
            "ordinary step just before the capture, with the same options and kinds of gradients"
        )
