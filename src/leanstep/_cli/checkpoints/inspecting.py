"""``leanstep inspect``."""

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
    folder, path = path, files.optimizer_file(path)
    checkpoint = files.read(path)
    weights = model_files.shapes(folder) if folder != path else files.tensor_shapes(checkpoint)
    reports, is_finite = [], True
    for optimizer in saved_optimizers(checkpoint, path):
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
    counts = [int(p.entry[STEP]) for p in optimizer.parameters if STEP in p.entry]
    ends = dict.fromkeys([min(counts), max(counts)] if counts else [])
    lines.append(f"steps: {' to '.join(f'{end:,}' for end in ends) or 'none counted'}")
    if averages := {f"{g['ema_format']}, decay {g['ema_decay']}" for g in groups if has_average(g)}:
        lines.append(f"weight average: {'; '.join(sorted(averages))}")
    if first.get("skipped_steps"):
        lines.append(f"skipped steps: {first['skipped_steps']:,}")
    if first.get("loss_scale") == "dynamic":
        lines.append(f"dynamic loss scale: {first.get('dynamic_scale')}")
    if stateless := sum(len(group["params"]) for group in groups) - len(optimizer.parameters):
        lines.append(f"tensors without state: {stateless:,}")
    return lines


def _table(parameters: Sequence[SavedParameter], each_tensor: bool) -> list[str]:
    if not parameters:
        return []
    alike: dict[tuple[str, ...], list[SavedParameter]] = defaultdict(list)
    for parameter in parameters:
        info = parameter.info
        name = (info.label or info.index) if each_tensor else info.group
        masters = str(info.layout.weight.bits) if info.layout.weight.residuals else "-"
        alike[str(name), parameter.formats, masters].append(parameter)
    alike["all", "", ""] = list(parameters)

    first = "parameter" if each_tensor else "group"
    rows = [[first, "moments", "master bits", "tensors", "parameters", "state", "bytes each"]]
    for key, part in alike.items():
        elements = sum(real_view(parameter.info.param).numel() for parameter in part)
        total = sum(parameter.bytes for parameter in part)
        about = "" if all(parameter.knows_shape for parameter in part) else "~"
        shares = [f"{about}{elements:,}", f"{total / elements:.2f}"] if elements else ["-", "-"]
        rows.append([*key, f"{len(part):,}", shares[0], size(total), shares[1]])
    return [table(rows, text_columns=2)]
