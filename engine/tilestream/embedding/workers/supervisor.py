"""Hands slides to workers as they become free, and replaces the workers that crash or hang.

A worker holds many slides at once, so any of them may have caused a crash. Each is retried alone, on another worker
if there is one. Only a slide that crashes that worker too has failed.
"""

import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from ...core.errors import InputError
from ..settings import WorkerSettings
from ..tracker import RunTracker
from .handles import InProcessHandle, RayCluster, RayHandle, SubprocessHandle, WorkerHandle
from .messages import SlideTask, WorkerConfig, WorkerInfo, WorkerUpdate

WorkerFactory = Callable[[], WorkerHandle]

_POLL_SECONDS = 0.01
_MAX_IN_FLIGHT = 64
# Streams that read the same slides must stay close enough to share the page cache.
_TILES_BETWEEN_STREAMS, _MIN_IN_FLIGHT = 40_000, 4
# A worker gets longer to start, since it may have to download weights.
_START_TIMEOUT_FACTOR, _MIN_START_SECONDS = 6, 120
_MAX_FAILED_STARTS = 2
# Bad slides are often neighbours in the list. So a worker that keeps crashing is tested with random slides, and is
# removed only if it crashes on those too.
_CRASHES_UNTIL_TESTED, _CRASHES_UNTIL_REMOVED = 3, 12


class WorkerPool:
    def __init__(self, config: WorkerConfig, settings: WorkerSettings) -> None:
        self._workers_per_device = settings.workers
        self._cluster = RayCluster(settings.ray, config.device, settings.workers) if settings.ray else None
        self._config = replace(
            config,
            device=self._cluster.device if self._cluster else config.device,
            workers_per_device=max(1, settings.workers),
            uses_every_gpu=":" not in config.device,
        )
        if self._cluster and not self._cluster.slots:
            self.close()
            raise InputError(f"the Ray cluster at {settings.ray} has no worker nodes; start some")

    def first(self) -> WorkerFactory:
        return self._factories(replace(self._config, is_first=True), gpus=[])[0]

    def members(self, gpus: list[int]) -> list[WorkerFactory]:
        """Return a function for each worker, including the first, that starts or restarts it."""
        return self._factories(self._config, gpus)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()

    def _factories(self, config: WorkerConfig, gpus: list[int]) -> list[WorkerFactory]:
        if self._cluster:
            return [partial(RayHandle, config, slot) for slot in self._cluster.slots]
        if not self._workers_per_device:
            return [partial(InProcessHandle, config)]
        devices = [f"cuda:{index}" for index in gpus] if gpus and config.uses_every_gpu else [config.device]
        return [partial(SubprocessHandle, replace(config, device=each)) for each in devices * self._workers_per_device]


@dataclass(eq=False)
class _WorkerSlot:
    """The state of one worker, which lasts across its restarts."""

    start: WorkerFactory
    handle: WorkerHandle | None = None
    is_ready: bool = False
    in_flight: dict[int, SlideTask] = field(default_factory=dict)
    is_isolated: bool = False
    """Whether it holds a slide that must be processed alone."""
    polled_at: float = 0.0
    silent_seconds: float = 0.0
    failed_starts: int = 0
    crashes: int = 0
    """The number of crashes since it last finished a slide."""
    pending_failures: list[tuple[SlideTask, str]] = field(default_factory=list)
    """The retried slides that crashed it, with the reason. They fail once the worker has shown that it works."""


