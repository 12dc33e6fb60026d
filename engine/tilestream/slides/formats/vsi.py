"""Olympus VSI. fastslide reads the names, sizes and pixel sizes, and the engine decodes the tiles.

The .vsi file holds only previews and metadata. Each image is a table of JPEG or JPEG 2000 tiles in an ETS file.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core import limits
from ...core.errors import SlideError
from ...storage.indexed_file import TRUNCATED, IndexedFile
from ..reader import Codec, Header, Level, OpenRequest, Reader, TileIndex, pack_places
from .extra import header_errors, open_with_fastslide, stated_size
from .headers import opened, read_at
from .indexed import IndexedReader
from .scenes import FINEST_OVERVIEW_MPP, Image, Scenes, sort_into_scenes
from .unsupported import CONVERT
from .vsi_files import stack_files, vsi_folder

_NAME = "Olympus VSI"
_CONTAINER, _IMAGE = struct.Struct("<4s8xIQ8xQI"), struct.Struct("<4s4xII4xI4xII116xI")
_CODECS: dict[int, Codec] = {2: "jpeg", 3: "jpeg2000"}
_SAMPLE_TYPES = {2: "8-bit", 4: "16-bit"}
_DIMENSIONS = range(3, 17)
# Scanners give the lower numbers to labels and overviews.
_FIRST_SCAN = 10_000


def open_reader(request: OpenRequest) -> Reader:
    return VsiReader(*_scenes(request.local_path).choose(request.scene))


def scene_names(request: OpenRequest) -> list[str]:
    return _scenes(request.local_path).names


class _TileTable:
    """The header and the tile records of one ETS file."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, IndexedFile.of(path)
        with opened(self.file) as handle:
            magic, dimensions, image_at, table_at, count = _CONTAINER.unpack(handle.read(_CONTAINER.size))
            image_magic, self.sample_type, self.samples, self.codec, *self.tile_size, has_pyramid = _IMAGE.unpack(
                read_at(handle, image_at, _IMAGE.size)
            )
            if (magic, image_magic) != (b"SIS\0", b"ETS\0") or dimensions not in _DIMENSIONS or not count:
                raise ValueError(f"{path.parent.name}/{path.name} has no valid header")
            record = np.dtype(
                [("", "<u4"), ("at", "<u4", dimensions), ("offset", "<i8"), ("count", "<u4"), ("", "<u4")]
            )
            if table_at + count * record.itemsize > self.file.size:
                raise SlideError(f"{path.parent.name}/{path.name}: {TRUNCATED}")
            records = np.frombuffer(read_at(handle, table_at, count * record.itemsize), record)
        # The coordinates are the column, the row, any number of channels or planes, and in a pyramid the level.
        planes = records["at"][:, 2 : -1 if has_pyramid else None]
        self.planes = len(np.unique(planes, axis=0)) if planes.size else 1
        self._first_plane = records[~planes.any(axis=1)]

    def records(self, level: int) -> NDArray[np.void]:
        return self._first_plane[self._first_plane["at"][:, -1] == level]

    def has_grid_of(self, size: tuple[int, int]) -> bool:
        grid = [-(-side // tile) for side, tile in zip(size, self.tile_size, strict=True)]
        return grid == (self.records(0)["at"][:, :2].max(axis=0) + 1).tolist()


@dataclass(frozen=True, eq=False, kw_only=True)
class _Stack(Image):
    table: _TileTable
    level_sizes: list[tuple[int, int]]
    channels: int

    @property
    def is_numbered_as_scan(self) -> bool:
        return int(re.sub(r"\D", "", self.table.path.parent.name) or 0) >= _FIRST_SCAN


def _scenes(path: Path) -> Scenes[_Stack]:
    if path.suffix.lower() != ".vsi":
        raise SlideError(f"this is an {_NAME} file under another name; restore its name, which ends in .vsi")
    if not (files := stack_files(path)):
        raise SlideError(f"an {_NAME} slide needs its folder {vsi_folder(path.name)!r}; copy it beside the file")
    with open_with_fastslide(path, _NAME) as slide, header_errors(_NAME):
        # fastslide lists the images in the order of their files, but it leaves out those that it cannot read.
        tables, images = list(map(_TileTable, files)), list(slide.images)
        if len(images) != len(tables):
            raise ValueError(f"only {len(images)} of its {len(tables)} images can be read")
        stacks = list(map(_stack, tables, images))
    # A microscope that is not a scanner gives its only image a low number, but that image has fine pixels.
    scans = [stack for stack in stacks if stack.is_numbered_as_scan]
    scans = scans or [stack for stack in stacks if stack.pixel_size and stack.pixel_size.mpp <= FINEST_OVERVIEW_MPP]
    scenes = sort_into_scenes(scans)
    others = [stack.size for stack in stacks if stack not in scans]
    return Scenes(scenes.images, [f"{x} x {y} px, stored as a label or overview" for x, y in others] + scenes.left_out)


def _stack(table: _TileTable, image: Any) -> _Stack:
    if not table.has_grid_of(image.dimensions):
        raise ValueError(f"its metadata does not describe {table.path.parent.name}")
    return _Stack(
        name=image.name,
        size=image.dimensions,
        pixel_size=stated_size(image.mpp, "Olympus metadata"),
        table=table,
        level_sizes=list(image.level_dimensions),
        channels=image.num_channels,
    )


class VsiReader(IndexedReader):
    def __init__(self, stack: _Stack, notes: list[str]) -> None:
        self._table = table = stack.table
        if (kind := _SAMPLE_TYPES.get(table.sample_type, "other")) != "8-bit" or table.samples != 3:
            raise SlideError(
                f"an {_NAME} image of {stack.channels} channels with {kind} samples is not supported; {CONVERT}"
            )
        if table.codec not in _CODECS:
            raise SlideError(f"an {_NAME} image that is neither JPEG nor JPEG 2000 is not supported; {CONVERT}")
        self._codec = _CODECS[table.codec]
        limits.LEVELS.check(len(stack.level_sizes), "the slide")
        # A level without tiles would be white, so the pyramid ends before it.
        count = next(number for number in range(len(stack.level_sizes) + 1) if not len(table.records(number)))
        sizes = enumerate(stack.level_sizes[:count])
        levels = tuple(Level(*size, 2.0**number, *table.tile_size) for number, size in sizes)
        notes += [f"reading the first of {table.planes} planes"] if table.planes > 1 else []
        header = Header("olympus", self._codec, levels, [stack.pixel_size] if stack.pixel_size else [], notes=notes)
        super().__init__(table.path, header, dict.fromkeys(range(count), self._codec))

    def _make_index(self, level: int) -> TileIndex:
        geometry, records, file = self.header.levels[level], self._table.records(level), self._table.file
        columns, rows = records["at"][:, :2].T.astype(np.int64)
        offsets, counts = records["offset"], records["count"].astype(np.int64)
        if ((offsets < 0) | (offsets > file.size - counts)).any():
            raise SlideError(TRUNCATED)
        inside = (columns < geometry.columns) & (rows < geometry.rows)
        places = np.zeros(geometry.rows * geometry.columns, np.int64)
        places[(rows * geometry.columns + columns)[inside]] = pack_places(offsets, counts)[inside]
        if (places < 0).any():
            raise SlideError(f"this {_NAME} file or one of its tiles is too large; {CONVERT}")
        return TileIndex(file, self._codec, places, b"", is_ycbcr=self._codec == "jpeg")
