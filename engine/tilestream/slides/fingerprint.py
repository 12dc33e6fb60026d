"""Identifies a slide by its content. Runs and models store these hashes, so their definitions must not change."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import SlideError
from ..storage.indexed_file import IndexedFile
from ..storage.urls import Location, Url
from .files import folder_parts
from .formats.dicom.series import series_files, series_version
from .formats.headers import read_parts
from .formats.ome_zarr.store import is_ome_zarr, is_store
from .formats.untiled import FlatReader
from .reader import UNSCANNED, DamagedTileError, TileIndex, unpack_places
from .slide import Slide

_SAMPLES, _SAMPLE_BYTES = 8, 16384
_LARGE_SAMPLES, _LARGE_SAMPLE_BYTES = 32, 1 << 18
_COMPRESSED_TILES, _DECODED_TILES = 4, 16
_SMALLEST_LEVEL_SIDE = 512


@dataclass(frozen=True)
class Fingerprint:
    """What is known of a slide's file without opening it as a slide."""

    content: str
    """A hash of the size and of samples from all over the file. Copies share it."""
    modified_ns: int
    series: str = ""
    """A hash of the sizes and dates of all the files of a DICOM series or a folder. OME-Zarr repeats `content`."""

    @classmethod
    def of(cls, path: Location) -> "Fingerprint":
        if _is_image_store(path):
            from .formats.ome_zarr.sample import sample_store  # zarr takes a while to import.

            data, modified = sample_store(path)
            return cls(_hash(data), modified, _hash(data))
        parts, members = _files(path)
        content, modified = _sample(parts, _SAMPLES, _SAMPLE_BYTES)
        if isinstance(path, Url):
            return cls(content, modified, series_version(path))
        versions = sorted((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, members))
        return cls(content, modified, _hash(str(versions).encode()) if members else "")


def structure_fingerprint(slide: Slide, level: int) -> str:
    """A hash of the header and of one level's tile index. It shows edits that the samples of `Fingerprint` miss."""
    header = slide.reader.header
    sizes = [(int(each.width), int(each.height)) for each in header.levels]
    facts = str([sizes, [float(each.mpp) for each in header.pixel_sizes]]).encode() + (header.icc_profile or b"")
    if index := slide.reader.tile_index(min(level, len(sizes) - 1)):
        return _hash(facts + index.places.astype("<i8").tobytes())
    if _is_image_store(slide.path):  # Its content is sampled from the chunks already.
        return _hash(facts)
    # An edit of uncompressed pixels changes no length, so more of the file is sampled.
    parts = (isinstance(slide.path, Path) and series_files(slide.path)) or _files(slide.path)[0]
    # The parts divide one budget among them, because a MIRAX slide has dozens.
    sample_bytes = max(1, _LARGE_SAMPLE_BYTES // len(parts))
    return _hash(facts + _sample(parts, _LARGE_SAMPLES, sample_bytes)[0].encode())


def pixel_fingerprint(slide: Slide) -> str:
    """A hash of a small level, which stays the same when a slide's description or label is edited.

    It is empty if the sampled pixels cannot tell this slide from another.
    """
    large_enough = (n for n, each in enumerate(slide.levels) if max(each.width, each.height) >= _SMALLEST_LEVEL_SIDE)
    level = max(large_enough, default=0)
    if index := slide.reader.tile_index(level):
        data = _compressed_sample(index)
    elif isinstance(slide.reader, FlatReader):
        data = slide.reader.content_sample()
    else:
        data = _decoded_sample(slide, level)
    return _hash(f"{slide.width} {slide.height} ".encode() + data) if data else ""


def _compressed_sample(index: TileIndex) -> bytes:
    """Every tile's length, and the bytes of the longest tiles, which are those with tissue."""
    offsets, counts = unpack_places(index.places[index.places > UNSCANNED])
    longest = np.argsort(counts, kind="stable")[-_COMPRESSED_TILES:]
    spans = [(int(offsets[tile]), int(offsets[tile] + counts[tile])) for tile in longest]
    return counts.astype("<i8").tobytes() + b"".join(read_parts(index.file, spans))


def _decoded_sample(slide: Slide, level: int) -> bytes:
    geometry, digest, has_detail = slide.levels[level], hashlib.sha256(), False
    tiles = np.unique(np.linspace(0, geometry.columns * geometry.rows - 1, _DECODED_TILES).astype(np.int64))
    tiles = tiles[~slide.reader.unscanned(level, tiles)]
    decode, buffer = slide.reader.decoder(level, tiles), np.empty(geometry.tile_shape, np.uint8)
    for position, tile in enumerate(tiles):
        _, _, width, height = geometry.tile_box(tile)
        try:
            pixels = decode(position, buffer)[:height, :width]
        except (DamagedTileError, SlideError):
            continue
        digest.update(pixels.tobytes())
        has_detail = has_detail or bool((pixels != pixels[0, 0]).any())
    return digest.digest() if has_detail else b""


def _is_image_store(path: Location) -> bool:
    """Other local Zarr stores, such as those of imported features, are fingerprinted as folders."""
    return is_store(path) and (isinstance(path, Url) or is_ome_zarr(path))


def _files(path: Location) -> tuple[Sequence[Location], list[Path]]:
    """The files to sample, and all the files of a series or a folder."""
    if not isinstance(path, Path):
        return [path], []
    series = series_files(path)
    if not path.is_dir():
        return [path, *folder_parts(path)], series
    if series:
        return series, series
    # Such as a Zarr store of features, which has a file for each chunk.
    members = sorted(file for file in path.rglob("*") if file.is_file())
    return members[:: max(1, len(members) // _LARGE_SAMPLES)], members


def _sample(parts: Sequence[Location], count: int, size: int) -> tuple[str, int]:
    """A hash of each file's size and of up to `count` evenly spaced samples of it, and the latest modification time."""
    digest, modified = hashlib.sha256(), 0
    for part in parts:
        file = IndexedFile.of(part)
        modified, length = max(modified, file.modified_ns), min(file.size, size)
        samples = min(count, _SAMPLES + file.size // size)
        starts = [(file.size - length) * sample // (samples - 1) for sample in range(samples)]
        digest.update(str(file.size).encode())
        digest.update(b"".join(read_parts(file, [(start, start + length) for start in starts])))
    return digest.hexdigest()[:32], modified


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
