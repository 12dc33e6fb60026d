"""A slide's pixels at every zoom of the map, whichever levels its file has."""

from collections.abc import Hashable
from concurrent.futures import CancelledError
from contextlib import nullcontext
from itertools import product
from threading import Event, Lock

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
        self._making: dict[MapTile, Lock] = {}

    def jpeg(self, tile: MapTile, cancelled: Event) -> bytes:
        return self._get(tile, cancelled)[0]

    def _get(self, tile: MapTile, cancelled: Event) -> tuple[bytes, Pixels | None]:
        """A picture that is made now comes with its pixels, so that a coarser one is not compressed twice."""
        ratio = tile.downsample / self.slide.levels[_level_for(self.slide, tile.downsample)].downsample
        is_kept = ratio > _CACHED_ABOVE
        # The map and the navigator need the same pictures at the same time.
        with self._making.setdefault(tile, Lock()) if is_kept else nullcontext():
            if cancelled.is_set():
                raise CancelledError
            if jpeg := self._cache.get((self._key, tile)):
                return jpeg, None
            is_divided = ratio > _DIVIDED_ABOVE
            pixels = self._join_quarters(tile, cancelled) if is_divided else read_square(self.slide, tile.box, SIDE)
            jpeg = encode_jpeg(pixels)
            return self._cache.put((self._key, tile), jpeg) if is_kept else jpeg, pixels

    def _join_quarters(self, tile: MapTile, cancelled: Event) -> Pixels:
        joined = np.full((2, SIDE, 2, SIDE, 3), WHITE, np.uint8)
        for down, across in product((0, 1), repeat=2):
            if (quarter := tile.quarter(across, down)).is_within((self.slide.width, self.slide.height)):
                jpeg, pixels = self._get(quarter, cancelled)
                joined[down, :, across] = simplejpeg.decode_jpeg(jpeg) if pixels is None else pixels
        return _resize(joined.reshape(2 * SIDE, 2 * SIDE, 3), SIDE)


def read_square(slide: Slide, box: tuple[float, float, float, float], side: int) -> Pixels:
    """`box` holds the left, top, right and bottom in level-0 pixels, and the picture has `side` pixels."""
    level = _level_for(slide, (box[2] - box[0]) / side)
    left, top, right, bottom = (round(edge / slide.levels[level].downsample) for edge in box)
    return _resize(slide.read_level(level, left, top, right - left, bottom - top, repair=True)[0].numpy(), side)


def _level_for(slide: Slide, downsample: float) -> int:
    return choose_level(slide.levels, 1, downsample) or 0


def _resize(pixels: Pixels, side: int) -> Pixels:
    method = cv2.INTER_AREA if len(pixels) > side else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (side, side), interpolation=method), np.uint8)


def encode_jpeg(pixels: Pixels) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), _QUALITY, colorsubsampling="444")
