"""Lets the streams of one process fetch each part of a remote slide once, although they read it at their own pace."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self, TypeVar

from ..core.errors import InputError
from . import urls
from .indexed_file import IndexedFile
from .urls import Span, Stat, StoreError, Url

if TYPE_CHECKING:
    from .block_cache import BlockCache

Block = tuple[int, int]
"""The key of a file, and the number of a block in it."""
Wanted = tuple[Url, int | None, int | None]
"""An object, and the start and stop of a slice of it."""
Source = TypeVar("Source")
Answer = TypeVar("Answer")

_LENGTH_BYTES = 8

_active: list[SharedReads] = []
os.register_at_fork(after_in_child=_active.clear)


def fetch(wanted: Sequence[tuple[Url, Span]], gap: int, versions: Mapping[Url, Stat]) -> list[memoryview | StoreError]:
    """`urls.fetch`, through the `SharedReads` that is open, if there is one."""
    shared = next(iter(_active), None)
    return shared.fetch(wanted, gap, versions) if shared else urls.fetch(wanted, gap, versions)


def get_many(wanted: Sequence[Wanted], uncached: Container[Url]) -> list[bytes | StoreError]:
    """`urls.get_many`, for objects whose versions are not known, such as the chunks of an OME-Zarr."""
    shared = next(iter(_active), None)
    return shared.get_many(wanted, uncached) if shared else _get_many(wanted)


class SharedReads:
    """While it is open, fetched blocks are kept in the block cache, and a block that is on its way is waited for."""

    def __init__(self) -> None:
        self._lock, self._arriving = threading.Lock(), dict[Block, threading.Event]()
        self._cache: BlockCache | None = None
        # Other jobs use the same cache. Without a version, what they stored may be out of date.
        self._salt = os.urandom(16)

    def __enter__(self) -> Self:
        _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.remove(self)
        self._cache = None

    def fetch(
        self, wanted: Sequence[tuple[Url, Span]], gap: int, versions: Mapping[Url, Stat]
    ) -> list[memoryview | StoreError]:
        from .native_read import BLOCK

        cache = self._open_cache()
        if not cache or any(stop > versions[url].st_size for url, (_, stop) in wanted):
            return urls.fetch(wanted, gap, versions)
        keys = {url: IndexedFile(url, *stat).key for url, stat in versions.items()}
        needs = [[(keys[url], at) for at in range(start // BLOCK, -(-stop // BLOCK))] for url, (start, stop) in wanted]
        url_of = {block: url for (url, _), blocks in zip(wanted, needs, strict=True) for block in blocks}
        found = self._read_once(url_of, lambda blocks: _read_blocks(cache, blocks, versions))

        def joined(blocks: list[Block], start: int, stop: int) -> memoryview | StoreError:
            parts = []
            for block in blocks:
                if isinstance(part := found[block], StoreError):
                    return part
                parts.append(part)
            return memoryview(b"".join(parts))[start % BLOCK : start % BLOCK + stop - start]

        return [joined(blocks, *span) for blocks, (_, span) in zip(needs, wanted, strict=True)]

    def get_many(self, wanted: Sequence[Wanted], uncached: Container[Url]) -> list[bytes | StoreError]:
        if not (cache := self._open_cache()):
            return _get_many(wanted)
        digests = (hashlib.sha256(self._salt + repr(each).encode()).digest() for each in wanted)
        firsts = [(int.from_bytes(digest[:8], signed=True) | 1, 0) for digest in digests]
        slices = dict(zip(firsts, wanted, strict=True))
        found = self._read_once(slices, lambda own: _read_slices(cache, own, uncached))
        return [found[block] for block in firsts]

    def _open_cache(self) -> BlockCache | None:
        """A job with local slides gets no cache. If there is no room for one, each stream fetches for itself."""
        from .block_cache import BlockCache  # with Numba, which reading headers does not otherwise wait for

        with self._lock, suppress(InputError):
            self._cache = self._cache or BlockCache(None, None)
        return self._cache

    def _read_once(
        self, sources: Mapping[Block, Source], read: Callable[[dict[Block, Source]], dict[Block, Answer]]
    ) -> dict[Block, Answer]:
        """Read the blocks that no other thread is reading, and then the others, once they are in the cache."""
        arrived = threading.Event()
        with self._lock:
            events = {block: self._arriving.setdefault(block, arrived) for block in sources}
        own = {block: source for block, source in sources.items() if events[block] is arrived}
        try:
            found = read(own)
        finally:
            with self._lock:
                for block in own:
                    del self._arriving[block]
            arrived.set()
        # A thread waits only once it has delivered its own blocks, so two threads never wait for each other.
        for event in set(events.values()):
            event.wait()
        return found | read({block: source for block, source in sources.items() if block not in own})


def _read_blocks(
    cache: BlockCache, url_of: Mapping[Block, Url], versions: Mapping[Url, Stat]
) -> dict[Block, memoryview | StoreError]:
    """Load these blocks from the cache, and fetch and store those that it lacks."""
    import numpy as np

    from .native_read import BLOCK, load_blocks, store_blocks

    now, buffers = time.time_ns(), dict(zip(url_of, np.zeros((len(url_of), BLOCK), np.uint8), strict=True))
    missing = [
        block for block, out in buffers.items() if load_blocks(cache.descriptor, cache.slots, *block, out, now)[0]
    ]
    wanted = [
        (url := url_of[block], (block[1] * BLOCK, min((block[1] + 1) * BLOCK, versions[url].st_size)))
        for block in missing
    ]
    found: dict[Block, memoryview | StoreError] = {block: out.data for block, out in buffers.items()}
    # No gap is read through, because the cache may hold it.
    for block, data in zip(missing, urls.fetch(wanted, 0, versions) if wanted else [], strict=True):
        if isinstance(data, StoreError):
            found[block] = data
            continue
        buffers[block][: len(data)] = np.frombuffer(data, np.uint8)
        store_blocks(cache.descriptor, cache.slots, *block, buffers[block], now)
    return found


def _read_slices(
    cache: BlockCache, slices: Mapping[Block, Wanted], uncached: Container[Url]
) -> dict[Block, bytes | StoreError]:
    """`_read_blocks` for slices of unknown length. In the cache, each has its own key and begins with its length."""
    import numpy as np

    from .native_read import BLOCK, load_blocks, store_blocks

    def load(key: int, length: int) -> bytes | None:
        out = np.zeros(-(-length // BLOCK) * BLOCK, np.uint8)
        return None if load_blocks(cache.descriptor, cache.slots, key, 0, out, now).any() else out[:length].tobytes()

    now, found = time.time_ns(), dict[Block, bytes | StoreError]()
    for block in slices:
        length = load(block[0], _LENGTH_BYTES)
        if stored := length and load(block[0], _LENGTH_BYTES + int.from_bytes(length)):
            found[block] = stored[_LENGTH_BYTES:]
    missing = {block: each for block, each in slices.items() if block not in found}
    for (block, (url, _, _)), data in zip(missing.items(), _get_many([*missing.values()]), strict=True):
        found[block] = data
        if isinstance(data, bytes) and url not in uncached:
            padded = len(data).to_bytes(_LENGTH_BYTES) + data + bytes(-(_LENGTH_BYTES + len(data)) % BLOCK)
            store_blocks(cache.descriptor, cache.slots, *block, np.frombuffer(padded, np.uint8).copy(), now)
    return found


def _get_many(wanted: Sequence[Wanted]) -> list[bytes | StoreError]:
    return [answer if isinstance(answer, StoreError) else answer.data for answer in urls.get_many(wanted)]
