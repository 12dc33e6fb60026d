"""Times one kind of work."""

import time
from collections.abc import Callable

_GROWTH = 8


def tiles_per_second(work: Callable[[int], int], seconds: float, first: int = 64) -> float:
    """The rate of `work(tiles wanted) -> tiles made`, on a load grown until it takes about `seconds`.

    The first call warms up. Each call is timed whole, so work done ahead is paid for.
    """
    work(first)
    wanted = first
    while True:
        started = time.perf_counter()
        made = work(wanted)
        elapsed = time.perf_counter() - started
        if elapsed >= 0.6 * seconds or not made:
            return made / elapsed
        wanted = int(wanted * min(_GROWTH, seconds / elapsed))
