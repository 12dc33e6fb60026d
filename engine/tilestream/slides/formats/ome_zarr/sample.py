"""Samples an OME-Zarr store for its fingerprint, without listing its chunks."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ....core.errors import SlideError
from ....storage.urls import Location
from .array import Chunk, ChunkedArray
from .image import ZarrImage, metadata_errors, read_images
from .store import GROUP_FILES, read_files, read_parts

_FINE_SAMPLES, _COARSE_SAMPLES = 8, 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def sample_store(store: Location) -> tuple[bytes, int]:
    """Return bytes that all copies of the store share, and the latest date of its top folder and metadata.

    The bytes come from the metadata, from a few chunks of level 0, and from the smallest level, which shows the
    whole slide. The date is 0 for a URL.
    """
    try:
        with metadata_errors():
            found = [data for image in read_images(store) for data in _sample_image(image)]
    except SlideError as error:
        if isinstance(error, OSError):
            raise
        found = read_files(store, list(GROUP_FILES.values()))  # Opening the slide names the fault.
    dates = [0]
    for path in (store, *(store / name for name in GROUP_FILES.values())) if isinstance(store, Path) else ():
        with suppress(FileNotFoundError):
            dates.append(path.stat().st_mtime_ns)
    return b"".join(len(data or b"").to_bytes(8) + (data or b"") for data in found), max(dates)


def _sample_image(image: ZarrImage) -> Iterator[bytes | None]:
    size = image.pixel_size and (image.pixel_size.x, image.pixel_size.y)
    channels = [(each.name, each.colour) for each in image.channels]
    placements = [(each.scale.tolist(), each.translation.tolist()) for each in image.datasets]
    yield str([tuple(image.axes), size, channels, placements]).encode()
    yield from (dataset.document for dataset in image.datasets)
    try:
        with metadata_errors():
            finest, coarsest = image.array(image.datasets[0]), image.array(image.datasets[-1])
    except SlideError:  # The store's other images may still be read, as beside a macro image with 16-bit samples.
        return
    yield from read_parts(image.store, list(map(finest.sample, _spread(image, finest, _FINE_SAMPLES))))
    yield from coarsest.read(_spread(image, coarsest, _COARSE_SAMPLES))


def _spread(image: ZarrImage, array: ChunkedArray, count: int) -> list[Chunk]:
    """Chunks from all over the level, and of each colour in turn."""
    level, steps = image.level(array), np.arange(count)
    rows, columns = (steps + 0.5) / count * level.rows, (0.5 + steps * _GOLDEN_RATIO) % 1 * level.columns
    places = zip(columns, rows, steps % image.channel_count(array), strict=True)
    return sorted({image.chunk_at(array, *map(int, place)) for place in places})
