"""Decodes NDPI's restart intervals on the CPU many at a time, as one alone takes less time than its call."""

from contextlib import suppress
from itertools import pairwise

import numpy as np

from ...core.arrays import BoolArray, Indices, Pixels
from ...core.threads import run_in_threads
from ..reader import DamagedTileError
from .jpeg import decode_stack
from .stored_tiles import StoredTiles, TileRequest

# Taller intervals have halved rows of chroma, which would blend into those of the interval below.
_TALLEST = 8
_MOST_INTERVALS, _MOST_BYTES = 512, 3 << 19


def decode_stacks(
    request: TileRequest, stored: StoredTiles, wanted: BoolArray, host: Pixels, starts: Indices
) -> BoolArray:
    """Decode into `host` what can be stacked of the `wanted` stored tiles, and return which those are.

    The tiles of a stack with any damage are left to be decoded one by one.
    """
    done = np.zeros_like(wanted)
    rows = np.flatnonzero(wanted & (stored.table["height"] <= _TALLEST))
    if not len(rows):
        return done
    slots, table, data = stored.slots[rows], stored.table[rows], stored.data.numpy().data
    layer_of, begins, sizes = request.layer_of[slots], starts[slots], 3 * table["width"] * table["height"]
    # Tiles that follow each other in `host` are already one tall image.
    opens_stack = np.arange(len(rows)) % np.clip(_MOST_BYTES // sizes, 1, _MOST_INTERVALS) == 0
    opens_stack[1:] |= (np.diff(layer_of) != 0) | (np.diff(begins) != sizes[:-1])
    bounds = [*np.flatnonzero(opens_stack).tolist(), len(rows)]

    def decode_slice(first: int, last: int) -> None:
        for top, stop in pairwise(bounds[first : last + 1]):
            layer = request.layers[layer_of[top]]
            assert layer.index
            scans = [data[start:end] for start, end in table[top:stop][["start", "end"]].tolist()]
            out = host[begins[top] :][: len(scans) * layer.level.tile_bytes].reshape(-1, *layer.level.tile_shape)
            with suppress(DamagedTileError):
                decode_stack(scans, layer.index.tables, layer.index.is_ycbcr, out)
                done[rows[top:stop]] = True

    run_in_threads(len(bounds) - 1, decode_slice)
    return done
