"""Reads many byte ranges of many files and objects, with few sorted system calls or requests."""

import heapq
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ..core.arrays import Indices, Pixels
from ..core.errors import SlideError, one_line
from ..core.threads import run_in_io_threads
from . import native_read
from .block_cache import BlockCache
from .indexed_file import IndexedFile, unreadable
from .native_read import BLOCK, load_blocks, store_blocks
from .urls import Span, StoreError, Url, fetch

# Reading through a gap this small costs less than another call.
_GAP = 32 << 10
# Long runs are split, so that several cores copy from the page cache.
_RUN = 4 << 20
_MOST_SLICES = 8
_FILE_SHIFT = 46
# Every read checks its files' sizes. Their dates, which take the GIL, are checked in turn.
_DATES_CHECKED = 32
_FAULTY = -1
_NO_SLOTS = np.zeros((0, native_read.WAYS, 3), np.uint64)


@dataclass(frozen=True)
class ReadResult:
    errors: dict[int, str]
    """Why a file could not be read, by its position in the list of files."""
    fetched_bytes: int
    """The bytes that came from the files themselves, and not from a cache."""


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

    def read(self, files: Sequence[IndexedFile], buffer: Pixels, cache: BlockCache | None = None) -> ReadResult:
        objects = {number: file for number, file in enumerate(files) if isinstance(file.path, Url)}
        if not objects:
            return _read_files(files, self.runs, buffer, cache)
        is_remote, local = np.isin(self.runs[:, 0], list(objects)), sorted({*range(len(files))} - objects.keys())
        local_runs = self.runs[~is_remote]
        local_runs[:, 0] = np.searchsorted(local, local_runs[:, 0])
        from_files = _read_files([files[number] for number in local], local_runs, buffer, cache)
        from_objects = _read_objects(objects, self.runs[is_remote], buffer, cache)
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
    for file in heapq.nsmallest(_DATES_CHECKED, files, key=attrgetter("checked_at")):
        file.checked_at = _FAULTY if file.fault() else now
    at_fault = np.flatnonzero(failed | np.array([file.checked_at == _FAULTY for file in files], bool)).tolist()
    return ReadResult({number: _cause(files[number]) for number in at_fault}, fetched)


def _read_objects(files: dict[int, IndexedFile], runs: Indices, buffer: Pixels, cache: BlockCache | None) -> ReadResult:
    now = time.time_ns()
    fetched, errors = _read_remote_runs(files, runs, buffer, cache, now)
    # Checking a date costs a request, so it is skipped for objects that came wholly from the cache.
    due = [
        number for number, file in files.items() if number in fetched or number in errors or file.checked_at == _FAULTY
    ]
    due = heapq.nsmallest(_DATES_CHECKED, due, key=lambda number: files[number].checked_at)
    faults = run_in_io_threads(len(due), lambda at, _: files[due[at]].fault(), _DATES_CHECKED)
    for number, fault in zip(due, faults, strict=True):
        files[number].checked_at = _FAULTY if fault else now
        if fault:
            errors[number] = fault
    unchecked = {number: unreadable("a read failed") for number, file in files.items() if file.checked_at == _FAULTY}
    return ReadResult(unchecked | errors, sum(fetched.values()))


def _cause(file: IndexedFile) -> str:
    try:
        os.close(os.open(str(file.path), os.O_RDONLY))
    except OSError as error:
        return unreadable(one_line(error))
    return file.fault() or unreadable("a read failed")


@dataclass(frozen=True)
class _MissingRange:
    """A range of bytes that is not in the cache, and must be fetched from the store."""

    file: int
    offset: int
    out: Pixels


def _read_remote_runs(
    files: Mapping[int, IndexedFile], runs: Indices, buffer: Pixels, cache: BlockCache | None, now: int
) -> tuple[dict[int, int], dict[int, str]]:
    """Fill `buffer` as `native_read.read_runs` does. Returns, by file, the bytes that were fetched and the errors."""
    missing, copies = list[_MissingRange](), list[tuple[Pixels, Pixels]]()
    for file, offset, start, stop in runs.tolist():
        if not cache:
            missing.append(_MissingRange(file, offset, buffer[start:stop]))
            continue
        first, skipped = divmod(offset, BLOCK)
        blocks = np.zeros(-(-(skipped + stop - start) // BLOCK) * BLOCK, np.uint8)
        is_missing = load_blocks(cache.descriptor, cache.slots, files[file].key, first, blocks, now)
        edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False)) * BLOCK
        missing += [
            _MissingRange(file, first * BLOCK + low, blocks[low:high]) for low, high in edges.reshape(-1, 2).tolist()
        ]
        copies.append((buffer[start:stop], blocks[skipped : skipped + stop - start]))

    fetched, errors = dict[int, int](), dict[int, str]()
    for part, data in zip(missing, fetch([_source(part, files[part.file]) for part in missing]), strict=True):
        if isinstance(data, StoreError):
            errors[part.file] = str(data)
            continue
        part.out[: len(data)] = np.frombuffer(data, np.uint8)
        fetched[part.file] = fetched.get(part.file, 0) + len(data)
        if cache:
            store_blocks(cache.descriptor, cache.slots, files[part.file].key, part.offset // BLOCK, part.out, now)
    for out, data_in_blocks in copies:
        out[:] = data_in_blocks
    return fetched, errors


def _source(part: _MissingRange, file: IndexedFile) -> tuple[Url, Span]:
    assert isinstance(file.path, Url)
    return file.path, (part.offset, min(part.offset + len(part.out), file.size))
