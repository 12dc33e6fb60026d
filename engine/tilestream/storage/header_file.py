"""An object as a file, from which a parser reads a slide's headers."""

import io
import os
from typing import Any

from .errors import StoreError
from .urls import Url, read_spans

_HEADER_BLOCK = 64 << 10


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
