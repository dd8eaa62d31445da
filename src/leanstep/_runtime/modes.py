"""The modes of torch and Python in which state is read and written."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """State made in inference mode could not be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def untraced(function: _F) -> _F:
    """A step is compiled already. `torch.compile` would compile it again for each learning rate."""
    return cast(_F, torch.compiler.disable(function))
