"""Reads inputs in a process that may allocate little more than its libraries took."""

import re
import resource
import time
from pathlib import Path

import tilestream as ts
from tilestream.cohorts.split_files import load_splits
from tilestream.cohorts.tables import read_table
from tilestream.runs.exchange.importers import read_features, read_tiles
from tilestream.tiling.regions.annotations import read_annotations
from tilestream.tiling.regions.mask_images import inside_image
from tilestream.tiling.regions.tile_lists import KeepList

ROOM = 700 << 20


def stream(path, **options):
    tiles = ts.TileStream(path, device="cpu", **options)
    list(tiles)
    return tiles.reports[0].status


READERS = {
    "slide": lambda path, **options: len(ts.open_slide(path, **options).levels),
    "coarse": lambda path: ts.open_slide(path).read(0, 0, 8, 8, level=1).shape,
    "stream": stream,
    "mask": lambda path: inside_image(path, None, []),
    "annotation": lambda path: len(read_annotations(path).areas),
    "table": lambda path: len(read_table(path, ["slide_id"]).lines),
    "keep": lambda path: len(KeepList(path).coords("a")),
    "splits": load_splits,
    "features": lambda path: read_features(read_tiles(path)).shape,
}


def cap_memory(small_slide):
    """After a real slide, so that libraries and threads are counted already."""
    stream(small_slide)
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + ROOM, used + ROOM))


def attempt(kind, path, options):
    """What came of it, and the seconds of processor time that it took."""
    start = time.process_time()
    try:
        outcome = READERS[kind](path, **options)
    except ts.InputError as error:
        outcome = error
    return outcome, time.process_time() - start
