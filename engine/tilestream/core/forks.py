"""Keeps a forked child, which has only the thread that forked, from waiting for its parent's other threads.

A lock that another thread held stays locked in the child for ever, so a fork waits until no thread is reading a slide.
A read takes many locks: those of imports, Numba, `cached_property` in Python 3.11, OpenSSL and the name resolver.
"""

import concurrent.futures.thread  # noqa: F401
import os
import threading
import time
import weakref
from contextlib import ContextDecorator

# A thread that has been inside for this long is waiting for its storage, and must not stop every fork.
_LONGEST_WAIT_S = 30.0

_inherited: list[object] = []


def destroy_only_in_this_process(resource: object, owner: object) -> None:
    """Keep `resource` alive for as long as `owner`, and in a forked child for ever. It must not refer to `owner`.

    This is for an object whose destructor joins threads. A child that collected it would hang or crash.
    """
    weakref.finalize(owner, _keep_if_inherited, resource, os.getpid())


def _keep_if_inherited(resource: object, creator: int) -> None:
    if os.getpid() != creator:
        _inherited.append(resource)


class ForkGuard(ContextDecorator):
    """Marks code that a fork must not interrupt. It can be nested, and any number of threads can be inside."""

    def __init__(self) -> None:
        self._changed, self._forking = threading.Condition(threading.Lock()), 0
        self._entered_at: dict[int, list[float]] = {}

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._forking and thread not in self._entered_at:
                self._changed.wait()
            self._entered_at.setdefault(thread, []).append(time.monotonic())

    def __exit__(self, *_: object) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._entered_at[thread].pop()
            if not self._entered_at[thread]:
                del self._entered_at[thread]
                self._changed.notify_all()

    def close(self) -> None:
        """Keep other threads out, and wait for those inside to leave."""
        own = threading.get_ident()
        with self._changed:
            self._forking += 1
            while others := [times[0] for thread, times in self._entered_at.items() if thread != own]:
                if not self._changed.wait(max(0, max(others) + _LONGEST_WAIT_S - time.monotonic())):
                    break

    def open(self) -> None:
        with self._changed:
            self._forking = max(0, self._forking - 1)  # Ctrl-C may have interrupted `close` of an earlier guard.
            self._changed.notify_all()

    def reset(self) -> None:
        own = threading.get_ident()
        self._changed, self._forking = threading.Condition(threading.Lock()), 0
        self._entered_at = {thread: times for thread, times in self._entered_at.items() if thread == own}


reading = ForkGuard()
"""Around opening a slide and reading from it."""
requesting = ForkGuard()
"""Around the work of the network threads. It closes second, because a read needs them in order to end."""

# The last hook to be registered runs first. Those of thread pools and logging take locks that a read needs, so their
# modules are imported above.
for _guard in (requesting, reading):
    os.register_at_fork(before=_guard.close, after_in_parent=_guard.open, after_in_child=_guard.reset)
