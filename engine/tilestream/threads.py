"""The one pool of threads that reads, decodes and cuts on the CPU."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_slices(count: int, work: Callable[[int, int], object]) -> None:
    """Call `work(start, stop)` over `range(count)` on all cores. `work` must not call this itself."""
    if count == 1:
        work(0, 1)
        return
    step = max(1, -(-count // (4 * core_count())))
    futures = [_pool().submit(work, start, min(start + step, count)) for start in range(0, count, step)]
    wait(futures)
    for future in futures:
        future.result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="tilestream")


# A forked child, such as a DataLoader worker, has the pool but none of its threads.
os.register_at_fork(after_in_child=_pool.cache_clear)
