"""The pictures of `cluster`: maps of the slides, a chart of their proportions, and a UMAP of the tiles."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tilestream_kernels.caches import with_writable_cache

from ...core.arrays import Indices, Pixels
from ...core.devices import Device
from ...core.prefetch import prefetch
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ..common.clustering.matrix import ChunkedMatrix, fit_pca
from ..common.clustering.model import ClusterAssignment, TileFeatures
from ..common.figures import blend, chart, palette, save_picture, shorten
from ..common.neighbours import NeighbourSearch
from ..common.run_tiles import SLIDES_AT_ONCE, tile_table

_MAX_NAMED_SLIDES, _HIGHLIGHTED_SLIDES = 60, 8
_OPACITY, _TYPICAL_GREY, _LEGEND_COLUMNS = 0.6, 170, 25
_UMAP_NEIGHBOURS = 15


def draw_maps(draft: Draft, pixels: RunPixels, assignment: ClusterAssignment, limit: int) -> list[str]:
    """Returns the ids of the slides that were drawn. A slide whose file cannot be read is drawn on white."""
    colours, labels = palette(assignment.proportions.shape[1]), assignment.labels_by_slide()

    def draw(_: int, number: int) -> str:
        slide_id = assignment.slide_ids[number]
        save_picture(draft.file(f"maps/{slide_id}.jpg"), _slide_map(pixels, slide_id, colours[labels[number]]))
        return slide_id

    chosen = np.linspace(0, len(labels) - 1, min(len(labels), limit)).round().astype(int)
    drawn = list(prefetch(draw, chosen.tolist(), SLIDES_AT_ONCE))
    if drawn:
        _draw_legend(draft, colours)
    return drawn


def _slide_map(pixels: RunPixels, slide_id: str, colours: Pixels) -> Pixels:
    """Overlapping tiles are cut to their middles, because a mix of two colours would look like a third cluster."""
    run = pixels.run
    thumbnail, downsample = pixels.backdrop(slide_id)
    coords, side = run.coords(slide_id), run.usable_record(slide_id)["tile_side"] or 1
    margin = side * (run.info["settings"].get("overlap") or 0) / 2
    starts = np.rint((coords + margin) / downsample).astype(int)
    ends = np.rint((coords + side - margin) / downsample).astype(int)
    overlay, covered = np.zeros_like(thumbnail), np.zeros(thumbnail.shape[:2], bool)
    boxes = np.hstack([starts, np.maximum(ends, starts + 1)]).clip(0).tolist()
    for (left, top, right, bottom), colour in zip(boxes, colours, strict=True):
        overlay[top:bottom, left:right] = colour
        covered[top:bottom, left:right] = True
    # The tissue under the tiles is made grey, because the stain would shift the colours away from the legend's.
    grey = np.asarray(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), np.uint8)[..., None]
    return np.where(covered[..., None], blend(grey, overlay, covered, _OPACITY), thumbnail)


def _draw_legend(draft: Draft, colours: Pixels) -> None:
    rows, columns = np.divmod(np.arange(len(colours)), _LEGEND_COLUMNS)
    as_on_maps = (_OPACITY * colours + (1 - _OPACITY) * _TYPICAL_GREY) / 255
    with chart(draft.file("maps/key.png"), 7.5, 0.1 + 0.3 * (rows[-1] + 1)) as figure:
        axes = figure.subplots()
        axes.scatter(columns, rows, 300, as_on_maps, marker="s", linewidths=0)
        for number, position in enumerate(zip(columns, rows, strict=True)):
            axes.annotate(str(number), position, size=7, ha="center", va="center")
        axes.set(xlim=(-0.5, _LEGEND_COLUMNS - 0.5), ylim=(rows[-1] + 0.5, -0.5))
        axes.set_axis_off()


def draw_proportions(draft: Draft, assignment: ClusterAssignment) -> None:
    """Draws a row for each slide. The slides are sorted by their largest cluster."""
    proportions, count = assignment.proportions, len(assignment.proportions)
    has_names = count <= _MAX_NAMED_SLIDES
    order = np.lexsort((-proportions.max(axis=1), proportions.argmax(axis=1)))
    with chart(draft.file("shares.png"), 7.5, max(2.2, 1 + 0.115 * count) if has_names else 5) as figure:
        axes = figure.subplots()
        image = axes.imshow(100 * proportions[order], cmap="magma_r", aspect="auto", vmin=0)
        axes.set(xlabel="Cluster", ylabel="" if has_names else f"{count:,} slides", yticks=[])
        axes.locator_params("x", integer=True)
        if has_names:
            axes.set_yticks(range(count), [shorten(assignment.slide_ids[each]) for each in order], fontsize=6.5)
        figure.colorbar(image, label="% of the slide's tiles", aspect=30)


def draw_umap(draft: Draft, tiles: TileFeatures, assignment: ClusterAssignment, size: int, seed: int) -> None:
    """Embeds a uniform sample of `size` tiles, and plots it coloured by cluster and by slide."""
    size = min(size, len(tiles.rows))
    if size <= _UMAP_NEIGHBOURS:
        return
    indices = np.sort(np.random.default_rng(seed).choice(len(tiles.rows), size, replace=False))
    points, labels = umap_embedding(tiles.rows.take(indices), seed), assignment.labels[indices]
    table = tile_table(*tiles.locate(indices), cluster=labels, umap_1=points[:, 0], umap_2=points[:, 1])
    draft.table("umap.csv", table)

    order = np.random.default_rng(seed).permutation(size)  # No slide should be drawn on top of all the others.
    points, labels, slides = points[order], labels[order], tiles.slides_of(indices)[order]
    dot_size = float(np.clip(25_000 / size, 1, 16))
    with chart(draft.file("umap.png"), 9.5, 4.6) as figure:
        by_cluster, by_slide = figure.subplots(1, 2, sharex=True, sharey=True)
        cluster_colours = palette(assignment.proportions.shape[1]) / 255
        by_cluster.scatter(*points.T, c=cluster_colours[labels], s=dot_size, linewidths=0)
        box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
        for label in np.unique(labels):
            x, y = _central_point(points[labels == label])
            by_cluster.text(x, y, str(label), size=6, ha="center", va="center", bbox=box)

        # As in the paper, only a few slides are coloured, because thousands of colours could not be told apart.
        largest = _most_frequent(slides, _HIGHLIGHTED_SLIDES)
        is_highlighted = np.isin(slides, largest)
        colours = np.zeros((len(assignment.slide_ids), 3))
        colours[largest] = palette(len(largest)) / 255
        by_slide.scatter(*points[~is_highlighted].T, color="0.85", s=dot_size, linewidths=0)
        by_slide.scatter(*points[is_highlighted].T, c=colours[slides[is_highlighted]], s=max(5, dot_size), linewidths=0)
        handles = [by_slide.scatter([], [], color=colours[slide]) for slide in largest]
        names = [shorten(assignment.slide_ids[slide]) for slide in largest]
        figure.legend(handles, names, loc="outside right center", fontsize=7, handletextpad=0.1)
        for axes, title in ((by_cluster, "By cluster"), (by_slide, "By slide")):
            axes.set(title=title, xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")


def umap_embedding(rows: Tensor, seed: int) -> NDArray[np.float32]:
    """Returns [N, 2] points, from cuML if it is installed and the rows are on a GPU, and otherwise from umap-learn."""
    device, matrix, seed = Device.of(rows.device), rows.cpu().numpy(), seed % 2**32
    with device.selected():
        device.release_cached_memory()  # Other libraries cannot use the memory that PyTorch has reserved.
        if device.is_cuda and find_spec("cuml"):
            return import_module("cuml").UMAP(n_neighbors=_UMAP_NEIGHBOURS, random_state=seed).fit_transform(matrix)
        centred = matrix - matrix.mean(axis=0)  # faiss's float32 distances lose precision far from the origin.
        squared_distances, neighbours = NeighbourSearch(_UMAP_NEIGHBOURS, allow_gpu=device.is_cuda)(centred, centred)
    reducer = _import_umap().UMAP(
        _UMAP_NEIGHBOURS,
        precomputed_knn=(neighbours, np.sqrt(squared_distances.clip(min=0))),
        init=_pca_layout(rows, seed),
        compatibility_layout=False,  # The older optimiser is slower, and is compiled again in every process.
        random_state=seed,
        n_jobs=1,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"precomputed_knn\[2\]")  # It says that new points cannot be added later.
        return reducer.fit_transform(centred)


def _pca_layout(rows: Tensor, seed: int) -> NDArray[np.float32]:
    """The initial points. umap-learn's own PCA start fails on one column and on identical rows."""
    layout = np.zeros((len(rows), 2))
    layout[:, : rows.shape[1]] = fit_pca(ChunkedMatrix.of(rows), 2)(rows).cpu().numpy()
    layout *= 10 / max(np.abs(layout).max(), 1e-30)
    return (layout + np.random.default_rng(seed).normal(0, 1e-3, layout.shape)).astype(np.float32)


def _import_umap() -> ModuleType:
    """The first import after an installation compiles for about a minute, and Numba stores the code on disk."""
    return with_writable_cache(lambda: import_module("umap"))


def _most_frequent(values: Indices, count: int) -> Indices:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")[:count]]


def _central_point(points: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the point nearest to the median, because the median of a cluster in two parts may lie between them."""
    return points[np.square(points - np.median(points, axis=0)).sum(axis=1).argmin()]
