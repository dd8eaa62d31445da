"""Counts the memory of a forward and a backward pass, which run on fake tensors.

A fake tensor has a shape and a dtype, but no memory. Every operation passes through `_Tally`,
which adds up the storages that are alive.
"""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep._cli.fit.inputs import forward
from leanstep._torch.private import (
    TorchDispatchMode,
    fake_mode,
    has_storage,
    is_conversion,
    is_fake,
    is_grouped_product,
    tree_leaves,
)

_LARGEST_REAL_TENSOR = 1 << 22
_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
_READS_VALUES = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_DEPENDS_ON_VALUES = "its pass depends on the values of its tensors"
_MOST_OPERATIONS = 15_000
"""Between two uses of weights. With more in each layer, a model would take an hour to trace."""


class Trace(NamedTuple):
    activations: int
    """The most bytes that a pass takes, beside the weights and the sums of their gradients."""
    with_gradients: int
    """The same for a pass that starts without gradients, including those that it makes."""
    outputs: int
    """The bytes of what the model returns, which `activations` takes as dropped before backward."""
    rounded: frozenset[str]
    """The names of the weights that were used in no other way than by rounding them to bf16."""


def trace(
    model: nn.Module, four_bit: set[str], batch_size: int, tokens: int, is_checkpointed: bool
) -> Trace:
    """Train a copy of `model`, which is on the meta device, on one batch under bf16 autocast."""
    tally = _Tally()
    model = _with_fake_tensors(model, tally).train()
    _remove_chance(model)
    for name in four_bit:
        layer = model.get_submodule(name.rpartition(".")[0])
        layer.forward = partial(_four_bit_linear, layer)
    if is_checkpointed:
        _enable_checkpointing(model)
    for param in model.parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(tally.take_gradient)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), tally:
        with torch.autocast("cpu", torch.bfloat16):
            loss, outputs = forward(model, batch_size, tokens)
        returned = {tensor.untyped_storage() for tensor in _tensors(outputs)}
        output_bytes = sum(storage.nbytes() for storage in returned)
        del outputs, returned
        tally.is_in_forward = False
        loss.backward()
    rounded = (name for name, param in model.named_parameters() if tally.is_only_rounded(param))
    return Trace(tally.peak, tally.peak_with_gradients, output_bytes, frozenset(rounded))


def can_checkpoint(model: nn.Module) -> bool:
    """transformers and diffusers each have a flag for it, and both end in these words."""
    flags = (name for name in dir(type(model)) if name.endswith("supports_gradient_checkpointing"))
    return any(getattr(model, flag) for flag in flags)


