"""One stream of tiles, and the runs that it feeds: all those whose encoders take the same pixels."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch

from ...cohorts.slide_list import SlideSource
from ...encoders.encoder import Encoder
from ...stream.batches import Batch
from ...stream.plan import SlideJob, StreamConfig
from ...stream.slide_report import SlideReport
from ...stream.tile_stream import stream_events
from .messages import News, Task
from .recorder import Recorder


@dataclass(frozen=True)
class Outlet:
    target: int
    encoder: Encoder | None
    batch_size: int
    recorder: Recorder


class Line:
    def __init__(
        self, config: StreamConfig, outlets: list[Outlet], tell: Callable[[News], object], turn: threading.Lock
    ) -> None:
        """Lines take `turn`s at the device."""
        self._config, self._outlets, self._tell, self._turn = config, outlets, tell, turn
        self._inbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._tasks: dict[int, Task] = {}
        self._is_stopped = False

    def offer(self, task: Task) -> None:
        if any(outlet.target in task.standings for outlet in self._outlets):
            self._inbox.put(task)

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(None)

    def run(self) -> None:
        batch_size = max(outlet.batch_size for outlet in self._outlets)
        try:
            with closing(stream_events(self._arrivals(), self._config, batch_size, self._planned)) as events:
                for event in events:
                    if self._is_stopped:
                        return
                    if isinstance(event, Batch):
                        self._add(event)
                    else:
                        self._end(event)
        finally:
            for outlet in self._outlets:
                outlet.recorder.close()

    def _arrivals(self) -> Iterator[SlideSource | None]:
        numbers = count()
        while True:
            # The supervisor sends more only when these have ended, so they must not wait for company.
            if self._inbox.empty():
                next(numbers)
                yield None
            if (task := self._inbox.get()) is None or self._is_stopped:
                return
            self._tasks[index := next(numbers)] = task
            for outlet in self._wanting(task):
                outlet.recorder.wanted[index] = task.standings[outlet.target]
            yield task.source

    def _wanting(self, task: Task) -> list[Outlet]:
        return [outlet for outlet in self._outlets if outlet.target in task.standings]

    def _planned(self, job: SlideJob) -> None:
        if job.plan:
            for outlet in self._wanting(self._tasks[job.index]):
                outlet.recorder.opened[job.index] = job.plan.slide
        self._tell(News(planned=[job.planned_tiles] * len(self._wanting(self._tasks[job.index]))))

    def _add(self, batch: Batch) -> None:
        slide, coords = batch.slide.numpy(), batch.coords.numpy()
        present = np.unique(slide).tolist()
        for outlet in self._outlets:
            wanted = [index for index in present if outlet.target in self._tasks[index].standings]
            rows = slice(None) if wanted == present else np.flatnonzero(np.isin(slide, wanted))
            if wanted:
                outlet.recorder.add(slide[rows], coords[rows], self._values(outlet, batch.images[rows]))
                self._tell(News(tiles=len(slide[rows])))

    def _values(self, outlet: Outlet, images: torch.Tensor) -> torch.Tensor | None:
        if not outlet.encoder:
            return images if outlet.recorder.writer.run.info["settings"]["images"] else None
        with self._turn:
            return torch.cat([outlet.encoder(part, outlet.batch_size) for part in images.split(outlet.batch_size)])

    def _end(self, job: SlideJob) -> None:
        task = self._tasks.pop(job.index)
        for outlet in self._wanting(task):
            outlet.recorder.end(job, partial(self._published, task, outlet.target))

    def _published(self, task: Task, target: int, report: SlideReport) -> None:
        self._tell(News(ended=[(task.number, target, report)]))
