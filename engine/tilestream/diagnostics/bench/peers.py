"""Reads the same tiles with other libraries on all cores, in each of the ways that may be their fastest.

A peer is one such library with its settings. It runs in separate processes, which do not load PyTorch.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, count
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from ...core.arrays import Indices, Pixels
from ...core.threads import core_count

if TYPE_CHECKING:
    from ...stream.plan import SlidePlan

_CACHE_MB = 256


@dataclass(frozen=True)
class Peer:
    library: str
    mode: str = "processes"
    blocks: tuple[int, ...] = (1, 4, 8)
    """The settings to try. With each, it reads regions of `block` x `block` tiles, and then slices them."""


def peers(on_gpu: bool) -> list[Peer]:
    found = [Peer("OpenSlide"), Peer("cuCIM"), Peer("cuCIM", "threads", (1, 4))]
    if on_gpu:
        found.append(Peer("cuCIM", "cuslide2 on the GPU", (1, 4)))
    if find_spec("fastslide"):
        found += [Peer("fastslide"), Peer("fastslide", "threads")]
    return found


@dataclass(frozen=True)
class _RegionBatch:
    """Neighbouring regions of one slide, and the tiles in each."""

    visit: int
    """Each visit opens the slide again, because tiles that the previous visit cached would need no decoding."""
    path: str
    level: int
    span: int
    size: int
    side: int
    corners: list[list[int]]
    """In level-0 pixels, or for fastslide in the level's pixels."""
    offsets: list[Indices]


class PeerPool:
    def __init__(self, peer: Peer, size: int) -> None:
        self._peer, self._size, self._visits = peer, size, count()
        self._workers = core_count() if peer.mode == "processes" else 1
        self._pool = ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def read(self, plans: Iterable[SlidePlan], block: int) -> int:
        """Read the plans' tiles and count them. They are not sent back, so the peer pays for no copy."""
        tasks = [task for plan in plans for task in self.split(plan, block)]
        return sum(self._pool.map(_count_tiles, [self._peer] * len(tasks), tasks))

    def split(self, plan: SlidePlan, block: int) -> Iterable[_RegionBatch]:
        geometry, positions, visit = plan.selection.geometry, plan.windows(slice(None))[1], next(self._visits)
        step = block * geometry.stride
        cells, cell_of = np.unique(positions[:, ::-1] // step, axis=0, return_inverse=True)
        corners = cells[:, ::-1] * step
        within = (positions - corners[cell_of.ravel()])[np.argsort(cell_of.ravel(), kind="stable")]
        offsets = np.split(within, np.cumsum(np.bincount(cell_of.ravel()))[:-1])
        side = step - geometry.stride + geometry.span
        batches = 4 * self._workers if self._workers > 1 else 1
        for rows in np.array_split(np.arange(len(corners)), min(len(corners), batches)):
            own = corners[rows] if self._peer.library == "fastslide" else geometry.to_level0(corners[rows])
            yield _RegionBatch(
                visit,
                str(plan.slide.path),
                geometry.level,
                geometry.span,
                self._size,
                side,
                own.tolist(),
                [offsets[row] for row in rows],
            )


def _count_tiles(peer: Peer, regions: _RegionBatch) -> int:
    return sum(1 for _ in read_tiles(peer, regions))


def read_tiles(peer: Peer, regions: _RegionBatch) -> Iterator[Pixels | None]:
    """Yield each tile, or None for one that stays on the GPU, where it is neither sliced nor resized."""
    slide, shape = _open(peer, regions.path, regions.visit), (regions.side, regions.side)

    def cut(image: Any, offsets: Indices) -> list[Pixels]:
        if peer.library == "fastslide":
            image = image.to_interleaved().numpy()
        pixels, span = np.asarray(image.convert("RGB") if peer.library == "OpenSlide" else image), regions.span
        tiles = [np.ascontiguousarray(pixels[y : y + span, x : x + span]) for x, y in offsets]
        if span == regions.size:
            return tiles
        return [np.asarray(Image.fromarray(t).resize((regions.size,) * 2, Image.Resampling.BILINEAR)) for t in tiles]

    def read(corner: list[int], offsets: Indices) -> list[Pixels]:
        return cut(slide.read_region(tuple(corner), level=regions.level, size=shape), offsets)

    if peer.mode == "processes":
        yield from chain.from_iterable(map(read, regions.corners, regions.offsets))
    elif peer.library == "fastslide":
        with ThreadPoolExecutor(core_count()) as threads:
            yield from chain.from_iterable(threads.map(read, regions.corners, regions.offsets))
    else:
        device = "cpu" if peer.mode == "threads" else "cuda"
        images = slide.read_region(regions.corners, shape, regions.level, num_workers=core_count(), device=device)
        for image, offsets in zip(images, regions.offsets, strict=True):
            yield from cut(image, offsets) if device == "cpu" else [None] * len(offsets)
        if device == "cuda":
            import cupy

            cupy.cuda.runtime.deviceSynchronize()


@lru_cache(maxsize=1)
def _open(peer: Peer, path: str, visit: int) -> Any:
    if peer.library == "OpenSlide":
        import openslide

        slide = openslide.OpenSlide(path)
        slide.set_cache(openslide.OpenSlideCache(_CACHE_MB << 20))
        return slide
    if peer.library == "fastslide":
        return import_module("fastslide").FastSlide.from_file_path(path, cache=_CACHE_MB << 20)
    if peer.mode.startswith("cuslide2"):
        os.environ["ENABLE_CUSLIDE2"] = "1"
    from cucim import CuImage

    if not peer.mode.startswith("cuslide2"):
        CuImage.cache("per_process", memory_capacity=_CACHE_MB)
    return CuImage(path)
