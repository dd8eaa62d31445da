"""Points `torch.cuda`, and the methods of storages that need a driver, at the simulation."""

import os
from types import SimpleNamespace

import torch

from support.simulated_device import memory, native, streams
from support.simulated_device.streams import Modes, device_index

NAME = "a simulated GPU"


def install():
    cuda = torch.cuda
    vars(cuda).update(_DEVICES | _STREAMS | _MEMORY | _RANDOM)
    vars(cuda.random).update(_RANDOM)
    cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.get_device_module.cache_clear()
    torch.accelerator.empty_cache = _do_nothing
    torch.Tensor.record_stream = _record_stream
    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = _resize, _clone
    torch.serialization.register_package(1, _do_nothing, _restore)


def _do_nothing(*args, **kwargs):
    pass


def _device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else native.DEVICES


def _lazy_init():
    torch.cuda._initialized = True


def _set_device(device):
    _lazy_init()
    native.library().set_device(device_index(device))


def _properties(device=None):
    return SimpleNamespace(name=NAME, total_memory=memory.TOTAL_BYTES, major=8, minor=9)


def _usage(device=None):
    return memory.usage(device_index(device))


def _reset_peak(device=None):
    _usage(device).peak = _usage(device).held


def _set_fraction(fraction, device=None):
    _usage(device).cap = int(fraction * memory.TOTAL_BYTES)


def _free_and_total(device=None):
    return memory.TOTAL_BYTES - _usage(device).held, memory.TOTAL_BYTES


def _record_stream(tensor, stream):
    _, block = memory.find_block(tensor.data_ptr())
    if block.stream != stream.cuda_stream:
        native.library().never_reuse(tensor.data_ptr())


def _resize(storage, size, original=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return original(storage, size)
    if not native.library().resize_storage(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    return storage


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _clone(storage):
    return _as_bytes(storage).clone().untyped_storage()


def _restore(storage, location):
    """Puts a storage that `torch.load` has read back on its device."""
    if location.startswith("cuda"):
        return _as_bytes(storage).to(location).untyped_storage()
    return None


_DEVICES = {
    "is_available": lambda: True,
    "device_count": _device_count,
    "_lazy_init": _lazy_init,
    "device": streams.OnDevice,
    "current_device": device_index,
    "set_device": _set_device,
    "cudart": lambda: memory.DRIVER,
    "get_device_name": lambda device=None: NAME,
    "get_device_properties": _properties,
    "get_device_capability": lambda device=None: (8, 9),
    "is_bf16_supported": lambda including_emulation=True: True,
}
_STREAMS = {
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.on_stream,
    "set_stream": streams.set_stream,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "synchronize": streams.synchronize,
    "set_sync_debug_mode": lambda mode: setattr(Modes, "sync_debug", mode),
    "_sleep": _do_nothing,
    "CUDAGraph": streams.CUDAGraph,
    "graph": streams.capture,
    "is_current_stream_capturing": lambda: Modes.capturing_graph is not None,
}
_MEMORY = {
    "empty_cache": _do_nothing,
    "mem_get_info": _free_and_total,
    "memory_allocated": lambda device=None: _usage(device).held,
    "max_memory_allocated": lambda device=None: _usage(device).peak,
    "reset_peak_memory_stats": _reset_peak,
    "set_per_process_memory_fraction": _set_fraction,
}
# The CPU's kernels draw from the CPU's generator.
_RANDOM = {
    "manual_seed_all": _do_nothing,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state_all": _do_nothing,
}
