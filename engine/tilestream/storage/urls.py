"""Objects that are named by URL: their sizes, their listing, and concurrent reads of their bytes."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import NamedTuple, Self, TypeVar

from . import buckets, event_loop
from .addresses import SCHEME, Address
from .content import Content, Stat
from .errors import CHANGED, MissingObjectError, StoreError

__all__ = [
    "MERGED_GAP",
    "Content",
    "Location",
    "MissingObjectError",
    "Span",
    "Stat",
    "StoreError",
    "Url",
    "fetch",
    "get_many",
    "locate",
    "read_spans",
    "stat_many",
]

T = TypeVar("T")

Span = tuple[int, int]
"""The start and stop of a range of bytes."""

# A request costs the client about as much as this many bytes do.
MERGED_GAP = 256 << 10
_MOST_MERGED = 4 << 20


class Url(Address):
    """The address of an object, with the few methods of `Path` that slides need."""

    def absolute(self) -> Self:
        return self

    def stat(self) -> Stat:
        return event_loop.run(_stat(self))

    def exists(self) -> bool:
        """True unless the store says otherwise."""
        return not isinstance(stat_many([self])[0], MissingObjectError)

    @property
    def can_list(self) -> bool:
        return not self.is_http

    @property
    def folder(self) -> Url:
        """The prefix that holds the object, with a slash at its end and no query."""
        return Url(self.scheme, f"{self.parent.key}/", self.is_malformed)

    def listing(self) -> dict[Url, Stat]:
        """The objects directly under this prefix."""
        self._require_listing()
        found = event_loop.run(buckets.listing(self))
        return {Url(self.scheme, key): stat for key, stat in found.items() if not key.endswith("/")}

    def below(self) -> dict[PurePosixPath, Url]:
        """The objects at any depth under this prefix, by their names from there."""
        self._require_listing()
        prefix = self.key.rstrip("/") + "/"
        return {
            PurePosixPath(key.removeprefix(prefix)): Url(self.scheme, key)
            for key in event_loop.run(buckets.keys_below(self))
            if key.startswith(prefix) and not key.endswith("/")
        }

    def _require_listing(self) -> None:
        if not self.can_list:
            raise StoreError(f"{self} is a folder, which HTTP cannot list; give the URL of each slide, or a table")

    def get(self, start: int | None = None, stop: int | None = None) -> Content:
        """The whole object, or `object[start:stop]`. A negative `start`, without `stop`, gives its last bytes."""
        return event_loop.run(_get(self, start, stop))

    async def get_async(self, start: int | None = None, stop: int | None = None) -> Content:
        """`get`, for a caller with an event loop of its own."""
        return await asyncio.wrap_future(event_loop.submit(_get(self, start, stop)))


Location = Path | Url


def locate(name: str | os.PathLike[str] | Url) -> Location:
    if isinstance(name, Url):
        return name
    if not (scheme := SCHEME.match(text := os.fspath(name))):
        return Path(name)
    return Url.parse((scheme[1] or scheme[2]).lower(), text[scheme.end() :])


def stat_many(urls: Iterable[Url]) -> list[Stat | StoreError]:
    return _run_all([*map(_stat, urls)])


def get_many(wanted: Iterable[tuple[Url, int | None, int | None]]) -> list[Content | StoreError]:
    """`Url.get` for many objects or ranges at a time, with one request for each."""
    return _run_all([_get(*each) for each in wanted])


def fetch(
    wanted: Sequence[tuple[Url, Span]], gap: int = MERGED_GAP, versions: Mapping[Url, Stat] | None = None
) -> list[memoryview | StoreError]:
    """Ranges of any objects, many at a time. Those within `gap` of each other share a request.

    A range is an error if it is not wholly in its object, or if an HTTP server sent another version than `versions`.
    """
    found: dict[int, memoryview | StoreError] = {}
    requests = _merged(wanted, gap)
    for (url, start, stop, members), answer in zip(requests, get_many(each[:3] for each in requests), strict=True):
        if isinstance(answer, Content):
            if answer.stat and versions and answer.stat != versions[url]:
                answer = StoreError(CHANGED)
            elif len(answer.data) != stop - start:
                answer = StoreError(f"{url} is truncated, or its size has changed; upload it again")
        if isinstance(answer, StoreError):
            found |= dict.fromkeys(members, answer)
            continue
        for member in members:
            own_start, own_stop = wanted[member][1]
            found[member] = memoryview(answer.data)[own_start - start : own_stop - start]
    return [found.get(number, memoryview(b"")) for number in range(len(wanted))]


def read_spans(path: Path, spans: Sequence[Span]) -> list[bytes]:
    """A few small parts of a local file."""
    with path.open("rb", buffering=0) as file:
        return [os.pread(file.fileno(), stop - start, start) for start, stop in spans]


def _store_of(url: Url) -> ModuleType:
    if not url.is_http:
        return buckets
    from . import http  # aiohttp takes a while to import.

    return http


async def _stat(url: Url) -> Stat:
    return await _store_of(url).stat(url)


async def _get(url: Url, start: int | None, stop: int | None) -> Content:
    if stop is not None and stop <= (start or 0):  # A store would answer an empty range with the whole object.
        return Content(b"", None)
    return await _store_of(url).get(url, start, stop)


def _run_all(requests: Sequence[Awaitable[T]]) -> list[T | StoreError]:
    async def outcome(request: Awaitable[T]) -> T | StoreError:
        try:
            return await request
        except StoreError as error:
            return error

    async def outcomes() -> list[T | StoreError]:
        return await asyncio.gather(*map(outcome, requests))

    return event_loop.run(outcomes()) if requests else []


class _Request(NamedTuple):
    url: Url
    start: int
    stop: int
    members: list[int]


def _merged(wanted: Sequence[tuple[Url, Span]], gap: int) -> list[_Request]:
    requests: list[_Request] = []
    for number in sorted(range(len(wanted)), key=lambda number: (str(wanted[number][0]), wanted[number][1])):
        url, (start, stop) = wanted[number]
        last = requests[-1] if requests else None
        if last and last.url == url and start <= last.stop + gap and stop - last.start <= _MOST_MERGED:
            last.members.append(number)
            requests[-1] = last._replace(stop=max(last.stop, stop))
        elif start < stop:
            requests.append(_Request(url, start, stop, [number]))
    return requests
