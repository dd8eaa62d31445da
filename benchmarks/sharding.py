"""What sharding costs: the time of a step, the state on each rank, and the peak of loading.

Starts its own gloo ranks on loopback, with one thread each. Every figure is the worst rank's.
"""

import argparse
import os
import socket
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness.process_memory import Peak, available_bytes
from harness.report import describe_machine, verdict
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import leanstep
from leanstep._cli.timing import Shape, distilgpt2_shapes, interleave, make_parameters

LEAN = {"moments": "int8", "master_bits": 24}
SMALL = [(512,), (16, 768)] * 500  # on two ranks, the shards are the tensors of cpu.py

# The name of a row: shapes, the weights' dtype and the optimizer's options.
STEPS = {
    "fp32": (distilgpt2_shapes(), torch.float32, {}),
    "lean": (distilgpt2_shapes(), torch.bfloat16, LEAN),
    "lean, clipped": (distilgpt2_shapes(), torch.bfloat16, LEAN | {"max_grad_norm": 1.0}),
    "1,000 small tensors": (SMALL, torch.float32, {}),
}


def sharded(shapes: list[Shape], dtype: torch.dtype, mesh: DeviceMesh, dim: int = 0) -> nn.Module:
    """Weights and gradients as FSDP leaves them; matrices are cut along `dim`."""
    model = nn.ParameterList()
    for shape in shapes:
        (whole,) = make_parameters([shape], dtype)
        placements = [Shard(min(dim, len(shape) - 1))]
        weight, grad = (
            distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).clone()
            for tensor in (whole, whole.grad)
        )
        model.append(nn.Parameter(weight))
        model[-1].grad = DTensor(grad.to_local(), model[-1]._spec, requires_grad=False)
    return model


def report(what: str, value: float, target: float, detail: str) -> None:
    values = [torch.zeros(()) for _ in range(dist.get_world_size())]
    dist.all_gather(values, torch.tensor(value))
    if dist.get_rank() == torch.stack(values).argmax():
        print(f"  {what:<34}{value:6.3f}  {verdict(value, target):<17}{detail}", flush=True)
    dist.barrier()


def heading(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def time_step(name: str, mesh: DeviceMesh) -> None:
    shapes, dtype, options = STEPS[name]
    model = sharded(shapes, dtype, mesh)
    plain = [nn.Parameter(param.to_local().detach()) for param in model]
    for twin, param in zip(plain, model, strict=True):
        twin.grad = param.grad.to_local()
    steps = {
        "plain": leanstep.AdamW(plain, **options).step,
        "dtensor": leanstep.AdamW(model.parameters(), **options).step,
    }
    rounds = 200 if shapes is SMALL else 30
    timings = interleave(steps, rounds=rounds, prepare=lambda _: dist.barrier())
    times = [f"{1e3 * timings.median(contender):.2f}" for contender in ("dtensor", "plain")]
    report(name, timings.ratio("dtensor", "plain"), 1.15, " against ".join(times) + " ms")


def measure_state(mesh: DeviceMesh) -> None:
    shapes = distilgpt2_shapes()
    whole = [nn.Parameter(torch.empty(s, dtype=torch.bfloat16, device="meta")) for s in shapes]
    total = leanstep.AdamW(whole, **LEAN).memory().total
    own = leanstep.AdamW(sharded(shapes, torch.bfloat16, mesh).parameters(), **LEAN).memory().total
    report("lean", own * mesh.size() / total, 1.05, f"{own / 1e6:.1f} of {total / 1e6:.1f} MB")


def measure_loading(name: str, dim: int, mesh: DeviceMesh, directory: Path) -> None:
    # One column fewer, so that the cuts of dimension 1 split blocks.
    shapes = [(*shape[:-1], shape[-1] - dim) for shape in distilgpt2_shapes()]
    model = sharded(shapes, torch.bfloat16, mesh, dim)
    optimizer = leanstep.AdamW(model.parameters(), **LEAN)
    optimizer.step()
    size = optimizer.memory().total
    dcp.save(optimizer.sharded_state_dict(model), checkpoint_id=directory / name)
    loaded = optimizer.sharded_state_dict(model)
    dcp.load(loaded, checkpoint_id=directory / name)
    optimizer.load_sharded_state_dict(model, loaded)  # compiles what converting needs

    optimizer = leanstep.AdamW(model.parameters(), **LEAN)
    with Peak() as peak:
        optimizer.load_sharded_state_dict(model, loaded)
    report(name, peak.growth / size, 1.2, f"{peak.growth / 1e6:.1f} MB")


def run_rank(rank: int, arguments: argparse.Namespace, directory: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (directory / "store").as_uri(), None, arguments.ranks, rank)
    mesh = init_device_mesh("cpu", (arguments.ranks,))
    heading(f"{arguments.ranks} ranks on {describe_machine()}")
    heading("lean: bf16 weights, int8 moments and 24-bit masters")
    if arguments.only in (None, "step"):
        heading("A step on DTensors, over the same shards as plain tensors")
        for name in STEPS:
            time_step(name, mesh)
    if arguments.only in (None, "memory"):
        heading("State on a rank, over an equal share")
        measure_state(mesh)
        if available_bytes():
            heading("Peak of loading beyond the checkpoint's tensors, over the state's size")
            measure_loading("lean, rows cut", 0, mesh, directory)
            measure_loading("lean, blocks split by columns", 1, mesh, directory)
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # FSDP keeps gloo's threads running, and they may abort Python's shutdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["step", "memory"])
    parser.add_argument("--ranks", type=int, default=2, help="for timings, one core each")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (arguments, Path(directory)), arguments.ranks)


if __name__ == "__main__":
    main()
