"""Reads many byte ranges of objects by URL, with few requests and few bytes that are not needed."""

import heapq
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..core.arrays import Indices, Pixels
from .block_cache import BlockCache
from .indexed_file import DATES_CHECKED, FAULTY, IndexedFile, ReadResult, unreadable
from .native_read import BLOCK, load_blocks, store_blocks
from .shared_reads import fetch
from .urls import MERGED_GAP, Stat, StoreError, Url, stat_many

# A request's own headers are about this long.
_FREE_GAP = 512
_LONGEST_RUN = 2 << 20
_MOST_EXTRA = 0.04
"""Ranges share a request if the bytes between them add no more than this fraction to a read."""

FILE, OFFSET, START, STOP = range(4)
"""The columns of a table of ranges. START and STOP are positions in the buffer."""


@dataclass(frozen=True)
class _Read:
    files: Mapping[int, IndexedFile]
    ranges: Indices
    buffer: Pixels
    errors: dict[int, str] = field(default_factory=dict)
    finished: threading.Event = field(default_factory=threading.Event)


class RecentReads:
    """The latest reads of one stream, finished or not.

    Consecutive chunks of a grid share a row of source tiles. On a wide slide, that is a third of each chunk.
    """

    def __init__(self, count: int) -> None:
        self._reads, self._lock = deque[_Read](maxlen=count), threading.Lock()

    def read(self, files: Mapping[int, IndexedFile], ranges: Indices, buffer: Pixels) -> ReadResult:
        own = _Read(files, ranges, buffer)
        with self._lock:
            earlier = list(self._reads)
            self._reads.append(own)
        try:
            is_new, shared = np.ones(len(ranges), bool), []
            for other in earlier:
                theirs = {file.key: number for number, file in other.files.items()}
                for number, file in files.items():
                    their_number = theirs.get(file.key, -1)
                    rows = np.flatnonzero(is_new & (ranges[:, FILE] == number))
                    found, sources = _find(ranges[rows], other.ranges[other.ranges[:, FILE] == their_number])
                    is_new[rows[found]] = False
                    if len(found):
                        shared.append((number, ranges[rows[found]], other, their_number, sources))
            result = read_objects(files, ranges[is_new], buffer, None)
            for number, wanted, other, their_number, sources in shared:
                other.finished.wait()
                if their_number in other.errors:
                    result.errors.setdefault(number, other.errors[their_number])
                for (start, stop), source in zip(wanted[:, START:].tolist(), sources.tolist(), strict=True):
                    buffer.data[start:stop] = other.buffer.data[source : source + stop - start]
            own.errors.update(result.errors)
            return result
        except BaseException:
            own.errors.update(dict.fromkeys(files, unreadable("a read failed")))
            raise
        finally:
            own.finished.set()


def _find(wanted: Indices, held: Indices) -> tuple[Indices, Indices]:
    """The rows of `wanted` that are among the sorted ranges `held`, and where they start in that buffer."""
    if not len(held):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    nearest = held[np.minimum(np.searchsorted(held[:, OFFSET], wanted[:, OFFSET]), len(held) - 1)]
    is_same = (nearest[:, OFFSET] == wanted[:, OFFSET]) & (_lengths(nearest) >= _lengths(wanted))
    return np.flatnonzero(is_same), nearest[is_same, START]


def read_objects(
    files: Mapping[int, IndexedFile], ranges: Indices, buffer: Pixels, cache: BlockCache | None
) -> ReadResult:
    """Fill `buffer` with `ranges`, which are sorted by file and offset."""
    now = time.time_ns()
    fetched, errors = _read_runs(files, _joined(ranges, BLOCK if cache else _FREE_GAP), buffer, cache, now)
    # An HTTP server states the version with every answer. For a bucket it costs a request, so it is skipped for
    # objects that came wholly from the cache.
    due = [
        number
        for number, file in files.items()
        if not _url_of(file).is_http and (number in fetched or number in errors or file.checked_at == FAULTY)
    ]
    due = heapq.nsmallest(DATES_CHECKED, due, key=lambda number: files[number].checked_at)
    for number, stat in zip(due, stat_many(_url_of(files[number]) for number in due), strict=True):
        fault = str(stat) if isinstance(stat, StoreError) else files[number].difference_from(stat)
        files[number].checked_at = FAULTY if fault else now
        if fault:
            errors[number] = fault
    unchecked = {number: unreadable("a read failed") for number, file in files.items() if file.checked_at == FAULTY}
    return ReadResult(unchecked | errors, sum(fetched.values()))


def _joined(ranges: Indices, gap: int) -> Indices:
    """Join the neighbours that lie in the buffer as they do in their file."""
    if not len(ranges):
        return ranges
    reach, shift = np.maximum.accumulate(ranges[:, STOP]), ranges[:, OFFSET] - ranges[:, START]
    opens = np.ones(len(ranges), bool)
    opens[1:] = (ranges[1:, START] > reach[:-1] + gap) | (np.diff(shift) != 0) | (np.diff(ranges[:, FILE]) != 0)
    opens[1:] |= np.diff(ranges[:, OFFSET] // _LONGEST_RUN) != 0
    return np.column_stack([ranges[opens, :STOP], reach[np.roll(opens, -1)]])


@dataclass(frozen=True)
class _MissingRange:
    """A range of bytes that is not in the cache, and must be fetched from the store."""

    file: int
    offset: int
    out: Pixels


def _read_runs(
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

    wanted = [
        (_url_of(files[part.file]), (part.offset, min(part.offset + len(part.out), files[part.file].size)))
        for part in missing
    ]
    versions = {_url_of(file): Stat(file.size, file.modified_ns) for file in files.values()}
    fetched, errors = dict[int, int](), dict[int, str]()
    for part, data in zip(missing, fetch(wanted, _affordable_gap(missing), versions), strict=True):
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


def _affordable_gap(parts: list[_MissingRange]) -> int:
    """The longest gap to read through, if every shorter one is read through too."""
    files, offsets, lengths = np.array([(each.file, each.offset, len(each.out)) for each in parts]).reshape(-1, 3).T
    gaps = np.sort((np.diff(offsets) - lengths[:-1])[np.diff(files) == 0].clip(0))
    too_long = gaps[np.cumsum(gaps) > _MOST_EXTRA * lengths.sum()]
    return int(np.clip(too_long.min(initial=MERGED_GAP + 1) - 1, _FREE_GAP, MERGED_GAP))


def _lengths(ranges: Indices) -> Indices:
    return ranges[:, STOP] - ranges[:, START]


def _url_of(file: IndexedFile) -> Url:
    assert isinstance(file.path, Url)
    return file.path
