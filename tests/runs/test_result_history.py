"""A result of another question is kept, and a result whose inputs have changed is not taken for current."""

import json
import shutil
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.cohorts.split_files import load_splits
from tilestream.runs.results.reader import MANIFEST, Result
from tilestream.runs.results.writer import write_result

SLIDES = [f"s{number}" for number in range(24)]
CLASSIFY = ("--folds", 3, "--epochs", 1, "--hidden", 8, "--attention-hidden", 8, "--device", "cpu")
CLUSTER = ("--k", 3, "--pca", 4, "--umap", 0, "--maps", 0, "--device", "cpu")
SURVIVAL = ("--time", "days", "--event", "recurred", "--k", 2, "--pca", 4, "--folds", 2, "--alpha", 1)


def succeeds(*arguments):
    done = tilestream(*arguments)
    assert done.status == 0, done.err
    return done


def refused(*arguments):
    done = tilestream(*arguments)
    assert done.status == 2
    return done.err


def features(seed, slides=SLIDES):
    rng = np.random.default_rng(seed)
    return {slide_id: rng.normal(size=(16, 8)) for slide_id in slides}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    run, table = feature_run(folder / "run", features(0)).path, folder / "clinical.csv"
    columns = {"slide_id": SLIDES, "patient_id": SLIDES, "p16": [0, 1] * 12, "egfr": [0, 0, 1, 1] * 6}
    pd.DataFrame(columns | {"days": range(100, 2500, 100), "recurred": [1, 1, 0] * 8}).to_csv(table, index=False)
    succeeds("classify", run, "--table", table, "--label", "p16", *CLASSIFY)
    succeeds("heatmap", run, "--only", "s0")
    succeeds("cluster", run, *CLUSTER)
    succeeds("search", run, "s1", 0, 0)
    succeeds("survival", run, "--table", table, *SURVIVAL, "--baselines", "none")
    return folder


@pytest.fixture
def run(analysed, tmp_path):
    """A copy, without the files' dates."""
    return shutil.copytree(analysed, tmp_path / "copy", copy_function=shutil.copy) / "run"


def as_version_0_3_0(run):
    for manifest in run.glob(f"*/{MANIFEST}"):
        facts = json.loads(manifest.read_text())
        new = ("runs", "question", "input_files", "cohort_notes", "not_in_question")
        manifest.write_text(json.dumps({name: value for name, value in facts.items() if name not in new}))


def test_another_label_keeps_the_earlier_models_and_their_heatmaps(run):
    before, table = contents(run / "classify"), run.parent / "clinical.csv"
    told = succeeds("classify", run, "--table", table, "--label", "egfr", *CLASSIFY).err
    assert str(run / "classify.label-p16") in told
    assert contents(run / "classify.label-p16") == before
    assert Result(run / "classify").facts["label"] == "egfr"
    assert Result(run / "heatmaps", "heatmap").source("classify") == run / "classify.label-p16"
    assert "--heatmaps" in refused("morphometry", run)

    succeeds("heatmap", run, "--only", "s0")
    assert Result(run / "heatmaps").facts["label"] == "egfr"
    assert Result(run / "heatmaps.label-p16", "heatmap").source("classify") == run / "classify.label-p16"
    succeeds("report", run)
    page = (run / "report.html").read_text()
    assert "classify.label-p16" in page
    assert "Out of date" not in page


def test_the_same_question_is_replaced_and_any_other_is_kept(run, monkeypatch):
    monkeypatch.chdir(run)
    assert "kept" not in succeeds("cluster", ".", *CLUSTER, "--maps", 1).err
    succeeds("cluster", run, *CLUSTER, "--k", 4)
    told = succeeds("cluster", run, *CLUSTER, "--k", 4, "--table", "../clinical.csv")
    assert "patient_id" in told.out
    assert "kept" not in succeeds("cluster", run, *CLUSTER, "--k", 4, "--table", run.parent / "clinical.csv").err
    succeeds("search", run, "s2", 0, 0)
    kept = {folder.name for folder in run.iterdir() if folder.name.startswith(("clusters.", "search."))}
    assert kept == {"clusters.k-3", "clusters.without-tables", "search.query-s1-0-0"}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["p16", "P16", "a/b", "a b", "肺癌", "..", "x" * 300, "x" * 301, None]), max_size=8))