class Supervisor:
    def __init__(self, pool: WorkerPool, tracker: RunTracker, timeout: float) -> None:
        self._pool, self._tracker, self._progress, self._timeout = pool, tracker, tracker.progress, timeout
        self._slots = [_WorkerSlot(pool.first())]
        self._waiting = deque[SlideTask]()
        self._retries = deque[tuple[SlideTask, _WorkerSlot]]()
        """The slides to retry, each with the worker that crashed while holding it."""
        self._info: WorkerInfo | None = None
        self._poll(self._slots[0])

    def wait_until_ready(self) -> WorkerInfo:
        while not self._info:
            time.sleep(_POLL_SECONDS)
            self._poll(self._slots[0])
        return self._info

    def process(self, tasks: list[SlideTask]) -> None:
        """Return once every task has ended."""
        self._waiting.extend(sorted(tasks, key=lambda task: task.failed_before))
        factories = self._pool.members(self.wait_until_ready().gpus)
        self._slots[0].start = factories[0]
        self._slots += [_WorkerSlot(factory) for factory in factories[1 : len(tasks)]]
        while self._waiting or self._retries or any(slot.in_flight for slot in self._slots):
            for slot in list(self._slots):
                self._poll(slot)
            self._tracker.write_tables_if_due()
            time.sleep(_POLL_SECONDS)
        for slot in self._slots:
            self._confirm_failures(slot)

    def close(self) -> None:
        with ThreadPoolExecutor(max(1, len(self._slots))) as threads:
            closing = [threads.submit(slot.handle.close, slot.is_ready) for slot in self._slots if slot.handle]
        for future in closing:
            future.result()

    def _poll(self, slot: _WorkerSlot) -> None:
        if not slot.handle:
            slot.handle, slot.silent_seconds = slot.start(), 0.0
            slot.handle.send([])
        update, now = slot.handle.receive(), time.monotonic()
        # At most a second counts, so that a pause of the supervisor or of the whole job is not taken for a hang.
        slot.silent_seconds += min(1.0, now - slot.polled_at)
        slot.polled_at = now
        if update or (slot.is_ready and not slot.in_flight):
            slot.silent_seconds = 0.0
        if update:
            self._apply(slot, update)
        timeout = self._timeout if slot.is_ready else max(_MIN_START_SECONDS, _START_TIMEOUT_FACTOR * self._timeout)
        if update and update.refusal and (slot.is_ready or not self._info):
            raise InputError(update.refusal)
        if update and (update.crash or update.refusal):
            self._handle_crash(slot, update.crash or update.refusal)
        elif slot.silent_seconds > timeout:
            fault = "made no progress" if slot.is_ready else "did not start"
            self._handle_crash(slot, f"it {fault} for {timeout:g} s, see --timeout")
        elif update is not None:
            tasks = self._next_tasks(slot) if slot.is_ready else []
            slot.in_flight |= {task.number: task for task in tasks}
            slot.handle.send(tasks)

    def _apply(self, slot: _WorkerSlot, update: WorkerUpdate) -> None:
        if update.ready:
            self._info, slot.is_ready, slot.failed_starts = self._info or update.ready, True, 0
        self._progress.advance(update.tiles, update.planned)
        for number, run_index, report in update.ended:
            task = slot.in_flight.pop(number)
            if remaining := {other: state for other, state in task.states.items() if other != run_index}:
                slot.in_flight[number] = replace(task, states=remaining)
            self._tracker.end(run_index, report)
            if report.tiles:
                slot.crashes = 0
                self._confirm_failures(slot)

    def _next_tasks(self, slot: _WorkerSlot) -> list[SlideTask]:
        is_only_worker = not any(other.is_ready for other in self._slots if other is not slot)
        retries = [(task, crashed) for task, crashed in self._retries if is_only_worker or crashed is not slot]
        is_tested = slot.crashes >= _CRASHES_UNTIL_TESTED
        if slot.in_flight and (retries or is_tested or slot.is_isolated):
            return []
        slot.is_isolated = bool(retries) or is_tested
        if is_tested and self._waiting:
            task = random.choice(self._waiting)
            self._waiting.remove(task)
            return [task]
        if retries:
            retry = random.choice(retries) if is_tested else retries[0]
            self._retries.remove(retry)
            return [replace(retry[0], is_retry=True)]
        count = min(len(self._waiting), self._in_flight_limit() - len(slot.in_flight))
        return [self._waiting.popleft() for _ in range(count)]

    def _in_flight_limit(self) -> int:
        """Return how many slides a worker may hold."""
        limit = _MAX_IN_FLIGHT
        if self._info and self._info.streams > 1:
            limit = min(limit, max(_MIN_IN_FLIGHT, int(_TILES_BETWEEN_STREAMS / self._progress.tiles_per_slide)))
        if len(self._slots) == 1:
            return limit
        # The limit shrinks towards the end, so that all workers finish together.
        return min(limit, max(2, len(self._waiting) // (2 * len(self._slots))))

    def _handle_crash(self, slot: _WorkerSlot, cause: str) -> None:
        assert slot.handle
        slot.handle.close(gracefully=False)
        lost = list(slot.in_flight.values())
        if not slot.is_ready:
            slot.failed_starts += 1
        if not (lost and all(task.failed_before for task in lost)):
            slot.crashes += 1
        slot.handle, slot.in_flight, slot.is_ready = None, {}, False
        if lost and lost[0].is_retry:
            slot.pending_failures.append((lost[0], f"it crashed a worker twice, the second time alone ({cause})"))
        elif lost:
            # Each run is retried separately, since only one of the encoders may crash.
            for task in lost:
                self._retries += [(replace(task, states={index: state}), slot) for index, state in task.states.items()]
            self._progress.note(f"a worker crashed ({cause}); trying its {len(lost)} slides again, one by one")
        if slot.crashes >= _CRASHES_UNTIL_REMOVED or slot.failed_starts >= _MAX_FAILED_STARTS:
            self._slots.remove(slot)
            if not self._slots:
                self._confirm_failures(slot)
                raise InputError(f"the workers keep crashing ({cause}); see `tilestream doctor`, then run it again")
            self._retries += [(task, slot) for task, _ in slot.pending_failures]
            self._progress.note(f"continuing without a worker that keeps crashing ({cause})")

    def _confirm_failures(self, slot: _WorkerSlot) -> None:
        for task, reason in slot.pending_failures:
            self._tracker.fail(task, reason)
        slot.pending_failures.clear()
