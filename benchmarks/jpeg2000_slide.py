"""A large Aperio JPEG 2000 slide. No two tiles of a chunk are alike, since copies would decode in step on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import tifffile

from tilestream.demo.synthetic_tissue import generate_tissue

TILE, REDUCTION = 256, 16
# 14 kB a tile, as in TCGA.
DECIBELS = 40


def encode(pixels):
    return bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(pixels), DECIBELS, codecformat="j2k", reversible=False))


def write_jpeg2000_slide(path, tiles_a_side=160, distinct_tiles=3000):
    tissue, side = generate_tissue(TILE * REDUCTION, TILE * REDUCTION), TILE * tiles_a_side
    corners = np.random.default_rng(0).integers(len(tissue) - TILE, size=(distinct_tiles, 2))
    with ThreadPoolExecutor() as pool:
        distinct = list(pool.map(encode, (tissue[y : y + TILE, x : x + TILE] for x, y in corners)))
    # Streams go down strips 32 tiles wide.
    rows, columns = np.divmod(np.arange(tiles_a_side**2), tiles_a_side)
    order = columns // 32 * 32 * tiles_a_side + rows * min(32, tiles_a_side) + columns % 32
    base = (distinct[number] for number in order % distinct_tiles)
    reduced = [encode(cv2.resize(tissue, (TILE, TILE), interpolation=cv2.INTER_AREA))] * (
        tiles_a_side // REDUCTION
    ) ** 2
    layout = {"dtype": "uint8", "tile": (TILE, TILE), "photometric": "rgb", "compression": 33005, "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for tiles, width in ((base, side), (iter(reduced), side // REDUCTION)):
            tiff.write(tiles, shape=(width, width, 3), description="Aperio Image Library\n|MPP = 0.5", **layout)
    return path
