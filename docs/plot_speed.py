"""Draws speed.png from the table under "Beside other tools" in speed.md: python docs/plot_speed.py"""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).with_name("speed.md")


def measured_rates() -> dict[str, dict[str, int]]:
    """The tiles/s of each tool that was measured, for each task."""
    section = PAGE.read_text("utf-8").partition("## Beside other tools")[2].partition("\n#")[0]
    header, _, *rows = ([cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", section, re.M))
    return {
        task: {tool: int(cell.replace(",", "")) for tool, cell in zip(header[1:], cells, strict=True) if cell}
        for task, *cells in rows
    }


def main() -> None:
    tasks = measured_rates()
    figure = Figure(figsize=(8, 1.15 * len(tasks)), dpi=130, layout="constrained")
    panels = figure.subplots(len(tasks), height_ratios=[len(rates) for rates in tasks.values()])
    for axes, (task, rates) in zip(panels, tasks.items(), strict=True):
        colours = ["#5b3a8e" if tool == "tilestream" else "#b9b5c2" for tool in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f} tiles/s", padding=4)
        axes.set_title(task, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.2 * max(rates.values())))
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
