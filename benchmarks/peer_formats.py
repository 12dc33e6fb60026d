"""Large OME-Zarr and CZI slides, and the loops with which their own libraries read tiles on all cores."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product

import cv2
import numcodecs
import numpy as np
from tests.support.czi import Subblock, mosaic, write_czi
from tests.support.ome_zarr import write_zarr

from tilestream.core.threads import core_count
from tilestream.demo.synthetic_tissue import generate_tissue

BLOCKS = (1, 4, 16)
"""A library reads regions of this many tiles a side, and then slices them."""

_TILE, _PATCH, _OVERLAP, _CACHE_BYTES = 256, 2048, 192, 1 << 30


@cache
def _patch():
    return generate_tissue(_PATCH, _PATCH)


def _write_zarr(folder, patches, **options):
    return write_zarr(folder / "a.ome.zarr", np.tile(_patch(), (patches, patches, 1)), factors=(1, 4, 16), **options)


def _write_czi(folder, patches, codec):
    """The subblocks overlap by about a tenth, as a scanner's do."""
    step = _PATCH - _OVERLAP
    corners = product(range(0, patches * step, step), repeat=2)
    blocks = [Subblock(_patch(), x, y, 1, {"C": 0, "M": number}) for number, (y, x) in enumerate(corners)]
    side = (patches * step + _OVERLAP) // 16
    small = np.tile(_patch()[:step:16, :step:16], (patches + 1, patches + 1, 1))[:side, :side]
    blocks += [Subblock(each.pixels, 16 * each.x, 16 * each.y, 16, {"C": 0}) for each in mosaic(small, side=1024)]
    return write_czi(folder / "a.czi", blocks, codec, quality=0.7)


LAYOUTS = {
    # The defaults of bioformats2raw, and of ngff-zarr with shards.
    "zarr-blosc": (
        partial(_write_zarr, axes="tczyx", chunks={"y": 1024, "x": 1024}, compressors=numcodecs.Blosc()),
        ["zarr"],
    ),
    "zarr-sharded": (partial(_write_zarr, version=3, chunks={"c": 3}, shards={"c": 3, "y": 2048, "x": 2048}), ["zarr"]),
    "czi-jpegxr": (partial(_write_czi, codec="jpegxr"), ["pylibCZIrw", "fastslide"]),
    "czi-zstd": (partial(_write_czi, codec="zstd1"), ["pylibCZIrw", "fastslide"]),
}


def read_tiles(library, path, coords, block):
    """Read the tiles into arrays of interleaved RGB, and count them. Each thread takes one band of the slide."""
    read_region, copy_tile = _READERS[library](path)
    corners, region_of = np.unique(coords[:, ::-1] // (block * _TILE), axis=0, return_inverse=True)

    def read_band(regions):
        count = 0
        for region in regions:
            own = coords[region_of == region]
            pixels = read_region(*own.min(axis=0).tolist(), *(np.ptp(own, axis=0) + _TILE).tolist())
            batch = np.empty((len(own), _TILE, _TILE, 3), np.uint8)
            for tile, (x, y) in zip(batch, (own - own.min(axis=0)).tolist(), strict=True):
                copy_tile(pixels[y : y + _TILE, x : x + _TILE], tile)
            count += len(batch)
        return count

    with ThreadPoolExecutor(core_count()) as pool:
        return sum(pool.map(read_band, np.array_split(np.arange(len(corners)), core_count())))


def _zarr(path):
    import zarr

    array = zarr.open_array(path / "0", mode="r")

    def read(x, y, width, height):
        return array[..., y : y + height, x : x + width].reshape(3, height, width).transpose(1, 2, 0)

    return read, lambda tile, out: cv2.merge(list(tile.transpose(2, 0, 1)), out)


def _pylibczirw(path):
    from pylibCZIrw import czi

    document = czi.CziReader(str(path), cache_options=czi.CacheOptions(max_memory_usage=_CACHE_BYTES))
    return lambda *box: document.read(box), lambda tile, out: cv2.cvtColor(tile, cv2.COLOR_BGR2RGB, out)


def _fastslide(path):
    import fastslide

    slide = fastslide.FastSlide.from_file_path(path, cache=_CACHE_BYTES)
    return lambda *box: slide.read_region(box[:2], 0, box[2:]).numpy(), lambda tile, out: np.copyto(out, tile)


_READERS = {"zarr": _zarr, "pylibCZIrw": _pylibczirw, "fastslide": _fastslide}
