"""Reads many byte ranges of many files and objects, with few sorted system calls or requests."""

import heapq
import os
import time
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from ..core.arrays import Indices, Pixels
from ..core.errors import SlideError, one_line
from ..core.threads import run_in_io_threads
from . import native_read
from .block_cache import BlockCache
from .indexed_file import DATES_CHECKED, FAULTY, IndexedFile, ReadResult, unreadable
from .remote_ranges import RecentReads, read_objects
from .urls import Url

# Reading through a gap this small costs less than another call.
_GAP = 32 << 10
# Long runs are split, so that several cores copy from the page cache.
_RUN = 4 << 20
_MOST_SLICES = 8
_FILE_SHIFT = 46
_NO_SLOTS = np.zeros((0, native_read.WAYS, 3), np.uint64)

ReadCache = BlockCache | RecentReads


class ByteRanges:
    """A plan to read ranges into one buffer of `size` bytes, where range `i` begins at `starts[i]`."""

    def __init__(self, offsets: Indices, counts: Indices, file_of: Indices | int = 0) -> None:
        offsets = offsets + (file_of << _FILE_SHIFT)
        order = np.argsort(offsets, kind="stable")
        begins = offsets[order]
        reach = np.maximum.accumulate(begins + counts[order])
        opens_run = np.ones(len(order), bool)
        opens_run[1:] = (begins[1:] > reach[:-1] + _GAP) | (begins[1:] // _RUN != begins[:-1] // _RUN)
        run_begins = begins[opens_run]
        bounds = np.concatenate([[0], np.cumsum(reach[np.roll(opens_run, -1)] - run_begins)])
        self.runs = np.column_stack([*np.divmod(run_begins, 1 << _FILE_SHIFT), bounds[:-1], bounds[1:]])
        self.size = int(bounds[-1])
        run = np.cumsum(opens_run) - 1
        self.starts = np.empty_like(offsets)
        self.starts[order] = bounds[run] + begins - run_begins[run]
        self._order, self._begins, self._counts = order, begins, counts

    def read(self, files: Sequence[IndexedFile], buffer: Pixels, cache: ReadCache | None = None) -> ReadResult:
        objects = {number: file for number, file in enumerate(files) if isinstance(file.path, Url)}
        blocks = cache if isinstance(cache, BlockCache) else None
        if not objects:
            return _read_files(files, self.runs, buffer, blocks)
        local = sorted({*range(len(files))} - objects.keys())
        local_runs = self.runs[np.isin(self.runs[:, 0], local)]
        local_runs[:, 0] = np.searchsorted(local, local_runs[:, 0])
        from_files = _read_files([files[number] for number in local], local_runs, buffer, blocks)
        # The gaps in the runs cost little on a disk. On a network they are left out.
        starts = self.starts[self._order]
        ranges = np.column_stack(
            [*np.divmod(self._begins, 1 << _FILE_SHIFT), starts, starts + self._counts[self._order]]
        )
        ranges = ranges[np.isin(ranges[:, 0], list(objects))]
        if isinstance(cache, RecentReads):
            from_objects = cache.read(objects, ranges, buffer)
        else:
            from_objects = read_objects(objects, ranges, buffer, blocks)
        errors = {local[number]: error for number, error in from_files.errors.items()} | from_objects.errors
        return ReadResult(errors, from_files.fetched_bytes + from_objects.fetched_bytes)


def read_ranges(file: IndexedFile, offsets: Indices, counts: Indices) -> tuple[Pixels, Indices]:
    """A buffer and where each range starts in it, or `SlideError`."""
    ranges = ByteRanges(offsets, counts)
    buffer = np.empty(ranges.size, np.uint8)
    if errors := ranges.read([file], buffer).errors:
        raise SlideError(errors[0])
    return buffer, ranges.starts


def _read_files(files: Sequence[IndexedFile], runs: Indices, buffer: Pixels, cache: BlockCache | None) -> ReadResult:
    paths, path_start, rows = np.frombuffer(b"".join([file.c_path for file in files]), np.uint8), 0, []
    for file in files:
        rows.append((path_start, file.size, file.key if cache and cache.takes(file) else 0))
        path_start += len(file.c_path)
    table, failed, now = np.array(rows, np.int64).reshape(-1, 3), np.zeros(len(files), bool), time.time_ns()
    descriptor, slots = (cache.descriptor, cache.slots) if cache else (-1, _NO_SLOTS)

    def read_runs(first: int, stop: int) -> int:
        return native_read.read_runs(paths, table, runs[first:stop], buffer, failed, descriptor, slots, now)

    size = int((runs[:, 3] - runs[:, 2]).sum())
    slices = min(_MOST_SLICES, 1 + size // _RUN + len(runs) // 16)
    fetched = sum(run_in_io_threads(len(runs), read_runs, slices))
    for file in heapq.nsmallest(DATES_CHECKED, files, key=attrgetter("checked_at")):
        file.checked_at = FAULTY if file.fault() else now
    at_fault = np.flatnonzero(failed | np.array([file.checked_at == FAULTY for file in files], bool)).tolist()
    return ReadResult({number: _cause(files[number]) for number in at_fault}, fetched)


def _cause(file: IndexedFile) -> str:
    try:
        os.close(os.open(str(file.path), os.O_RDONLY))
    except OSError as error:
        return unreadable(one_line(error))
    return file.fault() or unreadable("a read failed")
