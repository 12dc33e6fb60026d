"""Reads many byte ranges of a file with few, sorted system calls."""

import os
from pathlib import Path

import numpy as np

from ..errors import SlideError, one_line
from ..threads import in_slices
from .reader import Indices, Pixels

# Reading through a gap this small costs less than another call.
_GAP = 32 * 1024
# Long runs are split, so that several cores copy from the page cache.
_RUN = 4 * 1024 * 1024


class ByteRanges:
    """A plan to read ranges into one buffer of `size` bytes, where range `i` begins at `starts[i]`."""

    def __init__(self, offsets: Indices, counts: Indices) -> None:
        order = np.argsort(offsets, kind="stable")
        begins = offsets[order]
        reach = np.maximum.accumulate(begins + counts[order])
        opens_run = np.ones(len(order), bool)
        opens_run[1:] = (begins[1:] > reach[:-1] + _GAP) | (begins[1:] // _RUN != begins[:-1] // _RUN)
        self.run_offsets = begins[opens_run]
        lengths = reach[np.roll(opens_run, -1)] - self.run_offsets
        self.run_bounds = np.concatenate([[0], np.cumsum(lengths)])
        self.size = int(self.run_bounds[-1])
        run = np.cumsum(opens_run) - 1
        self.starts = np.empty_like(offsets)
        self.starts[order] = self.run_bounds[run] + begins - self.run_offsets[run]


class IndexedFile:
    """A file as it was when its tile index was read. It is open only during a read."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        stat = path.stat()
        self.size, self._modified_ns = stat.st_size, stat.st_mtime_ns

    def read(self, ranges: ByteRanges, buffer: Pixels) -> None:
        def read_runs(first: int, stop: int) -> None:
            for run in range(first, stop):
                rest, offset = buffer[ranges.run_bounds[run] : ranges.run_bounds[run + 1]], ranges.run_offsets[run]
                while len(rest):
                    got = os.preadv(file.fileno(), [rest.data], offset)
                    if not got:
                        raise SlideError("the file is truncated; download or copy it again")
                    rest, offset = rest[got:], offset + got

        try:
            with self.path.open("rb", buffering=0) as file:
                stat = os.fstat(file.fileno())
                if (stat.st_size, stat.st_mtime_ns) != (self.size, self._modified_ns):
                    raise SlideError("the file changed while it was being read; run again once it is complete")
                in_slices(len(ranges.run_offsets), read_runs)
        except OSError as error:
            raise SlideError(f"cannot read the file ({one_line(error)}); check its storage and run again") from error
