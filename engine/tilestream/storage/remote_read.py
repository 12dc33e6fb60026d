"""Reads runs of bytes from many objects at once, and through the cache of blocks where there is one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Indices, Pixels
from .block_cache import BlockCache
from .fetch import Span, fetch
from .indexed_file import IndexedFile
from .native_read import BLOCK, load_blocks, store_blocks
from .urls import StoreError, Url


@dataclass(frozen=True)
class _Hole:
    """Bytes that only the store has."""

    file: int
    offset: int
    out: Pixels


def read_runs(
    files: Mapping[int, IndexedFile], runs: Indices, buffer: Pixels, cache: BlockCache | None, now: int
) -> tuple[dict[int, int], dict[int, str]]:
    """Fill `buffer` as `native_read.read_runs` does. Returns, by file, the bytes that were fetched and the errors."""
    holes, copies = list[_Hole](), list[tuple[Pixels, Pixels]]()
    for file, offset, start, stop in runs.tolist():
        if not cache:
            holes.append(_Hole(file, offset, buffer[start:stop]))
            continue
        first, skipped = divmod(offset, BLOCK)
        blocks = np.zeros(-(-(skipped + stop - start) // BLOCK) * BLOCK, np.uint8)
        is_missing = load_blocks(cache.descriptor, cache.slots, files[file].key, first, blocks, now)
        edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False)) * BLOCK
        holes += [_Hole(file, first * BLOCK + low, blocks[low:high]) for low, high in edges.reshape(-1, 2).tolist()]
        copies.append((buffer[start:stop], blocks[skipped : skipped + stop - start]))

    fetched, errors = dict[int, int](), dict[int, str]()
    for hole, data in zip(holes, fetch([_source(hole, files[hole.file]) for hole in holes]), strict=True):
        if isinstance(data, StoreError):
            errors[hole.file] = str(data)
            continue
        hole.out[: len(data)] = np.frombuffer(data, np.uint8)
        fetched[hole.file] = fetched.get(hole.file, 0) + len(data)
        if cache:
            store_blocks(cache.descriptor, cache.slots, files[hole.file].key, hole.offset // BLOCK, hole.out, now)
    for out, data_in_blocks in copies:
        out[:] = data_in_blocks
    return fetched, errors


def _source(hole: _Hole, file: IndexedFile) -> tuple[Url, Span]:
    assert isinstance(file.path, Url)
    return file.path, (hole.offset, min(hole.offset + len(hole.out), file.size))
