"""Opens a TIFF and reads it, whether it has tiles or strips: Aperio, Philips, OME and generic, classic or BigTIFF."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage

from ....core import limits
from ....core.arrays import BoolArray, Indices, Pixels
from ....core.errors import SlideError, one_line
from ....storage.indexed_file import IndexedFile
from ....storage.urls import Url
from ...reader import (
    ELSEWHERE,
    WHITE,
    DamagedTileError,
    Decoder,
    Header,
    Level,
    OpenRequest,
    Reader,
    TileIndex,
    pack_places,
)
from ..unsupported import CHECK_OR_CONVERT, DOWNLOAD
from ..untiled import BAND_ROWS, FlatReader, damaged, flat_header
from .image import TiffImage, choose_image, evenly_sampled, require_brightfield
from .level import TiffLevel, choose_colour_spaces
from .metadata import aperio_number, is_from_bioformats, tiff_format
from .pyramid import INDEXED, channel_pyramid, check_extent, check_samples, directories
from .scenes import find_scenes


def open_reader(request: OpenRequest) -> Reader:
    with _open_tiff(request) as (tiff, pages):
        image = choose_image(tiff, pages, request.scene)
        if request.reader != "auto" and _needs_own_reader(tiff, image):
            raise SlideError(
                f"--reader {request.reader} would misread this file's scenes or colours; use --reader auto"
            )
        if request.reader == "openslide":
            from ..openslide import open_as_asked

            return open_as_asked(request)
        if image.pages[0].is_tiled:
            return (CucimReader if request.reader == "cucim" else TiffReader)(request.file, tiff, image)
        if isinstance(request.path, Url):
            raise SlideError(DOWNLOAD)
        return StripReader(request.file, image)


def scene_names(request: OpenRequest) -> list[str]:
    with _open_tiff(request) as (tiff, pages):
        return find_scenes(tiff, pages).names


@contextmanager
def _open_tiff(request: OpenRequest) -> Iterator[tuple[TiffFile, list[TiffPage]]]:
    """Yield the file and its top-level directories. Any exception inside the block becomes a `SlideError`."""
    try:
        check_extent(request.handle)
        with TiffFile(request.handle, offset=0) as tiff:
            if isinstance(request.path, Url) and _has_vendor_layout(tiff.pages.first):
                raise SlideError(DOWNLOAD)
            pages = directories(tiff)
            if tiff.is_ndpi or tiff.is_scn or tiff.is_bif:  # OpenSlide did not recognise it.
                kind = "Hamamatsu NDPI" if tiff.is_ndpi else "Leica SCN" if tiff.is_scn else "Ventana BIF"
                raise SlideError(f"this {kind} file is truncated or of an unsupported kind; {CHECK_OR_CONVERT}")
            yield tiff, pages
    except SlideError:
        raise
    except Exception as error:  # tifffile reports a damaged directory with almost any type.
        raise SlideError(f"the TIFF is truncated or damaged ({one_line(error)}); download or copy it again") from error


def _has_vendor_layout(first: TiffPage) -> bool:
    """Whether it is from Hamamatsu, Leica, Ventana or Trestle. OpenSlide cannot be asked about a URL."""
    is_ventana = first.is_bif or "iScan" in str(first.tags.valueof("XMP"))
    return first.is_ndpi or first.is_scn or is_ventana or first.software.startswith("MedScan")


def _needs_own_reader(tiff: TiffFile, image: TiffImage) -> bool:
    """OpenSlide and cuCIM know nothing of scenes, of channels, or of the way Bio-Formats tags colour."""
    page = image.pages[0]
    codec = INDEXED.get(page.compression)
    is_mistagged = is_from_bioformats(tiff) and (codec == "jpeg2000" or (codec == "jpeg" and page.shaped[0] > 1))
    return image.is_channels or is_mistagged or image.scene_count > 1 or (tiff.is_ome and page.index != 0)


class TiffReader(Reader):
    name = "tiff"

    def __init__(self, file: IndexedFile, tiff: TiffFile, image: TiffImage) -> None:
        base, notes = image.pages[0], list(image.notes)
        self.indexed: list[TiffLevel] = []
        for level_pages, level in channel_pyramid(tiff, image.level_candidates, image.pages):
            for page in level_pages:
                check_samples(tiff, page)
            self.indexed.append(TiffLevel(file, level_pages, level))
        choose_colour_spaces(self.indexed)
        if any(level.colour_conflict for level in self.indexed):
            notes.append("the TIFF tags and the JPEG tiles disagree on colour; following the tiles")
        self.header = Header(
            format=tiff_format(tiff),
            codec=self.indexed[0].codec,
            levels=tuple(level.level for level in self.indexed),
            pixel_sizes=image.pixel_sizes,
            objective=aperio_number(base.description, "AppMag"),
            icc_profile=base.iccprofile,
            notes=notes,
            unindexed={
                number: f"the kernels decode only colour JPEG and JPEG 2000, and this is {level.layout}"
                for number, level in enumerate(self.indexed)
                if not level.indexed_codec
            },
        )
        if image.is_channels:
            require_brightfield(self._samples())
        self._find_gaps()
        self._indexes: dict[int, TileIndex] = {}

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        indexed = self.indexed[level]
        stored = indexed.read(tiles)
        return lambda position, out: indexed.decode(stored[position], out)

    def tile_index(self, level: int) -> TileIndex | None:
        stored = self.indexed[level]
        if stored.indexed_codec and level not in self._indexes:
            places = pack_places(stored.offsets[:, 0], np.where(self._unscanned[level], 0, stored.counts[:, 0]))
            places[self._distrusted[level]] = ELSEWHERE
            self._indexes[level] = TileIndex(
                stored.file, stored.indexed_codec, places, stored.jpeg_tables, stored.is_ycbcr
            )
        return self._indexes.get(level)

    def unscanned(self, level: int, tiles: Indices) -> BoolArray:
        return self._unscanned[level][tiles]

    def distrusted(self, level: int, tiles: Indices) -> BoolArray:
        return self._distrusted[level][tiles]

    def _samples(self) -> Iterator[Pixels]:
        """A few tiles from all over the coarsest level."""
        stored = self.indexed[-1]
        tiles = evenly_sampled(np.flatnonzero(~stored.missing))
        for tile, planes in zip(tiles, stored.read(tiles), strict=True):
            _, _, width, height = stored.level.tile_box(tile)
            with suppress(DamagedTileError):
                yield stored.decode(planes)[:height, :width]

    def _find_gaps(self) -> None:
        self._unscanned, self._distrusted = [self.indexed[0].missing], [np.zeros_like(self.indexed[0].missing)]
        for finer, coarser in zip(self.indexed, self.indexed[1:], strict=False):
            suspect = coarser.missing
            if self.header.format == "aperio":
                # Aperio's encoder leaves scrambled pixels in the tiles above one that it lost.
                suspect = suspect | _covering(self._unscanned[-1] | self._distrusted[-1], finer.level, coarser.level)
            has_pixels = _covering(~self._unscanned[-1], finer.level, coarser.level) if suspect.any() else suspect
            self._unscanned.append(suspect & ~has_pixels)
            self._distrusted.append(suspect & has_pixels)


def _covering(marked: BoolArray, finer: Level, coarser: Level) -> BoolArray:
    """The coarser level's tiles that overlap a marked tile of the finer level."""
    scale = finer.downsample / coarser.downsample

    def overlaps(fine_count: int, fine_side: int, coarse_count: int, coarse_side: int) -> list[slice]:
        fine, coarse = np.arange(fine_count + 1) * fine_side * scale, np.arange(coarse_count + 1) * coarse_side
        return list(map(slice, fine[1:].searchsorted(coarse[:-1], "right"), fine[:-1].searchsorted(coarse[1:])))

    grid = marked.reshape(finer.rows, finer.columns)
    rows = overlaps(finer.rows, finer.tile_height, coarser.rows, coarser.tile_height)
    columns = overlaps(finer.columns, finer.tile_width, coarser.columns, coarser.tile_width)
    by_row = np.stack([grid[row].any(axis=0) for row in rows])
    return np.stack([by_row[:, column].any(axis=1) for column in columns], axis=1).ravel()


