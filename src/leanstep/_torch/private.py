"""Every use of torch's private interfaces, each with its reason."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import dropwhile, repeat
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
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


FIRST_FSDP, DEEPSPEED = "FullyShardedDataParallel", "DeepSpeed"
_DEEPSPEED_FLATTENS = tuple(
    f"deepspeed.runtime.{name}" for name in ("zero.", "bf16_optimizer", "fp16.fused_optimizer")
)


def flattened_by(params: Sequence[Tensor]) -> str | None:
    """The host whose flat pieces of tensors these are. Without this, they pass for whole ones."""
    if any(hasattr(param, "_fsdp_flattened") for param in params):
        return FIRST_FSDP
    if "deepspeed" not in sys.modules:
        return None
    is_cut = any(hasattr(param, "ds_shape") for param in params)
    return DEEPSPEED if is_cut or any(map(callers_in, _DEEPSPEED_FLATTENS)) else None


def whole_shapes(model: torch.nn.Module) -> dict[Tensor, Sequence[int]]:
    """The shape that each parameter has in the forward pass, whatever a host has made of it."""
    shapes: dict[Tensor, Sequence[int]] = {}
    for name, param in model.named_parameters():
        if torch.nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name!r} has no shape to be grouped by yet; run one forward pass first"
            )
        if hasattr(param, "_shapes"):
            raise ValueError(
                f"{FIRST_FSDP} has joined several weights in {name!r}, so they cannot be grouped. "
                "Give it use_orig_params=True"
            )
        shapes[param] = getattr(param, "ds_shape", param.shape)
    for module in model.modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            shapes.update(zip(flat._params, flat._shapes, strict=True))
    return shapes


# Optimizers and wrappers


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> Iterable[Callable[..., Any]]:
    """The "pre" or "post" hooks, which only torch's own `load_state_dict` would call."""
    return [*getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", {}).values()]


def hooked_on_demand(step: _F) -> _F:
    """`step` with torch's wrapper for hooks and the profiler, but only while one of them is on.

    That wrapper takes a twentieth of a small model's step.
    """
    wrapped, module = (
        torch.optim.Optimizer.profile_hook_step(step),
        sys.modules["torch.optim.optimizer"],
    )

    @functools.wraps(step)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or module._global_optimizer_pre_hooks
            or module._global_optimizer_post_hooks
            or torch.compiler.is_compiling()
            or torch._C._autograd._profiler_enabled()
        )
        # For a subclass that overrides `step`, torch has run the hooks already.
        is_outermost = getattr(type(self).step, "__code__", None) is choose.__code__  # type: ignore[attr-defined]
        return (wrapped if is_watched and is_outermost else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return cast(_F, choose)


def has_step_hooks(optimizer: Any) -> bool:
    """Whether code of others runs around a step, where it might read the gradients."""
    module = sys.modules["torch.optim.optimizer"]
    found = [
        *(getattr(optimizer, f"_optimizer_step_{x}_hooks") for x in ("pre", "post")),
        *(getattr(module, f"_global_optimizer_{x}_hooks") for x in ("pre", "post")),
    ]
    owners = (getattr(hook, "__module__", "") for hooks in found for hook in hooks.values())
    return not all(owner.startswith("leanstep.") for owner in owners)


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


# The call stack, for callers that leave no other mark. An unknown caller counts as absent.


_RUNS_BACKWARD = "_engine_run_backward"


def _frames(tops: Iterable[FrameType]) -> Iterator[FrameType]:
    return (frame for top in tops for frame, _ in traceback.walk_stack(top))


def _variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that it makes, and with it all that they hold."""
    code, variables = frame.f_code, dict(kept := frame.f_locals)
    if code.co_flags & inspect.CO_OPTIMIZED and isinstance(kept, dict):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            kept.pop(name, None)
    return variables


def _first_argument(frame: FrameType) -> Any:
    return _variables(frame).get(next(iter(frame.f_code.co_varnames), ""))


def callers_in(
    package: str | tuple[str, ...], function: str | None = None, in_all_threads: bool = False
) -> list[Any]:
    """The first argument of each running function of `package`, from the innermost outwards."""
    tops = sys._current_frames().values() if in_all_threads else [sys._getframe()]
    frames = (f for f in _frames(tops) if function in (None, f.f_code.co_name))
    del tops
    return [
        _first_argument(f) for f in frames if f.f_globals.get("__name__", "").startswith(package)
    ]


def clipping_limit() -> float | None:
    """The `max_norm` of torch's clip, if that is running."""
    frames = (f for f in _frames([sys._getframe()]) if f.f_code.co_name == "_clip_grads_with_norm_")
    return next((_variables(f).get("max_norm") for f in frames), None)


def is_called_by_stock_trainer(trainer: Any) -> bool:
    """Whether leanstep's caller is Trainer's own loop, which reads a norm only after the step."""
    names = ("_run_epoch", "_clip_grad_norm", "_get_grad_norm")
    methods = (getattr(trainer, name) for name in names if hasattr(trainer, name))
    outer = (f.f_globals.get("__name__", "") for f in _frames([sys._getframe()]))
    caller = next(name for name in outer if not name.startswith("leanstep."))
    return {caller, *(x.__module__ for x in methods)} == {"transformers.trainer"}


def is_state_broadcast() -> bool:
    """Whether torch's `set_state_dict` is loading a state dict that only rank 0 was given."""
    frames = (f for f in _frames([sys._getframe()]) if f.f_code.co_name == "_load_optim_state_dict")
    return any(getattr(_variables(f).get("info"), "broadcast_from_rank0", False) for f in frames)


def is_moved_by_lightning() -> bool:
    """Whether Lightning is taking all state to a device, as it does after it has loaded any."""
    return bool(callers_in("lightning", "_optimizer_to_device"))


def running_custom_backwards() -> list[Any]:
    """The nodes whose Python `backward` began the running pass, as reentrant checkpoints do."""
    frames = dropwhile(lambda f: f.f_code.co_name != _RUNS_BACKWARD, _frames([sys._getframe()]))
    found = (f for f in frames if f.f_globals.get("__name__") == "torch.autograd.function")
    return [x for x in map(_first_argument, found) if isinstance(x, BackwardCFunction)]


def backward_roots() -> set[Node]:
    """Where the running backward passes began. An accelerator's hooks run on another thread."""
    frames = _frames(sys._current_frames().values())
    calls = [_first_argument(f) for f in frames if f.f_code.co_name == _RUNS_BACKWARD]
    roots = (x.grad_fn if isinstance(x, Tensor) else x.node for losses in calls for x in losses)
    return {root for root in roots if root is not None}


def reachable(kind: type) -> list[Any]:
    """The instances that running code can reach, for wrappers that leave no mark on parameters.

    The collector's own list would have garbage too, and would lack what `gc.freeze` has put away.
    """
    frames = _frames([sys._getframe(1), *sys._current_frames().values()])
    own = sys._getframe()
    new: list[Any] = [sys.modules, *((f.f_globals, _variables(f)) for f in frames if f is not own)]
    del own
    seen: dict[int, Any] = {}
    while new:
        found = {id(x): x for x in filter(gc.is_tracked, new) if id(x) not in seen}
        seen |= found
        new = gc.get_referents(*found.values())
    instances = [x for x in seen.values() if issubclass(type(x), kind)]
    seen.clear()
    return instances


def grad_scaler_in_use() -> bool:
    """A GradScaler leaves no mark before its `step`."""
    scalers = reachable(torch.amp.GradScaler)
    return any(x.is_enabled() and getattr(x, "_scale", True) is not None for x in scalers)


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
