"""Writes slides as a Hamamatsu scanner does: each level one YCbCr JPEG, with restart markers and a list of them."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Indices, Pixels
from ..slides.decoding.jpeg import JpegStream
from ..slides.formats.ndpi.reader import ENTRY, Tag
from .slides import DOWNSAMPLES, Quilt

Tags = dict[int, int | NDArray[np.generic]]
"""An integer is written as a LONG, which here may have 64 bits."""

INTERVAL_STARTS_HIGH = 65432

_INTERVAL_WIDTH, _INTERVAL_HEIGHT, _PATCH, _QUALITY = 2048, 8, 4096, 80
_LARGEST_JPEG_SIDE = 65500
_TYPES = {"|u1": 2, "<u2": 3, "<u4": 4, "<u8": 5, "<i4": 9, "<f4": 11}  # "<u8" stands for a ratio
_LONG = 4


def write_large_ndpi(path: Path, side: int, mpp: float = 0.5, margin: int = 1) -> Path:
    """A slide like `write_large_slide`'s, whose restart intervals are 2048 x 8 px at level 0."""
    quilt, unfinished = Quilt(side, mpp, margin, _PATCH), path.with_name(f".{path.name}")
    with unfinished.open("wb") as file:
        writer = NdpiWriter(file)
        for downsample in DOWNSAMPLES:
            level_side, width = quilt.side // downsample, _INTERVAL_WIDTH // downsample
            header = giant_header(_encode(np.zeros((_INTERVAL_HEIGHT, width, 3), np.uint8)), level_side, level_side)
            scans = quilt.tiles(downsample, width, _INTERVAL_HEIGHT, lambda pixels: bare_scan(_encode(pixels)))
            writer.add_directory(image_tags(level_side, level_side, mpp * downsample) | writer.add_strip(header, scans))
    return unfinished.replace(path)


class NdpiWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._link_at = file, 4
        file.write(b"II*\0" + bytes(8))

    def add_strip(self, header: bytes, scans: Iterable[bytes]) -> Tags:
        offset, lengths = self._file.tell(), [self._file.write(header)]
        for number, scan in enumerate(scans):
            lengths.append(self._file.write(scan + bytes([0xFF, 0xD0 + number % 8])))
        self._file.seek(-1, 1)
        self._file.write(b"\xd9")
        return {Tag.STRIP_OFFSET: offset, Tag.STRIP_BYTES: sum(lengths)} | interval_tags(np.cumsum(lengths[:-1]))

    def add_directory(self, tags: Tags) -> None:
        entries = [(tag, *self._store(value)) for tag, value in sorted(tags.items())]
        at = self._file.tell()
        table = b"".join(ENTRY.pack(tag, kind, count, value & 0xFFFFFFFF) for tag, kind, count, value in entries)
        high_words = struct.pack(f"<{len(entries)}I", *(value >> 32 for *_, value in entries))
        self._file.write(struct.pack("<H", len(entries)) + table + bytes(8) + high_words)
        self._file.seek(self._link_at)
        self._file.write(struct.pack("<Q", at))
        self._file.seek(0, 2)
        self._link_at = at + 2 + len(table)

    def _store(self, value: int | NDArray[np.generic]) -> tuple[int, int, int]:
        """An entry's type, count, and value or offset."""
        if isinstance(value, int):
            return _LONG, 1, value
        if value.nbytes <= 4:
            return _TYPES[value.dtype.str], value.size, int.from_bytes(value.tobytes(), "little")
        at = self._file.tell()
        self._file.write(value.tobytes())
        return _TYPES[value.dtype.str], value.size, at


def image_tags(width: int, height: int, mpp: float) -> Tags:
    def shorts(*values: int) -> NDArray[np.generic]:
        return np.array(values, "<u2")

    per_centimetre = np.array([1 << 32 | round(1e4 / mpp)], "<u8")
    return {
        Tag.WIDTH: width,
        Tag.HEIGHT: height,
        258: shorts(8, 8, 8),  # bits a sample
        259: shorts(7),  # JPEG
        262: shorts(6),  # YCbCr
        271: np.frombuffer(b"Hamamatsu\0", np.uint8),
        277: shorts(3),  # samples a pixel
        278: height,  # rows a strip
        282: per_centimetre,
        283: per_centimetre,
        296: shorts(3),  # centimetres
        65420: shorts(1),  # marks the file as NDPI
        Tag.LENS: np.array([10 / mpp], "<f4"),
        Tag.FOCAL_PLANE: np.array([0], "<i4"),
    }


def interval_tags(starts: Indices) -> Tags:
    low: Tags = {Tag.INTERVAL_STARTS: starts.astype("<u4")}
    return low | {INTERVAL_STARTS_HIGH: (starts >> 32).astype("<u4")} if starts[-1] >> 32 else low


def giant_header(interval: bytes, width: int, height: int) -> bytes:
    """The header of a JPEG that is made of the scans of JPEGs like `interval`."""
    stream = JpegStream.parse(interval, b"")
    mcus = stream.shape[1] // (8 * (stream.frame[7] >> 4))
    stream.resize(*(side if side <= _LARGEST_JPEG_SIDE else 0 for side in (height, width)))
    scan_header = stream.segments.pop()[: stream.scan_start - len(interval)]
    return b"".join([b"\xff\xd8", *stream.segments, struct.pack(">HHH", 0xFFDD, 4, mcus), scan_header])


def bare_scan(jpeg: bytes) -> bytes:
    return jpeg[JpegStream.parse(jpeg, b"").scan_start : -2]


def _encode(pixels: Pixels) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), _QUALITY, subsampling="444", optimize=False))
