"""A slide's attention as a table and as a map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Floats, Indices
from ...runs.pixels import RunPixels
from ..common.maps.scales import ATTENTION_RANKS, percentiles
from ..common.maps.text_files import format_rows
from ..common.maps.tile_map import TileMap
from ..common.mil.stored import AttentionScores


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
        return percentiles(self.scores, self.scores)

    def as_map(self, pixels: RunPixels, caption: Sequence[str]) -> TileMap:
        ranks = self.percentiles
        measurements: dict[str, NDArray[np.floating]] = {
            "attention": self.scores,
            "attention share": self.weights,
            "attention percentile": ranks,
        }
        return TileMap(pixels, self.prediction["slide_id"], self.coords, ranks, ATTENTION_RANKS, caption, measurements)


def score_table(attention: SlideAttention) -> Iterator[str]:
    yield "x,y,attention,share,percentile\n"
    columns = attention.coords, attention.scores, attention.weights, attention.percentiles
    yield from format_rows("%d,%d,%.7g,%.6g,%.3f\n", "", columns)
