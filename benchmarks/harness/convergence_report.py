"""The tables and the plot of the convergence study. In each task, the first row is the baseline."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

INT4_TARGET = 0.01
COLORS = {"leanstep": "C0", "torch": "0.25", "bitsandbytes": "C1"}


@dataclass(frozen=True)
class Result:
    loss: float
    accuracy: float | None
    state_bytes: float  # per parameter


@dataclass(frozen=True)
class Row:
    package: str
    weights: str
    moments: str
    results: list[Result]  # one for each seed

    @property
    def losses(self) -> list[float]:
        return [result.loss for result in self.results]

    def excess_over(self, baseline: "Row") -> list[float]:
        """How much higher each seed's loss is than the baseline's with the same seed."""
        return [own / other - 1 for own, other in zip(self.losses, baseline.losses, strict=True)]


def judge(row: Row, baseline: Row) -> str:
    """The mean loss of int8 must not pass fp32's worst seed, nor that of int4 its mean by 1%."""
    limits = {"int8": max(baseline.losses), "int4": fmean(baseline.losses) * (1 + INT4_TARGET)}
    if row.moments not in limits:
        return ""
    return "met" if fmean(row.losses) <= limits[row.moments] else "MISSED"


def markdown_table(title: str, rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        accuracies = [result.accuracy for result in row.results if result.accuracy is not None]
        return {
            "Optimizer": row.package,
            "Weights": row.weights,
            "Moments": row.moments,
            "State bytes": f"{row.results[0].state_bytes:.2f}",
            "Loss by seed": " ".join(f"{loss:.4f}" for loss in row.losses),
            "Mean": f"{fmean(row.losses):.4f}",
            "Over fp32": f"{fmean(row.losses) / fmean(rows[0].losses) - 1:+.2%}",
            **({"Accuracy": f"{fmean(accuracies):.2%}"} if accuracies else {}),
            "Target": judge(row, rows[0]),
        }

    headings = list(cells(rows[0]))
    lines = [headings, ["---"] * len(headings), *(cells(row).values() for row in rows)]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(study: dict[str, list[Row]], path: Path) -> None:
    def label(row: Row) -> str:
        return f"{row.package}: {row.moments} moments, {row.weights} weights"

    labels = list(dict.fromkeys(label(row) for rows in study.values() for row in rows))
    figure = Figure(figsize=(4 + 2.6 * len(study), 1.6 + 0.3 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(study), sharey=True, squeeze=False)[0]
    for panel, (title, rows) in zip(panels, study.items(), strict=True):
        seeds = rows[0].losses
        spread = [100 * (loss / fmean(seeds) - 1) for loss in (min(seeds), max(seeds))]
        panel.axvspan(*spread, color="0.9")
        panel.axvline(0, color="0.6", linewidth=0.8)
        for row in rows:
            excess = [100 * value for value in row.excess_over(rows[0])]
            place, color = labels.index(label(row)), COLORS[row.package]
            panel.plot(excess, [place] * len(excess), "o", color=color, alpha=0.55, markersize=5)
            panel.plot(fmean(excess), place, "|", color=color, markersize=14, markeredgewidth=2)
        panel.set(title=title, xlabel="Loss over fp32's (%)")
        panel.grid(axis="y", color="0.85", linewidth=0.5)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Dot: one seed, against fp32 with the same seed. Bar: their mean. "
        "Grey: the range of fp32's own seeds.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=110)
