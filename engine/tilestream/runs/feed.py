"""A run's own tiles, streamed from its slides again, for a network to learn from or to score."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Indices
from ..core.devices import Device, record_stream
from ..core.errors import SlideError
from ..slides.slide import Slide
from ..stain.vahadane import StainFits, StainTarget
from ..stream.batches import Batch
from ..stream.samplers import Sampler, TwoLevelSampler
from ..stream.slide_report import SlideReport
from ..stream.tile_stream import TileStream
from ..tiling.settings import Stain
from .pixels import RunPixels, stain_fit_of
from .run import Run
from .tile_lists import check_extent

_CPU_BATCH, _GPU_BATCH = 32, 256


@dataclass(frozen=True)
class TileAppearance:
    """The size and colour processing of the tiles that a network gets."""

    size: int
    stain: Stain
    stain_target: dict[str, Any] | None
    icc: bool

    @classmethod
    def of(cls, run: Run, size: int) -> Self:
        """Return the colour processing that the run's encoder was given."""
        settings = run.info["settings"]
        return cls(size, settings.get("stain") or "none", settings.get("stain_target"), bool(settings.get("icc")))


class TileFeed:
    """`tiles` maps each slide to its coordinates, or to None for all. A batch's `slide` is an index into `slides`."""

    def __init__(
        self, pixels: RunPixels, tiles: Mapping[str, Indices | None], appearance: TileAppearance, device: Device
    ) -> None:
        self.slides, self.device = list(tiles), device
        self.faults: dict[str, str] = {}
        """The reason for each slide that `every` could not finish."""
        self._run, self._appearance = pixels.run, appearance
        self._sources: list[SlideSource] = [pixels.source(slide_id) for slide_id in tiles]
        self._id_in_run = {source.id: slide_id for source, slide_id in zip(self._sources, tiles, strict=True)}
        if len(self._id_in_run) < len(self.slides):
            raise SlideError(f"two slides of {self._run.path} have files of one name; give each its own in --slides")
        self._coords = {name: self._run.coords(name) if own is None else own for name, own in tiles.items()}
        self._total = sum(map(len, self._coords.values()))

    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        slide_id = self._id_in_run[slide.id]
        record = self._run.usable_record(slide_id)
        check_extent(self._run.path, record, slide)
        return self._coords[slide_id], record["tile_side"]

    def fingerprint(self, slide_id: str) -> str:
        own = self._id_in_run[slide_id]
        side = self._run.usable_record(own)["tile_side"]
        return f"{side} {hashlib.sha256(self._coords[own].tobytes()).hexdigest()}"

    def stain_fit(self, slide_id: str) -> StainFits | None:
        """The fit that the run stored, unless it was made on other colours than this feed reads."""
        if self._appearance.icc != bool(self._run.info["settings"].get("icc")):
            return None
        return stain_fit_of(self._run.usable_record(self._id_in_run[slide_id]))

    def epochs(self, tiles_per_slide: int, batch_size: int, seed: int) -> "SampledBatches":
        """Each epoch draws new tiles. A batch is spread evenly over as many slides as it can be."""
        batch_size = min(batch_size, self._total)
        slides = max(n for n in range(1, min(batch_size, len(self.slides)) + 1) if batch_size % n == 0)
        steps = math.ceil(tiles_per_slide * len(self.slides) / batch_size)
        return SampledBatches(
            self._stream(batch_size, TwoLevelSampler(slides, steps=steps, seed=seed, rank=0, ranks=1)), False
        )

    def sample(self, tiles_per_slide: int) -> "SampledBatches":
        """Each epoch gives the same tiles, with some of every slide."""
        sampler = TwoLevelSampler(1, steps=len(self.slides), rank=0, ranks=1)
        return SampledBatches(self._stream(min(tiles_per_slide, self._total), sampler), True)

    def every(self) -> Iterator[Batch]:
        with closing(self._stream(self.device.choose(gpu=_GPU_BATCH, cpu=_CPU_BATCH)).events()) as events:
            for event in events:
                if isinstance(event, Batch):
                    record_stream(event.images)
                    yield event
                elif event.report.status == "failed":
                    self.faults[self.slides[event.index]] = event.report.reason

    def _stream(self, batch_size: int, sampler: Sampler | None = None) -> TileStream:
        appearance = self._appearance
        options: dict[str, Any] = {"tiles_of": self, "max_background": 1, "upsample": True, "icc": appearance.icc}
        stream = TileStream(
            self._sources, appearance.size, 0.5, appearance.stain, sampler, batch_size, self.device, **options
        )
        if appearance.stain_target:
            stream.config = replace(stream.config, target=StainTarget(**appearance.stain_target))
        return stream


class SampledBatches:
    """Yields one epoch of a sampler's batches on each iteration. A slide that fails raises `SlideError`."""

    def __init__(self, stream: TileStream, repeats: bool) -> None:
        self._stream, self._repeats = stream, repeats
        stream.plan(_refuse_failed)

    def __iter__(self) -> Iterator[Batch]:
        if self._repeats:
            self._stream.step = 0
        with closing(self._stream.sampled()) as batches:
            yield from batches
        for report in self._stream.reports.values():
            _refuse_failed(report)


def _refuse_failed(report: SlideReport) -> None:
    if report.status == "failed":
        raise SlideError(f"{report.slide_id}: {report.reason}")
