"""Record distributed checkpoints of the installed release, saved on two ranks.

Every later release must load these folders, so one that exists is never written again. Run it from
`tests` as ``python -m data.distributed.record VERSION``, with a release of that format version.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from data.version1.record import pattern
from support.ranks import on_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import leanstep

HERE = Path(__file__).parent
STEPS = 2
LEAN = {"moments": "int8", "master_bits": 24}
AVERAGED = {
    "moments": ("int8", "factored"),
    "master_bits": 24,
    "ema_decay": 0.5,
    "ema_format": "fp16",
}
CASES = {
    "1-grouped-plain": {},
    "1-grouped": LEAN,
    "1-named": LEAN,
    "2-flat": AVERAGED,
    "2-named": AVERAGED,
    "3-flat": LEAN,
    "3-grouped": AVERAGED,
    "3-named": LEAN,
    "4-flat": LEAN,
    "4-grouped": AVERAGED,
    "4-named": LEAN,
}
"""By format version and form."""


def placed(tensor):
    if not dist.is_initialized():
        return tensor
    return distribute_tensor(tensor, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])


def build(**options):
    shapes = {"matrix": (33, 131), "vector": (7,)}
    weights = {
        name: pattern(torch.empty(shape, dtype=torch.bfloat16), 0) for name, shape in shapes.items()
    }
    model = torch.nn.ParameterDict(
        {name: torch.nn.Parameter(placed(x)) for name, x in weights.items()}
    )
    return model, leanstep.AdamW(model.parameters(), lr=0.05, seed=7, **options)


def take_steps(model, optimizer, start, count):
    for step in range(start, start + count):
        for weight in model.parameters():
            weight.grad = placed(pattern(torch.empty(weight.shape, dtype=weight.dtype), 9 + step))
        optimizer.step()
    optimizer.zero_grad()


def contents(model, optimizer, form):
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flat")
    if form == "named":
        return {"model": model.state_dict(), "optimizer": optimizer.sharded_state_dict(model)}
    state = get_optimizer_state_dict(model, optimizer, options=options)
    return {"model": model.state_dict(), "optimizer": state}


def save(name):
    model, optimizer = build(**CASES[name])
    take_steps(model, optimizer, 0, STEPS)
    dcp.save(
        contents(model, optimizer, name.split("-")[1]), checkpoint_id=f"data/distributed/{name}"
    )


if __name__ == "__main__":
    from data.distributed.record import save

    for name in CASES:
        if name.startswith(sys.argv[1]) and not (HERE / name).exists():
            on_ranks(2, save, name)
