"""Tiled TIFF decoded by cuCIM on the CPU. Its default GPU decoder gives Aperio slides wrong colours."""

import math
import os

import numpy as np
from tifffile import TiffFile, TiffPage

from ....core.arrays import Indices, Pixels
from ....core.errors import SlideError, one_line
from ....storage.indexed_file import IndexedFile
from ...reader import DamagedTileError, Decoder
from .image import TiffImage
from .reader import TiffReader


class CucimReader(TiffReader):
    """The header and the gaps still come from the tile index, so that only the decoder differs."""

    name = "cucim"

    def __init__(self, file: IndexedFile, tiff: TiffFile, pages: list[TiffPage], image: TiffImage) -> None:
        super().__init__(file, tiff, pages, image)
        try:
            # Without a driver, cuCIM's cuFile would leave a log in the current folder.
            os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
            from cucim import CuImage

            self._image = CuImage(str(file.path))
        except (ImportError, RuntimeError, ValueError) as error:
            raise SlideError(f"cuCIM cannot open it ({one_line(error)}); use --reader auto") from error
        resolutions = self._image.resolutions
        self._levels = {
            tuple(size): (number, downsample)
            for number, (size, downsample) in enumerate(
                zip(resolutions["level_dimensions"], resolutions["level_downsamples"], strict=True)
            )
        }
        if any(level.colour_conflict for level in self.indexed):
            raise SlideError("cuCIM would follow a colour tag that the tiles contradict; use --reader auto")

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        geometry, indexed = self.header.levels[level], self.indexed[level]
        if (geometry.width, geometry.height) not in self._levels:
            return super().decoder(level, tiles)
        number, downsample = self._levels[geometry.width, geometry.height]
        stored = indexed.read(tiles) if indexed.is_colour_jpeg else []

        def decode(position: int, _out: Pixels) -> Pixels:
            if stored:
                # cuCIM returns made-up pixels for a JPEG tile that has lost either end.
                data = bytes(stored[position][0]).rstrip(b"\0")
                if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
                    raise DamagedTileError("incomplete JPEG stream")
            x, y, width, height = geometry.tile_box(tiles[position])
            # cuCIM divides by its own downsample and rounds down: aim at the middle of the pixel.
            location = [math.floor((value + 0.5) * downsample) for value in (x, y)]
            try:
                return np.asarray(self._image.read_region(location, (width, height), number))
            except (RuntimeError, ValueError) as error:
                raise DamagedTileError(one_line(error)) from error

        return decode

    def tile_index(self, level: int) -> None:
        return None

    def close(self) -> None:
        self._image.close()
