"""Every analysis of a run with rejected slides, against the same analysis of a run that never had them."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tests.support.classify import succeeds
from tests.support.runs import feature_run
from tests.support.top_tiles import tumour_run
from tilestream.analyses.registry import ANALYSES
from tilestream.analyses.survival import job as survival_job
from tilestream.core.errors import InputError

# s2 is its patient's only slide, and s5 is one of two.
REJECTED = {"s2": "=1+1 <b>folded</b>\nbadly", "s5": ""}
SMALL = {"hidden": 8, "attention_hidden": 4, "learning_rate": 0.03, "epochs": 5, "folds": 2}
LISTS_OF_LEFT_OUT = ("rejected.csv", "excluded.csv", "left_out.csv")


def without(run, out, slide_ids):
    copy = ts.open_run(shutil.copytree(run.path, out))
    for slide_id in slide_ids:
        copy.record_path(slide_id).unlink()
    return copy


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("rejected"), np.random.default_rng(0)
    path, tiles = tumour_run(folder, 14, 0)
    shutil.rmtree(path / "heatmaps")
    table = tiles.drop_duplicates("slide_id")[["slide_id", "patient_id", "label"]].replace({"005": "003"})
    number = table.patient_id.astype(int)
    table = table.assign(patient_id="p" + table.patient_id, days=200 + 150 * number, recurred=1, age=40 + number)
    counts = pd.DataFrame(rng.poisson(200, (30, 13)), columns=table.patient_id.unique()).rename("g{}".format)
    splits = ts.split(table, out=folder / "splits.json", label="label", folds=2, validation=0.25)
    whole = ts.open_run(path)
    runs = {
        "whole": whole,
        "rejected": without(whole, folder / "a", ()),
        "without": without(whole, folder / "b", REJECTED),
    }
    for slide_id, comment in REJECTED.items():
        runs["rejected"].decide(slide_id, "rejected", comment)
    runs["rejected"].decide("s0", "accepted")

    outcome = {"table": table, "time": "days", "event": "recurred"}
    steps = {
        "filter": lambda run: ts.filter(run, table=table, label="label", tumour_value="positive", splits=splits),
        "cluster": lambda run: ts.cluster(run, k=2, pca=2, maps=0, umap=0),
        "pool": lambda run: ts.pool(run, table=table, by_patient=True),
        "search": lambda run: ts.search(run, "s0", count=20),
        "survival": lambda run: ts.survival(run, k=2, pca=2, splits=splits, out=f"{run.path}-survival", **outcome),
        "classify": lambda run: ts.classify(run, table=table, **SMALL),
        "regress": lambda run: ts.regress(run, table=table, target="age", out=f"{run.path}-regress", **SMALL),
        "heatmap": lambda run: ts.heatmap(run, only="s0", top=1),
        "predict": lambda run: ts.predict(
            [record["path"] for record in run.records()],
            model=run,
            out=run.path / "predict",
            workers=0,
            quiet=True,
            no_maps=True,
        ),
        "morphometry": lambda run: ts.morphometry(run),
        "translate": lambda run: ts.translate(run, preset="small", steps=1, out=f"{run.path}-translate"),
        "expression": lambda run: ts.expression(run, counts=counts),
    }
    needs = {"heatmap": "classify", "predict": "classify", "expression": "classify"}
    needs |= {"morphometry": "heatmap", "translate": "heatmap"}

    @cache
    def result(kind, name):
        if kind in needs:
            result(needs[kind], name)
        return steps[kind](runs[name])

    return SimpleNamespace(result=result, steps=steps, table=table, splits=splits, **runs)


def tables_of(result):
    files = (file for file in sorted(result.path.rglob("*.csv")) if file.name not in LISTS_OF_LEFT_OUT)
    tables = {str(file.relative_to(result.path)): pd.read_csv(file) for file in files}
    # The table of slides of `filter` and of `pool` also lists those that were left out.
    return {
        name: rows[rows.reason != "rejected"].dropna(axis=1, how="all") if "reason" in rows else rows
        for name, rows in tables.items()
    }


def assert_same_tables(found, expected):
    ours, theirs = tables_of(found), tables_of(expected)
    assert ours and list(ours) == list(theirs)
    for name in ours:
        assert ours[name].to_csv(index=False) == theirs[name].to_csv(index=False), name


@pytest.mark.parametrize("kind", ANALYSES)
def test_a_result_equals_that_of_a_run_without_the_rejected_slides(made, kind):
    found, expected = made.result(kind, "rejected"), made.result(kind, "without")
    assert_same_tables(found, expected)
    assert (found.rejected, expected.rejected) == (REJECTED, {})
    assert pd.read_csv(found.path / "rejected.csv").comment[0] == f"'{REJECTED['s2']}"
    assert found.cautions() == []
    found.section().to_html()
    if kind == "pool":
        pd.testing.assert_frame_equal(found.patient_features, expected.patient_features)


@pytest.mark.parametrize("kind", ["classify", "survival"])
def test_an_external_run_without_a_table(made, kind, tmp_path, capsys):
    model, rng = made.result(kind, "without"), np.random.default_rng(0)
    run = feature_run(tmp_path / "run", {name: rng.random((3, 64)) for name in "abc"})
    run.info |= {name: made.whole.info[name] for name in ("settings", "encoder")}
    (run.path / "run.json").write_text(json.dumps(run.info))
    expected = getattr(ts, kind)(without(run, tmp_path / "without", "b"), model=model)
    run.decide("b", "rejected", "ink\x1b[2J")
    assert_same_tables(getattr(ts, kind)(run, model=model), expected)
    assert "1 rejected slide was left out: b ('ink\\x1b[2J')." in capsys.readouterr().err


def test_later_steps_leave_out_a_slide_that_their_model_has_used_and_say_so(made, tmp_path):
    made.result("heatmap", "rejected")
    run = without(made.rejected, tmp_path / "run", ())
    run.decide("s1", "rejected", "blurred")
    run.decide("s2", "accepted")
    (caution,) = ts.open_result(run.path / "classify").cautions()
    assert "rejected after it was made (1, such as s1)" in caution
    assert "no longer rejected (1, such as s2)" in caution

    with pytest.raises(InputError, match="s1 is rejected"):
        ts.heatmap(run, only="s1")
    for kind, table in {"morphometry": "tiles", "expression": "samples", "heatmap": "top_tiles"}.items():
        result = made.steps[kind](run)
        patients = set(result.table(f"{table}.csv").patient_id)
        assert "p000" in patients and "p001" not in patients
        assert result.rejected == {"s1": "blurred", "s5": ""}
        assert any("Run `tilestream classify` again, and then" in each for each in result.cautions())

    slides, options = [run.record(name)["path"] for name in ("s0", "s1")], {"workers": 0, "quiet": True}
    predicted = ts.predict(slides, model=run, out=tmp_path / "predict", no_maps=True, **options)
    assert (list(predicted.predictions.slide_id), predicted.rejected) == (["s0"], {"s1": "blurred"})
    assert "This uses a result of `classify`" in predicted.cautions()[0]
    with pytest.raises(InputError, match="every slide is rejected"):
        ts.predict(slides[1], model=run, out=tmp_path / "predict", **options)
    run.decide("s1", None)
    assert "no longer rejected (1, such as s1)" in predicted.changed_decisions()


def test_a_slide_that_is_rejected_in_one_compared_run_is_left_out_of_all(made, tmp_path):
    result = ts.classify([made.whole, made.rejected], table=made.table, out=tmp_path / "out", **SMALL)
    assert result.rejected == REJECTED
    pd.testing.assert_frame_equal(result.predictions, made.result("classify", "without").predictions)
    assert result.cautions() == []


def test_a_rejected_slide_can_be_the_query_of_a_search(made, tmp_path):
    done = succeeds("search", made.rejected.path, "s2", "--count", 20, "--out", tmp_path / "out")
    assert set(ts.open_result(tmp_path / "out").table("nearest.csv").slide_id) == set(made.without.slides.slide_id)
    assert "The query slide, s2, is rejected" in done.out


def test_a_filter_gives_later_steps_no_tile_of_a_rejected_slide(made, tmp_path):
    selected = ts.select(made.whole, tmp_path / "out", keep=made.result("filter", "rejected"))
    assert (selected.record("s2")["status"], selected.failure) == ("empty", "")
    assert "rejected" in selected.record("s2")["reason"]
    assert selected.rejected() == REJECTED


def test_predict_asks_for_the_filter_even_if_the_run_was_selected_again_after_it(made, tmp_path):
    keep = made.table[["slide_id"]].assign(x=0, y=0)
    run = ts.select(ts.select(made.whole, tmp_path / "kept", keep=keep), tmp_path / "sharp", min_focus=0.01)
    ts.classify(run, table=made.table, **SMALL | {"epochs": 1})
    slide, options = run.record("s0")["path"], {"model": run, "out": tmp_path / "out", "workers": 0, "quiet": True}
    with pytest.raises(InputError, match="for the new slides too"):
        ts.predict(slide, **options)
    assert list(ts.predict(slide, keep=keep, no_maps=True, **options).predictions.tiles) == [1]


def test_predict_needs_the_filter_of_its_model_and_leaves_out_what_that_filters_run_rejects(made, tmp_path):
    own = ts.filter(made.without, model=made.result("filter", "without"), threshold=0.01, out=tmp_path / "own")
    model = ts.classify(made.without, table=made.table, keep=own, out=tmp_path / "model", **SMALL | {"epochs": 1})
    slides = [made.whole.record(name)["path"] for name in ("s0", "s2")]
    options = {"model": model, "out": tmp_path / "out", "workers": 0, "quiet": True, "no_maps": True}
    with pytest.raises(InputError, match=r"for the new slides too.*tilestream filter NEW_RUN.*own"):
        ts.predict(slides, **options)
    with pytest.raises(InputError, match="as it has another threshold"):
        ts.predict(slides, keep=made.result("filter", "without"), **options)
    applied = ts.filter(made.rejected, model=own, out=tmp_path / "applied")
    result = ts.predict(slides, keep=applied, **options)
    assert (list(result.predictions.slide_id), list(result.rejected), result.failure) == (["s0"], ["s2"], "")
    assert result.predictions.tiles[0] == applied.slides.set_index("slide_id").kept["s0"]


def test_survival_is_not_disturbed_by_a_decision_that_is_made_while_it_runs(made, tmp_path, monkeypatch):
    run, sweep = without(made.without, tmp_path / "run", ()), survival_job.sweep_clusters

    def reject_meanwhile(*arguments):
        run.decide("s1", "rejected")
        return sweep(*arguments)

    monkeypatch.setattr(survival_job, "sweep_clusters", reject_meanwhile)
    options = {"time": "days", "event": "recurred", "baselines": "deepsurv-mil", "baseline_epochs": 1}
    result = ts.survival(run, table=made.table, k=2, pca=2, splits=made.splits, **options)
    assert "deepsurv-mil" in result.metrics["models"]
    assert "rejected after it was made (1, such as s1)" in result.cautions()[0]


@pytest.mark.parametrize("kind", ["filter", "cluster", "classify", "survival"])
def test_a_run_whose_slides_are_all_rejected_is_refused(made, kind, tmp_path):
    run = without(made.whole, tmp_path / "run", ())
    run.decide(list(made.table.slide_id), "rejected")
    with pytest.raises(InputError, match=r"every slide of .* is rejected"):
        made.steps[kind](run)
