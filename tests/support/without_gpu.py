"""Compiles Triton kernels for GPUs that are not here. Only Triton's driver is a stand-in."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from leanstep._backends.triton_kernels import runtime
from leanstep._ir.values import BLOCK

TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 86, 89, 90, 100, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Compiling(runtime.Compiled):
    """Keeps each distinct binary that would have been launched."""

    def __init__(self):
        self.binaries, self.tile_lanes, self.launches = {}, {}, 0

    def active(self):
        return contextlib.nullcontext()

    def kernel(self, name, source):
        launch = super().kernel(name, source)

        def counted(*args, **tiles):
            launch(*args, **tiles)
            self.binaries[launch.binary] = name
            self.tile_lanes[launch.binary] = tiles.get("TILE", 0) * BLOCK
            self.launches += 1

        return counted

    def named(self, name):
        return [binary for binary, its_name in self.binaries.items() if its_name == name]


def stand_in_driver(name):
    def load_binary(kernel, code, shared, device):
        usage = resource_usage(code) if name.startswith("sm") else {"REG": 0, "STACK": 0}
        return object(), object(), usage["REG"], usage["STACK"] // 4, 1024

    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        load_binary=load_binary,
        unload_module=lambda module: None,
    )
    return SimpleNamespace(
        utils=utils,
        get_current_target=lambda: TARGETS[name],
        get_current_device=lambda: name,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *args: None,
    )


@contextlib.contextmanager
def compiling_for(name):
    """Gives a runtime that compiles for the target, and runs nothing."""
    loaded, load = [], CompiledKernel._init_handles

    def remember(binary):
        loaded.extend([binary] * (binary.module is None))
        load(binary)

    drivers = triton.runtime.driver
    attribute = "_active" if hasattr(drivers, "_active") else "active"  # as in Triton 3.4
    with (
        mock.patch.object(drivers, attribute, stand_in_driver(name)),
        mock.patch.object(CompiledKernel, "_init_handles", remember),
    ):
        yield Compiling()
    for binary in loaded:
        binary.module = None  # or it would later be handed to the real driver, to be unloaded


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resource_usage(cubin):
    report = dump(cubin, "--dump-resource-usage")
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
