"""Finds the weights that a model's own code needs in fp32, whatever their gradients show."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]


def weights_that_set_a_dtype(model: nn.Module) -> list[Tensor]:
    """The weights that must stay in fp32, since the model would change with their dtype.

    In transformers and diffusers ``model.dtype`` is that of the first weight. Pipelines compute in
    it, and saved configurations name it.
    """
    with _DtypeReads() as reads:
        for module in model.modules():
            if isinstance(getattr(type(module), "dtype", None), property):
                with contextlib.suppress(Exception):  # the script may never ask this module
                    module.dtype  # noqa: B018
    return [*reads.tensors, *(param for module in model.modules() for param in _kept_by(module))]


def _kept_by(module: nn.Module) -> Iterator[Tensor]:
    # A recurrent layer refuses an input of another dtype. A table's gradient can look rounded, if
    # its rows go straight into a product, but each look-up would decode the whole table.
    if isinstance(module, nn.RNNBase | nn.Embedding | nn.EmbeddingBag):
        yield from module.parameters()
    # peft rounds an adapter's inputs, and what it merges into the model, to the adapter's dtype.
    for name in getattr(type(module), "adapter_layer_names", ()):
        adapters = getattr(module, name, None)
        if isinstance(adapters, nn.ModuleDict | nn.ParameterDict) and hasattr(module, "merge"):
            yield from adapters.parameters()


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
