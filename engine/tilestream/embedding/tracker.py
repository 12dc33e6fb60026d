"""Accounts for every slide of a job, in each of its runs: in the terminal, the summary and slides.csv."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from ..runs.progress import JobCounts, JobProgress
from ..runs.store import bytes_per_tile
from ..runs.writer import RunWriter
from ..stream.slide_report import SlideReport
from .resume import ResumeState
from .workers.messages import RunSpec, SlideTask, WorkerInfo

_TABLE_SECONDS = 30
_SLIDES_FOR_AN_ESTIMATE = 20


class RunTracker:
    """Its methods name a run by its index in `specs`."""

    def __init__(self, specs: list[RunSpec], progress: JobProgress) -> None:
        self._specs, self.progress = specs, progress
        self.counts = [JobCounts() for _ in specs]
        self.writers: list[RunWriter] = []
        self._slide_ids = [list[str]() for _ in specs]
        self._table_due = time.monotonic() + _TABLE_SECONDS
        self._bytes = 0

    def open(self, info: WorkerInfo) -> None:
        """Open the runs that the first worker has started."""
        self.writers = [
            RunWriter(spec.out, settings, encoder, may_start=False)
            for spec, (settings, encoder) in zip(self._specs, info.runs, strict=True)
        ]

    def admit(self, run_index: int, state: ResumeState) -> bool:
        """Return whether the slide must be processed. A slide that is refused or finished is counted at once."""
        writer, counts = self.writers[run_index], self.counts[run_index]
        self._slide_ids[run_index].append(state.slide_id)
        for record in state.failed_instances:
            writer.withdraw(record)
        kept_in = writer.withdraw(state.obsolete) if state.obsolete else None
        if state.refusal:
            counts.statuses["failed"] += 1
            self.progress.print_slide(self._shown(run_index, self._store_failure(run_index, state, state.refusal)))
            return False
        if state.record:
            counts.statuses[state.record["status"]] += 1
            counts.resumed += 1
            if state.updates:
                writer.update_record(state.record, state.updates)
            return False
        if state.redo_reason:
            moved = f"; the earlier result is kept in {kept_in} until the slide is done" if kept_in else ""
            self.progress.note(f"redo   {self._name(run_index, state.slide_id)}: {state.redo_reason}{moved}")
        self.progress.slides += 1
        return True

    def end(self, run_index: int, report: SlideReport) -> None:
        self.counts[run_index].add(report)
        self.progress.end_slide(self._shown(run_index, report))
        run = self.writers[run_index].run
        width = run.info["encoder"]["width"] if run.info["encoder"] else 0
        self._bytes += report.tiles * bytes_per_tile(width)
        if self.progress.ended == _SLIDES_FOR_AN_ESTIMATE:
            self._warn_of_a_full_disk(run.path)

    def fail(self, task: SlideTask, reason: str) -> None:
        for run_index, state in task.states.items():
            self.end(run_index, self._store_failure(run_index, state, reason))

    def write_tables_if_due(self) -> None:
        """Rewrite slides.csv now and then, in at most 1% of the job's time."""
        now = time.monotonic()
        if now > self._table_due:
            for writer in self.writers:
                writer.write_table()
            self._table_due = now + max(_TABLE_SECONDS, 100 * (time.monotonic() - now))

    def close(self) -> None:
        for run_index, writer in enumerate(self.writers):
            writer.tidy()
            flags = writer.write_table()
            self.counts[run_index].flags = {each: flags.get(each, []) for each in self._slide_ids[run_index]}
            for folder in writer.remove_superseded():
                self.progress.note(f"{folder} keeps earlier results that the run lacks; delete it if you need none")

    def _warn_of_a_full_disk(self, path: Path) -> None:
        needed = self._bytes / self.progress.ended * (self.progress.slides - self.progress.ended) / 1e9
        if needed > (free := shutil.disk_usage(path).free / 1e9):
            self.progress.note(f"the other slides need about {needed:,.1f} GB, and {free:,.1f} GB are free; make room")

    def _store_failure(self, run_index: int, state: ResumeState, reason: str) -> SlideReport:
        report = SlideReport(state.slide_id, "failed", reason)
        self.writers[run_index].store(state.record_of(report, None))
        return report

    def _shown(self, run_index: int, report: SlideReport) -> SlideReport:
        """Return the report as the terminal shows it."""
        if report.status == "failed" and self.writers[run_index].finished_record(report.slide_id):
            report = replace(report, notes="the run keeps its earlier result")
        return replace(report, slide_id=self._name(run_index, report.slide_id))

    def _name(self, run_index: int, slide_id: str) -> str:
        return slide_id if len(self._specs) == 1 else f"{self._specs[run_index].out.name}/{slide_id}"
