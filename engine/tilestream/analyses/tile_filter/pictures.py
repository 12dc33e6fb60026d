"""Draws a filter's ROC curve, maps of the kept tiles, and example tiles with high and low scores."""

from pathlib import Path

import numpy as np

from ...core.arrays import BoolArray, Floats, Pixels
from ...core.errors import SlideError
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ...tiling.regions.tile_lists import TileScores
from ..common.figures import chart, save_picture, tile_sheet
from ..common.maps.scales import Classes
from ..common.maps.tile_map import TileMap
from .metrics import TileMetric

_CLASSES = Classes(("dropped", "kept"))
_MAPS = 6
_EXAMPLE_SLIDES, _EXAMPLE_SIZE, _EXAMPLE_BAR_HEIGHT = 8, 128, 8


def draw_roc(path: Path, curve: tuple[Floats, Floats], auc: TileMetric, at_threshold: tuple[float, float]) -> None:
    label = f"AUC {auc.value:.3f}"
    if np.isfinite(auc.interval).all():
        label += f" ({auc.interval[0]:.3f} to {auc.interval[1]:.3f})"
    with chart(path, 3.8, 3.8) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
        axes.plot(*curve, label=label)
        axes.plot(*at_threshold, "o", label="The threshold")
        axes.set(xlabel="Fraction of normal tiles kept", ylabel="Fraction of tumour tiles kept", aspect="equal")
        axes.legend(loc="lower right")


def draw_slides(
    draft: Draft,
    pixels: RunPixels,
    scores: list[TileScores],
    outlined: dict[str, BoolArray],
    threshold: float,
    notes: list[str],
) -> list[str]:
    """Prefers slides that the filter has not seen. Returns the slides whose maps are `maps/0.jpg` and so on."""
    shown = sorted(
        (slide for slide in scores if len(slide.rows)),
        key=lambda slide: (slide.was_fitted_on, slide.slide_id not in outlined, not slide.rows["keep"].any()),
    )[:_EXAMPLE_SLIDES]
    for number, slide in enumerate(shown[:_MAPS]):
        slide_map = TileMap(pixels, slide.slide_id, slide.coords, slide.rows["keep"].astype(int), _CLASSES)
        save_picture(draft.file(f"maps/{number}.jpg"), slide_map.overlay(outlined.get(slide.slide_id)))
    try:
        save_picture(draft.file("examples.jpg"), _examples(pixels, shown, threshold))
    except SlideError as error:
        notes.append(f"No tiles are shown: {error}.")
    return [slide.slide_id for slide in shown[:_MAPS]]


def _examples(pixels: RunPixels, slides: list[TileScores], threshold: float) -> Pixels:
    """Each slide has a column with its highest-scoring tile, the tile nearest the threshold, and the lowest one."""
    columns = []
    for slide in slides:
        scores = slide.rows["score"].astype(float)
        rows = [scores.argmax(), np.abs(scores - threshold).argmin(), scores.argmin()]
        tiles = pixels.tiles([slide.slide_id] * len(rows), slide.coords[rows], _EXAMPLE_SIZE)
        colours = _CLASSES.colours[slide.rows["keep"][rows].astype(int)]
        tiles[:, -_EXAMPLE_BAR_HEIGHT:] = colours[:, None, None]
        columns.append(tiles)
    return tile_sheet(list(np.stack(columns, axis=1)))
