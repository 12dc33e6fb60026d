"""Philips iSyntax, through fastslide."""

import os

import numpy as np

from ...core.arrays import Indices, Pixels
from ...core.errors import SlideError, one_line
from ..reader import VIRTUAL_TILE, DamagedTileError, Decoder, Header, Level, OpenRequest, Reader, to_rgb
from .extra import header_errors, open_with_fastslide, stated_size

_NAME = "Philips iSyntax"

# fastslide starts its threads at the first read. A forked child would wait for those threads for ever.
_threads: dict[str, int] = {}


def open_reader(request: OpenRequest) -> Reader:
    return IsyntaxReader(request)


class IsyntaxReader(Reader):
    name = "fastslide"

    def __init__(self, request: OpenRequest) -> None:
        self._file, self._slide = request.file, open_with_fastslide(request.local_path, _NAME)
        with header_errors(_NAME):
            sizes = zip(self._slide.level_dimensions, self._slide.level_downsamples, strict=True)
            levels = tuple(
                Level(width, height, factor, VIRTUAL_TILE, VIRTUAL_TILE) for (width, height), factor in sizes
            )
            size = stated_size(self._slide.mpp, "Philips metadata")
            self.header = Header("isyntax", "", levels, [size] if size else [], icc_profile=self._slide.icc_profile)
        self.header.unindexed = dict.fromkeys(range(len(levels)), "the kernels do not decode iSyntax")

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        if _threads.setdefault("process", os.getpid()) != os.getpid():
            raise SlideError("iSyntax cannot be read in a process that was forked after a read; start it with spawn")
        if fault := self._file.fault():
            raise SlideError(fault)

        def decode(position: int, _out: Pixels) -> Pixels:
            x, y, width, height = self.header.levels[level].tile_box(tiles[position])
            try:
                return to_rgb(
                    np.array(self._slide.read_region((x, y), level, (width, height)).to_interleaved().numpy())
                )
            except (RuntimeError, ValueError) as error:
                raise DamagedTileError(one_line(error)) from error

        return decode

    def close(self) -> None:
        self._slide.close()
