"""Every use of torch's private interfaces, each with its reason."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T", bound=Tensor)

# Native code


def native_symbol(name: str) -> int | None:
    """The address of a C function of torch, or of a library that it was linked with.

    Without the stable C interface, tensors are checked from Python. Without OpenMP's entry,
    kernels run on plain threads.
    """
    libraries: tuple[str | None, ...]
    if sys.platform == "win32":
        # Windows looks in one library at a time. A bare name gives the copy that torch has loaded.
        libraries = ("torch_cpu.dll", "libiomp5md.dll")
    else:
        # The linker's order, so that a preloaded OpenMP runtime is found as torch finds it.
        libraries = (None, torch._C.__file__)
    for library in libraries:
        with suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value
    return None


def cpu_has_avx512_bf16() -> bool:
    """For releases of torch that have no public list of the CPU's features."""
    return torch.cpu._is_avx512_bf16_supported()


TENSOR_RECORD_BYTES = 208
"""How much of a tensor's raw record, its TensorImpl, is read. That includes the dispatch keys."""
TENSOR_POINTERS = (16, 40)
"""The offsets of the record's pointers to its storage and its version counter.

They are used only to prefetch, so wrong ones do no harm.
"""


class TensorOffsets(NamedTuple):
    handle: int
    """The offset, in a Python tensor, of the pointer to the C++ tensor's record."""
    keys: int
    """The offset of the dispatch keys in that record."""


def dispatch_keys(tensor: Tensor) -> int:
    """A tensor's dispatch keys, which show its device type, layout, subclass and lazy negation."""
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def tensor_offsets() -> TensorOffsets | None:
    """Where native code finds a tensor's dispatch keys, or None if that is unknown.

    The C interface cannot tell whether a tensor is dense and plain, but its raw record can.
    The offsets are found by searching known tensors, and so are not tied to one release of torch.
    Without them, tensors are checked from Python.
    """
    dense = torch.ones(2, dtype=torch.complex64, device="cpu")
    samples = (dense, dense.conj())
    try:
        records = [sample._cdata for sample in samples]
        keys = [dispatch_keys(sample) for sample in samples]
    except AttributeError:
        return None
    in_object = range(object.__basicsize__, Tensor.__basicsize__, 8)
    handle_offset = _find_offset([id(sample) for sample in samples], records, in_object)
    if handle_offset is None:
        return None
    keys_offset = _find_offset(records, keys, range(0, TENSOR_RECORD_BYTES, 8))
    if keys_offset is None:
        return None
    return TensorOffsets(handle_offset, keys_offset)


def _find_offset(addresses: list[int], words: list[int], offsets: range) -> int | None:
    """The first offset at which the object at each address holds its 64-bit word."""
    for offset in offsets:
        found = [ctypes.c_uint64.from_address(address + offset).value for address in addresses]
        if found == words:
            return offset
    return None


# Tensors


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values, without the sort that the public methods insist on."""
    return tensor._indices(), tensor._values()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target, all in one launch."""
    if targets:
        torch._foreach_copy_(targets, sources)


