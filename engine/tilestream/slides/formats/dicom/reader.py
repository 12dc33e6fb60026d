"""DICOM slides through a tile index: a series of files, one for each level."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ....core.errors import SlideError
from ...reader import Header, Level, Reader
from ...tile_index import TileIndex
from ..indexed import IndexedReader
from ..openslide import OpenSlideReader
from ..unsupported import CONVERT
from .frames import ends_with_its_frames, index_frames
from .instance import Instance, damaged, read_level
from .series import series_files, series_of


def open_dicom(path: Path) -> Reader:
    """The slide that `path` is any file of."""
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
    """With the downsample that OpenSlide gives it, so that tiles lie in the same places with either reader."""
    return replace(level, downsample=(base.width / level.width + base.height / level.height) / 2)
