"""``leanstep inspect``, which describes the optimizers in a checkpoint."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from leanstep._checkpoint.foreign import quantized_adam
from leanstep._checkpoint.groups import has_average
from leanstep._cli.checkpoints import files, model_files
from leanstep._cli.checkpoints.saved import (
    SavedOptimizer,
    SavedParameter,
    blaming,
    saved_optimizers,
)
from leanstep._formats.versions import VERSION_KEY
from leanstep._printing import printable, size, table
from leanstep._state.params import STEP
from leanstep._torch.tensors import real_view

_FINDINGS_SHOWN = 10


def inspect(path: Path, each_tensor: bool) -> bool:
    """Describe every optimizer in a checkpoint, and return whether all its state is finite."""
    file = files.optimizer_file(path)
    checkpoint = files.read(file)
    is_trainers_folder = file != path
    weights = model_files.shapes(path) if is_trainers_folder else files.tensor_shapes(checkpoint)
    reports = []
    is_finite = True
    for optimizer in saved_optimizers(checkpoint, file):
        with blaming(optimizer.place):
            parameters = [p.with_shape_from(weights) for p in optimizer.parameters]
            findings = [
                f"non-finite: {count:,} in {key!r} of {parameter.info.name}"
                for parameter in parameters
                for key, count in parameter.non_finite().items()
            ]
            is_finite = is_finite and not findings
            if len(findings) > _FINDINGS_SHOWN and not each_tensor:
                more = len(findings) - _FINDINGS_SHOWN
                findings[_FINDINGS_SHOWN:] = [f"and {more:,} more, which --tensors lists"]
            lines = [*map(printable, _heading(optimizer)), *_table(parameters, each_tensor)]
        reports.append("\n".join([*lines, *map(printable, findings or ["non-finite: none"])]))
    print("\n\n".join(reports))
    return is_finite


def _heading(optimizer: SavedOptimizer) -> list[str]:
    groups = optimizer.state_dict["param_groups"]
    first = groups[0]
    version = max(group.get(VERSION_KEY, 0) for group in groups)
    form = f"leanstep format {version}" if version else "torch's format"
    for parameter in optimizer.parameters:
        if library := quantized_adam.library_of(parameter.stored):
            form = f"saved by {library}"
    lines = [f"{optimizer.place}: {optimizer.rule}, {form}"]
    lines.append(f"steps: {_steps(optimizer.parameters)}")
    averages = {f"{g['ema_format']}, decay {g['ema_decay']}" for g in groups if has_average(g)}
    if averages:
        lines.append(f"weight average: {'; '.join(sorted(averages))}")
    if first.get("skipped_steps"):
        lines.append(f"skipped steps: {first['skipped_steps']:,}")
    if first.get("loss_scale") == "dynamic":
        lines.append(f"dynamic loss scale: {first.get('dynamic_scale')}")
    stateless = sum(len(group["params"]) for group in groups) - len(optimizer.parameters)
    if stateless:
        lines.append(f"tensors without state: {stateless:,}")
    return lines


def _steps(parameters: Sequence[SavedParameter]) -> str:
    """The parameters' step count, or its range if they differ."""
    counts = [int(p.entry[STEP]) for p in parameters if STEP in p.entry]
    if not counts:
        return "none counted"
    if min(counts) == max(counts):
        return f"{counts[0]:,}"
    return f"{min(counts):,} to {max(counts):,}"


def _table(parameters: Sequence[SavedParameter], each_tensor: bool) -> list[str]:
    """The table of sizes as a list of one string, or an empty list if there is no state."""
    if not parameters:
        return []
    by_row: dict[tuple[str, ...], list[SavedParameter]] = defaultdict(list)
    for parameter in parameters:
        info = parameter.info
        name = (info.label or info.index) if each_tensor else info.group
        master_bits = str(info.layout.weight.bits) if info.layout.weight.residuals else "-"
        by_row[str(name), parameter.formats, master_bits].append(parameter)
    by_row["all", "", ""] = list(parameters)

    first = "parameter" if each_tensor else "group"
    rows = [[first, "moments", "master bits", "tensors", "parameters", "state", "bytes each"]]
    for labels, members in by_row.items():
        elements = sum(real_view(parameter.info.param).numel() for parameter in members)
        total = sum(parameter.bytes for parameter in members)
        about = "" if all(parameter.knows_shape for parameter in members) else "~"
        count = f"{about}{elements:,}" if elements else "-"
        bytes_each = f"{total / elements:.2f}" if elements else "-"
        rows.append([*labels, f"{len(members):,}", count, size(total), bytes_each])
    return [table(rows, text_columns=2)]
