"""Plays the simulated device's trace against assumed rates. It is a model, and no measurement.

Its assumptions are pessimistic. Each direction of the link takes one copy at a time, so a small
table waits behind a large load. The device takes one kernel at a time, whatever a stream's
priority, so a kernel on a side stream waits for the running matrix product. The host is taken to
queue its work ahead of the device.
"""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

_SECONDS_TO_START = 3e-6
_SMALL_KERNEL_BYTES = 4096  # such a kernel handles single numbers, which a scale model keeps


class Card(NamedTuple):
    link: float
    """Bytes in a second, each way."""
    flops: float
    memory: float
    """Bytes in a second."""


def end_times(trace: Sequence[Any], card: Card, tokens: int, scale: float) -> list[float]:
    """When each entry of a trace ends. Sizes count `scale` times, as the trace is of a small model.

    The size of a "product" is the number of weights that it multiplies by each token.
    """
    unmet = [len(entry.after) for entry in trace]
    followers: list[list[int]] = [[] for _ in trace]
    for number, entry in enumerate(trace):
        for earlier in entry.after:
            followers[earlier].append(number)
    ready_at, ends, free_at = [0.0] * len(trace), [0.0] * len(trace), dict[str, float]()
    ready = [(0.0, number) for number, count in enumerate(unmet) if not count]
    while ready:
        time, number = heapq.heappop(ready)
        engine, seconds = _cost(trace[number], card, tokens, scale)
        ends[number] = free_at[engine] = max(time, free_at.get(engine, 0)) + seconds
        for follower in followers[number]:
            ready_at[follower] = max(ready_at[follower], ends[number])
            unmet[follower] -= 1
            if not unmet[follower]:
                heapq.heappush(ready, (ready_at[follower], follower))
    return ends


def _cost(entry: Any, card: Card, tokens: int, scale: float) -> tuple[str, float]:
    """The engine that an entry takes, and for how long."""
    size = entry.size * scale
    if entry.kind in ("upload", "download"):
        return entry.kind, _SECONDS_TO_START + size / card.link
    if entry.kind.startswith("small "):
        return entry.kind.removeprefix("small "), _SECONDS_TO_START
    if entry.kind == "product":
        return "kernels", 2 * size * tokens / card.flops
    is_small = entry.size <= _SMALL_KERNEL_BYTES
    return "kernels", _SECONDS_TO_START + (0 if is_small else size / card.memory)
