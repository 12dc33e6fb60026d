"""Reads masks that are images of any scale. Every pixel that is not black is inside the mask."""

import math
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from ...core import limits
from ...core.arrays import BoolArray
from ...core.errors import SlideError, one_line
from ...slides.formats.tiff.pyramid import check_extent
from ...slides.reader import Bounds

IMAGE_EXTENSIONS = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp")

_ENOUGH_PIXELS = 1 << 26


def inside_image(path: Path, points: NDArray[np.float64], frames: list[Bounds]) -> BoolArray:
    """The image is stretched over whichever of `frames` has its shape."""
    mask = _read(path)
    height, width = mask.shape

    def aspect_error(frame: Bounds) -> float:
        return abs(np.log(frame[2] / frame[3] * height / width))

    x, y, frame_width, frame_height = frame = min(frames, key=aspect_error)
    if aspect_error(frame) > 0.01 + 1 / width + 1 / height:
        raise SlideError(
            f"{path} is {width} x {height} px, but the slide is {frame_width} x {frame_height}; mask the whole slide"
        )
    columns, rows = np.floor((points - (x, y)) * (width / frame_width, height / frame_height)).astype(np.int64).T
    within = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    return within & mask[rows.clip(0, height - 1), columns.clip(0, width - 1)]


def _read(path: Path) -> BoolArray:
    try:
        values, is_lossy = _read_tiff(path) if path.suffix.lower().startswith(".tif") else _read_picture(path)
    except SlideError:
        raise
    except Image.DecompressionBombError as error:
        raise limits.MASK_PICTURE_PIXELS.refusal(path) from error
    except Exception as error:  # Pillow, tifffile and their codecs raise many types.
        raise SlideError(f"cannot read {path} ({one_line(error)}); save the mask as a smaller PNG") from error
    if values.ndim == 3:
        has_alpha = values.shape[2] in (2, 4)
        colour = (values[..., :-1] if has_alpha else values).max(axis=2)
        # An overlay is transparent outside, whatever its colour.
        values = values[..., -1] if has_alpha and not values[..., -1].all() else colour
    is_graded = is_lossy or values.dtype.kind == "f"
    return values > (np.nanmax(values) / 2 if is_graded else 0)


def _read_picture(path: Path) -> tuple[NDArray[np.uint8], bool]:
    with Image.open(path) as image:
        limits.MASK_PICTURE_PIXELS.check(image.width * image.height, path)  # Pillow's own limit may be off.
        # In a palette of labels, entry 0 is the outside unless another entry is black.
        colours = np.asarray(image.convert("RGB")) if image.mode == "P" else None
        is_by_colour = colours is not None and not colours.any(axis=2).all()
        return colours if colours is not None and is_by_colour else np.asarray(image), image.format == "JPEG"


def _read_tiff(path: Path) -> tuple[NDArray[np.uint8], bool]:
    with path.open("rb") as file:
        check_extent(file, path)
    with tifffile.TiffFile(path) as tiff:
        pages = [level.keyframe for level in tiff.series[0].levels]
        page = next((page for page in pages if page.imagewidth * page.imagelength <= _ENOUGH_PIXELS), pages[-1])
        limits.MASK_TIFF_SAMPLES.check(max(page.size, math.prod(page.chunks)), path)
        values = page.asarray()
        is_planar, is_lossy = page.axes[0] == "S", page.compression == tifffile.COMPRESSION.JPEG
        return np.moveaxis(values, 0, -1) if is_planar else values, is_lossy
