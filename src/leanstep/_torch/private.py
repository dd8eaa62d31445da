"""Every use of torch's private interfaces, each with its reason."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map as tree_map

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T", bound=Tensor)

# Native code


def native_symbol(name: str) -> int | None:
    """The address of a C function of torch, or of a library that it was linked with.

    Without the stable C interface, tensors are checked from Python. Without OpenMP's entry,
    kernels run on plain threads.
    """
    # In the order of the linker, so that a preloaded OpenMP runtime is the one that torch uses.
    for library in (None, torch._C.__file__):
        with suppress(OSError, AttributeError, TypeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value
    return None


TENSOR_RECORD_BYTES = 208  # at least as far as a TensorImpl's dispatch keys
TENSOR_POINTERS = (16, 40)  # to its storage and version; only prefetched, so harmless if wrong


class TensorOffsets(NamedTuple):
    handle: int
    """Of the C++ tensor in a Python tensor."""
    keys: int
    """Of the dispatch keys in the record that the handle points to."""


def dispatch_keys(tensor: Tensor) -> int:
    """They tell device type, layout, subclasses and lazy negation apart."""
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def tensor_offsets() -> TensorOffsets | None:
    """The C interface cannot tell whether a tensor is dense and plain, but its raw record can.

    The offsets are found by searching known tensors, and so are not tied to one release of torch.
    Without them, tensors are checked from Python.
    """
    dense = torch.ones(2, dtype=torch.complex64, device="cpu")
    samples = (dense, dense.conj())

    def find(places: list[int], words: list[int], offsets: range) -> int:
        found = ([ctypes.c_uint64.from_address(p + at).value for p in places] for at in offsets)
        return next(at for at, read in zip(offsets, found, strict=True) if read == words)

    try:
        records, keys = [sample._cdata for sample in samples], list(map(dispatch_keys, samples))
        in_object = range(object.__basicsize__, Tensor.__basicsize__, 8)
        return TensorOffsets(
            find(list(map(id, samples)), records, in_object),
            find(records, keys, range(0, TENSOR_RECORD_BYTES, 8)),
        )
    except (AttributeError, StopIteration):
        return None


# Tensors


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, without the sort that the public methods insist on."""
    return tensor._indices(), tensor._values()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch."""
    if targets:
        torch._foreach_copy_(targets, sources)


def never_traced(function: _F) -> _F:
    """As `torch.compiler.disable`, without the wrapper that makes each call take microseconds."""
    from torch._dynamo.eval_frame import set_code_exec_strategy  # type: ignore[attr-defined]
    from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def is_view(tensor: Tensor) -> bool:
    """Only autograd knows. A gradient that it made is none."""
    return tensor._base is not None


def storageless(kind: type[_T], like: Tensor, device: torch.device) -> _T:
    """As torch's guide to subclasses makes them. Asking for its address raises, and gives no 0."""
    tensor = kind._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an operation changes in place. Only its schema tells."""
    declared = op._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    )


def versions(tensors: Sequence[Tensor]) -> list[object]:
    """Autograd's counts of writes. Without them, every tensor's is advanced on its own."""
    return [None if x.is_inference() else getattr(x, "_version", None) for x in tensors]


def local_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each DTensor's shard, and any other tensor itself. `to_local` takes 20 times as long."""
    found = list(map(getattr, tensors, repeat("_local_tensor"), tensors))
    if {*map(type, found)} <= {Tensor, torch.nn.Parameter}:
        return found
    found = [x.to_local().detach() if hasattr(x, "to_local") else x for x in found]
    return [_unwrapped(x.trigger_wait() if hasattr(x, "trigger_wait") else x) for x in found]


def has_wrappers(tensors: Sequence[Tensor]) -> bool:
    """Whether any keeps its values in other tensors, as a DTensor does."""
    kinds: set[Any] = {*map(type, tensors)}
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in kinds)


def _unwrapped(tensor: Any) -> Any:
    """torchao's float8 weights only wrap a float tensor, to change what FSDP sends of it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    inner = [getattr(tensor, name) for name in names]
    alike = [x for x in inner if (x.shape, x.dtype) == (tensor.shape, tensor.dtype)]
    has_no_scale = len(inner) == 1 and not context
    is_for_sending = hasattr(tensor, "fsdp_pre_all_gather") and names[0] in ("_tensor", "_data")
    return alike[0] if len(alike) == 1 and (has_no_scale or is_for_sending) else tensor


def dtensor_specs(tensors: Sequence[Any]) -> list[Any]:
    """Each DTensor's mesh, placements and shape in one object, lists of which compare quickly."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(None)))


