"""Muon on GPT-2's hidden matrices, beside torch.optim.Muon.

torch iterates in bf16. On a CPU it is also timed with the same iteration in fp32, and the baseline
is the faster of the two. Contenders take turns, and a ratio is the median of each round's ratio.
"""

import argparse
from contextlib import nullcontext
from unittest import mock

import torch
from harness.report import describe_machine, table_row

import leanstep
from leanstep._cli.timing import interleave

LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SETTINGS = {"fp32": (torch.float32, "fp32"), "int8/24": (torch.bfloat16, "int8")}


def weights(shapes, dtype, device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    result = [
        torch.zeros(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes
    ]
    for weight in result:
        weight.grad = torch.randn(weight.shape, generator=generator).bfloat16().to(weight)
    return result


def torch_step(optimizer: torch.optim.Optimizer, in_fp32: bool):
    def step() -> None:
        with (
            mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
            if in_fp32
            else nullcontext()
        ):
            optimizer.step()

    return step


def fp32_is_faster(device: torch.device) -> bool:
    def seconds(in_fp32: bool) -> float:
        step = torch_step(torch.optim.Muon(weights([(384, 768)], torch.float32, device)), in_fp32)
        return interleave({"step": step}, rounds=3, warmup=1).median("step")

    return device.type == "cpu" and seconds(True) < seconds(False)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="on two tiny matrices")
    arguments = parser.parse_args(argv)
    device = arguments.device
    shapes = [(64, 128), (128, 64)] if arguments.rehearse else LAYER * arguments.layers
    in_fp32 = fp32_is_faster(device)
    print(describe_machine() if device.type == "cpu" else torch.cuda.get_device_name(device))
    theirs = torch.optim.Muon(weights(shapes, torch.float32, device))
    ours = {
        name: leanstep.Muon(weights(shapes, dtype, device), moments=moments, master_bits=24)
        for name, (dtype, moments) in SETTINGS.items()
    }
    contenders = {"torch": torch_step(theirs, in_fp32)} | {n: x.step for n, x in ours.items()}
    wait = torch.get_device_module(device).synchronize
    timings = interleave(contenders, rounds=arguments.rounds, warmup=1, synchronize=wait)
    print(f"torch, in {'fp32' if in_fp32 else 'bf16'}: {timings.median('torch') * 1e3:.0f} ms")
    for name, optimizer in ours.items():
        pairs = zip(
            optimizer.param_groups[0]["params"], theirs.param_groups[0]["params"], strict=True
        )
        errors = [((optimizer.master_weight(a) - b).norm() / b.norm()).item() for a, b in pairs]
        figures = {
            "time over torch's": (
                timings.ratio(name, "torch"),
                0.7 if device.type == "cpu" else 0.5,
            ),
            "distance from torch's weights, %": (100 * max(errors), 3),
            "state bytes": (
                optimizer.memory().bytes_per_parameter,
                None if name == "fp32" else 2.04,
            ),
        }
        for label, (value, target) in figures.items():
            table_row(f"{name}: {label}", value, target)


if __name__ == "__main__":
    main()
