"""What a store returns for an object."""

from typing import NamedTuple


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int
    """It differs between the versions of an object, and is not always a date. It is 0 if the server states none."""


class Content(NamedTuple):
    """An object, or a part of one."""

    data: bytes
    stat: Stat | None
    """The version that the bytes came from. HTTP servers state it with every answer; for a bucket it is None."""
