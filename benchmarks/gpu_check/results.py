"""The JSON file of `make gpu-check`, which is written again after every test."""

import json
import threading
from collections import Counter

FAILURES = ("failed", "crashed", "timed out")


class Results:
    """`setting` holds what must stay the same when a run is continued. `code` is a hash of the source files."""

    def __init__(self, path, setting, code):
        self.path, self._code, self._lock = path, code, threading.Lock()
        stored = json.loads(path.read_text("utf-8")) if path.exists() else {"setting": setting, "steps": {}}
        if stored.get("setting") != setting:
            raise SystemExit(f"{path} is from another device or other packages; delete it, or give another --out")
        self._stored, self.steps = stored, stored["steps"]

    def tests(self, step):
        return self.steps.get(step.name, {}).get("tests", {})

    def finished_tests(self, step):
        return [test for test, result in self.tests(step).items() if result["outcome"] != "not run"]

    def is_finished(self, step):
        return step.name in self.steps and len(self.finished_tests(step)) == len(self.tests(step))

    def has_failed(self, step):
        return any(result["outcome"] in FAILURES for result in self.tests(step).values())

    def forget(self, step):
        self.steps.pop(step.name, None)

    def record(self, name, tests, is_collection=False):
        """A collection replaces the tests that have not run, since some may have been renamed."""
        with self._lock:
            entry = self.steps.setdefault(name, {"code": self._code, "tests": {}})
            kept = {
                test: result
                for test, result in entry["tests"].items()
                if not is_collection or result["outcome"] != "not run"
            }
            entry["tests"] = kept | tests
            if not any(result["outcome"] != "not run" for result in kept.values()):
                entry["code"] = self._code
            unfinished = self.path.with_name(f".{self.path.name}")
            unfinished.write_text(json.dumps(self._stored, indent=1), "utf-8")
            unfinished.replace(self.path)

    def describe(self, step):
        """One line with the outcomes of a step's tests."""
        if step.name not in self.steps:
            return f"{step.name:14}not run"
        tests = self.tests(step).values()
        counts = ", ".join(f"{count} {name}" for name, count in Counter(each["outcome"] for each in tests).items())
        seconds = sum(each.get("seconds", 0) for each in tests)
        is_older = self.steps[step.name]["code"] != self._code
        return f"{step.name:14}{counts or 'no tests'} in {seconds:.0f} s" + ", with older code" * is_older

    def summary(self, steps):
        """The first failure of each step and the reasons for skipping, and every measurement."""
        lines = []
        for step in steps:
            lines.append(self.describe(step))
            tests = self.tests(step)
            failed = [test for test, result in tests.items() if result["outcome"] in FAILURES]
            lines += [f"    {tests[test]['outcome']}: {test}" for test in failed[:1]]
            lines += sorted({f"    {each['message'][:110]}" for each in tests.values() if each["outcome"] == "skipped"})
            for test, result in tests.items():
                if "measures" in result and len(tests) > 1:
                    lines.append(f"    {test.partition('::')[2]}")
                lines += [f"      {format_measure(**measure)}" for measure in result.get("measures", ())]
        return "\n".join(lines)


def format_measure(name, value, target):
    number = "-" if value is None else f"{value:,.{0 if value > 99 or value % 1 == 0 else 2}f}"
    return f"{name:40}{number:>12}   {target}".rstrip()
