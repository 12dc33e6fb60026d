"""Random tiles from OpenSlide on all cores, at its best: each process keeps its part of the slides open."""

import multiprocessing
import os
import time

import numpy as np
import openslide


def openslide_rate(paths, size, seconds):
    cores = min(len(paths), len(os.sched_getaffinity(0)))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        together = manager.Barrier(cores)
        return sum(pool.starmap(_read, [(paths[core::cores], size, seconds, together) for core in range(cores)], 1))


def _read(paths, size, seconds, together):
    slides = [openslide.OpenSlide(path) for path in paths]
    rng, cache = np.random.default_rng(), openslide.OpenSlideCache(64 << 20)
    for slide in slides:
        slide.set_cache(cache)
        slide.read_region((0, 0), 0, (1, 1))
    together.wait()
    started, tiles = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        slide = slides[rng.integers(len(slides))]
        corner = size * rng.integers(np.array(slide.dimensions) // size)
        np.asarray(slide.read_region(corner.tolist(), 0, (size, size)).convert("RGB"))
        tiles += 1
    return tiles / elapsed
