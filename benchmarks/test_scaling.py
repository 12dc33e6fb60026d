"""The jobs and functions that `test_interfaces.py` leaves out, on a small input and on one far above the usual size.

The models are tiny, so that tilestream's own work shows. Each call is timed in this process, after its code has been
loaded. There are no targets: look for time or memory that grows faster than the input.
"""

import os
import re
import time
import uuid
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simplejpeg
import torch
from tests.support.regress import QUICK, measured_cohort

import tilestream as ts
from benchmarks.environment import SMALL
from benchmarks.test_interfaces import ENCODER, write_jpeg_slide
from tilestream.cohorts.manifests import s5cmd_urls
from tilestream.cohorts.slide_list import list_slides
from tilestream.demo.cohort import write_cohort

CPU = {"device": "cpu", "batch_size": 256}  # The default batch suits larger tiles and models.
TILES = {"encoder": ENCODER, "size": 32, "mpp": 0.5} | CPU
TRAINING = {"hidden": 16, "attention_hidden": 8, "epochs": 1, "folds": 3}
DINOV2 = {"method": "dinov2", "arch": "test_vit", "size": 40, "crop": 32, "prototypes": 32, "head_width": 16, "mpp": 2}


def sizes(name, small, large):
    """Run a test on both sizes. An earlier run on the small size loads the code, and is not reported."""
    cases = [pytest.param(small, False, id="warm-up"), pytest.param(small, True, id=str(small))]
    return pytest.mark.parametrize(
        (name, "is_reported"), cases + [pytest.param(large, True, id=str(large))] * (not SMALL)
    )


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@pytest.fixture
def timed(benchmark, report, is_reported, tmp_path, monkeypatch):
    """A function that makes a call in the test's folder, reports its cost, and returns its result."""
    monkeypatch.chdir(tmp_path)
    benchmark.pedantic(lambda: None)  # One test times many calls, so pytest-benchmark's own timer is not used.

    def call(name, function, *arguments, **keywords):
        Path("/proc/self/clear_refs").write_text("5")  # This lowers the peak to the memory that is now in use.
        memory, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
        result = function(*arguments, **keywords)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        if is_reported:
            report(
                f"{name}, ms", 1000 * wall, f"CPU {1000 * cpu:,.0f} ms, {peak_megabytes() - memory:+.0f} MB at the peak"
            )
        return result

    return call


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with 12 small slides, and a run of them that holds a classifier."""
    write_cohort(folder := tmp_path_factory.mktemp("trained"), 12, side=512)
    run = ts.embed(folder / "slides", out=folder / "run", workers=0, **TILES)
    ts.classify(run, table=folder / "clinical.csv", label="p16", **TRAINING)
    return folder


def linked_slides(trained, count):
    """A DataFrame of hard links, each of which is opened and planned as a slide of its own."""
    Path("slides").mkdir()
    originals, paths = sorted(trained.glob("slides/*")), [f"slides/s{number}.svs" for number in range(count)]
    for number, path in enumerate(paths):
        Path(path).hardlink_to(originals[number % len(originals)])
    return pd.DataFrame({"path": paths})


@sizes("slides", 100, 10_000)
def test_run(timed, tmp_path, monkeypatch, slides):
    """Each slide has 20 tiles of 192 features, and the table is a DataFrame."""
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # Writing the input is not timed, and need not wait for the disk.
        run, table = measured_cohort(tmp_path, slides, width=192)
    ids = list(table.slide_id)
    timed("Run.decide, a tenth of the slides", run.decide, ids[5::10], "rejected", "out of focus")
    timed("Run.decide, one more", run.decide, ids[0], "accepted")
    timed("Run.decisions", run.decisions)
    timed("Run.flags", run.flags)
    timed("Run in a notebook", run._repr_html_)
    timed("Run.slide_features", run.slide_features)
    timed("pool --by-patient", ts.pool, run, table=table, by_patient=True)
    timed("search by slide", ts.search, run, ids[0], table=table, other_patients=True)
    timed("export --method", ts.export, run, out="exported", format="trident", method="mean")
    timed("split", ts.split, table, slides=run, out="splits.json")
    result = timed("regress", ts.regress, run, table=table, **QUICK | TRAINING)
    timed("open_result", ts.open_result, result.path)
    timed("result in a notebook", result._repr_html_)


@sizes("slides", 100, 10_000)
def test_slide_list(timed, trained, slides):
    table, ids = linked_slides(trained, slides), [str(uuid.UUID(int=number)) for number in range(slides)]
    pd.DataFrame({"id": ids, "filename": table.path}).to_csv("gdc.txt", sep="\t", index=False)
    timed("GDC manifest", list_slides, "gdc.txt")
    Path("idc.s5cmd").write_text("".join(f"cp s3://bucket/{each}/* .\n" for each in ids))
    timed("IDC manifest, parsing only", s5cmd_urls, Path("idc.s5cmd"))
    timed("embed --dry-run", ts.embed, table, out="run", dry_run=True, **TILES)
    first, second = (ts.TileStream(table, size=32, batch_size=64, device="cpu") for _ in range(2))
    list(islice(first, 20))
    state = timed("state_dict", first.state_dict)
    timed("state_dict again", first.state_dict)
    timed("load_state_dict and a batch", lambda: (second.load_state_dict(state), next(iter(second))))


@sizes("slides", 12, 400)
def test_many_slides(timed, trained, slides):
    table = linked_slides(trained, slides)
    options = {"model": trained / "run/classify", "out": "predictions", "encoder": ENCODER, "workers": 0} | CPU
    timed("predict", ts.predict, table, **options)
    timed("predict again, without maps", ts.predict, table, no_maps=True, **options)
    timed(
        "pretrain --method dinov2, 20 steps",
        ts.pretrain,
        table,
        out="dinov2",
        steps=20,
        batch=8,
        device="cpu",
        **DINOV2,
    )


@sizes("side", 2048, 16_384)
def test_large_slide(timed, trained, tmp_path, side):
    """The larger slide has over 200,000 tiles of 32 px."""
    slide = ts.open_slide(path := write_jpeg_slide(tmp_path / "large.svs", side))
    timed("Slide.properties", lambda: slide.properties)
    timed("Slide.thumbnail", slide.thumbnail)
    timed("Slide in a notebook", slide._repr_html_)
    timed("Slide.read, all at 1.5 µm/px", slide.read, 0, 0, side // 3, side // 3, mpp=1.5)
    options = {"model": trained / "run/classify", "out": "predictions", "encoder": ENCODER} | CPU
    result = timed("predict", ts.predict, path, **options)
    timed("predict again", ts.predict, path, **options)
    run, rng = ts.open_run(next(tmp_path.glob("predictions.features-*"))), np.random.default_rng(0)
    tiles = run.count_tiles("large")
    for kind, values in {"numbers": rng.random(tiles), "classes": rng.integers(0, 8, tiles)}.items():
        drawn = timed(f"tile_map of {kind}", ts.tile_map, run, "large", values)
        for suffix in ("png", "geojson"):
            timed(f"save {kind} as {suffix}", drawn.save, f"map.{suffix}")
    drawn = timed("tile_map of a result", ts.tile_map, run, "large", result)
    timed("overlay", drawn.overlay)
    timed("picture", drawn.picture)


@sizes("images", 500, 20_000)
def test_evaluate_images(timed, images):
    """Images of 32 px in nine classes, from five sites, with 50 for each patient."""
    rng, numbers = np.random.default_rng(0), np.arange(images)
    table = pd.DataFrame({"path": [f"{number}.jpg" for number in numbers], "label": [f"c{n % 9}" for n in numbers]})
    table = table.assign(patient_id=[f"p{n // 50}" for n in numbers], site=[f"site {n // 50 % 5}" for n in numbers])
    colours = rng.integers(60, 80, (9, 3), np.uint8)
    for number, path in enumerate(table.path):
        pixels = colours[number % 9] + rng.integers(0, 40, 3, np.uint8) + rng.integers(0, 99, (32, 32, 3), np.uint8)
        Path(path).write_bytes(simplejpeg.encode_jpeg(pixels))
    timed("evaluate", ts.evaluate, table, encoder=[ENCODER], out="comparison", **CPU)


@sizes("slides", 12, 200)
def test_evaluate_slides(timed, tmp_path, slides):
    write_cohort(tmp_path, slides, side=512)
    options = TILES | {"encoder": [ENCODER], "annotations": "annotations", "table": pd.read_csv("clinical.csv")}
    timed("evaluate", ts.evaluate, "slides", out="comparison", **options)


@sizes("tiles", 64, 6400)
def test_load_encoder(timed, tiles):
    encoder = timed("load_encoder", ts.load_encoder, ENCODER, device="cpu")
    timed("the encoder, on 64 px tiles", encoder, torch.randint(256, (tiles, 64, 64, 3), dtype=torch.uint8))
