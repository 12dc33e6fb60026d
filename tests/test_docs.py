"""The product as a new user gets it: a built wheel, its demo outside the checkout, and the manual's examples."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tests.support.command import tilestream
from tests.support.outlines import feature, ring, write
from tilestream.demo.job import SHAPE_SEED
from tilestream.demo.synthetic_tissue import section
from tilestream.runs.results.reader import Result

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the wheel's files alone. Its dependencies are this environment's."""
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", folder / "site", wheel], check=True)
    return folder / "site"


def from_wheel(installed, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(installed), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, installed / "bin/tilestream", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.fixture(scope="module")
def after_demo(tmp_path_factory, installed):
    folder = tmp_path_factory.mktemp("docs")
    assert from_wheel(installed, folder, "demo").stdout.endswith("tilestream view tilestream-demo/run\n")
    write(folder / "annotations" / "demo-1.geojson", feature(ring(400, 300, 1100, 1000), name="Tumor"))
    rows = [f"slide-{n},patient-{n // 2},{'yes' if n % 8 < 4 else 'no'},{40 + n // 2}" for n in range(60)]
    (folder / "clinical.csv").write_text("\n".join(["slide_id,patient_id,recurred,age", *rows]))
    assert tilestream("split", folder / "clinical.csv", "--out", folder / "splits.json").status == 0
    return folder


def test_the_wheel_holds_every_file_of_both_packages(installed):
    for source in (ROOT / "engine", ROOT / "kernels"):
        files = [path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        assert [path for path in files if not (installed / path.relative_to(source)).exists()] == []


def test_the_demo_recovers_both_signals_and_says_that_they_are_synthetic(after_demo):
    run = after_demo / "tilestream-demo/run"
    assert Result(run / "survival").json("metrics.json")["c_index"] > 0.68
    assert Result(run / "classify").json("metrics.json")["auc"] > 0.9
    changes = Result(run / "translate").json("metrics.json")["changes"]
    assert [each["toward"] for each in changes if each["measure"] in ("count", "area")] == [True] * 4
    page = (run / "report.html").read_text("utf-8")
    assert "This cohort is synthetic" in page
    assert page.count("<section") >= 13


def test_the_demo_shows_a_rejected_slide_and_predicts_new_ones(after_demo):
    run, new = ts.open_run(after_demo / "tilestream-demo/run"), after_demo / "tilestream-demo/new"
    assert sorted(run.flags()) == ["demo-71", "demo-72"]
    for name in ("clusters", "survival", "classify", "regress"):
        assert list(Result(run.path / name).rejected) == ["demo-72"]
    assert Result(run.path / "regress").json("metrics.json")["pearson"] > 0.8
    predicted = ts.open_result(new / "predictions").predictions.merge(pd.read_csv(new / "clinical.csv"))
    assert (predicted.prediction == predicted.p16).sum() == 6


def test_no_cluster_of_the_demo_is_only_the_edge_of_the_tissue(after_demo):
    tiles = []
    for number in range(1, 21):
        tissue = section(1536, 1536, SHAPE_SEED + number)
        with np.load(after_demo / f"tilestream-demo/run/clusters/tiles/demo-{number}.npz") as stored:
            on_edge = [not tissue[y : y + 128, x : x + 128].all() for x, y in stored["coords"]]
            tiles += zip(stored["clusters"], on_edge, strict=True)
    assert pd.DataFrame(tiles, columns=["cluster", "on_edge"]).groupby("cluster").on_edge.mean().max() < 0.4


def test_a_second_demo_has_nothing_to_do(installed, after_demo):
    lines = from_wheel(installed, after_demo, "demo").stderr.splitlines()
    assert lines and all(line.endswith("up to date") for line in lines)


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(after_demo, monkeypatch, code):
    monkeypatch.chdir(after_demo)
    exec(code, names := {})
    assert names["ts"] is ts


def test_the_tutorials_commands(after_demo, monkeypatch):
    monkeypatch.chdir(after_demo)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.DOTALL)
    commands = [shlex.split(line)[1:] for line in "".join(blocks).splitlines()]
    assert commands.pop(0) == ["demo"]
    for command in commands:
        if command[0] == "view":  # It waits for the reader, who rejects one slide.
            ts.open_run(command[1]).decide("demo-72", "rejected")
            continue
        result = tilestream(*command)
        assert result.status == 0, result.err
    assert list(ts.open_result("tutorial-run/classify").rejected) == ["demo-72"]
    assert ts.open_result("tutorial-run/classify").metrics["auc"] > 0.8
    assert list(ts.open_result("tutorial-run/heatmaps").maps.slide_id) == ["demo-1", "demo-2"]
    assert (after_demo / "tutorial-run/report.html").read_text("utf-8").count("<section") == 3


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "TwoLevelSampler" in (tmp_path / "search/search_index.json").read_text("utf-8")


def test_the_list_of_options_is_current():
    generator = runpy.run_path(str(ROOT / "docs/write_commands.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["render"](), "run python docs/write_commands.py"


def test_the_python_reference_has_every_public_name():
    documented = re.findall(r"::: tilestream\.(\w+)$", (ROOT / "docs/python.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(documented) == sorted(name for name in ts.__all__ if not hasattr(getattr(ts, name), "job"))


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_the_links_outside_the_site_lead_somewhere(name):
    for file in re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / name).read_text("utf-8")):
        assert (ROOT / file).exists(), file
