"""What the jobs that write runs or exports return."""

from dataclasses import dataclass
from pathlib import Path

from .progress import Summary, summary_line
from .run import Run


class WrittenRun(Run):
    """A run that a job has just written. `summaries` has each run that the job wrote, and this is the first."""

    def __init__(self, summaries: dict[Path, Summary]) -> None:
        super().__init__(next(iter(summaries)))
        self.summaries = summaries

    @property
    def runs(self) -> list[Run]:
        """One run for each encoder, in the order in which they were given."""
        return [Run(path) for path in self.summaries]

    def summary(self) -> str:
        return "\n".join(summary_line(summary, path / "slides.csv") for path, summary in self.summaries.items())

    @property
    def failure(self) -> str:
        failed = {path: summary.statuses["failed"] for path, summary in self.summaries.items()}
        return "; ".join(f"{count} slides failed; see {path / 'slides.csv'}" for path, count in failed.items() if count)


@dataclass(frozen=True)
class ExportResult:
    path: Path
    counts: Summary

    def summary(self) -> str:
        return summary_line(self.counts, self.path)

    @property
    def failure(self) -> str:
        failed = self.counts.statuses["failed"]
        return f"{failed} slides were not exported to {self.path}" if failed else ""
