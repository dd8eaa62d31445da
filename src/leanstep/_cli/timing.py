"""Time optimizer steps against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]


def distilgpt2_shapes() -> list[Shape]:
    """The 76 tensors of distilgpt2: 81,912,576 parameters."""
    width = 768

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    embeddings: list[Shape] = [(50257, width), (1024, width)]
    block = attention + feed_forward
    return embeddings + 6 * block + norm


def make_parameters(
    shapes: Iterable[Shape], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> list[torch.nn.Parameter]:
    """Seeded random weights, each with a gradient attached."""
    # Drawing every element would take longer than the benchmark. The pool's length is a prime,
    # so that its repeats line up with no row or block.
    pool = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(device)
    weight_pool = (0.02 * pool).to(dtype)
    gradient_pool = (1e-3 * pool.flip(0)).to(dtype)

    def tiled(source: torch.Tensor, shape: Shape) -> torch.Tensor:
        tensor = source.new_empty(shape)
        for piece in tensor.view(-1).split(len(source)):
            piece.copy_(source[: len(piece)])
        return tensor

    parameters = []
    for shape in shapes:
        parameter = torch.nn.Parameter(tiled(weight_pool, shape))
        parameter.grad = tiled(gradient_pool, shape)
        parameters.append(parameter)
    return parameters


@dataclass(frozen=True)
class Timings:
    """The seconds that each contender took, round by round."""

    seconds: Mapping[str, list[float]]

    def median(self, name: str) -> float:
        """Seconds of a typical call."""
        return statistics.median(self.seconds[name])

    def ratio(self, name: str, baseline: str) -> float:
        """The median of each round's ratio, in which slow drift of the machine cancels."""
        pairs = zip(self.seconds[name], self.seconds[baseline], strict=True)
        return statistics.median(seconds / baseline_seconds for seconds, baseline_seconds in pairs)


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 20,
    warmup: int = 2,
    prepare: Callable[[str], object] | None = None,
    synchronize: Callable[[], object] = lambda: None,
) -> Timings:
    """Call every contender once a round, and time each call.

    Args:
        contenders: The calls to time, by name.
        rounds: Timed rounds.
        warmup: Rounds before those, in which state is allocated and kernels compile.
        prepare: Called with the contender's name before each call, outside the clock.
        synchronize: Waits for a device or for other ranks, on both sides of each call.
    """
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, got {rounds}")
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(-warmup, rounds):
        # The order stays fixed: nobody runs twice in a row and finds its own data in the cache.
        for name in names:
            if prepare is not None:
                prepare(name)
            synchronize()
            start = time.perf_counter()
            contenders[name]()
            synchronize()
            elapsed = time.perf_counter() - start
            if round_number >= 0:
                seconds[name].append(elapsed)
    return Timings(seconds)
