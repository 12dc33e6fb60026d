"""The paper's Figure 4."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from scipy.cluster.hierarchy import leaves_list

from ...core.arrays import Floats
from ..common.figures import chart, palette
from .analysis import Analysis
from .patients import Labels

_MOST_NAMED_GENES, _MOST_NAMED_PATIENTS, _LONGEST_NAME, _MOST_KEYS = 120, 70, 24, 12


def draw_heatmap(path: Path, analysis: Analysis, genes: Sequence[str], samples: pd.DataFrame, labels: Labels) -> None:
    rows, columns = leaves_list(analysis.gene_tree), leaves_list(analysis.sample_tree)
    colours, titles, reach = _colours(labels), _titles(samples, labels), np.abs(analysis.shown).max()
    with chart(path, 7.5, 9.5) as figure:
        figure.get_layout_engine().set(h_pad=0.01, w_pad=0.01, hspace=0, wspace=0)  # type: ignore[union-attr,call-arg]
        axes = figure.subplot_mosaic(
            [[".", "patients"], [".", "bars"], ["genes", "values"]],
            width_ratios=(1, 8),
            height_ratios=(4, len(titles), 44),
        )
        _draw_tree(axes["patients"], analysis.sample_tree, is_above=True)
        _draw_tree(axes["genes"], analysis.gene_tree, is_above=False)
        bars = [[colours[name] for name in samples[column].iloc[columns]] for column in titles]
        axes["bars"].imshow(bars, aspect="auto", interpolation="nearest")
        axes["bars"].set_xticks([])
        axes["bars"].set_yticks(range(len(titles)), map(_short, titles.values()), fontsize=8)
        values = analysis.shown[np.ix_(rows, columns)]
        image = axes["values"].imshow(values, "RdBu_r", aspect="auto", interpolation="nearest", vmin=-reach, vmax=reach)
        _name(axes["values"].yaxis, [genes[row] for row in rows], _MOST_NAMED_GENES, 0)
        _name(axes["values"].xaxis, list(samples.patient_id.iloc[columns]), _MOST_NAMED_PATIENTS, 90)
        for each in (axes["bars"], axes["values"]):
            each.yaxis.tick_right()
            each.tick_params(length=0)
            each.spines[:].set_visible(False)
        figure.colorbar(image, ax=axes["values"], shrink=0.25, pad=0.02, label="log₂ expression, less the gene's mean")
        _add_key(figure, colours)


def draw_components(path: Path, analysis: Analysis, samples: pd.DataFrame, labels: Labels) -> None:
    colours, titles = _colours(labels), _titles(samples, labels)
    is_wrong = ((samples.predicted != "") & (samples.predicted != samples.label)).to_numpy()
    size = np.clip(2000 / len(samples), 4, 30)
    with chart(path, 3.75 * len(titles), 3.8) as figure:
        panels = figure.subplots(1, len(titles), squeeze=False, sharex=True, sharey=True)[0]
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            axes.scatter(*analysis.components.T, size, [colours[name] for name in samples[column]], linewidths=0)
            axes.scatter(*analysis.components[is_wrong].T, 3 * size, "none", edgecolors="black", linewidths=0.7)
            axes.set(title=_short(title), xlabel=f"PC 1, {analysis.explained[0]:.0%} of the variance")
        panels[0].set_ylabel(f"PC 2, {analysis.explained[1]:.0%}")
        _add_key(figure, colours)


def _titles(samples: pd.DataFrame, labels: Labels) -> dict[str, str]:
    return {"label": labels.column} | ({"predicted": "Predicted"} if (samples.predicted != "").any() else {})


def _colours(labels: Labels) -> dict[str, Any]:
    return dict(zip(labels.classes, palette(len(labels.classes)) / 255, strict=True)) | {"": np.full(3, 0.85)}


def _add_key(figure: Any, colours: dict[str, Any]) -> None:
    names = [name for name in colours if name][:_MOST_KEYS]
    figure.legend(
        [Patch(color=colours[name]) for name in names], map(_short, names), loc="outside upper center", ncols=4
    )


def _name(axis: Any, names: list[str], most: int, rotation: int) -> None:
    shown = list(map(_short, names)) if len(names) <= most else []
    axis.set_ticks(range(len(shown)), shown, fontsize=5, rotation=rotation)


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def _draw_tree(axes: Any, tree: Floats, is_above: bool) -> None:
    """SciPy's own drawing recurses, and fails on a deep tree."""
    places, heights = np.argsort(leaves_list(tree)).tolist(), [0.0] * (len(tree) + 1)
    forks = []
    for (one, other), height in zip(tree[:, :2].astype(int), tree[:, 2], strict=True):
        forks.append([(places[one], heights[one]), (places[one], height), (places[other], height)])
        forks[-1].append((places[other], heights[other]))
        places.append((places[one] + places[other]) / 2)
        heights.append(height)
    along, tallest = (-0.5, len(tree) + 0.5), 1.02 * heights[-1] or 1
    axes.add_collection(
        LineCollection(list(np.array(forks)[..., :: 1 if is_above else -1]), colors="0.25", linewidths=0.6)
    )
    axes.set(**{"xlim": along, "ylim": (0, tallest)} if is_above else {"xlim": (tallest, 0), "ylim": along[::-1]})
    axes.set_axis_off()
