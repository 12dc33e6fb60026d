"""TIFF in strips, decoded as tiles are. libvips would miss damage that shows in a checksum, and take YCbCr for RGB."""

from collections.abc import Iterator

import numpy as np
from tifffile import COMPRESSION

from ....core import limits
from ....core.arrays import Pixels
from ....storage.indexed_file import IndexedFile
from ...reader import WHITE, DamagedTileError, Level
from ..untiled import BAND_ROWS, FlatReader, damaged, flat_header
from .channels import require_brightfield, spread
from .image import TiffImage
from .level import TiffLevel


class StripReader(FlatReader):
    name = "tiff"

    def __init__(self, file: IndexedFile, image: TiffImage) -> None:
        page = image.pages[0]
        width, height, rows = page.imagewidth, page.imagelength, min(page.rowsperstrip, page.imagelength)
        super().__init__(flat_header("flat-tiff", width, height, image.pixel_sizes, page.iccprofile))
        if page.compression != COMPRESSION.NONE:
            limits.WHOLE_PIXELS.check(width * rows, "a compressed strip")
        self._strips = TiffLevel(file, image.pages, Level(width, height, 1.0, width, rows))
        self._row_bytes, self.header.codec = width * page.shaped[-1], self._strips.codec
        self.header.notes += image.notes
        if image.is_channels:
            require_brightfield(self._samples())

    def _samples(self) -> Iterator[Pixels]:
        """A few bands from all over the image."""
        strips, level = self._strips, self._strips.level
        if strips.compression == COMPRESSION.NONE:
            for y in spread(np.arange(0, level.height, BAND_ROWS)).tolist():
                yield next(self._sliced(*divmod(y, level.tile_height)))
        else:
            chosen = spread(np.arange(level.rows))
            yield from map(self._decoded, chosen.tolist(), strips.read(chosen))

    def _bands(self) -> Iterator[Pixels]:
        level = self._strips.level
        if self._strips.compression == COMPRESSION.NONE and level.tile_height > BAND_ROWS:
            for strip in range(level.rows):
                yield from self._sliced(strip)
            return
        together = -(-BAND_ROWS // level.tile_height)
        for first in range(0, level.rows, together):
            strips = np.arange(first, min(first + together, level.rows))
            parts = list(map(self._decoded, strips.tolist(), self._strips.read(strips)))
            yield np.concatenate(parts) if together > 1 else parts[0]

    def _decoded(self, strip: int, planes: list[memoryview]) -> Pixels:
        _, y, width, rows = self._strips.level.tile_box(strip)
        if self._strips.missing[strip]:
            return np.full((rows, width, 3), WHITE, np.uint8)
        try:
            pixels = self._strips.decode(planes, segment=strip)[:rows]
        except DamagedTileError as error:
            raise damaged(f"at row {y}, {error}") from error
        if pixels.shape != (rows, width, 3):
            raise damaged(f"the strip at row {y} is too small")
        return pixels

    def _sliced(self, strip: int, first_row: int = 0) -> Iterator[Pixels]:
        """An uncompressed strip, which is often the whole image."""
        from ....storage.byte_ranges import read_ranges

        strips, (_, y, width, height) = self._strips, self._strips.level.tile_box(strip)
        if not strips.missing[strip] and strips.counts[strip].min() < height * self._row_bytes:
            raise damaged(f"the strip at row {y} is too small")
        for top in range(first_row, height, BAND_ROWS):
            rows, offsets = min(BAND_ROWS, height - top), strips.offsets[strip] + top * self._row_bytes
            if strips.missing[strip]:
                yield np.full((rows, width, 3), WHITE, np.uint8)
                continue
            buffer, starts = read_ranges(strips.file, offsets, np.full_like(offsets, size := rows * self._row_bytes))
            yield strips.to_rgb(np.dstack([buffer[at : at + size].reshape(rows, width, -1) for at in starts]))
