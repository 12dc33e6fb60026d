"""CLAM's speed against a plain loop, a large heatmap, and what CLAM learns from real lung tissue."""

import os
import sys
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tests.support import outlines
from tests.support.clam import PlainClam, train_plainly
from tests.support.classify import succeeds
from tests.support.runs import feature_run

import tilestream as ts
from benchmarks.environment import SMALL, sized
from benchmarks.lung import MPP, SIDE, needs_images, shuffled_images, write_mosaic
from tilestream.analyses.classify.settings import ClamSettings, ClamTrainingSettings
from tilestream.runs.results.reader import Result

LUNG_EPOCHS, LUNG_TILE = 20, 56
BAG = 50 if SMALL else 5000


def write_table(path, labels):
    ids = [f"s{number:03}" for number in range(len(labels))]
    pd.DataFrame({"slide_id": ids, "patient_id": ids, "label": labels}).to_csv(path, index=False)
    return ids


def random_bags(ids, tiles):
    rng = np.random.default_rng(0)
    return ((name, rng.random((tiles, 1024), np.float32) / 4) for name in ids)


def plain_seconds(folder, run, split, epochs, device):
    """One fold, as CLAM trains it: four workers would load on a GPU, but here the files are in the page cache."""
    labels = {name: int(name[1:]) % 2 for names in split.slides.values() for name in names}
    for name in labels:
        torch.save(torch.from_numpy(run.features(name)).float(), folder / f"{name}.pt")
    model, train = PlainClam(1024, 2, ClamSettings()).to(device), split.slides["train"]
    rng, started = np.random.default_rng(0), time.perf_counter()

    def load(name):
        return torch.load(folder / f"{name}.pt").to(device)

    settings = ClamTrainingSettings(epochs=epochs)
    train_plainly(model, load, labels, lambda: rng.choice(train, len(train)), split.slides["val"], settings)
    with torch.no_grad():
        for name in split.slides["test"]:
            model(load(name))[0].tolist()
    return time.perf_counter() - started


def test_folds_against_a_plain_loop(benchmark, report, device, tmp_path):
    """The whole command, against one plain fold's time a step. The CPU would take hours, so it has fewer steps."""
    slides, folds, epochs, plain_epochs = sized(device, gpu=(116, 10, 52, 10), cpu=(10, 2, 14, 14), small=(10, 2, 1, 1))
    run = feature_run(tmp_path / "run", random_bags(write_table(tmp_path / "t.csv", np.arange(slides) % 2), BAG))
    command = "classify", run.path, "--table", tmp_path / "t.csv", "--folds", folds, "--device", device
    benchmark.pedantic(succeeds, (*command, "--epochs", epochs))
    splits = ts.load_splits(run.path / "classify/splits.json")
    steps = epochs * sum(len(split.slides["train"]) for split in splits)
    plain = (
        plain_seconds(tmp_path, run, splits[0], plain_epochs, device) / plain_epochs / len(splits[0].slides["train"])
    )
    report("seconds", seconds := benchmark.stats["median"])
    report("ms a bag of 5,000 tiles", 1000 * seconds / steps)
    report("ms a bag, plain loop", 1000 * plain)
    report("times the plain loop's speed", plain * steps / seconds, "5" if device == "cuda" else "1")
    if device == "cpu":
        started = time.perf_counter()
        succeeds(*command, "--epochs", epochs, "--precision", "float32")
        report("the same in float32", plain * steps / (time.perf_counter() - started))


