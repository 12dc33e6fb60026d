"""One stream of tiles, which feeds all the runs whose encoders take the same pixels."""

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
from ...core.arrays import Indices
from ...encoders.encoder import Encoder
from ...stream.batches import Batch
from ...stream.focus import Scores
from ...stream.plan import SlideJob, StreamConfig
from ...stream.slide_report import SlideReport
from ...stream.tile_stream import stream_events
from .messages import SlideTask, WorkerUpdate
from .output import AsyncRunWriter


@dataclass(frozen=True)
class PipelineOutput:
    """One run that a pipeline feeds."""

    run_index: int
    encoder: Encoder | None
    batch_size: int
    sink: AsyncRunWriter


@dataclass(frozen=True)
class _SubmittedBatch:
    output: PipelineOutput
    slide: Indices
    coords: Indices
    focus: Scores
    parts: list[Callable[[], torch.Tensor]]
    """Functions that return the features or images, in order. There is none if the run keeps only coordinates."""


class EmbedPipeline:
    def __init__(
        self,
        config: StreamConfig,
        outputs: list[PipelineOutput],
        send_update: Callable[[WorkerUpdate], object],
        device_lock: threading.Lock,
    ) -> None:
        """The pipelines of a worker share `device_lock`, so that only one encoder runs at a time."""
        self._config, self._outputs, self._send_update, self._device_lock = config, outputs, send_update, device_lock
        self._queue: queue.SimpleQueue[SlideTask | None] = queue.SimpleQueue()
        self._tasks: dict[int, SlideTask] = {}
        self._submitted: list[_SubmittedBatch] = []
        self._is_stopped = False

    def submit(self, task: SlideTask) -> None:
        if any(output.run_index in task.states for output in self._outputs):
            self._queue.put(task)

    def stop(self) -> None:
        self._is_stopped = True
        self._queue.put(None)

    def run(self) -> None:
        batch_size = max(output.batch_size for output in self._outputs)
        try:
            with closing(stream_events(self._sources(), self._config, batch_size, self._on_planned)) as events:
                for event in events:
                    if self._is_stopped:
                        return
                    if isinstance(event, Batch):
                        self._add(event)
                    else:
                        self._end(event)
        finally:
            for output in self._outputs:
                output.sink.close()

    def _sources(self) -> Iterator[SlideSource | None]:
        numbers = count()
        while True:
            # None flushes the stream. The supervisor may send no more slides until the current ones have ended.
            if self._queue.empty():
                next(numbers)
                yield None
            task = self._queue.get()
            if task is None or self._is_stopped:
                return
            index = next(numbers)
            self._tasks[index] = task
            for output in self._outputs_for(task):
                output.sink.wanted[index] = task.states[output.run_index]
            yield task.source

    def _outputs_for(self, task: SlideTask) -> list[PipelineOutput]:
        return [output for output in self._outputs if output.run_index in task.states]

    def _on_planned(self, job: SlideJob) -> None:
        if job.plan:
            for output in self._outputs_for(self._tasks[job.index]):
                output.sink.opened[job.index] = job.plan.slide
        self._send_update(WorkerUpdate(planned=[job.planned_tiles] * len(self._outputs_for(self._tasks[job.index]))))

    def _add(self, batch: Batch) -> None:
        slide, coords, focus = batch.slide.numpy(), batch.coords.numpy(), batch.focus.numpy()
        present, submitted = np.unique(slide).tolist(), []
        for output in self._outputs:
            wanted = [index for index in present if output.run_index in self._tasks[index].states]
            rows = slice(None) if wanted == present else np.flatnonzero(np.isin(slide, wanted))
            if wanted:
                parts = self._submit_images(output, batch.images[rows])
                submitted.append(_SubmittedBatch(output, slide[rows], coords[rows], focus[rows], parts))
        # The previous batch is collected only now, so that the device has work while its result is checked.
        self._collect()
        self._submitted = submitted

    def _submit_images(self, output: PipelineOutput, images: torch.Tensor) -> list[Callable[[], torch.Tensor]]:
        if not output.encoder:
            return [lambda: images] if output.sink.writer.run.info["settings"]["images"] else []
        with self._device_lock:
            return [output.encoder.submit(part, output.batch_size) for part in images.split(output.batch_size)]

    def _collect(self) -> None:
        for batch in self._submitted:
            with self._device_lock:
                parts = [part() for part in batch.parts]
            values = torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)
            batch.output.sink.add(batch.slide, batch.coords, batch.focus, values)
            self._send_update(WorkerUpdate(tiles=len(batch.slide)))
        self._submitted = []

    def _end(self, job: SlideJob) -> None:
        self._collect()
        task = self._tasks.pop(job.index)
        for output in self._outputs_for(task):
            output.sink.end(job, partial(self._on_published, task, output.run_index))

    def _on_published(self, task: SlideTask, run_index: int, report: SlideReport) -> None:
        self._send_update(WorkerUpdate(ended=[(task.number, run_index, report)]))
