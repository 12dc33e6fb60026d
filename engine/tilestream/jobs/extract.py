"""`embed` and `tile`: stream slides into a run folder."""

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..cohorts.slide_list import Slides
from ..devices import resolve_device
from ..encoders.encoder import Encoder
from ..encoders.settings import EncoderSettings
from ..errors import InputError, one_line
from ..runs.writer import RunWriter
from ..slides.reader import Indices
from ..stream.batches import Batch
from ..stream.plan import SlideJob
from ..stream.report import SlideReport
from ..stream.tile_stream import TileStream
from ..threads import core_count
from ..tiling.settings import TileSettings
from .progress import JobProgress
from .resume import Standing, standing
from .settings import ComputeSettings, ImageSettings
from .slide_output import SlideOutput

# These let a slide be read at all, or choose its decoder. They do not change a finished slide.
_FREE_TO_CHANGE = ("slide_mpp", "upsample", "reader")
_WRITES_BEHIND = 8
_TABLE_SECONDS = 30


@dataclass
class Summary:
    statuses: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    """Slides that the run held already. They count in `statuses` too."""
    tiles: int = 0
    seconds: float = 0.0


def embed(
    slides: Slides,
    out: Path,
    tiles: TileSettings,
    model: EncoderSettings,
    compute: ComputeSettings,
    quiet: bool = False,
) -> Summary:
    # Made first, so that bad input is refused before any weights are fetched.
    stream = TileStream(slides, device=compute.device, **asdict(tiles))
    encoder = Encoder(model, resolve_device(compute.device))
    stream = stream_for(encoder, stream.slides, tiles, compute)
    size = stream.recipe.size
    width = encoder(torch.zeros((1, size, size, 3), dtype=torch.uint8, device=encoder.device.memory), stream.batch_size)
    description = encoder.describe() | {"width": width.shape[1]}
    return _extract(
        stream, out, lambda batch: encoder(batch.images, stream.batch_size), quiet, description, encoder.precision
    )


def tile(
    slides: Slides, out: Path, tiles: TileSettings, images: ImageSettings, compute: ComputeSettings, quiet: bool = False
) -> Summary:
    batch_size = compute.batch_size or max(1, 256**3 // tiles.size**2)
    stream = TileStream(slides, device=compute.device, batch_size=batch_size, **asdict(tiles))
    if images.images:
        return _extract(stream, out, lambda batch: batch.images, quiet, images=images.image_format)
    return _extract(stream, out, lambda batch: None, quiet)


def stream_for(encoder: Encoder, slides: Slides, tiles: TileSettings, compute: ComputeSettings) -> TileStream:
    return TileStream(
        slides,
        batch_size=compute.batch_size or encoder.batch_size(tiles.size),
        device=encoder.device,
        resize_to=encoder.preprocessing.size,
        filter=encoder.preprocessing.filter,
        **asdict(tiles),
    )


def _extract(
    stream: TileStream,
    out: Path,
    compute: Callable[[Batch], torch.Tensor | None],
    quiet: bool,
    encoder: dict[str, Any] | None = None,
    precision: str | None = None,
    images: str | None = None,
) -> Summary:
    recipe, started = stream.recipe, time.perf_counter()
    settings = {name: value for name, value in asdict(recipe.settings).items() if name not in _FREE_TO_CHANGE}
    settings |= {"stain_target": asdict(recipe.target), "images": images}
    try:
        writer = RunWriter(out, settings, encoder)
        with JobProgress(quiet) as progress, closing(_Recorder(writer, stream, progress, precision)) as recorder:
            if stream.slides:
                with closing(stream.events()) as events:
                    for event in events:
                        if isinstance(event, Batch):
                            recorder.add(event, compute(event))
                        else:
                            recorder.end(event)
    except OSError as error:
        raise InputError(f"cannot write {out} ({one_line(error)}); make room or choose another --out") from error
    recorder.summary.seconds = time.perf_counter() - started
    return recorder.summary


class _Recorder:
    """Writes in a thread of its own, in order, so that the GPU never waits for the disk.

    Takes the slides that the run holds already out of the stream.
    """

    def __init__(self, writer: RunWriter, stream: TileStream, progress: JobProgress, precision: str | None) -> None:
        self._writer, self._stream, self._progress, self._precision = writer, stream, progress, precision
        self._outputs: dict[int, SlideOutput] = {}
        self._thread, self._behind = ThreadPoolExecutor(1), deque[Future[None]]()
        self._broken, self._table_due = False, 0.0
        self.summary = Summary()

        slide_mpp = stream.recipe.settings.slide_mpp
        with ThreadPoolExecutor(4 * core_count()) as pool:
            standings = list(pool.map(lambda source: standing(source, writer.run, slide_mpp), stream.slides))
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
        self.summary.statuses[job.report.status] += 1
        self.summary.tiles += job.report.tiles
        self._progress.end_slide(job.report, self._stream.planned_tiles[job.index])
        if (now := time.monotonic()) > self._table_due:
            self._writer.write_table()
            self._table_due = now + max(_TABLE_SECONDS, 100 * (time.monotonic() - now))
