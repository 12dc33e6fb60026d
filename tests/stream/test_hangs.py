"""A sampler's stream on slides whose reads never return."""

import errno
import shutil
import threading
import time
import warnings
from itertools import islice
from pathlib import Path

import pytest

import tilestream as ts
from tests.stream.test_random_access import assert_pixels_are_openslides, stream, tiles
from tests.support.files import write_tiff
from tests.support.hangs import HungFiles
from tilestream.core import hung_calls
from tilestream.slides.decoding import cpu
from tilestream.stream import hung_slides, plan_cache, random_access
from tilestream.stream.hung_slides import HUNG

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def _everything_is_compiled(six_slides):
    next(iter(stream(six_slides[0], ts.UniformSampler(steps=1))))


@pytest.fixture
def paths(six_slides, tmp_path):
    return [Path(shutil.copy(path, tmp_path)) for path in six_slides[:4]]


@pytest.fixture
def storage(monkeypatch):
    monkeypatch.setattr(hung_calls, "HUNG_SECONDS", 0.4)
    monkeypatch.setattr(random_access, "_MOST_STEPS_A_CHUNK", 2)
    with HungFiles() as files:
        yield files


@pytest.fixture
def unblocked():
    event = threading.Event()
    yield event
    event.set()


def planned(paths, sampler, **options):
    source = stream(paths, sampler, **options)
    source.plan()
    return source


def reasons(source):
    return [report.reason for report in source.reports.values()]


