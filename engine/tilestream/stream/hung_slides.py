"""Finds the slides whose reads hang, sets them aside, and tries them again until they answer."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ..cohorts.slide_list import SlideSource
from ..core import hung_calls
from ..core.daemon_pool import DaemonCall, unfinished_calls
from ..core.errors import SlideError
from ..core.hung_calls import Waiter, call_each
from .plan import planner_threads

T = TypeVar("T")

Probes = Mapping[int, Iterable[Callable[[], object]]]
"""For each slide, small reads that together cover what a call reads from it."""

HUNG = "reading it hangs, so it is left out until it answers; check its storage"

# These are multiples of `HUNG_SECONDS`. Finding a hang and then waiting must take less than the ten minutes after
# which NCCL gives up on a rank.
_FIRST_RETRY, _IDLE_PLANNING, _LONGEST_WAIT = 2, 10, 12
_MAX_ATTEMPTS = 3


class StorageHangsError(SlideError):
    """The stream has already waited for its slides, so it is of no use to try again."""


@dataclass
class _HungSlide:
    retry: Callable[[], object]
    calls: list[DaemonCall[Any]]
    """The slide is used again as soon as one of them ends."""
    delay: float = field(default_factory=lambda: _FIRST_RETRY * hung_calls.HUNG_SECONDS)
    tried_at: float = field(default_factory=time.monotonic)


class HungSlides:
    """The slides that are set aside, by their numbers. Any thread may use it."""

    def __init__(self, slides: Sequence[SlideSource], touch: Callable[[int], object]) -> None:
        """`touch` asks a slide's storage for as little as possible."""
        self._slides, self._touch, self._hung = slides, touch, dict[int, _HungSlide]()
        self._lock, self._touching_all = threading.Lock(), threading.Lock()
        self._late_planners = threading.Semaphore(planner_threads())
        self._has_warned = False
        self.returned = 0
        """How often a slide has come back."""

    def read(self, work: Callable[[], T], probes: Callable[[], Probes]) -> T | None:
        """Return `work()`, which reads several slides, or None if one of them has been set aside.

        Work that is overdue continues while the probes run, so slow storage costs no slide.
        """
        calls, waiter = [DaemonCall(work).start()], Waiter()
        try:
            while not (done := waiter.first_done(calls)):
                own = probes()
                if any(slide in self._hung for slide in own) or self._probe(own, calls):
                    return None
                # Every slide answers, so perhaps only one connection has stalled.
                if len(calls) < _MAX_ATTEMPTS and not any(call.done() for call in calls):
                    calls.append(DaemonCall(work).start())
            return done.result()
        finally:
            for call in calls:
                call.abandon()

    def plan(self, slide: int, work: Callable[[], T], open_slide: Callable[[], object]) -> T | None:
        """Return `work()`, or None if it hangs. `update` then returns the call that has made the plan.

        Planning may take any time. It hangs if the slide does not open, or if the process has long been idle.
        """
        idle_limit, waiter = _IDLE_PLANNING * hung_calls.HUNG_SECONDS, Waiter()
        calls = [] if slide in self._hung else [DaemonCall(work).start()]
        while calls:
            if done := waiter.first_done(calls):
                return done.result()
            if waiter.idle_seconds >= idle_limit or self._probe({slide: [open_slide]}, calls):
                break

        def retry() -> T:
            # When a server returns, its slides all answer at once, and planning them together would fill the memory.
            with suppress(OSError):  # An error is an answer too, and planning reports it for this slide alone.
                self._touch(slide)
            has_turn = self._late_planners.acquire(timeout=idle_limit)  # Those that have a turn may hang again.
            try:
                return work()
            finally:
                if has_turn:
                    self._late_planners.release()

        with self._lock:
            self._hung[slide] = _HungSlide(retry, calls)
        return None

    def update(self) -> tuple[list[int], dict[int, DaemonCall[Any]]]:
        """Start the retries that are due. Return the slides that hang, and the calls of those that have answered."""
        now, answered = time.monotonic(), dict[int, DaemonCall[Any]]()
        with self._lock:
            for slide, hung in list(self._hung.items()):
                if done := [call for call in hung.calls if call.done()]:
                    answered[slide], self._has_warned = done[0], False
                    self.returned += 1
                    for call in self._hung.pop(slide).calls:
                        call.abandon()
                # Half of the calls are kept for finding further slides that hang.
                elif now - hung.tried_at >= hung.delay and unfinished_calls() < hung_calls.MAX_CALLS // 2:
                    hung.calls.append(DaemonCall(hung.retry, uses_pools=False).start())
                    hung.tried_at, hung.delay = now, 2 * hung.delay
            return list(self._hung), answered

    def wait_for_one(self, returned_before: int, update: Callable[[], object]) -> bool:
        """Wait until a further slide has come back, and call `update` meanwhile. Return False if no slide hangs."""
        waiter, limit = Waiter(), _LONGEST_WAIT * hung_calls.HUNG_SECONDS
        while True:
            update()
            with self._lock:
                if self.returned > returned_before or not self._hung:
                    return self.returned > returned_before
                hung = f"{len(self._hung)} of {len(self._slides)} slides, such as {self._slides[min(self._hung)].id}"
                must_warn, self._has_warned = not self._has_warned, True
            if must_warn:
                logging.getLogger("tilestream").warning("warning: reads hang on %s; waiting up to %g s", hung, limit)
            if waiter.seconds >= limit:
                raise StorageHangsError(f"reads hang on {hung}, and the rest cannot fill a batch; check their storage")
            waiter.tick()

    def _probe(self, probes: Probes, overdue: list[DaemonCall[Any]]) -> bool:
        """Set aside the slides whose probes hang, and return whether there are any."""
        if not self._set_aside(call_each(probes, until=overdue)):
            return False
        # Several slides suggest a dead server. Finding its other slides as they are drawn would take a minute each.
        if len(self._hung) > 1:
            with self._touching_all:
                others = (slide for slide in range(len(self._slides)) if slide not in self._hung)
                self._set_aside(call_each({slide: [partial(self._touch, slide)] for slide in others}))
        return True

    def _set_aside(self, calls: Mapping[int, DaemonCall[Any]]) -> bool:
        hung = {slide: call for slide, call in calls.items() if not call.done()}
        with self._lock:
            for slide, call in hung.items():
                self._hung.setdefault(slide, _HungSlide(call.work, [call] if call.is_started else []))
        return bool(hung)