def _remove_chance(model: nn.Module) -> None:
    """The peak comes when LayerDrop skips no layer. SpecAugment's masks change no size."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            for name, off in (("layerdrop", 0.0), ("apply_spec_augment", False)):
                if getattr(holder, name, None):
                    setattr(holder, name, off)


def _enable_checkpointing(model: Any) -> None:
    if hasattr(model, "main_input_name"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model.enable_gradient_checkpointing()


def _with_fake_tensors(model: nn.Module, tally: "_Tally") -> nn.Module:
    """A copy of the model, with a fake tensor on the CPU for each one that it holds."""
    held = [x for module in model.modules() for x in vars(module).values() if torch.is_tensor(x)]
    fakes: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers(), *held):
        with tally.fake_mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, nn.Parameter):
                fake = nn.Parameter(fake, tensor.requires_grad)
        fakes[id(tensor)] = fake
        tally.leave_out(fake)
    return copy.deepcopy(model, fakes)


class _Tally(TorchDispatchMode):
    """Runs each operation on fake tensors, and keeps count of the bytes that are alive.

    Positions, masks and single numbers stay real while they are small, since models choose their
    way by them. Otherwise a causal model would build a mask that it does not need in training.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fake_mode = fake_mode()
        self.peak = 0
        self.peak_with_gradients = 0
        self.is_in_forward = True
        self._operations = 0
        """Those since the last use of a weight."""
        self._alive = 0
        self._gradients: dict[int, int] = {}
        """The bytes of each parameter's gradient, by the parameter's id."""
        self._gradient_bytes = 0
        self._counted: set[int] = set()
        """The ids of the storages that are alive."""
        self._uses: dict[int, set[bool]] = {}
        """By the id of a weight's storage, whether each of its uses has rounded it."""

    def leave_out(self, tensor: Tensor) -> None:
        self._counted.add(id(tensor.untyped_storage()))
        self._uses[id(tensor.untyped_storage())] = set()

    def is_only_rounded(self, param: Tensor) -> bool:
        return self._uses[id(param.untyped_storage())] == {True}

    def take_gradient(self, param: Tensor) -> None:
        """Drop a gradient, as adding it to an earlier micro-batch's would."""
        if id(param) not in self._gradients:
            self._gradients[id(param)] = param.nbytes
            self._gradient_bytes += param.nbytes
        param.grad = None

    def __torch_dispatch__(
        self,
        op: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        self._refuse_long_loops(op, inputs)
        result = self._run(op, args, kwargs, is_real=not any(map(is_fake, inputs)))
        outputs = _tensors(result)
        for tensor in outputs:
            self._count(tensor.untyped_storage())
        if op in _CONVOLUTIONS:  # their kernels work on copies in a layout of their own
            self._note_peak(sum(tensor.nbytes for tensor in (*inputs, *outputs)))
        if outputs and not op.is_view:  # type: ignore[attr-defined]
            rounds = is_conversion(op) and result.dtype == torch.bfloat16
            for tensor in inputs:
                self._uses.get(id(tensor.untyped_storage()), set()).add(rounds)
        return result

    def _refuse_long_loops(self, op: Any, inputs: list[Tensor]) -> None:
        self._operations += 1
        if any(id(tensor.untyped_storage()) in self._uses for tensor in inputs):
            self._operations = 0
        # torch asks for views and properties in places where an exception would end the process.
        may_raise = self.is_in_forward and torch.Tag.pointwise in op.tags
        if may_raise and self._operations > _MOST_OPERATIONS:
            raise ValueError("a layer loops over so many tokens that it would take too long")

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_real: bool) -> Any:
        reads_values = not _READS_VALUES.isdisjoint(op.tags)
        if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
            args = args[0], [index for given in args[1] for index in _as_positions(given)]
            reads_values = False
        if is_real and (reads_values or op.is_view):
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags or op is torch.ops.aten.nonzero.default:
            raise ValueError(_DEPENDS_ON_VALUES)
        with self.fake_mode:
            if is_grouped_product(op):  # its fake form takes only bf16, unlike the real one
                result = op(*(x.bfloat16() for x in args[:2]), *args[2:], **kwargs)
                return result.to(args[0].dtype)
            result = op(*args, **kwargs)
        if is_real and all(map(_may_be_real, _tensors(result))):
            return op(*args, **kwargs)
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self._counted:
            return
        self._counted.add(id(storage))
        self._alive += storage.nbytes()
        self._note_peak()
        weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _note_peak(self, scratch_bytes: int = 0) -> None:
        taken = self._alive + scratch_bytes
        self.peak = max(self.peak, taken)
        self.peak_with_gradients = max(self.peak_with_gradients, taken + self._gradient_bytes)

    def _free(self, storage_id: int, size: int) -> None:
        self._counted.remove(storage_id)
        self._alive -= size


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and has_storage(leaf)]


def _as_positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """For a mask, the positions at which it is true. Any other index stays as it is."""
    if index is None or index.dtype != torch.bool:
        return [index]
    if is_fake(index):
        raise ValueError(_DEPENDS_ON_VALUES)
    return index.nonzero(as_tuple=True)


def _may_be_real(tensor: Tensor) -> bool:
    return tensor.numel() <= (1 if tensor.is_floating_point() else _LARGEST_REAL_TENSOR)


def _four_bit_linear(layer: Any, inputs: Tensor) -> Tensor:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    output = _FourBitProduct.apply(inputs.bfloat16(), weight)  # type: ignore[no-untyped-call]
    return output.to(inputs.dtype)  # type: ignore[no-any-return]


class _FourBitProduct(torch.autograd.Function):
    """Takes the memory that bitsandbytes' does, which decodes the weight anew in each direction."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return inputs @ weight.to(torch.bfloat16, copy=True).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.weight.to(torch.bfloat16, copy=True), None
