"""Reads a DICOM slide, which is a series with one file for each level, through a tile index."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, BinaryIO, Literal

import numpy as np
from pydicom import Dataset, uid
from tifffile import TiffFile

from ....core.arrays import BoolArray, Indices
from ....core.errors import SlideError, one_line
from ....core.parsing import parse_number
from ....storage.indexed_file import IndexedFile
from ....storage.urls import Location, Url
from ...reader import (
    UNSCANNED,
    Codec,
    Decoder,
    Header,
    Level,
    OpenRequest,
    PixelSize,
    Reader,
    TileIndex,
    pack_places,
)
from ..headers import check_search, opened, opened_as_is, prefetch, read_at, read_each
from ..indexed import IndexedReader, UnknownLayoutError, probes, read_places, unwrapped
from ..openslide import OpenSlideReader
from ..tiff.pyramid import check_extent
from ..unsupported import CONVERT
from .remote import map_together
from .series import is_idc_instance, listed_instances, named_instances, read_header, series_files, series_in, series_of

FrameCodec = Codec | Literal["jpegls"]

# The per-frame groups come next, and pydicom would make a dozen objects of each frame's.
_SHARED_GROUPS = 0x5200_9229
_CODECS: dict[str, FrameCodec] = {
    uid.JPEGBaseline8Bit: "jpeg",
    uid.JPEG2000Lossless: "jpeg2000",
    uid.JPEG2000: "jpeg2000",
    uid.JPEGLSLossless: "jpegls",
    uid.JPEGLSNearLossless: "jpegls",
}
# Uncompressed frames are read by OpenSlide.
_TRANSFER_SYNTAXES = {*_CODECS, uid.ExplicitVRLittleEndian}
_SOP_CLASS = 0x0008_0016
_COLOUR_MODELS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
_SAMPLE_FORMAT = {"SamplesPerPixel": 3, "BitsAllocated": 8, "BitsStored": 8, "PixelRepresentation": 0}


@dataclass(frozen=True)
class Instance:
    """A level of the slide, or one plane or part of a level."""

    file: IndexedFile
    uid: str
    number: int
    grid: Level
    """The level's size and frames. Its downsample is always 1."""
    frames: int
    focal_planes: int
    optical_paths: int
    codec: FrameCodec | None
    colour_model: str
    unsupported: str
    """What no reader can decode, if anything."""
    unindexed: str
    """Why the frames are left to OpenSlide, if they are."""
    header_end: int
    is_tiled_full: bool
    tiff_directory: int
    """Where the first TIFF directory is, in a file that is also a TIFF. Otherwise it is 0."""
    holds_last_frame: bool
    """Whether the end of the frames was seen. Otherwise the file has a trailer or is truncated."""
    pixel_sizes: list[PixelSize]
    objective: float | None
    icc_profile: bytes | None


def damaged(path: Location, cause: str) -> SlideError:
    return SlideError(f"the DICOM file {path.name} is truncated or damaged ({cause}); download or copy it again")


def _other_series(url: Url) -> SlideError:
    return SlideError(f"{url.folder} holds several DICOM series; give each its own folder, or download them")


def not_a_slide(path: Location, handle: BinaryIO) -> SlideError:
    """The error for a DICOM file that is not a whole-slide image."""
    with suppress(Exception):
        header = read_header(handle, _SOP_CLASS)[0]
        if (kind := header.SOPClassUID) != uid.VLWholeSlideMicroscopyImageStorage:
            return SlideError(
                f"this DICOM file is not a whole-slide image but {kind.name}, which is not supported; "
                "move it out of the folder, or export it as a TIFF"
            )
    return damaged(path, "its header is incomplete")


