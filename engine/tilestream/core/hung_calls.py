"""Waits for calls that may hang, and finds out which of many calls do."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, TypeVar

from .daemon_pool import DaemonCall, exiting, unfinished_calls

K = TypeVar("K")
T = TypeVar("T")

HUNG_SECONDS = 30.0
"""A small read counts as hung after this time."""
MAX_CALLS = 1000
"""Each call that hangs keeps a thread, and the system limits their number."""

_CALLS_AT_ONCE = 16
_IDLE_CPU_FRACTION = 0.05


def _tick_seconds() -> float:
    return HUNG_SECONDS / 30


class Waiter:
    """Waits in short steps, so that the time for which a scheduler suspended the process does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.idle_seconds = 0.0
        """For how long the process has used almost no CPU time."""

    def tick(self, calls: Collection[DaemonCall[Any]] = ()) -> None:
        """Wait for one step, or until one of the calls ends."""
        started, cpu_before = time.monotonic(), time.process_time()
        if calls:
            wait(calls, _tick_seconds(), FIRST_COMPLETED)
        else:
            exiting.wait(_tick_seconds())
        if exiting.is_set():
            raise RuntimeError("the process is exiting")
        seconds = min(time.monotonic() - started, 2 * _tick_seconds())
        is_idle = time.process_time() - cpu_before < _IDLE_CPU_FRACTION * seconds
        self.seconds, self.idle_seconds = self.seconds + seconds, self.idle_seconds + seconds if is_idle else 0

    def first_done(self, calls: Collection[DaemonCall[T]]) -> DaemonCall[T] | None:
        """Return a call that has ended. If none ends within `HUNG_SECONDS`, mark them overdue and return None."""
        deadline = self.seconds + HUNG_SECONDS
        while self.seconds < deadline:
            self.tick(calls)
            if done := [call for call in calls if call.done()]:
                return done[0]
        for call in calls:
            call.mark_overdue()
        return None


def call_each(
    works: Mapping[K, Iterable[Callable[[], T]]], until: Collection[DaemonCall[Any]] = ()
) -> dict[K, DaemonCall[T]]:
    """Call each key's functions in turn, and return its last call. That call is not `done()` if it hung.

    Once `MAX_CALLS` calls hang, the remaining keys get a call that was not started. If one of the calls in `until`
    ends, this returns nothing.
    """
    remaining = {key: iter(functions) for key, functions in works.items()}
    ready, last, started_at, waiter = list(remaining)[::-1], dict[K, DaemonCall[T]](), dict[K, float](), Waiter()
    while ready or started_at:
        # Only recent calls count, so that those which hang do not hold up the others.
        recent = sum(waiter.seconds - start < _tick_seconds() for start in started_at.values())
        while ready and recent < _CALLS_AT_ONCE and (unfinished_calls() < MAX_CALLS or not started_at):
            key = ready.pop()
            if work := next(remaining[key], None):
                last[key] = DaemonCall(work, uses_pools=False)
                if unfinished_calls() < MAX_CALLS:
                    last[key].start()
                    started_at[key], recent = waiter.seconds, recent + 1
        if started_at:
            waiter.tick([*until, *(last[key] for key in started_at)])
        if any(call.done() for call in until):
            return {}
        for key, start in list(started_at.items()):
            if last[key].done():
                ready.append(key)
            elif waiter.seconds - start >= HUNG_SECONDS:
                last[key].mark_overdue()
            else:
                continue
            del started_at[key]
    return last
