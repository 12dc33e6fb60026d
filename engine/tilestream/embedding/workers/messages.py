"""What passes between the supervisor and a worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...cohorts.slide_list import SlideSource
from ...encoders.settings import EncoderSettings
from ...stream.slide_report import SlideReport
from ...tiling.settings import TileSettings
from ..resume import Standing


@dataclass(frozen=True)
class Target:
    """One run to fill."""

    out: Path
    tiles: TileSettings
    model: EncoderSettings | None = None
    images: str | None = None


@dataclass(frozen=True)
class Assignment:
    targets: list[Target]
    coords_from: Path | None
    device: str
    batch_size: int | None
    workers_a_device: int = 1
    every_gpu_has_one: bool = False
    is_first: bool = False
    """Only the first worker may start a run. The others must agree with it."""
    redone: frozenset[str] | None = None
    """With `--redo`, the ids of the slides of all shards."""


@dataclass(frozen=True, eq=False)
class Task:
    number: int
    source: SlideSource
    standings: dict[int, Standing]
    """For each target that lacks the slide."""
    is_suspect: bool = False

    @property
    def failed_before(self) -> bool:
        return any(standing.failed_before for standing in self.standings.values())


@dataclass(frozen=True)
class Ready:
    runs: list[tuple[dict[str, Any], dict[str, Any] | None]]
    """Each target's settings and encoder, as its run records them."""
    gpus: int
    """Of the worker's machine, or 0 if it is on the CPU."""
    streams: int


@dataclass
class News:
    """Since the last."""

    ready: Ready | None = None
    planned: list[int] = field(default_factory=list)
    """The number of tiles of each slide that was planned."""
    tiles: int = 0
    ended: list[tuple[int, int, SlideReport]] = field(default_factory=list)
    """Task, target and report."""
    refusal: str = ""
    """Why the job cannot go on."""
    crash: str = ""
    """Why this worker cannot."""

    def __bool__(self) -> bool:
        return any(vars(self).values())
