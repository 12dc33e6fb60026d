"""Runs steps in a pytest process, and starts a new one after a crash or a time limit."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from threading import Event

from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.steps import Step, files_of

ROOT = Path(__file__).parents[2]

_SECONDS_TO_COLLECT = 150
_PYTEST = [
    *(sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_check.plugin", "-p", "no:cacheprovider"),
    *("--continue-on-collection-errors", "--tb=short", "-v", "-o", "tmp_path_retention_policy=failed"),
]


@dataclass
class Runner:
    steps: list[Step]
    """All the steps, which together decide where a test belongs."""
    results: Results
    work: Path
    deadline: float
    """The value of `time.monotonic()` at which everything stops."""
    rehearse: bool = False
    root: Path = ROOT
    interrupted: Event = field(default_factory=Event)

    def run(self, steps, environment):
        """Run the steps one after another. They share a process, because starting one takes many seconds."""
        used = Counter()
        while not self._must_stop():
            pending = [each for each in steps if not self.results.is_finished(each) and used[each.name] < each.seconds]
            if not pending:
                return
            self._run_process(pending, used, environment)

    def _must_stop(self):
        return self.interrupted.is_set() or time.monotonic() > self.deadline

    def _run_process(self, steps, used, environment):
        events, their_end = Pipe(duplex=False)
        files = {step.name: files_of(step, self.steps, self.root) for step in steps}
        job_file, log_file = (self.work / f"{steps[0].name}.{suffix}" for suffix in ("job.json", "log"))
        job = {"steps": [asdict(step) for step in self.steps], "files": files, "rehearse": self.rehearse}
        job |= {"finished": {step.name: self.results.finished_tests(step) for step in steps}}
        job_file.write_text(json.dumps(job | {"pipe": their_end.fileno()}))
        paths = [ROOT, ROOT / "engine", ROOT / "kernels", os.environ.get("PYTHONPATH")]
        environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        with log_file.open("w") as log, their_end:
            process = subprocess.Popen(
                [*_PYTEST, f"--gpu-check-job={job_file}", *dict.fromkeys(f for own in files.values() for f in own)],
                cwd=self.root,
                env=environment | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[their_end.fileno()],
                process_group=0,
            )
        try:
            failure = self._follow(process, events, steps, used)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            events.close()
        if failure:
            step, test, result = failure
            result["message"] = log_file.read_text(errors="replace")[-4000:]
            # If pytest did not get as far as a test, the step ends here.
            self.results.record(step.name, {test or "starting pytest": result}, is_collection=not test)
            print(self.results.describe(step), flush=True)

    def _follow(self, process, events, steps, used):
        """Record events until the process ends or must be stopped. Return the test that it failed in, if any."""
        named = {step.name: step for step in steps}
        step, test, has_progress = steps[0], None, False
        since, limit = time.monotonic(), _SECONDS_TO_COLLECT
        while not self._must_stop():
            event, elapsed = _next_event(events, process), time.monotonic() - since
            match event:
                case ("collected", tests):
                    for name, own in tests.items():
                        self.results.record(name, own, is_collection=True)
                    has_progress = any(map(self.results.is_finished, steps))
                case ("started", name, test):
                    step, since, limit = named[name], time.monotonic(), named[name].seconds - used[name]
                case ("ended", name, _, result):
                    self.results.record(name, {test: result})
                    used[name] += elapsed
                    # Removing the last test's files can take a while.
                    test, has_progress, since, limit = None, True, time.monotonic(), _SECONDS_TO_COLLECT
                    if self.results.is_finished(step) or used[name] >= step.seconds:
                        print(self.results.describe(step), flush=True)
                        if not self.results.is_finished(step):
                            return None
                case _ if event == "exited" or elapsed > limit:
                    if has_progress and not test:
                        return None
                    used[step.name] += elapsed
                    outcome = "crashed" if event else "timed out"
                    return step, test, {"outcome": outcome, "seconds": round(elapsed, 2)}
        return None


def _next_event(events, process):
    """Return the plugin's next event, "exited", or None after a short wait."""
    has_exited = process.poll() is not None  # A child of a crashed process may keep the pipe open.
    try:
        return events.recv() if events.poll(0.1) else "exited" if has_exited else None
    except EOFError:
        return "exited"
