"""What a run leaves behind, and the distance between two runs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


class WeightSample(NamedTuple):
    first: np.ndarray[Any, Any]
    last: np.ndarray[Any, Any]
    share: float
    """How many elements of the model each of these stands for."""


@dataclass(frozen=True)
class RankResult:
    """What one process has seen. The lists have an item for each step."""

    ranks: int
    steps: int
    optimizers: list[str]
    losses: list[float | None]
    """The sum of the losses that were backpropagated before the step."""
    step_seconds: list[float]
    iteration_seconds: list[float]
    """The times from the end of one step to the end of the next."""
    state_bytes: int
    peak_bytes: int
    coarsest_bits: int
    is_exact: bool
    weights: dict[str, WeightSample]


@dataclass(frozen=True)
class Run:
    ranks: Sequence[RankResult]
    failure: Literal["out of memory", "refused", "failed", "no step"] | None = None
    reason: str = ""
    """A refusal's message, or the end of the output of a run that failed."""

    @property
    def steps(self) -> int:
        return min((rank.steps for rank in self.ranks), default=0)

    @property
    def losses(self) -> list[float | None]:
        """Each step's mean over the ranks that have a loss."""
        means = []
        for step in range(self.steps):
            losses = [loss for rank in self.ranks if (loss := rank.losses[step]) is not None]
            means.append(sum(losses) / len(losses) if losses else None)
        return means

    def figures(self) -> dict[str, Any]:
        """The figures for the table and for JSON. Each is that of the rank where it is largest."""

        def largest(values: list[Any]) -> Any:
            return max((value for value in values if value is not None), default=None)

        return {
            "optimizer": ", ".join(self.ranks[0].optimizers) if self.ranks else None,
            "losses": self.losses,
            "step_seconds": largest([_typical(rank.step_seconds) for rank in self.ranks]),
            "iteration_seconds": largest([_typical(x.iteration_seconds) for x in self.ranks]),
            "state_bytes": largest([rank.state_bytes for rank in self.ranks]),
            "peak_bytes": largest([rank.peak_bytes for rank in self.ranks]),
            "out_of_memory": self.failure == "out of memory",
        }


def _typical(seconds: list[float]) -> float | None:
    """The median, without the first, which makes the state and compiles."""
    return statistics.median(seconds[1:] or seconds) if seconds else None


class Distance(NamedTuple):
    """Norms of the difference between two runs' moves, over the norms of the first run's."""

    overall: float
    tensors: dict[str, float]
    worst: list[str]
    """The tensors' names, from the one that adds the most to the difference to the least."""
    has_same_start: bool
    stock_move: float
    """The norm of the first run's move."""


def distance(stock: Run, other: Run) -> Distance:
    squares: dict[str, np.ndarray[Any, Any]] = {}
    has_same_start = True
    for stock_rank, other_rank in zip(stock.ranks, other.ranks, strict=False):
        for name in stock_rank.weights | other_rank.weights:
            theirs, ours = stock_rank.weights.get(name), other_rank.weights.get(name)
            if theirs and ours:
                has_same_start &= _is_same_start(theirs.first, ours.first)
            squares[name] = squares.get(name, 0) + _squares(theirs, ours)
    worst = sorted(squares, key=lambda name: -np.nan_to_num(squares[name][0], nan=math.inf))
    tensors = {name: _relative(values) for name, values in squares.items()}
    total = sum(squares.values(), np.zeros(3))
    return Distance(_relative(total), tensors, worst, has_same_start, math.sqrt(total[1]))


def _is_same_start(theirs: np.ndarray[Any, Any], ours: np.ndarray[Any, Any]) -> bool:
    """Weights that were cast before the first step have been rounded to their master bits."""
    return theirs.shape == ours.shape and np.allclose(theirs, ours, rtol=2**-7, atol=0)


def _squares(theirs: WeightSample | None, ours: WeightSample | None) -> np.ndarray[Any, Any]:
    """The squared norms of the moves' difference, of their move, and of ours."""
    moves = [np.zeros(1) if x is None else x.last - x.first for x in (theirs, ours)]
    their_move, our_move = moves
    share = next(sample.share for sample in (theirs, ours) if sample)
    is_alike = their_move.shape == our_move.shape
    difference = our_move - their_move if is_alike else np.concatenate(moves)
    return np.array([share * np.square(x).sum() for x in (difference, their_move, our_move)])


def _relative(squares: np.ndarray[Any, Any]) -> float:
    """If the first run has not moved the weights, the other's move is the measure."""
    difference, theirs, ours = squares.tolist()
    return math.sqrt(difference / (theirs or ours)) if difference else 0.0
