"""Reads the same tiles with OpenSlide and cuCIM on all cores, in each of the ways that may be their fastest.

A peer is one such library with its settings. It runs in separate processes, which do not load PyTorch.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from ...core.arrays import Indices
from ...core.threads import core_count

if TYPE_CHECKING:
    from ...stream.plan import SlidePlan

_CACHE_MB = 256


@dataclass(frozen=True)
class Peer:
    library: str
    block: int = 1
    """It reads regions of `block` x `block` tiles, and then slices them."""
    mode: str = "processes"

    def __str__(self) -> str:
        return f"{self.mode}, {self.block} x {self.block} tiles per read"


def peers(on_gpu: bool) -> list[Peer]:
    found = [Peer(library, block) for library in ("OpenSlide", "cuCIM") for block in (1, 4, 8)]
    found += [Peer("cuCIM", block, "threads") for block in (1, 4)]
    return found + ([Peer("cuCIM", block, "cuslide2 on the GPU") for block in (1, 4)] if on_gpu else [])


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
    """In level-0 pixels."""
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

    def read(self, plans: Iterable[SlidePlan]) -> int:
        """Read the plans' tiles and count them. They are not sent back, so the peer pays for no copy."""
        tasks = [task for plan in plans for task in self._split(plan)]
        return sum(self._pool.map(_read_regions, [self._peer] * len(tasks), tasks))

    def _split(self, plan: SlidePlan) -> Iterable[_RegionBatch]:
        geometry, positions, visit = plan.selection.geometry, plan.windows(slice(None))[1], next(self._visits)
        step = self._peer.block * geometry.stride
        cells, cell_of = np.unique(positions[:, ::-1] // step, axis=0, return_inverse=True)
        corners = cells[:, ::-1] * step
        within = (positions - corners[cell_of.ravel()])[np.argsort(cell_of.ravel(), kind="stable")]
        offsets = np.split(within, np.cumsum(np.bincount(cell_of.ravel()))[:-1])
        side = step - geometry.stride + geometry.span
        batches = 4 * self._workers if self._workers > 1 else 1
        for rows in np.array_split(np.arange(len(corners)), min(len(corners), batches)):
            level0 = geometry.to_level0(corners[rows]).tolist()
            yield _RegionBatch(
                visit,
                str(plan.slide.path),
                geometry.level,
                geometry.span,
                self._size,
                side,
                level0,
                [offsets[row] for row in rows],
            )


def _read_regions(peer: Peer, regions: _RegionBatch) -> int:
    slide, shape, span = _open(peer, regions.path, regions.visit), (regions.side, regions.side), regions.span
    if peer.mode == "processes":
        images = (slide.read_region(corner, level=regions.level, size=shape) for corner in regions.corners)
    else:
        device = "cpu" if peer.mode == "threads" else "cuda"
        images = slide.read_region(regions.corners, shape, regions.level, num_workers=core_count(), device=device)
        if device == "cuda":  # The regions stay on the GPU, and are neither sliced nor resized.
            import cupy

            for _ in images:
                pass
            cupy.cuda.runtime.deviceSynchronize()
            return sum(map(len, regions.offsets))
    for image, offsets in zip(images, regions.offsets, strict=True):
        pixels = np.asarray(image.convert("RGB") if peer.library == "OpenSlide" else image)
        for x, y in offsets:
            tile = np.ascontiguousarray(pixels[y : y + span, x : x + span])
            if span != regions.size:
                np.asarray(Image.fromarray(tile).resize((regions.size,) * 2, Image.Resampling.BILINEAR))
    return sum(map(len, regions.offsets))


@lru_cache(maxsize=1)
def _open(peer: Peer, path: str, visit: int) -> Any:
    if peer.library == "OpenSlide":
        import openslide

        slide = openslide.OpenSlide(path)
        slide.set_cache(openslide.OpenSlideCache(_CACHE_MB << 20))
        return slide
    if peer.mode.startswith("cuslide2"):
        os.environ["ENABLE_CUSLIDE2"] = "1"
    from cucim import CuImage

    if not peer.mode.startswith("cuslide2"):
        CuImage.cache("per_process", memory_capacity=_CACHE_MB)
    return CuImage(path)
