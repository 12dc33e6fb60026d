"""Writes pyramidal slides: as OME-Zarr, or as Aperio's RGB JPEG tiles with shared tables and no colour marker."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile

from ..core.arrays import Pixels
from ..slides.decoding.jpeg import JpegStream
from .synthetic_tissue import BACKGROUND, generate_tissue

TILE = 240
DOWNSAMPLES = (1, 4, 16)

_QUALITY = 70
_TABLE_MARKERS = (b"\xff\xdb", b"\xff\xc4")
_PATCH = TILE * DOWNSAMPLES[-1]


def write_slide(path: Path, pixels: Pixels, mpp: float) -> Path:
    def tiles(downsample: int) -> Iterator[bytes]:
        level = _reduced(pixels, downsample)
        for y in range(0, level.shape[0], TILE):
            for x in range(0, level.shape[1], TILE):
                yield _encode(level[y : y + TILE, x : x + TILE])

    return _write(path, pixels.shape[1], pixels.shape[0], mpp, tiles)


def write_ome_zarr(path: Path, pixels: Pixels, mpp: float) -> Path:
    import zarr

    unfinished, datasets = path.with_name(f".{path.name}"), []
    group = zarr.open_group(unfinished, mode="w", zarr_format=3)
    for number, downsample in enumerate(DOWNSAMPLES):
        level = _reduced(pixels, downsample).transpose(2, 0, 1)
        group.create_array(str(number), shape=level.shape, dtype="uint8", chunks=(3, 512, 512))[...] = level
        scale = {"type": "scale", "scale": [1, mpp * downsample, mpp * downsample]}
        datasets.append({"path": str(number), "coordinateTransformations": [scale]})
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]
    description: dict[str, Any] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs["ome"] = description
    return unfinished.replace(path)


def write_large_slide(path: Path, side: int, mpp: float = 0.5, margin: int = 1) -> Path:
    """A slide of at least `side` pixels, made quickly by repeating one patch inside `margin` patches of background."""
    quilt = Quilt(side, mpp, margin, _PATCH)
    return _write(path, quilt.side, quilt.side, mpp, lambda downsample: quilt.tiles(downsample, TILE, TILE, _encode))


class Quilt:
    """A square of at least `side` pixels: one patch of tissue repeated inside `margin` patches of background."""

    def __init__(self, side: int, mpp: float, margin: int, patch_side: int) -> None:
        self._patches, self._margin = -(-side // patch_side), margin
        self._tissue = generate_tissue(patch_side, patch_side, mpp)
        self.side = self._patches * patch_side

    def tiles(self, downsample: int, width: int, height: int, encode: Callable[[Pixels], bytes]) -> Iterator[bytes]:
        """A level's tiles in row order. Their sides must divide the reduced patch's."""
        patch, background = (
            _reduced(self._tissue, downsample),
            encode(np.full((height, width, 3), BACKGROUND, np.uint8)),
        )

        @cache
        def encoded(y: int, x: int) -> bytes:
            return encode(patch[y : y + height, x : x + width])

        period = len(patch)
        side, inner = self._patches * period, range(self._margin * period, (self._patches - self._margin) * period)
        for y, x in product(range(0, side, height), range(0, side, width)):
            yield encoded(y % period, x % period) if y in inner and x in inner else background


def _reduced(pixels: Pixels, downsample: int) -> Pixels:
    height, width = (side // downsample for side in pixels.shape[:2])
    whole = pixels[: height * downsample, : width * downsample]
    return np.asarray(cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA))


def _segments(pixels: Pixels) -> list[bytes]:
    tile = np.pad(pixels, [(0, TILE - side) for side in pixels.shape[:2]] + [(0, 0)], "edge")
    stream = imagecodecs.jpeg8_encode(tile, _QUALITY, colorspace="RGB", outcolorspace="RGB", optimize=False)
    return JpegStream.parse(bytes(stream), b"").segments


def _encode(pixels: Pixels) -> bytes:
    frame, scan = (bytearray(segment) for segment in _segments(pixels) if not segment.startswith(_TABLE_MARKERS))
    frame[10::3] = scan[5:11:2] = range(3)  # component ids, in place of "RGB"
    return b"\xff\xd8" + frame + scan


def _write(path: Path, width: int, height: int, mpp: float, tiles: Callable[[int], Iterator[bytes]]) -> Path:
    tables = [part for part in _segments(np.zeros((1, 1, 3), np.uint8)) if part.startswith(_TABLE_MARKERS)]
    description = f"Aperio Image Library\n{width}x{height} ({TILE}x{TILE}) JPEG/RGB Q={_QUALITY}|MPP = {mpp}"
    unfinished = path.with_name(f".{path.name}")
    with tifffile.TiffWriter(unfinished, bigtiff=width * height > 4e9) as tiff:
        for downsample in DOWNSAMPLES:
            tiff.write(
                tiles(downsample),
                shape=(height // downsample, width // downsample, 3),
                dtype="uint8",
                tile=(TILE, TILE),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"outcolorspace": "RGB"},
                subsampling=(1, 1),
                jpegtables=b"".join([b"\xff\xd8", *tables, b"\xff\xd9"]),
                description=description,
                metadata=None,
            )
    return unfinished.replace(path)