def test_the_last_answer_to_every_question_survives(tmp_path_factory, labels):
    folder, last = tmp_path_factory.mktemp("questions"), {}
    for number, label in enumerate(labels):
        with write_result(folder / "classify", "classify", question={"label": label}) as draft:
            draft.facts["answer"] = last[label] = number
        assert Result(folder / "classify").facts["answer"] == number
    found = {
        (facts["question"]["label"], facts["answer"]) for facts in (Result(each).facts for each in folder.iterdir())
    }
    assert found >= set(last.items())
    assert len(found) <= len(last) + 1


def test_a_kept_result_with_the_users_files_is_never_replaced(tmp_path):
    for number, label in enumerate("ababab"):
        with write_result(tmp_path / "r", "classify", question={"label": label}):
            pass
        (tmp_path / "r/notes.txt").write_text(str(number))
    assert sorted(file.read_text() for file in tmp_path.glob("*/notes.txt")) == list("012345")


@pytest.mark.parametrize("is_old", [False, True])
def test_every_reader_notices_that_one_slides_features_changed(run, is_old):
    if is_old:
        as_version_0_3_0(run)
    results = ["classify", "heatmaps", "clusters", "search", "survival"]
    assert [Result(run / name).outdated() for name in results] == [""] * len(results)

    feature_run(run, features(1, ["s1"]))
    assert all("are not those that" in Result(run / name).outdated() for name in results)
    assert "is out of date" in succeeds("report", run).err
    assert (run / "report.html").read_text().count("<h2>Out of date: ") == len(results)
    (counts := run.parent / "counts.csv").write_text("gene,s1\na,1\n")
    against = "--table", run.parent / "clinical.csv", *SURVIVAL, "--against", run / "survival", "--out", run / "other"
    for command, *flags in [
        ["heatmap"],
        ["morphometry"],
        ["translate"],
        ["expression", "--counts", counts],
        ["survival", *against],
    ]:
        assert "is out of date" in refused(command, run, *flags), command


def test_a_model_still_applies_after_its_own_run_changed(run, tmp_path):
    feature_run(run, features(1))
    other = feature_run(tmp_path / "other", features(2, ["t1", "t2"])).path
    for command, folder in (("cluster", "clusters"), ("classify", "classify"), ("survival", "survival")):
        succeeds(command, other, "--model", run / folder, *(["--umap", 0] if command == "cluster" else []))
        assert not Result(other / folder).outdated()


def test_a_result_outside_its_run_is_checked_and_refused_for_another_run(run, tmp_path):
    succeeds("heatmap", run, "--only", "s0", "--out", tmp_path / "maps")
    other = feature_run(tmp_path / "other", features(1)).path
    assert f"give its run, {run}" in refused("morphometry", other, "--heatmaps", tmp_path / "maps")
    feature_run(run, features(1, ["s5"]))
    with pytest.raises(ts.InputError, match="such as s5"):
        Result(tmp_path / "maps", "heatmap")


def test_new_slides_and_an_edited_table_are_mentioned_and_refuse_nothing(run):
    feature_run(run, features(1, ["new"]))
    with (run.parent / "clinical.csv").open("a") as table:
        table.write("new,new,1,1,100,1\n")
    told = succeeds("heatmap", run, "--only", "s0").err
    assert "clinical.csv was edited after `classify`" in told
    assert "gained after `classify` are not included: 1" in told


def test_an_old_result_warns_only_of_the_rejected_slides_that_it_used(run):
    as_version_0_3_0(run)
    survival = Result(run / "survival").facts | {"run": str(run)}
    (run / "survival" / MANIFEST).write_text(json.dumps(survival))
    grown = feature_run(run, features(1, ["later"]) | {"empty": np.empty((0, 8))})
    grown.decide("empty", "rejected")
    assert Result(run / "search").changed_decisions() == ""
    grown.decide(["later", "s3"], "rejected")
    for name in ("classify", "clusters", "survival"):
        assert "rejected after it was made (1, such as s3)" in Result(run / name).changed_decisions()


