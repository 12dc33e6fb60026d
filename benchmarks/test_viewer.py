"""The viewer's two pages, timed in headless Chromium on the same machine as the `view` command."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from tests.support.browser import chromium

import tilestream as ts
from benchmarks.environment import SMALL, WORK
from tilestream.demo.slides import write_large_slide, write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.runs.writer import RunWriter
from tilestream.slides.fingerprint import Fingerprint
from tilestream.stream.slide_report import SlideReport

SLIDES, SIDE, TILES_ACROSS = (40, 11_000, 12) if SMALL else (10_000, 100_000, 317)
MEASURES = ("tissue_mm2", "blurred_fraction", "folded_fraction", "left_out_fraction", "stain_strength")
SCREEN = {"width": 1920, "height": 1080}

# Both scripts return the seconds until the browser has painted the last picture.
PAINTED = """
const frame = () => new Promise(requestAnimationFrame);
const painted = async (isReady) => {
  while (!isReady() || ![...document.images].every((image) => image.complete)) await frame();
  await frame(), await frame();
};
"""
OPEN = f"""async (picture) => {{ {PAINTED}
  await painted(() => document.querySelector(picture));
  return performance.now() / 1000;
}}"""
CHANGE = f"""async () => {{ {PAINTED}
  const start = performance.now();
  ACTION;
  await painted(() => true);
  return (performance.now() - start) / 1000;
}}"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Path(WORK) / f"viewer-{SLIDES}" if WORK else tmp_path_factory.mktemp("viewer")


@pytest.fixture
def cohort(work):
    """Every slide has its own record, and links to the arrays and the mask of one synthetic slide."""
    if not (path := work / "cohort").exists():
        work.mkdir(parents=True, exist_ok=True)
        slide, rng = write_slide(work / "a.svs", generate_tissue(2048, 2048, 0.5), 0.5), np.random.default_rng(0)
        run = ts.embed(slide, work / "unfinished", "tilestream.demo.encoder:small", workers=0, device="cpu", quiet=True)
        record = run.record("a")
        for number in range(1, SLIDES):
            slide_id = f"TCGA-{number % 97:02}-{number:04}-01Z-00-DX1.{rng.bytes(16).hex()}"
            own = dict.fromkeys(("slide_id", "pixel_fingerprint", "feature_fingerprint"), slide_id)
            own |= {"source": {"content": slide_id}} | {name: round(rng.beta(1, 20), 4) for name in MEASURES}
            run.record_path(slide_id).write_text(json.dumps(record | own))
            run.store_path(slide_id).symlink_to("a.zarr")
            (run.path / f"masks/{slide_id}.jpg").symlink_to("a.jpg")
        run.path.rename(path)
    return path


@pytest.fixture
def large_slide(work):
    """Random values give the overlays a new colour in every tile, which is the slowest to compress."""
    if not (work / "large/clusters").exists():
        settings = {"size": 256, "mpp": 0.5, "stain": "none", "images": None}
        writer, rng = RunWriter(work / "large", settings, {"name": "random", "width": 32}), np.random.default_rng(0)
        slide = ts.open_slide(path := write_large_slide(work / "large.svs", SIDE))
        coords = 3840 + 256 * np.indices((TILES_ACROSS, TILES_ACROSS)).reshape(2, -1).T
        record = asdict(SlideReport("large")) | {"status": "done", "tiles": len(coords), "tile_side": 256.0}
        record |= {"width": slide.width, "height": slide.height, "slide_mpp": 0.5, "mpp": 0.5}
        record |= {"path": str(path), "source": {"content": Fingerprint.of(path).content}}
        features, focus = rng.normal(size=(len(coords), 32)), rng.random((len(coords), 1), np.float32)
        writer.store(record, coords=coords, features=features.astype(np.float16), focus=focus)
        ts.cluster(writer.run, k=6, method="kmeans", pca=4, maps=0, umap=0, device="cpu")
    return work / "large"


