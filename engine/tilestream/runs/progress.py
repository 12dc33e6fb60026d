"""A job's progress in the terminal: a bar with tiles/s and time left, and a line for each slide."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ..stream.slide_report import SlideReport

_COLOURS = {"done": "green", "empty": "yellow", "failed": "red"}


@dataclass
class Summary:
    statuses: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    """Slides that the run held already. They count in `statuses` too."""
    tiles: int = 0
    seconds: float = 0.0

    def add(self, report: SlideReport) -> None:
        self.statuses[report.status] += 1
        self.tiles += report.tiles


def plain_console(quiet: bool) -> Console:
    """Prints slides' names as they are, whatever markup they resemble."""
    return Console(stderr=True, quiet=quiet, soft_wrap=True, markup=False, highlight=False, emoji=False)


class JobProgress:
    def __init__(self, quiet: bool) -> None:
        self._console = plain_console(quiet)
        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), TextColumn("left")
        hidden = quiet or not self._console.is_terminal
        self._bar = Progress(*columns, console=self._console, transient=True, disable=hidden)
        self._task = self._bar.add_task("starting", total=None)
        self.slides = self.ended = 0
        """How many this call has to do, and has done."""
        self._tiles = self._planned_slides = self._planned_tiles = 0
        self._started = time.perf_counter()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def tiles_a_slide(self) -> float:
        """Of those planned so far. Infinite before the first."""
        return max(1, self._planned_tiles / self._planned_slides) if self._planned_slides else math.inf

    def advance(self, tiles: int, planned: list[int]) -> None:
        """Slides that are not planned yet count as much as the average one that is."""
        if not self._planned_slides:
            self._started = time.perf_counter()
        self._tiles += tiles
        self._planned_slides += len(planned)
        self._planned_tiles += sum(planned)
        if self._planned_slides and not self._bar.disable:
            total = max(self.tiles_a_slide * self.slides, self._tiles + 1)
            rate = self._tiles / (time.perf_counter() - self._started)
            description = f"{self.ended}/{self.slides} slides, {self._tiles:,} tiles, {rate:,.0f} tiles/s"
            self._bar.update(self._task, completed=self._tiles, total=total, description=description)

    def end_slide(self, report: SlideReport) -> None:
        self.ended += 1
        self.say(report)

    def note(self, line: str) -> None:
        self._console.print(line, style="yellow")

    def say(self, report: SlideReport) -> None:
        details = [report.reason or f"{report.tiles:,} tiles"]
        if report.damaged_tiles and report.status == "done":
            details.append(f"{report.damaged_tiles} damaged")
        if report.stain_flag:
            details.append(f"stain left as it is ({report.stain_flag})")
        notes = f" [{report.notes}]" if report.notes else ""
        self._console.print(
            f"{report.status:6} {report.slide_id}: {', '.join(details)}{notes}", style=_COLOURS[report.status]
        )


def summary_line(summary: Summary, out: Path) -> str:
    counts = ", ".join(f"{summary.statuses[status]} {status}" for status in ("done", "empty", "failed"))
    resumed = f" ({summary.resumed} already in the run)" if summary.resumed else ""
    speed = f"{summary.tiles:,} tiles in {summary.seconds:.1f} s ({summary.tiles / summary.seconds:,.0f} tiles/s)"
    return f"{counts}{resumed}; {speed}; see {out}"
