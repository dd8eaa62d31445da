"""What the runtime costs when tensors are many or keep changing, over torch's fused AdamW.

A figure is processor time, the median ratio of rounds in which the two take turns. Each case is
also run at ten times its size, where the time should be about ten times as long.
"""

import functools
import gc
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from harness.report import describe_machine, parse_rows, verdict

import leanstep

Make = Callable[..., torch.optim.Optimizer]
Case = Callable[[Make, int], float]

TORCH_FUSED = functools.partial(torch.optim.AdamW, fused=True)


def seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def weights(count: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Any]:
    return [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for _ in range(count)]


def experts(make: Make, size: int, change: str = "") -> float:
    """100 steps over 500 experts of two tensors, of which 16 have gradients in a step."""
    # torch's fused step takes no sparse gradient, and none of another dtype than the weight's.
    is_ours = make is not TORCH_FUSED
    wide = {"accum_dtype": torch.float32} if change == "accum_dtype" and is_ours else {}
    *params, table = weights(1000 * size + 1, (64, 64), torch.bfloat16 if wide else torch.float32)
    optimizer, choices = make([*params, table], **wide), random.Random(0)
    grads, total = [torch.ones(64, 64) for _ in range(32 * size)], 0.0
    for step in range(100):
        chosen = choices.sample(range(500 * size), 16 * size)
        active = [params[2 * expert + half] for expert in chosen for half in range(2)]
        for param, grad in zip(active, grads, strict=True):
            param.grad = grad
        if change == "sparse" and step % 2:
            torch.nn.functional.embedding(torch.arange(4), table, sparse=is_ours).sum().backward()
        if change == "data":
            active[0].data = active[0].data.clone()
        total += seconds(optimizer.step)
        for param in (*active, table):
            param.grad = None
    return total


def groups(make: Make, size: int, count: int) -> float:
    own = [{"params": [param]} for param in weights(count * size, (8,))]
    return seconds(lambda: make(own))


def first_calls(make: Make, size: int) -> float:
    params = weights(5000 * size, (8, 8))
    for param in params:
        param.grad = torch.ones_like(param)
    first, second = make(params), make(params)
    return seconds(lambda: (first.step(), second.load_state_dict(first.state_dict())))


def master_weights(make: Make, size: int) -> float:
    params = weights(500 * size, (8, 8), torch.bfloat16)
    optimizer = make(params, lr_ratio=[1.0] * len(params))
    return seconds(lambda: [optimizer.master_weight(param) for param in params])


ROWS: dict[str, tuple[str, Case]] = {
    "experts": ("100 steps, 16 of 500 experts in each", experts),
    "accum": ("The same, bf16 and accum_dtype", functools.partial(experts, change="accum_dtype")),
    "sparse": (
        "The same, a sparse gradient in every other",
        functools.partial(experts, change="sparse"),
    ),
    "data": ("The same, one p.data swapped each step", functools.partial(experts, change="data")),
    "groups": ("Constructing 1,000 groups", functools.partial(groups, count=1000)),
    "groups-5k": ("Constructing 5,000 groups", functools.partial(groups, count=5000)),
    "first": ("First step, state_dict() and load, 5,000 tensors", first_calls),
    "masters": ("master_weight() of 500 tensors", master_weights),
}


def main() -> None:
    arguments = parse_rows(__doc__, ROWS)
    print(describe_machine())
    print(f"{'Case':<50}{'Time':>9}{'x torch':>9}  {'Target':<18}x time at 10x the size")
    for label, case in map(ROWS.get, arguments.rows):
        contenders = [leanstep.AdamW] + [TORCH_FUSED] * (case is not master_weights)
        # The first round compiles.
        rounds = [[(gc.collect(), case(make, 1))[1] for make in contenders] for _ in range(6)][1:]
        ours = statistics.median(times[0] for times in rounds)
        ratio = statistics.median(times[0] / times[-1] for times in rounds)
        against = f"{ratio:9.2f}  {verdict(ratio, 2)}" if len(contenders) > 1 else ""
        growth = case(leanstep.AdamW, 10) / ours
        print(f"{label:<50}{ours * 1e3:6.0f} ms{against:<29}{growth:.1f}", flush=True)


if __name__ == "__main__":
    main()
