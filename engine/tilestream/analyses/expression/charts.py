"""The heatmap and the plot of principal components, as in Figure 4 of Adachi et al. 2024."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from scipy.cluster.hierarchy import leaves_list

from ...core.arrays import Floats
from ..common.figures import chart, palette, shorten
from .analysis import ExpressionAnalysis
from .result import is_mispredicted

_MOST_NAMED_GENES, _MOST_NAMED_PATIENTS, _MOST_IN_LEGEND = 120, 70, 12


def draw_heatmap(
    path: Path,
    analysis: ExpressionAnalysis,
    genes: Sequence[str],
    samples: pd.DataFrame,
    label: str,
    classes: list[str],
) -> None:
    rows, columns = leaves_list(analysis.gene_tree), leaves_list(analysis.sample_tree)
    colours, titles, limit = _colours(classes), _titles(samples, label), np.abs(analysis.shown).max()
    with chart(path, 7.5, 9.5) as figure:
        figure.get_layout_engine().set(h_pad=0.01, w_pad=0.01, hspace=0, wspace=0)  # type: ignore[union-attr,call-arg]
        axes = figure.subplot_mosaic(
            [[".", "patients"], [".", "bars"], ["genes", "values"]],
            width_ratios=(1, 8),
            height_ratios=(4, len(titles), 44),
        )
        _draw_dendrogram(axes["patients"], analysis.sample_tree, is_above=True)
        _draw_dendrogram(axes["genes"], analysis.gene_tree, is_above=False)
        bars = [[colours[name] for name in samples[column].iloc[columns]] for column in titles]
        axes["bars"].imshow(bars, aspect="auto", interpolation="nearest")
        axes["bars"].set_xticks([])
        axes["bars"].set_yticks(range(len(titles)), map(shorten, titles.values()), fontsize=8)
        values = analysis.shown[np.ix_(rows, columns)]
        image = axes["values"].imshow(values, "RdBu_r", aspect="auto", interpolation="nearest", vmin=-limit, vmax=limit)
        _set_tick_names(axes["values"].yaxis, [genes[row] for row in rows], _MOST_NAMED_GENES, 0)
        _set_tick_names(axes["values"].xaxis, list(samples.patient_id.iloc[columns]), _MOST_NAMED_PATIENTS, 90)
        for each in (axes["bars"], axes["values"]):
            each.yaxis.tick_right()
            each.tick_params(length=0)
            each.spines[:].set_visible(False)
        figure.colorbar(image, ax=axes["values"], shrink=0.25, pad=0.02, label="log₂ expression, minus the gene's mean")
        _add_legend(figure, colours)


def draw_components(
    path: Path, analysis: ExpressionAnalysis, samples: pd.DataFrame, label: str, classes: list[str]
) -> None:
    colours, titles = _colours(classes), _titles(samples, label)
    is_wrong = is_mispredicted(samples).to_numpy()
    size = np.clip(2000 / len(samples), 4, 30)
    with chart(path, 3.75 * len(titles), 3.8) as figure:
        panels = figure.subplots(1, len(titles), squeeze=False, sharex=True, sharey=True)[0]
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            axes.scatter(*analysis.components.T, size, [colours[name] for name in samples[column]], linewidths=0)
            axes.scatter(*analysis.components[is_wrong].T, 3 * size, "none", edgecolors="black", linewidths=0.7)
            axes.set(title=shorten(title), xlabel=f"PC 1, {analysis.explained[0]:.0%} of the variance")
        panels[0].set_ylabel(f"PC 2, {analysis.explained[1]:.0%}")
        _add_legend(figure, colours)


def _titles(samples: pd.DataFrame, label: str) -> dict[str, str]:
    """The columns that colour the patients, with their titles."""
    return {"label": label, "predicted": "Predicted"} if (samples.predicted != "").any() else {"label": label}


def _colours(classes: list[str]) -> dict[str, Any]:
    return dict(zip(classes, palette(len(classes)) / 255, strict=True)) | {"": np.full(3, 0.85)}


def _add_legend(figure: Any, colours: dict[str, Any]) -> None:
    names = [name for name in colours if name][:_MOST_IN_LEGEND]
    figure.legend(
        [Patch(color=colours[name]) for name in names], map(shorten, names), loc="outside upper center", ncols=4
    )


def _set_tick_names(axis: Any, names: list[str], most: int, rotation: int) -> None:
    shown = list(map(shorten, names)) if len(names) <= most else []
    axis.set_ticks(range(len(shown)), shown, fontsize=5, rotation=rotation)


def _draw_dendrogram(axes: Any, tree: Floats, is_above: bool) -> None:
    """SciPy's `dendrogram` is recursive, and fails on a deep tree."""
    positions, heights = np.argsort(leaves_list(tree)).tolist(), [0.0] * (len(tree) + 1)
    links = []
    for (first, second), height in zip(tree[:, :2].astype(int), tree[:, 2], strict=True):
        along = [positions[first], positions[first], positions[second], positions[second]]
        up = [heights[first], height, height, heights[second]]
        links.append(np.column_stack([along, up] if is_above else [up, along]))
        positions.append((positions[first] + positions[second]) / 2)
        heights.append(height)
    axes.add_collection(LineCollection(links, colors="0.25", linewidths=0.6))
    last_leaf, top = len(tree) + 0.5, 1.02 * heights[-1] or 1
    if is_above:
        axes.set(xlim=(-0.5, last_leaf), ylim=(0, top))
    else:
        axes.set(xlim=(top, 0), ylim=(last_leaf, -0.5))
    axes.set_axis_off()
