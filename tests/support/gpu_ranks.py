"""Two ranks that share one device. NCCL allows that if each claims to be on a host of its own."""

import faulthandler
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import leanstep
from support.ranks import LOOPBACK

SHARDED = [
    ("adamw", {"max_grad_norm": 0.05}),
    ("adamw", {"max_grad_norm": 0.05, "offload": True, "offload_gradients": True}),
    ("adamw", {"step_in_backward": True}),
    *((name, {}) for name in ("lamb", "normuon", "adafactor", "prodigy")),
]


def network(device):
    torch.manual_seed(0)
    layers = (
        x for size in ((64, 301), (301, 301), (301, 64)) for x in (nn.Linear(*size), nn.GELU())
    )
    return nn.Sequential(*layers).to(device)


def fit(model, optimizer, device, steps, seed=0):
    for step in steps:
        x = torch.randn(16, 64, generator=torch.Generator().manual_seed(seed + step)).to(device)
        (model(x) - x.abs()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def resumed_shards_follow_one_process(device, folder, name, options):
    """Both ranks get the same batches, so their mean gradient is that of one process."""
    mesh = dist.init_device_mesh(device.type, (2,))
    for steps in (range(2), range(2, 4)):
        model = fully_shard(network(device), mesh=mesh)
        optimizer = leanstep.create_optimizer(model, name, moments="int8", **options)
        if steps.start:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            checkpoint.load(state, checkpoint_id=folder)
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
        fit(model, optimizer, device, steps)
        if not steps.start:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            checkpoint.save(state, checkpoint_id=folder)
    for name_in_model, master in optimizer.master_state_dict(model).items():
        assert torch.equal(master.full_tensor(), model.get_parameter(name_in_model).full_tensor())
    whole = network(device)
    fit(whole, leanstep.create_optimizer(whole, name, moments="int8", **options), device, range(4))
    for shard, weight, start in zip(
        *(x.parameters() for x in (model, whole, network(device))), strict=True
    ):
        assert (shard.full_tensor() - weight).norm() < 0.03 * (weight - start).norm(), (
            name,
            options,
        )


def qadams_replicas_agree(device, bits):
    model = nn.parallel.DistributedDataParallel(network(device))
    optimizer = leanstep.QAdam(model.parameters(), warmup_steps=2, bits=bits)
    optimizer.attach(model)
    fit(model, optimizer, device, range(6), seed=100 * dist.get_rank())
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(first := own.clone(), 0)
    assert own.isfinite().all() and torch.equal(own, first), bits


def _on_rank(rank, device, folder):
    faulthandler.dump_traceback_later(150)  # so that a run which is cut off shows where it was
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME=LOOPBACK, GLOO_SOCKET_IFNAME=LOOPBACK)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":  # with two GPUs, FSDP would otherwise give rank 1 the other one
        torch.cuda.set_device(device)
        torch.cuda.init()
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    for number, case in enumerate(SHARDED):
        resumed_shards_follow_one_process(device, f"{folder}/{number}", *case)
    for bits in (8, 1):
        qadams_replicas_agree(device, bits)
    dist.destroy_process_group()
    os._exit(0)  # FSDP keeps gloo's threads running, and they may abort Python's shutdown


def two_ranks(device):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (device, folder), 2)
