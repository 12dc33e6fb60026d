"""Reads a DICOM slide, which is a series with one file for each level, through a tile index."""

import re
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, uid

from ....core.arrays import BoolArray, Indices
from ....core.errors import SlideError, one_line
from ....core.parsing import parse_number
from ....storage.indexed_file import IndexedFile
from ....storage.urls import Location
from ...reader import UNSCANNED, Codec, Header, Level, OpenRequest, PixelSize, Reader, TileIndex, pack_places
from ..indexed import IndexedReader, UnknownLayoutError, opened, probes, read_at, unwrapped
from ..openslide import OpenSlideReader
from ..unsupported import CONVERT
from .series import read_header, series_files, series_of

# The per-frame groups come next, and pydicom would make a dozen objects of each frame's.
_SHARED_GROUPS = 0x5200_9229
_CODECS: dict[str, Codec] = {uid.JPEGBaseline8Bit: "jpeg", uid.JPEG2000Lossless: "jpeg2000", uid.JPEG2000: "jpeg2000"}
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
    codec: Codec | None
    colour_model: str
    unsupported: str
    """What no reader can decode, if anything."""
    unindexed: str
    """Why the frames are left to OpenSlide, if they are."""
    header_end: int
    pixel_sizes: list[PixelSize]
    objective: float | None
    icc_profile: bytes | None


def damaged(path: Location, cause: str) -> SlideError:
    return SlideError(f"the DICOM file {path.name} is truncated or damaged ({cause}); download or copy it again")


def not_a_slide(path: Path) -> SlideError:
    """The error for a DICOM file that OpenSlide does not recognise."""
    with suppress(Exception):
        header = read_header(path, _SOP_CLASS)[0]
        if (kind := header.SOPClassUID) != uid.VLWholeSlideMicroscopyImageStorage:
            return SlideError(
                f"this DICOM file is not a whole-slide image but {kind.name}, which is not supported; "
                "move it out of the folder, or export it as a TIFF"
            )
    return damaged(path, "its header is incomplete")


def read_level(path: Path) -> Instance | None:
    """Read a file's header. Returns None for a label, an overview, a thumbnail or anything else but a level."""
    try:
        file = IndexedFile.of(path)
        header, end = read_header(path, _SHARED_GROUPS)
        is_slide = header.file_meta.MediaStorageSOPClassUID == uid.VLWholeSlideMicroscopyImageStorage
        return _describe(file, header, end) if is_slide and header.ImageType[2].strip() == "VOLUME" else None
    except SlideError:
        raise
    except Exception as error:  # pydicom parses a value when it is asked for, and fails with almost any type
        raise damaged(path, one_line(error)) from error


def _describe(file: IndexedFile, header: Dataset, end: int) -> Instance:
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
        pixel_sizes=_pixel_sizes(_numbers(measures, "PixelSpacing")),
        objective=next(iter(_numbers(optical_path, "ObjectiveLensPower")), None),
        icc_profile=profile if profile and isinstance(profile, bytes) else None,
    )


def _why_unsupported(header: Dataset) -> str:
    if (syntax := header.file_meta.TransferSyntaxUID) not in _TRANSFER_SYNTAXES:
        return f"the codec {syntax.name}"
    bits, model = int(header.BitsAllocated), str(header.PhotometricInterpretation)
    return f"{bits}-bit {model} samples" if bits != 8 or int(header.SamplesPerPixel) != 3 else ""


def _why_unindexed(header: Dataset, codec: Codec | None) -> str:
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
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00O[BW]\0\0\xff\xff\xff\xff" + ITEM + rb"(.{4})", re.DOTALL)
_POSITION = re.compile(rb"\x48\x00\x1e\x02SL\x04\x00(.{4})\x48\x00\x1f\x02SL\x04\x00(.{4})", re.DOTALL)
_Z_OFFSET = re.compile(rb"\x40\x00\x4a\x07DS.\x00 *([-+.\deE]*)", re.DOTALL)
_OPTICAL_PATH = re.compile(rb"\x48\x00\x06\x01SH.\x00([ -~]*)", re.DOTALL)
_FIRST_READ, _MOST_PER_FRAME, _MOST_BESIDES, _MOST_IN_ALL = 1 << 16, 4096, 1 << 24, 1 << 29
_CODING_STYLE, _JPEG2000_HEAD = re.compile(rb"\xff\x52\x00.{5}(.)", re.DOTALL), 4096


def ends_with_its_frames(instance: Instance) -> bool:
    """Whether the file ends with its last frame. Otherwise it has a trailer or is truncated."""
    with opened(instance.file) as handle:
        return read_at(handle, instance.file.size - len(END_OF_ITEMS), len(END_OF_ITEMS)) == END_OF_ITEMS


