"""A slide's pixels at every zoom of the map, whichever levels its file has."""

from collections.abc import Hashable
from concurrent.futures import CancelledError
from itertools import product
from threading import Event

import cv2
import numpy as np
import simplejpeg

from ...core.arrays import Pixels
from ...slides.reader import WHITE, choose_level
from ...slides.slide import Slide
from .cache import LruCache
from .geometry import SIDE, MapTile

_QUALITY = 88
# The number of a level's pixels along one pixel of a picture is about 1, 2, 4 and so on. These lie between them.
_CACHED_ABOVE, _DIVIDED_ABOVE = 3, 5


class Pyramid:
    """A picture that is much coarser than any level is put together from its quarters, so little memory is needed.

    Such pictures are slow to make, so they are kept in `cache`, under `key`.
    """

    def __init__(self, slide: Slide, cache: LruCache[bytes], key: Hashable) -> None:
        self.slide, self._cache, self._key = slide, cache, key

    def jpeg(self, tile: MapTile, cancelled: Event) -> bytes:
        return self._cache.get((self._key, tile)) or self._make(tile, cancelled)[1]

    def _make(self, tile: MapTile, cancelled: Event) -> tuple[Pixels, bytes]:
        if cancelled.is_set():
            raise CancelledError
        level = choose_level(self.slide.levels, 1, tile.downsample) or 0
        ratio = tile.downsample / self.slide.levels[level].downsample
        large = self._join_quarters(tile, cancelled) if ratio > _DIVIDED_ABOVE else self._read(tile, level)
        pixels = np.asarray(cv2.resize(large, (SIDE, SIDE), interpolation=cv2.INTER_AREA), np.uint8)
        jpeg = encode_jpeg(pixels)
        if ratio > _CACHED_ABOVE:
            self._cache.put((self._key, tile), jpeg)
        return pixels, jpeg

    def _read(self, tile: MapTile, level: int) -> Pixels:
        left, top, right, bottom = (round(edge / self.slide.levels[level].downsample) for edge in tile.box)
        return self.slide.read_level(level, left, top, right - left, bottom - top, repair=True)[0].numpy()

    def _join_quarters(self, tile: MapTile, cancelled: Event) -> Pixels:
        joined = np.full((2, SIDE, 2, SIDE, 3), WHITE, np.uint8)
        for down, across in product((0, 1), repeat=2):
            if (quarter := tile.quarter(across, down)).is_within((self.slide.width, self.slide.height)):
                jpeg = self._cache.get((self._key, quarter))
                joined[down, :, across] = simplejpeg.decode_jpeg(jpeg) if jpeg else self._make(quarter, cancelled)[0]
        return joined.reshape(2 * SIDE, 2 * SIDE, 3)


def encode_jpeg(pixels: Pixels) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), _QUALITY, colorsubsampling="444")
