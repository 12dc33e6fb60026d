"""Philips iSyntax, through fastslide."""

import base64
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ...core.arrays import Indices, Pixels
from ...core.errors import SlideError, one_line
from ...storage.indexed_file import TRUNCATED
from ..reader import VIRTUAL_TILE, DamagedTileError, Decoder, Header, Level, OpenRequest, Reader, to_rgb
from .extra import header_errors, open_with_fastslide, stated_size
from .headers import read_at

_NAME = "Philips iSyntax"
# fastslide gives this for a file that states none. Philips' scanners have pixels of about 0.25 µm.
_MADE_UP_MPP = (1.0, 1.0)

_END_OF_XML, _READ_BYTES = b"\x04", 1 << 20
_ELEMENT = struct.Struct("<4sI")
_SEEK_TABLE, _BLOCK_OFFSET, _UNDEFINED_LENGTH = b"\x1d\x30\x15\x20", b"\x1d\x30\x10\x20", 0xFFFF_FFFF
_SEEK_ENTRY = np.dtype([("", "V8"), ("tag", "S4"), ("", "V4"), ("offset", "<u8"), ("", "V8"), ("count", "<u8")])
_CLUSTER_TABLE = re.compile(rb'Name="UFS_IMAGE_CLUSTER_HEADER_TABLE"[^>]*>([^<]*)<')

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
            # fastslide reports no error for a tile that lies beyond the end of the file, and returns it as white.
            if _end_of_pixels(request.handle) > self._file.size:
                raise SlideError(TRUNCATED)
            size = None if self._slide.mpp == _MADE_UP_MPP else stated_size(self._slide.mpp, "Philips metadata")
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


def _end_of_pixels(handle: BinaryIO) -> int:
    """Where the last block of pixels ends. Newer files list the blocks in their XML, and older ones after it."""
    xml, marker = bytearray(), b""
    while not marker and (block := read_at(handle, len(xml), _READ_BYTES)):
        text, marker, _ = block.partition(_END_OF_XML)
        xml += text
    if found := _CLUSTER_TABLE.search(xml):
        return max(map(_end_of_cluster, _elements(_decoded(found[1])[4:])), default=0)
    start = len(xml) + len(marker) + _ELEMENT.size
    tag, length = _ELEMENT.unpack(read_at(handle, start - _ELEMENT.size, _ELEMENT.size).ljust(_ELEMENT.size))
    if tag != _SEEK_TABLE or length == _UNDEFINED_LENGTH:
        return 0
    table = handle.read(length)
    entries = np.frombuffer(table, _SEEK_ENTRY, len(table) // _SEEK_ENTRY.itemsize)
    entries = entries[entries["tag"] == _BLOCK_OFFSET]
    return int((entries["offset"] + entries["count"]).max(initial=start + length))


def _decoded(text: bytes) -> bytes:
    """Scanners may end their Base64 with a stray character."""
    letters = re.sub(rb"[^A-Za-z0-9+/]", b"", text)
    return base64.b64decode((letters[:-1] if len(letters) % 4 == 1 else letters) + b"==")


def _end_of_cluster(cluster: bytes) -> int:
    _, _, start, _, offsets, counts, *_ = _elements(cluster)
    ends = np.frombuffer(offsets, "<u4").astype(np.int64) + np.frombuffer(counts, "<u4")
    return int.from_bytes(start, "little") + int(ends.max(initial=0))


def _elements(data: bytes) -> Iterator[bytes]:
    """The values of a run of DICOM elements. Padding after the last one is ignored."""
    at = 0
    while at + _ELEMENT.size <= len(data) and (length := _ELEMENT.unpack_from(data, at)[1]):
        at += _ELEMENT.size + length
        yield data[at - length : at]
