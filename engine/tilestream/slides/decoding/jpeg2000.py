"""JPEG 2000 tiles on the CPU."""

from functools import cache

import imagecodecs
import numpy as np

from tilestream_kernels.caches import jit
from tilestream_kernels.jpeg import Status
from tilestream_kernels.jpeg2000.decode import check_stream, read_frame
from tilestream_kernels.jpeg2000.headers import YCBCR

from ...core.arrays import Pixels
from ...core.errors import one_line
from ..reader import DamagedTileError

_MAX_COMPONENTS = 4
_DAMAGE = {Status.BAD_HEADER: "a damaged JPEG 2000 header", Status.BAD_SCAN: "truncated or damaged JPEG 2000 data"}


def decode_tile(data: bytes, is_ycbcr: bool, largest: tuple[int, int]) -> Pixels:
    """Return [H, W, components]. `is_ycbcr` comes from the file, and the stream's colour transform overrides it."""
    frame = read_frame(data, is_ycbcr)
    _refuse_damage(Status(frame["status"]))
    height, width, components = int(frame["height"]), int(frame["width"]), int(frame["components"])
    if height > largest[0] or width > largest[1] or components > _MAX_COMPONENTS:
        raise DamagedTileError(f"a {width} x {height} x {components} JPEG 2000 image is larger than its tile")
    # OpenJPEG decodes a stream with a hole in it, or with packets missing, without complaint.
    status = check_stream(data, width, height)
    _refuse_damage(status)
    # A stream that the kernels accept must decode here too, so its JP2 boxes are hidden from OpenJPEG.
    start = int(frame["codestream"]) if status == Status.DECODED else 0
    _keep_freed_memory()
    try:
        planes = imagecodecs.jpeg2k_decode(data[start:], planar=True, numthreads=1)
    except (RuntimeError, ValueError) as error:
        raise DamagedTileError(one_line(error)) from error
    if planes.dtype != np.uint8:
        raise DamagedTileError("JPEG 2000 samples are not unsigned bytes")
    if planes.ndim == 2:
        return planes[..., None]
    if len(planes) != 3:
        return np.dstack(list(planes))

    # imagecodecs has converted where the stream itself shows YCbCr.
    is_converted = frame["shift_x"] or (frame["boxed_ycbcr"] and not start)
    to_rgb = _from_ycbcr if frame["colour"] == YCBCR and not is_converted else _interleave
    pixels = np.empty((*planes.shape[1:], 3), np.uint8)
    to_rgb(planes.reshape(3, -1), pixels.ravel())
    return pixels


def suits_kernels(data: bytes, width: int, height: int) -> bool:
    return check_stream(data, width, height) != Status.UNSUPPORTED


@cache
def _keep_freed_memory() -> None:
    """OpenJPEG allocates megabytes for each tile, and faulting them in again adds half to its time.

    glibc stops handing blocks back to the system once it has seen a larger one freed, up to 32 MiB.
    """
    np.empty(30 << 20, np.uint8)


def _refuse_damage(status: Status) -> None:
    if status in _DAMAGE:
        raise DamagedTileError(_DAMAGE[status])


@jit()
def _interleave(planes: Pixels, out: Pixels) -> None:
    """Interleave three planes. This is faster than imagecodecs or NumPy."""
    for i in range(planes.shape[1]):
        out[3 * i], out[3 * i + 1], out[3 * i + 2] = planes[0, i], planes[1, i], planes[2, i]


@jit()
def _from_ycbcr(planes: Pixels, out: Pixels) -> None:
    """Rounds to the nearest level as OpenSlide does, in 16-bit fixed point."""
    for i in range(planes.shape[1]):
        luma, blue, red = (planes[0, i] << 16) + (1 << 15), planes[1, i] - 128, planes[2, i] - 128
        out[3 * i] = min(max((luma + 91881 * red) >> 16, 0), 255)
        out[3 * i + 1] = min(max((luma - 22554 * blue - 46802 * red) >> 16, 0), 255)
        out[3 * i + 2] = min(max((luma + 116130 * blue) >> 16, 0), 255)
