"""The thread in which all requests of a process run."""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

IN_FLIGHT = 64
"""The most requests that a process sends to one store at a time."""


class EventLoop:
    def __init__(self) -> None:
        # A forked child would share the state of epoll with its parent. poll has none.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self.clients: dict[str, Any] = {}
        """The clients that are bound to this loop, by scheme."""
        self.closers: list[Callable[[], Awaitable[object]]] = []
        threading.Thread(target=self.loop.run_forever, name="tilestream-requests", daemon=True).start()


# A forked child needs its own, and must keep its parent's: collecting that would close their shared connections.
_loops: dict[int, EventLoop] = {}
_starting = threading.Lock()


def current() -> EventLoop:
    with _starting:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = EventLoop()
        return _loops[os.getpid()]


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, current().loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, the requests must not go on.


@atexit.register
def close_clients() -> None:
    """Close this process's connections. The next request makes new clients, from the environment as it is then."""

    async def close(own: EventLoop) -> None:
        own.clients.clear()
        while own.closers:
            await own.closers.pop()()

    if own := _loops.get(os.getpid()):
        run(close(own))