class CucimReader(TiffReader):
    """Decodes with cuCIM on the CPU, because its GPU decoder gives Aperio slides wrong colours.

    The header and the unscanned tiles still come from the tile index.
    """

    name = "cucim"

    def __init__(self, file: IndexedFile, tiff: TiffFile, image: TiffImage) -> None:
        super().__init__(file, tiff, image)
        try:
            # Without a driver, cuCIM's cuFile would leave a log in the current folder.
            os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
            from cucim import CuImage

            self._image = CuImage(str(file.path))
        except ModuleNotFoundError as error:
            from ....core.gpu_support import install_extra

            raise SlideError(f"cuCIM is not installed; use --reader auto or, {install_extra()}") from error
        except (ImportError, RuntimeError, ValueError) as error:
            raise SlideError(f"cuCIM cannot open it ({one_line(error)}); use --reader auto") from error
        resolutions = self._image.resolutions
        self._levels = {
            tuple(size): (number, downsample)
            for number, (size, downsample) in enumerate(
                zip(resolutions["level_dimensions"], resolutions["level_downsamples"], strict=True)
            )
        }
        if any(level.colour_conflict for level in self.indexed):
            raise SlideError("cuCIM would follow a colour tag that the tiles contradict; use --reader auto")

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        geometry, indexed = self.header.levels[level], self.indexed[level]
        if (geometry.width, geometry.height) not in self._levels:
            return super().decoder(level, tiles)
        number, downsample = self._levels[geometry.width, geometry.height]
        stored = indexed.read(tiles) if indexed.is_colour_jpeg else []

        def decode(position: int, _out: Pixels) -> Pixels:
            if stored:
                # cuCIM returns made-up pixels for a JPEG tile that has lost either end.
                data = bytes(stored[position][0]).rstrip(b"\0")
                if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
                    raise DamagedTileError("incomplete JPEG stream")
            x, y, width, height = geometry.tile_box(tiles[position])
            # cuCIM divides by its own downsample and rounds down: aim at the middle of the pixel.
            location = [math.floor((value + 0.5) * downsample) for value in (x, y)]
            try:
                return np.asarray(self._image.read_region(location, (width, height), number))
            except (RuntimeError, ValueError) as error:
                raise DamagedTileError(one_line(error)) from error

        return decode

    def tile_index(self, level: int) -> None:
        return None

    def close(self) -> None:
        self._image.close()