def test_heatmap_of_100_000_tiles(benchmark, report, device, tmp_path):
    """A new process, imports included. The run has no slide, so no backdrop is read."""
    run = feature_run(tmp_path / "run", random_bags(["large"], 100_000))
    torch.save(PlainClam(1024, 2, ClamSettings()).state_dict(), tmp_path / "model.pt")
    succeeds("classify", run.path, "--model", tmp_path / "model.pt", "--device", device)
    # A child's own peak would start from this process's.
    script = "import atexit, re; from tilestream.cli.main import main\n"
    script += (
        f"atexit.register(lambda: open({str(tmp_path / 'status')!r}, 'w').write(open('/proc/self/status').read()))\n"
    )
    command = [sys.executable, "-c", f"{script}main()", "heatmap", str(run.path), "--device", device]
    _, status, usage = benchmark.pedantic(lambda: os.wait4(os.posix_spawn(command[0], command, os.environ), 0))
    assert status == 0 and len(pd.read_csv(run.path / "heatmaps/maps/large.csv")) == 100_000
    report("seconds", benchmark.stats["median"], "under 5")
    report("CPU seconds", usage.ru_utime + usage.ru_stime)
    report("GB", int((tmp_path / "status").read_text().split("VmHWM:")[1].split()[0]) / 2**20, "under 2")


@pytest.fixture(scope="module")
def lung(tmp_path_factory):
    """50 patients, each with a tint of their own: one or two images of their carcinoma, and two of benign lung."""
    folder, rng = tmp_path_factory.mktemp("lung"), np.random.default_rng(0)
    adeno, benign, squamous = map(iter, shuffled_images(rng))
    labels = np.array(["adenocarcinoma", "squamous"] * 25)
    (folder / "slides").mkdir()
    for name, label in zip(write_table(folder / "table.csv", labels), labels, strict=True):
        is_tumour = rng.permutation([True] * rng.integers(1, 3) + [False] * 2)
        tumour = squamous if label == "squamous" else adeno
        write_mosaic(folder / f"slides/{name}.svs", [[next(tumour if each else benign) for each in is_tumour]], rng)
        boxes = [outlines.ring(SIDE * at, 0, SIDE * (at + 1), SIDE) for at in np.flatnonzero(is_tumour).tolist()]
        outlines.write(folder / f"annotations/{name}.geojson", [outlines.feature(box, name="Tumor") for box in boxes])
    write_table(folder / "shuffled.csv", rng.permutation(labels))
    try:
        run = ts.embed(
            folder / "slides", folder / "run", size=LUNG_TILE, mpp=MPP, max_background=1, workers=0, quiet=True
        )
    except ts.InputError as error:
        pytest.skip(str(error))
    return SimpleNamespace(folder=folder, run=run, annotations=folder / "annotations")


@needs_images
@pytest.mark.parametrize("setting", ["whole", "annotated", "annotated in bfloat16", "shuffled"])
def test_lung(benchmark, report, lung, setting, tmp_path):
    flags = (
        "--table",
        lung.folder / ("shuffled.csv" if setting == "shuffled" else "table.csv"),
        "--epochs",
        LUNG_EPOCHS,
    )
    if setting != "whole":
        flags += ("--annotations", lung.annotations)
    flags += ("--precision", "bfloat16" if "bfloat16" in setting else "float32")
    benchmark.pedantic(succeeds, ("classify", lung.run.path, *flags, "--out", tmp_path / "classify"))
    metrics = Result(tmp_path / "classify").json("metrics.json")
    report("AUC", metrics["auc"], "0.5" if setting == "shuffled" else "")
    for name, value in zip(("its interval, from", "to"), metrics["intervals"]["auc"], strict=True):
        report(name, value)
    report("accuracy", metrics["accuracy"])
    if setting != "whole":
        return
    succeeds("heatmap", lung.run.path, "--classifier", tmp_path / "classify", "--out", tmp_path / "heatmaps")
    tumour, rows = lung.run.select(annotations=lung.annotations), []
    for slide in Result(tmp_path / "heatmaps").table("maps.csv").itertuples():
        scores = pd.read_csv(tmp_path / f"heatmaps/maps/{slide.slide_id}.csv").attention
        is_tumour = np.isin(scores.index, tumour.selection(slide.slide_id)[0])
        rows.append(
            (
                slide.label[:5],
                roc_auc_score(is_tumour, scores),
                is_tumour[scores.nlargest(5).index].mean(),
                is_tumour.mean(),
            )
        )
    found = pd.DataFrame(rows, columns=["label", "attention's AUC", "top 5 in tumour", "tiles in tumour"])
    for (label, name), value in found.groupby("label").mean().stack().items():
        report(f"{label}: {name}", float(value))
