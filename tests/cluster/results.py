"""The jobs that the tests run, and the comparison of their results with those of one machine."""

import csv
import json
import re
from pathlib import Path

import numpy as np

import tilestream as ts

ENCODER = f"{Path(__file__).with_name('encoder.py')}:holdable"
EMBED = ["--encoder", ENCODER, "--size", 64, "--mpp", 2, "--max-background", 1, "--batch-size", 8, "--device", "cpu"]
STEPS = 100
PRETRAIN = [
    *("--arch", "test_resnet", "--size", 32, "--mpp", 2, "--batch", 8, "--slides-per-batch", 2),
    *("--steps", STEPS, "--device", "cpu"),
]


def processed(output):
    """The ids of the slides that a job says it has embedded, with repeats."""
    return sorted(re.findall(r"^done +(.+?):", output, re.MULTILINE))


def assert_same_run(path, expected, slides=None):
    run, slides = ts.open_run(path), slides or list(expected.slides.slide_id)
    table = csv.DictReader((path / "slides.csv").read_text("utf-8-sig").splitlines())
    assert [(row["slide_id"], row["status"]) for row in table] == [(slide, "done") for slide in slides]
    for slide in slides:
        np.testing.assert_array_equal(run.coords(slide), expected.coords(slide))
        np.testing.assert_array_equal(run.features(slide), expected.features(slide))


def losses(out):
    lines = (out / "metrics.csv").read_text("utf-8-sig").splitlines() if (out / "metrics.csv").exists() else []
    return [(row["step"], row["loss"]) for row in csv.DictReader(lines)]


def saved_step(out):
    return json.loads((out / "encoder.json").read_text())["step"] if (out / "encoder.json").exists() else 0


def assert_same_training(out, expected):
    from safetensors.numpy import load_file

    assert len(losses(out)) == STEPS and losses(out) == losses(expected)
    np.testing.assert_equal(load_file(out / "training.safetensors"), load_file(expected / "training.safetensors"))
