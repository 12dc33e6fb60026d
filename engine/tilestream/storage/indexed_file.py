"""A version of a file, whose bytes are read by offset while it is not kept open."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from ..core.errors import one_line
from .errors import CHANGED, StoreError
from .urls import Location, Stat

TRUNCATED = "the file is truncated; download or copy it again"

# Every read checks its files' sizes. Their dates, which take the GIL or a request, are checked in turn.
DATES_CHECKED = 32
FAULTY = -1
"""The `checked_at` of a file that has changed, or that could not be checked."""


@dataclass(frozen=True)
class ReadResult:
    errors: dict[int, str]
    """Why a file could not be read, by its position in the list of files."""
    fetched_bytes: int
    """The bytes that came from the files themselves, and not from a cache."""


def unreadable(cause: str) -> str:
    return f"cannot read the file ({cause}); check its storage and run again"


@dataclass
class IndexedFile:
    """A file as it was when its tile index was read. It is open only during a read."""

    path: Location
    size: int
    modified_ns: int
    checked_at: int = field(default=0, compare=False)
    """When it was last seen unchanged."""

    @classmethod
    def of(cls, path: Location) -> Self:
        stat = path.stat()
        return cls(path.absolute(), stat.st_size, stat.st_mtime_ns)

    @cached_property
    def c_path(self) -> bytes:
        return os.fsencode(str(self.path)) + b"\0"

    @cached_property
    def key(self) -> int:
        """Tells this version of this file from any other. Never 0."""
        digest = hashlib.sha256(self.c_path + f"{self.size} {self.modified_ns}".encode()).digest()
        return int.from_bytes(digest[:8], signed=True) | 1

    def fault(self) -> str:
        """Return why the tile index is no longer valid for the file, or an empty string."""
        try:
            stat = self.path.stat()
        except StoreError as error:
            return str(error)
        except OSError as error:
            return unreadable(one_line(error))
        return self.difference_from(stat)

    def difference_from(self, stat: Stat | os.stat_result) -> str:
        return "" if (stat.st_size, stat.st_mtime_ns) == (self.size, self.modified_ns) else CHANGED
