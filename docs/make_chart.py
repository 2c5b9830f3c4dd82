"""Draw speed.png from the tables of performance.md, where the figures stand."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
PANELS = ("Each trainer", "Other models and rows", "Around the steps")


def speed_ups(heading):
    """Each row's name and ratio, in the first table under the heading."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").partition(f"# {heading}\n")[2]
    header, _, *rows = (line.strip("| ").split(" | ") for line in re.search(r"(\|.*\n)+", section)[0].splitlines())
    return {row[0]: float(row[header.index("Speed-up")].removesuffix("x")) for row in rows}


def main():
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplot_mosaic([[0, 1], [0, 2]], sharex=True, height_ratios=[3, 2]).values()
    for axes, heading in zip(panels, PANELS, strict=True):
        ratios = speed_ups(heading)
        colours = ["#b8662e" if ratio >= 2 else "#a9a9a9" for ratio in ratios.values()]
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.1fx", padding=2, size=8)
        for ratio, style in ((1, "-"), (2, ":")):
            axes.axvline(ratio, color="black", linestyle=style, linewidth=0.8)
        axes.set(title=heading, ylim=(len(ratios) - 0.4, -0.6))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Times as fast as TRL at its fastest settings, on two CPU cores")
    figure.savefig(DOCS / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
