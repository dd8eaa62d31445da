"""Records runs of bitsandbytes 0.50.2 and torchao 0.18.0 on a CPU; `make peers` installs them.

Each file has a checkpoint from half-way, a sample of its moments as the library decodes them, and
the held-out loss at which the unbroken run ended.
"""

from pathlib import Path

import torch
from torch import nn

HALF_WAY, END, SAMPLED = 100, 200, slice(None, None, 7)
OPTIONS = {"lr": 2e-3, "betas": (0.8, 0.99), "weight_decay": 0.1}


def new_model():
    """torchao quantizes only whole blocks, which the first matrix has and the second has not."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 65))


def loss_of(model, seed, rows=64):
    teacher = torch.randn(64, 65, generator=torch.Generator().manual_seed(0)) / 4
    generator = torch.Generator().manual_seed(seed + 1)
    x, noise = (torch.randn(rows, width, generator=generator) for width in (64, 65))
    return (model(x) - (x @ teacher).tanh() - noise / 2).square().mean()


def train(model, optimizer, start, stop):
    """Returns the held-out loss."""
    for step in range(start, stop):
        (group,) = optimizer.param_groups
        group["lr"] *= (END - step) / (END - step + 1)  # in place, since torchao's is a tensor
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return loss_of(model, -2, rows=2048).item()


def their_values(entry):
    if "state1" not in entry:
        return [entry[key].dequantize(torch.float32) for key in ("exp_avg", "exp_avg_sq")]
    if "qmap1" not in entry:
        return [entry["state1"].clone(), entry["state2"].clone()]
    return [
        bitsandbytes.functional.dequantize_blockwise(
            entry[f"state{n}"], absmax=entry[f"absmax{n}"], code=entry[f"qmap{n}"], blocksize=256
        )
        for n in (1, 2)
    ]


if __name__ == "__main__":
    import bitsandbytes
    import torchao.optim

    torch.compiler.set_stance("force_eager")
    for library, names in {
        bitsandbytes: ("AdamW8bit", "AdamW32bit", "PagedAdamW8bit"),
        torchao: ("AdamW8bit", "AdamW4bit", "AdamWFp8"),
    }.items():
        for name in names:
            model = new_model()
            optimizer = getattr(library.optim, name)(model.parameters(), **OPTIONS)
            train(model, optimizer, 0, HALF_WAY)
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            path = Path(__file__).with_name(f"{library.__name__}-{name}.pt")
            torch.save(saved, path)
            saved = torch.load(path)  # a copy, which the run cannot change
            values = their_values(optimizer.state[model[0].weight])
            saved["moments"] = torch.stack(values).flatten(1)[:, SAMPLED].clone()
            saved["final_loss"] = train(model, optimizer, HALF_WAY, END)
            torch.save(saved, path)
