"""Writes the tiles or features that a stream yields into a run."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from ...core.arrays import Indices, Pixels, all_finite
from ...core.atomic_writes import temporary_path
from ...core.devices import Download
from ...core.errors import SlideError, one_line
from ...core.threads import run_in_threads
from ...runs.run import Record, join_notes
from ...runs.store import StoreWriter
from ...runs.writer import RunWriter, cannot_write, mask_checksum
from ...slides.slide import Slide
from ...stream.focus import Scores
from ...stream.plan import SlideJob
from ...stream.slide_report import SlideReport
from ...tiling.tissue.result import Quality
from ..resume import ResumeState, slide_fingerprints

_QUALITY = {"png": [], "jpg": [cv2.IMWRITE_JPEG_QUALITY, 95]}
_MAX_PENDING_WRITES = 8
# Drawing and syncing a small slide's files takes longer than embedding it.
_PUBLISHERS = 4


class AsyncRunWriter:
    """Writes in threads of its own, so that the GPU never waits for the disk. Their errors go to `on_error`."""

    def __init__(self, writer: RunWriter, precision: str | None, on_error: Callable[[BaseException], object]) -> None:
        self.writer, self._precision, self._on_error = writer, precision, on_error
        self.wanted: dict[int, ResumeState] = {}
        """The slides that this run takes, by their number in the stream."""
        self.opened: dict[int, Slide] = {}
        """The slides that the stream has opened, so that their fingerprints need no second opening."""
        self._outputs: dict[int, SlideOutput] = {}
        self._appender, self._publishers = ThreadPoolExecutor(1), ThreadPoolExecutor(_PUBLISHERS)
        self._free_writes, self._broken = threading.Semaphore(_MAX_PENDING_WRITES), False

    def add(self, slide: Indices, coords: Indices, focus: Scores, values: torch.Tensor | None) -> None:
        download = None if values is None else Download(values)
        self._free_writes.acquire()
        written = self._appender.submit(self._unless_broken, self._write, slide, coords, focus, download)
        written.add_done_callback(lambda _: self._free_writes.release())

    def end(self, job: SlideJob, on_published: Callable[[SlideReport], object]) -> None:
        self._appender.submit(self._publishers.submit, self._unless_broken, self._publish, job, on_published)

    def close(self) -> None:
        self._appender.shutdown()
        self._publishers.shutdown()
        for output in self._outputs.values():
            output.discard()

    def _unless_broken(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            # After a failed write, a slide's files lack rows, so nothing more may be published.
            if not self._broken:
                work(*arguments)
        except BaseException as error:
            self._broken = True
            self._on_error(cannot_write(self.writer.run.path, error) if isinstance(error, OSError) else error)

    def _output(self, index: int) -> "SlideOutput":
        if index not in self._outputs:
            self._outputs[index] = SlideOutput(self.writer, self.wanted[index])
        return self._outputs[index]

    def _write(self, slide: Indices, coords: Indices, focus: Scores, download: Download | None) -> None:
        values = download.result().numpy() if download else None
        indexes, starts = np.unique(slide, return_index=True)
        for index, start, stop in zip(indexes, starts, [*starts[1:], len(slide)], strict=True):
            rows = slice(start, stop)
            self._output(int(index)).add(coords[rows], focus[rows], None if values is None else values[rows])

    def _publish(self, job: SlideJob, on_published: Callable[[SlideReport], object]) -> None:
        report = self._output(job.index).publish(job, self.opened.pop(job.index, None), self._precision)
        self._outputs.pop(job.index).discard()
        del self.wanted[job.index]
        on_published(report)


class SlideOutput:
    """One slide's files, from its first tile until they are published."""

    def __init__(self, writer: RunWriter, state: ResumeState) -> None:
        self._writer, self._state, run = writer, state, writer.run
        self._coords, self._is_finite = [np.empty((0, 2), np.int64)], True
        empty: dict[str, NDArray[Any]] = {"coords": self._coords[0], "focus": np.empty((0, 1), np.float32)}
        if run.info["encoder"]:
            empty["features"] = np.empty((0, run.info["encoder"]["width"]), np.float16)
        self._store = StoreWriter(run.path / "slides", empty)
        self._image_format = run.info["settings"]["images"]
        self._images = temporary_path(run.path / "tiles")
        if self._image_format:
            self._images.mkdir(parents=True)

    def add(self, coords: Indices, focus: Scores, values: NDArray[Any] | None) -> None:
        """`values` are the tiles' features or images, if the run keeps either."""
        self._coords.append(coords.copy())
        if values is None or self._image_format:
            self._store.append(coords=coords, focus=focus)
            if values is not None:
                self._save_images(coords, values)
        else:
            self._is_finite &= all_finite(values)
            self._store.append(coords=coords, focus=focus, features=values)

    def publish(self, job: SlideJob, slide: Slide | None, precision: str | None) -> SlideReport:
        report, run = replace(job.report), self._writer.run
        if not self._is_finite and report.status != "failed":
            report.fail("the encoder gave features that are not finite in float16; check its weights and --precision")
        limit = self._state.most_damaged_tiles
        if report.status != "failed" and limit is not None and report.damaged_tiles > limit:
            report.fail(
                f"its file has changed and has {report.damaged_tiles} damaged tiles; copy it again, or give --redo"
            )
        fields = self._fingerprints(slide, report) if report.status != "failed" else {}
        if report.status == "failed":
            report.tiles, self._coords = 0, self._coords[:1]
        masks = {}
        if job.picture and job.outline:
            masks["jpg"] = job.picture.with_tiles(np.concatenate(self._coords), report.tile_side or 0)
            outline = job.outline.geojson()
            if self._writer.is_mask_edited(report.slide_id, outline):
                note = f"masks/{report.slide_id}.geojson is kept, as it may hold your corrections"
                report.notes = join_notes(report.notes, note)
            else:
                masks["geojson"], fields["mask_checksum"] = outline, mask_checksum(outline)
        record = self._state.record_of(report, precision) | fields
        folders = {}
        if report.status != "failed":
            quality = Quality(report.folded_fraction, report.left_out_fraction, report.stain_strength)
            record |= self._store.record_fields() | {"tissue_flags": quality.flags}
            folders[run.store_path(report.slide_id)] = self._store.finish(record)
            if self._image_format:
                folders[run.path / "tiles" / report.slide_id] = self._images
        self._writer.publish(record, folders, masks, self._state.is_other_slide or report.status == "empty")
        return report

    def discard(self) -> None:
        """Remove whatever was not published."""
        self._store.close()
        shutil.rmtree(self._images, ignore_errors=True)

    def _fingerprints(self, slide: Slide | None, report: SlideReport) -> Record:
        """Return the slide's fingerprints, or fail it if its file can no longer be read."""
        try:
            if slide and slide.opened_with[1] == "auto":
                return slide_fingerprints(slide, report.level)
            # Fingerprints must not depend on --reader. A file that only another reader opens has none.
            with suppress(SlideError), self._state.source.open() as reopened:
                return slide_fingerprints(reopened, report.level)
        except (SlideError, OSError) as error:
            report.fail(one_line(error))
        return {}

    def _save_images(self, coords: Indices, images: Pixels) -> None:
        def save(start: int, stop: int) -> None:
            for (x, y), image in zip(coords[start:stop], images[start:stop], strict=True):
                bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
                _, data = cv2.imencode(f".{self._image_format}", bgr, _QUALITY[self._image_format])
                (self._images / f"{x}_{y}.{self._image_format}").write_bytes(data.data)

        run_in_threads(len(coords), save)
