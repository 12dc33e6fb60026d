"""Runs work in threads ahead of its consumer, in order and with a bounded queue."""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from .daemon_pool import current_call, working_for

A = TypeVar("A")
B = TypeVar("B")


_ending: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def prefetch(
    work: Callable[[int, A], B], items: Iterable[A], ahead: int, still_waiting: Callable[[], object] = lambda: None
) -> Generator[B, None, None]:
    """Yield `work(position, item)` for each item, with up to `ahead` more under way or waiting.

    `items` is drawn in a thread of its own, so a slow item never holds back results that are ready.
    `still_waiting` is called every second without an item, and may raise.
    """
    results: queue.SimpleQueue[Future[B] | BaseException | None] = queue.SimpleQueue()
    slots, closed = threading.Semaphore(ahead), threading.Event()
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="tilestream-prefetch")
    # These threads work for the consumer's call, so that abandoning the call also covers what they have queued.
    call = current_call()
    work = working_for(call)(work)

    @working_for(call)
    def feed() -> None:
        try:
            for position, item in enumerate(items):
                slots.acquire()
                if closed.is_set():
                    return
                results.put(pool.submit(work, position, item))
            results.put(None)
        except BaseException as error:
            results.put(error)
        finally:
            if isinstance(items, Generator):
                items.close()

    def next_result() -> Future[B] | BaseException | None:
        while True:
            with suppress(queue.Empty):
                return results.get(timeout=1)
            still_waiting()

    feeder = threading.Thread(target=feed, daemon=True, name="tilestream-feed")
    feeder.start()
    try:
        while (result := next_result()) is not None:
            if isinstance(result, BaseException):
                raise result
            result.exception()
            slots.release()
            yield result.result()
    finally:
        closed.set()
        slots.release()
        pool.shutdown(wait=False, cancel_futures=True)
        _ending.add(feeder)


@atexit.register
def _let_feeders_end() -> None:
    """Python kills daemon threads at exit, which aborts the process if one is inside PyTorch's C++."""
    for feeder in list(_ending):
        feeder.join(timeout=2)
