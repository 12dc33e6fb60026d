"""The directories of a TIFF: whether they are whole and within limits, and which are the levels of an image."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFile, TiffPage, TiffPages

from ....core import limits
from ....core.errors import SlideError
from ....storage.indexed_file import TRUNCATED
from ...reader import Codec, Level
from ..headers import directory_spans, prefetch
from ..unsupported import CONVERT, refuse_turned
from .metadata import is_from_bioformats, philips_level_spacings, qptiff_field

# Bio-Formats writes this number for lossy JPEG 2000. Other writers disagree on what it means.
_LOSSY_JPEG2000 = 33004

INDEXED: dict[int, Codec] = {
    COMPRESSION.JPEG: "jpeg",
    **dict.fromkeys((COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000), "jpeg2000"),
    _LOSSY_JPEG2000: "jpeg2000",
}

_NOT_A_LEVEL = re.compile(r"\b(label|macro|thumbnail)\b", re.IGNORECASE)
_MASK_OR_MACRO = 4 | 8
_COLOUR_MODELS = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR}
# Image editors write these. In tiles they would be a mask's.
_FLAT_COLOUR_MODELS = _COLOUR_MODELS | {PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED}
# Writers disagree on what these mean.
_AMBIGUOUS_CODECS = {_LOSSY_JPEG2000, 33007}


def directories(tiff: TiffFile) -> list[TiffPage]:
    """The top-level directories, once it is clear that the file holds all that they point to."""
    pages, seen, file = list[TiffPage](), set(), tiff.filehandle
    for page in tiff.pages:
        if page.offset in seen:  # tifffile would follow the loop for ever
            return pages
        seen.add(page.offset)
        pages.append(page.aspage())
    if not pages or tiff.pages.next_page_offset is None:
        raise SlideError(TRUNCATED)
    file.seek(tiff.pages.next_page_offset)
    link = file.read(tiff.tiff.offsetsize)
    if len(link) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, link)[0] >= file.size:
        raise SlideError(TRUNCATED)
    return pages


def base_directory(pages: list[TiffPage]) -> TiffPage:
    """The largest image; of several focal planes, the first."""
    return max(
        pages, key=lambda page: (page is pages[0] or not is_associated(page), page.imagewidth * page.imagelength)
    )


def same_size_pages(pages: list[TiffPage], page: TiffPage) -> list[TiffPage]:
    """`page` with its other channels or focal planes, in the order of the file."""
    return [each for each in pages if each is page or (each.shape == page.shape and not is_associated(each))]


def check_samples(tiff: TiffFile, page: TiffPage) -> None:
    """Refuse by name what is not upright 8-bit grey or colour in a codec that we know."""
    if page.bitspersample != 8 or page.sampleformat != 1:
        raise SlideError(f"{page.bitspersample}-bit {page.dtype} samples are not supported; {CONVERT}")
    if page.photometric not in (_COLOUR_MODELS if page.is_tiled else _FLAT_COLOUR_MODELS):
        raise SlideError(f"the colour model {_name(page.photometric)} is not supported; {CONVERT}")
    is_known = page.compression == _LOSSY_JPEG2000 and is_from_bioformats(tiff)
    if not is_known and (page.compression in _AMBIGUOUS_CODECS or page.compression not in TIFF.DECOMPRESSORS):
        raise SlideError(f"TIFF compression {int(page.compression)} is not supported; {CONVERT}")
    if page.compression == COMPRESSION.OJPEG:
        raise SlideError(f"old-style JPEG (TIFF compression 6) is not supported; {CONVERT}")
    if page.photometric == PHOTOMETRIC.YCBCR and page.is_subsampled and page.compression not in INDEXED:
        raise SlideError(f"subsampled YCbCr is supported only in JPEG and JPEG 2000; {CONVERT}")
    if page.imagedepth > 1:
        raise SlideError(f"a volume in one TIFF page (ImageDepth {page.imagedepth}) is not supported; {CONVERT}")
    refuse_turned(page.tags.valueof("Orientation", 1), "TIFF")


def channel_pyramid(tiff: TiffFile, pages: list[TiffPage], bases: list[TiffPage]) -> list[tuple[list[TiffPage], Level]]:
    """The levels that all of `bases` have, from finest to coarsest, each with a page for every base."""
    if len(bases) == 1:
        return [([page], level) for page, level in _pyramid(tiff, pages, bases[0])]
    # Where levels are top-level pages, each level repeats the channels in the same order.
    by_shape = defaultdict(list)
    for page in pages:
        if page.samplesperpixel == 1 and not is_associated(page):
            by_shape[page.shape].append(page)
    found = []
    for base in bases:
        position = same_size_pages(pages, base).index(base)
        own = [group[position] for group in by_shape.values() if position < len(group)]
        found.append({level: page for page, level in _pyramid(tiff, own, base)})
    return [([own[level] for own in found], level) for level in found[0] if all(level in own for own in found)]


def is_level_of(base: TiffPage, page: TiffPage) -> bool:
    """Whether `page` has the shape of a reduced copy of `base`."""
    factor = max(base.imagewidth, base.imagelength) / max(page.imagewidth, page.imagelength)
    if page.is_tiled:
        return factor > 1 and _reduced(base, page) is not None
    sides = [(base.imagewidth, page.imagewidth), (base.imagelength, page.imagelength)]
    return factor > 1 and all(abs(full / factor - side) <= 2 for full, side in sides)


def _pyramid(tiff: TiffFile, pages: list[TiffPage], base: TiffPage) -> list[tuple[TiffPage, Level]]:
    if any(offset >= tiff.filehandle.size for offset in base.subifds or ()):
        raise SlideError(TRUNCATED)
    # In OME-TIFF the other top-level directories are other planes and images.
    others = [*(islice(TiffPages(base), len(base.subifds)) if base.subifds else ()), *([] if tiff.is_ome else pages)]
    tiled = [
        page
        for page in others
        if isinstance(page, TiffPage) and page is not base and page.is_tiled and not is_associated(page)
    ]

    stated = _philips_downsamples(tiff, len(tiled)) if tiff.is_philips else None
    levels = [(base, _level(base, base.imagewidth, base.imagelength, 1.0))]
    for position, page in enumerate(sorted(tiled, key=lambda page: -page.imagewidth)):
        level = _unpadded(base, page, stated[position]) if stated else _reduced(base, page)
        if level and level.downsample > levels[-1][1].downsample and min(level.width, level.height) > 0:
            levels.append((page, level))
    return levels


def _name(value: int) -> str:
    return getattr(value, "name", str(value))


def is_associated(page: TiffPage) -> bool:
    if kind := qptiff_field(page, "ImageType"):
        return kind not in ("FullResolution", "ReducedResolution")
    # OME's description is about the whole file.
    heading = "" if page.is_ome else page.description.partition("|")[0][:120]
    return bool(page.subfiletype & _MASK_OR_MACRO or _NOT_A_LEVEL.search(heading))


def _philips_downsamples(tiff: TiffFile, count: int) -> list[int]:
    spacings = philips_level_spacings(tiff.pages.first.description)
    if len(spacings) != count + 1:
        raise SlideError("the Philips metadata does not list the file's levels; export the slide again")
    return [round(spacing.mpp / spacings[0].mpp) for spacing in spacings[1:]]


def _reduced(base: TiffPage, page: TiffPage) -> Level | None:
    """`page` as a level, if its shape makes it one."""
    sides = [(base.imagewidth, page.imagewidth, page.tilewidth), (base.imagelength, page.imagelength, page.tilelength)]
    ratios = [full / side for full, side, _ in sides]
    mean = sum(ratios) / 2
    powers = [2**exponent for exponent in range(1, 16)]
    # Sides are rounded, so 4.0003 means 4.
    for whole in (*powers, max(1, round(mean))):
        if all(abs(full / whole - side) <= 1 for full, side, _ in sides):
            return _level(page, page.imagewidth, page.imagelength, whole)
    for whole in powers:
        if mean > 1 and all(-(-full // (whole * tile)) * tile == side for full, side, tile in sides):
            # A single tile fits many reductions.
            fits_one_tile = all(side == tile for _, side, tile in sides)
            return None if fits_one_tile else _unpadded(base, page, whole)
    if abs(ratios[0] - ratios[1]) <= mean * (1 / page.imagewidth + 1 / page.imagelength):
        return _level(page, page.imagewidth, page.imagelength, mean)
    return None


def _unpadded(base: TiffPage, page: TiffPage, downsample: int) -> Level:
    """A level whose stored size was rounded up to whole tiles."""
    width, height = base.imagewidth // downsample, base.imagelength // downsample
    return _level(page, min(width, page.imagewidth), min(height, page.imagelength), downsample)


def _level(page: TiffPage, width: int, height: int, downsample: float) -> Level:
    level = Level(width, height, float(downsample), page.tilewidth, page.tilelength)
    level.check_limits()
    return level


_SUB_DIRECTORIES, _TILE_OFFSETS, _ICC_PROFILE = 330, 324, 34675
_BYTES_AND_TEXT, _OFFSETS = (1, 2, 7), (4, 13, 16, 18)
_MOST_TAGS = 4096  # tifffile takes more for damage


def check_extent(file: BinaryIO, subject: object = "the slide") -> None:
    """Refuse a file that is over a limit before tifffile, which makes a Python object of every value, opens it."""
    values = text = 0
    for number, entries in enumerate(_tag_tables(file), 1):
        limits.TIFF_DIRECTORIES.check(number, subject)
        for tag, kind, count in entries:
            if tag == _TILE_OFFSETS:
                limits.SOURCE_TILES.check(count, subject)
            if kind in _BYTES_AND_TEXT:
                text += count
            else:
                values += count
        # In all, because many directories may point to one array.
        limits.TIFF_VALUES.check(values, subject)
        limits.TIFF_TEXT.check(text, subject)


def _tag_tables(file: BinaryIO) -> Iterator[list[tuple[int, int, int]]]:
    """For each directory, the tag, type and count of the entries whose values the file could hold.

    By URL, the values of the directories that were yielded are fetched together with the next directories.
    """
    size = file.seek(0, 2)

    def read(at: int, layout: str) -> tuple[int, ...]:
        length = struct.calcsize(order + layout)
        if at + length > size:
            return ()
        file.seek(at)
        return struct.unpack(order + layout, file.read(length))

    file.seek(0)
    order = ">" if file.read(2) == b"MM" else "<"
    tally, word = ("Q", "Q") if read(2, "H") == (43,) else ("H", "I")
    word_bytes = struct.calcsize(order + word)
    entry_bytes, seen = 4 + 2 * word_bytes, {0}
    waiting, values = list(read(word_bytes, word)), list[tuple[int, int]]()
    while waiting:
        current, waiting = [at for at in dict.fromkeys(waiting) if at not in seen], []
        prefetch(file, values + directory_spans(current, size))
        values = []
        for at in current:
            if not (tags := read(at, tally)) or tags[0] > _MOST_TAGS:
                continue
            seen.add(at)
            first, entries = at + struct.calcsize(order + tally), []
            table = read(first, f"HH{word}{word}" * tags[0])
            waiting += read(first + entry_bytes * tags[0], word)
            for position, (tag, kind, count, offset) in enumerate(zip(*[iter(table)] * 4, strict=True)):
                layout = TIFF.DATA_FORMATS.get(kind)
                if not layout or (length := count * struct.calcsize(order + layout)) > size:
                    continue
                entries.append((tag, kind, count))
                # Every level may repeat a large colour profile, and only the first is used.
                if word_bytes < length <= size - offset and (tag != _ICC_PROFILE or len(seen) == 2):
                    values.append((offset, offset + length))
                if tag == _SUB_DIRECTORIES and kind in _OFFSETS:
                    inline = first + (position + 1) * entry_bytes - word_bytes
                    listed = min(count, limits.TIFF_DIRECTORIES.most)
                    waiting += set(read(offset if length > word_bytes else inline, f"{listed}{layout[1]}")) - seen
            yield entries
    prefetch(file, values)