def never_traced(function: _F) -> _F:
    """Keep `torch.compile` out of a function.

    `torch.compiler.disable` does the same with a wrapper, which makes each call take microseconds.
    """
    from torch._dynamo.eval_frame import set_code_exec_strategy  # type: ignore[attr-defined]
    from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def storage_owners(tensor: Tensor) -> int:
    """How many tensors lie on a dense tensor's storage, including the tensor itself.

    Views count, and so do the results of `.data` and `detach()`, which leave no other trace.
    """
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` is an owner too


def has_storage(tensor: Tensor) -> bool:
    """Whether it has a storage, which sparse tensors and those of `torch.func` lack."""
    return torch._C._has_storage(tensor)


def is_any_storage_shared(tensors: Iterable[Tensor]) -> bool:
    """Whether any of the dense tensors has several `storage_owners`. `map` keeps the loop in C."""
    storages = list(map(Tensor.untyped_storage, tensors))
    counts = map(torch._C._storage_Use_Count, map(attrgetter("_cdata"), storages))
    return max(counts, default=0) > 2


def other_gradient_references(params: Iterable[Tensor]) -> int:
    """The most references that any parameter's gradient has, apart from ``.grad`` itself."""
    return _most_gradient_references(params) - _references_to_lone_gradient()


def _most_gradient_references(params: Iterable[Tensor]) -> int:
    return max(map(sys.getrefcount, map(attrgetter("grad"), params)))


@cache
def _references_to_lone_gradient() -> int:
    """Releases of torch differ in whether their own reference counts."""
    param = torch.empty(0, device="cpu")
    param.grad = torch.empty(0, device="cpu")
    return _most_gradient_references([param])


def keeping_versions(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """Hides the block's writes from autograd, which is right only if the block undoes them."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors))


def storageless(kind: type[_T], like: Tensor, device: torch.device) -> _T:
    """A tensor of the subclass `kind` without storage, made as in torch's guide to subclasses.

    Asking for its address raises, where it would otherwise return 0. Its storage has no bytes, so
    code that goes by the storage's size reads none.
    """
    tensor = kind._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=device, storage_size=0
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def refuse_as_data(kind: type[Tensor], message: str) -> torch.library.Library:
    """Make ``tensor.data = other`` raise if only `other` is of the storageless class `kind`.

    The assignment would copy a null address, and reading it would crash the process. It calls no
    method of `other`, and only asks one operator whether the two are compatible. So that operator
    gets a kernel for tensor subclasses, which gives torch's own answer in every other case. The
    kernel lasts as long as the result.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, other: Tensor) -> Any:
        if isinstance(other, kind) and not isinstance(tensor, kind):
            raise RuntimeError(message)
        return operator.decompose(tensor, other)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, never_traced(is_compatible), "PythonTLSSnapshot")
    return library


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an operation changes in place. Only its schema tells."""
    declared = op._schema.arguments
    names = [argument.name for argument in declared]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [
        given.get(argument.name)
        for argument in declared
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tree_leaves(written)


def versions(tensors: Sequence[Tensor]) -> list[object]:
    """Each tensor's version, which is autograd's count of the writes to it, or None if unknown.

    Without the versions, a step advances the counter of each tensor separately.
    """
    return [None if x.is_inference() else getattr(x, "_version", None) for x in tensors]


def local_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each DTensor's shard, and any other tensor itself. `to_local` takes 20 times as long."""
    # This runs at every step, so `map` keeps the loops in C for all but tensor subclasses.
    found = list(map(getattr, tensors, repeat("_local_tensor"), tensors))
    if {*map(type, found)} <= {Tensor, torch.nn.Parameter}:
        return found
    found = [x.to_local().detach() if hasattr(x, "to_local") else x for x in found]
    return [_unwrapped(x.trigger_wait() if hasattr(x, "trigger_wait") else x) for x in found]


def has_wrappers(tensors: Sequence[Tensor]) -> bool:
    """Whether any of the tensors keeps its values in other tensors, as a DTensor does."""
    kinds: set[Any] = {*map(type, tensors)}
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in kinds)


def _unwrapped(tensor: Any) -> Any:
    """The tensor inside a subclass that only wraps it, and any other tensor itself.

    torchao's float8 weights are such wrappers. They change only what FSDP sends of a float tensor.
    """
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    inner = [getattr(tensor, name) for name in names]
    alike = [x for x in inner if (x.shape, x.dtype) == (tensor.shape, tensor.dtype)]
    has_no_scale = len(inner) == 1 and not context
    is_for_sending = hasattr(tensor, "fsdp_pre_all_gather") and names[0] in ("_tensor", "_data")
    return alike[0] if len(alike) == 1 and (has_no_scale or is_for_sending) else tensor


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold a wrapper's data, such as the codes and scales of torchao's."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for x in members if isinstance(x, Tensor) for inner in inner_tensors(x)]


def dtensor_specs(tensors: Sequence[Any]) -> list[Any]:
    """Each DTensor's spec, and None for any other tensor.

    A spec holds the mesh, the placements and the shape. Lists of specs compare quickly.
    """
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


def fake_mode() -> AbstractContextManager[object]:
    """A mode in which operations make tensors that have a shape and a device, but no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_conversion(op: object) -> bool:
    """Whether it is the operator behind `Tensor.to`, and behind autocast's casts."""
    return op is torch.ops.aten._to_copy.default


def is_grouped_product(op: object) -> bool:
    """Whether it is the operator that multiplies each expert's tokens by that expert's weight."""
    return op is torch.ops.aten._grouped_mm.default


# Optimizers and wrappers


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> Iterable[Callable[..., Any]]:
    """The optimizer's "pre" or "post" hooks for loading, which only torch's own method calls."""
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

    # torch does not wrap a function whose flag is true. A flag that was copied is not the function.
    once.hooked = once  # type: ignore[attr-defined]
    kind.step = once  # type: ignore[method-assign]


@contextmanager
def without_global_step_hooks() -> Iterator[None]:
    """Inside, a step runs none of the hooks that were registered for all optimizers."""
    module = sys.modules["torch.optim.optimizer"]
    with mock.patch.multiple(
        module, _global_optimizer_pre_hooks={}, _global_optimizer_post_hooks={}
    ):
        yield


def mark_stepped(optimizer: Any) -> None:
    """Tell schedulers that the optimizer has stepped, or they warn that `step()` was not called."""
    optimizer._opt_called = True


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside a `torch.compile` wrapper. Without this, users must pass it themselves."""
    return getattr(model, "_orig_mod", model)


def device_types(group: dist.ProcessGroup) -> list[str]:
    """The types of the devices whose tensors a process group can send."""
    return [device.type for device in group._device_types]


def ddp_parameters(model: Any) -> list[Tensor]:
    """The parameters that were trainable when DDP wrapped the model."""
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return [param for bucket in buckets for param in bucket.parameters()]


def is_fsdp_piece(param: Tensor) -> bool:
    """Whether FSDP1 has made the parameter a flat piece of a tensor."""
    return hasattr(param, "_fsdp_flattened")


def joins_weights(param: Tensor) -> bool:
    """Whether the parameter is the flat one in which FSDP1 joins all of a module's weights."""
    return hasattr(param, "_shapes")


def shapes_before_fsdp(model: torch.nn.Module) -> dict[Tensor, Sequence[int]]:
    """The original shapes of the parameters that FSDP1 has flattened."""
    shapes: dict[Tensor, Sequence[int]] = {}
    for module in model.modules():
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            shapes.update(zip(flat._params, flat._shapes, strict=True))
    return shapes


def fsdp_modules() -> list[Any]:
    """All modules that `fully_shard` was applied to.

    They come from torch's registry, since a DTensor does not lead to the module that keeps a
    gathered copy of it.
    """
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
        return any(
            id(member.sharded_param) in ids
            for group in _fsdp_groups(module)
            for member in group.fsdp_params
        )

    return list(filter(gathers_any, fsdp_modules()))


def fsdp_groups_by_shard() -> dict[int, Any]:
    """By its id, the group of each shard of which FSDP gives the forward pass a gathered copy."""
    groups = [group for module in fsdp_modules() for group in _fsdp_groups(module)]
    return {id(member.sharded_param): group for group in groups for member in group.fsdp_params}


def intercept_fsdp_use(group: Any, instead: Callable[[], object] | None) -> None:
    """Call a function in place of FSDP's giving a group's weights to a pass. None undoes that.

    A prefetch does not count, since FSDP may drop what it has prefetched.
    """
    if instead is None:
        vars(group).pop("wait_for_unshard", None)
    else:
        group.wait_for_unshard = instead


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
    """Whether a DDP model averages the gradient of a parameter with one of these ids."""
    params = getattr(model, "_module_parameters", None) or model.parameters()
    return hasattr(model, "reducer") and not ids.isdisjoint(map(id, params))


def ddp_tolerates_uneven_inputs(model: Any) -> bool:
    """Whether a DDP model runs under `join()`. Without this, QAdam cannot refuse that."""
    config = getattr(model, "_join_config", None)
    return bool(config and config.enable and not config.throw_on_early_termination)


def ddp_uses_python_reducer(model: Any) -> bool:
    """Whether a DDP model uses the Python reducer, which calls no communication hook.

    Without this, QAdam cannot refuse that reducer.
    """
    return bool(getattr(model, "_use_python_reducer", False))


def ddp_comm_hooks(model: Any) -> list[tuple[Callable[..., Any], object]]:
    """The communication hooks that users have given a DDP model, each with its state."""
    return list(model._comm_hooks)


def hook_ddp_reducer(model: Any, state: object, hook: Callable[..., Any]) -> None:
    """Give a communication hook to the model's present reducer alone."""
    dist._register_comm_hook(model.reducer, state, hook)  # type: ignore[attr-defined]


def rebuild_ddp_reducer(model: Any) -> None:
    """Give a DDP model a reducer for its parameters as they are now, as unpickling one does."""
    model._remove_autograd_hooks()
    params, expects_sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(params)
    model._ddp_init_helper(params, expects_sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    for hook, state in ddp_comm_hooks(model):
        hook_ddp_reducer(model, state, hook)


# Autograd and process groups


class AutogradEngine(NamedTuple):
    current_task: Callable[[], int]
    """Returns the id of the running backward pass, or -1 outside of one."""
    queue_callback: Callable[[Callable[[], None]], None]
    """Calls a function when the current task has computed all its gradients."""


@cache
def autograd_engine() -> AutogradEngine:
    """The engine's means to run code at the end of a backward pass, which no public hook does.

    Without them this raises, and only ordinary steps work.
    """
    try:
        engine = torch.autograd.Variable._execution_engine
        return AutogradEngine(torch._C._current_graph_task_id, engine.queue_callback)
    except AttributeError as error:
        raise RuntimeError(
            f"step_in_backward() cannot work with torch {torch.__version__}; use step()"
        ) from error


def running_node() -> Any:
    """The node of the backward pass whose function or hook is running in this thread, if any."""
    return torch._C._current_autograd_node()


def surround_backward(context: Callable[[], AbstractContextManager[object]]) -> None:
    """From now on, run each ``backward()`` that is not inside another in a new `context`.

    torch has hooks only on tensors that are known beforehand. So this wraps the one function
    through which its Python code starts the engine.
    """
    run = torch.autograd.graph._engine_run_backward
    current_task = autograd_engine().current_task

    @never_traced
    def run_surrounded(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad") or current_task() != -1:
            return run(*args, **kwargs)
        with context():
            return run(*args, **kwargs)

    torch.autograd.graph._engine_run_backward = run_surrounded
    torch.autograd._engine_run_backward = run_surrounded  # type: ignore[attr-defined]


def is_graph_kept() -> bool:
    """Whether the running backward pass was called with ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def plain_tensors() -> AbstractContextManager[object]:
    """Turns off subclasses' `__torch_function__`, as torch's guide to subclasses does."""
    return torch._C.DisableTorchFunctionSubclass()


def outside_transforms() -> AbstractContextManager[object]:
    """Leaves `torch.func`'s transforms, inside which new tensors have no memory of their own."""
    return torch._C._DisableFuncTorch()


def default_store() -> Any:
    """The process group's store, through which ranks compare seeds. Without it, they skip that."""
    get_store = getattr(dist.distributed_c10d, "_get_default_store", None)
    return get_store() if get_store else None
