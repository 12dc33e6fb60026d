"""Puts what a stream yields into a run."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ..runs.tile_lists import TileLists
from ..runs.writer import RunWriter
from ..slides.reader import Indices
from ..stream.batches import Batch
from ..stream.plan import SlideJob
from ..stream.report import SlideReport
from ..stream.tile_stream import TileStream
from ..threads import core_count
from .progress import JobProgress, Summary
from .resume import Standing, standing
from .slide_output import SlideOutput

_WRITES_BEHIND = 8
_TABLE_SECONDS = 30


class Recorder:
    """Writes in a thread of its own, in order, so that the GPU never waits for the disk.

    Takes the slides that the run holds already out of the stream.
    """

    def __init__(self, writer: RunWriter, stream: TileStream, progress: JobProgress, precision: str | None) -> None:
        self._writer, self._stream, self._progress, self._precision = writer, stream, progress, precision
        self._outputs: dict[int, SlideOutput] = {}
        self._thread, self._behind = ThreadPoolExecutor(1), deque[Future[None]]()
        self._broken, self._table_due = False, 0.0
        self.summary = Summary()

        slide_mpp, lists = stream.recipe.settings.slide_mpp, stream.recipe.tiles_of

        def selection_of(slide_id: str) -> str:
            listed = lists.fingerprint(slide_id) if isinstance(lists, TileLists) else ""
            return stream.recipe.regions.fingerprint(slide_id) + listed

        with ThreadPoolExecutor(4 * core_count()) as pool:
            standings = list(
                pool.map(lambda source: standing(source, writer.run, slide_mpp, selection_of), stream.slides)
            )
        self._todo: list[Standing] = []
        for each in standings:
            if each.record is None:
                self._todo.append(each)
            elif each.refusal:
                self.summary.statuses["failed"] += 1
                progress.say(SlideReport(each.source.id, "failed", each.refusal))
            else:
                self.summary.statuses[each.record["status"]] += 1
                self.summary.resumed += 1
        stream.slides = [each.source for each in self._todo]

    def add(self, batch: Batch, values: torch.Tensor | None) -> None:
        copied = None
        if values is not None and values.is_cuda:
            stream = torch.cuda.current_stream(values.device)
            values = values.to("cpu", non_blocking=True)
            copied = stream.record_event(torch.cuda.Event(blocking=True))
        self._later(self._write, batch.slide.numpy(), batch.coords.numpy(), values, copied)
        self._progress.advance(self._stream, batch)

    def end(self, job: SlideJob) -> None:
        self._later(self._publish, job)

    def close(self) -> None:
        try:
            while self._behind:
                self._behind.popleft().result()
        finally:
            self._thread.shutdown(cancel_futures=True)
            for output in self._outputs.values():
                output.discard()
            self._writer.write_table()

    def _later(self, work: Callable[..., None], *arguments: Any) -> None:
        def unless_broken() -> None:
            # After a failed write, a slide's files lack rows: nothing more may be published.
            if not self._broken:
                self._broken = True
                work(*arguments)
                self._broken = False

        self._behind.append(self._thread.submit(unless_broken))
        if len(self._behind) > _WRITES_BEHIND:
            self._behind.popleft().result()

    def _output(self, index: int) -> SlideOutput:
        if index not in self._outputs:
            self._outputs[index] = SlideOutput(self._writer, self._todo[index])
        return self._outputs[index]

    def _write(
        self, slide: Indices, coords: Indices, values: torch.Tensor | None, copied: torch.cuda.Event | None
    ) -> None:
        if copied:
            copied.synchronize()
        indexes, starts = np.unique(slide, return_index=True)
        for index, start, stop in zip(indexes, starts, [*starts[1:], len(slide)], strict=True):
            self._output(int(index)).add(coords[start:stop], None if values is None else values.numpy()[start:stop])

    def _publish(self, job: SlideJob) -> None:
        self._output(job.index).publish(job, self._precision)
        self._outputs.pop(job.index).discard()
        self.summary.add(job.report)
        self._progress.end_slide(job.report, self._stream.planned_tiles[job.index])
        if (now := time.monotonic()) > self._table_due:
            self._writer.write_table()
            self._table_due = now + max(_TABLE_SECONDS, 100 * (time.monotonic() - now))
