"""The step of each rule that stands in for a package's, with int8 moments and 24-bit masters.

It takes turns with that package's step on fp32 weights, and then on bf16 weights.
"""

import argparse
import importlib.util

import torch
from harness.report import describe_machine, table_row
from harness.workloads import layers_that_fit, llama
from support import references

import leanstep
from leanstep._cli.timing import distilgpt2_shapes, interleave, make_parameters

BYTES_NEEDED_PER_PARAMETER = 48  # Prodigy's package beside ours, and some room
OPTIONS = {
    "Adafactor": {"lr": 1e-3, "relative_step": False, "scale_parameter": False},
    "Prodigy": {},
    "AdamWScheduleFree": {},
    "StableAdamW": {"lr": 1e-3},
    "AdEMAMix": {},
}


def measure(rule: str, shapes: list[tuple[int, ...]], device: torch.device, rounds: int) -> None:
    def built(kind, dtype: torch.dtype, **options) -> torch.optim.Optimizer:
        optimizer = kind(make_parameters(shapes, dtype, device), **OPTIONS[rule], **options)
        getattr(optimizer, "train", tuple)()
        return optimizer

    ours = built(getattr(leanstep, rule), torch.bfloat16, moments="int8", master_bits=24)
    wait = torch.get_device_module(device).synchronize
    alone = interleave({"ours": ours.step}, rounds=rounds, synchronize=wait)
    table_row(f"{rule}: ms", alone.median("ours") * 1e3)
    limit = 6.2 if rule == "Prodigy" else None
    table_row(f"{rule}: bytes of state", ours.memory().bytes_per_parameter, limit)
    package = references.MODULES[rule].partition(".")[0]
    if not importlib.util.find_spec(package):
        print(f"| {rule}: its package | not installed | |")
        return
    if package == "bitsandbytes" and device.type == "cuda" and not torch.backends.cuda.is_built():
        print(f"| {rule}: its package | has kernels that the simulated GPU cannot run | |")
        return
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        steps = {"ours": ours.step, "theirs": built(references.reference(rule), dtype).step}
        ratio = interleave(steps, rounds=rounds, warmup=1, synchronize=wait).ratio("ours", "theirs")
        target = 1 / 3 if device.type == "cpu" else 1 / 5
        table_row(f"{rule}: over its package on {name} weights", ratio, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", default=list(OPTIONS), help=", ".join(OPTIONS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rehearse", action="store_true", help="on two tiny tensors")
    arguments = parser.parse_args()
    shapes = distilgpt2_shapes()
    if arguments.device.type == "cuda":
        shapes = llama(layers_that_fit(arguments.device, BYTES_NEEDED_PER_PARAMETER, most=6))
    print(describe_machine())
    for rule in arguments.rules:
        measure(
            rule,
            *(
                ([(64, 128), (128,)], arguments.device, 1)
                if arguments.rehearse
                else (shapes, arguments.device, 7)
            ),
        )


if __name__ == "__main__":
    main()
