"""Ranges of objects' bytes, in few requests and many at a time."""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .urls import IN_FLIGHT, Location, StoreError, Url, asking, explained

Span = tuple[int, int]
"""The start and stop of a range of bytes."""

# A request costs the client about as much as this many bytes do.
_GAP = 256 << 10
_MOST_MERGED = 8 << 20
_HEADER_BLOCK = 64 << 10


def fetch(wanted: Sequence[tuple[Url, Span]], gap: int = _GAP) -> list[memoryview | StoreError]:
    """Ranges of any objects, many at a time. Those within `gap` of each other share a request."""
    found: dict[int, memoryview | StoreError] = {}
    for requests in _requests_by_scheme(wanted, gap):
        urls, starts, stops, _ = zip(*requests, strict=True)
        try:
            with asking(urls[0]) as store:
                answers = store.cat_ranges([url.key for url in urls], [*starts], [*stops], batch_size=IN_FLIGHT)
        except StoreError as error:
            answers = [error] * len(requests)
        for (url, start, stop, members), answer in zip(requests, answers, strict=True):
            if isinstance(answer, Exception) or len(answer) != stop - start:
                cause = answer if isinstance(answer, Exception) else OSError("its size has changed")
                found |= dict.fromkeys(members, explained(url, cause))
                continue
            for member in members:
                own_start, own_stop = wanted[member][1]
                found[member] = memoryview(answer)[own_start - start : own_stop - start]
    return [found.get(number, memoryview(b"")) for number in range(len(wanted))]


def read_spans(path: Location, spans: Sequence[Span], gap: int = _GAP) -> list[bytes]:
    """A few small parts of a file or an object."""
    if isinstance(path, Path):
        with path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in spans]
    parts = []
    for part in fetch([(path, span) for span in spans], gap):
        if isinstance(part, StoreError):
            raise part
        parts.append(bytes(part))
    return parts


class HeaderFile(io.RawIOBase):
    """An object as a file, for a parser that jumps about: a read is one request at most, and no byte comes twice."""

    def __init__(self, url: Url, size: int) -> None:
        self.name, self._url, self._size, self._position = url.name, url, size, 0
        self._blocks: dict[int, bytes] = {}
        self._fault: StoreError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        count = max(0, min(len(out), self._size - self._position))
        first, skipped = divmod(self._position, _HEADER_BLOCK)
        numbers = range(first, first - (-(skipped + count) // _HEADER_BLOCK) if count else first)
        self._fetch([number for number in numbers if number not in self._blocks])
        out[:count] = b"".join(self._blocks[number] for number in numbers)[skipped : skipped + count]
        self._position += count
        return count

    def __exit__(self, *_: object) -> None:
        self._blocks.clear()
        if self._fault:  # tifffile takes a failed read for damage, and may carry on without the tag or the level
            raise self._fault

    def _fetch(self, numbers: list[int]) -> None:
        if self._fault:
            raise self._fault
        spans = [(number * _HEADER_BLOCK, min((number + 1) * _HEADER_BLOCK, self._size)) for number in numbers]
        try:
            self._blocks.update(zip(numbers, read_spans(self._url, spans), strict=True))
        except StoreError as error:
            self._fault = error
            raise


class _Request(NamedTuple):
    url: Url
    start: int
    stop: int
    members: list[int]


def _requests_by_scheme(wanted: Sequence[tuple[Url, Span]], gap: int) -> list[list[_Request]]:
    by_scheme = defaultdict[str, list[_Request]](list)
    for number in sorted(range(len(wanted)), key=lambda number: (wanted[number][0].key, wanted[number][1])):
        url, (start, stop) = wanted[number]
        if start == stop:  # a store would answer an empty range with the whole object
            continue
        requests = by_scheme[url.scheme]
        last = requests[-1] if requests else None
        if last and last.url == url and start <= last.stop + gap and stop - last.start <= _MOST_MERGED:
            last.members.append(number)
            requests[-1] = last._replace(stop=max(last.stop, stop))
        else:
            requests.append(_Request(url, start, stop, [number]))
    return list(by_scheme.values())
