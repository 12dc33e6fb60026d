"""`make gpu-check`: which tests it runs, what it does when they go wrong, and the slides that it builds."""

import ast
import json
import time
from dataclasses import replace

import numpy as np
import openslide
import pytest
import tifffile
from benchmarks.gpu_check.plugin import DEVICE_FIXTURES, select
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.runner import ROOT, Runner
from benchmarks.gpu_check.steps import STEPS, Step, files_of, owner
from benchmarks.real_slides import Layout, SlideBuilder, find_source

import tilestream as ts

FILES = [
    path.relative_to(ROOT).as_posix() for name in ("tests", "benchmarks") for path in (ROOT / name).rglob("test_*.py")
]


def test_every_file_is_collected_and_every_selector_names_something():
    assert {file for step in STEPS for file in files_of(step, STEPS, ROOT)} == set(FILES)
    for step in STEPS:
        assert set(step.prepares or ()) <= {each.name for each in STEPS}
        for selector in step.selectors:
            path, _, test = selector.partition("::")
            assert (
                f"def {test.partition('[')[0]}(" in (ROOT / path).read_text("utf-8") if test else (ROOT / path).exists()
            )


def test_no_gpu_test_is_left_out(request):
    """The first half reads every file. The second half sees the collected tests, which in CI are all of them."""
    for file in set(FILES) - {request.node.nodeid.partition("::")[0]}:
        source = (ROOT / file).read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if "GPU" in source or "cuda" in source else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "pytest.mark.skipif":
                text = ast.unparse(node)
                assert "reason='no GPU" in text or not any(word in text for word in ("cuda", "GPU")), f"{file}: {text}"
            elif isinstance(node, ast.FunctionDef) and "pytest.skip('no GPU" in ast.unparse(node):
                assert {each.arg for each in node.args.args} & {*DEVICE_FIXTURES}, f"{file}: {node.name} needs the mark"
    selected = [item.nodeid for items in select(request.session.items, STEPS, False).values() for item in items]
    assert len(selected) == len(set(selected))
    for item in request.session.items:
        is_gpu_form = "cuda" in item.name.partition("[")[2].rstrip("]").split("-")
        if is_gpu_form and any(name.endswith("device") for name in item.fixturenames):
            assert item.nodeid in selected
            assert item.nodeid.partition("::")[0] in files_of(owner(item.nodeid, STEPS)[0], STEPS, ROOT)


SAMPLE = """
import os, time, pytest

@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param

@pytest.fixture(autouse=True)
def log(request):
    with open("calls", "a") as file:
        print(request.node.name, os.getpid(), file=file)

def test_without_a_gpu(): pass
def test_crash(device): os._exit(9)
def test_error(device): raise RuntimeError("CUDA error: an illegal memory access was encountered")
def test_hang(device): time.sleep(600)
def test_after_the_hang(device): pass

@pytest.mark.skipif(False, reason="no GPU")
def test_first(record_property):
    record_property("measure", {"name": "tiles/s", "value": 1234.5, "target": "2,000"})
"""


def test_a_run_survives_crashes_and_time_limits_and_is_continued(tmp_path):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/test_a.py").write_text(SAMPLE)
    (tmp_path / "s/test_b.py").write_text("import a_missing_package")
    steps = [Step("first", 60, ["s/test_a.py::test_first"]), Step("rest", 2, ["s/"])]

    def run():
        results = Results(tmp_path / "results.json", {"device": "any"}, "code")
        runner = Runner(steps, results, tmp_path, time.monotonic() + 200, root=tmp_path)
        runner.run(steps, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        stored = json.loads(results.path.read_text())["steps"]["rest"]["tests"]
        return results, {test.rpartition("test_")[2]: result["outcome"] for test, result in stored.items()}

    expected = {"crash[cuda]": "crashed", "error[cuda]": "failed", "hang[cuda]": "timed out", "b.py": "failed"}
    results, outcomes = run()
    assert outcomes == expected | {"after_the_hang[cuda]": "not run"}
    assert [results.is_finished(step) for step in steps] == [True, False]
    results, outcomes = run()
    assert outcomes == expected | {"after_the_hang[cuda]": "passed"}
    assert [results.has_failed(step) for step in steps] == [False, True]
    assert "1,234   2,000" in results.summary(steps)

    names, processes = zip(*map(str.split, (tmp_path / "calls").read_text().splitlines()), strict=True)
    assert names == ("test_first", *(f"test_{name}[cuda]" for name in ("crash", "error", "hang", "after_the_hang")))
    assert processes[0] == processes[1] and len(set(processes)) == 4
    with pytest.raises(SystemExit, match="another device"):
        Results(results.path, {"device": "other"}, "code")


def test_the_end_of_the_whole_time_fails_no_test(tmp_path):
    (tmp_path / "test_a.py").write_text(SAMPLE)
    steps = [Step("hang", 60, ["test_a.py::test_hang"])]
    results = Results(tmp_path / "results.json", {}, "code")
    runner = Runner(steps, results, tmp_path, time.monotonic() + 200, root=tmp_path)
    runner.interrupted.is_set = (tmp_path / "calls").exists
    runner.run(steps, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert results.tests(steps[0]) == {"test_a.py::test_hang[cuda]": {"outcome": "not run"}}


def compressed_tiles(path):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        return [data for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts)]


def test_built_slides_are_distinct_and_hold_the_sources_own_tiles(tmp_path, slide_file):
    assert (find_source(slide_file.parent, "jpeg2000"), find_source(tmp_path, "jpeg")) == (None, None)
    builder, layout = SlideBuilder(slide_file, patches=2), Layout("jpeg", patches=2, margin=0, mpp=0.25, count=2)
    first, second = (builder.write(tmp_path / f"{seed}.svs", layout, seed) for seed in (0, 1))
    assert set(compressed_tiles(first)) <= set(compressed_tiles(slide_file))
    assert compressed_tiles(first) != compressed_tiles(second)
    slide = ts.open_slide(builder.write(tmp_path / "margin.svs", replace(layout, patches=3, margin=1), 0))
    assert (slide.mpp, slide.decoder(0, on_gpu=True)) == (0.25, "gpu-jpeg")
    with openslide.OpenSlide(slide.path) as reference:
        fine, coarse = (reference.read_region((3600, 3600), level, (960 >> 2 * level,) * 2) for level in (0, 1))
    fine, coarse = (np.array(each.convert("RGB"), float) for each in (fine.resize((60, 60)), coarse.resize((60, 60))))
    assert np.abs(fine - coarse).mean() < 3 and fine[:15].mean() > fine[15:, 15:].mean() + 30
