"""The segmenter against the nuclei that the authors of the TNBC set drew (Naylor et al. 2019)."""

import time
from pathlib import Path

import pandas as pd
import pytest
from tests.support.nuclei import detection, drawn_images

import tilestream as ts
from tilestream.analyses.common.nuclei.measure import MEASURES, summarise

IMAGES = Path(__file__).parents[2] / "shared/data/nuclei"

pytestmark = pytest.mark.skipif(not IMAGES.is_dir(), reason="no drawn nuclei at ../shared/data")


def segmented(mpp, tuned=None, strength=1):
    return [(ts.segment_nuclei(image, mpp), drawn) for image, drawn in drawn_images(IMAGES, mpp, tuned, strength)]


@pytest.mark.parametrize("mpp", [0.25, 0.5, 1.0, 2.0])
def test_detection(report, mpp):
    for name, tuned in (("other patients", False), ("patients tuned on", True), ("all", None)):
        f1, count_error = detection(segmented(mpp, tuned))
        report(f"F1 %, {name}", 100 * f1, {0.25: "80", 0.5: "75"}.get(mpp, ""))
        report(f"count error %, {name}", 100 * count_error, "12" if mpp == 0.25 else "")


@pytest.mark.parametrize("strength", [0.5, 2])
def test_stain_strength(report, strength):
    for name, tuned in (("other patients", False), ("all", None)):
        f1, count_error = detection(segmented(0.25, tuned, strength))
        report(f"F1 %, {name}", 100 * f1)
        report(f"count error %, {name}", 100 * count_error)


def test_measures(report):
    found, drawn = (
        pd.DataFrame([summarise(each, 0.25) for each in side]) for side in zip(*segmented(0.25), strict=True)
    )
    for name in MEASURES:
        report(f"{name}, found over drawn", (found[name] / drawn[name]).median())
        report(f"{name}, correlation", found[name].corr(drawn[name]))


def test_speed(benchmark, report):
    images = [image for image, _ in drawn_images(IMAGES, 0.5, None)]

    def cpu_seconds():
        started = time.process_time()
        for image in images:
            summarise(ts.segment_nuclei(image, 0.5), 0.5)
        return time.process_time() - started

    report("CPU ms a tile of 256 px", 1000 * benchmark.pedantic(cpu_seconds, warmup_rounds=1) / len(images))
