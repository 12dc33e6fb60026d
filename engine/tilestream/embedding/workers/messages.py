"""What passes between the supervisor and a worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...cohorts.settings import TableLike
from ...cohorts.slide_list import SlideSource
from ...encoders.settings import EncoderSettings
from ...stream.slide_report import SlideReport
from ...tiling.settings import TileSettings
from ..resume import ResumeState


@dataclass(frozen=True)
class RunSpec:
    """One run that a job fills."""

    out: Path
    tiles: TileSettings
    model: EncoderSettings | None = None
    images: str | None = None


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is told when it starts."""

    runs: list[RunSpec]
    coords_from: TableLike | None
    device: str
    batch_size: int | None
    workers_per_device: int = 1
    uses_every_gpu: bool = False
    is_first: bool = False
    """Only the first worker may start a run. The others must agree with it."""
    redone: frozenset[str] | None = None
    """With `--redo`, the ids of the slides of all shards."""
    min_focus: float | None = None


@dataclass(frozen=True, eq=False)
class SlideTask:
    number: int
    source: SlideSource
    states: dict[int, ResumeState]
    """The slide's state in each run that needs it, by the run's index."""
    is_retry: bool = False
    """Whether the slide is being tried alone, after a worker crashed while holding it."""

    @property
    def failed_before(self) -> bool:
        return any(state.failed_before for state in self.states.values())


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker reports once it has loaded its encoders."""

    runs: list[tuple[dict[str, Any], dict[str, Any] | None]]
    """The settings and the encoder of each run, as the run records them."""
    gpus: list[int]
    """The numbers of the usable GPUs in the worker's machine. It is empty if the worker is on the CPU."""
    streams: int


@dataclass
class WorkerUpdate:
    """What has happened in a worker since its previous update."""

    ready: WorkerInfo | None = None
    planned: list[int] = field(default_factory=list)
    """The number of tiles of each slide that was planned."""
    tiles: int = 0
    ended: list[tuple[int, int, SlideReport]] = field(default_factory=list)
    """The task's number, the run's index and the report of each slide that has ended."""
    refusal: str = ""
    """Why the whole job cannot continue."""
    crash: str = ""
    """Why this worker cannot continue."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, later: "WorkerUpdate") -> None:
        self.ready = self.ready or later.ready
        self.planned += later.planned
        self.tiles += later.tiles
        self.ended += later.ended
        self.refusal = self.refusal or later.refusal
        self.crash = self.crash or later.crash
