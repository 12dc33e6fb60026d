"""A slide's attention as a picture with a legend, as a table, and as GeoJSON for QuPath."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distribution
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ...core.arrays import Floats, Indices, Pixels
from ...runs.run import Record
from ...slides.reader import WHITE
from ..common.figures import blend, rasterise_tiles
from ..common.mil.stored import AttentionScores

_LEAST_WIDTH, _MARGIN, _LINE, _FONT_SIZE, _BAR_WIDTH = 1200, 20, 42, 30, 400
_PANEL_SIDE = 1000
_BLUE_TO_RED = (40, 60, 150), (110, 170, 215), (255, 250, 195), (245, 125, 65), (175, 0, 35)
# Pillow's own font has only ASCII, and importing matplotlib takes longer than drawing a map.
_FONT = str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))
_TILES_AT_ONCE = 20_000
_TILE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
    '"properties":{"objectType":"tile","color":[%d,%d,%d],'
    '"measurements":{"attention":%.6g,"attention share":%.6g,"attention percentile":%.2f}}}'
)
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


@dataclass(frozen=True)
class SlideAttention:
    """The attention that a model gave to each tile of a slide when it made its prediction."""

    prediction: dict[str, Any]
    """A row of the classifier's predictions.csv."""
    rows: Indices
    """The positions of the bag's tiles among the run's tiles of the slide."""
    coords: Indices
    scores: AttentionScores

    @property
    def probability(self) -> float:
        """The probability of the predicted class."""
        return float(self.prediction[f"p_{self.prediction['predicted']}"])

    @cached_property
    def weights(self) -> Floats:
        """The softmax of the scores, which is each tile's fraction of the slide's attention."""
        powers: Floats = np.exp(self.scores.astype(np.float64) - self.scores.max())
        return powers / powers.sum()

    @property
    def top_tenth(self) -> float:
        """The fraction of the attention that goes to the top tenth of the tiles."""
        cumulative = np.concatenate([[0], np.sort(self.weights)[::-1].cumsum()])
        return float(np.interp(len(self.weights) / 10, np.arange(len(cumulative)), cumulative))

    @cached_property
    def percentiles(self) -> Floats:
        return self.percentiles_of(self.scores)

    def percentiles_of(self, scores: AttentionScores) -> Floats:
        """Ranks scores among those of the bag. Ties count half, so a bag of equal scores is at 50 everywhere."""
        ordered = np.sort(self.scores)
        return 50 * (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / len(ordered)


def colours(percentiles: NDArray[np.floating]) -> Pixels:
    stops = np.linspace(0, 100, len(_BLUE_TO_RED))
    return np.stack([np.interp(percentiles, stops, each) for each in np.transpose(_BLUE_TO_RED)], -1).astype(np.uint8)


def overlay(
    backdrop: Pixels, downsample: float, side: float, bag: Indices, coords: Indices, percentiles: NDArray[np.floating]
) -> Pixels:
    """Draws the slide beside its map. Within the `bag`'s area, a pixel has the mean of the tiles that cover it."""
    shape = backdrop.shape[0], backdrop.shape[1]
    values, covered = rasterise_tiles(shape, downsample, coords, side, percentiles[:, None])
    if coords is not bag:
        covered = rasterise_tiles(shape, downsample, bag, side, np.ones((len(bag), 1)))[1]
    # The map is drawn on grey, because eosin could be mistaken for high attention.
    grey = np.asarray(cv2.cvtColor(backdrop, cv2.COLOR_RGB2GRAY), np.uint8)[..., None]
    scale = colours(np.linspace(0, 100, 256))[:, None]
    drawn = blend(grey, cv2.applyColorMap(cv2.convertScaleAbs(values, alpha=2.55), scale), covered, opacity=0.65)
    is_blank = grey.min() == WHITE
    return drawn if is_blank else np.concatenate([backdrop, drawn], axis=0 if shape[1] > 2 * shape[0] else 1)


def shrink_backdrop(backdrop: Pixels, downsample: float) -> tuple[Pixels, float]:
    factor = max(1, max(backdrop.shape) / _PANEL_SIDE)
    width, height = (max(1, round(side / factor)) for side in backdrop.shape[1::-1])
    smaller = cv2.resize(backdrop, (width, height), interpolation=cv2.INTER_AREA)
    return np.asarray(smaller, np.uint8), downsample * max(backdrop.shape[:2]) / max(width, height)


def with_legend(picture: Pixels, lines: Sequence[str], mpp: float | None) -> Pixels:
    """`mpp` is the size of the picture's pixels, for the scale bar."""
    height, width = picture.shape[:2]
    sheet = Image.new("RGB", (max(width, _LEAST_WIDTH), height + 2 * _MARGIN + (len(lines) + 1) * _LINE), (WHITE,) * 3)
    sheet.paste(Image.fromarray(picture), ((sheet.width - width) // 2, 0))
    draw = ImageDraw.Draw(sheet)
    draw.font = ImageFont.truetype(_FONT, _FONT_SIZE)
    top, left = height + _MARGIN, _MARGIN + round(draw.textlength("least  "))
    sheet.paste(Image.fromarray(colours(np.linspace(0, 100, _BAR_WIDTH)[None].repeat(_FONT_SIZE, 0))), (left, top + 2))
    draw.text((_MARGIN, top), "least", "black")
    draw.text((left + _BAR_WIDTH, top), "  most attended", "black")
    if mpp:
        micrometres = 10 ** np.floor(np.log10(mpp * sheet.width / 5))
        start = sheet.width - _MARGIN - micrometres / mpp
        draw.rectangle((start, top + 14, sheet.width - _MARGIN, top + 22), "black")
        length = f"{micrometres / 1000:g} mm  " if micrometres >= 1000 else f"{micrometres:g} µm  "
        draw.text((start, top), length, "black", anchor="ra")
    for number, line in enumerate(lines, 1):
        draw.text((_MARGIN, top + number * _LINE), line, "black")
    return np.asarray(sheet)


def score_table(attention: SlideAttention) -> Iterator[str]:
    yield "x,y,attention,share,percentile\n"
    columns = attention.coords, attention.scores, attention.weights, attention.percentiles
    yield from _format_rows("%d,%d,%.7g,%.6g,%.3f\n", "", columns)


def geojson(attention: SlideAttention, record: Record) -> Iterator[str]:
    """Coordinates start at the corner of the scanned area, as they do in QuPath."""
    corners = attention.coords[:, None] - (record["bounds"] or (0, 0))[:2] + _CORNERS * round(record["tile_side"])
    ranks = attention.percentiles
    yield '{"type":"FeatureCollection","features":[\n'
    yield from _format_rows(
        _TILE, ",\n", (corners.reshape(-1, 10), colours(ranks), attention.scores, attention.weights, ranks)
    )
    yield "\n]}\n"


def _format_rows(template: str, separator: str, columns: Sequence[NDArray[np.number]]) -> Iterator[str]:
    """Formats many rows with one `%`, which is several times as fast as encoding an object for each row."""
    for start in range(0, len(columns[0]), _TILES_AT_ONCE):
        cells = np.column_stack([each[start : start + _TILES_AT_ONCE].astype(object) for each in columns])
        if start:
            yield separator
        yield separator.join([template] * len(cells)) % tuple(cells.ravel())
