"""Lets the streams of one process fetch each part of a remote slide once, although they read it at their own pace."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from ..core.errors import InputError
from . import urls
from .indexed_file import IndexedFile
from .urls import Span, Stat, StoreError, Url

if TYPE_CHECKING:
    from .block_cache import BlockCache

Block = tuple[int, int]
"""The key of a file, and the number of a block in it."""

_active: list[SharedReads] = []
os.register_at_fork(after_in_child=_active.clear)


def fetch(wanted: Sequence[tuple[Url, Span]], gap: int, versions: Mapping[Url, Stat]) -> list[memoryview | StoreError]:
    """`urls.fetch`, through the `SharedReads` that is open, if there is one."""
    shared = next(iter(_active), None)
    return shared.fetch(wanted, gap, versions) if shared else urls.fetch(wanted, gap, versions)


class SharedReads:
    """While it is open, fetched blocks are kept in the block cache, and a block that is on its way is waited for."""

    def __init__(self) -> None:
        self._lock, self._arriving = threading.Lock(), dict[Block, threading.Event]()
        self._cache: BlockCache | None = None

    def __enter__(self) -> Self:
        _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.remove(self)
        self._cache = None

    def fetch(
        self, wanted: Sequence[tuple[Url, Span]], gap: int, versions: Mapping[Url, Stat]
    ) -> list[memoryview | StoreError]:
        from .block_cache import BlockCache  # with Numba, which reading headers does not otherwise wait for
        from .native_read import BLOCK

        # A job with local slides gets no cache. If there is no room for one, each stream fetches for itself.
        with self._lock, suppress(InputError):
            self._cache = self._cache or BlockCache(None, None)
        cache = self._cache
        if not cache or any(stop > versions[url].st_size for url, (_, stop) in wanted):
            return urls.fetch(wanted, gap, versions)
        keys = {url: IndexedFile(url, *stat).key for url, stat in versions.items()}
        needs = [[(keys[url], at) for at in range(start // BLOCK, -(-stop // BLOCK))] for url, (start, stop) in wanted]
        url_of = {block: url for (url, _), blocks in zip(wanted, needs, strict=True) for block in blocks}

        arrived = threading.Event()
        with self._lock:
            events = {block: self._arriving.setdefault(block, arrived) for block in url_of}
        own = {block: url for block, url in url_of.items() if events[block] is arrived}
        try:
            found = _read_blocks(cache, own, gap, versions)
        finally:
            with self._lock:
                for block in own:
                    del self._arriving[block]
            arrived.set()
        # A thread waits only once it has delivered its own blocks, so two threads never wait for each other.
        for event in set(events.values()):
            event.wait()
        found |= _read_blocks(cache, {block: url_of[block] for block in url_of.keys() - own.keys()}, gap, versions)

        def joined(blocks: list[Block], start: int, stop: int) -> memoryview | StoreError:
            parts = []
            for block in blocks:
                if isinstance(part := found[block], StoreError):
                    return part
                parts.append(part)
            return memoryview(b"".join(parts))[start % BLOCK : start % BLOCK + stop - start]

        return [joined(blocks, *span) for blocks, (_, span) in zip(needs, wanted, strict=True)]


def _read_blocks(
    cache: BlockCache, url_of: Mapping[Block, Url], gap: int, versions: Mapping[Url, Stat]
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
    for block, data in zip(missing, urls.fetch(wanted, gap, versions) if wanted else [], strict=True):
        if isinstance(data, StoreError):
            found[block] = data
            continue
        buffers[block][: len(data)] = np.frombuffer(data, np.uint8)
        store_blocks(cache.descriptor, cache.slots, *block, buffers[block], now)
    return found