def test_an_old_result_is_kept_as_its_tables_are_unknown(run):
    as_version_0_3_0(run)
    assert "kept" not in succeeds("heatmap", run, "--only", "s0").err
    succeeds("classify", run, "--table", run.parent / "clinical.csv", "--label", "egfr", *CLASSIFY)
    succeeds("cluster", run, *CLUSTER)
    assert Result(run / "classify.label-p16", "classify").facts["label"] == "p16"
    assert len(list(run.glob("clusters.version-*"))) == 1


def test_an_analysis_is_outdated_with_the_filter_that_chose_its_tiles(synthetic, tmp_path):
    run = shutil.copytree(synthetic.run.path, tmp_path / "run")
    fit = "filter", run, "--table", synthetic.table, "--annotations", synthetic.annotations
    succeeds(*fit)
    succeeds("search", run, "demo-1", *synthetic.run.coords("demo-1")[0], "--keep", run / "filter")
    succeeds(*fit, "--threshold", 0.9)
    assert Result(run / "search", "search").source("filter") == run / "filter.without-threshold"

    (run / "slides/demo-2.json").unlink()
    assert "`filter` read" in Result(run / "search").outdated()
    assert "is out of date" in refused("cluster", run, "--keep", run / "filter")


def test_copied_features_are_flagged_and_stay_out_of_the_fit(tmp_path):
    bags = features(0)
    (tmp_path / "t.csv").write_text("slide_id,patient_id\n" + "".join(f"{name},{name}\n" for name in bags))
    succeeds("split", tmp_path / "t.csv", "--out", tmp_path / "splits.json")
    parts = load_splits(tmp_path / "splits.json")[0].slides
    bags[copy := parts["train"][0]] = bags[parts["test"][0]]
    run = feature_run(tmp_path / "run", bags).path
    succeeds("cluster", run, *CLUSTER, "--splits", tmp_path / "splits.json")
    shares = Result(run / "clusters", "cluster").table("shares.csv")
    assert set(shares.slide_id[shares.fitted_on == "yes"]) == set(parts["train"]) - {copy}
    succeeds("report", run)
    original = min(copy, parts["test"][0])
    assert f"duplicate (of {original})" in (run / "report.html").read_text("utf-8")


def test_tiles_of_two_sizes_are_not_clustered_together(run):
    record = json.loads((file := run / "slides/s3.json").read_text())
    file.write_text(json.dumps(record | {"slide_mpp": 0.25, "mpp": 0.25}))
    assert "differ in physical size" in refused("cluster", run, *CLUSTER)
    succeeds("report", run)
    assert "at 0.25\N{EN DASH}0.5 µm/px" in (run / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("name", "results"), [("ratings", 2), ("readers", 2), ("by", 2), ("device", 1), ("dpi", 1)])
def test_every_setting_is_part_of_the_question_unless_the_analysis_says_otherwise(tmp_path, name, results):
    for value in ("first", "second"):
        with write_result(tmp_path / "r", "new", make_dataclass("Settings", [name])(value), not_in_question=["dpi"]):
            pass
    assert len(list(tmp_path.iterdir())) == results


@pytest.mark.parametrize("is_setting", [False, True])
def test_a_data_frame_is_recorded_by_its_content(tmp_path, is_setting):
    first = pd.DataFrame({"patient_id": [f"name-{number}" for number in range(200)], "p16": 0})
    second = first.copy()
    second.loc[100, "p16"] = 1  # A printed DataFrame leaves this row out.
    for frame, results in ((first, 1), (first.copy(), 1), (second, 2)):
        groups = [make_dataclass("Settings", ["keep"])(frame)] if is_setting else []
        with write_result(tmp_path / "r", "new", *groups, question={} if is_setting else {"tables": [frame]}):
            pass
        assert len(list(tmp_path.iterdir())) == results
    assert "name-" not in (tmp_path / "r" / MANIFEST).read_text()
