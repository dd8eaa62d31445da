"""The ways of averaging gradients that the QAdam benchmarks compare, and their ranks."""

import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import leanstep
from harness.checkout import tiny_gpt

METHODS = {
    "fp32": "AdamW, fp32 all-reduce",
    "fp16": "AdamW, fp16 hook",
    "powersgd": "AdamW, PowerSGD of rank 4",
    "8bit": "QAdam, 8 bits",
    "1bit": "QAdam, 1 bit",
}
WARMUP_SHARE = 0.15


def build(
    method: str, warmup_steps: int, weight_decay: float = 0.1, seed: int = 0
) -> tuple[DistributedDataParallel, torch.optim.Optimizer]:
    # PowerSGD starts collectives from callbacks, so on gloo it can deadlock with several buckets.
    buckets = {"bucket_cap_mb": 100} if method == "powersgd" else {}
    model = DistributedDataParallel(tiny_gpt.TinyGPT(seed=seed), **buckets)
    options = {"lr": tiny_gpt.LEARNING_RATE, "weight_decay": weight_decay}
    if method in ("8bit", "1bit"):
        bits = int(method[0])
        qadam = leanstep.QAdam(model.parameters(), warmup_steps=warmup_steps, bits=bits, **options)
        qadam.attach(model)
        return model, qadam
    if method == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=warmup_steps)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model, torch.optim.AdamW(model.parameters(), fused=True, **options)


def on_ranks(ranks: int, function: Callable[..., None], *arguments: object) -> None:
    """Run `function` in so many processes of one thread each, joined by gloo on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_join, (ranks, folder, function, arguments), ranks)


def _join(
    rank: int, ranks: int, folder: str, function: Callable[..., None], arguments: tuple[object, ...]
) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
