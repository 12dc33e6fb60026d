"""Pixel sizes as files state them, and which of them to believe."""

from dataclasses import dataclass

FINEST, COARSEST = 0.05, 50.0
RESOLUTION_TAG = "resolution tag"

# Image editors write a print resolution there: 1200 dpi is 21 µm/px.
_COARSEST_FROM_TAG = 20.0
_LONGEST_SLIDE_UM = 300_000
_SQUARENESS = 0.02


@dataclass(frozen=True)
class PixelSize:
    x: float
    y: float
    source: str

    @property
    def mpp(self) -> float:
        return (self.x + self.y) / 2

    def fault(self, longest_side: int) -> str | None:
        """Why this cannot be the pixel size of a slide so many pixels long."""
        coarsest = _COARSEST_FROM_TAG if self.source == RESOLUTION_TAG else COARSEST
        if not FINEST <= self.mpp <= coarsest or self.mpp * longest_side > _LONGEST_SLIDE_UM:
            return f"absurd pixel size ({self.mpp:.4g} µm/px, from the {self.source})"
        if abs(self.x - self.y) > _SQUARENESS * self.mpp:
            return f"pixel size is not square ({self.x:.4g} by {self.y:.4g} µm, from the {self.source})"
        return None
