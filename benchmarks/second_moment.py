"""What rounding the moments does over a long run, against fp32 on the same gradients.

Gradients are normal, with a mean of 0.3 deviations. Within each block their sizes are spread evenly
in the logarithm, or else one step in a hundred has any. A cell has the mean of the last v, and then
how far the weights moved, each over fp32's.
"""

import itertools
import math

import torch
from harness.report import parse_rows

import leanstep

STEPS, BLOCKS, BLOCK = 20_000, 32, 128
SPANS = (1, 10, 1000)
FORMATS = ("bf16", "fp16", "int8", "int4")
SETTINGS = list(itertools.product((False, True), (0.999, 0.95)))


def run(formats: list[str]) -> dict[tuple[str, bool, float], torch.Tensor]:
    """For each format and setting, v and the weights, of shape (2, cases, elements)."""
    within = torch.stack([torch.logspace(0, -math.log10(span), BLOCK) for span in (*SPANS, 1)])
    sizes = within[:, None] * torch.logspace(-3, -2.4, BLOCKS)[:, None]  # all phases of a grid
    groups = {
        (name, amsgrad, beta2): {
            "params": [torch.zeros_like(sizes).view(-1, BLOCK).requires_grad_()],
            "moments": name,
            "betas": (0.9, beta2),
            "amsgrad": amsgrad,
        }
        for name, (amsgrad, beta2) in itertools.product(formats, SETTINGS)
    }
    optimizer = leanstep.AdamW(list(groups.values()), eps=1e-16, weight_decay=0)
    torch.manual_seed(0)
    for _ in range(STEPS):
        grad = (torch.randn_like(sizes) + 0.3) * sizes
        grad[-1] *= torch.rand_like(grad[-1]) < 0.01
        for group in groups.values():
            group["params"][0].grad = grad.view(-1, BLOCK)
        optimizer.step()
    results = {}
    for (key, group), entry in zip(
        groups.items(), optimizer.export_state_dict()["state"].values(), strict=True
    ):
        divisor = entry.get("max_exp_avg_sq", entry["exp_avg_sq"])
        results[key] = torch.stack([divisor, group["params"][0].detach()]).view(2, len(sizes), -1)
    return results


def main() -> None:
    formats = parse_rows(__doc__, FORMATS).rows
    torch.set_num_threads(1)
    results = run(["fp32", *formats])
    headings = [*(f"span {span:,}" for span in SPANS), "1 in 100"]
    print(f"{'Moments':<30}", *(f"{heading:>14}" for heading in headings))
    for name, (amsgrad, beta2) in itertools.product(formats, SETTINGS):
        own, exact = results[name, amsgrad, beta2], results["fp32", amsgrad, beta2]
        ratios = (own / exact).mean(-1)
        # Between rare gradients v decays to next to nothing, so there its sums are compared.
        ratios[:, -1] = own[:, -1].sum(-1) / exact[:, -1].sum(-1)
        label = f"{name}, beta2 {beta2}" + ", amsgrad" * amsgrad
        print(f"{label:<30}", *(f"{v:8.2f}{moved:6.2f}" for v, moved in ratios.T.tolist()))


if __name__ == "__main__":
    main()
