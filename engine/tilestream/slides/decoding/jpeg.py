"""JPEG tiles on the CPU, and the colour space that TIFF tags and JPEG markers give together."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import simplejpeg

from ...core.arrays import Pixels
from ..reader import DamagedTileError

_SOI, _EOI, _SOS_MARKER = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
# The bytes of a scan header's marker and length.
_SOS_START = 4
_RST0, _SOS, _DRI, _APP0, _APP14 = 0xD0, 0xDA, 0xDD, 0xE0, 0xEE
_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC9, 0xCA}
_UNSUPPORTED_FRAME_MARKERS = {0xC3, 0xC5, 0xC6, 0xC7, 0xCB, 0xCD, 0xCE, 0xCF}
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"


class UnsupportedJpegError(DamagedTileError):
    """In one tile this is damage. In all the tiles of a level it is the way the file was written."""


@dataclass
class JpegStream:
    """A tile's stream with its shared tables spliced in, and its application segments taken out."""

    segments: list[bytes] = field(default_factory=list)
    frame: bytes = b""
    has_jfif: bool = False
    adobe_transform: int | None = None
    restart_interval: int = 0
    scan_start: int = 0
    """Where the coded blocks begin, in the part that has a scan header."""

    @classmethod
    def parse(cls, tile: bytes, tables: bytes) -> "JpegStream":
        stream = cls()
        if tables:
            stream._add(tables)
        stream._add(tile)
        if len(stream.frame) < 9:
            raise DamagedTileError("no JPEG frame header")
        return stream

    @property
    def shape(self) -> tuple[int, int]:
        return struct.unpack_from(">HH", self.frame, 1)

    @property
    def interval_shape(self) -> tuple[int, int]:
        """The height and width of a restart interval that stays within one row of MCUs."""
        across, down = divmod(self.frame[7], 16)
        return 8 * down, 8 * across * self.restart_interval

    @property
    def is_baseline(self) -> bool:
        """Whether it is a baseline JPEG with a chroma subsampling that the kernels support."""
        is_sequential = any(segment[1] in (0xC0, 0xC1) for segment in self.segments)
        return is_sequential and self.frame[7::3] in (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")

    @property
    def can_be_halved(self) -> bool:
        """Whether the kernels would scale it as libjpeg does, which takes full chroma."""
        return self.frame[7::3] == b"\x11\x11\x11"

    @property
    def stated_ycbcr(self) -> bool | None:
        """Whether the stream is YCbCr, where it leaves no doubt. `read_layout` in jpeg.cu has the same rule."""
        if self.adobe_transform is not None:
            return self.adobe_transform != 0
        if self.frame[6::3] == b"RGB":
            return False
        return True if len(set(self.frame[7::3])) > 1 else None

    def fits(self, largest: tuple[int, int]) -> bool:
        return self.shape[0] <= largest[0] and self.shape[1] <= largest[1]

    def decode(self, is_ycbcr: bool, out: Pixels | None = None) -> Pixels:
        """Four components, such as RGBA, come as they are stored: libjpeg calls that CMYK."""
        return _decode(self.joined(is_ycbcr), out, colour="CMYK" if self.frame[5] == 4 else "RGB")

    def joined(self, is_ycbcr: bool) -> bytes:
        return b"".join([_SOI, _ADOBE, bytes([is_ycbcr]), *self.segments])

    def is_ycbcr(self, level_is_ycbcr: bool) -> bool:
        stated = self.stated_ycbcr
        return level_is_ycbcr if stated is None else stated

    def resize(self, height: int, width: int) -> None:
        """Change the size that the frame header states."""
        old, self.frame = self.frame, self.frame[:1] + struct.pack(">HH", height, width) + self.frame[5:]
        self.segments = [
            segment[:4] + self.frame if segment[1] in _FRAME_MARKERS and segment[4:] == old else segment
            for segment in self.segments
        ]

    def looks_like_ycbcr(self) -> bool:
        """Judge by content: green rises and falls with red, while Cb stays near 128 whatever luma does."""
        first, second = self.decode(is_ycbcr=False).reshape(-1, 3).T[:2].astype(np.float64)
        (variance, covariance), _ = np.cov(first, second)
        return bool(abs(second.mean() - 128) < 50 and covariance <= variance / 4)

    def _add(self, data: bytes) -> None:
        if not data.startswith(_SOI):
            raise DamagedTileError("no JPEG start marker")
        at = 2
        while at + 4 <= len(data) and data[at] == 0xFF:
            marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker == 0xFF:  # a fill byte
                at += 1
                continue
            if marker == _SOS:
                self.segments.append(data[at:])
                self.scan_start = end
                return
            if marker == _EOI[1]:
                return
            if marker in _UNSUPPORTED_FRAME_MARKERS and not self.frame:
                raise UnsupportedJpegError("lossless or hierarchical JPEG")
            if marker & 0xF0 != _APP0:
                self.segments.append(data[at:end])
                if marker in _FRAME_MARKERS and not self.frame:
                    self.frame = data[at + 4 : end]
                elif marker == _DRI:
                    self.restart_interval = int.from_bytes(data[at + 4 : at + 6])
            elif marker == _APP14 and data.startswith(b"Ad", at + 4) and at + 16 <= end <= len(data):
                self.adobe_transform = data[at + 15]
            elif marker == _APP0 and data.startswith(b"JFIF", at + 4):
                self.has_jfif = True
            at = end


def decode_tile(
    tile: bytes, tables: bytes, level_is_ycbcr: bool, largest: tuple[int, int], out: Pixels | None = None
) -> Pixels:
    """Where `tables` run on to a scan header, `tile` is a bare restart interval, as jpeg.cu describes."""
    if header := _interval_header(tables, level_is_ycbcr, largest):
        return _decode(header + tile + _EOI, out, largest)
    # Most tiles of a level have the same header, and parsing it holds the GIL.
    scan = tile.find(_SOS_MARKER) + _SOS_START
    if header := _usual_header(tile[:scan], tables, level_is_ycbcr, largest):
        return _decode(header + tile[scan:], out)
    stream = JpegStream.parse(tile, tables)
    if not stream.fits(largest):
        raise DamagedTileError(f"a {stream.shape[1]} x {stream.shape[0]} JPEG is larger than its tile")
    return stream.decode(stream.is_ycbcr(level_is_ycbcr), out if stream.shape == largest else None)


@lru_cache(maxsize=64)
def _usual_header(head: bytes, tables: bytes, level_is_ycbcr: bool, shape: tuple[int, int]) -> bytes | None:
    """What replaces `head`, if that starts a colour tile of full size and ends with the start of its scan header."""
    try:
        stream = JpegStream.parse(head, tables)
    except DamagedTileError:
        return None
    reaches_scan = head[-_SOS_START:].startswith(_SOS_MARKER) and stream.segments[-1] == head[-_SOS_START:]
    is_usual = reaches_scan and stream.shape == shape and stream.frame[5] == 3
    return stream.joined(stream.is_ycbcr(level_is_ycbcr)) if is_usual else None


def decode_stack(intervals: Sequence[memoryview], tables: bytes, level_is_ycbcr: bool, out: Pixels) -> None:
    """Fill `out` [intervals, H, W, 3] with bare restart intervals, by making one JPEG of them all."""
    count, height, width, _ = out.shape
    if not (header := _interval_header(tables, level_is_ycbcr, (height, width), count)):
        raise DamagedTileError("the tiles are not restart intervals")
    data = bytearray().join([header, *intervals])
    joined, markers = np.frombuffer(data, np.uint8), len(header) - 1 + np.cumsum(list(map(len, intervals)))
    if not ((joined[markers] & 0xF8 == _RST0) | (joined[markers] == _EOI[1])).all():
        raise DamagedTileError("a restart interval has no end marker")
    joined[markers] = np.append(_RST0 + np.arange(count - 1) % 8, _EOI[1])
    out[...] = _decode(data, out, (count * height, width)).reshape(out.shape)


@lru_cache(maxsize=4096)
def _interval_header(tables: bytes, level_is_ycbcr: bool, shape: tuple[int, int], count: int = 1) -> bytes | None:
    """The header of a JPEG of `count` stacked restart intervals, or None if `tables` are ordinary tables."""
    try:
        stream = JpegStream.parse(tables, b"")
    except DamagedTileError:
        return None
    height, width = stream.interval_shape
    if stream.scan_start != len(tables) or shape not in ((height, width), (height / 2, width / 2)):
        raise DamagedTileError("the shared JPEG header does not fit the tile")
    stream.resize(count * height, width)
    return stream.joined(stream.is_ycbcr(level_is_ycbcr))


def _decode(
    data: bytes | bytearray, out: Pixels | None, scaled_to: tuple[int, int] = (0, 0), colour: str = "RGB"
) -> Pixels:
    """Decode with libjpeg-turbo. Unlike most bindings, simplejpeg reports a damaged scan."""
    height, width = scaled_to
    try:
        try:
            return simplejpeg.decode_jpeg(data, colour, min_height=height, min_width=width, buffer=out)
        except ValueError as error:
            # Zeros between the scan and its end marker are an encoder's padding.
            if "bytes before marker 0xd9" in str(error) and data.rstrip(b"\0").endswith(bytes(4) + _EOI):
                return simplejpeg.decode_jpeg(data, colour, min_height=height, min_width=width, strict=False)
            raise
    except ValueError as error:
        raise DamagedTileError(str(error)) from error
