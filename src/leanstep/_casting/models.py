"""Finds the weights from which a model's own code takes the dtype to compute or to save in."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]


def weights_that_set_a_dtype(model: nn.Module) -> list[Tensor]:
    """The weights that must stay in fp32, since the model would change with their dtype.

    In transformers and diffusers ``model.dtype`` is that of the first weight. Pipelines compute in
    it, and saved configurations name it. Recurrent layers refuse an input of another dtype.
    """
    with _DtypeReads() as reads:
        for module in model.modules():
            if isinstance(getattr(type(module), "dtype", None), property):
                with contextlib.suppress(Exception):  # the script may never ask this module
                    module.dtype  # noqa: B018
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    return [*reads.tensors, *(param for module in recurrent for param in module.parameters())]


class _DtypeReads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function == _GET_DTYPE:
            self.tensors.append(args[0])
        return function(*args, **(kwargs or {}))
