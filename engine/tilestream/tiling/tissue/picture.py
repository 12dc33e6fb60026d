"""A picture to check a slide's tissue mask and tiles by."""

from dataclasses import dataclass

import cv2
import numpy as np
import simplejpeg

from ...core.arrays import BoolArray, Indices, Pixels
from .detection import Tissue

_LONGEST, _SHORTEST_LONG_SIDE = 1600, 800
_TISSUE, _INK, _TILES = (0, 150, 0), (255, 120, 0), (0, 60, 220)


@dataclass(frozen=True)
class MaskPicture:
    """The overview with tissue outlined in green and ink in orange. Compressed, as many slides may wait."""

    jpeg: bytes
    downsample: float

    @classmethod
    def of(cls, tissue: Tissue) -> "MaskPicture":
        height, width = tissue.mask.shape
        zoom = min(max(height, width, _SHORTEST_LONG_SIDE), _LONGEST) / max(height, width)
        size = max(1, round(width * zoom)), max(1, round(height * zoom))
        picture = np.asarray(cv2.resize(tissue.overview.pixels, size, interpolation=cv2.INTER_LINEAR), np.uint8)
        _outline(picture, tissue.mask, _TISSUE)
        _outline(picture, tissue.ink, _INK)
        return cls(simplejpeg.encode_jpeg(picture, 92), tissue.overview.downsample / zoom)

    def with_tiles(self, coords: Indices, side: float) -> bytes:
        """A JPEG in which these tiles are outlined in blue, and the rest is greyed."""
        picture = simplejpeg.decode_jpeg(self.jpeg)
        height, width = picture.shape[:2]
        (left, top), (right, bottom) = (
            np.clip(np.rint(corner / self.downsample).astype(np.int64), 0, (width, height)).T
            for corner in (coords, coords + side)
        )
        corners = np.zeros((height + 1, width + 1), np.float32)
        for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
            np.add.at(corners, (rows, columns), sign)
        kept = cv2.integral(corners)[1:-1, 1:-1] > 0.5
        cv2.copyTo(cv2.convertScaleAbs(picture, alpha=0.65, beta=30), (~kept).view(np.uint8), picture)
        _outline(picture, kept, _TILES)
        return simplejpeg.encode_jpeg(picture, 88)


def _outline(picture: Pixels, mask: BoolArray, colour: tuple[int, int, int]) -> None:
    shown = cv2.resize(mask.view(np.uint8), picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    cv2.drawContours(picture, cv2.findContours(shown, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 2)
