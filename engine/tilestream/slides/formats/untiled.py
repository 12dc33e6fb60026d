"""Images with no tiles. The first read unpacks one into a temporary file of tiles, so memory stays bounded."""

import os
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from typing import IO

import numpy as np

from ...core import limits
from ...core.arrays import Indices, Pixels
from ...core.errors import SlideError, one_line
from ..reader import VIRTUAL_TILE, Decoder, Header, Level, PixelSize, Reader

BAND_ROWS = 32


def flat_header(format: str, width: int, height: int, sizes: list[PixelSize], profile: bytes | None) -> Header:
    limits.FLAT_SIDE.check(max(width, height), "the image")
    limits.FLAT_PIXELS.check(width * height, "the image")
    level = Level(width, height, 1.0, VIRTUAL_TILE, VIRTUAL_TILE)
    return Header(format, "", (level,), sizes, icc_profile=profile, unindexed={0: "it has no tiles"})


def damaged(cause: str) -> SlideError:
    return SlideError(f"the image is truncated or damaged ({cause}); download or copy it again")


class FlatReader(Reader):
    def __init__(self, header: Header) -> None:
        self.header, self._lock, self._unpacked = header, threading.Lock(), -1

    @abstractmethod
    def _bands(self) -> Iterator[Pixels]:
        """The image as RGB, from top to bottom, in bands of any height."""

    @abstractmethod
    def content_sample(self) -> bytes:
        """Bytes that depend only on the pixels, read without unpacking the image. They are empty if it is blank."""

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        geometry = self.header.levels[0]
        with self._lock:
            if self._unpacked < 0:
                self._unpacked = self._unpack(geometry)
                self._release = weakref.finalize(self, os.close, self._unpacked)

        def read(position: int, _out: Pixels) -> Pixels:
            _, _, width, height = geometry.tile_box(tiles[position])
            data = os.pread(self._unpacked, 3 * width * height, int(tiles[position]) * geometry.tile_bytes)
            return np.frombuffer(data, np.uint8).reshape(height, width, 3)

        return read

    def close(self) -> None:
        with self._lock:
            if self._unpacked >= 0:
                self._release()
                self._unpacked = -1

    def _unpack(self, geometry: Level) -> int:
        """The descriptor of a file that holds each tile at its own offset."""
        try:
            with tempfile.TemporaryFile() as file:
                y = 0
                for band in self._bands():
                    _write_band(file, geometry, y, band)
                    y += len(band)
                return os.dup(file.fileno())
        except OSError as error:
            raise SlideError(
                f"cannot unpack it ({one_line(error)}); set TMPDIR to a folder with enough free space"
            ) from error


def _write_band(file: IO[bytes], geometry: Level, y: int, band: Pixels) -> None:
    for tile in geometry.tiles_under(0, y, geometry.width, len(band)).ravel().tolist():
        left, top, width, height = geometry.tile_box(tile)
        file.seek(tile * geometry.tile_bytes + 3 * width * max(0, y - top))
        file.write(band[max(0, top - y) : top + height - y, left : left + width].tobytes())
