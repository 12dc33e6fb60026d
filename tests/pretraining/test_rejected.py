"""`pretrain` and `evaluate` on the slides that a run lists, some of which the user has rejected."""

import pandas as pd
import pytest

import tilestream as ts
from tests.pretraining.test_pretrain import described, pretrain
from tests.support.outlines import feature, ring, write


@pytest.fixture
def run(six_slides, tmp_path):
    run = ts.tile(six_slides[:4], tmp_path / "run", size=64, mpp=4, workers=0, quiet=True)
    run.decide("b", "rejected", "ink")
    return run


def test_pretrain_leaves_out_rejected_slides_and_keeps_its_slides_after_a_later_decision(run, tmp_path):
    command = [run.path / "slides.csv"], tmp_path / "out", "--steps", 1
    first = pretrain(*command)
    assert (first.status, "1 rejected" in first.err) == (0, True)
    assert described(tmp_path / "out")["seen"]["slides"] == ["a", "c", "d"]
    assert pd.read_csv(tmp_path / "out/slides.csv", index_col=0).reason["b"] == "rejected"

    run.decide("b", "accepted")
    run.decide("c", "rejected")
    again = pretrain(*command)
    assert (again.status, "the decision on 2 of them" in " ".join(again.err.split())) == (0, True)
    run.decide(list("abd"), "rejected")
    assert "every training slide is rejected" in pretrain(command[0], tmp_path / "other").err


def test_evaluate_leaves_out_rejected_slides(run, tmp_path):
    for name in "abcd":
        write(tmp_path / "outlines" / f"{name}.geojson", feature(ring(0, 0, 550, 900), name="Tumor"))
    options = {"annotations": tmp_path / "outlines", "outside": "Stroma", "size": 64, "mpp": 2, "folds": 2}
    result = ts.evaluate(run.path / "slides.csv", tmp_path / "out", "tilestream.demo.encoder:small", **options)
    assert set(result.predictions.slide_id) == set("acd")
    assert result.left_out.to_numpy()[:, :3].tolist() == [["b", "rejected", "ink"]]
