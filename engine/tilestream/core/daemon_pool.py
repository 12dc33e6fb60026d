"""Thread pools that survive work which never returns, such as a read from a dead NFS server.

A thread cannot be stopped in such a read. The standard library's pool would lose that thread, and would wait for it
when the process exits. Here the pool replaces it, and the process exits without it.
"""

import concurrent.futures.thread  # noqa: F401  Exit hooks run in reverse order, and ours must run before this one's.
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

T = TypeVar("T")

_ANY_NUMBER = 1 << 30
# Python kills daemon threads at exit, which aborts the process if one is inside PyTorch's C++.
_SECONDS_AT_EXIT = 3

exiting = threading.Event()
_this_thread = threading.local()
_pools: dict[tuple[str, int], "_Pool"] = {}
_unfinished_calls: set["DaemonCall[Any]"] = set()


class _Abandoned(BaseException):
    """Unwinds an abandoned call. It is no `Exception`, so that no reader takes it for damage to a slide."""


class DaemonCall(Future[T]):
    """A call in a thread of its own, which its caller may stop waiting for.

    The call keeps its buffers alive until it returns, so they are not reused while it could still write to them.
    """

    def __init__(self, work: Callable[[], T], uses_pools: bool = True) -> None:
        """Without `uses_pools`, the call does all its work in its own thread, and so never waits for other calls."""
        super().__init__()
        self.work, self.uses_pools = work, uses_pools
        self.is_started = self.is_overdue = self.is_abandoned = False

    def start(self) -> Self:
        self.is_started = True
        _unfinished_calls.add(self)
        self.add_done_callback(_unfinished_calls.discard)
        _pool("tilestream-call" if self.uses_pools else "tilestream-probe", _ANY_NUMBER).put(
            _Task(self.work, self, self)
        )
        return self

    def mark_overdue(self) -> None:
        """Let the call continue outside the pools, which replace the threads that work for it."""
        self.is_overdue = True
        for pool in list(_pools.values()):
            pool.replace_threads_of(self)

    def abandon(self) -> None:
        """Skip the work that the call has not started yet."""
        if not self.done():
            self.is_abandoned = True
            self.mark_overdue()


def current_call() -> DaemonCall[Any] | None:
    """The call for which this thread is working."""
    return getattr(_this_thread, "call", None)


@contextmanager
def working_for(call: DaemonCall[Any] | None) -> Iterator[None]:
    """The work that this thread queues within the block belongs to the call."""
    outer, _this_thread.call = current_call(), call
    try:
        yield
    finally:
        _this_thread.call = outer


@contextmanager
def abandoning() -> Iterator[None]:
    """Abandon the work that the block leaves unfinished, so that the pools replace any thread that hangs in it."""
    call = DaemonCall(lambda: None)
    try:
        with working_for(call):
            yield
    finally:
        call.abandon()


def unfinished_calls() -> int:
    return len(_unfinished_calls)


def submit(pool_name: str, threads: int, work: Callable[[], T]) -> Future[T]:
    """Queue work in the pool with this name and size. It belongs to the current call, if there is one."""
    task = _Task(work, Future(), current_call())
    if task.call and not task.call.uses_pools:
        task.run()
    else:
        _pool(pool_name, threads).put(task)
    return task.future


@dataclass(eq=False)
class _Task:
    work: Callable[[], object]
    future: Future[Any]
    call: DaemonCall[Any] | None

    def run(self) -> None:
        try:
            if self.call and self.call.is_abandoned:
                raise _Abandoned
            with working_for(self.call):
                self.future.set_result(self.work())
        except BaseException as error:
            self.future.set_exception(error)


class _Pool:
    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._queue, self._lock = queue.SimpleQueue[_Task](), threading.Lock()
        self._threads = self._tasks = 0
        self.running: set[_Task] = set()

    def put(self, task: _Task) -> None:
        if exiting.is_set():
            raise RuntimeError("cannot start work while the process is exiting")
        with self._lock:
            self._tasks += 1
            self._queue.put(task)
            self._start_threads()

    def replace_threads_of(self, call: DaemonCall[Any]) -> None:
        with self._lock:
            for task in [task for task in self.running if task.call is call]:
                self.running.remove(task)
                self._remove_thread()

    def _remove_thread(self) -> None:
        """One thread leaves the pool with its task, and will end after it."""
        self._threads, self._tasks = self._threads - 1, self._tasks - 1
        self._start_threads()

    def _start_threads(self) -> None:
        while self._threads < min(self._size, self._tasks):
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        while self._run(self._queue.get()):
            pass

    def _run(self, task: _Task) -> bool:
        """Return whether the thread still belongs to the pool."""
        with self._lock:
            if task.call and task.call.is_overdue and not task.call.is_abandoned:
                self._remove_thread()
            else:
                self.running.add(task)
        task.run()
        with self._lock:
            if task not in self.running:
                return False
            self.running.remove(task)
            self._tasks -= 1
        return True


def _pool(name: str, threads: int) -> _Pool:
    return _pools.get((name, threads)) or _pools.setdefault((name, threads), _Pool(name, threads))


def _before_exit() -> None:
    exiting.set()
    calls = list(_unfinished_calls)
    on_time = [call for call in calls if not call.is_overdue]
    for call in calls:
        call.abandon()
    wait([task.future for pool in list(_pools.values()) for task in list(pool.running) if not task.call])
    wait(on_time, _SECONDS_AT_EXIT)


def _after_fork() -> None:
    """A forked child, such as a DataLoader worker, has the pools but none of their threads."""
    _pools.clear()
    _unfinished_calls.clear()


# An `atexit` hook would run only after Python has waited for the threads that wait for our calls.
threading._register_atexit(_before_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_after_fork)
