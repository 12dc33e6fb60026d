"""PNG and JPEG, through libvips, which decodes them a few rows at a time."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyvips

from ...core import limits
from ...core.arrays import Pixels
from ...core.errors import SlideError, one_line
from ...storage.urls import read_spans
from ..reader import RESOLUTION_TAG, OpenRequest, PixelSize, Reader, to_rgb
from .unsupported import refuse_turned
from .untiled import BAND_ROWS, FlatReader, damaged, flat_header

_SAMPLE_BYTES = 1 << 14
_DECODED_WHOLE = ("interlaced", "jpeg-multiscan")
# libjpeg only warns of a damaged scan. PNG's checksums give errors, and its warnings are about metadata.
_FAIL_ON = {"jpeg": "warning", "png": "error"}


def open_reader(request: OpenRequest) -> Reader:
    return PngJpegReader(request.local_path, "png" if request.start.startswith(b"\x89PNG") else "jpeg")


class PngJpegReader(FlatReader):
    name = "libvips"

    def __init__(self, path: Path, format: str) -> None:
        self._path, self._fail_on = path, _FAIL_ON[format]
        image = self._open()
        if image.format != "uchar":
            raise SlideError("only 8-bit samples are supported; convert the image to 8-bit RGB")
        if image.get_typeof("orientation"):
            refuse_turned(image.get("orientation"), "EXIF")
        # Without a stated resolution libvips reports 72 dpi or less.
        is_stated = min(image.xres, image.yres) > 3
        sizes = [PixelSize(1000 / image.xres, 1000 / image.yres, RESOLUTION_TAG)] if is_stated else []
        profile = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else None
        super().__init__(flat_header(format, image.width, image.height, sizes, profile))
        if any(image.get_typeof(name) and image.get(name) for name in _DECODED_WHOLE):
            limits.WHOLE_PIXELS.check(image.width * image.height, "a progressive or interlaced image")

    def content_sample(self) -> bytes:
        """These formats decode only from the top, so this samples the compressed bytes.

        Positions count from the end of the file, because the metadata at its start may change in length.
        """
        size = self._path.stat().st_size
        starts = [size - (1 << power) for power in range(8, size.bit_length() - 1)]
        parts = read_spans(self._path, [(start, start + _SAMPLE_BYTES) for start in starts])
        # Blank areas give repeating bytes, which other images have too.
        has_detail = any(2 * len(zlib.compress(part)) > len(part) for part in parts)
        return b"".join(parts) if has_detail else b""

    def _bands(self) -> Iterator[Pixels]:
        image = self._open()
        # A region, as libvips's own threads would hang a forked process.
        region = pyvips.Region.new(image.colourspace("srgb") if image.interpretation == "cmyk" else image)
        for y in range(0, image.height, BAND_ROWS):
            rows = min(BAND_ROWS, image.height - y)
            try:
                samples = np.frombuffer(region.fetch(0, y, image.width, rows), np.uint8)
            except pyvips.Error as error:
                raise _unreadable(error) from error
            yield to_rgb(samples.reshape(rows, image.width, -1))

    def _open(self) -> pyvips.Image:
        try:
            # From a source, so that libvips neither caches by name nor reads "[...]" in it as options.
            source = pyvips.Source.new_from_file(str(self._path))
            return pyvips.Image.new_from_source(source, "", access="sequential", fail_on=self._fail_on)
        except pyvips.Error as error:
            raise _unreadable(error) from error


def _unreadable(error: pyvips.Error) -> SlideError:
    return damaged(one_line(Exception(error.detail or error.message)))