@contextmanager
def viewing(run, report):
    """A new browser, with an empty cache, and the command's address."""
    command, start = [sys.executable, "-m", "tilestream", "view", run, "--no-browser"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
            report("seconds until the address is printed", time.perf_counter() - start)
            with chromium() as browser:
                page = browser.new_page(viewport=SCREEN)
                page.set_default_timeout(120_000)
                yield SimpleNamespace(page=page, url=url, cpu=lambda: sum(psutil.Process(process.pid).cpu_times()[:2]))
            status = Path(f"/proc/{process.pid}/status").read_text()
            report("server's peak GB", int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9, "under 1.5")
        finally:
            process.kill()


def seconds_to_open(page, url, picture):
    page.goto(url, wait_until="commit")
    return page.evaluate(OPEN, picture)


def seconds_to_change(page, action):
    return page.evaluate(CHANGE.replace("ACTION", action))


def test_cohort_page(benchmark, report, cohort):
    with viewing(cohort, report) as viewer:
        page, cpu = viewer.page, viewer.cpu()
        report("seconds to open", benchmark.pedantic(seconds_to_open, (page, viewer.url, ".ag-cell img")), "under 2")
        report("server's CPU seconds to open", viewer.cpu() - cpu)
        report("seconds to open again", seconds_to_open(page, viewer.url, ".ag-cell img"), "under 2")
        assert page.evaluate("viewer.table.getDisplayedRowCount()") == SLIDES
        sorts = [
            seconds_to_change(
                page, f"viewer.table.applyColumnState({{state: [{state}], defaultState: {{sort: null}}}})"
            )
            for column in ("id", "flags", "tissue_mm2", "blurred_fraction")
            for state in [{"colId": column, "sort": "desc"}]
        ]
        report("seconds to sort and show the new thumbnails, slowest", max(sorts), "no visible wait")
        blurred = page.evaluate("viewer.table.getDisplayedRowAtIndex(0).data.blurred_fraction")
        assert blurred == pytest.approx(
            100 * max(each["blurred_fraction"] for each in ts.open_run(cohort).each_record())
        )


@pytest.mark.parametrize("overlay", ["focus", "clusters"])
def test_slide_page(benchmark, report, large_slide, overlay):
    with viewing(large_slide, report) as viewer:
        page, url = viewer.page, viewer.url.replace("/?", f"/slide?id=large&show={overlay}:0.5&")
        report("seconds to open the whole slide", benchmark.pedantic(seconds_to_open, (page, url, ".overlay img")))
        on_map = "getElement(document.querySelector('.leaflet-container')).map"
        rng, seconds, cpu = np.random.default_rng(0), {}, {}
        for zoom in range(page.evaluate(f"{on_map}.getMinZoom()"), page.evaluate(f"{on_map}.getMaxZoom()") + 1):
            x, y = (3840 + 256 * TILES_ACROSS * rng.uniform(0.3, 0.7, 2)).tolist()
            before = viewer.cpu()
            seconds[zoom] = seconds_to_change(page, f"{on_map}.setView([{-y}, {x}], {zoom}, {{animate: false}})")
            cpu[zoom] = viewer.cpu() - before
            assert page.evaluate("[...document.querySelectorAll('.leaflet-tile')].every(image => image.naturalWidth)")
            report(f"seconds at zoom {zoom}", seconds[zoom], f"server's CPU: {cpu[zoom]:.2f}")
        report("seconds for a screen, slowest zoom", max(seconds.values()), "under 0.5")


def test_memory_in_a_long_review(benchmark, report, large_slide):
    def review(page, url):
        for number in range(2 if SMALL else 60):
            query = (
                f"id=large&show=focus:0.5&at={4000 + SIDE * number // 70},{SIDE // 2},{-(number % 6)}&tile=3840,3840"
            )
            seconds_to_open(page, url.replace("/?", f"/slide?{query}&"), ".similar-tiles img")

    with viewing(large_slide, report) as viewer:
        benchmark.pedantic(review, (viewer.page, viewer.url))
