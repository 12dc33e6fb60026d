"""Zeiss CZI, through Zeiss' own library, pylibCZIrw.

A CZI file stores its pixels in subblocks, which are large, lie on no grid and may overlap. fastslide is not used,
because it returns a damaged subblock as white, draws overlaps in another order than Zeiss, and hangs after a fork.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from ...core import limits
from ...core.arrays import BoolArray, Indices, Pixels
from ...core.errors import SlideError, one_line
from ...core.parsing import parse_number
from ...core.threads import core_count, run_in_threads
from ..reader import VIRTUAL_TILE, WHITE, DamagedTileError, Decoder, Header, Level, OpenRequest, Reader, to_rgb
from .extra import header_errors, import_extra, stated_size
from .openslide import OpenSlideReader, open_as_asked
from .scenes import Image, Scenes, check_scene_number
from .tiff.metadata import parse_xml
from .unsupported import CONVERT

_NAME = "Zeiss CZI"
_CODECS = {0: "none", 4: "jpegxr", 5: "zstd", 6: "zstd"}
_OTHER_CODECS = {1: "JPEG", 2: "LZW"}
_PIXEL_TYPES = {"Bgr24", "Gray8"}
# The library does not cache uncompressed subblocks, so fewer and larger reads are faster.
_UNCOMPRESSED_TILE = 2048
# The decoded subblocks that are worked on at a time. The cache holds several such groups, for concurrent requests.
_GROUP_BYTES_PER_CORE, _LEAST_GROUP_BYTES, _MOST_GROUP_BYTES, _CACHED_GROUPS = 16 << 20, 64 << 20, 256 << 20, 4
_CACHED_FILES = 3


def open_reader(request: OpenRequest) -> Reader:
    """A file that OpenSlide opens is one slide in OpenSlide's coordinates, so that neither depends on the extra."""
    if request.reader == "openslide":
        check_scene_number(request.scene, 1)
        return open_as_asked(request)
    reader, library = _choose_library(request)
    if reader:
        check_scene_number(request.scene, 1)
        return _faster_reader(request, reader) or reader
    scenes, metadata = _read_header(request, library)
    return CziReader(request, *scenes.choose(request.scene), metadata)


def scene_names(request: OpenRequest) -> list[str]:
    reader, library = _choose_library(request)
    names = [""] if reader else _read_header(request, library)[0].names
    return names if len(names) > 1 else [""]


def _choose_library(request: OpenRequest) -> tuple[Reader | None, Any]:
    try:
        return OpenSlideReader(request.local_path), None
    except SlideError as error:
        cause = one_line(error.__cause__ or error)
    return None, import_extra("pylibCZIrw.czi", f"OpenSlide cannot open this {_NAME} file ({cause}), so it")


def _faster_reader(request: OpenRequest, openslide: Reader) -> Reader | None:
    """Zeiss' library decodes several times as fast as OpenSlide. It takes over if it finds the same levels.

    The pixels differ only where subblocks overlap: Zeiss shows the higher mosaic index, and OpenSlide the lower.
    """
    try:
        scenes, metadata = _read_header(request, import_extra("pylibCZIrw.czi", _NAME), joins_scenes=True)
        reader = CziReader(request, *scenes.choose(1), metadata)
    except SlideError:  # The extra is missing, or the samples have 16 bits, which OpenSlide reduces to 8.
        return None
    own, theirs = ([(each.width, each.height) for each in one.header.levels] for one in (reader, openslide))
    if own != theirs:
        return None
    reader.header.pixel_sizes = openslide.header.pixel_sizes
    openslide.close()
    return reader


class _Subblock(NamedTuple):
    box: tuple[int, int, int, int]
    """The left, top, right and bottom edges, in the file's level-0 pixels."""
    stored_pixels: int
    downsample: int
    coordinates: dict[str, int]
    pixel_type: str
    compression: int


@dataclass(frozen=True, eq=False, kw_only=True)
class _Scene(Image):
    number: int | None
    origin: tuple[int, int]
    subblocks: list[_Subblock]


