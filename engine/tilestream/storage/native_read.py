"""Reads runs of bytes from many files without the GIL, and through a cache of blocks where there is one.

Random tiles take 100,000 system calls a second, and threads that took the GIL for each would manage a third.
Everything that Numba compiles together is in this file, as its cache notices changes to no other.
"""

import os

import numpy as np
from numba import types
from numpy.typing import NDArray

from tilestream_kernels.caches import jit

from ..core.arrays import BoolArray, Indices, Pixels

BLOCK, WAYS = 32 << 10, 16
TAG, USED_AT, CHECKSUM = range(3)

Slots = NDArray[np.uint64]
"""[sets, WAYS, 3] what each block of the cache holds."""

_open = types.ExternalFunction("open", types.intc(types.intp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_pwrite = types.ExternalFunction("pwrite", types.intp(types.intc, types.intp, types.intp, types.int64))

_READ_ONLY, _FROM_END = os.O_RDONLY | os.O_CLOEXEC, os.SEEK_END
_CLOSED, _TRIES = -1, 3
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

native = jit()


@native
def read_runs(
    paths: Pixels, files: Indices, runs: Indices, buffer: Pixels, failed: BoolArray, cache: int, slots: Slots, now: int
) -> int:
    """Fill `buffer`, mark the files that `failed`, and return how many bytes came from them and not the cache.

    A row of `files` is where its path starts in `paths`, its size, and its key in the cache or 0.
    A row of `runs` is a file, an offset in it, and a start and stop in `buffer`. Runs are sorted by file.
    """
    source, fetched = np.full(1, _CLOSED, np.int32), 0
    for run in range(len(runs)):
        file, offset, start, stop = runs[run]
        path, size, key = paths[files[file, 0] :], files[file, 1], files[file, 2]
        if key:
            got = _read_cached(source, path, size, buffer[start:stop], offset, key, cache, slots, now)
        else:
            got = _read_source(source, path, size, buffer[start:stop], offset)
        if got < 0:
            failed[file] = True
        fetched += max(got, 0)
        if source[0] != _CLOSED and (run + 1 == len(runs) or runs[run + 1, 0] != file):
            _close(source[0])
            source[0] = _CLOSED
    return fetched


@native
def load_blocks(cache: int, slots: Slots, key: int, first: int, out: Pixels, now: int) -> BoolArray:
    """Fill `out` with a file's blocks from `first` on, and return which of them the cache lacks."""
    blocks = out.reshape(-1, BLOCK)
    return np.array([not _load(cache, slots, _tag(key, first + at), blocks[at], now) for at in range(len(blocks))])


@native
def store_blocks(cache: int, slots: Slots, key: int, first: int, data: Pixels, now: int) -> None:
    blocks = data.reshape(-1, BLOCK)
    for at in range(len(blocks)):
        _store(cache, slots, _tag(key, first + at), blocks[at], now)


@native
def _read_source(source: NDArray[np.int32], path: Pixels, size: int, out: Pixels, offset: int) -> int:
    """Opens the file only now, so that storage hears nothing of what the cache holds. Returns -1 on failure."""
    if source[0] == _CLOSED:
        source[0] = _open(path.ctypes.data, _READ_ONLY)
    if source[0] == _CLOSED or _lseek(source[0], 0, _FROM_END) != size:
        return -1
    done = misses = 0
    while done < len(out) and misses < _TRIES:  # a signal may cut a read short
        got = _pread(source[0], out[done:].ctypes.data, len(out) - done, offset + done)
        done, misses = (done + got, 0) if got > 0 else (done, misses + 1)
    return done if done == len(out) else -1


@native
def _read_cached(
    source: NDArray[np.int32],
    path: Pixels,
    size: int,
    out: Pixels,
    offset: int,
    key: int,
    cache: int,
    slots: Slots,
    now: int,
) -> int:
    if offset + len(out) > size:
        return -1
    first, skipped = divmod(offset, BLOCK)
    count = -(-(skipped + len(out)) // BLOCK)
    flat = np.empty(count * BLOCK, np.uint8)
    blocks, fetched, missed = flat.reshape(count, BLOCK), 0, 0
    for block in range(count + 1):
        if block < count and not _load(cache, slots, _tag(key, first + block), blocks[block], now):
            missed += 1
        elif missed:
            start = (block - missed) * BLOCK
            stop = min(block * BLOCK, size - first * BLOCK)
            if _read_source(source, path, size, flat[start:stop], first * BLOCK + start) < 0:
                return -1
            flat[stop : block * BLOCK] = 0
            store_blocks(cache, slots, key, first + block - missed, flat[start : block * BLOCK], now)
            fetched, missed = fetched + stop - start, 0
    wanted = flat[skipped:]
    for at in range(len(out)):  # several times faster than Numba's slice assignment
        out[at] = wanted[at]
    return fetched


@native
def _load(cache: int, slots: Slots, tag: np.uint64, block: Pixels, now: int) -> bool:
    """Processes share the cache without locks: the checksum rejects a block that another is replacing."""
    row = np.int64(tag % np.uint64(len(slots)))
    for way in range(WAYS):
        slot = slots[row, way]
        if slot[TAG] == tag:
            is_whole = _pread(cache, block.ctypes.data, BLOCK, (row * WAYS + way) * BLOCK) == BLOCK
            is_good = is_whole and _checksum(block, tag) == slot[CHECKSUM]
            slot[USED_AT] = now if is_good else 0
            if is_good:
                return True
    return False


@native
def _store(cache: int, slots: Slots, tag: np.uint64, block: Pixels, now: int) -> None:
    """In place of the set's least recently used block. A write that fails is only a later miss."""
    row = np.int64(tag % np.uint64(len(slots)))
    way = np.argmin(slots[row, :, USED_AT])
    slot = slots[row, way]
    slot[USED_AT], slot[TAG], slot[CHECKSUM] = now, tag, _checksum(block, tag)
    _pwrite(cache, block.ctypes.data, BLOCK, (row * WAYS + way) * BLOCK)


@native
def _tag(key: int, block: int) -> np.uint64:
    return _mix(_mix(np.uint64(key) + np.uint64(block) * _GOLDEN))


@native
def _checksum(block: Pixels, tag: np.uint64) -> np.uint64:
    words, total = block.view(np.uint64), tag
    for at in range(len(words)):
        total += _mix(words[at] + np.uint64(at))
    return total


@native
def _mix(word: np.uint64) -> np.uint64:
    word *= _GOLDEN
    return word ^ (word >> np.uint64(32))
