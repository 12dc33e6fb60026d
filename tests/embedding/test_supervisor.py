"""The supervisor's decisions, with simulated workers."""

from collections import Counter
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

from tilestream.core.errors import InputError
from tilestream.embedding.workers import supervisor
from tilestream.embedding.workers.messages import SlideTask, WorkerInfo, WorkerUpdate
from tilestream.runs.progress import JobProgress


class Simulated:
    """Ends one slide in each update. It crashes if it is `broken`, or holds a pair of slide and run in `poison`."""

    def __init__(self, poison, broken=False, starts=True):
        self.poison, self.broken, self.starts, self.held, self.is_ready = poison, broken, starts, [], False

    def send(self, tasks):
        self.held += [(task.number, run_index) for task in tasks for run_index in task.states]

    def receive(self):
        if not self.is_ready:
            self.is_ready = self.starts
            return WorkerUpdate(ready=WorkerInfo([], 0, 1) if self.starts else None)
        if self.held and (self.broken or self.poison & set(self.held[:3])):
            return WorkerUpdate(crash="boom")
        return WorkerUpdate(
            ended=[(*self.held[0], SimpleNamespace(tiles=1, number=self.held.pop(0)[0]))] if self.held else []
        )

    def close(self, gracefully):
        pass


def outcomes(factories, slides, runs=1, failed_before=()):
    found = Counter()
    tracker = SimpleNamespace(
        end=lambda run_index, report: found.update([(report.number, run_index, "done")]),
        fail=lambda task, _: found.update((task.number, run_index, "failed") for run_index in task.states),
        write_tables_if_due=lambda: None,
        progress=JobProgress(quiet=True),
    )
    pool = SimpleNamespace(first=lambda: factories[0], members=lambda _: factories)
    state = lambda number: SimpleNamespace(failed_before=number in failed_before)  # noqa: E731
    with closing(supervisor.Supervisor(pool, tracker, timeout=0.05)) as running:
        running.process(
            [SlideTask(number, None, dict.fromkeys(range(runs), state(number))) for number in range(slides)]
        )
    return found


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(supervisor, "_POLL_SECONDS", 0)
    supervisor.random.seed(0)


@given(st.sets(st.tuples(st.integers(0, 99), st.integers(0, 1)), max_size=5), st.integers(1, 4))
def test_every_slide_ends_once_and_only_those_that_crash_fail(poison, workers):
    found = outcomes([partial(Simulated, poison)] * workers, 100, runs=2)
    pairs = [(number, run_index) for number in range(100) for run_index in range(2)]
    assert found == Counter((*pair, "failed" if pair in poison else "done") for pair in pairs)


@pytest.mark.parametrize(("slides", "failed_before"), [(300, ()), (34, range(30))])
def test_a_run_of_bad_slides_does_not_end_the_job(slides, failed_before):
    found = outcomes([partial(Simulated, {(number, 0) for number in range(30)})], slides, failed_before=failed_before)
    assert found == Counter((number, 0, "failed" if number < 30 else "done") for number in range(slides))


@pytest.mark.parametrize("fault", [{"broken": True}, {"starts": False}])
def test_a_bad_gpu_fails_no_slide(monkeypatch, fault):
    monkeypatch.setattr(supervisor, "_MIN_START_SECONDS", 0)
    found = outcomes([partial(Simulated, set()), partial(Simulated, set(), **fault)], 500)
    assert found == Counter((number, 0, "done") for number in range(500))


def test_a_worker_that_never_starts_is_given_up(monkeypatch):
    monkeypatch.setattr(supervisor, "_MIN_START_SECONDS", 0)
    with pytest.raises(InputError, match=r"did not start for 0\.3 s"):
        outcomes([partial(Simulated, set(), starts=False)], 3)
