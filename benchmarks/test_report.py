"""The size of the report, and the time to write and open it, for a large cohort with pictures of real tissue."""

import os
import time

import cv2
import numpy as np
import pandas as pd
import simplejpeg
from PIL import Image
from tests.support.browser import chromium
from tests.support.survival import planted_cohort

import tilestream as ts
from benchmarks import lung
from benchmarks.environment import SMALL
from tilestream.tiling.tissue.result import MaskPicture

SLIDES, PICTURED_SLIDES, CLUSTERS = (80, 12, 4) if SMALL else (5000, 40, 50)
ID_PREFIX = "as-long-as-the-name-of-a-slide-from-the-GDC-portal-is-"


def link_masks(run, folder):
    """Overviews of real slides, drawn as `embed` draws its largest masks."""
    masks = []
    for file in sorted((lung.IMAGES.parent / "tissue/images").iterdir())[:SLIDES]:
        pixels = np.asarray(Image.open(file).convert("RGB"))
        pixels = cv2.resize(pixels, None, None, *[1600 / max(pixels.shape)] * 2)
        grey = pixels[::16, ::16].mean(axis=2)
        coords = 16 * np.argwhere(grey < grey.mean())[:, ::-1]
        masks.append(folder / f"{file.stem}.jpg")
        masks[-1].write_bytes(MaskPicture(simplejpeg.encode_jpeg(pixels, 92), 1).with_tiles(coords, 16))
    for number, slide_id in enumerate(run.slides.slide_id):
        os.link(masks[number % len(masks)], run.path / f"masks/{slide_id}.jpg")


def results_with_pictures(folder):
    """The number of pictures in a section is limited, so a small cohort gives as many as a large one."""
    (folder / "slides").mkdir(parents=True)
    rng = np.random.default_rng(0)
    images, numbers = lung.shuffled_images(rng), np.arange(PICTURED_SLIDES)
    for number in numbers:
        lung.write_mosaic(folder / f"slides/s{number}.svs", rng.choice(images[number % 2 * 2], (4, 5)), rng)
    table = pd.DataFrame({"slide_id": [f"s{each}" for each in numbers], "patient_id": numbers, "squamous": numbers % 2})
    tiles = {"size": lung.SIDE, "mpp": lung.MPP, "workers": 0, "quiet": True}
    run = ts.embed(folder / "slides", folder / "run", "tilestream.demo.encoder:small", **tiles)
    ts.cluster(run, k=CLUSTERS, pca=8, method="kmeans", umap=0)
    ts.search(run, "s0", 0, 0)
    ts.classify(run, table=table, label="squamous", folds=2, epochs=2, hidden=32, attention_hidden=16)
    ts.heatmap(run)
    return run


@lung.needs_images
def test_large_cohort(benchmark, report, tmp_path):
    run = planted_cohort(tmp_path, SLIDES, name=ID_PREFIX).run
    link_masks(run, tmp_path)
    run.decide(run.slides.slide_id[::50].tolist(), "rejected", "A fold covers most of the tumour.")
    ts.cluster(run, k=4, pca=4, umap=0)
    ts.survival(run, table=tmp_path / "clinical.csv", time="days", event="recurred", k=4, pca=4, folds=2)
    pictured = results_with_pictures(tmp_path / "pictured")

    started = time.process_time()
    written = benchmark.pedantic(ts.report, (run,), {"include": pictured.path})
    assert not written.left_out
    report(f"write {SLIDES:,} slides, s", benchmark.stats["median"])
    report("write, CPU s", time.process_time() - started)
    report("size, MB", written.path.stat().st_size / 1e6, "under 20")
    with chromium() as browser:
        page, started = browser.new_page(), time.perf_counter()
        page.goto(written.path.as_uri())
        report("open in Chromium, s", time.perf_counter() - started)
        report("masks shown", page.locator("#section-1 figure:not(.tile)").count())
        report("height, px", page.evaluate("document.body.scrollHeight"))