def read_level(source: Location | IndexedFile, series: str) -> Instance | None:
    """Read a file's header. Returns None for a label, an overview or anything else but a level of this series."""
    path = source.path if isinstance(source, IndexedFile) else source
    try:
        with opened_as_is(source) as (file, handle):
            last_item = max(0, file.size - len(END_OF_ITEMS))
            prefetch(handle, [(0, min(_FIRST_READ, file.size)), (last_item, file.size)])
            if (found := series_in(handle)) != series:
                # The listing took it for a part of this series by its name, so nothing else would report it.
                if isinstance(path, Url) and is_idc_instance(path):
                    raise _other_series(path) if found else damaged(path, "it names no series")
                return None
            header, end = read_header(handle, _SHARED_GROUPS)
            if not _is_slide(header) or header.ImageType[2].strip() != "VOLUME":
                return None
            # In a file that is also a TIFF, the directory follows the frames.
            directory = _tiff_directory(read_at(handle, 0, 16))
            is_whole = end < directory < file.size or read_at(handle, last_item, len(END_OF_ITEMS)) == END_OF_ITEMS
            return _describe(file, header, end, directory, is_whole)
    except SlideError:
        raise
    except Exception as error:  # pydicom parses a value when it is asked for, and fails with almost any type
        raise damaged(path, one_line(error)) from error


def _is_slide(header: Dataset) -> bool:
    return bool(header.file_meta.MediaStorageSOPClassUID == uid.VLWholeSlideMicroscopyImageStorage)


def _tiff_directory(preamble: bytes) -> int:
    """A file that is both DICOM and TIFF has the TIFF header in DICOM's preamble."""
    return int.from_bytes({b"II*\0": preamble[4:8], b"II+\0": preamble[8:16]}.get(preamble[:4], b""), "little")


def _describe(file: IndexedFile, header: Dataset, end: int, tiff_directory: int, holds_last_frame: bool) -> Instance:
    width, height = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
    grid = Level(width, height, 1.0, int(header.Columns), int(header.Rows))
    frames = int(header.get("NumberOfFrames", 1))
    if min(width, height, grid.tile_width, grid.tile_height, frames) < 1:
        raise ValueError("its size is absurd")
    grid.check_limits()
    optical_path = _first(header, "OpticalPathSequence")
    measures = _first(_first(header, "SharedFunctionalGroupsSequence"), "PixelMeasuresSequence")
    codec, profile = _CODECS.get(header.file_meta.TransferSyntaxUID), optical_path.get("ICCProfile")
    return Instance(
        file=file,
        uid=str(header.get("SOPInstanceUID")),
        number=int(next(iter(_numbers(header, "InstanceNumber")), 0)),
        grid=grid,
        frames=frames,
        focal_planes=int(header.get("TotalPixelMatrixFocalPlanes") or 1),
        optical_paths=int(header.get("NumberOfOpticalPaths") or 1),
        codec=codec,
        colour_model=str(header.PhotometricInterpretation),
        unsupported=_why_unsupported(header),
        unindexed=_why_unindexed(header, codec),
        header_end=end,
        is_tiled_full=header.get("DimensionOrganizationType") == "TILED_FULL",
        tiff_directory=tiff_directory,
        holds_last_frame=holds_last_frame,
        pixel_sizes=_pixel_sizes(_numbers(measures, "PixelSpacing")),
        objective=next(iter(_numbers(optical_path, "ObjectiveLensPower")), None),
        icc_profile=profile if profile and isinstance(profile, bytes) else None,
    )


def _why_unsupported(header: Dataset) -> str:
    if (syntax := header.file_meta.TransferSyntaxUID) not in _TRANSFER_SYNTAXES:
        return f"the codec {syntax.name}"
    bits, model = int(header.BitsAllocated), str(header.PhotometricInterpretation)
    return f"{bits}-bit {model} samples" if bits != 8 or int(header.SamplesPerPixel) != 3 else ""


def _why_unindexed(header: Dataset, codec: FrameCodec | None) -> str:
    if header.get("ConcatenationUID"):
        return "its frames are split over several files"
    if not codec:
        return "its frames are neither baseline JPEG nor JPEG 2000"
    is_8_bit = all(header.get(name) == value for name, value in _SAMPLE_FORMAT.items())
    if not is_8_bit or header.PhotometricInterpretation not in _COLOUR_MODELS:
        return "its samples are not 8-bit colour"
    return ""


def _pixel_sizes(spacing: list[float]) -> list[PixelSize]:
    """DICOM gives millimetres, the spacing of rows first."""
    return [PixelSize(1000 * spacing[1], 1000 * spacing[0], "dicom metadata")] if len(spacing) == 2 else []


def _first(dataset: Dataset, sequence: str) -> Dataset:
    return next(iter(dataset.get(sequence) or ()), Dataset())


