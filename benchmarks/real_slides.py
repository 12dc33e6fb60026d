"""Builds large, distinct Aperio slides from the compressed tiles of a real one.

Level 0 holds the scanner's own bytes. It consists of patches of 16 x 16 tiles, which each slide draws at random
from a common set. The reduced levels are computed from those tiles and stored as JPEG.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import cv2
import numpy as np
import openslide
import simplejpeg
import tifffile

from benchmarks.jpeg2000_slide import write_jpeg2000_slide
from tilestream.demo.slides import DOWNSAMPLES, write_large_slide

COMPRESSIONS = {"jpeg": (7,), "jpeg2000": (33003, 33005)}
PATCH = DOWNSAMPLES[-1]

_TISSUE_BYTES_PER_PIXEL = 0.1
_FEWEST_TILES = 16
_BACKGROUND_LEVEL = 205


@dataclass(frozen=True)
class Layout:
    codec: str
    patches: int
    """The number of patches along each side, including the margin."""
    margin: int
    """The number of patches of background on each side."""
    mpp: float
    count: int


def find_source(folder, codec):
    """The Aperio slide with this codec that has the most tiles of tissue, or None."""
    counts = {}
    for path in sorted(folder.rglob("*.svs")):
        with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            if page.compression in COMPRESSIONS[codec] and page.tilewidth == page.tilelength > 0:
                counts[path] = len(_detailed_tiles(page))
    return max((path for path in counts if counts[path] >= _FEWEST_TILES), key=counts.get, default=None)


def write_synthetic_source(folder, codec):
    path = folder / f"synthetic-{codec}.svs"
    return write_large_slide(path, 3840, margin=0) if codec == "jpeg" else write_jpeg2000_slide(path, PATCH, PATCH**2)


def _whole_tiles(page):
    """The numbers of the tiles that hold no padding."""
    rows, columns = (side // page.tilewidth for side in page.shape[:2])
    numbers = (np.arange(rows)[:, None] * page.chunked[1] + np.arange(columns)).ravel()
    return numbers[np.array(page.databytecounts)[numbers] > 0]


def _detailed_tiles(page):
    whole = _whole_tiles(page)
    return whole[np.array(page.databytecounts)[whole] > _TISSUE_BYTES_PER_PIXEL * page.tilewidth**2]


class SlideBuilder:
    def __init__(self, source, patches=12):
        self._patch_count, self._rng = patches, np.random.default_rng(0)
        with tifffile.TiffFile(source) as tiff, openslide.OpenSlide(source) as slide:
            page = tiff.pages.first
            self._side, self._format = page.tilewidth, _format_of(page)

            def read(number):
                row, column = divmod(int(number), page.chunked[1])
                pixels = slide.read_region((column * self._side, row * self._side), 0, (self._side,) * 2)
                tiff.filehandle.seek(page.dataoffsets[number])
                return tiff.filehandle.read(page.databytecounts[number]), np.asarray(pixels.convert("RGB"))

            tiles = map(read, self._rng.permutation(_detailed_tiles(page))[: patches * PATCH**2])
            self.tissue = [tile for tile in tiles if tile[1].mean() < _BACKGROUND_LEVEL]
            """The compressed bytes and the pixels of each tile."""
            plainest = read(min(_whole_tiles(page), key=page.databytecounts.__getitem__))
        if not self.tissue:
            raise ValueError(f"{source} has no tile that is full of tissue; give other slides")
        self._background = plainest if plainest[1].mean() > _BACKGROUND_LEVEL else None

    def write(self, path, layout, seed):
        """Without a tile of background in the source, the margin is tissue too."""
        chosen = np.random.default_rng(seed).integers(self._patch_count, size=(layout.patches,) * 2)
        if (margin := layout.margin) and self._background:
            chosen = np.pad(chosen[margin:-margin, margin:-margin], margin, constant_values=self._patch_count)
        side, unfinished = layout.patches * PATCH * self._side, path.with_name(f".{os.getpid()}-{path.name}")
        reduced = {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)}
        with tifffile.TiffWriter(unfinished, bigtiff=True) as tiff:
            for downsample in DOWNSAMPLES:
                tiff.write(
                    self._level(chosen, downsample),
                    shape=(side // downsample, side // downsample, 3),
                    dtype="uint8",
                    tile=(self._side, self._side),
                    description=f"Aperio Image Library\n{side}x{side}|Filename = {path.stem}|MPP = {layout.mpp}",
                    metadata=None,
                    **self._format if downsample == 1 else reduced,
                )
            # The disk must not be busy with this file while a benchmark runs.
            tiff.filehandle.flush()
            os.fsync(tiff.filehandle.fileno())
        return unfinished.replace(path)

    def _level(self, chosen, downsample):
        across = PATCH // downsample
        for patch_row, row in product(chosen, range(across)):
            for patch in patch_row:
                yield from self._patches[patch][downsample][row * across : (row + 1) * across]

    @cached_property
    def _patches(self):
        """For each patch, the compressed tiles of each level. The last patch is the background."""
        drawn = self._rng.integers(len(self.tissue), size=(self._patch_count, PATCH**2))
        patches = [[self.tissue[number] for number in own] for own in drawn]
        return [self._levels_of(tiles) for tiles in patches + [[self._background] * PATCH**2] * bool(self._background)]

    def _levels_of(self, tiles):
        levels, side = {1: [data for data, _ in tiles]}, self._side
        patch = np.vstack(
            [np.hstack([pixels for _, pixels in tiles[at : at + PATCH]]) for at in range(0, PATCH**2, PATCH)]
        )
        for downsample in DOWNSAMPLES[1:]:
            level = cv2.resize(patch, (len(patch) // downsample,) * 2, interpolation=cv2.INTER_AREA)
            parts = (level[y : y + side, x : x + side].copy() for y, x in product(range(0, len(level), side), repeat=2))
            levels[downsample] = [simplejpeg.encode_jpeg(part, 75, colorsubsampling="420") for part in parts]
        return levels


def _format_of(page):
    """The arguments with which tifffile writes a level of the same kind."""
    is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
    found = {"compression": int(page.compression), "photometric": "rgb" if is_rgb else "ycbcr"}
    if page.compression not in COMPRESSIONS["jpeg"]:
        return found
    found |= {"jpegtables": page.jpegtables, "subsampling": (1, 1) if is_rgb else page.subsampling}
    return found | ({"compressionargs": {"outcolorspace": "RGB"}} if is_rgb else {})
