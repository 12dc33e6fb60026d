"""Objects on S3 and GCS, through fsspec: named by URL, listed by prefix and read by range."""

from __future__ import annotations

import io
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from ..core.errors import SlideError, one_line

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
# `Path` leaves one slash of the two.
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://|(s3|gs|gcs|https?):/", re.IGNORECASE)
# A secret key may hold slashes, and an object's name may hold "@" or "?".
_LOGIN, _QUERY = re.compile(r"^([^/]*:.*|[^/]*)@"), re.compile(r"\?.*=.*", re.DOTALL)

IN_FLIGHT = 64

_stores: dict[tuple[str, int], Any] = {}


class StoreError(SlideError, OSError):
    """An object cannot be read. It is an `OSError`, so that one handler serves for files and objects."""


class MissingObjectError(StoreError):
    """The store answered, and has no such object."""


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True)
class Url:
    """The address of an object, with the few methods of `Path` that slides need. It never holds a secret."""

    scheme: str
    key: str
    """The bucket and the name of the object."""
    had_secret: bool = False

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    def absolute(self) -> Self:
        return self

    def stat(self) -> Stat:
        with _file_system_of(self) as store:
            info = store.info(self.key)
        if info["type"] != "file":
            raise _store_error(self, FileNotFoundError())
        date = info.get("LastModified") or info.get("mtime")
        # S3's dates are whole seconds, so the tag of the version stands in for the fraction.
        version = str(info.get("ETag") or info.get("generation"))
        return Stat(info["size"], int(date.timestamp() if date else 0) * 10**9 + zlib.crc32(version.encode()) % 10**9)

    def exists(self) -> bool:
        """True unless the store says otherwise."""
        try:
            self.stat()
        except StoreError as error:
            return not isinstance(error, MissingObjectError)
        return True

    def below(self) -> dict[PurePosixPath, Url]:
        """The objects at any depth under this prefix, by their names from there."""
        with _file_system_of(self) as store:
            keys = [key.lstrip("/") for key in store.find(self.key)]
        prefix = self.key.rstrip("/") + "/"
        return {
            PurePosixPath(key.removeprefix(prefix)): replace(self, key=key)
            for key in keys
            if key.startswith(prefix) and not key.endswith("/")
        }


Location = Path | Url


def locate(name: str | os.PathLike[str] | Url) -> Location:
    if isinstance(name, Url):
        return name
    if not (scheme := _SCHEME.match(text := os.fspath(name))):
        return Path(name)
    given = text[scheme.end() :]
    login, query = _LOGIN.search(given), _QUERY.search(given)
    # Where the two overlap, neither can be told from the name, and nothing is kept.
    key = given[login.end() if login else 0 : query.start() if query else None]
    return Url((scheme[1] or scheme[2]).lower(), key, key != given)


@contextmanager
def _file_system_of(url: Url) -> Iterator[Any]:
    """Yield the URL's fsspec file system, and turn its exceptions into a one-line `StoreError`."""
    if url.scheme not in _EXTRAS:
        raise StoreError(f"{url.scheme}:// URLs are not read; give an s3:// or gs:// URL, or download the file")
    if url.had_secret:
        raise StoreError(f"{url} was given with a login or a query; remove it, and see docs/slides.md for credentials")
    try:
        yield _store(url.scheme)
    except Exception as error:  # each provider's client has types of its own
        raise _store_error(url, error) from None


def _store(scheme: str) -> Any:
    # A forked child needs its own, and must keep its parent's: collecting that would close their shared connections.
    if (key := (scheme, os.getpid())) not in _stores:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if scheme == "s3":
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": IN_FLIGHT} | configured
        _stores.setdefault(key, fsspec.filesystem(scheme, **options))
    return _stores[key]


def _store_error(url: Url, error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, ImportError):
        return StoreError(f"{url.scheme}:// needs a package that is missing; install tilestream[{_EXTRAS[url.scheme]}]")
    if isinstance(error, FileNotFoundError):
        return MissingObjectError(f"there is no {url}; check the URL")
    # Clients quote the address that they called.
    cause = re.sub(r"\w+://[^\s\"']*", lambda address: str(locate(address[0])), one_line(error))
    if isinstance(error, PermissionError) or re.search("credential|forbidden|anonymous", cause, re.IGNORECASE):
        return StoreError(f"no access to {url} ({cause}); check the credentials, or see docs/slides.md if it is public")
    return StoreError(f"cannot read {url} ({cause}); check the network and the endpoint, and run again")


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
            with _file_system_of(urls[0]) as store:
                answers = store.cat_ranges([url.key for url in urls], [*starts], [*stops], batch_size=IN_FLIGHT)
        except StoreError as error:
            answers = [error] * len(requests)
        for (url, start, stop, members), answer in zip(requests, answers, strict=True):
            if isinstance(answer, Exception) or len(answer) != stop - start:
                cause = answer if isinstance(answer, Exception) else OSError("its size has changed")
                found |= dict.fromkeys(members, _store_error(url, cause))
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
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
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
