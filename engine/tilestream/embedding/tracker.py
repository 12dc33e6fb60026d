"""Accounts for every slide of a job, in each of its runs: in the terminal, the summary and slides.csv."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from ..runs.progress import JobProgress, Summary
from ..runs.replaced import remove_if_redone, replaced_runs
from ..runs.writer import RunWriter
from ..stream.slide_report import SlideReport
from .resume import Standing
from .workers.messages import Ready, Target, Task

_TABLE_SECONDS = 30
_SLIDES_FOR_AN_ESTIMATE = 20
_COORDS_BYTES, _FEATURE_BYTES = 16, 2


class Ledger:
    def __init__(self, targets: list[Target], progress: JobProgress) -> None:
        self._targets, self.progress = targets, progress
        self.summaries = [Summary() for _ in targets]
        self.writers: list[RunWriter] = []
        self._table_due = time.monotonic() + _TABLE_SECONDS
        self._bytes = 0

    def open(self, ready: Ready) -> None:
        self.writers = [
            RunWriter(target.out, *run, may_start=False) for target, run in zip(self._targets, ready.runs, strict=True)
        ]

    def settle(self, target: int, standing: Standing) -> bool:
        """Count a slide that needs no work, or return False."""
        if standing.refusal:
            self.summaries[target].statuses["failed"] += 1
            self.progress.say(self._shown(target, self._store_failure(target, standing, standing.refusal)))
        elif standing.record:
            self.summaries[target].statuses[standing.record["status"]] += 1
            self.summaries[target].resumed += 1
            if standing.updates:
                self.writers[target].update_record(standing.record, standing.updates)
        else:
            if standing.redo_reason:
                self.progress.note(f"redo   {self._name(target, standing.source.id)}: {standing.redo_reason}")
            self.progress.slides += 1
        return bool(standing.refusal or standing.record)

    def end(self, target: int, report: SlideReport) -> None:
        self.summaries[target].add(report)
        self.progress.end_slide(self._shown(target, report))
        run = self.writers[target].run
        width = run.info["encoder"]["width"] if run.info["encoder"] else 0
        self._bytes += report.tiles * (_COORDS_BYTES + _FEATURE_BYTES * width)
        if self.progress.ended == _SLIDES_FOR_AN_ESTIMATE:
            self._warn_of_a_full_disk(run.path)

    def fail(self, task: Task, reason: str) -> None:
        for target, standing in task.standings.items():
            self.end(target, self._store_failure(target, standing, reason))

    def tick(self) -> None:
        if (now := time.monotonic()) > self._table_due:
            for writer in self.writers:
                writer.write_table()
            self._table_due = now + max(_TABLE_SECONDS, 100 * (time.monotonic() - now))

    def close(self) -> None:
        for writer in self.writers:
            writer.tidy()
            writer.write_table()
            for earlier in replaced_runs(writer.run.path):
                if not remove_if_redone(earlier, writer.run):
                    self.progress.note(f"{earlier.path} keeps the results from before --redo, as not all are redone")

    def _warn_of_a_full_disk(self, path: Path) -> None:
        needed = self._bytes / self.progress.ended * (self.progress.slides - self.progress.ended) / 1e9
        if needed > (free := shutil.disk_usage(path).free / 1e9):
            self.progress.note(f"the other slides need about {needed:,.1f} GB, and {free:,.1f} GB are free; make room")

    def _store_failure(self, target: int, standing: Standing, reason: str) -> SlideReport:
        report = SlideReport(standing.source.id, "failed", reason)
        self.writers[target].store(standing.record_of(report, None))
        return report

    def _shown(self, target: int, report: SlideReport) -> SlideReport:
        """The report as the terminal shows it."""
        if report.status == "failed" and self.writers[target].finished_record(report.slide_id):
            report = replace(report, notes="the run keeps its earlier result")
        return replace(report, slide_id=self._name(target, report.slide_id))

    def _name(self, target: int, slide_id: str) -> str:
        return slide_id if len(self._targets) == 1 else f"{self._targets[target].out.name}/{slide_id}"
