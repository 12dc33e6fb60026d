"""The charts of `cluster`. `prefix` precedes the number of each cluster."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...core.arrays import Floats
from ..common.figures import ChartFile, chart, palette, shorten

_MAX_NAMED_SLIDES, _HIGHLIGHTED_SLIDES = 60, 8


def chart_proportions(file: ChartFile, slide_ids: Sequence[str], proportions: Floats, prefix: str = "") -> None:
    """Draws a row for each slide. The slides are sorted by their largest cluster."""
    count = len(proportions)
    has_names = count <= _MAX_NAMED_SLIDES
    order = np.lexsort((-proportions.max(axis=1), proportions.argmax(axis=1)))
    with chart(file, 7.5, max(2.2, 1 + 0.115 * count) if has_names else 5) as figure:
        axes = figure.subplots()
        image = axes.imshow(100 * proportions[order], cmap="magma_r", aspect="auto", vmin=0)
        axes.set(xlabel="Cluster", ylabel="" if has_names else f"{count:,} slides", yticks=[])
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.xaxis.set_major_formatter(prefix + "{x:z.0f}")
        if has_names:
            axes.set_yticks(range(count), [shorten(slide_ids[each]) for each in order], fontsize=6.5)
        figure.colorbar(image, label="% of the slide's tiles", aspect=30)


def chart_umap(file: ChartFile, tiles: pd.DataFrame, clusters: int, prefix: str = "") -> None:
    """Plots the rows of umap.csv, coloured by cluster and by slide."""
    tiles = tiles.sample(frac=1, random_state=0)  # No slide should be drawn on top of all the others.
    points, labels = tiles[["umap_1", "umap_2"]].to_numpy(), tiles.cluster.to_numpy()
    dot_size = float(np.clip(25_000 / len(tiles), 1, 16))
    with chart(file, 9.5, 4.6) as figure:
        by_cluster, by_slide = figure.subplots(1, 2, sharex=True, sharey=True)
        by_cluster.scatter(*points.T, c=palette(clusters)[labels] / 255, s=dot_size, linewidths=0)
        box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
        for label in np.unique(labels):
            x, y = _central_point(points[labels == label])
            by_cluster.text(x, y, f"{prefix}{label}", size=8, ha="center", va="center", bbox=box)

        # As in the paper, only a few slides are coloured, because thousands of colours could not be told apart.
        largest = tiles.slide_id.sort_values().value_counts().index[:_HIGHLIGHTED_SLIDES]
        slides, colours = largest.get_indexer(tiles.slide_id), palette(len(largest)) / 255
        by_slide.scatter(*points[slides < 0].T, color="0.85", s=dot_size, linewidths=0)
        by_slide.scatter(*points[slides >= 0].T, c=colours[slides[slides >= 0]], s=max(5, dot_size), linewidths=0)
        handles = [by_slide.scatter([], [], color=colour) for colour in colours]
        figure.legend(handles, list(map(shorten, largest)), loc="outside right center", fontsize=8, handletextpad=0.1)
        for axes, title in ((by_cluster, "By cluster"), (by_slide, "By slide")):
            axes.set(title=title, xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")


def _central_point(points: NDArray[np.floating]) -> NDArray[np.floating]:
    """Returns the point nearest to the median, because the median of a cluster in two parts may lie between them."""
    return points[np.square(points - np.median(points, axis=0)).sum(axis=1).argmin()]