def index_frames(instance: Instance) -> TileIndex:
    """Find each frame's bytes and its tile, or raise `UnknownLayoutError`.

    The few elements between the header and the pixels are found by their bytes, which the transfer syntax fixes.
    Parsing the groups of 100,000 frames would take minutes.
    """
    assert instance.codec
    with opened(instance.file) as handle:
        groups, table_at, table_bytes = _read_to_pixels(instance, handle)
        first_item = table_at + table_bytes
        listed = _listed_offsets(instance, handle, groups, table_at, table_bytes)
        bounds = None if listed is None else _checked_bounds(instance, handle, first_item + listed)
        if bounds is None:
            bounds = _walked_bounds(instance, handle, first_item)
        offsets, counts = bounds[:-1] + _ITEM_HEADER, np.diff(bounds) - _ITEM_HEADER
        is_ycbcr = _is_ycbcr(instance, read_at(handle, int(offsets[counts.argmax()]), _JPEG2000_HEAD))
    tiles, frames = _frames_of_tiles(instance, groups)
    places = np.full(instance.grid.columns * instance.grid.rows, UNSCANNED)
    places[tiles] = pack_places(offsets[frames], counts[frames])
    return TileIndex(instance.file, instance.codec, places, b"", is_ycbcr)


def _read_to_pixels(instance: Instance, handle: BinaryIO) -> tuple[bytes, int, int]:
    """What lies between the header and the pixels, then the place and length of the basic offset table."""
    most = min(_MOST_PER_FRAME * instance.frames + _MOST_BESIDES, _MOST_IN_ALL)
    data = read_at(handle, instance.header_end, _FIRST_READ)
    while not (found := _PIXEL_DATA.search(data)):
        if len(data) >= most or not (more := handle.read(len(data))):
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


def _checked_bounds(instance: Instance, handle: BinaryIO, items: Indices) -> Indices | None:
    """Where the frames' items start and the last ends, or None if the table's offsets disagree with the file."""
    if (np.diff(items, append=instance.file.size) < _ITEM_HEADER).any():
        return None
    bounds = np.append(items, _item_end(handle, int(items[-1])) or 0)
    # If any frame is split into fragments, the longest is.
    checked = [*probes(len(items)), int(np.diff(bounds).argmax())]
    agree = all(_item_end(handle, int(bounds[frame])) == bounds[frame + 1] for frame in checked)
    return bounds if agree and read_at(handle, int(bounds[-1]), len(END_OF_ITEMS)) == END_OF_ITEMS else None


def _walked_bounds(instance: Instance, handle: BinaryIO, first_item: int) -> Indices:
    bounds = [first_item]
    while (end := _item_end(handle, bounds[-1])) and end <= instance.file.size:
        bounds.append(end)
        if len(bounds) > instance.frames + 1:
            raise UnknownLayoutError("its frames are split into fragments")
    if len(bounds) <= instance.frames:
        raise damaged(instance.file.path, f"it has {len(bounds) - 1} of its {instance.frames} frames")
    return np.array(bounds)


def _item_end(handle: BinaryIO, at: int) -> int | None:
    header = read_at(handle, at, _ITEM_HEADER)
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


def _is_ycbcr(instance: Instance, frame_head: bytes) -> bool:
    """A JPEG 2000 stream that names a colour transform undoes it by itself."""
    style = _CODING_STYLE.search(frame_head) if instance.codec == "jpeg2000" else None
    return instance.colour_model != "RGB" and not (style and style[1] != b"\0")


def open_reader(request: OpenRequest) -> Reader:
    """Open the slide from any file of its series."""
    path = request.local_path
    if request.vendor is None:
        raise not_a_slide(path)
    if (series := series_of(path)) is None:
        raise damaged(path, "it names no series")
    by_size = defaultdict(list)
    for file in series_files(path):
        if series_of(file) == series and (instance := read_level(file)):
            by_size[instance.grid.width, instance.grid.height].append(instance)
    if not by_size:
        raise SlideError("this DICOM series has no image of the tissue; put all of its files in one folder")
    # Files of one size are copies of each other, or focal planes or optical paths.
    alike = [sorted(by_size[size], key=lambda instance: instance.number) for size in sorted(by_size, reverse=True)]
    base = alike[0][0]
    if base.unsupported:
        raise SlideError(f"DICOM slides with {base.unsupported} are not supported; {CONVERT}")
    # The finer levels can stand in for a coarser one that no reader decodes.
    alike = [instances for instances in alike if not instances[0].unsupported]
    if not all(_has_same_shape(base.grid, instances[0].grid) for instances in alike):
        raise SlideError(
            "a DICOM series with several scanned regions is not supported; give each region its own folder"
        )
    if base.unindexed:
        return OpenSlideReader(path, base.unindexed)
    planes = len({instance.uid for instance in alike[0]}) * base.focal_planes * base.optical_paths
    return DicomReader(path, [instances[0] for instances in alike], planes)


class DicomReader(IndexedReader):
    def __init__(self, path: Path, instances: list[Instance], planes: int) -> None:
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
        super().__init__(path, header, {level: each.codec for level, each in enumerate(instances) if each.codec})
        for level, instance in enumerate(instances):
            if not instance.unindexed and not ends_with_its_frames(instance):
                self.tile_index(level)  # so that a truncated file fails now

    def _make_index(self, level: int) -> TileIndex:
        return index_frames(self._instances[level])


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
