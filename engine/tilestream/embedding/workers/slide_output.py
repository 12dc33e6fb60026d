"""One slide's files, from its first tile until they are published."""

import shutil
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Indices, Pixels
from ...core.atomic_writes import temporary_path
from ...core.errors import SlideError, one_line
from ...core.threads import run_in_threads
from ...runs.run import Record
from ...runs.store import StoreWriter
from ...runs.writer import RunWriter, mask_checksum
from ...slides.slide import Slide
from ...stream.plan import SlideJob
from ...stream.slide_report import SlideReport
from ..resume import Standing, slide_fingerprints

_QUALITY = {"png": [], "jpg": [cv2.IMWRITE_JPEG_QUALITY, 95]}


class SlideOutput:
    def __init__(self, writer: RunWriter, standing: Standing) -> None:
        self._writer, self._standing, run = writer, standing, writer.run
        self._coords, self._is_finite = [np.empty((0, 2), np.int64)], True
        empty: dict[str, NDArray[Any]] = {"coords": self._coords[0]}
        if run.info["encoder"]:
            empty["features"] = np.empty((0, run.info["encoder"]["width"]), np.float16)
        self._store = StoreWriter(run.path / "slides", empty)
        self._image_format = run.info["settings"]["images"]
        self._images = temporary_path(run.path / "tiles")
        if self._image_format:
            self._images.mkdir(parents=True)

    def add(self, coords: Indices, values: NDArray[Any] | None) -> None:
        """`values` are the tiles' features or images, if the run keeps either."""
        self._coords.append(coords.copy())
        if values is None or self._image_format:
            self._store.append(coords=coords)
            if values is not None:
                self._save_images(coords, values)
        else:
            # By its exponent bits, as NumPy is slow at float16.
            self._is_finite &= bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)
            self._store.append(coords=coords, features=values)

    def publish(self, job: SlideJob, slide: Slide | None, precision: str | None) -> SlideReport:
        report, run = replace(job.report), self._writer.run
        if not self._is_finite and report.status != "failed":
            report.fail("the encoder gave features that are not finite in float16; check its weights and --precision")
        limit = self._standing.most_damaged_tiles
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
            if self._writer.is_mask_edited(report.slide_id, outline := job.outline.geojson()):
                note = f"masks/{report.slide_id}.geojson is kept, as it may hold your corrections"
                report.notes = "; ".join(filter(None, [report.notes, note]))
            else:
                masks["geojson"], fields["mask_checksum"] = outline, mask_checksum(outline)
        record = self._standing.record_of(report, precision) | fields
        folders = {}
        if report.status != "failed":
            record |= self._store.hashes()
            folders[run.store_path(report.slide_id)] = self._store.finish(record)
            if self._image_format:
                folders[run.path / "tiles" / report.slide_id] = self._images
        self._writer.publish(record, folders, masks)
        return report

    def discard(self) -> None:
        """Remove whatever was not published."""
        self._store.close()
        shutil.rmtree(self._images, ignore_errors=True)

    def _fingerprints(self, slide: Slide | None, report: SlideReport) -> Record:
        """Fails the slide if its file can no longer be read."""
        try:
            if slide and slide.opened_with[1] == "auto":
                return slide_fingerprints(slide, report.level)
            # Fingerprints must not depend on --reader. A file that only another reader opens has none.
            with suppress(SlideError), self._standing.source.open() as reopened:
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
