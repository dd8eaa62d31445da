"""Runs any of torch's operations on the simulated devices, by its CPU kernel."""

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves, tree_map

from support.simulated_device import native, timeline
from support.simulated_device.memory import CPU, below_autograd, on_cpu, region_of, with_parts
from support.simulated_device.streams import Modes, OnDevice, current_stream

aten = torch.ops.aten

_ONLY_DESCRIBE = {"resize_", "resize_as_", "set_", "is_set_to", "_reshape_alias"}
_DESCRIBE_SPARSE = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty"),
    *("_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_", "empty_like"),
    *("clone", "copy_", "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_"),
}
_TAKE_NUMBERS = {"add", "sub", "mul", "div"}  # in place of a tensor, when Python calls them
_TAKE_MASKS = {"index", "index_put_"}


def run(op, *args, **kwargs):
    """The fallback for dense tensors."""
    name = op.overloadpacket.__name__
    with below_autograd():
        if op.is_view or name in _ONLY_DESCRIBE:
            with OnDevice(args[0].device):
                return op._op_dk(DispatchKey.CPU, *args, **kwargs)
        if name == "record_stream":
            return native.library().never_reuse(args[0].data_ptr())
        return _Operation(op, _with_numbers_wrapped(op, args), kwargs).submit()


def with_sparse_kernels():
    """The operations that have a CPU kernel for sparse tensors. A fallback would not reach all."""
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, packet), overload or "default")


def run_sparse(op, *args, **kwargs):
    """Some CPU kernels for sparse tensors only call other operations, and so serve any device."""
    with below_autograd():
        if op.is_view or op.overloadpacket.__name__ in _DESCRIBE_SPARSE:
            return op._op_dk(DispatchKey.SparseCPU, *args, **kwargs)
        return _Operation(op, _with_numbers_wrapped(op, args), kwargs).submit()


def _with_numbers_wrapped(op, args):
    """torch hands Python a number for a tensor that wraps one, but few operations take it back."""
    if op.overloadpacket.__name__.rstrip("_") in _TAKE_NUMBERS:
        return args
    return [
        torch.tensor(value, dtype=type(value), device=CPU)
        if str(declared.type) == "Tensor" and isinstance(value, int | float)
        else value
        for declared, value in zip(op._schema.arguments, args, strict=False)
    ]


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _regions(tensors):
    parts = ((x._indices(), x._values()) if x.is_sparse else (x,) for x in tensors if x.is_cuda)
    return [region_of(part) for of_tensor in parts for part in of_tensor]


class _Operation:
    def __init__(self, op, args, kwargs):
        self._op, self._name = op, op.overloadpacket.__name__
        declared = op._schema.arguments
        given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
        self._inputs, self._written = _tensors_in((args, kwargs)), _tensors_in(written)
        self._device = self._common_device() or kwargs.get("device")
        self._aliases = {id(x): on_cpu(x) if x.is_cuda else x for x in self._inputs}
        self._arguments = tree_map(self._for_the_cpu, (args, kwargs))

    def _common_device(self):
        """As on a GPU, a CPU tensor can take part only as a single number, or as indices."""
        devices = {x.device for x in self._written}
        devices |= {
            x.device for x in self._inputs if x.is_cuda or (x.dim() and "index" not in self._name)
        }
        if len(devices) > 1:
            raise RuntimeError(f"{self._op}: Expected all tensors on one device, not {devices}")
        return next(iter(devices), None)

    def _for_the_cpu(self, argument):
        if isinstance(argument, Tensor):
            return self._aliases[id(argument)]
        return CPU if isinstance(argument, torch.device) else argument

    def _waits(self):
        """Whether the host needs a value from the device to go on."""
        if self._name in _TAKE_MASKS:
            return any(x.dtype == torch.bool for x in self._inputs[1:])
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return bool(tags.intersection(self._op.tags))

    def _compute(self):
        args, kwargs = self._arguments
        if self._op is aten.sqrt.out and args[0].dtype == torch.float32:
            # A GPU's root is rounded correctly, but the CPU's vector root can be an ulp off.
            return aten.mul.out(args[0].double().sqrt().float(), 1, **kwargs)
        return self._op(*args, **kwargs)

    def submit(self):
        stream, reads = current_stream(self._device), _regions(self._inputs)
        if self._waits():
            stream.synchronize()
        is_captured, self._results = Modes.capturing_graph is not None, []
        if is_captured and self._written and all(x.numel() for x in self._written):
            returns = len(self._op._schema.returns)  # a capture must not run it even once
            outputs = self._written[0] if returns == 1 else tuple(self._written[:returns]) or None
        else:
            outputs = tree_map(self._on_the_device, self._compute())
        targets = [on_cpu(target) for target, _ in self._results]
        writes = _regions([*self._written, *(target for target, _ in self._results)])
        first_values, compute, name = [x for _, x in self._results], self._compute, self._name

        def work(stream):
            timeline.record(stream, "kernel", name, reads, writes)
            values = _tensors_in(compute()) if is_captured else first_values
            for target, value in zip(targets, values, strict=False):
                target.copy_(value)

        stream.submit(work)
        return outputs

    def _on_the_device(self, result):
        """The tensor that the caller gets for a result. `_results` notes those to fill."""
        if not isinstance(result, Tensor):
            return result
        target = next((x for x in self._written if self._aliases[id(x)] is result), None)
        if result.is_sparse:
            new = with_parts(result, self._on_the_device)
            return new if target is None else self._refilled(target, new)
        if target is None:
            layout = result.shape, result.stride()
            target = torch.empty_strided(*layout, dtype=result.dtype, device=self._device)
        elif target.shape == result.shape:
            return target
        else:
            target.resize_(result.shape)
        self._results.append((target, result))
        return target

    def _refilled(self, target, new):
        """A sparse tensor that was changed in place gets new indices and values."""
        target.data = new
        return target
