"""The pytest plugin that selects the tests of some steps, and tells the runner when each one starts and ends."""

import json
import os
import re
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from benchmarks.gpu_check.steps import Step, owner

DEVICE_FIXTURES = ("device", "torch_device", "kernel_device")

# After some errors, such as an illegal address, every CUDA call in the process fails.
_CUDA_ERROR = re.compile(r"CUDA[ _]?\w*error|AcceleratorError", re.IGNORECASE)


def devices_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {parameters[name] for name in DEVICE_FIXTURES if isinstance(parameters.get(name), str)}


def gpu_conditions(item):
    """The conditions of the test's `skipif` marks whose reason starts with "no GPU"."""
    marks = item.iter_markers("skipif")
    return [mark.args[0] for mark in marks if mark.kwargs.get("reason", "").startswith("no GPU")]


def select(items, steps, rehearse):
    """Return the GPU tests of each step. A rehearsal has the CPU form of the first ones instead."""
    found = {step.name: {selector: [] for selector in step.selectors} for step in steps}
    for item in items:
        devices, conditions = devices_of(item), gpu_conditions(item)
        if match := owner(re.sub(r"\[cpu\b", "[cuda", item.nodeid) if rehearse else item.nodeid, steps):
            step, selector = match
            if devices:
                is_wanted = bool(devices & ({"cpu", "hosted"} if rehearse else {"cuda"}))
            else:
                is_wanted = (bool(conditions) or "::" in selector) and not (rehearse and any(conditions))
            if is_wanted:
                found[step.name][selector].append(item)
    limit = 1 if rehearse else None
    return {name: [item for own in groups.values() for item in own[:limit]] for name, groups in found.items()}


def pytest_addoption(parser):
    parser.addoption("--gpu-check-job", help="The JSON file in which the runner says what to run.")


def pytest_configure(config):
    config.pluginmanager.register(Reporter(json.loads(Path(config.getoption("gpu_check_job")).read_text())))


class Reporter:
    def __init__(self, job):
        os.set_inheritable(job["pipe"], False)
        self._job, self._runner = job, Connection(job["pipe"], readable=False)
        self._uncollected, self._step_of = {}, {}

    def pytest_collectreport(self, report):
        if not report.passed:
            self._uncollected[report.nodeid] = {"outcome": report.outcome, "message": _message(report)}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        selected = select(items, [Step(**each) for each in self._job["steps"]], self._job["rehearse"])
        items.clear()
        tests = {}
        for name, finished in self._job["finished"].items():
            remaining = [item for item in selected[name] if item.nodeid not in finished]
            items += remaining
            self._step_of |= {item.nodeid: name for item in remaining}
            tests[name] = {item.nodeid: {"outcome": "not run"} for item in remaining}
            tests[name] |= {file: each for file, each in self._uncollected.items() if file in self._job["files"][name]}
        self._runner.send(("collected", tests))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self._reports, step = [], self._step_of[item.nodeid]
        self._runner.send(("started", step, item.nodeid))
        handled = yield
        worst = min(self._reports, key=lambda report: ("failed", "skipped", "passed").index(report.outcome))
        result = {"outcome": worst.outcome, "seconds": round(sum(report.duration for report in self._reports), 2)}
        if not worst.passed:
            result["message"] = _message(worst)
        if measures := [value for key, value in item.user_properties if key == "measure"]:
            result["measures"] = measures
        self._runner.send(("ended", step, item.nodeid, result))
        if worst.failed and _CUDA_ERROR.search(worst.longreprtext):
            item.session.shouldstop = "the remaining tests need a new process"
        return handled

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)


def _message(report):
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext[-4000:]
