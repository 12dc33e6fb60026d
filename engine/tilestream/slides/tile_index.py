"""Where a level's compressed tiles lie in a file: all that decoding them needs, without the slide being open."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..storage.indexed_file import IndexedFile

Codec = Literal["jpeg", "jpeg2000"]

UNSCANNED = 0
"""The place of a tile that has no pixels."""
ELSEWHERE = -1
"""The place of a tile that only the slide's reader can draw."""


_COUNT_BITS = 24
_OFFSET_BITS = 63 - _COUNT_BITS


@dataclass(frozen=True)
class TileIndex:
    file: IndexedFile
    codec: Codec
    places: NDArray[np.int64]
    """For each tile its offset and byte count in one word, as thousands of indexes may be in use at once."""
    tables: bytes
    """What the tiles' streams share."""
    is_ycbcr: bool
    """For streams that do not say."""


def pack_places(offsets: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    fits = (offsets < 1 << _OFFSET_BITS) & (counts < 1 << _COUNT_BITS)
    return np.where(counts == 0, UNSCANNED, np.where(fits, offsets << _COUNT_BITS | counts, ELSEWHERE))


def unpack_places(places: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return places >> _COUNT_BITS, places & ((1 << _COUNT_BITS) - 1)
