"""Work done ahead of its consumer, in order and within a bound."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def prefetch(work: Callable[[int, A], B], items: Iterable[A], ahead: int) -> Generator[B, None, None]:
    """Yield `work(position, item)` for each item, with up to `ahead` more under way or waiting.

    `items` is drawn in a thread of its own, so a slow item never holds back results that are ready.
    """
    results: queue.SimpleQueue[Future[B] | BaseException | None] = queue.SimpleQueue()
    room, closed = threading.Semaphore(ahead), threading.Event()
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="tilestream-prefetch")

    def feed() -> None:
        try:
            for position, item in enumerate(items):
                room.acquire()
                if closed.is_set():
                    return
                results.put(pool.submit(work, position, item))
            results.put(None)
        except BaseException as error:
            results.put(error)
        finally:
            if isinstance(items, Generator):
                items.close()

    threading.Thread(target=feed, daemon=True, name="tilestream-feed").start()
    try:
        while (result := results.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            result.exception()
            room.release()
            yield result.result()
    finally:
        closed.set()
        room.release()
        pool.shutdown(wait=False, cancel_futures=True)
