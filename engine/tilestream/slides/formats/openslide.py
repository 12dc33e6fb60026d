"""The other vendors, through OpenSlide: MIRAX, Leica, Ventana, and unusual NDPI and DICOM."""

import math
import re
from pathlib import Path

import numpy as np
import openslide

from ...core import limits
from ...core.arrays import Indices, Pixels
from ...core.errors import SlideError, one_line
from ...core.parsing import parse_number
from ..reader import (
    RESOLUTION_TAG,
    VIRTUAL_TILE,
    DamagedTileError,
    Decoder,
    Header,
    Level,
    OpenRequest,
    PixelSize,
    Reader,
    to_rgb,
)
from .unsupported import CHECK_OR_CONVERT, CONVERT

# OpenSlide has one type of error, so only its words tell an unsupported file from a damaged one.
_UNSUPPORTED = re.compile(r"unsupported|not supported|brightfield|can't find main image", re.IGNORECASE)
_UNSUPPORTED_CODEC = re.compile(
    r"unsupported (\w+ )?compression|compression.* not (supported|configured)", re.IGNORECASE
)


def open_reader(request: OpenRequest) -> Reader:
    path = request.local_path
    if path.suffix.lower() == ".mrxs" and request.vendor in (None, "generic-tiff"):
        raise SlideError(f"a MIRAX slide needs its folder {path.stem!r}, with Slidedat.ini; copy it beside the file")
    return OpenSlideReader(path)


def open_as_asked(request: OpenRequest) -> Reader:
    return OpenSlideReader(request.local_path, "--reader openslide was given")


class OpenSlideReader(Reader):
    name = "openslide"

    def __init__(self, path: Path, unindexed: str = "only OpenSlide knows its layout") -> None:
        self.path = path
        self._slide = slide = self._open()

        def number(key: str) -> float | None:
            return parse_number(slide.properties.get(f"openslide.{key}"))

        def tile_sides(level: int) -> list[int]:
            stored = [int(number(f"level[{level}].tile-{side}") or 0) for side in ("width", "height")]
            # By area, as NDPI's may be long and flat.
            limits.SOURCE_TILE_SIDE.check(math.isqrt(math.prod(stored)), "a source tile")
            return [side if 128 <= side <= 1024 else VIRTUAL_TILE for side in stored]

        vendor, x, y = slide.properties["openslide.vendor"], number("mpp-x"), number("mpp-y")
        source = RESOLUTION_TAG if vendor == "generic-tiff" else f"{vendor} metadata"
        left, top, width, height = (int(number(f"bounds-{name}") or 0) for name in ("x", "y", "width", "height"))
        self.header = Header(
            format=vendor,
            codec="",
            levels=tuple(
                Level(size[0], size[1], slide.level_downsamples[level], *tile_sides(level))
                for level, size in enumerate(slide.level_dimensions)
            ),
            pixel_sizes=[] if x is None else [PixelSize(x, y or x, source)],
            objective=number("objective-power"),
            bounds=(left, top, width, height) if width and height and (width, height) != slide.dimensions else None,
            icc_profile=slide.color_profile.tobytes() if slide.color_profile else None,
            unindexed=dict.fromkeys(range(slide.level_count), unindexed),
        )

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        return lambda position, _: self.read_box(level, *self.header.levels[level].tile_box(tiles[position]))

    def close(self) -> None:
        self._slide.close()

    def _open(self) -> openslide.OpenSlide:
        try:
            return openslide.OpenSlide(self.path)
        except openslide.OpenSlideError as error:
            # OpenSlide also says "unsupported" of a file that it does not recognise at all.
            is_recognised = not isinstance(error, openslide.OpenSlideUnsupportedFormatError)
            if is_recognised and _UNSUPPORTED.search(str(error)):
                raise self._unsupported(error) from error
            raise SlideError(f"OpenSlide cannot open it ({one_line(error)}); {CHECK_OR_CONVERT}") from error

    def _unsupported(self, error: Exception) -> SlideError:
        vendor = openslide.OpenSlide.detect_format(self.path)
        return SlideError(f"this kind of {vendor} slide is not supported ({one_line(error)}); {CONVERT}")

    def read_box(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """A region in the level's own pixels."""
        geometry = self.header.levels[level]
        region = (round(x * geometry.downsample), round(y * geometry.downsample)), level, (width, height)
        try:
            return to_rgb(np.asarray(self._slide.read_region(*region)))
        except openslide.OpenSlideError:
            # One bad tile spoils a handle for good, and it may have been another thread's.
            slide = self._open()
        try:
            image = slide.read_region(*region)
        except openslide.OpenSlideError as error:
            if _UNSUPPORTED_CODEC.search(str(error)):
                raise self._unsupported(error) from error
            raise DamagedTileError(one_line(error)) from error
        self._slide = slide
        return to_rgb(np.asarray(image))
