"""The result of `embed --dry-run`."""

from dataclasses import dataclass
from pathlib import Path

_SLIDES_SHOWN = 20


@dataclass(frozen=True)
class RunEstimate:
    """What a job would add to one run."""

    path: Path
    pending: list[str]
    """The slides that would be processed."""
    finished: list[str]
    """The slides that the run holds already."""
    failing: dict[str, str]
    """The reason for each slide that is known to fail."""
    sampled_slides: int = 0
    """The number of slides that were planned. The others are estimated from their sizes."""
    tiles: int = 0
    tiles_error: int = 0
    """The standard error of `tiles` that comes from the choice of slides. It is 0 if all were planned."""
    seconds: float = 0.0
    disk_bytes: int = 0
    stream_tiles_per_second: float | None = None
    """The speed of one device without the encoder. It is None if the sample has no tiles."""
    encoder_tiles_per_second: float | None = None

    def summary(self) -> str:
        counts = f"{len(self.pending):,} to process, {len(self.finished):,} already finished"
        lines = [f"{self.path}: {counts}, {len(self.failing):,} would fail"]
        lines += [f"  {slide_id}: {reason}" for slide_id, reason in list(self.failing.items())[:_SLIDES_SHOWN]]
        if len(self.failing) > _SLIDES_SHOWN:
            lines.append(f"  and {len(self.failing) - _SLIDES_SHOWN:,} more")
        if self.pending:
            error = f" (standard error {self.tiles_error:,})" if self.tiles_error else ""
            lines.append(f"  about {self.tiles:,} tiles{error}, from planning {self.sampled_slides} of the slides")
        if self.stream_tiles_per_second and self.encoder_tiles_per_second:
            lines.append(
                f"  on one device, reading runs at {self.stream_tiles_per_second:,.0f} tiles/s "
                f"and the encoder at {self.encoder_tiles_per_second:,.1f} tiles/s"
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class DryRun:
    """The expected size of an `embed` job on this machine."""

    runs: list[RunEstimate]
    """One for each encoder, in the order in which they were given."""
    device: str
    """The device that was timed."""
    devices: int
    """The number of devices that the job would use."""
    free_bytes: int
    """The free space where the runs would be written."""

    @property
    def tiles(self) -> int:
        return sum(run.tiles for run in self.runs)

    @property
    def hours(self) -> float:
        return sum(run.seconds for run in self.runs) / 3600

    @property
    def disk_bytes(self) -> int:
        return sum(run.disk_bytes for run in self.runs)

    @property
    def failure(self) -> str:
        failing = {slide_id for run in self.runs for slide_id in run.failing}
        return f"{len(failing)} slides would fail" if failing else ""

    def summary(self) -> str:
        devices = self.device if self.devices == 1 else f"{self.devices} GPUs"
        room = f"{_size(self.free_bytes)} are free" + (", so make room" if self.disk_bytes > self.free_bytes else "")
        total = f"{self.tiles:,} tiles, {_duration(self.hours)} on {devices} and {_size(self.disk_bytes)} of disk"
        return "\n".join([*(run.summary() for run in self.runs), f"expect {total} ({room}); nothing was written"])


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{60 * hours:.0f} minutes" if hours >= 2 / 60 else f"{3600 * hours:.0f} seconds"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
