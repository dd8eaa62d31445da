"""Train a small GPT with FSDP2. Stop it at any moment, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/fsdp.py --stop-after 100
    torchrun --standalone --nproc-per-node 3 examples/fsdp.py

Each rank takes a GPU if there are enough of them, and otherwise all run on the CPU.
"""

import argparse
import os
import shutil
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny_gpt import BATCH_SIZE, LEARNING_RATE, Corpus, TinyGPT, load_text, warmup_cosine
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import leanstep


def build(device: torch.device) -> tuple[torch.nn.Module, leanstep.Optimizer]:
    model = TinyGPT().to(device, torch.bfloat16)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    # Made after sharding, since FSDP replaces the parameters.
    optimizer = leanstep.create_optimizer(
        model, lr=LEARNING_RATE, moments="int8", master_bits=24, max_grad_norm=1.0
    )
    return model, optimizer


def contents(model: torch.nn.Module, optimizer: leanstep.Optimizer, step: int) -> dict:
    state = optimizer.sharded_state_dict(model)
    return {"model": model.state_dict(), "optimizer": state, "step": step}


def finished_checkpoints(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-" + "[0-9]" * 9))


def save(model: torch.nn.Module, optimizer: leanstep.Optimizer, step: int, directory: Path) -> None:
    """A checkpoint gets its name once it is whole, and only then are older ones removed."""
    unfinished = directory / "unfinished"
    if dist.get_rank() == 0:
        shutil.rmtree(unfinished, ignore_errors=True)
    dist.barrier()
    dcp.save(contents(model, optimizer, step), checkpoint_id=unfinished)
    if dist.get_rank() == 0:
        unfinished.rename(directory / f"step-{step:09}")
        for older in finished_checkpoints(directory)[:-1]:
            shutil.rmtree(older)
    dist.barrier()


def resume(model: torch.nn.Module, optimizer: leanstep.Optimizer, directory: Path) -> int:
    """Load the latest checkpoint, if there is one, and return how many steps it has taken."""
    checkpoints = finished_checkpoints(directory)
    if not checkpoints:
        return 0
    loaded = contents(model, optimizer, step=0)
    dcp.load(loaded, checkpoint_id=checkpoints[-1])
    model.load_state_dict(loaded["model"])
    optimizer.load_sharded_state_dict(model, loaded["optimizer"])
    return loaded["step"]


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model, optimizer = build(device)
    start = resume(model, optimizer, arguments.checkpoints)
    stop = min(arguments.steps, start + (arguments.stop_after or arguments.steps))
    say(f"{'Resuming after' if start else 'Starting at'} step {start} on {ranks} ranks")

    # Every rank needs a share of the same size. Counts that divide the batch see the same data.
    size = -(-BATCH_SIZE // ranks) * ranks
    batches = Corpus(load_text()).batches(size=size, rank=rank, ranks=ranks)
    for step, batch in enumerate(islice(batches, start, stop), start + 1):
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * warmup_cosine(step - 1, arguments.steps)
        loss = model(batch.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % arguments.save_every == 0 or step == stop:
            save(model, optimizer, step, arguments.checkpoints)
            dist.all_reduce(loss := loss.detach() / ranks)
            norm = optimizer.last_step.grad_norm
            say(f"step {step}: loss {loss:.4f}, gradient norm {norm:.4f}, saved")
    say(f"Optimizer state on rank 0: {optimizer.memory().total:,} bytes")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=count, default=200, help="length of the whole run")
    parser.add_argument("--stop-after", type=count, help="stop after so many more steps")
    parser.add_argument("--save-every", type=count, default=50)
    parser.add_argument(
        "--checkpoints",
        type=Path,
        default=Path("out/fsdp"),
        help="a directory that all ranks see",
    )
    return parser.parse_args(words)


def main() -> None:
    arguments = parse()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun; --help shows how.")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # FSDP keeps gloo's threads running after the process group is destroyed. One that frees a
    # tensor while Python shuts down aborts the process, so the shutdown is skipped.
    os._exit(0)
