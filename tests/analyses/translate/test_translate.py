import itertools
import shutil
import signal
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tilestream as ts
from tests.support.command import tilestream
from tests.support.top_tiles import tumour_run, write_top_tiles
from tilestream.analyses.common.blocks import Caution, Tiles
from tilestream.analyses.common.nuclei.measure import measure_tiles
from tilestream.analyses.translate.cyclegan import CycleGANSpec
from tilestream.analyses.translate.job import GENERATORS_FILE
from tilestream.core.tensor_files import read_tensors
from tilestream.runs.pixels import RunPixels
from tilestream.runs.results.reader import Result
from tilestream.runs.run import Run
from tilestream.training.stepper import Stepper


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return tumour_run(tmp_path_factory.mktemp("tumours"), 8, 4)


def translate(cohort, out, *flags, tiles=None, classes=("negative", "positive"), steps=6):
    """By default on one tile of each patient, which is quicker."""
    run, every = cohort
    heatmaps = write_top_tiles(
        out.with_name("heatmaps"), every[every["rank"] == 1] if tiles is None else tiles, classes
    )
    length = ("--steps", steps) if steps else ()
    flags = "--preset", "small", "--device", "cpu", *length, *flags
    return tilestream("translate", run, "--heatmaps", heatmaps, "--out", out, *flags)


@contextmanager
def stopped_at(step):
    take, steps = Stepper.__call__, itertools.count(1)

    def take_and_signal(stepper, *inputs):
        if next(steps) == step:
            signal.raise_signal(signal.SIGTERM)
        return take(stepper, *inputs)

    with mock.patch.object(Stepper, "__call__", take_and_signal):
        yield


def same_weights(one, other):
    one, other = read_tensors(one / GENERATORS_FILE), read_tensors(other / GENERATORS_FILE)
    return all(value.equal(other[name]) for name, value in one.items())


def test_held_out_nuclei_move_toward_the_other_class(cohort, tmp_path, torch_device):
    run, out = cohort[0], tmp_path / "out"
    done = tilestream("translate", run, "--out", out, "--preset", "small", "--steps", 250, "--device", torch_device)
    assert done.status == 0, done.err
    result = ts.open_result(out)
    tiles = result.table("tiles.csv")
    assert set(tiles.patient_id) == {"008", "009", "010", "011"}
    assert set(result.table("training_tiles.csv").patient_id) == {f"{number:03}" for number in range(8)}

    before, after = (np.array([Image.open(out / name) for name in tiles[stage]]) for stage in ("before", "after"))
    real = RunPixels(Run(run)).tiles(list(tiles.slide_id), tiles[["x", "y"]].to_numpy())
    assert np.abs(before.astype(int) - real).mean() < 6
    assert result.facts["mpp"] == 0.5
    change = (measure_tiles(after, 0.5) - measure_tiles(before, 0.5)).groupby(tiles.target).mean()
    assert change["count"].positive > 2 and change["area"].positive < -5
    assert change["count"].negative < -2  # nuclei grow later in training, which the benchmark checks
    for each in result.metrics["changes"]:
        if each["measure"] == "count":
            assert each["after"] - each["before"] == pytest.approx(change["count"][each["target"]])
            assert each["toward"]
    assert set(result.table("comparison.csv").query("test == 'paired t'").first_n) == {2}
    assert result.losses.step.iloc[-1] == 250
    page, count = result.section().to_html(), result.metrics["changes"][0]
    assert f"{count['before']:.1f} → {count['after']:.1f}" in page
    assert page.count("<br>real<") == page.count("<br>synthetic<") > 0 and "unknown" not in page
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


def test_a_resumed_job_equals_a_whole_one_and_held_out_tiles_play_no_part(cohort, tmp_path):
    whole, parts, flags = tmp_path / "whole", tmp_path / "parts", ("--batch", 16, "--restart")
    translate(cohort, whole, *flags, tiles=cohort[1].query("rank == 1 and patient_id != '011'"))
    with stopped_at(4):  # by when the pools are full
        stop = translate(cohort, parts, *flags)
    assert (stop.status, parts.exists()) == (143, False)
    assert "resuming after step 4" in translate(cohort, parts, *flags).err
    assert same_weights(whole, parts)


def test_a_rerun_keeps_the_result_and_never_resumes_another_job(cohort, tmp_path):
    out = tmp_path / "out"
    translate(cohort, out)
    first = shutil.copytree(out, tmp_path / "first")
    with stopped_at(2):
        translate(cohort, out, "--seed", 1)
    assert Result(out).facts == Result(first).facts

    assert "--seed 1 (now 2)" in translate(cohort, out, "--seed", 2).err
    assert "other tiles" in translate(cohort, out, "--seed", 1, tiles=cohort[1].query("rank == 2")).err
    assert "keeping the generators" in translate(cohort, out, "--by", "tile").err
    assert same_weights(out, first)
    assert (tmp_path / "out.by-patient/comparison.csv").read_bytes() == (first / "comparison.csv").read_bytes()
    assert (out / "comparison.csv").read_bytes() != (first / "comparison.csv").read_bytes()
    assert (tmp_path / "out.training" / "training.safetensors").exists()

    again = translate(cohort, out, "--seed", 2, "--restart")
    assert again.status == 0 and "resuming" not in again.err
    assert not same_weights(out, first)