def _numbers(dataset: Dataset, name: str) -> list[float]:
    """Parse the element's text here, because pydicom would fail the slide for an invalid optional number."""
    text: Any = dataset.get_item(name).value if name in dataset else None
    parts = text.decode("latin-1").rstrip("\0").split("\\") if isinstance(text, bytes) else []
    return [number for number in map(parse_number, parts) if number is not None]


ITEM, END_OF_ITEMS = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0\0\0\0\0"
EXTENDED_OFFSETS = b"\xe0\x7f\x01\x00OV\0\0"

_ITEM_HEADER = 8
_EMPTY_TABLE_BYTES, _WALK_BYTES = 20, 1 << 23
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00O[BW]\0\0\xff\xff\xff\xff" + ITEM + rb"(.{4})", re.DOTALL)
_POSITION = re.compile(rb"\x48\x00\x1e\x02SL\x04\x00(.{4})\x48\x00\x1f\x02SL\x04\x00(.{4})", re.DOTALL)
_Z_OFFSET = re.compile(rb"\x40\x00\x4a\x07DS.\x00 *([-+.\deE]*)", re.DOTALL)
_OPTICAL_PATH = re.compile(rb"\x48\x00\x06\x01SH.\x00([ -~]*)", re.DOTALL)
_FIRST_READ, _MOST_PER_FRAME, _MOST_BESIDES, _MOST_IN_ALL = 1 << 16, 4096, 1 << 24, 1 << 29
_CODING_STYLE, _JPEG2000_HEAD = re.compile(rb"\xff\x52\x00.{5}(.)", re.DOTALL), 4096


def index_frames(instance: Instance) -> tuple[Indices, bool]:
    """Return `TileIndex.places` and whether the frames are YCbCr, or raise `UnknownLayoutError`.

    The few elements between the header and the pixels are found by their bytes, which the transfer syntax fixes.
    Parsing the groups of 100,000 frames would take minutes.
    """
    with opened(instance.file) as handle:
        bounds, groups = _bounds_from_tiff(instance, handle), b""
        if bounds is None or not instance.is_tiled_full:
            groups, table_at, table_bytes = _read_to_pixels(instance, handle)
            first_item = table_at + table_bytes
            if bounds is None or bounds[0] != first_item:
                listed = _listed_offsets(instance, handle, groups, table_at, table_bytes)
                bounds = None if listed is None else _checked_bounds(instance, first_item + listed)
            if bounds is None:
                bounds = _walked_bounds(instance, handle, first_item)
        offsets, counts = bounds[:-1] + _ITEM_HEADER, np.diff(bounds) - _ITEM_HEADER
        is_ycbcr = _is_ycbcr(instance, int(offsets[counts.argmax()]))
    tiles, frames = _frames_of_tiles(instance, groups)
    places = np.full(instance.grid.columns * instance.grid.rows, UNSCANNED)
    places[tiles] = pack_places(offsets[frames], counts[frames])
    return places, is_ycbcr


def _bounds_from_tiff(instance: Instance, handle: BinaryIO) -> Indices | None:
    """`_checked_bounds` from the TIFF directory, for a file such as the Imaging Data Commons' that has no table."""
    size, at = instance.file.size, instance.tiff_directory
    if not 0 < at < size:
        return None
    # An offset and a length of each frame usually follow the directory.
    prefetch(handle, [(0, 16), (at, min(at + 16 * instance.frames + _FIRST_READ, size))])
    try:
        check_extent(handle)
        with TiffFile(handle, offset=0) as tiff:
            page = tiff.pages.first
            offsets, counts = np.array([page.dataoffsets, page.databytecounts], np.int64)
    except Exception:  # The DICOM part may be intact. A fault of the storage is raised when `handle` is closed.
        return None
    order = np.argsort(offsets)
    items, counts = offsets[order] - _ITEM_HEADER, counts[order]
    if len(items) != instance.frames or items[0] < instance.header_end + _EMPTY_TABLE_BYTES:
        return None
    # Each frame must end where the next one's item begins, but for the padding to an even length.
    if not np.isin(np.diff(items) - _ITEM_HEADER - counts[:-1], (0, 1)).all():
        return None
    before = _PIXEL_DATA.fullmatch(read_each(instance.file, [items[0] - _EMPTY_TABLE_BYTES], _EMPTY_TABLE_BYTES)[0])
    return _checked_bounds(instance, items) if before and not any(before[1]) else None


