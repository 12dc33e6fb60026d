"""An object as a file, from which a parser reads a slide's headers."""

import io
import os
from collections.abc import Sequence
from typing import Any, Self

from . import event_loop
from .errors import StoreError
from .indexed_file import IndexedFile
from .shared_reads import fetch
from .urls import Span, Stat, Url

_BLOCK, _READ_AHEAD = 16 << 10, 64 << 10


class HeaderFile(io.RawIOBase):
    """An object as a file, for a parser that jumps about: a read is one round trip at most, and no byte comes twice."""

    def __init__(self, file: IndexedFile) -> None:
        assert isinstance(file.path, Url)
        self.file, self.name, self._url, self._position = file, file.path.name, file.path, 0
        self._blocks: dict[int, bytes] = {}
        self._fault: StoreError | None = None

    @classmethod
    def open(cls, url: Url) -> Self:
        """Get the object's size, its version and its first bytes in one round trip."""
        # An HTTP answer states the size and the version. A bucket is asked for them at the same time.
        start = event_loop.submit(url.get_async(0, _READ_AHEAD))
        stat = (url.is_http and start.result().stat) or url.stat()
        handle, data = cls(IndexedFile(url, *stat)), start.result().data if stat.st_size else b""
        if len(data) == min(_READ_AHEAD, stat.st_size):
            handle._blocks = {at // _BLOCK: data[at : at + _BLOCK] for at in range(0, len(data), _BLOCK)}
        return handle

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.file.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, start = memoryview(buffer).cast("B"), self._position
        count = max(0, min(len(out), self.file.size - start))
        numbers = self._numbers(start, start + count)
        if not all(number in self._blocks for number in numbers):
            self.prefetch([(start, start + count + _READ_AHEAD)])
        out[:count] = b"".join([self._blocks[number] for number in numbers])[start % _BLOCK : start % _BLOCK + count]
        self._position += count
        return count

    def prefetch(self, spans: Sequence[Span]) -> None:
        """Fetch in one round trip whatever these parts of the object still lack."""
        if self._fault:
            raise self._fault
        size, numbers = self.file.size, {number for span in spans for number in self._numbers(*span)}
        if not (missing := sorted(numbers - self._blocks.keys())):
            return
        wanted = [(self._url, (number * _BLOCK, min((number + 1) * _BLOCK, size))) for number in missing]
        versions = {self._url: Stat(size, self.file.modified_ns)}
        for number, data in zip(missing, fetch(wanted, 0, versions), strict=True):
            if isinstance(data, StoreError):
                self._fault = data
                raise data
            self._blocks[number] = bytes(data)

    def __exit__(self, *_: object) -> None:
        self._blocks.clear()
        if self._fault:  # tifffile takes a failed read for damage, and may carry on without the tag or the level
            raise self._fault

    def _numbers(self, start: int, stop: int) -> range:
        stop = min(stop, self.file.size)
        return range(start // _BLOCK, -(-stop // _BLOCK)) if start < stop else range(0)
