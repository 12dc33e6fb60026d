"""The pictures of `cluster`: maps of the slides, a chart of their proportions, and a UMAP of the tiles."""

import warnings
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tilestream_kernels.caches import with_writable_cache

from ...core.devices import Device
from ...core.prefetch import prefetch
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ..common.clustering.matrix import ChunkedMatrix, fit_pca
from ..common.clustering.model import ClusterAssignment, TileFeatures
from ..common.figures import save_picture
from ..common.maps.legend import draw_legend
from ..common.maps.scales import Classes
from ..common.maps.tile_map import TileMap
from ..common.neighbours import NeighbourSearch
from ..common.run_tiles import SLIDES_AT_ONCE, tile_table
from .charts import chart_proportions, chart_umap

_UMAP_NEIGHBOURS = 15


def draw_maps(draft: Draft, pixels: RunPixels, assignment: ClusterAssignment, limit: int) -> list[str]:
    """Returns the ids of the slides that were drawn. A slide whose file cannot be read is drawn on white."""
    classes, labels = Classes(list(map(str, range(assignment.proportions.shape[1])))), assignment.labels_by_slide()

    def draw(_: int, number: int) -> str:
        slide_id = assignment.slide_ids[number]
        slide_map = TileMap(pixels, slide_id, pixels.run.coords(slide_id), labels[number], classes)
        save_picture(draft.file(f"maps/{slide_id}.jpg"), slide_map.overlay())
        return slide_id

    chosen = np.linspace(0, len(labels) - 1, min(len(labels), limit)).round().astype(int)
    drawn = list(prefetch(draw, chosen.tolist(), SLIDES_AT_ONCE))
    if drawn:
        save_picture(draft.file("maps/key.png"), draw_legend(classes))
    return drawn


def draw_proportions(draft: Draft, assignment: ClusterAssignment) -> None:
    chart_proportions(draft.file("shares.png"), assignment.slide_ids, assignment.proportions)


def draw_umap(draft: Draft, tiles: TileFeatures, assignment: ClusterAssignment, size: int, seed: int) -> None:
    """Embeds a uniform sample of `size` tiles, and plots it coloured by cluster and by slide."""
    size = min(size, len(tiles.rows))
    if size <= _UMAP_NEIGHBOURS:
        return
    indices = np.sort(np.random.default_rng(seed).choice(len(tiles.rows), size, replace=False))
    points, labels = umap_embedding(tiles.rows.take(indices), seed), assignment.labels[indices]
    table = tile_table(*tiles.locate(indices), cluster=labels, umap_1=points[:, 0], umap_2=points[:, 1])
    draft.table("umap.csv", table)
    chart_umap(draft.file("umap.png"), table, assignment.proportions.shape[1])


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