def _read_header(
    request: OpenRequest, library: ModuleType, joins_scenes: bool = False
) -> tuple[Scenes[_Scene], Element]:
    by_scene: dict[int | None, list[_Subblock]] = {}

    def add(_index: int, info: Any) -> bool:
        box, stored, coordinates = info.logicalRect, info.physicalSize, info.coordinate.to_dict()
        downsample = max(1, round(max(box.w, box.h) / max(stored.w, stored.h)))
        edges = box.x, box.y, box.x + box.w, box.y + box.h
        number = coordinates.pop("S", None)
        by_scene.setdefault(None if joins_scenes else number, []).append(
            _Subblock(edges, stored.w * stored.h, downsample, coordinates, info.pixelType.name, info.compressionModeRaw)
        )
        return True

    with header_errors(_NAME), library.open_czi(str(request.path)) as document:
        document.enumerate_subblocks(add)
        metadata = parse_xml(document.raw_metadata)
    x, y = (parse_number(metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")) for axis in "XY")
    pixel_size = stated_size((1e6 * (x or 0), 1e6 * (y or x or 0)), "Zeiss metadata")
    names = {each.get("Index"): each.get("Name", "") for each in metadata.iterfind(".//Dimensions/S/Scenes/Scene")}
    scenes = []
    for number, subblocks in sorted(by_scene.items(), key=lambda item: item[0] or 0):
        # A pyramid may reach beyond the scanned area, so only level 0 gives the extent.
        if len(boxes := np.array([each.box for each in subblocks if each.downsample == 1], np.int64)):
            (left, top), (right, bottom) = boxes[:, :2].min(axis=0).tolist(), boxes[:, 2:].max(axis=0).tolist()
            scene = _Scene(
                name=names.get(str(number), ""),
                size=(right - left, bottom - top),
                pixel_size=pixel_size,
                # The label and the overview are attachments, so every scene is a scan.
                has_scan_pyramid=True,
                number=number,
                origin=(left, top),
                subblocks=subblocks,
            )
            scenes.append(scene)
    if not scenes:
        raise SlideError(f"this {_NAME} file holds no image; download or copy it again")
    return Scenes(sorted(scenes, key=lambda scene: -scene.area), []), metadata


def _check_samples(subblocks: list[_Subblock]) -> None:
    if (channels := len({each.coordinates.get("C") for each in subblocks})) > 1:
        raise SlideError(f"a {_NAME} image of {channels} separate channels is not supported; {CONVERT}")
    if others := {each.pixel_type for each in subblocks} - _PIXEL_TYPES:
        raise SlideError(f"a {_NAME} image with the pixel type {min(others)} is not supported; {CONVERT}")
    if codecs := {each.compression for each in subblocks} - _CODECS.keys():
        codec = _OTHER_CODECS.get(min(codecs), min(codecs))
        raise SlideError(f"a {_NAME} image with the compression {codec} is not supported; {CONVERT}")
    limits.WHOLE_PIXELS.check(max(each.stored_pixels for each in subblocks), "a subblock")


def _objective(metadata: Element) -> float | None:
    used = [each.get("Id") for each in metadata.iterfind(".//Image/ObjectiveSettings/ObjectiveRef")]
    objectives = (each for each in metadata.iterfind(".//Instrument/Objectives/Objective") if each.get("Id") in used)
    return next((parse_number(each.findtext("NominalMagnification")) for each in objectives), None)


@lru_cache(_CACHED_FILES)
def _document(path: str, _version: int, cache_bytes: int) -> Any:
    """The open file with its cache of decoded subblocks. Only a few are kept, however many slides are open."""
    from pylibCZIrw import czi

    with header_errors(_NAME):
        cache, options = czi.CacheOptions(max_memory_usage=cache_bytes), czi.ReaderOptions(enable_mask_awareness=True)
        return czi.CziReader(path, cache_options=cache, reader_options=options)


# Another thread of the parent may have held the lock of a cache.
os.register_at_fork(after_in_child=_document.cache_clear)


class CziReader(Reader):
    name = "pylibczirw"

    def __init__(self, request: OpenRequest, scene: _Scene, notes: list[str], metadata: Element) -> None:
        _check_samples(scene.subblocks)
        planes = sorted({tuple(sorted(each.coordinates.items())) for each in scene.subblocks if each.downsample == 1})
        notes += [f"reading the first of {len(planes)} planes"] if len(planes) > 1 else []
        self._file, self._scene, self._plane, self._has_read = request.file, scene.number, dict(planes[0]), False
        self._origin, self._is_grey = np.array(scene.origin), scene.subblocks[0].pixel_type == "Gray8"

        subblocks = [each for each in scene.subblocks if each.coordinates == self._plane]
        boxes = np.array([each.box for each in subblocks], np.int64) - np.tile(self._origin, 2)
        downsamples, areas = np.array([each.downsample for each in subblocks]), _areas(boxes)
        # The rounded size of a thin subblock at an edge can suggest a level that does not exist.
        factors = [
            factor
            for factor in np.unique(downsamples).tolist()
            if 2 * areas[downsamples == factor].sum() >= areas[downsamples == 1].sum() and factor <= min(scene.size)
        ]
        self._boxes = [boxes[downsamples == factor] for factor in factors]
        self._group_bytes = max(
            min(max(_GROUP_BYTES_PER_CORE * core_count(), _LEAST_GROUP_BYTES), _MOST_GROUP_BYTES),
            3 * max(each.stored_pixels for each in subblocks),
        )

        codec = _CODECS[subblocks[0].compression]
        side, (width, height) = _UNCOMPRESSED_TILE if codec == "none" else VIRTUAL_TILE, scene.size
        self.header = Header(
            format="zeiss",
            codec=codec,
            levels=tuple(Level(width // each, height // each, float(each), side, side) for each in factors),
            pixel_sizes=[scene.pixel_size] if scene.pixel_size else [],
            objective=_objective(metadata),
            notes=notes,
            unindexed=dict.fromkeys(range(len(factors)), "the kernels do not decode CZI subblocks"),
        )

    def unscanned(self, level: int, tiles: Indices) -> BoolArray:
        return np.logical_not(_overlaps(self._tile_boxes(level, tiles), self._boxes[0]).any(axis=1))

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        if fault := self._file.fault():
            raise SlideError(fault)
        self._has_read = True
        document = _document(str(self._file.path), self._file.key, _CACHED_GROUPS * self._group_bytes)
        boxes, factor = self._tile_boxes(level, tiles), int(self.header.levels[level].downsample)
        regions: list[Pixels | DamagedTileError] = []
        for group, subblocks in self._groups(level, boxes):
            # Threads that needed the same subblock would each decode it. So one pixel of each is read first.
            if self.header.codec != "none":
                centres = (subblocks[:, :2] + subblocks[:, 2:]) // 2
                self._read_boxes(document, np.hstack([centres, centres + factor]), factor)
            regions += self._read_boxes(document, boxes[group], factor)

        def decode(position: int, out: Pixels) -> Pixels:
            if isinstance(region := regions[position], DamagedTileError):
                raise region
            if level:
                region = self._whiten_unscanned(region, boxes[position], factor)
            if self._is_grey:
                return to_rgb(region)
            return np.asarray(cv2.cvtColor(region, cv2.COLOR_BGR2RGB, out if out.shape == region.shape else None))

        return decode

    def close(self) -> None:
        if self._has_read:
            _document.cache_clear()

    def _tile_boxes(self, level: int, tiles: Indices) -> Indices:
        """[N, 4] the edges of source tiles, in level-0 pixels."""
        geometry = self.header.levels[level]
        corners = np.column_stack(np.divmod(tiles, geometry.columns)[::-1]) * geometry.tile_width
        ends = np.minimum(corners + geometry.tile_width, (geometry.width, geometry.height))
        return np.hstack([corners, ends]) * int(geometry.downsample)

    def _groups(self, level: int, boxes: Indices) -> Iterator[tuple[slice, Indices]]:
        """Split the boxes into runs whose subblocks fit the cache together. Yields each run with its subblocks."""
        subblocks = self._boxes[level]
        needs = _overlaps(boxes, subblocks)
        subblocks, needs = subblocks[needs.any(axis=0)], needs[:, needs.any(axis=0)]
        sizes, start = 3 * _areas(subblocks) / self.header.levels[level].downsample ** 2, 0
        while start < len(boxes):
            needed = np.logical_or.accumulate(needs[start:])
            count = max(1, int(np.searchsorted((needed * sizes).sum(axis=1), self._group_bytes, "right")))
            yield slice(start, start + count), subblocks[needed[count - 1]]
            start += count

    def _read_boxes(self, document: Any, boxes: Indices, factor: int) -> list[Pixels | DamagedTileError]:
        """Read regions as BGR or grey, on all cores."""
        wanted = np.hstack([boxes[:, :2] + self._origin, boxes[:, 2:] - boxes[:, :2]]).tolist()
        found: dict[int, Pixels | DamagedTileError] = {}
        # The library rounds the size of its result down, so the zoom is rounded up.
        zoom = 1.0 if factor == 1 else float(np.nextafter(np.float32(1 / factor), np.float32(1)))

        def read(start: int, stop: int) -> None:
            for at in range(start, stop):
                try:
                    found[at] = document.read(wanted[at], self._plane, self._scene, zoom, background_pixel=(1, 1, 1))
                except (RuntimeError, ValueError, IndexError) as error:
                    found[at] = DamagedTileError(one_line(error))

        run_in_threads(len(wanted), read)
        return [found[at] for at in range(len(wanted))]

    def _whiten_unscanned(self, region: Pixels, box: Indices, factor: int) -> Pixels:
        """A subblock of the pyramid also covers what was not scanned, which the scanner may have left black."""
        scanned = self._boxes[0][_overlaps(box[None], self._boxes[0])[0]] - np.tile(box[:2], 2)
        is_unscanned = np.ones(region.shape[:2], bool)
        for left, top, right, bottom in np.maximum(np.rint(scanned / factor), 0).astype(np.int64).tolist():
            is_unscanned[top:bottom, left:right] = False
        return np.where(is_unscanned[..., None], np.uint8(WHITE), region) if is_unscanned.any() else region


def _areas(boxes: Indices) -> Indices:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def _overlaps(boxes: Indices, others: Indices) -> BoolArray:
    """[boxes, others] whether two boxes have a pixel in common."""
    left, top, right, bottom = boxes.T[..., None]
    return (left < others[:, 2]) & (others[:, 0] < right) & (top < others[:, 3]) & (others[:, 1] < bottom)
