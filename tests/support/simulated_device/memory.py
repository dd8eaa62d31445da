"""The memory of the simulated devices, and pinned host memory. Both are ordinary memory."""

from contextlib import contextmanager
from typing import NamedTuple

import torch

from support.simulated_device import native

CPU = torch.device("cpu")

TOTAL_BYTES = 8 << 30
"""What each device has."""

REGISTERED = {}
"""The size of each range that `cudaHostRegister` has pinned, by its address."""

_OUT_OF_MEMORY = 2  # CUDA's error code


class Region(NamedTuple):
    """Addresses within one allocation."""

    block: int
    start: int
    stop: int


class Driver:
    """What `torch.cuda.cudart()` gives."""

    pinnable_bytes = float("inf")
    """Windows and WSL have such a limit."""

    def cudaHostRegister(self, address, size, flags):
        if sum(REGISTERED.values()) + size > self.pinnable_bytes:
            return _OUT_OF_MEMORY
        native.library().register_host(address, size)
        REGISTERED[address] = size
        return 0

    def cudaHostUnregister(self, address):
        native.library().unregister_host(address)
        del REGISTERED[address]
        return 0


DRIVER = Driver()


def usage(device=0):
    """The bytes that are `held`, their `peak`, and the `cap` on them. All can be assigned."""
    return native.library().get_usage(device).contents


@contextmanager
def capped(size, device=0):
    """Inside, an allocation that takes the device past `size` more bytes raises."""
    counts = usage(device)
    previous, counts.cap = counts.cap, counts.held + int(size)
    try:
        yield
    finally:
        counts.cap = previous


def find_block(address):
    """The start of the allocation around an address, and its record. None if there is none."""
    block = native.Block()
    return native.library().find_block(address, block), block


def region_of(tensor):
    """What a tensor covers. None if it is empty, or if it lies in pageable host memory."""
    if not tensor.numel():
        return None
    start = tensor.data_ptr()
    block, _ = find_block(start)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return block and Region(block, start, start + (last + 1) * tensor.element_size())


def on_cpu(tensor):
    """The same memory as a CPU tensor."""
    if tensor.is_sparse:
        return with_parts(tensor, on_cpu)
    storage = tensor.untyped_storage()
    if not (tensor.numel() and storage.nbytes()):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(alias, *layout)


def with_parts(sparse, convert):
    """A sparse tensor like this one, whose indices and values went through `convert`."""
    indices, values = convert(sparse._indices()), convert(sparse._values())
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        sparse.sparse_dim(),
        sparse.dense_dim(),
        sparse.shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=sparse.is_coalesced(),
    )


@contextmanager
def below_autograd():
    """The state of torch's dispatcher in which a real kernel runs."""
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield
