"""One image of a TIFF: where each tile's or strip's bytes are, and how they decode on the CPU."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from ....core.arrays import Indices, Pixels
from ....core.errors import SlideError, one_line
from ....storage.indexed_file import TRUNCATED, IndexedFile
from ....storage.urls import Span
from ...decoding.jpeg import JpegStream, UnsupportedJpegError, decode_tile
from ...reader import DamagedTileError, Level, to_rgb
from ..headers import read_parts
from ..unsupported import CONVERT
from .metadata import is_aperio, is_from_bioformats
from .pyramid import INDEXED

_COLOUR_PROBES = 5


class TiffLevel:
    def __init__(self, file: IndexedFile, pages: Sequence[TiffPage], level: Level) -> None:
        """`pages` is one page, or three that hold red, green and blue. Call `choose_colour_spaces` before decoding."""
        page, indexes = pages[0], [_tile_index(each, level, file.size) for each in pages]
        self.file, self.level, self.compression = file, level, page.compression
        self.offsets, self.counts = (np.hstack(columns) for columns in zip(*indexes, strict=True))
        """[tiles, planes]"""
        self.missing = (self.counts == 0).any(axis=1)
        self.jpeg_tables = page.jpegtables or b""
        self.is_colour_jpeg = page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3
        self.is_ycbcr = _is_ycbcr(page)
        self.indexed_codec = INDEXED.get(page.compression) if page.shaped[-1] == 3 else None
        samples = {1: " in grey", 2: " in grey with alpha", 4: " with alpha"}.get(page.shaped[-1], "")
        self.layout = self.codec + (" in planes" if self.offsets.shape[1] > 1 else samples)
        self.colour_conflict = False
        self._plane_decoders = [(each.decode, each.jpegtables or b"") for each in pages for _ in range(each.shaped[0])]
        self._photometric, self._colours = page.photometric, _colour_table(page) if len(pages) == 1 else None
        self._has_padding = page.photometric == PHOTOMETRIC.RGB and page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,)
        self._samples = page.shaped[-1]

    @property
    def codec(self) -> str:
        return INDEXED.get(self.compression) or COMPRESSION(self.compression).name.lower().removeprefix("adobe_")

    def read(self, tiles: Indices) -> list[list[memoryview]]:
        """The bytes of each plane of each tile."""
        from ....storage.byte_ranges import read_ranges  # with Numba, which reading headers does not wait for

        counts = self.counts[tiles]
        buffer, starts = read_ranges(self.file, self.offsets[tiles].ravel(), counts.ravel())
        spans = np.stack([starts, starts + counts.ravel()], axis=1).reshape(*counts.shape, 2).tolist()
        return [[buffer.data[start:end] for start, end in planes] for planes in spans]

    def decode(self, planes: list[memoryview], out: Pixels | None = None, segment: int = 0) -> Pixels:
        """RGB pixels, perhaps in `out`. Only the last strip differs from the first `segment`, by being shorter."""
        if self.is_colour_jpeg:
            return decode_tile(bytes(planes[0]), self.jpeg_tables, self.is_ycbcr, self.level.tile_shape[:2], out)
        try:
            samples = np.dstack([self._decode_plane(bytes(data), plane, segment) for plane, data in enumerate(planes)])
        except (RuntimeError, ValueError) as error:  # imagecodecs and tifffile
            raise DamagedTileError(one_line(error)) from error
        return self.to_rgb(samples)

    def to_rgb(self, samples: Pixels) -> Pixels:
        if self._colours is not None:
            return to_rgb(np.dstack([self._colours[samples[..., 0]], samples[..., 1:]]))
        if self._photometric == PHOTOMETRIC.SEPARATED and samples.shape[2] == 4:
            return _converted(samples, "CMYK")
        if self.is_ycbcr and not self.indexed_codec and samples.shape[2] == 3:
            return _converted(samples, "YCbCr")
        return to_rgb(samples[..., :3] if self._has_padding else samples)

    def suits_kernels(self) -> bool:
        """Whether the kernels can decode the level, judged by its largest tile. Damage is reported later."""
        if self.missing.all():
            return True
        data = bytes(self.read(self.counts[:, 0].argmax(axis=0, keepdims=True))[0][0])
        if self.is_colour_jpeg:
            try:
                return JpegStream.parse(data, self.jpeg_tables).is_baseline
            except DamagedTileError:
                return True
        from ...decoding import jpeg2000

        return jpeg2000.suits_kernels(data, self.level.tile_width, self.level.tile_height)

    def _decode_plane(self, data: bytes, plane: int, segment: int) -> Pixels:
        decode_segment, tables = self._plane_decoders[plane]
        if self.compression == COMPRESSION.JPEG and self._samples == 2:  # simplejpeg has no such colour space
            if not JpegStream.parse(data, tables).fits(self.level.tile_shape[:2]):
                raise DamagedTileError("the JPEG is larger than its tile")
            return np.asarray(decode_segment(data, segment, jpegtables=tables or None)[0])[0]
        if self.compression == COMPRESSION.JPEG:
            return decode_tile(data, tables, False, self.level.tile_shape[:2])[..., : self._samples]
        if self.codec == "jpeg2000":
            from ...decoding import jpeg2000

            return jpeg2000.decode_tile(data, self.is_ycbcr, self.level.tile_shape[:2])
        return np.asarray(decode_segment(data, segment)[0])[0]

    def colour_probes(self) -> list[Span]:
        """The tiles that decide the colour space. They are the largest, as those hold tissue."""
        if not self.is_colour_jpeg:
            return []
        tiles = np.flatnonzero(~self.missing)
        largest = tiles[np.argsort(-self.counts[tiles, 0], kind="stable")[:_COLOUR_PROBES]]
        starts, stops = self.offsets[largest, 0], (self.offsets[largest] + self.counts[largest])[:, 0]
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    def choose_colour_space(self, largest: list[bytes]) -> None:
        """Choose the colour space for tiles that do not state one, given the bytes of `colour_probes`."""
        tagged_ycbcr = self.is_ycbcr
        found, unsupported = [], []
        for data in largest:
            try:
                stream = JpegStream.parse(data, self.jpeg_tables)
                if stream.stated_ycbcr is not None:
                    self.colour_conflict |= stream.stated_ycbcr != tagged_ycbcr
                elif stream.has_jfif and not tagged_ycbcr and stream.fits(self.level.tile_shape[:2]):
                    found.append(stream.looks_like_ycbcr())
            except UnsupportedJpegError as error:
                unsupported.append(error)
            except DamagedTileError:
                continue
        if unsupported and len(unsupported) == len(largest):
            raise SlideError(f"{unsupported[0]} is not supported; {CONVERT}")
        if found:
            self.colour_conflict, self.is_ycbcr = True, 2 * sum(found) > len(found)


def choose_colour_spaces(levels: Sequence[TiffLevel]) -> None:
    """Read the tiles that decide for all the levels of a file together, which by URL is one round trip."""
    probes = [level.colour_probes() for level in levels]
    tiles = iter(read_parts(levels[0].file, [span for own in probes for span in own]))
    for level, own in zip(levels, probes, strict=True):
        level.choose_colour_space([next(tiles) for _ in own])


def _is_ycbcr(page: TiffPage) -> bool:
    """Whether the samples are YCbCr, going by the tags and by the program that wrote them."""
    tiff = page.parent
    if page.compression == COMPRESSION.APERIO_JP2000_RGB:
        return False
    # Aperio tags this as RGB. Bio-Formats uses the same compression number for samples that are RGB.
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC and is_aperio(tiff):
        return True
    # Bio-Formats tags all colour JPEG as YCbCr, but converts only interleaved samples.
    if page.planarconfig == PLANARCONFIG.SEPARATE and is_from_bioformats(tiff):
        return False
    return page.photometric == PHOTOMETRIC.YCBCR


def _colour_table(page: TiffPage) -> Pixels | None:
    """A [256, 3] lookup table, if the first sample is an index or is inverted."""
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return np.arange(256, dtype=np.uint8)[::-1, None].repeat(3, axis=1)
    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = np.asarray(page.colormap).reshape(3, 256).T
        return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)  # some writers keep 8 bits
    return None


def _converted(samples: Pixels, mode: str) -> Pixels:
    return np.asarray(Image.frombytes(mode, samples.shape[1::-1], samples.tobytes()).convert("RGB"))


def _tile_index(page: TiffPage, level: Level, file_size: int) -> tuple[Indices, Indices]:
    planes = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
    stored = (planes, -(-page.imagelength // level.tile_height), -(-page.imagewidth // level.tile_width))
    index = [np.array(values, np.uint64) for values in (page.dataoffsets, page.databytecounts)]
    if any(values.size != np.prod(stored) for values in index):
        raise SlideError("the tile index is truncated or damaged; download or copy the file again")
    offsets, counts = (
        np.minimum(values, file_size + 1).astype(np.int64).reshape(stored)[:, : level.rows, : level.columns]
        for values in index
    )
    counts = np.where(offsets == 0, 0, counts)
    if ((offsets + counts > file_size) & (counts > 0)).any():
        raise SlideError(TRUNCATED)
    # No codec grows a tile this much, and a wrong count must not decide how much is read.
    counts = np.minimum(counts, 4 * level.tile_bytes + (1 << 21))
    return offsets.reshape(planes, -1).T, counts.reshape(planes, -1).T