def _read_to_pixels(instance: Instance, handle: BinaryIO) -> tuple[bytes, int, int]:
    """What lies between the header and the pixels, then the place and length of the basic offset table."""
    most = min(_MOST_PER_FRAME * instance.frames + _MOST_BESIDES, _MOST_IN_ALL)
    data = read_at(handle, instance.header_end, _FIRST_READ)
    while not (found := _PIXEL_DATA.search(data)):
        # A frame's groups take at least 128 bytes, so a long run of them needs only a few reads.
        count = max(len(data), min(128 * instance.frames, most))
        if len(data) >= most or not (more := handle.read(count)):
            raise damaged(instance.file.path, "it has no pixel data")
        data += more
    return data[: found.start()], instance.header_end + found.end(), int.from_bytes(found[1], "little")


def _listed_offsets(
    instance: Instance, handle: BinaryIO, groups: bytes, table_at: int, table_bytes: int
) -> Indices | None:
    """The offset of each frame's item from the first item, from the extended table or else the basic one."""
    frames = instance.frames
    _, _, extended = groups.partition(EXTENDED_OFFSETS + struct.pack("<I", 8 * frames % (1 << 32)))
    if len(extended) >= 8 * frames:
        return np.frombuffer(extended, "<i8", frames).clip(0, instance.file.size)
    if table_bytes == 4 * frames and table_at + table_bytes <= instance.file.size:
        return unwrapped(np.frombuffer(read_at(handle, table_at, table_bytes), "<u4").astype(np.int64))
    return None


def _checked_bounds(instance: Instance, items: Indices) -> Indices | None:
    """Where the frames' items start and the last ends, or None if the table's offsets disagree with the file."""
    if (np.diff(items, append=instance.file.size) < _ITEM_HEADER).any():
        return None
    # If any frame is split into fragments, the longest is. The last frame is always among the probes.
    checked = [int(np.diff(items, append=items[-1]).argmax()), *probes(len(items))]
    starts = items[checked].tolist()
    ends = list(map(_item_end, starts, read_each(instance.file, starts, _ITEM_HEADER)))
    bounds = np.append(items, ends[-1] or 0)
    if ends != bounds[np.add(checked, 1)].tolist():
        return None
    return bounds if read_each(instance.file, [int(bounds[-1])], len(END_OF_ITEMS)) == [END_OF_ITEMS] else None


def _walked_bounds(instance: Instance, handle: BinaryIO, first_item: int) -> Indices:
    file, bounds = instance.file, [first_item]
    check_search(file, file.size - first_item, f"{file.path.name} has no table of its frames")
    header_at = _block_reader(file) if isinstance(file.path, Url) else partial(read_at, handle, count=_ITEM_HEADER)
    while (end := _item_end(bounds[-1], header_at(bounds[-1]))) and end <= file.size:
        bounds.append(end)
        if len(bounds) > instance.frames + 1:
            raise UnknownLayoutError("its frames are split into fragments")
    if len(bounds) <= instance.frames:
        raise damaged(instance.file.path, f"it has {len(bounds) - 1} of its {instance.frames} frames")
    return np.array(bounds)


