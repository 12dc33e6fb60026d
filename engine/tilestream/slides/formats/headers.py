"""Reads the headers and offset tables of a file or an object. By URL, it takes as few round trips as it can."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from ...core.errors import SlideError, one_line
from ...storage.header_file import HeaderFile
from ...storage.indexed_file import IndexedFile, unreadable
from ...storage.shared_reads import fetch
from ...storage.urls import Location, Span, Stat, StoreError, Url, read_spans

_DIRECTORY_BYTES, _FRONT = 1 << 13, 1 << 16
_LONGEST_TAIL, _TAIL_DIVISOR = 4 << 20, 32
_SMALL_GAP = 1 << 12
_LONGEST_SEARCH = 2 * 10**9


@contextmanager
def opened(file: IndexedFile) -> Iterator[BinaryIO]:
    """Open a file whose header was read earlier, or raise `SlideError` if it has changed since."""
    # An HTTP server states the version in every answer, so it need not be asked first.
    if not (isinstance(file.path, Url) and file.path.is_http) and (fault := file.fault()):
        raise SlideError(fault)
    with opened_as_is(file) as (_, handle):
        yield handle


@contextmanager
def opened_as_is(source: IndexedFile | Location) -> Iterator[tuple[IndexedFile, BinaryIO]]:
    """Open a file, and yield it with its size and date. Those of an `IndexedFile` are taken to be current."""
    try:
        if isinstance(source, Url):
            with HeaderFile.open(source) as remote:
                yield remote.file, cast(BinaryIO, remote)
            return
        file = IndexedFile.of(source) if isinstance(source, Path) else source
        with file.path.open("rb") if isinstance(file.path, Path) else HeaderFile(file) as handle:
            yield file, cast(BinaryIO, handle)
    except SlideError:
        raise
    except OSError as error:
        raise SlideError(unreadable(one_line(error))) from error


def read_at(handle: BinaryIO, offset: int, count: int) -> bytes:
    handle.seek(offset)
    return handle.read(count)


def read_each(file: IndexedFile, offsets: Iterable[int], count: int) -> list[bytes]:
    """Up to `count` bytes at each offset, in one round trip."""
    spans = [(min(at, file.size), min(at + count, file.size)) for at in offsets]
    return read_parts(file, spans)


def read_parts(file: IndexedFile, spans: Sequence[Span]) -> list[bytes]:
    """A few small parts of this version of a file, in one round trip."""
    if isinstance(url := file.path, Path):
        return read_spans(url, spans)
    parts = []
    for part in fetch([(url, span) for span in spans], _SMALL_GAP, {url: Stat(file.size, file.modified_ns)}):
        if isinstance(part, StoreError):
            raise part
        parts.append(bytes(part))
    return parts


def prefetch(handle: BinaryIO, spans: Sequence[Span]) -> None:
    """Fetch these parts of an object together, so that reading them costs no more round trips."""
    raw: object = handle
    if isinstance(raw, HeaderFile):
        raw.prefetch(spans)


def directory_spans(offsets: Iterable[int], size: int) -> list[Span]:
    """What to prefetch for the TIFF directories at `offsets`.

    Scanners write each directory after its image, and only that directory says where the next one is. The last
    images are small, so the end of the file holds several directories, and it is fetched with the first of them.
    """
    tail = min(_LONGEST_TAIL, size // _TAIL_DIVISOR)
    spans = [(at, size if size - at < 2 * tail else at + _DIRECTORY_BYTES) for at in offsets if at < size]
    return [*spans, (size - tail, size)] if any(at > _FRONT for at, _ in spans) else spans


def check_search(file: IndexedFile, length: int, lack: str) -> None:
    """Without a table, tiles are found by reading all `length` bytes of their level. By URL, that has a limit."""
    if isinstance(file.path, Url) and length > _LONGEST_SEARCH:
        raise SlideError(f"{lack}, so finding its tiles by URL would read {length / 1e9:.1f} GB; download this slide")
