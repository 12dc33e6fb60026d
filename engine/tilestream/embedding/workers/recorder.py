"""Puts what a stream yields into a run."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ...core.arrays import Indices
from ...runs.writer import RunWriter, cannot_write
from ...slides.slide import Slide
from ...stream.plan import SlideJob
from ...stream.slide_report import SlideReport
from ..resume import Standing
from .slide_output import SlideOutput

_WRITES_BEHIND = 8
# Drawing and syncing a small slide's files takes longer than embedding it.
_PUBLISHERS = 4


class Recorder:
    """Writes in threads of its own, so that the GPU never waits for the disk. They tell `failed` of any error."""

    def __init__(self, writer: RunWriter, precision: str | None, failed: Callable[[BaseException], object]) -> None:
        self.writer, self._precision, self._failed = writer, precision, failed
        self.wanted: dict[int, Standing] = {}
        """The slides that this run takes, by their number in the stream."""
        self.opened: dict[int, Slide] = {}
        """Those that the stream has opened, so that their fingerprints need no second opening."""
        self._outputs: dict[int, SlideOutput] = {}
        self._in_order, self._publishers = ThreadPoolExecutor(1), ThreadPoolExecutor(_PUBLISHERS)
        self._room, self._broken = threading.Semaphore(_WRITES_BEHIND), False

    def add(self, slide: Indices, coords: Indices, values: torch.Tensor | None) -> None:
        copied = None
        if values is not None and values.is_cuda:
            stream = torch.cuda.current_stream(values.device)
            values = values.to("cpu", non_blocking=True)
            copied = stream.record_event(torch.cuda.Event(blocking=True))
        self._room.acquire()
        written = self._in_order.submit(self._unless_broken, self._write, slide, coords, values, copied)
        written.add_done_callback(lambda _: self._room.release())

    def end(self, job: SlideJob, published: Callable[[SlideReport], object]) -> None:
        self._in_order.submit(self._publishers.submit, self._unless_broken, self._publish, job, published)

    def close(self) -> None:
        self._in_order.shutdown()
        self._publishers.shutdown()
        for output in self._outputs.values():
            output.discard()

    def _unless_broken(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            # After a failed write, a slide's files lack rows: nothing more may be published.
            if not self._broken:
                work(*arguments)
        except BaseException as error:
            self._broken = True
            self._failed(cannot_write(self.writer.run.path, error) if isinstance(error, OSError) else error)

    def _output(self, index: int) -> SlideOutput:
        if index not in self._outputs:
            self._outputs[index] = SlideOutput(self.writer, self.wanted[index])
        return self._outputs[index]

    def _write(
        self, slide: Indices, coords: Indices, values: torch.Tensor | None, copied: torch.cuda.Event | None
    ) -> None:
        if copied:
            copied.synchronize()
        indexes, starts = np.unique(slide, return_index=True)
        for index, start, stop in zip(indexes, starts, [*starts[1:], len(slide)], strict=True):
            self._output(int(index)).add(coords[start:stop], None if values is None else values.numpy()[start:stop])

    def _publish(self, job: SlideJob, published: Callable[[SlideReport], object]) -> None:
        report = self._output(job.index).publish(job, self.opened.pop(job.index, None), self._precision)
        self._outputs.pop(job.index).discard()
        del self.wanted[job.index]
        published(report)