def _block_reader(file: IndexedFile) -> Callable[[int], bytes]:
    """Reads the headers of consecutive items from large blocks, because a request for each would take too long."""

    @lru_cache(1)
    def block(number: int) -> bytes:
        return read_each(file, [number * _WALK_BYTES], _WALK_BYTES + _ITEM_HEADER)[0]

    return lambda at: block(at // _WALK_BYTES)[at % _WALK_BYTES : at % _WALK_BYTES + _ITEM_HEADER]


def _item_end(at: int, header: bytes) -> int | None:
    return at + _ITEM_HEADER + int.from_bytes(header[4:], "little") if header.startswith(ITEM) else None


def _frames_of_tiles(instance: Instance, groups: bytes) -> tuple[Indices, Indices]:
    """The tiles that the first plane has, and their frames."""
    grid, stated = instance.grid, _POSITION.findall(groups)
    if not stated and instance.frames >= grid.columns * grid.rows:
        # Full tiling runs through a plane in row order before the next plane or optical path.
        return np.arange(grid.columns * grid.rows), np.arange(grid.columns * grid.rows)
    if len(stated) != instance.frames:
        raise damaged(instance.file.path, "its frames neither fill it nor all have a position")
    corners = np.frombuffer(b"".join(map(b"".join, stated)), "<i4").reshape(-1, 2).astype(np.int64) - 1
    cells, remainders = np.divmod(corners, (grid.tile_width, grid.tile_height))
    if remainders.any():
        raise UnknownLayoutError("its frames do not lie on a grid")
    wanted = ((cells >= 0) & (cells < (grid.columns, grid.rows))).all(axis=1)
    for element, kinds in ((_OPTICAL_PATH, instance.optical_paths), (_Z_OFFSET, instance.focal_planes)):
        if kinds > 1:
            wanted &= _in_first_plane(element.findall(groups), kinds, instance.frames)
    frames = np.flatnonzero(wanted)
    tiles, firsts = np.unique(cells[frames, 1] * grid.columns + cells[frames, 0], return_index=True)
    return tiles, frames[firsts]


def _in_first_plane(values: list[bytes], kinds: int, frames: int) -> BoolArray:
    """More values than planes mean that the focus follows the tissue: then each tile's first frame serves."""
    if len(values) != frames or len(set(values)) > kinds:
        return np.ones(frames, bool)
    return np.array([value == values[0] for value in values])


def _is_ycbcr(instance: Instance, frame_at: int) -> bool:
    """A JPEG 2000 stream that names a colour transform undoes it by itself."""
    head = read_each(instance.file, [frame_at], _JPEG2000_HEAD)[0] if instance.codec == "jpeg2000" else b""
    style = _CODING_STYLE.search(head)
    return instance.colour_model != "RGB" and not (style and style[1] != b"\0")


def open_reader(request: OpenRequest) -> Reader:
    """Open the slide from any file of its series."""
    path, by_size = request.path, defaultdict(list)
    for instance in _levels_of_series(request):
        by_size[instance.grid.width, instance.grid.height].append(instance)
    if not by_size:
        raise SlideError("this DICOM series has no image of the tissue; put all of its files in one folder")
    # Files of one size are copies of each other, or focal planes or optical paths.
    alike = [sorted(by_size[size], key=lambda instance: instance.number) for size in sorted(by_size, reverse=True)]
    base = alike[0][0]
    if base.unsupported:
        raise SlideError(f"DICOM slides with {base.unsupported} are not supported; {CONVERT}")
    has_openslide = not isinstance(path, Url) and base.codec != "jpegls"
    if base.unindexed and not has_openslide:
        if base.codec == "jpegls":
            raise SlideError(f"this JPEG-LS slide is not supported, because {base.unindexed}; {CONVERT}")
        raise SlideError(f"this DICOM slide is not read by URL, because {base.unindexed}; download this slide")
    # The finer levels can stand in for a coarser one that this reader does not decode.
    alike = [
        instances
        for instances in alike
        if not instances[0].unsupported
        and (has_openslide or not instances[0].unindexed)
        and (instances[0].codec != "jpegls" or base.codec == "jpegls")
    ]
    if not all(_has_same_shape(base.grid, instances[0].grid) for instances in alike):
        raise SlideError(
            "a DICOM series with several scanned regions is not supported; give each region its own folder"
        )
    if base.unindexed:
        return OpenSlideReader(request.local_path, base.unindexed)
    planes = len({instance.uid for instance in alike[0]}) * base.focal_planes * base.optical_paths
    reader = (JpegLsReader if base.codec == "jpegls" else DicomReader)(path, [each[0] for each in alike], planes)
    if isinstance(path, Url) and not path.can_list and len(path.parts) < 2:
        reader.header.notes.append("reading one DICOM instance; list the URLs of all of them to read every level")
    return reader


def _levels_of_series(request: OpenRequest) -> list[Instance]:
    path = request.path
    if request.vendor is None or (isinstance(path, Url) and not _starts_as_slide(request.handle)):
        raise not_a_slide(path, request.handle)
    if (series := series_in(request.handle)) is None:
        raise damaged(path, "it names no series")
    if not isinstance(path, Url):
        return [each for file in series_files(path) if series_of(file) == series and (each := read_level(file, series))]
    sources: list[Location | IndexedFile] = [*named_instances(path)] or [request.file]
    if path.can_list and not path.parts:
        sources += [file for file in listed_instances(path.folder) if file.path.name != path.name]
    found = [each for each in map_together(partial(read_level, series=series), sources) if each]
    return sorted(found, key=lambda instance: instance.file.path.name)


def _starts_as_slide(handle: BinaryIO) -> bool:
    with suppress(Exception):
        return _is_slide(read_header(handle, _SOP_CLASS)[0])
    return False


class DicomReader(IndexedReader):
    def __init__(self, path: Location, instances: list[Instance], planes: int) -> None:
        self._instances, base = instances, instances[0]
        header = Header(
            format="dicom",
            codec=base.codec or "",
            levels=tuple(_reduced(base.grid, instance.grid) for instance in instances),
            pixel_sizes=base.pixel_sizes,
            objective=base.objective,
            icc_profile=base.icc_profile,
            notes=[f"reading the first of {planes} planes"] if planes > 1 else [],
            unindexed={level: instance.unindexed for level, instance in enumerate(instances) if instance.unindexed},
        )
        codecs = {level: each.codec for level, each in enumerate(instances) if each.codec and each.codec != "jpegls"}
        super().__init__(path, header, codecs)
        for level, instance in enumerate(instances):
            if not instance.unindexed and not instance.holds_last_frame:
                self._check_frames(level)

    def _check_frames(self, level: int) -> None:
        """Index the level, so that a truncated file fails now."""
        self.tile_index(level)

    def _make_index(self, level: int) -> TileIndex:
        places, is_ycbcr = index_frames(self._instances[level])
        return TileIndex(self._instances[level].file, self._codecs[level], places, b"", is_ycbcr)


class JpegLsReader(DicomReader):
    """Neither the kernels nor OpenSlide decode JPEG-LS, so those levels have no `TileIndex`."""

    name = "cpu-jpegls"

    def __init__(self, path: Location, instances: list[Instance], planes: int) -> None:
        self._frames: dict[int, tuple[Indices, bool]] = {}
        super().__init__(path, instances, planes)
        own = [level for level in range(len(instances)) if level not in self._codecs]
        self.header.unindexed |= dict.fromkeys(own, "the kernels do not decode JPEG-LS")

    def unscanned(self, level: int, tiles: Indices) -> BoolArray:
        if level in self._codecs:
            return super().unscanned(level, tiles)
        return np.equal(self._frames_of(level)[0][tiles], UNSCANNED)

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        from ...decoding.jpegls import decode_tile

        if level in self._codecs:
            return super().decoder(level, tiles)
        (places, is_ycbcr), instance = self._frames_of(level), self._instances[level]
        # A frame that is too long for the index is read as empty, and so counts as damaged.
        stored = read_places(instance.file, places[tiles].clip(UNSCANNED))
        return lambda position, _: decode_tile(stored(position), is_ycbcr, instance.grid.tile_shape[:2])

    def _check_frames(self, level: int) -> None:
        self.unscanned(level, np.empty(0, np.int64))

    def _frames_of(self, level: int) -> tuple[Indices, bool]:
        if level not in self._frames:
            try:
                self._frames[level] = index_frames(self._instances[level])
            except UnknownLayoutError as reason:
                raise SlideError(f"this JPEG-LS slide is not supported, because {reason}; {CONVERT}") from None
        return self._frames[level]


def _has_same_shape(base: Level, level: Level) -> bool:
    """Whether one reduction explains both sides of `level`, which may have been padded to whole frames."""
    least = max(base.width / (level.width + 1), base.height / (level.height + 1))
    most = min(
        base.width / max(1e-9, level.width - level.tile_width),
        base.height / max(1e-9, level.height - level.tile_height),
    )
    # The base may be padded too.
    return least <= most * (1 + max(base.tile_width / base.width, base.tile_height / base.height))


def _reduced(base: Level, level: Level) -> Level:
    """Give the level OpenSlide's downsample, so that tiles lie in the same places with either reader."""
    return replace(level, downsample=(base.width / level.width + base.height / level.height) / 2)