def test_only_correct_tiles_of_the_named_classes_count_and_each_once(cohort, tmp_path):
    tiles = cohort[1].query("rank < 3").copy()
    tiles.loc[tiles.patient_id.isin(["000", "008", "010"]), "correct"] = 0
    tiles.loc[tiles.patient_id == "001", "label"] = "unsure, or mixed"
    given = {"tiles": pd.concat([tiles, tiles]), "classes": ["negative", "positive", "unsure, or mixed"]}
    assert "--between 'negative,positive'" in translate(cohort, tmp_path / "out", **given).err
    translate(cohort, tmp_path / "out", "--between", "Unsure, or mixed,positive", "--epochs", 2, steps=None, **given)
    result = ts.open_result(tmp_path / "out")
    assert list(result.table("training_tiles.csv").patient_id) == ["001"] * 2 + [
        "003",
        "003",
        "005",
        "005",
        "007",
        "007",
    ]
    assert list(result.table("tiles.csv").patient_id) == ["009", "009", "011", "011"]
    assert result.facts["steps"] == 3
    assert any(isinstance(each, Caution) and "not tested" in each.text for each in result.section().blocks)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda tiles: tiles.replace({"patient_id": {"009": "001"}}), (), "patient 001 both in training and held out"),
        (lambda tiles: tiles.query("label == 'positive'"), (), "no training patient correctly predicted as 'negative'"),
        (lambda tiles: tiles.query("role == 'training'"), (), "no held-out patient"),
        (lambda tiles: tiles, ("--between", "positive,positive"), "name two"),
        (lambda tiles: tiles, ("--epochs", 3), "give one"),
        (lambda tiles: tiles, ("--batch", 0), "--batch must be above 0"),
    ],
)
def test_what_cannot_be_trained_is_named(cohort, tmp_path, change, flags, cause):
    refused = translate(cohort, tmp_path / "out", *flags, tiles=change(cohort[1]))
    assert (refused.status, cause in refused.err) == (2, True), refused.err
    assert [each.name for each in tmp_path.iterdir()] == ["heatmaps"]


def test_slides_that_moved_are_asked_for(cohort, tmp_path):
    slides = cohort[0].with_name("slides")
    moved = slides.rename(tmp_path / "moved")
    try:
        assert "give its folder as --slides" in translate(cohort, tmp_path / "out").err
        assert translate(cohort, tmp_path / "out", "--slides", moved).status == 0
    finally:
        moved.rename(slides)


def test_tiles_too_coarse_for_nuclei_still_give_their_sheets(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("tilestream.analyses.common.nuclei.measure.COARSEST_MPP", 0.4)
    assert translate(cohort, tmp_path / "out").status == 0
    blocks = ts.open_result(tmp_path / "out").section().blocks
    assert "too coarse" in blocks[0].text
    assert sum(isinstance(each, Tiles) for each in blocks) == 2


def test_the_paper_preset_translates_at_the_scale_that_it_trains_at(cohort, tmp_path, torch_device, monkeypatch):
    monkeypatch.setattr(
        "tilestream.analyses.translate.training.CycleGANSpec", lambda: CycleGANSpec(width=4, discriminator_width=4)
    )
    tiles = cohort[1].query("rank == 1 and patient_id in ('000', '001', '009')")
    done = translate(cohort, tmp_path / "out", "--preset", "paper", "--device", torch_device, tiles=tiles)
    assert done.status == 0, done.err
    assert Result(tmp_path / "out").facts["working_mpp"] == pytest.approx(0.5 * 128 / 143)
    assert Image.open(tmp_path / "out" / "tiles" / "0.after.png").size == (128, 128)


def test_python_takes_runs_and_results_and_names_keywords(cohort, tmp_path):
    run, heatmaps = ts.open_run(cohort[0]), write_top_tiles(tmp_path / "heatmaps", cohort[1].query("rank == 1"))
    options = {"heatmaps": ts.open_result(heatmaps), "preset": "small", "device": "cpu"}
    result = ts.translate(run, out=str(tmp_path / "out"), steps=2, **options)
    assert (len(result.training_tiles), len(result.tiles), set(result.tiles.mpp)) == (8, 4, {0.5})
    assert "negative translated to positive" in result.summary()
    with pytest.raises(ts.InputError, match="`epochs` and `steps`"):
        ts.translate(run, epochs=1, steps=2, **options)
