"""Draw the chart of the table of settings in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {
    "Bytes per parameter": "Bytes per parameter,\nwith weight and gradient",
    "Step time": "Step time over torch's,\n2 cores with AVX-512",
}


def read_table(page: str) -> list[dict[str, str]]:
    table = re.search(r"^\| Setting .*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    headings, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        for line in table.strip().splitlines()
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_table((DOCS / "benchmarks.md").read_text("utf-8"))
    names = [row["Setting"] for row in rows]
    colors = ["0.6" if name.startswith("torch") else "C0" for name in names]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (column, title) in zip(panels, PANELS.items(), strict=True):
        values = [float(row[column].split()[0]) for row in rows]
        panel.bar_label(panel.barh(names, values, color=colors), padding=3)
        panel.set(xticks=[], xlim=(0, 1.2 * max(values)))
        panel.set_title(title, loc="left", fontsize="medium")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "images" / "settings.png", dpi=110)


if __name__ == "__main__":
    main()
