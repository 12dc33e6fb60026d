"""A slide's attention, from the very bag and model that made its prediction."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Indices
from ..classify.scores import Scores


@dataclass(frozen=True)
class Attention:
    prediction: dict[str, Any]
    """A row of predictions.csv."""
    rows: Indices
    """The bag's, among the run's tiles of the slide."""
    coords: Indices
    scores: Scores
    """Before the softmax."""

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Each tile's share of the slide's attention."""
        powers = np.exp(self.scores.astype(np.float64) - self.scores.max())
        return powers / powers.sum()

    @cached_property
    def percentiles(self) -> NDArray[np.float64]:
        return self.percentiles_of(self.scores)

    def percentiles_of(self, scores: Scores) -> NDArray[np.float64]:
        """Among the bag's scores. Equal ones count half, so a bag without differences is 50 all over."""
        ordered = np.sort(self.scores)
        return 50 * (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / len(ordered)
