"""How the values of a map become colours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....core.arrays import Floats, Pixels
from ..figures import palette

_BLUE_TO_RED = (40, 60, 150), (110, 170, 215), (255, 250, 195), (245, 125, 65), (175, 0, 35)


@dataclass(frozen=True)
class Classes:
    """The values are positions in `names`."""

    names: Sequence[str]

    @property
    def colours(self) -> Pixels:
        return palette(len(self.names))


@dataclass(frozen=True)
class ColourScale:
    """The values are numbers, which are blue at `low` and red at `high`."""

    low: float
    high: float
    end_labels: tuple[str, str] | None = None
    """What the legend shows at the two ends, in place of the numbers."""

    @property
    def labels(self) -> tuple[str, str]:
        if self.end_labels:
            return self.end_labels
        # A narrow range needs more digits.
        pairs = [(f"{self.low:z.{digits}g}", f"{self.high:z.{digits}g}") for digits in range(3, 17)]
        return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])

    def fractions(self, values: NDArray[np.floating]) -> Floats:
        """Each value's position on the scale, from 0 to 1."""
        if self.high == self.low:
            return 0.5 + np.sign(values - self.low, dtype=np.float64) / 2
        return np.clip((values.astype(np.float64) - self.low) / (self.high - self.low), 0, 1)


ATTENTION_RANKS = ColourScale(0, 100, ("least", "most attended"))


def scale_colours(fractions: NDArray[np.floating]) -> Pixels:
    stops = np.linspace(0, 1, len(_BLUE_TO_RED))
    return np.stack([np.interp(fractions, stops, each) for each in np.transpose(_BLUE_TO_RED)], -1).astype(np.uint8)


def percentiles(values: NDArray[np.floating], among: NDArray[np.floating]) -> Floats:
    """Ranks the values among others. Ties count half, so equal values are all at 50."""
    ordered = np.sort(among)
    return 50 * (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / len(ordered)
