"""Reentrant activation checkpoints, which run further backward passes inside the user's."""

from itertools import dropwhile
from types import FrameType

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from leanstep._frameworks import stack

_RUNS_BACKWARD = ("torch.autograd.graph", "_engine_run_backward")


def next_nodes(node: Node) -> set[Node]:
    return {following for following, _ in node.next_functions if following is not None}


def enclosing_node() -> Node | None:
    """The node of the user's pass whose Python `backward` has begun the running pass, if any."""

    def is_inside_pass(frame: FrameType) -> bool:
        return not stack.belongs_to(frame, *_RUNS_BACKWARD)

    outermost = None
    for frame in dropwhile(is_inside_pass, stack.frames()):
        if stack.belongs_to(frame, "torch.autograd.function"):
            node = stack.variable(frame)
            if isinstance(node, BackwardCFunction):
                outermost = node
    return outermost  # type: ignore[return-value]


def _running_roots() -> set[Node]:
    """The nodes at which the running backward passes began."""
    roots: set[Node | None] = set()
    for losses in stack.arguments_of(*_RUNS_BACKWARD, in_all_threads=True):
        roots.update(loss.grad_fn if isinstance(loss, Tensor) else loss.node for loss in losses)
    return {root for root in roots if root is not None}


def is_in_running_graph() -> bool:
    """Whether a running backward pass has a reentrant checkpoint ahead of it or behind it.

    Such a node is told by its name, since libraries have checkpoint functions of their own.
    """
    seen = _running_roots()
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction) and "checkpoint" in type(node).__name__.lower():
            return True
        new = next_nodes(node) - seen
        seen |= new
        waiting += new
    return False
