"""How far Muon's update lies from torch's, on the gradients of a small GPT as it trains.

All get the same gradients. A cell has the least and the most over the hidden matrices, at the last
step. The descent is the update's inner product with torch's momentum, over that of torch's update.
"""

import argparse

import torch
from harness.checkout import tiny_gpt
from harness.report import describe_machine

import leanstep


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, model = parser.parse_args(argv).steps, tiny_gpt.TinyGPT()
    groups = leanstep.create_optimizer(model, "muon").param_groups
    hidden, rest = (
        [weight for group in groups if group["algorithm"] == name for weight in group["params"]]
        for name in ("muon", "adamw")
    )
    options = {"lr": 3e-3, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}
    theirs, adamw = torch.optim.Muon(hidden, **options), torch.optim.AdamW(rest, 3e-3)
    ours = {
        name: leanstep.Muon([torch.zeros_like(x) for x in hidden], moments=name, **options)
        for name in ("fp32", "bf16", "int8", "int4")
    }
    batches = tiny_gpt.Corpus(tiny_gpt.load_text()).batches()
    for _ in range(steps):
        model.zero_grad()
        model(next(batches)).backward()
        for optimizer in ours.values():
            for update, weight in zip(optimizer.param_groups[0]["params"], hidden, strict=True):
                update.zero_().grad = weight.grad
        before = [weight.detach().clone() for weight in hidden]
        for optimizer in (*ours.values(), theirs, adamw):
            optimizer.step()

    print(describe_machine())
    for name, optimizer in ours.items():
        distances, descents = [], []
        for update, old, new in zip(
            optimizer.param_groups[0]["params"], before, hidden, strict=True
        ):
            expected, momentum = new.detach() - old, theirs.state[new]["momentum_buffer"]
            distances.append((update - expected).norm() / expected.norm())
            descents.append((update * momentum).sum() / (expected * momentum).sum())
        print(
            f"{name:<6}distance {min(distances):.0%} to {max(distances):.0%}, "
            f"descent {min(descents):.2f} to {max(descents):.2f}"
        )


if __name__ == "__main__":
    main()