def make_dtensor(local: Tensor, mesh: Any, placements: tuple[Any, ...], shape: torch.Size) -> Any:
    """A DTensor on the memory of `local`. `from_local` would move offloaded state."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch.empty(shape, device="meta").stride()
    spec = DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, strides, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def replace_local(dtensor: Any, local: Tensor) -> Any:
    """A DTensor like this one around another shard."""
    return type(dtensor)(local, dtensor._spec, requires_grad=False)


# Optimizers and wrappers


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> Iterable[Callable[..., Any]]:
    """The "pre" or "post" hooks, which only torch's own `load_state_dict` would call."""
    return [*getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", {}).values()]


def hook_step(kind: type[torch.optim.Optimizer]) -> None:
    """Give a class's `step` torch's wrapper for hooks and the profiler, unless it has it.

    torch goes by a flag on the function, which `functools.wraps` copies to a subclass's `step`. It
    also runs the hooks twice when one wrapped `step` calls another. Here only the outermost does.
    """
    step = kind.step
    if getattr(step, "hooked", None) is step:
        return
    with_hooks = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def once(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_step:
            return step(self, *args, **kwargs)
        self._is_in_step = True
        try:
            return with_hooks(self, *args, **kwargs)
        finally:
            self._is_in_step = False

    once.hooked = once  # type: ignore[attr-defined]  # torch leaves a true flag's function alone
    kind.step = once  # type: ignore[method-assign]


def mark_stepped(optimizer: Any) -> None:
    """Without this, a scheduler warns that `step()` was never called."""
    optimizer._opt_called = True


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside a `torch.compile` wrapper. Without this, users must pass it themselves."""
    return getattr(model, "_orig_mod", model)


def device_types(group: dist.ProcessGroup) -> list[str]:
    """Those whose tensors a process group carries."""
    return [device.type for device in group._device_types]


def ddp_parameters(model: Any) -> list[Tensor]:
    """Those that were trainable when DDP wrapped the model."""
    return [
        p for bucket in model.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()
    ]


def is_fsdp_piece(param: Tensor) -> bool:
    """Whether the first FSDP has made the parameter a flat piece of a tensor."""
    return hasattr(param, "_fsdp_flattened")


def joins_weights(param: Tensor) -> bool:
    """Whether it is the first FSDP's one parameter for all of a module's weights."""
    return hasattr(param, "_shapes")


def shapes_before_fsdp(model: torch.nn.Module) -> dict[Tensor, Sequence[int]]:
    """The shapes of the parameters that the first FSDP has flattened."""
    shapes: dict[Tensor, Sequence[int]] = {}
    for module in model.modules():
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            shapes.update(zip(flat._params, flat._shapes, strict=True))
    return shapes


def fsdp_modules() -> list[Any]:
    """A DTensor does not lead to the module that keeps a gathered copy of it."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule)]


def _fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that FSDP gathers for a module. Older releases have at most one."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def fsdp_modules_of(params: Sequence[Tensor]) -> list[Any]:
    """The modules for which FSDP gathers any of these parameters."""
    ids = set(map(id, params))

    def gathers_any(module: Any) -> bool:
        members = (x for group in _fsdp_groups(module) for x in group.fsdp_params)
        return any(id(member.sharded_param) in ids for member in members)

    return list(filter(gathers_any, fsdp_modules()))


def fsdp_defers_reduction(module: Any) -> bool:
    """Whether the module's gradient sync is off. FSDP has a setter for that, but no getter."""
    return not all(group.reduce_grads and group.all_reduce_grads for group in _fsdp_groups(module))


def fsdp_holds_whole_gradients(module: Any) -> bool:
    """Whether an earlier backward pass has left gradients of the module that are not reduced."""
    return any(
        member.unsharded_accumulated_grad is not None
        or getattr(getattr(member, "_unsharded_param", None), "grad", None) is not None
        for group in _fsdp_groups(module)
        for member in group.fsdp_params
    )


def ddp_averages(model: Any, ids: set[int]) -> bool:
    """Whether it averages the gradient of a parameter with one of these ids."""
    params = getattr(model, "_module_parameters", None) or model.parameters()
    return hasattr(model, "reducer") and not ids.isdisjoint(map(id, params))


def ddp_tolerates_uneven_inputs(model: Any) -> bool:
    """Whether it runs under `join()`. Without this, QAdam cannot refuse that."""
    config = getattr(model, "_join_config", None)
    return bool(config and config.enable and not config.throw_on_early_termination)


def ddp_uses_python_reducer(model: Any) -> bool:
    """That reducer calls no communication hook. Without this, QAdam cannot refuse it."""
    return bool(getattr(model, "_use_python_reducer", False))


# Autograd and process groups


class AutogradEngine(NamedTuple):
    current_task: Callable[[], int]
    queue_callback: Callable[[Callable[[], None]], None]
    """Calls a function when the current task has computed all its gradients."""


@cache
def autograd_engine() -> AutogradEngine:
    """No public hook runs at the end of a backward pass. Without one, use ordinary steps."""
    try:
        engine = torch.autograd.Variable._execution_engine
        return AutogradEngine(torch._C._current_graph_task_id, engine.queue_callback)
    except AttributeError as error:
        raise RuntimeError(
            f"step_in_backward() cannot work with torch {torch.__version__}; use step()"
        ) from error


def plain_tensors() -> AbstractContextManager[object]:
    """Turns off subclasses' `__torch_function__`, as torch's guide to subclasses does."""
    return torch._C.DisableTorchFunctionSubclass()


def default_store() -> Any:
    """The process group's store, through which ranks compare seeds. Without it, they skip that."""
    get_store = getattr(dist.distributed_c10d, "_get_default_store", None)
    return get_store() if get_store else None
