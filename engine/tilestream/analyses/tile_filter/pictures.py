"""A filter's curve, its verdicts on a few slides, and tiles at each end of its scores."""

from pathlib import Path

import cv2
import numpy as np

from ...core.arrays import BoolArray, Floats, Pixels
from ...core.errors import SlideError
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ...tiling.regions.verdicts import Verdicts
from ..common.figures import blend, chart, palette, rasterise_tiles, save_picture, tile_sheet
from .metrics import Estimate

DROPPED, KEPT = palette(2)

_MAPS, _MAP_SIDE = 6, 700
_EXAMPLES, _EXAMPLE_SIZE = 8, 128


def draw_roc(path: Path, curve: Floats, estimates: dict[str, Estimate]) -> None:
    with chart(path, 3.8, 3.8) as figure:
        axes, area = figure.subplots(), estimates["auc"]
        bounds = " ({:.3f} to {:.3f})".format(*area.interval) if np.isfinite(area.interval).all() else ""
        axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
        axes.plot(*curve, label=f"AUC {area.value:.3f}{bounds}")
        axes.plot(1 - estimates["specificity"].value, estimates["sensitivity"].value, "o", label="the threshold")
        axes.set(xlabel="Share of normal tiles kept", ylabel="Share of tumour tiles kept", aspect="equal")
        axes.legend(loc="lower right")


def draw_slides(
    draft: Draft,
    pixels: RunPixels,
    verdicts: dict[str, Verdicts],
    outlined: dict[str, BoolArray],
    threshold: float,
    notes: list[str],
) -> list[str]:
    """Of slides that it has not seen, where it can. Returns those whose maps are `maps/0.jpg` and so on."""
    shown = sorted(
        (each for each in verdicts.values() if len(each.rows)),
        key=lambda each: (each.was_fitted_on, each.slide_id not in outlined, not each.rows["keep"].any()),
    )[:_EXAMPLES]
    for number, each in enumerate(shown[:_MAPS]):
        save_picture(draft.file(f"maps/{number}.jpg"), _map(pixels, each, outlined.get(each.slide_id)))
    try:
        save_picture(draft.file("examples.jpg"), _examples(pixels, shown, threshold))
    except SlideError as error:
        notes.append(f"No tiles are shown: {error}.")
    return [each.slide_id for each in shown[:_MAPS]]


def _map(pixels: RunPixels, verdicts: Verdicts, is_tumour: BoolArray | None) -> Pixels:
    backdrop, downsample = pixels.backdrop(verdicts.slide_id)
    scale = min(1, _MAP_SIDE / max(backdrop.shape))
    small = np.asarray(cv2.resize(backdrop, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)
    values = np.column_stack([verdicts.rows["keep"], np.zeros(len(verdicts.rows)) if is_tumour is None else is_tumour])
    means, covered = rasterise_tiles(
        (len(small), small.shape[1]), downsample / scale, verdicts.coords, verdicts.side, values
    )
    picture = blend(small, np.where(means[..., :1] >= 0.5, KEPT, DROPPED), covered, 0.4)
    edges = cv2.morphologyEx((means[..., 1] >= 0.5).view(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    picture[edges > 0] = 0
    return picture


def _examples(pixels: RunPixels, slides: list[Verdicts], threshold: float) -> Pixels:
    """A column for each slide: its highest score, that nearest the threshold, and its lowest."""
    columns = []
    for each in slides:
        scores = each.rows["score"].astype(float)
        rows = [scores.argmax(), np.abs(scores - threshold).argmin(), scores.argmin()]
        tiles = pixels.tiles([each.slide_id] * 3, each.coords[rows], _EXAMPLE_SIZE)
        tiles[:, -_EXAMPLE_SIZE // 16 :] = np.where(each.rows["keep"][rows, None], KEPT, DROPPED)[:, None, None]
        columns.append(tiles)
    return tile_sheet(list(np.stack(columns, axis=1)))
