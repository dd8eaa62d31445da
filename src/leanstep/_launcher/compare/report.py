"""The table and the JSON of a comparison."""

import json
import math
from collections.abc import Callable
from typing import Any

from leanstep._launcher.compare.results import Distance, Run
from leanstep._launcher.compare.verdict import Verdict, share
from leanstep._printing import size, table

_LOSSES_SHOWN = 3
_TENSORS_SHOWN = 3


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


_ROWS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("time of a step", "step_seconds", _duration),
    ("time of an iteration", "iteration_seconds", _duration),
    ("optimizer state", "state_bytes", size),
    ("peak memory", "peak_bytes", size),
)


def as_table(stock: Run, ours: Run, found: Distance | None) -> str:
    both = stock.figures(), ours.figures()
    names = [figures["optimizer"] or "out of memory" for figures in both]
    rows = [["", "the script's own", "leanstep", "ratio"], ["optimizer", *names, ""]]
    steps = max(stock.steps, ours.steps)
    shown = {round(1 + (steps - 1) * n / (_LOSSES_SHOWN - 1)) for n in range(_LOSSES_SHOWN)}
    for step in sorted(shown) if steps else []:
        losses = [run.losses[step - 1] if step <= run.steps else None for run in (stock, ours)]
        rows.append(_row(f"loss at step {step}", losses, lambda loss: f"{loss:.5g}"))
    for title, key, show in _ROWS:
        rows.append(_row(title, [figures[key] for figures in both], show))
    if found:
        rows.append(["distance between the moves", "", share(found.overall), ""])
        for name in found.worst[:_TENSORS_SHOWN]:
            if found.tensors[name]:
                rows.append([f"  in {name}", "", share(found.tensors[name]), ""])
    return "\n".join(line.rstrip() for line in table(rows, text_columns=1).splitlines())


def _row(title: str, values: list[float | None], show: Callable[[float], str]) -> list[str]:
    theirs, ours = values
    ratio = f"{ours / theirs:.2f}" if theirs and ours is not None else ""
    return [title, *("-" if value is None else show(value) for value in values), ratio]


def as_json(stock: Run, ours: Run, found: Distance | None, verdict: Verdict) -> str:
    content = {
        "steps": max(stock.steps, ours.steps),
        "distance": found and found.overall,
        "tensors": found.tensors if found else {},
        "stock": stock.figures(),
        "leanstep": ours.figures(),
        "chance": verdict.chance,
        "distance_with_its_formats": verdict.with_its_formats,
        "differs": verdict.differs,
        "verdict": verdict.text,
    }
    return json.dumps(_finite(content), indent=2) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no inf or NaN, so those become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
