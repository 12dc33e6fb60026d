"""What a job that writes slides tells its user: a progress bar, a line for each slide, and the final counts."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ..core.notation import counted
from ..stream.slide_report import SlideReport
from .decisions import describe_rejected
from .flags import summarise_flags
from .run import Run

_COLOURS = {"done": "green", "empty": "yellow", "failed": "red"}


@dataclass
class JobCounts:
    statuses: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    """Slides that the run held already. They count in `statuses` too."""
    tiles: int = 0
    seconds: float = 0.0
    flags: dict[str, list[str]] | None = None
    """The flags of this job's slides, if it wrote a run. They were compared with all of the run's slides."""

    def add(self, report: SlideReport) -> None:
        self.statuses[report.status] += 1
        self.tiles += report.tiles

    def summary(self, details: Path) -> str:
        counts = ", ".join(f"{self.statuses[status]} {status}" for status in ("done", "empty", "failed"))
        resumed = f" ({self.resumed} already in the run)" if self.resumed else ""
        speed = f"{self.tiles:,} tiles in {self.seconds:.1f} s ({self.tiles / self.seconds:,.0f} tiles/s)"
        flagged = f"; {summarise_flags(self.flags.values())}" if self.flags and self.statuses["done"] else ""
        return f"{counts}{resumed}; {speed}{flagged}; see {details}"


class WrittenRun(Run):
    """The run that a job has just written. With several encoders it is the first, and `runs` has them all."""

    def __init__(self, counts: dict[Path, JobCounts]) -> None:
        super().__init__(next(iter(counts)))
        self._counts = counts

    @property
    def runs(self) -> list[Run]:
        """One run for each encoder, in the order in which they were given."""
        return [Run(path) for path in self._counts]

    def summary(self) -> str:
        return "\n".join(counts.summary(path / "slides.csv") for path, counts in self._counts.items())

    @property
    def failure(self) -> str:
        failed = {path: counts.statuses["failed"] for path, counts in self._counts.items()}
        return "; ".join(
            f"{counted(count, 'slide')} failed; see {path / 'slides.csv'}" for path, count in failed.items() if count
        )


@dataclass(frozen=True)
class ExportResult:
    path: Path
    counts: JobCounts
    rejected: dict[str, str]
    """The slides that were left out because they were rejected, each with the user's comment."""

    def summary(self) -> str:
        notes = [f"note: {describe_rejected(self.rejected)}"] if self.rejected else []
        return "\n".join([*notes, self.counts.summary(self.path)])

    @property
    def failure(self) -> str:
        failed = self.counts.statuses["failed"]
        return f"{failed} slides were not exported to {self.path}" if failed else ""


def plain_console(quiet: bool) -> Console:
    """Return a console that prints slide names unchanged, even if they look like markup."""
    return Console(stderr=True, quiet=quiet, soft_wrap=True, markup=False, highlight=False, emoji=False)


class JobProgress:
    def __init__(self, quiet: bool) -> None:
        self._console = plain_console(quiet)
        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), TextColumn("left")
        hidden = quiet or not self._console.is_terminal
        self._bar = Progress(*columns, console=self._console, transient=True, disable=hidden)
        self._task = self._bar.add_task("starting", total=None)
        self.slides = self.ended = 0
        """How many slides this job has to process, and how many of those have ended."""
        self._tiles = self._planned_slides = self._planned_tiles = 0
        self._started = time.perf_counter()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def tiles_per_slide(self) -> float:
        """The average over the slides planned so far. It is infinite before the first."""
        return max(1, self._planned_tiles / self._planned_slides) if self._planned_slides else math.inf

    def advance(self, tiles: int, planned: list[int]) -> None:
        """Slides that are not planned yet count as much as the average one that is."""
        if not self._planned_slides:
            self._started = time.perf_counter()
        self._tiles += tiles
        self._planned_slides += len(planned)
        self._planned_tiles += sum(planned)
        if self._planned_slides and not self._bar.disable:
            total = max(self.tiles_per_slide * self.slides, self._tiles + 1)
            rate = self._tiles / (time.perf_counter() - self._started)
            description = f"{self.ended}/{self.slides} slides, {self._tiles:,} tiles, {rate:,.0f} tiles/s"
            self._bar.update(self._task, completed=self._tiles, total=total, description=description)

    def end_slide(self, report: SlideReport) -> None:
        self.ended += 1
        self.print_slide(report)

    def note(self, line: str) -> None:
        self._console.print(line, style="yellow")

    def print_slide(self, report: SlideReport) -> None:
        details = [report.reason or f"{report.tiles:,} tiles"]
        if report.damaged_tiles and report.status == "done":
            details.append(f"{report.damaged_tiles} damaged")
        if report.stain_flag:
            details.append(f"stain not normalised ({report.stain_flag})")
        notes = f" [{report.notes}]" if report.notes else ""
        self._console.print(
            f"{report.status:6} {report.slide_id}: {', '.join(details)}{notes}", style=_COLOURS[report.status]
        )
