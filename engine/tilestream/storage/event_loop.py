"""The thread in which all requests of a process run."""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ..core import forks

T = TypeVar("T")

IN_FLIGHT = 64
"""The most requests that a process sends to one store at a time."""


class _Selector(selectors.PollSelector):
    """A forked child would share the state of epoll with its parent, and poll has none."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        forks.requesting.__exit__()  # The loop holds no lock while it waits.
        try:
            return super().select(timeout)
        finally:
            forks.requesting.__enter__()


class _Executor(ThreadPoolExecutor):
    """It resolves host names and makes clients."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return super().submit(forks.requesting(work), *arguments, **keywords)


class EventLoop:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop(_Selector())
        self.loop.set_default_executor(_Executor(thread_name_prefix="tilestream-resolve"))
        self.clients: dict[str, Any] = {}
        """The clients that are bound to this loop, by scheme."""
        self.closers: list[Callable[[], Awaitable[object]]] = []
        threading.Thread(target=forks.requesting(self.loop.run_forever), name="tilestream-request", daemon=True).start()


# A forked child needs its own, and must keep its parent's: collecting that would close their shared connections.
_loops: dict[int, EventLoop] = {}
_starting = threading.Lock()


def current() -> EventLoop:
    if os.getpid() not in _loops:
        with forks.requesting, _starting:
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
