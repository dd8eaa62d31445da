"""What a factored second moment and a weight average cost a step, on distilgpt2's shapes."""

import argparse
from typing import Any

import torch
from harness.report import describe_machine, verdict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import leanstep
from leanstep._cli.timing import distilgpt2_shapes, interleave, make_parameters

DECAY = 0.999


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    device = arguments.device
    timing: dict[str, Any] = {"rounds": arguments.rounds}
    if device.type == "cuda":
        timing["synchronize"] = torch.cuda.synchronize
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else describe_machine())

    def adamw(dtype: torch.dtype = torch.bfloat16, **options: Any) -> leanstep.Optimizer:
        return leanstep.AdamW(make_parameters(distilgpt2_shapes(), dtype, device), **options)

    def show(label: str, value: float, target: float, note: str) -> None:
        print(f"{label:<64}{value:7.3f} {verdict(value, target):<18}{note}", flush=True)

    for first, limit in (("int8", 1.05), ("int4", 0.55)):
        full, factored = (adamw(moments=x, master_bits=16) for x in ("int8", (first, "factored")))
        timings = interleave({"int8": full.step, "factored": factored.step}, **timing)
        note = f"{timings.median('factored') * 1e3:.1f} ms / {timings.median('int8') * 1e3:.1f} ms"
        show(
            f"{first} and factored: step, over int8's",
            timings.ratio("factored", "int8"),
            1.25,
            note,
        )
        show(f"{first} and factored: bytes", factored.memory().bytes_per_parameter, limit, "")

    for name, options in {
        "fp32": {"dtype": torch.float32},
        "int8/24": {"moments": "int8", "master_bits": 24},
    }.items():
        plain = adamw(**options)
        model = torch.nn.ParameterList(plain.param_groups[0]["params"])
        # As the model is, and so in bf16 beside bf16 weights: the least time that it can take.
        averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
        for ema_format in ("fp32", "fp16"):
            fused = adamw(**options, ema_decay=DECAY, ema_format=ema_format)
            contenders = {
                "plain": plain.step,
                "fused": fused.step,
                "torch": lambda: averaged.update_parameters(model),  # noqa: B023
            }
            timings = interleave(contenders, **timing)
            added = (timings.ratio("fused", "plain") - 1) * timings.median("plain")
            note = f"{added * 1e3:.1f} ms / {timings.median('torch') * 1e3:.1f} ms"
            label = f"{name}, {ema_format} average: added time, over AveragedModel's"
            show(label, added / timings.median("torch"), 0.5, note)


if __name__ == "__main__":
    main()