def draws(batches, slide):
    """Whether the slide is drawn soon."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if slide in (batch := next(batches)).slide:
            return batch
        time.sleep(0.05)
    return None


@pytest.mark.parametrize("sampler", [ts.UniformSampler(), ts.TwoLevelSampler(2, jitter=True)])
def test_a_hung_slide_is_replaced_like_a_missing_one_and_comes_back(paths, six_slides, storage, sampler):
    source, reference = planned(paths, sampler), planned(paths, sampler)
    away = paths[1].rename(paths[1].with_suffix(".away"))
    expected = tiles(islice(reference, 6))
    away.rename(paths[1])
    storage.hang(paths[1])
    batches = iter(source)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert tiles(islice(batches, 6)) == expected
        assert reasons(source) == ["", HUNG, "", ""] and source.reports[1].status == "failed"
        storage.restore(paths[1])
        assert_pixels_are_openslides([draws(batches, 1)], six_slides)
    assert [str(each.message) for each in caught] == [f"b: {HUNG}", "b: it answers again, and its tiles are drawn"]
    assert (source.reports[1].status, source.reports[1].reason) == ("done", "")


def test_a_library_that_hangs_in_every_decoding_thread_costs_only_its_slide(
    device, paths, tmp_path, tissue, storage, unblocked, monkeypatch
):
    paths[0] = write_tiff(tmp_path / "lossless.tif", tissue, 1.0)
    source, place = planned(paths, ts.UniformSampler(steps=6), device=device), cpu.place
    next(iter(planned(paths, ts.UniformSampler(steps=1), device=device)))  # This compiles the kernels.

    def hang_then_spoil(pixels, out, *others):
        unblocked.wait()
        place(0 * pixels, out, *others)

    monkeypatch.setattr(cpu, "place", hang_then_spoil)
    monkeypatch.setattr(hung_slides, "_FIRST_RETRY", 1000)
    batches = list(source)
    assert reasons(source) == [HUNG, "", "", ""] and len(tiles(batches)) == 96
    unblocked.set()
    assert_pixels_are_openslides(batches, paths)


def test_one_stalled_read_and_slow_reads_change_no_batch(paths, storage, unblocked, monkeypatch):
    sampler, render = ts.TwoLevelSampler(2, steps=4), random_access.render
    source, expected = planned(paths, sampler), tiles(stream(paths, sampler))
    delays = iter([None, 1, 1, 1])

    def delayed(*arguments):
        unblocked.wait(next(delays, 0))
        return render(*arguments)

    monkeypatch.setattr(random_access, "render", delayed)
    assert tiles(source) == expected and reasons(source) == [""] * 4


def test_a_slide_that_hangs_when_it_is_opened_is_planned_later(paths, six_slides, storage, unblocked, monkeypatch):
    source, open_slide = stream(paths, ts.UniformSampler()), ts.Slide.__init__
    expected = planned(six_slides[:4], ts.UniformSampler()).reports[2].tiles

    def hang(slide, path, *arguments, **options):
        assert Path(path).stem != "c" or unblocked.wait()
        open_slide(slide, path, *arguments, **options)

    monkeypatch.setattr(ts.Slide, "__init__", hang)
    with pytest.warns(UserWarning, match=f"c: {HUNG}"):
        batches = iter(source)
        assert {slide for slide, *_ in tiles(islice(batches, 4))} == {0, 1, 3}
    unblocked.set()
    assert_pixels_are_openslides([draws(batches, 2)], six_slides)
    assert (source.reports[2].status, source.reports[2].tiles) == ("done", expected)


def test_an_error_that_ends_a_hang_in_planning_costs_only_that_slide(paths, storage, unblocked, monkeypatch):
    source, open_slide, exists = stream(paths, ts.UniformSampler()), ts.Slide.__init__, Path.exists
    is_stale = threading.Event()

    def hang(slide, path, *arguments, **options):
        assert Path(path).stem != "c" or is_stale.is_set() or unblocked.wait()
        open_slide(slide, path, *arguments, **options)

    def fail_once(path):
        if path == paths[2] and not is_stale.is_set():
            is_stale.set()
            raise OSError(errno.ESTALE, "Stale file handle")
        return exists(path)

    monkeypatch.setattr(ts.Slide, "__init__", hang)
    source.plan()
    monkeypatch.setattr(Path, "exists", fail_once)
    assert draws(iter(source), 2) and is_stale.is_set()


@pytest.mark.parametrize("is_busy", [True, False])
def test_long_planning_counts_as_hung_only_if_the_process_is_idle(paths, storage, unblocked, monkeypatch, is_busy):
    def delayed(index, source, config, start_job=plan_cache.start_job):
        unblocked.wait(0 if source.id == "a" else 1.5 if is_busy else None)
        return start_job(index, source, config)

    monkeypatch.setattr(plan_cache, "start_job", delayed)
    monkeypatch.setattr(hung_slides, "_IDLE_PLANNING", 1)
    monkeypatch.setattr(hung_calls.time, "process_time", time.monotonic if is_busy else lambda: 0)
    assert reasons(planned(paths[:2], ts.UniformSampler())) == ["", "" if is_busy else HUNG]


def test_a_dead_server_is_found_at_once_and_waited_for(paths, storage, monkeypatch, caplog):
    sampler = ts.TwoLevelSampler(2, steps=1)
    source, expected = planned(paths, sampler), tiles(stream(paths, sampler))
    storage.hang(*paths)
    monkeypatch.setattr(hung_slides, "_LONGEST_WAIT", 1)
    with pytest.raises(ts.SlideError, match="reads hang on 4 of 4 slides, such as a, and the rest cannot fill"):
        list(source)
    assert "reads hang on 4 of 4 slides, such as a; waiting up to" in caplog.text
    monkeypatch.setattr(hung_slides, "_LONGEST_WAIT", 100)
    storage.restore(*paths)
    assert len(tiles(source)) == len(expected)


def test_the_state_is_saved_while_a_slide_hangs(paths, storage, unblocked, monkeypatch):
    source, other, stat = *(stream(paths, ts.UniformSampler()) for _ in range(2)), Path.stat
    expected = other.state_dict()["files"]
    monkeypatch.setattr(
        Path, "stat", lambda path, **kind: (path != paths[0] or unblocked.wait()) and stat(path, **kind)
    )
    assert source.state_dict()["files"] == ["", *expected[1:]]
