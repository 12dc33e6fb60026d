"""The forest plot of the final model's hazard ratios."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..common.figures import ChartFile, chart

if TYPE_CHECKING:
    import pandas as pd

PREFIX = "S"
"""It tells the clusters of a survival model from those of `cluster`, which are another fit."""

_MAX_RATIOS, _ROW_INCHES = 50, 0.17


def draw_ratios(file: ChartFile, ratios: pd.DataFrame, prefix: str = PREFIX) -> None:
    """`ratios` must be sorted. If there are many, only the highest and the lowest are drawn."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

    if len(ratios) > _MAX_RATIOS:
        ratios = ratios.iloc[np.r_[: _MAX_RATIOS // 2, -_MAX_RATIOS // 2 : 0]]
    with chart(file, 5, 0.9 + _ROW_INCHES * max(len(ratios), 6)) as figure:
        axes, rows = figure.subplots(), np.arange(len(ratios))
        # A colour would suggest the cluster that has that colour on the maps.
        colours = np.where((ratios.low > 1) | (ratios.high < 1), "black", "0.6").tolist()
        axes.hlines(rows, ratios.low, ratios.high, colours, linewidth=1.2)
        axes.scatter(ratios.light_ratio, rows, 18, "white", edgecolors=colours, linewidths=0.8, zorder=2)
        axes.scatter(ratios.hazard_ratio, rows, 14, colours, zorder=3)
        axes.axvline(1, color="0.6", linestyle=":", zorder=0)
        axes.set(xscale="log", xlabel="Hazard ratio for 10% of the tissue", ylim=(len(ratios) - 0.4, -0.6))
        axes.set_yticks(rows, [f"Cluster {prefix}{number}" for number in ratios.cluster], size=8)
        span = ratios.high.max() / ratios.low.min()
        if span < 1000:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if span > 8 else MaxNLocator(6))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
