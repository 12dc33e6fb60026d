"""Tissue detection: its score on labelled real overviews, on recoloured real tiles, and its time."""

import csv
import math
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tests.support.tissue import BACKGROUND, STAINS, lung_section, recolour

import tilestream as ts
from benchmarks import lung
from tilestream.demo.slides import write_slide
from tilestream.tiling.tissue.detection import find_tissue
from tilestream.tiling.tissue.overview import read_overview

LABELLED = Path(__file__).parents[2] / "shared/data/tissue"
TILE_UM, FEWEST_PIXELS = 128, 200
# The least and the most that tiles may cover of each label: tissue, artefact and background.
BOUNDS = {1: (0.9, 1), 2: (0, 0.1), 3: (0, 0.02)}
COLOUR_CHANGES = {
    "dim": lambda image: image * 0.8,
    "yellow": lambda image: image * (1, 0.97, 0.9),
    "paler": lambda image: image**0.7,
    "darker": lambda image: image**1.4,
    "shaded": lambda image: image * (1 - np.linspace(0, 1, image.shape[1])[:, None] ** 2 * (0.12, 0.14, 0.11)),
}


def kept_pixels(path, mpp):
    size, side = max(8, round(TILE_UM / mpp)), math.ceil(TILE_UM / mpp)
    with ts.open_slide(path, mpp=mpp) as slide:
        kept = np.zeros((slide.height, slide.width), bool)
        for batch in ts.TileStream([slide], size=size, mpp=TILE_UM / size, upsample=True, device="cpu"):
            for x, y in batch.coords.tolist():
                kept[y : y + side, x : x + side] = True
    return kept


def is_right(row, path=None, mpp=None):
    """Score a row's image, or a changed copy of it."""
    original = LABELLED / row["path"]
    labels = np.asarray(Image.open(LABELLED / "labels" / f"{original.stem}.png"))
    kept = kept_pixels(path or original, mpp or float(row["mpp"]))
    kept = np.asarray(Image.fromarray(kept).resize(labels.shape[::-1], Image.Resampling.NEAREST))
    labelled = {label: kept[labels == label] for label in BOUNDS}
    return all(
        len(labelled[label]) < FEWEST_PIXELS or least <= labelled[label].mean() <= most
        for label, (least, most) in BOUNDS.items()
    )


@pytest.fixture
def rows():
    if not LABELLED.is_dir():
        pytest.skip("no labelled overviews at ../shared/data")
    return list(csv.DictReader((LABELLED / "images.csv").read_text().splitlines()))


@pytest.mark.filterwarnings("ignore")
def test_labelled_overviews(benchmark, report, rows):
    verdicts, groups = benchmark.pedantic(lambda: [is_right(row) for row in rows]), defaultdict(list)
    for row, verdict in zip(rows, verdicts, strict=True):
        groups[row["group"]].append(verdict)
    report("% of images right", 100 * np.mean(verdicts), "95")
    for group in ("pen", "tma"):
        report(f"% of {group} images right", 100 * np.mean(groups[group]), "85")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [*COLOUR_CHANGES, 16, 32])
def test_changed_overviews(benchmark, report, rows, tmp_path, change):
    """Every third pen and TMA image, in other colours or at another pixel size."""

    def is_right_when_changed(row):
        image, mpp = Image.open(LABELLED / row["path"]).convert("RGB"), float(row["mpp"])
        if change in COLOUR_CHANGES:
            image = Image.fromarray(np.rint(255 * COLOUR_CHANGES[change](np.asarray(image) / 255)).astype(np.uint8))
        else:
            image, mpp = image.resize([round(side * mpp / change) for side in image.size]), change
        image.save(tmp_path / "changed.png", compress_level=0)
        return is_right(row, tmp_path / "changed.png", mpp)

    chosen = [row for row in rows[2::3] if row["group"] in ("pen", "tma")]
    report(f"right, of {len(chosen)}", benchmark.pedantic(lambda: sum(map(is_right_when_changed, chosen))))


@lung.needs_images
@pytest.mark.parametrize("stain", STAINS)
def test_recoloured_tiles(benchmark, report, tmp_path, stain):
    margin, third = 256, slice(768, 1536)

    def kept_of_recoloured(folder, keep_nuclei):
        section = lung_section(folder, 10)
        section[:, third] = recolour(section[:, third], STAINS[stain], keep_nuclei)
        scene = np.pad(section, ((margin, margin), (margin, margin), (0, 0)), constant_values=BACKGROUND)
        kept = kept_pixels(write_slide(tmp_path / f"{folder.name}-{keep_nuclei}.svs", scene, lung.MPP), lung.MPP)
        return kept[margin:-margin, margin:-margin][:, third].mean()

    cases = [(folder, keep_nuclei) for folder in sorted(lung.IMAGES.iterdir()) for keep_nuclei in (True, False)]
    report(
        "% kept in the worst case", 100 * benchmark.pedantic(lambda: min(kept_of_recoloured(*c) for c in cases)), "95"
    )


def test_detection_time(benchmark, report, at_20x):
    def cpu_seconds(function, argument):
        start = time.process_time()
        function(argument)
        return time.process_time() - start

    with ts.open_slide(at_20x) as slide:
        overview = read_overview(slide)
        benchmark(find_tissue, overview)
        report("CPU ms to detect", 1000 * np.median([cpu_seconds(find_tissue, overview) for _ in range(9)]), "60")
        report("CPU ms to read the overview", 1000 * np.median([cpu_seconds(read_overview, slide) for _ in range(9)]))
