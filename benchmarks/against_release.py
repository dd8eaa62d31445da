"""The CPU step beside an earlier release's, and the rules' slowest shapes beside torch's step.

Both releases run in one process and take turns. Get release 0.1.0 with
`mkdir old && git archive 63b30e7 src | tar x -C old`, and pass `old`.
"""

import argparse
import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from harness.report import describe_machine, verdict
from harness.workloads import ADAFACTOR, FACTORS, INT8, demo, lora, unet

import leanstep
from leanstep._cli.timing import Shape, distilgpt2_shapes, interleave, make_parameters

EARLIER = "earlier_leanstep"


def import_earlier(checkout: Path, folder: Path) -> ModuleType:
    """Import a copy of the checkout's package, which gets another name in all its files."""
    package = shutil.copytree(checkout / "src" / "leanstep", folder / EARLIER)
    for path in package.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("leanstep", EARLIER), "utf-8")
    sys.path.append(str(folder))
    return importlib.import_module(EARLIER)


def built(package: ModuleType, rule: str, shapes: list[Shape], **options: Any) -> Any:
    parameters = make_parameters(shapes, options.pop("dtype"))
    return getattr(package, rule)(parameters, backend="cpu", **options)


def hold_to_avx2(package: ModuleType) -> None:
    backends = importlib.import_module(f"{package.__name__}._backends")
    backend = backends.select_backend("cpu", torch.device("cpu"))
    features = backend._target.features.replace("+avx512", "-avx512")
    backend._target = backend._target._replace(features=features)


def compare(label: str, steps: dict[str, Any], rounds: int, target: float) -> None:
    """`steps` has this release's step as "now", and the baseline's."""
    timings = interleave(steps, rounds=rounds)
    for baseline in steps.keys() - {"now"}:
        ratio = timings.ratio("now", baseline)
        times = f"{timings.median('now') * 1e3:.3f} ms / {timings.median(baseline) * 1e3:.3f} ms"
        line = f"{label:<44}{ratio:6.2f} x {baseline:<13}{verdict(ratio, target):<18}{times}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a folder with the earlier src/leanstep")
    parser.add_argument("--rehearse", action="store_true", help="on a few tensors of each model")
    arguments = parser.parse_args()
    part = slice(-4, None) if arguments.rehearse else slice(None)
    print(describe_machine())

    def against_earlier(label: str, shapes: list[Shape], rounds: int, target: float) -> None:
        packages = {"now": leanstep, "earlier": earlier}
        steps = {name: built(x, "AdamW", shapes[part], **INT8).step for name, x in packages.items()}
        compare(label, steps, rounds, target)

    def against_torch(
        label: str, rule: str, shapes: list[Shape], target: float, **options: Any
    ) -> None:
        steps = {
            "now": built(leanstep, rule, shapes[part], **options).step,
            "torch fused": torch.optim.AdamW(make_parameters(shapes[part]), fused=True).step,
        }
        compare(label, steps, 30, target)

    with tempfile.TemporaryDirectory() as folder:
        earlier = import_earlier(arguments.checkout, Path(folder))
        against_earlier("int8/24, 82M parameters", distilgpt2_shapes(), 30, 0.8)
        against_earlier("int8/24, the demo's 468,000 parameters", demo(), 1000, 0.75)
        adafactor = INT8 | ADAFACTOR
        against_torch("Adafactor, a UNet's convolutions", "Adafactor", unet(), 4, **adafactor)
        against_torch("Adafactor, LoRA of rank 8", "Adafactor", lora(8, 112), 1.5, **adafactor)
        against_torch("int4 and factors, LoRA of rank 32", "AdamW", lora(32, 100), 1.4, **FACTORS)
        hold_to_avx2(leanstep)
        hold_to_avx2(earlier)
        against_earlier("int8/24, 82M parameters, held to AVX2", distilgpt2_shapes(), 30, 0.9)


if __name__ == "__main__":
    main()