class StripReader(FlatReader):
    """libvips is not used here, because it would miss a wrong checksum and take YCbCr for RGB."""

    name = "tiff"

    def __init__(self, file: IndexedFile, image: TiffImage) -> None:
        page = image.pages[0]
        width, height, rows = page.imagewidth, page.imagelength, min(page.rowsperstrip, page.imagelength)
        super().__init__(flat_header("flat-tiff", width, height, image.pixel_sizes, page.iccprofile))
        if page.compression != COMPRESSION.NONE:
            limits.WHOLE_PIXELS.check(width * rows, "a compressed strip")
        self._strips = TiffLevel(file, image.pages, Level(width, height, 1.0, width, rows))
        choose_colour_spaces([self._strips])
        self._row_bytes, self.header.codec = width * page.shaped[-1], self._strips.codec
        self.header.notes += image.notes
        if image.is_channels:
            require_brightfield(self._samples())

    def content_sample(self) -> bytes:
        digest, has_detail = hashlib.sha256(), False
        with suppress(SlideError):
            for band in self._samples():
                digest.update(band.tobytes())
                has_detail = has_detail or bool((band != band[0, 0]).any())
        return digest.digest() if has_detail else b""

    def _samples(self) -> Iterator[Pixels]:
        """A few bands from all over the image."""
        strips, level = self._strips, self._strips.level
        if strips.compression == COMPRESSION.NONE:
            for y in evenly_sampled(np.arange(0, level.height, BAND_ROWS)).tolist():
                yield next(self._sliced(*divmod(y, level.tile_height)))
        else:
            chosen = evenly_sampled(np.arange(level.rows))
            yield from map(self._decoded, chosen.tolist(), strips.read(chosen))

    def _bands(self) -> Iterator[Pixels]:
        level = self._strips.level
        if self._strips.compression == COMPRESSION.NONE and level.tile_height > BAND_ROWS:
            for strip in range(level.rows):
                yield from self._sliced(strip)
            return
        together = -(-BAND_ROWS // level.tile_height)
        for first in range(0, level.rows, together):
            strips = np.arange(first, min(first + together, level.rows))
            parts = list(map(self._decoded, strips.tolist(), self._strips.read(strips)))
            yield np.concatenate(parts) if together > 1 else parts[0]

    def _decoded(self, strip: int, planes: list[memoryview]) -> Pixels:
        _, y, width, rows = self._strips.level.tile_box(strip)
        if self._strips.missing[strip]:
            return np.full((rows, width, 3), WHITE, np.uint8)
        try:
            pixels = self._strips.decode(planes, segment=strip)[:rows]
        except DamagedTileError as error:
            raise damaged(f"at row {y}, {error}") from error
        if pixels.shape != (rows, width, 3):
            raise damaged(f"the strip at row {y} is too small")
        return pixels

    def _sliced(self, strip: int, first_row: int = 0) -> Iterator[Pixels]:
        """An uncompressed strip, which is often the whole image."""
        from ....storage.byte_ranges import read_ranges

        strips, (_, y, width, height) = self._strips, self._strips.level.tile_box(strip)
        if not strips.missing[strip] and strips.counts[strip].min() < height * self._row_bytes:
            raise damaged(f"the strip at row {y} is too small")
        for top in range(first_row, height, BAND_ROWS):
            rows, offsets = min(BAND_ROWS, height - top), strips.offsets[strip] + top * self._row_bytes
            if strips.missing[strip]:
                yield np.full((rows, width, 3), WHITE, np.uint8)
                continue
            buffer, starts = read_ranges(strips.file, offsets, np.full_like(offsets, size := rows * self._row_bytes))
            yield strips.to_rgb(np.dstack([buffer[at : at + size].reshape(rows, width, -1) for at in starts]))
