"""``torch.autograd.grad`` and ``backward(inputs=...)`` with respect to cast weights.

Both are given the weights' gradient accumulators in the place of the weights. So the backward pass
runs with a cast weight's methods on, as recomputed layers need. And a weight can have two
accumulators, since casting gave it a new one while an earlier graph may still lead to the old.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Edges = Callable[[Any], Sequence[Any]]
"""Gives what to differentiate by in the place of one input."""


def backward(args: Sequence[Any], kwargs: Mapping[str, Any], edges_of: Edges) -> None:
    edges = [edge for tensor in kwargs["inputs"] for edge in edges_of(tensor)]
    torch.autograd.backward(*args, **{**kwargs, "inputs": edges})


def grad(args: Sequence[Any], kwargs: Mapping[str, Any], edges_of: Edges) -> tuple[Any, ...]:
    """A cast weight's gradient comes in fp32, as it did before the cast."""
    outputs, inputs = args
    edges = [edges_of(tensor) for tensor in inputs]
    options = {**kwargs, "allow_unused": True, "materialize_grads": False}
    found = iter(torch.autograd.grad(outputs, [edge for own in edges for edge in own], **options))
    gradients: list[Tensor | None] = []
    for index, (tensor, own) in enumerate(zip(inputs, edges, strict=True)):
        parts = [part for _, part in zip(own, found, strict=False) if part is not None]
        if isinstance(own[0], GradientEdge) and own[0] is not tensor:
            parts = [part.float() for part in parts]
        if parts:
            gradients.append(sum(parts[1:], parts[0]))
        elif kwargs["materialize_grads"]:
            gradients.append(torch.zeros_like(tensor, requires_grad=kwargs["create_graph"]))
        elif kwargs["allow_unused"]:
            gradients.append(None)
        else:
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the "
                "graph. Set allow_unused=True if this is the desired behavior."
            )
    return tuple(gradients)
