"""Writes Olympus VSI slides from the published description of the format. fastslide reads them too."""

import struct
from dataclasses import dataclass

import imagecodecs
import numpy as np

from tests.support.files import tiles_of

SIDE = 256
_NESTED = 0x1000_0001
_FRAME, _EXTERNAL_PIXELS, _PIXEL_SIZE, _NAME, _BOUNDARY = 2002, 2018, 2019, 2030, 2053


@dataclass
class Stack:
    number: int
    name: str
    pixels: np.ndarray
    mpp: float = 0.5
    levels: int = 1
    skip: tuple = ()
    """The tiles of level 0 to leave out."""
    has_pyramid: bool = True
    """Without one, the last coordinate of a tile is a plane, so `levels` counts planes."""


def write_vsi(path, stacks, codec="jpeg2000"):
    """JPEG 2000 is lossless. Returns the path."""
    frames = []
    for stack in stacks:
        (folder := path.with_name(f"_{path.stem}_") / f"stack{stack.number}").mkdir(parents=True)
        (folder / "frame_t.ets").write_bytes(_ets(stack, codec))
        values = [
            (_BOUNDARY, 259, struct.pack("<4i", 0, 0, *stack.pixels.shape[1::-1])),
            (_PIXEL_SIZE, 260, struct.pack("<2d", stack.mpp, stack.mpp)),
            (_NAME, 8192, stack.name.encode("utf-16-le")),
        ]
        frames.append((_FRAME, _NESTED, _volume([(_EXTERNAL_PIXELS, _NESTED, _volume(values))])))
    tree = _volume(frames)
    # The TIFF's only image is a preview of one grey pixel.
    tags = {256: 1, 257: 1, 258: 8, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 1}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(tree)) + tree + bytes([len(tags), 0]) + directory + bytes(4))
    return path


def _volume(fields):
    body = b""
    for number, (tag, kind, content) in enumerate(fields, 1):
        following = 24 + len(body) + 16 + len(content) if number < len(fields) else 0
        body += struct.pack("<IiII", kind, tag, following, len(content)) + content
    return struct.pack("<H2s4xqI4x", 24, b"IS", 24, len(fields)) + body


def _ets(stack, codec):
    data, records, start = b"", [], 64 + 228
    for level in range(stack.levels):
        pixels = stack.pixels[:: 2**level, :: 2**level] if stack.has_pyramid else stack.pixels
        for number, tile in enumerate(tiles_of(pixels, SIDE)):
            if level or number not in stack.skip:
                row, column = divmod(number, -(-pixels.shape[1] // SIDE))
                if codec == "jpeg":
                    coded = imagecodecs.jpeg8_encode(tile, level=90)
                else:
                    coded = imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True)
                records.append(struct.pack("<5IQI4x", 4, column, row, 0, level, start + len(data), len(coded)))
                data += coded
    container = struct.pack("<4sIIIQI4xQI20x", b"SIS\0", 64, 2, 4, 64, 228, start + len(data), len(records))
    image = struct.pack("<4s9I68x3B", b"ETS\0", 0x30003, 2, 3, 4, 2 + (codec != "jpeg"), 90, SIDE, SIDE, 1, *[255] * 3)
    image = image.ljust(0x98, b"\0") + struct.pack("<I", stack.has_pyramid)
    return container + image.ljust(228, b"\0") + data + b"".join(records)
