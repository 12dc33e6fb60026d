"""Images with no tiles: TIFF in strips, PNG and JPEG.

libvips unpacks a large one into a temporary file on the first read, so memory stays bounded.
"""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyvips

from ..errors import SlideError, one_line
from .pixel_size import RESOLUTION_TAG, PixelSize
from .reader import VIRTUAL_TILE, Header, Indices, Level, Pixels, Reader, to_rgb


class FlatReader(Reader):
    name = "libvips"

    def __init__(self, path: Path, format: str, page: int = 0, pixel_sizes: list[PixelSize] | None = None) -> None:
        self.path = path
        try:
            # From a source, so that libvips neither caches by name nor reads "[...]" in it as options.
            source = pyvips.Source.new_from_file(str(path))
            image = pyvips.Image.new_from_source(source, "", fail_on="error", **({"page": page} if page else {}))
        except pyvips.Error as error:
            raise _unreadable(error) from error
        if image.format != "uchar":
            raise SlideError("only 8-bit samples are supported; convert the image to 8-bit RGB")
        if pixel_sizes is None:
            # Without a stated resolution libvips reports 72 dpi or less.
            stated = min(image.xres, image.yres) > 3
            pixel_sizes = [PixelSize(1000 / image.xres, 1000 / image.yres, RESOLUTION_TAG)] if stated else []
        profile = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else None
        level = Level(image.width, image.height, 1.0, VIRTUAL_TILE, VIRTUAL_TILE)
        self.header = Header(format, "", (level,), pixel_sizes, icc_profile=profile)
        self._image = image.colourspace("srgb") if image.interpretation == "cmyk" else image
        self._unpacked, self._lock = False, threading.Lock()

    def decoder(self, level: int, tiles: Indices) -> Callable[[int], Pixels]:
        with self._lock:
            if not self._unpacked:
                self._read(0)
                self._unpacked = True
        return lambda position: self._read(tiles[position])

    def close(self) -> None:
        self._image = None

    def _read(self, tile: int) -> Pixels:
        x, y, width, height = self.header.levels[0].tile_box(tile)
        try:
            data = pyvips.Region.new(self._image).fetch(x, y, width, height)
        except pyvips.Error as error:
            raise _unreadable(error) from error
        return to_rgb(np.frombuffer(data, np.uint8).reshape(height, width, -1))


def _unreadable(error: pyvips.Error) -> SlideError:
    cause = one_line(Exception(error.detail or error.message))
    return SlideError(f"the image is truncated or damaged ({cause}); download or copy it again")
